"""The halts in force: of agents, and of hosts.

A halted agent could leave out its token. So the store also remembers the addresses that each agent has used lately.
"""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from msgspec import Struct

from egressgate.proxy.access.store.writer import StoreWriter, Table
from egressgate.proxy.policy.addresses import address_forms
from egressgate.proxy.policy.agents import matches
from egressgate.proxy.policy.destination import Host
from egressgate.proxy.policy.patterns import Pattern, overlap
from egressgate.proxy.policy.restrictions import EVERYONE, Halted
from egressgate.proxy.policy.rules import RuleIndex

KINDS = ("halt", "host_halt")
SIGHTINGS = "sighting"
_LATELY = 24 * 3600
_RENEWAL = 3600
"""A sighting lasts this many seconds longer, so that an agent's traffic changes the store only that often."""
_MOST_ADDRESSES = 4096
"""An agent with more than this loses those that it has not used for the longest time."""


class Halt(Struct, frozen=True, omit_defaults=True):
    actor: str
    since: float
    by_limited_scope: bool = False
    """Whether its actor may halt only some agents. Such an admin can lift no other halt."""


class Sighting(Struct, frozen=True):
    """An agent's use of a client address. Its key is the agent's name and the address."""

    expires: float


class Halts:
    def __init__(self, writer: StoreWriter) -> None:
        self._of_agents, self._of_hosts = (Table(writer, kind, Halt) for kind in KINDS)
        self._by_has_wildcard = self._of_agents.index(lambda pattern, _: "*" in pattern)
        self._index_hosts()
        self._of_hosts.listeners.append(lambda key, old, new: self._index_hosts())
        self.sightings = Table(
            writer, SIGHTINGS, Sighting, routine=True, stand_in=lambda: Sighting(time.time() + _LATELY)
        )
        self._sightings_by_agent = self.sightings.index(lambda key, _: key.partition(" ")[0])
        self._sightings_by_address = self.sightings.index(lambda key, _: key.partition(" ")[2])
        self._halted_by_address: dict[str, set[str]] = {}
        """The answers of `halted_at`, since one address may have had any number of agents."""
        self.sightings.listeners.append(self._sighting_changed)
        for table in (self._of_agents, self._of_hosts):
            table.listeners.append(lambda key, old, new: self._halted_by_address.clear())
        self.on_halted_address: Callable[[str], object] = lambda address: None
        """This is called with each address at which an agent that is already halted is first seen."""

    def __len__(self) -> int:
        return len(self._of_agents) + len(self._of_hosts)

    def items(self) -> list[tuple[Halted, Halt]]:
        return [(Halted.from_key(key), halt) for key, halt in (*self._of_agents.items(), *self._of_hosts.items())]

    def get(self, halted: Halted) -> Halt | None:
        return self._table(halted).get(halted.key)

    def begin(self, halted: Halted, halt: Halt) -> None:
        """Put a halt in force at once."""
        self._table(halted).close(halted.key, halt)

    async def lift(self, halted: Halted) -> None:
        await self._table(halted).open({halted.key: None})

    def on_begin(self, listener: Callable[[Halted], object]) -> None:
        """Tell a listener of each halt that begins, here or at another replica."""
        for table in (self._of_agents, self._of_hosts):
            table.listeners.append(lambda key, old, new: new and listener(Halted.from_key(key)))

    def stops_agent(self, agent: str | None) -> bool:
        if not self._of_agents:
            return False
        if self._of_agents.get(EVERYONE) or (agent and self._of_agents.get(agent)):
            return True
        return any(matches(agent, pattern) for pattern in self._by_has_wildcard.find(True))

    def stops_host(self, agent: str | None, host: Host, port: int, addresses: Sequence[Host] = ()) -> bool:
        """Return whether a halt covers this host, or an address that it resolved to, as a deny would."""
        if not self._denies:
            return False
        hosts = (host, *addresses)
        forms = (form for each in hosts for form in ((each,) if isinstance(each, str) else address_forms(each)))
        denies = (deny for form in forms for tier in self._index.tiers(form) for deny in tier)
        return any(deny.fits(port) and deny.is_for(agent) for deny in denies)

    def stops_any(self, agent: str | None, patterns: Iterable[Pattern]) -> bool:
        """Return whether a halt covers some host that one of these patterns matches, on any port."""
        denies = [deny for deny in self._denies if deny.is_for(agent)]
        return bool(denies) and any(overlap(deny.host, pattern) for pattern in patterns for deny in denies)

    def note_address(self, agent: str, address: str) -> None:
        """Remember that an agent has used a client address."""
        key, expires = f"{agent} {address}", time.time() + _LATELY
        if (known := self.sightings.get(key)) and known.expires >= expires:
            return
        self.sightings.close(key, Sighting(expires + _RENEWAL))
        if len(own := self._sightings_by_agent.find(agent)) > _MOST_ADDRESSES:
            self.sightings.close(next(iter(own)), None)

    def agents_at(self, address: str) -> Iterator[str]:
        """Yield the agents that have used this address lately."""
        return (key.partition(" ")[0] for key in self._sightings_by_address.find(address))

    def halted_at(self, address: str) -> Collection[str]:
        """Return the `agent` of each halt that covers an agent which has used this address lately.

        The other methods take such a pattern in place of a name, since only a pattern that is as wide matches it.
        """
        if not (len(self) and self._sightings_by_address.find(address)):
            return ()
        if address not in self._halted_by_address:
            self._halted_by_address[address] = self._patterns_covering(self.agents_at(address))
        return self._halted_by_address[address]

    async def sweep(self, now: float) -> None:
        """Forget old sightings. Those of a halted agent stay, or it could wait for its addresses to open."""
        for key, sighting in self.sightings.items():
            if now >= sighting.expires and self._patterns_covering([key.partition(" ")[0]]):
                self.sightings.close(key, Sighting(now + _RENEWAL))
        await self.sightings.sweep(lambda sighting: now >= sighting.expires)

    def _patterns_covering(self, agents: Iterable[str]) -> set[str]:
        names = set(agents)
        patterns = {halted.agent for halted, _ in self.items()} - {EVERYONE}
        wildcards = (each for each in patterns if "*" in each)
        return (patterns & names) | {each for each in wildcards if any(matches(name, each) for name in names)}

    def _sighting_changed(self, key: str, old: Sighting | None, new: Sighting | None) -> None:
        agent, _, address = key.partition(" ")
        if new is None:
            self._halted_by_address.pop(address, None)
        elif old is None and (patterns := self._patterns_covering([agent])):
            self._halted_by_address.get(address, set()).update(patterns)
            self.on_halted_address(address)

    def _table(self, halted: Halted) -> Table[Halt]:
        return self._of_hosts if halted.host else self._of_agents

    def _index_hosts(self) -> None:
        self._denies = [Halted.from_key(key).as_deny() for key, _ in self._of_hosts.items()]
        self._index = RuleIndex(self._denies)
