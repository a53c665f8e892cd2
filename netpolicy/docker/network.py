"""The first layer: an internal Docker network with a fixed bridge name and no address on the bridge."""

from __future__ import annotations

import hashlib
import re
import socket
from ipaddress import IPv4Address, IPv4Network, ip_network
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from egressgate.netpolicy.docker import subnets
from egressgate.netpolicy.firewall.rules import Fence, parse_bridge
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.guard_reports import Drift, DriftKind
from egressgate.proxy.net.endpoints import Endpoint, parse_endpoint
from egressgate.proxy.policy.destination import parse_address

if TYPE_CHECKING:  # Offline commands use this module, and start without Docker's client library.
    import docker

DEFAULT_NAME = "egressgate"
PROXY_PORT = 3128
_WEB_PORTS = (80, 443)
_MADE_BY_US_LABEL = "egressgate.made"
_PROXY_LABEL = "egressgate.proxy"
_BRIDGE_NAME = "com.docker.network.bridge.name"
_NO_ADDRESS = "com.docker.network.bridge.inhibit_ipv4"
_MTU = "com.docker.network.driver.mtu"


class Network(Struct, frozen=True, kw_only=True):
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
    def fence(self) -> Fence:
        address = parse_address(self.proxy.host)
        # At the gateway's address the proxy runs on the host, whose port 53 may be a resolver that forwards.
        own_address = address != self.gateway
        return Fence(self.bridge, address, self.proxy.port, dns=own_address).with_ports(_WEB_PORTS * own_address)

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


def find_network(client: docker.DockerClient, name: str, proxy: Endpoint | None = None) -> Network | None:
    if (found := lookup(client, name)) is None:
        return None
    if found.attrs["Driver"] != "bridge":
        raise SetupError(f"The Docker network {name} is not a bridge. Choose another name with --network.")
    subnet, pool = subnet_of(found)
    labels = found.attrs.get("Labels") or {}
    dynamic = IPv4Network(pool.get("IPRange") or subnet, strict=False)
    # With no range of its own Docker counts up from the bottom, so the top is the address that it gives last.
    usual = subnets.proxy_of(subnet) if subnets.proxy_of(subnet) not in dynamic else subnet[-2]
    return Network(
        name=name,
        bridge=_bridge_of(found),
        subnet=subnet,
        gateway=IPv4Address(pool.get("Gateway") or subnets.gateway_of(subnet)),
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
) -> Network:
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
        raise SetupError(
            f"--proxy must be in the lower half of {network.subnet}, such as {subnets.proxy_of(network.subnet)}."
        )
    return network


def create_network(client: docker.DockerClient, network: Network) -> None:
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
) -> Network:
    bridge = parse_bridge(bridge or default_bridge(parse_name(name)))
    for other in client.networks.list():
        if other.attrs["Driver"] == "bridge" and _bridge_of(other) == bridge:
            raise SetupError(
                f"The Docker network {other.name} already has the bridge {bridge}. Choose another --bridge."
            )
    if _interface_exists(bridge):
        raise SetupError(f"This host already has an interface named {bridge}. Choose another --bridge.")
    subnet = subnets.choose_subnet(client, subnet)
    return Network(
        name=name,
        bridge=bridge,
        subnet=subnet,
        gateway=subnets.gateway_of(subnet),
        dynamic=subnets.dynamic_range(subnet),
        proxy=proxy or Endpoint(str(subnets.proxy_of(subnet)), PROXY_PORT),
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

    pool = IPAMPool(str(subnet), str(subnets.dynamic_range(subnet)), str(subnets.gateway_of(subnet)))
    client.networks.create(
        name,
        driver="bridge",
        internal=internal,
        options=options,
        labels={_MADE_BY_US_LABEL: "true", **labels},
        ipam=IPAMConfig(pool_configs=[pool]),
        check_duplicate=True,
    )
