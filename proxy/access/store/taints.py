"""The agents' taints. One is in force as soon as it is given, and *confirmed* once nothing could still ignore it."""

import time
from collections.abc import Callable, Iterator
from itertools import chain

from msgspec.structs import replace

from egressgate.proxy.access.store.halts import Halts
from egressgate.proxy.access.store.tokens import Token, Tokens
from egressgate.proxy.access.store.writer import EntryId, StoreWriter, Table
from egressgate.proxy.policy.taints import Taint

KIND = "taint"
_REMEMBERED_ADDRESSES = 4096


class Taints:
    def __init__(self, writer: StoreWriter, tokens: Tokens, halts: Halts) -> None:
        self._table, self._tokens, self._halts = Table(writer, KIND, Taint), tokens, halts
        self._index = self._table.index(lambda key, _: key.partition(" ")[0])
        self.by_agent = {str(agent): tuple(self._index.find(agent).values()) for agent in self._index.labels()}
        self.confirmed: set[tuple[str, str]] = set()
        """Each is an agent and a taint's key."""
        self.on_change: Callable[[str], object] = lambda agent: None
        """This is called with each agent whose taints or addresses change, here or at another replica."""
        self.on_given: Callable[[str, Taint], object] = lambda agent, taint: None
        """This is called for each new taint that is given here."""
        self._seen_at: dict[str, bool] = {}
        """The answers of `may_hide_at`, since one address may have had any number of agents."""
        self._table.listeners.append(self._changed)
        tokens.table.listeners.append(self._token_changed)
        halts.sightings.listeners.append(self._sighting_changed)

    def __iter__(self) -> Iterator[tuple[str, Taint]]:
        return ((key.partition(" ")[0], taint) for key, taint in self._table.items())

    def give(self, agent: str, taint: Taint) -> dict[EntryId, Taint | None]:
        """Taint an agent, and every agent whose running sandbox gets files from it. Return their entries."""
        reached, now = {agent: taint}, time.time()
        for giver in (queue := [agent]):
            for reader in self._tokens.readers_of(giver, now) - reached.keys():
                reached[reader] = replace(taint, inherited_from=giver)
                queue.append(reader)
        for name, own in reached.items():
            if self._table.get(key := f"{name} {taint.key}") is None:
                self._table.close(key, own := replace(own, since=now))
                self.on_given(name, own)
        return {(KIND, key): self._table.get(key) for key in (f"{name} {taint.key}" for name in reached)}

    async def clear(self, agent: str, taint: Taint) -> None:
        await self._table.open({f"{agent} {taint.key}": None})

    def may_hide_at(self, address: str) -> bool:
        """Return whether a client here that has no token could be a tainted agent.

        One could be anywhere while it has a token that is bound to no address, and later wherever it has been seen.
        """
        if address not in self._seen_at:
            if len(self._seen_at) >= _REMEMBERED_ADDRESSES:
                self._seen_at.clear()
            suspects = chain(self._halts.agents_at(address), self._tokens.unbound_agents())
            self._seen_at[address] = any(agent in self.by_agent for agent in suspects)
        return self._seen_at[address]

    def _token_changed(self, key: str, old: Token | None, new: Token | None) -> None:
        if (token := new or old) and not token.address and token.agent in self.by_agent:
            self._seen_at.clear()
            self.on_change(token.agent)

    def _sighting_changed(self, key: str, old: object, new: object) -> None:
        agent, _, address = key.partition(" ")
        if agent in self.by_agent:
            self._seen_at.pop(address, None)
            if old is None:
                self.on_change(agent)

    def _changed(self, key: str, old: Taint | None, new: Taint | None) -> None:
        agent, _, name = key.partition(" ")
        if new is None:
            self.confirmed.discard((agent, name))
        if held := tuple(self._index.find(agent).values()):
            self.by_agent[agent] = held
        else:
            self.by_agent.pop(agent, None)
        self._seen_at.clear()
        self.on_change(agent)
