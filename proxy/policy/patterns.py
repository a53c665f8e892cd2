"""Patterns of hosts: a name, a name with what is below it, or a range. Rules, tokens and halts have them."""

import re
from ipaddress import IPv6Address, ip_network

from msgspec import Struct

from egressgate.proxy.policy.addresses import Network
from egressgate.proxy.policy.destination import (
    Host,
    Malformed,
    parse_address,
    parse_host,
)


class NamePattern(Struct, frozen=True):
    name: str
    itself: bool
    below: bool

    def __str__(self) -> str:
        if not self.below:
            return self.name
        return f".{self.name}" if self.itself else f"*.{self.name}"


class RangePattern(Struct, frozen=True):
    network: Network

    def __str__(self) -> str:
        return str(self.network.network_address if self.network.num_addresses == 1 else self.network)


class Everything(Struct, frozen=True):
    """The pattern `*`, which only a deny or a public rule may use."""

    def __str__(self) -> str:
        return "*"


type Pattern = NamePattern | RangePattern | Everything


def only_host(pattern: Pattern) -> Host | None:
    """Return the pattern's host if it matches exactly one, and otherwise None."""
    match pattern:
        case NamePattern(name, below=False):
            return name
        case RangePattern(network) if network.num_addresses == 1:
            return network.network_address
    return None


def covers(wide: Pattern, narrow: Pattern) -> bool:
    """Return whether `wide` matches every host that `narrow` matches."""
    match wide, narrow:
        case NamePattern() as one, NamePattern() as other:
            if one.name == other.name:
                return one.itself >= other.itself and one.below >= other.below
            return one.below and other.name.endswith(f".{one.name}")
        case RangePattern(outer), RangePattern(inner):
            return inner.network_address in outer and inner.prefixlen >= outer.prefixlen
    return isinstance(wide, Everything)


def overlap(one: Pattern, other: Pattern) -> bool:
    return covers(one, other) or covers(other, one)


def parse_pattern(text: str) -> Pattern:
    if text == "*":
        return Everything()
    if "/" in text:
        return RangePattern(parse_network(text))
    prefix = "*." if text.startswith("*.") else "." if text.startswith(".") else ""
    if "*" in text.removeprefix(prefix):
        raise Malformed('a wildcard is a whole first label, as in "*.example.org"; for addresses write a range')
    host = parse_host(text.removeprefix(prefix))
    if isinstance(host, str):
        return NamePattern(host, itself=prefix != "*.", below=prefix != "")
    if prefix:
        raise Malformed("an address takes no wildcard: write a range, such as 10.20.0.0/16")
    return RangePattern(ip_network(host))


def parse_network(text: str) -> Network:
    """Parse an address or a CIDR range. An IPv4-mapped IPv6 range comes out as IPv4."""
    first, slash, bits = text.removeprefix("[").removesuffix("]").partition("/")
    address = parse_address(first)
    if not slash:
        return ip_network(address)
    mapped = ":" in first and not isinstance(address, IPv6Address)
    length = int(bits) - 96 * mapped if re.fullmatch(r"0|[1-9][0-9]{0,2}", bits) else -1
    if not 0 <= length <= address.max_prefixlen:
        raise Malformed("a range is an address and a prefix length, such as 10.20.0.0/16")
    network = ip_network(f"{address}/{length}", strict=False)
    if network.network_address != address:
        raise Malformed(f"it has bits set past the prefix: write {network} for the range or {address} alone")
    return network
