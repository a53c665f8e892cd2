"""The first layer: an internal Docker network with a fixed bridge name and no address on the bridge.

The gateway's address comes first and nobody has it. The proxy is next. `egressgate run` picks from the rest of the
lower half, and Docker hands out the upper half, so no container gets the proxy's address by chance.
"""

from __future__ import annotations

import hashlib
import re
import socket
import sys
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv4Network, ip_network
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from egressgate.netpolicy.firewall.rules import FirewallSpec, parse_bridge
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.messages import Drift, DriftKind
from egressgate.proxy.net.endpoints import Endpoint, parse_endpoint
from egressgate.proxy.policy.destination import parse_address

if TYPE_CHECKING:  # Offline commands use this module, and start without Docker's client library.
    import docker

POOL = IPv4Network("10.213.0.0/16")
_PREFIX_LENGTH = 22
_MAX_PREFIX = 28
DEFAULT_NAME = "egressgate"
PROXY_PORT = 3128
_WEB_PORTS = (80, 443)
_MADE_BY_US_LABEL = "egressgate.made"
_PROXY_LABEL = "egressgate.proxy"
_BRIDGE_NAME = "com.docker.network.bridge.name"
_NO_ADDRESS = "com.docker.network.bridge.inhibit_ipv4"
_MTU = "com.docker.network.driver.mtu"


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
    for route, interface in parse_routes(Path("/proc/thread-self/net/route").read_text()):
        if route.prefixlen >= 8:  # Skip the default route, and the two halves of one that a VPN adds.
            yield route, f"a route through {interface}"


def parse_routes(table: str) -> Iterator[tuple[IPv4Network, str]]:
    """Yield each destination in the text of /proc/net/route, with its interface."""
    for fields in map(str.split, table.splitlines()[1:]):
        address, mask = (IPv4Address(int(fields[at], 16).to_bytes(4, sys.byteorder)) for at in (1, 7))
        yield IPv4Network((address, int(mask).bit_count()), strict=False), fields[0]


class SandboxNetwork(Struct, frozen=True, kw_only=True):
    """A sandbox network, which either exists or is planned."""

    name: str
    bridge: str
    subnet: IPv4Network
    gateway: IPv4Address
    dynamic: IPv4Network
    proxy: Endpoint
    internal: bool = True
    exists: bool = False
    ours: bool = True
    """This is False for an adopted network, which we must not remove."""

    @property
    def fence(self) -> FirewallSpec:
        address = parse_address(self.proxy.host)
        # At the gateway's address the proxy runs on the host, whose port 53 may be a resolver that forwards.
        own_address = address != self.gateway
        return FirewallSpec(self.bridge, address, self.proxy.port, dns=own_address).with_ports(_WEB_PORTS * own_address)

    @property
    def drift(self) -> list[Drift]:
        return (
            [] if self.internal else [Drift(DriftKind.NETWORK_OPEN, f"the Docker network {self.name} is not internal")]
        )


def parse_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,50}", name) or name in ("none", "host", "bridge", "default"):
        raise SetupError(f"{name!r} cannot name a sandbox network: use lower-case letters, digits and hyphens.")
    return name


def outside_name(name: str) -> str:
    return f"{name}-outside"


def lookup(client: docker.DockerClient, name: str) -> Any:
    """Return the network with exactly this name. Docker's own look-up also matches a part of a name or of an id."""
    return next((network for network in client.networks.list(names=[name]) if network.name == name), None)


def subnet_of(found: Any) -> tuple[IPv4Network, dict[str, str]]:
    for pool in found.attrs["IPAM"].get("Config") or ():
        if isinstance(subnet := ip_network(pool["Subnet"], strict=False), IPv4Network):
            return subnet, pool
    raise SetupError(f"The Docker network {found.name} has no IPv4 subnet. Choose another name with --network.")


def find_network(client: docker.DockerClient, name: str, proxy: Endpoint | None = None) -> SandboxNetwork | None:
    if (found := lookup(client, name)) is None:
        return None
    if found.attrs["Driver"] != "bridge":
        raise SetupError(f"The Docker network {name} is not a bridge. Choose another name with --network.")
    subnet, pool = subnet_of(found)
    labels = found.attrs.get("Labels") or {}
    dynamic = IPv4Network(pool.get("IPRange") or subnet, strict=False)
    # With no range of its own Docker counts up from the bottom, so the top is the address that it gives last.
    usual = proxy_of(subnet) if proxy_of(subnet) not in dynamic else subnet[-2]
    return SandboxNetwork(
        name=name,
        bridge=_bridge_of(found),
        subnet=subnet,
        gateway=IPv4Address(pool.get("Gateway") or gateway_of(subnet)),
        dynamic=dynamic,
        proxy=proxy or parse_endpoint(labels.get(_PROXY_LABEL) or f"{usual}:{PROXY_PORT}"),
        internal=found.attrs["Internal"],
        exists=True,
        ours=_MADE_BY_US_LABEL in labels,
    )


