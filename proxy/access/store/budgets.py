"""What each agent has spent under each rule, over a sliding period."""

import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Self

from msgspec import Struct

from egressgate.proxy.access.store.writer import StoreWriter, Table
from egressgate.proxy.policy.terms import Rate

_SLOTS = 60
_MOST_IN_A_SLOT = 2**62
_WEEK = 7 * 86400

_PARTS = 20


class Spending(Struct):
    """The amounts spent against one budget, in time slots."""

    seconds: float
    slots: list[tuple[float, int]] = []
    """Each slot's start time and amount. The amount counts until the slot's end is a whole period old."""
    total: int = 0

    def __post_init__(self) -> None:
        """Bound the amounts that an earlier release saved as a client chose them."""
        self.slots = [(start, min(amount, _MOST_IN_A_SLOT)) for start, amount in self.slots]
        self.total = sum(amount for _, amount in self.slots)

    @classmethod
    def used_up(cls) -> Self:
        """Return a ledger that leaves nothing for one period. It learns the period when it is next used."""
        return cls(_WEEK, [(time.time(), _MOST_IN_A_SLOT)])

    def add(self, amount: int, now: float) -> float:
        """Return the start of the slot that now holds the amount."""
        fresh = self.slots and now < self.slots[-1][0] + self.seconds / _SLOTS
        start, before = self.slots.pop() if fresh else (now, 0)
        self.slots.append((start, before + amount))
        self.total += amount
        return start

    def remove(self, amount: int, slot: float) -> None:
        """Take an amount out of the slot that it was added to. If that has expired, so has the amount."""
        for index, (start, before) in enumerate(self.slots):
            if start == slot:
                after = max(before - amount, 0)
                self.slots[index : index + 1] = [(start, after)] if after else []
                self.total -= before - after
                return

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

    def __init__(self, ledgers: Table[Spending], key: str, rate: Rate) -> None:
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
        if spent := min(amount, self.left()):
            self.spend(spent)
        return spent == amount

    def reserve(self, amount: int) -> "Reservation":
        """Spend the amount even if it does not fit, until it is known how much of it was needed."""
        return Reservation(self, amount, self.spend(amount))

    def spend(self, amount: int) -> float:
        """Spend the amount even if it does not fit, and return the start of its slot."""
        ledger = self._ledgers.get(self._key) or Spending(self.rate.seconds)
        slot = ledger.add(amount, time.time())
        self._ledgers.close(self._key, ledger)
        return slot

    def refund(self, amount: int, slot: float) -> None:
        if ledger := self._ledgers.get(self._key):
            ledger.remove(amount, slot)
            self._ledgers.close(self._key, ledger)

    def retry_after(self) -> int:
        soonest = min((ledger.free_at() for ledger in self._all() if ledger.slots), default=0)
        return max(math.ceil(soonest - time.time()), 1)

    def _keys(self) -> Iterable[str]:
        return (self._key,)

    def _all(self) -> Iterator[Spending]:
        for ledger in filter(None, map(self._ledgers.get, self._keys())):
            ledger.seconds = self.rate.seconds  # A reload may change the period. What was spent stays spent.
            ledger.forget_old(time.time())
            yield ledger


class Reservation(Struct, frozen=True):
    """An amount that was spent in advance. Only this amount can go back, and never what others have spent since."""

    budget: Budget
    amount: int
    slot: float

    def settle(self, used: int) -> None:
        if used > self.amount:
            self.budget.spend(used - self.amount)
        else:
            self.budget.refund(self.amount - used, self.slot)


class Budgets:
    def __init__(self, writer: StoreWriter) -> None:
        self.ledgers = Table(writer, "budget", Spending, routine=True, stand_in=Spending.used_up)

    def of(self, agent: str, rule: str, kind: str, rate: Rate) -> Budget:
        return Budget(self.ledgers, f"{kind} {agent} {rule}", rate)

    async def sweep(self, now: float) -> None:
        await self.ledgers.sweep(lambda ledger: ledger.is_over(now))


class SharedBudgets(Budgets):
    """Budgets across replicas. Each replica writes a ledger of its own, and spends against the sum of all.

    No replica spends more than a twentieth of a budget before it exchanges totals with the others, which bounds the
    overshoot.
    """

    def __init__(self, writer: StoreWriter, replica: str, catch_up: Callable[[], Awaitable[None]]) -> None:
        super().__init__(writer)
        self.replica, self.catch_up = replica, catch_up
        self.unreported: Counter[str] = Counter()
        self.by_budget = self.ledgers.index(lambda key, ledger: key.rpartition(" ")[0])
        """Each budget's ledgers, one for each replica."""

    def of(self, agent: str, rule: str, kind: str, rate: Rate) -> Budget:
        return _SharedBudget(self, f"{kind} {agent} {rule}", rate)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        in_flight = self.unreported.copy()
        yield
        self.unreported -= in_flight


class _SharedBudget(Budget):
    def __init__(self, budgets: SharedBudgets, name: str, rate: Rate) -> None:
        super().__init__(budgets.ledgers, f"{name} {budgets.replica}", rate)
        self._budgets, self._name = budgets, name

    @property
    def must_report(self) -> bool:
        return self._budgets.unreported[self._name] * _PARTS >= self.rate.amount

    async def reported(self) -> None:
        await self._budgets.catch_up()

    def spend(self, amount: int) -> float:
        self._budgets.unreported[self._name] += amount
        return super().spend(amount)

    def _keys(self) -> Iterable[str]:
        return self._budgets.by_budget.find(self._name)
