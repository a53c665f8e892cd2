"""The store as a whole."""

from contextlib import suppress

from msgspec import Struct

from egressgate.proxy.policy.agents import matches
from egressgate.proxy.store.budgets import Budgets
from egressgate.proxy.store.database import StoreError
from egressgate.proxy.store.table import Table
from egressgate.proxy.store.tokens import Tokens
from egressgate.proxy.store.writer import Writer

EVERYONE = "*"


class Halt(Struct, frozen=True):
    actor: str
    since: float


class Grant(Struct, frozen=True):
    """An approval: of one request, or of a destination until it expires."""

    approval: str
    expires: float


class Admin(Struct, frozen=True):
    name: str
    scopes: tuple[str, ...]


class Store:
    """One proxy's own."""

    shared = False

    def __init__(self, writer: Writer, instance: str | None, budgets: Budgets | None = None) -> None:
        self.writer = writer
        self.tokens = Tokens(writer, instance)
        self.budgets = budgets or Budgets(writer)
        self.halts = Table(writer, "halt", Halt)
        """By agent pattern."""
        self.grants = Table(writer, "grant", Grant)
        self.admins = Table(writer, "admin", Admin)
        """By the hash of their token."""
        self.admins_by_name = self.admins.index(lambda _, admin: admin.name)
        self._halts_by_wildness = self.halts.index(lambda pattern, _: "*" in pattern)

    @property
    def failing(self) -> bool:
        return self.writer.failure is not None

    @property
    def stale(self) -> bool:
        """Whether another replica may have changed something that this one has not heard of."""
        return False

    @property
    def lost(self) -> bool:
        """Whether that has lasted too long for open connections to go on."""
        return False

    async def catch_up(self) -> None:
        """Hear what other replicas have done until now, and learn whether a failing store works again."""
        if self.shared or self.failing:
            await self.try_to_save()

    async def try_to_save(self) -> None:
        with suppress(StoreError):
            await self.writer.save()

    async def use_up(self, key: str, grant: Grant) -> bool:
        """Return whether this caller is the one who gets an approval that was given once. Raise `StoreError`.

        Its use is saved first, or a crash would let it be used again.
        """
        self.grants.close(key, None)
        await self.writer.save()
        return True

    def is_halted(self, agent: str | None) -> bool:
        if not self.halts:
            return False
        if self.halts.get(EVERYONE) or (agent and self.halts.get(agent)):
            return True
        return any(matches(agent, pattern) for pattern in self._halts_by_wildness.find(True))

    async def sweep(self, now: float) -> None:
        await self.tokens.sweep(now)
        await self.budgets.sweep(now)
        await self.grants.sweep(lambda grant: now >= grant.expires)
