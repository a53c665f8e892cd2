"""Which addresses are public, and which are never dialled.

The tables are ours because `ipaddress.is_global` changes between Python's patch releases.
They follow IANA's special-purpose address registries.
"""

from collections.abc import Iterable
from enum import Enum, auto
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network

from egressgate.proxy.policy.destination import Address

type Network = IPv4Network | IPv6Network


class AddressKind(Enum):
    PUBLIC = auto()
    PRIVATE = auto()
    METADATA = auto()
    NOT_A_HOST = auto()


def _networks(*ranges: str) -> tuple[Network, ...]:
    return tuple(ip_network(text) for text in ranges)


_METADATA = _networks(
    "169.254.0.0/16",  # link-local, where most clouds keep credentials
    "fe80::/10",
    "fd00:ec2::/32",  # AWS
    "fd20:ce::254",  # Google Cloud
    "168.63.129.16",  # Azure
    "100.100.100.200",  # Alibaba Cloud
    "fd00:100::100:200",
    "192.0.0.192",  # Oracle Cloud
    "fd00:c1::a9fe:a9fe",
    "fd00:a9fe:a9fe::1",  # Akamai (Linode)
    "fd00:42::42",  # Scaleway
    "100.96.0.96",  # Volcengine and BytePlus
    "100.80.80.80",  # UCloud
)
METADATA_NAMES = frozenset(("metadata.google.internal", "metadata.goog", "instance-data.ec2.internal"))
# Dialling the unspecified address reaches the proxy's own machine.
_NOT_A_HOST = _networks("0.0.0.0/8", "224.0.0.0/4", "255.255.255.255", "::", "ff00::/8")
_PRIVATE = _networks(
    *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "127.0.0.0/8"),
    *("192.0.0.0/24", "192.88.99.0/24", "198.18.0.0/15", "240.0.0.0/4"),
    *("192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24"),
    *("2001::/23", "2001:db8::/32", "2002::/16", "3fff::/20"),
)
_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
_IPV4_IN_LOW_BITS = (_NAT64, *_networks("64:ff9b:1::/96", "::ffff:0:0:0/96", "::/96"))
SPECIAL_RANGES = (
    *_METADATA,
    *_NOT_A_HOST,
    *_PRIVATE,
    _GLOBAL_UNICAST,
    *_IPV4_IN_LOW_BITS,
    *_networks("2001::/32", "::1"),
)
"""An address's kind changes only at the edges of these ranges, or with the IPv4 address embedded in it."""


def address_forms(address: Address) -> tuple[Address, ...]:
    """Return the address, and any IPv4 address that a translator or a tunnel would deliver it to."""
    return (address,) if isinstance(address, IPv4Address) else _ipv6_forms(address)


@lru_cache(maxsize=4096)
def _ipv6_forms(address: IPv6Address) -> tuple[Address, ...]:
    if int(address) <= 1:  # :: and ::1 embed nothing
        return (address,)
    if within(address, _IPV4_IN_LOW_BITS):
        return (address, IPv4Address(int(address) & 0xFFFFFFFF))
    if address.sixtofour:
        return (address, address.sixtofour)
    return (address, address.teredo[1]) if address.teredo else (address,)


@lru_cache(maxsize=4096)
def classify(address: Address) -> AddressKind:
    if leads_into(address, _METADATA):
        return AddressKind.METADATA
    if leads_into(address, _NOT_A_HOST):
        return AddressKind.NOT_A_HOST
    if address in _NAT64:
        return classify(address_forms(address)[1])
    if within(address, _PRIVATE) or (isinstance(address, IPv6Address) and address not in _GLOBAL_UNICAST):
        return AddressKind.PRIVATE
    return AddressKind.PUBLIC


def is_public(network: Network) -> bool:
    """Return whether a range holds no private address."""
    is_global = isinstance(network, IPv4Network) or network.subnet_of(_GLOBAL_UNICAST)
    return is_global and not any(network.version == each.version and network.overlaps(each) for each in _PRIVATE)


def within(address: Address, networks: Iterable[Network]) -> bool:
    for network in networks:  # noqa: SIM110  # Every request comes here, and a generator costs more than the search.
        if address in network:
            return True
    return False


def leads_into(address: Address, networks: tuple[Network, ...]) -> bool:
    """Return whether any form of the address is in one of the networks."""
    for form in address_forms(address):
        for network in networks:
            if form in network:
                return True
    return False


def well_known_addresses(name: str) -> tuple[Address, ...]:
    """Return what a name means on any network. It is judged by that when an upstream proxy is to resolve it."""
    if name in METADATA_NAMES:
        return (IPv4Address("169.254.169.254"),)
    return (IPv4Address("127.0.0.1"),) if f".{name}".endswith(".localhost") else ()
