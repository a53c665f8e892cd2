"""What each agent has spent under each rule, over a sliding period."""

import math
import time
from collections.abc import Iterable, Iterator

from msgspec import Struct

from egressgate.proxy.policy.limits import Rate
from egressgate.proxy.store.table import Table
from egressgate.proxy.store.writer import Writer

_SLOTS = 60


class Ledger(Struct):
    """The amounts spent against one budget, in time slots."""

    seconds: float
    slots: list[tuple[float, int]] = []
    """Each slot's start time and amount. The amount counts until the slot's end is a whole period old."""
    total: int = 0

    def add(self, amount: int, now: float) -> None:
        fresh = self.slots and now < self.slots[-1][0] + self.seconds / _SLOTS
        start, before = self.slots.pop() if fresh else (now, 0)
        self.slots.append((start, before + amount))
        self.total += amount

    def remove(self, amount: int) -> None:
        while amount and self.slots:
            start, before = self.slots.pop()
            removed = min(amount, before)
            self.slots += [(start, before - removed)] * (before > removed)
            amount, self.total = amount - removed, self.total - removed

    def forget_old(self, now: float) -> None:
        while self.slots and self.free_at() <= now:
            self.total -= self.slots.pop(0)[1]

    def is_over(self, now: float) -> bool:
        self.forget_old(now)
        return not self.slots

    def free_at(self) -> float:
        return self.slots[0][0] + self.seconds * (1 + 1 / _SLOTS)


class Budget:
    """One agent's budget under one rule. Its connections share a ledger, so together they cannot overshoot."""

    def __init__(self, ledgers: Table[Ledger], key: str, rate: Rate) -> None:
        self.rate = rate
        self._ledgers = ledgers
        self._key = key

    @property
    def must_report(self) -> bool:
        """Return whether the caller must await `reported` before it spends more."""
        return False

    async def reported(self) -> None:
        """Wait until the other replicas can know what was spent here."""

    def left(self) -> int:
        return max(self.rate.amount - sum(ledger.total for ledger in self._all()), 0)

    def take(self, amount: int) -> bool:
        """Spend the amount and return True. If it does not fit, spend what is left and return False."""
        self.adjust(spent := min(amount, self.left()))
        return spent == amount

    def adjust(self, amount: int) -> None:
        """Spend the amount even if it does not fit. A negative one gives back what was spent last."""
        if amount:
            ledger = self._ledgers.get(self._key) or Ledger(self.rate.seconds)
            ledger.add(amount, time.time()) if amount > 0 else ledger.remove(-amount)
            self._ledgers.close(self._key, ledger)

    def retry_after(self) -> int:
        soonest = min((ledger.free_at() for ledger in self._all() if ledger.slots), default=0)
        return max(math.ceil(soonest - time.time()), 1)

    def _keys(self) -> Iterable[str]:
        return (self._key,)

    def _all(self) -> Iterator[Ledger]:
        for ledger in filter(None, map(self._ledgers.get, self._keys())):
            ledger.seconds = self.rate.seconds  # A reload may change the period. What was spent stays spent.
            ledger.forget_old(time.time())
            yield ledger


class Budgets:
    def __init__(self, writer: Writer) -> None:
        self.ledgers = Table(writer, "budget", Ledger)

    def of(self, agent: str, rule: str, kind: str, rate: Rate) -> Budget:
        return Budget(self.ledgers, f"{kind} {agent} {rule}", rate)

    async def sweep(self, now: float) -> None:
        await self.ledgers.sweep(lambda ledger: ledger.is_over(now))
