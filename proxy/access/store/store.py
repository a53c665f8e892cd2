"""The store: the tables of tokens, halts, taints, grants, admins, budgets and the ids that agents were given."""

import hashlib
import time
from collections.abc import Iterable
from contextlib import suppress
from heapq import nsmallest

from msgspec import Struct

from egressgate.proxy.access.store.budgets import Budgets
from egressgate.proxy.access.store.halts import Halts
from egressgate.proxy.access.store.taints import Taints
from egressgate.proxy.access.store.tokens import Tokens
from egressgate.proxy.access.store.writer import StoreError, StoreWriter, Table
from egressgate.proxy.policy.taints import Taint

KEPT_FOR = 90 * 86400
"""An id is forgotten this many seconds after it was last given or used."""
MOST_FOR_AN_AGENT = 10_000
MOST = 200_000
_RENEWED_AFTER = 3600

BARRED_FOR = 30 * 86400
"""How many seconds a bar lasts."""


class GivenId(Struct, frozen=True):
    agent: str
    used: float


class GivenIds:
    """The ids of what origins have stored for each agent, such as its files at a model's provider.

    Agents that share a key share an account, so only the proxy can tell whose an id is. Each id is an entry of its own,
    so replicas never overwrite one another. An id that is forgotten is refused, so every loss closes access.
    """

    def __init__(self, writer: StoreWriter) -> None:
        self._table = Table(writer, "given_id", GivenId, routine=True)
        self._by_agent = self._table.index(lambda _, entry: entry.agent)

    def add(self, agent: str, origin: str, ids: Iterable[str]) -> None:
        """Remember ids. At a limit, whoever has the most loses their oldest, so no agent can push out another's few."""
        for each in ids:
            self._table.close(_key(agent, origin, each), GivenId(agent, time.time()))
            if len(self._by_agent.find(agent)) > MOST_FOR_AN_AGENT:
                self._forget_oldest(agent)
            elif len(self._table) > MOST:
                self._forget_oldest(max(map(str, self._by_agent.labels()), key=lambda a: len(self._by_agent.find(a))))

    def use(self, agent: str, origin: str, given: str) -> bool:
        """Return whether the origin gave the agent this id, and if so keep it for longer."""
        entry = self._table.get(_key(agent, origin, given))
        if entry and time.time() > entry.used + _RENEWED_AFTER:
            self.add(agent, origin, [given])
        return entry is not None

    async def sweep(self, now: float) -> None:
        await self._table.sweep(lambda entry: now >= entry.used + KEPT_FOR)

    def _forget_oldest(self, agent: str) -> None:
        """Forget a twentieth at once, so that the search for them is rare."""
        entries = self._by_agent.find(agent)
        for key in nsmallest(len(entries) // 20 + 1, entries, key=lambda key: entries[key].used):
            self._table.close(key, None)


def _key(agent: str, origin: str, given: str) -> str:
    """An origin chooses an id's length, and the store need not reveal the id."""
    return hashlib.blake2b(ascii((agent, origin, given)).encode(), digest_size=16).hexdigest()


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

    def __init__(self, writer: StoreWriter, instance: str | None, budgets: Budgets | None = None) -> None:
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
