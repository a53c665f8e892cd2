"""Checking a sandbox network for drift: in its firewall, and in the containers that are on it.

Root reads the rules itself, and anyone else takes the guard's word.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import ip_address
from typing import Any

import docker
import docker.errors
import msgspec

from egressgate.netpolicy.admin_client import AdminClient
from egressgate.netpolicy.docker.network import SandboxNetwork
from egressgate.netpolicy.firewall import tools
from egressgate.netpolicy.firewall.backend import Tables, choose_backend
from egressgate.netpolicy.firewall.firewall import Firewall, find_bridge
from egressgate.netpolicy.firewall.guard import with_transparent_ports
from egressgate.netpolicy.firewall.rules import FirewallSpec
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.messages import MAX_AGE, MOST_SIGHTINGS, Drift, DriftKind, ReceivedReport, Sightings

# NET_RAW can forge addresses and answer ARP in the proxy's name. NET_ADMIN can take its address.
_DANGEROUS = ("NET_RAW", "NET_ADMIN")
_GIVEN_BY_DEFAULT = {"NET_RAW"}

_LONGEST_SILENCE = 20
"""Seconds. On a slow machine, a guard that is well may take this long over a round."""
_POLL = 0.2


def members(client: docker.DockerClient, name: str) -> list[Any]:
    """Return the running containers on a network, and those that share a network stack with one of them."""
    running = client.containers.list(ignore_removed=True)
    attached = [container for container in running if name in _networks(container)]
    stacks = {f"container:{key}" for container in attached for key in (container.id, container.name)}
    return attached + [container for container in running if container.attrs["HostConfig"]["NetworkMode"] in stacks]


def leaking_neighbours(client: docker.DockerClient, network: SandboxNetwork) -> list[Drift]:
    """Return what undoes the fence. This is for every start, so a sandbox that `run` made is judged from the list."""
    found: list[Drift] = []
    for listed in client.api.containers(filters={"network": network.name}):
        is_ours = listed["Names"][0].startswith("/egressgate-sandbox-")
        if not is_ours or len(listed["NetworkSettings"]["Networks"]) > 1:
            with suppress(docker.errors.NotFound):
                container = client.containers.get(listed["Id"])
                found += [] if is_proxy(container, network) else _drift_of(container, network)
    return [drift for drift in found if drift.kind is not DriftKind.RESOLVER]


def is_proxy(container: Any, network: SandboxNetwork) -> bool:
    return bool(_networks(container).get(network.name, {}).get("IPAddress") == network.proxy.host)


def sandbox_drift(client: docker.DockerClient, network: SandboxNetwork) -> list[Drift]:
    sandboxes = (container for container in members(client, network.name) if not is_proxy(container, network))
    return [drift for sandbox in sandboxes for drift in _drift_of(sandbox, network)]


def _drift_of(sandbox: Any, network: SandboxNetwork) -> Iterator[Drift]:
    config, networks = sandbox.attrs["HostConfig"], _networks(sandbox)
    if others := sorted(networks.keys() - {network.name}):
        yield Drift(DriftKind.SECOND_NETWORK, f"{sandbox.name} is also on {', '.join(others)}: disconnect it")
    if held := [name for name in _DANGEROUS if _holds(config, name)]:
        yield Drift(DriftKind.CAPABILITY, f"{sandbox.name} has {' and '.join(held)}: start it with --cap-drop ALL")
    # With no resolver of its own, engines before 26 pass its queries to a resolver on the host's loopback.
    resolvers = config.get("Dns") or []
    safe = resolvers and all(server == network.proxy.host or ip_address(server).is_loopback for server in resolvers)
    if networks and not safe:
        yield Drift(
            DriftKind.RESOLVER, f"{sandbox.name} does not use the DNS stub: start it with --dns {network.proxy.host}"
        )


def _holds(config: dict[str, Any], capability: str) -> bool:
    added, dropped = (
        {name.upper().removeprefix("CAP_") for name in config.get(key) or ()} for key in ("CapAdd", "CapDrop")
    )
    if config.get("Privileged") or capability in added:
        return True
    if "ALL" in added:
        return capability not in dropped
    return capability in _GIVEN_BY_DEFAULT and not dropped & {"ALL", capability}


def _networks(container: Any) -> dict[str, Any]:
    return container.attrs["NetworkSettings"].get("Networks") or {}


def firewall_drift(fence: FirewallSpec, admin: AdminClient, tables: Tables = Tables.AUTO) -> list[Drift]:
    # Root may not see the bridge either, as from inside a dev container.
    if not tools.is_privileged() or not find_bridge(fence.bridge):
        return reported_drift(fence, admin)
    seen = Firewall(with_transparent_ports(fence, admin), choose_backend(tables)).survey().drift
    if seen and all(
        drift.kind is DriftKind.UNKNOWN for drift in seen
    ):  # The guard's iptables may be able to show more.
        reported = reported_drift(fence, admin)
        return seen + reported if reported else []
    return seen


def reported_drift(fence: FirewallSpec, admin: AdminClient) -> list[Drift]:
    """Return the drift in a fresh report of the guard's. One that is late is waited for. With none, that is drift."""
    try:
        while (last := _last_report(fence, admin)) and last.age < _LONGEST_SILENCE:
            if last.age < MAX_AGE:
                return last.report.drift
            time.sleep(_POLL)
    except SetupError as error:
        why = f"the rules for {fence.bridge} cannot be seen from here, and no guard vouches for them. {error}"
        return [Drift(DriftKind.UNKNOWN, why)]
    return [Drift(DriftKind.UNKNOWN, f"no guard has reported on {fence.bridge} in the last {_LONGEST_SILENCE} s")]


def _last_report(fence: FirewallSpec, admin: AdminClient) -> ReceivedReport | None:
    received = msgspec.convert(admin.get("firewall")["guards"], list[ReceivedReport])
    ours = (each for each in received if (each.report.bridge, each.report.proxy) == (fence.bridge, fence.proxy))
    return next(ours, None)


def network_drift(network: SandboxNetwork, admin: AdminClient, tables: Tables = Tables.AUTO) -> list[Drift]:
    """Return the drift of both the Docker network and its firewall."""
    return network.drift + firewall_drift(network.fence, admin, tables)


def require_contained_neighbours(client: docker.DockerClient, network: SandboxNetwork, admin: AdminClient) -> None:
    """Refuse to join a container that could take a sandbox's traffic, or carry it out. The guard cannot see those."""
    if drift := leaking_neighbours(client, network):
        with suppress(SetupError):
            admin.call("POST", "firewall/sightings", Sightings(network.bridge, drift[:MOST_SIGHTINGS]))
        raise SetupError(f"The network {network.name} is not fenced: {'; '.join(each.detail for each in drift)}.")
