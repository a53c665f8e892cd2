"""The ids of what origins have stored for each agent, such as its files at a model's provider.

Agents that share a key share an account, so only the proxy can tell whose an id is. Each id is an entry of its own, so
replicas never overwrite one another. An id that is forgotten is refused, so every loss closes access.
"""

import hashlib
import time
from collections.abc import Iterable
from heapq import nsmallest

from msgspec import Struct

from egressgate.proxy.store.table import Table
from egressgate.proxy.store.writer import Writer

KEPT_FOR = 90 * 86400
"""An id is forgotten this many seconds after it was last given or used."""
MOST_FOR_AN_AGENT = 10_000
MOST = 200_000
_RENEWED_AFTER = 3600


class GivenId(Struct, frozen=True):
    agent: str
    used: float


class GivenIds:
    def __init__(self, writer: Writer) -> None:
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
