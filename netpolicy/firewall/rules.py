"""The rules as data. Each back end writes these, and reads what is installed back into them."""

import re
from collections.abc import Iterable
from enum import StrEnum
from ipaddress import ip_network

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.messages import Drift, DriftKind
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
        """Return the rule as iptables-save writes it."""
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
    # A "+" is not allowed, because iptables would read it as a wildcard.
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,14}", name):
        raise SetupError(f"{name!r} cannot name a bridge or a tap: use up to 15 letters, digits, dots, - and _.")
    return name


class FirewallSpec(Struct, frozen=True):
    """What the firewall enforces: on `bridge`, only traffic to the proxy's client ports passes, with its replies."""

    bridge: str
    address: Address
    port: int
    dns: bool = False
    transparent_ports: frozenset[int] = frozenset()
    """The proxy's further TCP ports, for clients that do not use a proxy setting."""

    def with_ports(self, ports: Iterable[int]) -> "FirewallSpec":
        return replace(
            self, transparent_ports=self.transparent_ports.union(ports) - {self.port, *([DNS_PORT] * self.dns)}
        )

    def limited_to(self, installed: Iterable[str]) -> "FirewallSpec":
        """Return the fence with only those transparent ports that are installed.

        A port that is still closed is safe.
        """
        ports = set(installed)
        return replace(
            self, transparent_ports=frozenset(tcp_port for tcp_port in self.transparent_ports if str(tcp_port) in ports)
        )

    @property
    def proxy(self) -> str:
        return join_authority(str(self.address), self.port)

    def rules(self, family: Family) -> list[FirewallRule]:
        return [*(self._allow_rules(family) if self.has_family(family) else ()), FirewallRule(target="DROP")]

    def has_family(self, family: Family) -> bool:
        return family is (Family.IPV4 if self.address.version == 4 else Family.IPV6)

    def _allow_rules(self, family: Family) -> list[FirewallRule]:
        proxy, rules = str(ip_network(self.address)), []
        # A reply must belong to a connection, so that forging the proxy's address opens nothing.
        reply = Match("conntrack", (("ctstate", "ESTABLISHED"), ("ctdir", "REPLY")))
        dns = [("udp", DNS_PORT), ("tcp", DNS_PORT)] if self.dns else []
        for protocol, port in [
            ("tcp", self.port),
            *dns,
            *(("tcp", tcp_port) for tcp_port in sorted(self.transparent_ports)),
        ]:
            to_port, from_port = (Match(protocol, ((end, str(port)),)) for end in ("dport", "sport"))
            rules.append(FirewallRule(destination=proxy, protocol=protocol, matches=(to_port,), target="RETURN"))
            rules.append(FirewallRule(source=proxy, protocol=protocol, matches=(from_port, reply), target="RETURN"))
        # IPv6 needs these to find neighbours. IPv4 uses ARP, which the firewall does not see.
        if family is Family.IPV6:
            for kind in _NEIGHBOUR_DISCOVERY:
                match = Match("icmp6", (("icmpv6-type", kind),))
                rules.append(FirewallRule(protocol="ipv6-icmp", matches=(match,), target="RETURN"))
        return rules


class Installed(Struct, frozen=True):
    """What is installed for a fence in one family's mangle table."""

    hooks: list[str | None]
    """For each rule of PREROUTING, the bridge's name if the rule is exactly a hook of ours, and otherwise None."""
    chain_exists: bool
    chain_matches: bool
    dropped: int
    lacks_ports: bool = False
    ports_hidden: bool = False
    """Whether the chain matches except for its ports, which this host's iptables is too old to print."""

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
