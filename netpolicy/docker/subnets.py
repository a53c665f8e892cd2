"""How a sandbox subnet is laid out, and finding one that clashes with nothing.

The gateway's address comes first and nobody has it. The proxy is next. `egressgate run` picks from the rest of
the lower half, and Docker hands out the upper half, so no container gets the proxy's address by chance.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv4Network, ip_network
from pathlib import Path
from typing import TYPE_CHECKING

from egressgate.proxy.common.errors import SetupError

if TYPE_CHECKING:  # Offline commands use this module, and start without Docker's client library.
    import docker

POOL = IPv4Network("10.213.0.0/16")
_PREFIX_LENGTH = 22
_MAX_PREFIX = 28


def parse_subnet(text: str) -> IPv4Network:
    try:
        subnet = IPv4Network(text)
    except ValueError:
        subnet = None
    if subnet is None or not 8 <= subnet.prefixlen <= _MAX_PREFIX or subnet.is_loopback or subnet.is_link_local:
        raise SetupError(
            f"{text!r} is not a subnet to use: write an IPv4 one from /8 to /{_MAX_PREFIX}, such as 10.213.0.0/22."
        )
    return subnet


def gateway_of(subnet: IPv4Network) -> IPv4Address:
    return subnet[1]


def proxy_of(subnet: IPv4Network) -> IPv4Address:
    return subnet[2]


def dynamic_range(subnet: IPv4Network) -> IPv4Network:
    return list(subnet.subnets())[1]


def choose_subnet(client: docker.DockerClient, wanted: IPv4Network | None, *avoid: IPv4Network) -> IPv4Network:
    taken = [*_in_use(client), *((subnet, "the stack's other network") for subnet in avoid)]
    for subnet in [wanted] if wanted else POOL.subnets(new_prefix=_PREFIX_LENGTH):
        clash = next((f"{other} ({user})" for other, user in taken if other.overlaps(subnet)), None)
        if clash is None:
            return subnet
    raise SetupError(f"{wanted or POOL} overlaps {clash}. Choose a free subnet with --subnet.")


def _in_use(client: docker.DockerClient) -> Iterator[tuple[IPv4Network, str]]:
    for network in client.networks.list():
        for pool in network.attrs["IPAM"].get("Config") or ():
            if isinstance(subnet := ip_network(pool["Subnet"], strict=False), IPv4Network):
                yield subnet, f"Docker network {network.name}"
    routes = Path("/proc/thread-self/net/route")
    for route, interface in parse_routes(routes.read_text() if routes.exists() else ""):
        if route.prefixlen >= 8:  # Skip the default route, and the two halves of one that a VPN adds.
            yield route, f"a route through {interface}"


def parse_routes(table: str) -> Iterator[tuple[IPv4Network, str]]:
    """Yield each destination in the text of /proc/net/route, with its interface."""
    for fields in map(str.split, table.splitlines()[1:]):
        address, mask = (IPv4Address(int(fields[at], 16).to_bytes(4, sys.byteorder)) for at in (1, 7))
        yield IPv4Network((address, int(mask).bit_count()), strict=False), fields[0]