def plan_network(
    client: docker.DockerClient,
    name: str,
    subnet: IPv4Network | None = None,
    bridge: str | None = None,
    proxy: Endpoint | None = None,
) -> SandboxNetwork:
    """Return the network of this name if it can be adopted, or else the one that `create_network` would make."""
    network = find_network(client, name, proxy) or _new_network(client, name, subnet, bridge, proxy)
    fix = f"Remove it with `docker network rm {name}`, or choose another name with --network."
    if not network.internal:
        raise SetupError(f"The Docker network {name} is not internal, so it leaks DNS whatever the rules say. {fix}")
    if subnet not in (None, network.subnet) or bridge not in (None, network.bridge):
        raise SetupError(
            f"The Docker network {name} already has {network.subnet} and the bridge {network.bridge}. {fix}"
        )
    address = network.fence.address
    if address not in network.subnet or (
        not network.exists and (address in network.dynamic or address == network.gateway)
    ):
        raise SetupError(f"--proxy must be in the lower half of {network.subnet}, such as {proxy_of(network.subnet)}.")
    return network


def create_network(client: docker.DockerClient, network: SandboxNetwork) -> None:
    options = {_BRIDGE_NAME: network.bridge, _NO_ADDRESS: "true"}
    _create(client, network.name, network.subnet, options, {_PROXY_LABEL: str(network.proxy)}, internal=True)


def create_outside(client: docker.DockerClient, name: str, subnet: IPv4Network) -> None:
    """Create the proxy's second network. It copies the MTU, which Docker applies only to its default network."""
    default = lookup(client, "bridge")
    mtu = default and (default.attrs.get("Options") or {}).get(_MTU)
    _create(client, outside_name(name), subnet, {_MTU: mtu} if mtu else {}, {}, internal=False)


def remove_if_ours(client: docker.DockerClient, name: str) -> None:
    if (found := lookup(client, name)) and _MADE_BY_US_LABEL in (found.attrs.get("Labels") or {}):
        found.remove()


def _new_network(
    client: docker.DockerClient, name: str, subnet: IPv4Network | None, bridge: str | None, proxy: Endpoint | None
) -> SandboxNetwork:
    bridge = parse_bridge(bridge or default_bridge(parse_name(name)))
    for other in client.networks.list():
        if other.attrs["Driver"] == "bridge" and _bridge_of(other) == bridge:
            raise SetupError(
                f"The Docker network {other.name} already has the bridge {bridge}. Choose another --bridge."
            )
    if _interface_exists(bridge):
        raise SetupError(f"This host already has an interface named {bridge}. Choose another --bridge.")
    subnet = choose_subnet(client, subnet)
    return SandboxNetwork(
        name=name,
        bridge=bridge,
        subnet=subnet,
        gateway=gateway_of(subnet),
        dynamic=dynamic_range(subnet),
        proxy=proxy or Endpoint(str(proxy_of(subnet)), PROXY_PORT),
    )


def default_bridge(name: str) -> str:
    return f"eg-{name}" if len(name) <= 12 else f"eg-{name[:5]}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def _interface_exists(name: str) -> bool:
    return any(name == other for _, other in socket.if_nameindex())


def _bridge_of(found: Any) -> str:
    return str((found.attrs.get("Options") or {}).get(_BRIDGE_NAME) or f"br-{found.id[:12]}")


def _create(
    client: docker.DockerClient,
    name: str,
    subnet: IPv4Network,
    options: dict[str, str],
    labels: dict[str, str],
    *,
    internal: bool,
) -> None:
    from docker.types import IPAMConfig, IPAMPool

    pool = IPAMPool(str(subnet), str(dynamic_range(subnet)), str(gateway_of(subnet)))
    client.networks.create(
        name,
        driver="bridge",
        internal=internal,
        options=options,
        labels={_MADE_BY_US_LABEL: "true", **labels},
        ipam=IPAMConfig(pool_configs=[pool]),
        check_duplicate=True,
    )
