"""The containers on a sandbox network, and the ways in which one can undo its containment."""

from collections.abc import Iterator
from contextlib import suppress
from ipaddress import ip_address
from typing import Any

import docker
import docker.errors

from egressgate.netpolicy.docker.network import Network
from egressgate.proxy.common.guard_reports import Drift, DriftKind

# NET_RAW can forge addresses and answer ARP in the proxy's name. NET_ADMIN can take its address.
_DANGEROUS = ("NET_RAW", "NET_ADMIN")
_GIVEN_BY_DEFAULT = {"NET_RAW"}


def members(client: docker.DockerClient, name: str) -> list[Any]:
    """Return the running containers on a network, and those that share a network stack with one of them."""
    running = client.containers.list(ignore_removed=True)
    attached = [container for container in running if name in _networks(container)]
    stacks = {f"container:{key}" for container in attached for key in (container.id, container.name)}
    return attached + [container for container in running if container.attrs["HostConfig"]["NetworkMode"] in stacks]


def leaking_neighbours(client: docker.DockerClient, network: Network) -> list[Drift]:
    """Return what undoes the fence. This is for every start, so a sandbox that `run` made is judged from the list."""
    found: list[Drift] = []
    for listed in client.api.containers(filters={"network": network.name}):
        is_ours = listed["Names"][0].startswith("/egressgate-sandbox-")
        if not is_ours or len(listed["NetworkSettings"]["Networks"]) > 1:
            with suppress(docker.errors.NotFound):
                container = client.containers.get(listed["Id"])
                found += [] if is_proxy(container, network) else _drift_of(container, network)
    return [drift for drift in found if drift.kind is not DriftKind.RESOLVER]


def is_proxy(container: Any, network: Network) -> bool:
    return bool(_networks(container).get(network.name, {}).get("IPAddress") == network.proxy.host)


def sandbox_drift(client: docker.DockerClient, network: Network) -> list[Drift]:
    sandboxes = (container for container in members(client, network.name) if not is_proxy(container, network))
    return [drift for sandbox in sandboxes for drift in _drift_of(sandbox, network)]


def _drift_of(sandbox: Any, network: Network) -> Iterator[Drift]:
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
