"""Budgets across replicas. Each replica writes a ledger of its own, and spends against the sum of all.

No replica spends more than a twentieth of a budget before it exchanges totals with the others, which bounds the
overshoot.
"""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager

from egressgate.proxy.policy.limits import Rate
from egressgate.proxy.store.budgets import Budget, Budgets
from egressgate.proxy.store.writer import Writer

_PARTS = 20


class SharedBudgets(Budgets):
    def __init__(self, writer: Writer, replica: str, catch_up: Callable[[], Awaitable[None]]) -> None:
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
