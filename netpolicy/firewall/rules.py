"""The rules as data. Each back end writes these, and reads what is installed back into them."""

import re
from collections.abc import Iterable
from enum import StrEnum
from ipaddress import ip_network

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.guard_reports import Drift, DriftKind
from egressgate.proxy.policy.destination import Address, join_authority

CHAIN_PREFIX = "EGRESSGATE-"
DNS_PORT = 53
_NEIGHBOUR_DISCOVERY = ("135", "136")


class Family(StrEnum):
    IPV4 = "IPv4"
    IPV6 = "IPv6"


class Match(Struct, frozen=True):
    module: str
    options: tuple[tuple[str, str], ...]


class FirewallRule(Struct, frozen=True, kw_only=True):
    target: str
    source: str | None = None
    destination: str | None = None
    interface: str | None = None
    protocol: str | None = None
    matches: tuple[Match, ...] = ()

    def __str__(self) -> str:
        """As iptables-save writes it."""
        selectors = (("s", self.source), ("d", self.destination), ("i", self.interface), ("p", self.protocol))
        words = [f"-{letter} {value}" for letter, value in selectors if value]
        for match in self.matches:
            words += [f"-m {match.module}", *(f"--{name} {value}" for name, value in match.options)]
        return " ".join([*words, f"-j {self.target}"])


def hook(bridge: str) -> FirewallRule:
    return FirewallRule(interface=bridge, target=chain_name(bridge))


def chain_name(bridge: str) -> str:
    return CHAIN_PREFIX + bridge


def parse_bridge(name: str) -> str:
    # No "+", which iptables would read as a wildcard.
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,14}", name):
        raise SetupError(f"{name!r} cannot name a bridge: use up to 15 letters, digits, dots, hyphens and underscores.")
    return name


class Fence(Struct, frozen=True):
    """On `bridge`, nothing passes but traffic to the proxy's client ports, and its replies."""

    bridge: str
    address: Address
    port: int
    dns: bool = False
    doors: frozenset[int] = frozenset()
    """More TCP ports of the proxy's, for clients that know no proxy."""

    def with_doors(self, ports: Iterable[int]) -> "Fence":
        return replace(self, doors=self.doors.union(ports) - {self.port, *([DNS_PORT] * self.dns)})

    def as_far_as(self, installed: Iterable[str]) -> "Fence":
        """Without the doors that are not among these ports. A door that is still shut breaks no promise."""
        ports = set(installed)
        return replace(self, doors=frozenset(door for door in self.doors if str(door) in ports))

    @property
    def proxy(self) -> str:
        return join_authority(str(self.address), self.port)

    def rules(self, family: Family) -> list[FirewallRule]:
        return [*(self._openings(family) if self.is_at(family) else ()), FirewallRule(target="DROP")]

    def is_at(self, family: Family) -> bool:
        return family is (Family.IPV4 if self.address.version == 4 else Family.IPV6)

    def _openings(self, family: Family) -> list[FirewallRule]:
        proxy, rules = str(ip_network(self.address)), []
        # A reply must belong to a connection, so that forging the proxy's address opens nothing.
        reply = Match("conntrack", (("ctstate", "ESTABLISHED"), ("ctdir", "REPLY")))
        dns = [("udp", DNS_PORT), ("tcp", DNS_PORT)] if self.dns else []
        for protocol, port in [("tcp", self.port), *dns, *(("tcp", door) for door in sorted(self.doors))]:
            to_port, from_port = (Match(protocol, ((end, str(port)),)) for end in ("dport", "sport"))
            rules.append(FirewallRule(destination=proxy, protocol=protocol, matches=(to_port,), target="RETURN"))
            rules.append(FirewallRule(source=proxy, protocol=protocol, matches=(from_port, reply), target="RETURN"))
        if family is Family.IPV6:  # What ARP does for IPv4, below the firewall.
            for kind in _NEIGHBOUR_DISCOVERY:
                match = Match("icmp6", (("icmpv6-type", kind),))
                rules.append(FirewallRule(protocol="ipv6-icmp", matches=(match,), target="RETURN"))
        return rules


class Installed(Struct, frozen=True):
    """What one family's mangle table holds of a fence."""

    hooks: list[str | None]
    """Each rule of PREROUTING: the bridge's name if it is exactly a hook of ours, else None."""
    chain_exists: bool
    chain_matches: bool
    dropped: int
    lacks_doors: bool = False
    ports_hidden: bool = False
    """The chain matches but for its ports, which this host's iptables is too old to print."""

    def drift(self, bridge: str, family: Family) -> Drift | None:
        if not self.chain_exists or bridge not in self.hooks:
            return Drift(DriftKind.RULES_MISSING, f"the {family} rules for {bridge} are missing")
        if not self.chain_matches and not self.ports_hidden:
            return Drift(DriftKind.RULES_ALTERED, f"the {family} rules in {chain_name(bridge)} are not the right ones")
        if None in self.hooks[: self.hooks.index(bridge)]:  # Our other bridges' hooks see none of this one's packets.
            return Drift(
                DriftKind.NOT_FIRST, f"another {family} rule comes before the one for {bridge} in mangle PREROUTING"
            )
        if self.ports_hidden:
            return Drift(
                DriftKind.UNKNOWN, f"this host's iptables is too old to show the ports in {chain_name(bridge)}"
            )
        return None
