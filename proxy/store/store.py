"""The store: the tables of tokens, halts, taints, grants, admins, budgets and the ids that agents were given."""

from contextlib import suppress

from msgspec import Struct

from egressgate.proxy.policy.taints import Taint
from egressgate.proxy.store.budgets import Budgets
from egressgate.proxy.store.database import StoreError
from egressgate.proxy.store.given_ids import GivenIds
from egressgate.proxy.store.halts import Halts
from egressgate.proxy.store.table import Table
from egressgate.proxy.store.taints import Taints
from egressgate.proxy.store.tokens import Tokens
from egressgate.proxy.store.writer import Writer

BARRED_FOR = 30 * 86400
"""How many seconds a bar lasts."""


class Grant(Struct, frozen=True):
    """An approval of one request, or of a destination until it expires."""

    approval: str
    expires: float


class Bar(Struct, frozen=True):
    """What the revocation of an exchanged token leaves behind, so that its agent cannot simply exchange again."""

    expires: float


class Admin(Struct, frozen=True):
    name: str
    scopes: tuple[str, ...]


class Store:
    """The store of a single proxy."""

    shared = False

    def __init__(self, writer: Writer, instance: str | None, budgets: Budgets | None = None) -> None:
        self.writer = writer
        self.tokens = Tokens(writer, instance)
        self.budgets = budgets or Budgets(writer)
        self.halts = Halts(writer)
        self.taints = Taints(writer, self.tokens, self.halts)
        self.given_ids = GivenIds(writer)
        self.bars = Table(writer, "bar", Bar)
        """The bars, by agent."""
        self.grants = Table(writer, "grant", Grant)
        self.admins = Table(writer, "admin", Admin)
        """The admins, by the hash of their token."""
        self.admins_by_name = self.admins.index(lambda _, admin: admin.name)

    @property
    def failing(self) -> bool:
        return self.writer.failure is not None

    @property
    def at_risk(self) -> bool:
        """Return whether something that is in force cannot be saved, so that a restart would lose it."""
        return self.failing or bool(self.writer.set_aside)

    @property
    def stale(self) -> bool:
        """Return whether another replica may have made a change that this one has not received."""
        return False

    @property
    def lost(self) -> bool:
        """Return whether the store has been stale for so long that open connections must be cut."""
        return False

    def has_lease(self) -> bool:
        """Return whether every taint that any replica has confirmed is sure to be in force here."""
        return True

    async def taint(self, agent: str, taint: Taint) -> None:
        """Taint an agent, and return once that is confirmed. If this raises `StoreError`, it may be in force anyway."""
        if self.writer.failure:
            raise StoreError(self.writer.failure)
        saved = None
        # Meanwhile a person may clear it, or another replica may start a sandbox that gets this agent's files.
        while (entries := self.taints.give(agent, taint)) != saved:
            await self.writer.save(entries.keys())
            await self._await_replicas()
            saved = entries
        self.taints.confirmed.add((agent, taint.key))

    async def _await_replicas(self) -> None:
        """Wait until every replica that has a lease has put in force all that is saved."""

    async def catch_up(self) -> None:
        """Receive the other replicas' changes, and find out whether a failing store works again."""
        if self.shared or self.failing:
            await self.try_to_save()

    async def try_to_save(self) -> None:
        with suppress(StoreError):
            await self.writer.save()

    async def use_up(self, key: str, grant: Grant) -> bool:
        """Use a one-time approval. Return False if another replica used it first, and raise `StoreError` on failure.

        Its use is saved first, or a crash would let it be used again.
        """
        self.grants.close(key, None)
        await self.writer.save()
        return True

    def is_barred(self, agent: str) -> bool:
        return self.bars.get(agent) is not None

    async def sweep(self, now: float) -> None:
        await self.bars.sweep(lambda bar: now >= bar.expires)
        await self.tokens.sweep(now)
        await self.halts.sweep(now)
        await self.budgets.sweep(now)
        await self.given_ids.sweep(now)
        await self.grants.sweep(lambda grant: now >= grant.expires)
