"""The store that replicas share. Each decides from its own copy, which it refreshes ten times a second."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from egressgate.proxy.access.store.budgets import SharedBudgets
from egressgate.proxy.access.store.store import Grant, Store
from egressgate.proxy.access.store.writer import StoreWriter, Table

if TYPE_CHECKING:
    from egressgate.proxy.access.store.redis import RedisDatabase

_GRACE = 5
"""Open connections survive a store outage of this many seconds, so that restarting the store cuts none."""
_ASK_AGAIN = 0.02


class SharedApproval(Struct, frozen=True):
    """A request that waits for a person, as every replica sees it."""

    id: str
    question: tuple[str, str, str]
    about: dict[str, Any]
    expires: float
    answered: bool = False
    refusal: str | None = None
    path: str = ""
    """The `path` of its key. An entry from a release before 0.3.0 has none."""


class ReplicaWaiters(Struct, frozen=True):
    """How many clients are waiting for an approval at one replica."""

    id: str
    attempts: int
    waiting: int
    expires: float


class SharedStore(Store):
    shared = True

    def __init__(self, database: "RedisDatabase") -> None:
        writer = StoreWriter(database, self._around_exchange)
        self._server, self.replica = database, database.replica
        self._budgets = SharedBudgets(writer, database.replica, self.catch_up)
        super().__init__(writer, None, self._budgets)
        self.asked = Table(writer, "asked", SharedApproval, routine=True)
        self.waiting = Table(writer, "waiting", ReplicaWaiters, routine=True)
        self.before_trade: Callable[[], object] = lambda: None
        self.on_worse: Callable[[], object] = lambda: None
        """Called when the store goes out of reach, and again when it has been so for too long."""
        self._health = (False, False)

    @property
    def stale(self) -> bool:
        return self.failing

    @property
    def at_risk(self) -> bool:
        """An outage alone does not count, or a load balancer would drop every replica at once."""
        return bool(self.writer.set_aside or (self.failing and self.writer.is_behind))

    @property
    def lost(self) -> bool:
        return self.stale and time.monotonic() - self.writer.saved_at > _GRACE

    def has_lease(self) -> bool:
        return time.monotonic() < self._server.leased_until

    async def _await_replicas(self) -> None:
        server, started, change = self._server, time.monotonic(), self._server.latest_change
        while not server.is_in_force_everywhere(change, started):
            await asyncio.sleep(_ASK_AGAIN)
            await self.writer.save()

    async def use_up(self, key: str, grant: Grant) -> bool:
        claimed = await self._server.claim(grant.approval, grant.expires - time.time())
        if self.grants.get(key) == grant:
            self.grants.close(key, None)
        return claimed

    async def sweep(self, now: float) -> None:
        await super().sweep(now)
        for table in (self.asked, self.waiting):
            await table.sweep(lambda entry: now > entry.expires + _GRACE)

    @contextmanager
    def _around_exchange(self) -> Iterator[None]:
        self.before_trade()
        try:
            with self._budgets.reporting():
                yield
        finally:
            before, self._health = self._health, (self.stale, self.lost)
            if self._health > before:
                self.on_worse()
