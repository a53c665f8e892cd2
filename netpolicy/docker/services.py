"""The stack's containers: finding them, waiting for them, and removing them."""

import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import docker

from egressgate.netpolicy.docker.compose_files import GUARD
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.proxy.common.errors import SetupError

STACK_LABEL = "egressgate.stack"
_SERVICE_LABEL = "com.docker.compose.service"


def find_containers(client: docker.DockerClient, stack: str, services: Collection[str] | None = None) -> list[Any]:
    found = client.containers.list(all=True, filters={"label": f"{STACK_LABEL}={stack}"}, ignore_removed=True)
    return [container for container in found if services is None or service_of(container) in services]


def service_of(container: Any) -> str:
    return str(container.labels.get(_SERVICE_LABEL, ""))


def remove_containers(containers: Iterable[Any]) -> None:
    for container in containers:
        container.stop(timeout=container.attrs["Config"].get("StopTimeout"))
        container.remove(force=True)


def require_same_folder(containers: list[Any], deployment: Deployment) -> None:
    for mount in (mount for container in containers for mount in container.attrs["Mounts"]):
        source = Path(mount["Source"])
        theirs = {"/state": source, "/state/guard": source.parent}.get(mount["Destination"])
        if theirs and theirs.exists() and theirs.resolve() != deployment.state.path.resolve():
            raise SetupError(
                f"The stack on the network {deployment.network} belongs to {theirs.parent}. "
                "Run this there, or give this folder its own with --network and --admin."
            )


def keeps_crashing(container: Any) -> bool:
    """Return whether Docker is restarting the container again and again. Its next try may be a minute away."""
    restarting = container.status == "restarting"
    return bool(restarting or (container.attrs["RestartCount"] and container.health == "starting"))


def is_healthy(container: Any) -> bool:
    return bool(container.status == "running" and container.health == "healthy")


def await_services(
    client: docker.DockerClient,
    stack: str,
    services: Collection[str],
    is_ready: Callable[[Any], bool],
    seconds: float = 300,
) -> None:
    """Wait until these services are ready. If one crashes or takes too long, raise with the last lines of its log."""
    deadline = time.monotonic() + seconds
    restarts = {container.id: container.attrs["RestartCount"] for container in find_containers(client, stack, services)}
    while waiting := [c for c in find_containers(client, stack, services) if not is_ready(c) or c.status != "running"]:
        for container in waiting:
            crashed = container.status != "running" or container.attrs["RestartCount"] > restarts.get(container.id, 0)
            # A guard is unhealthy for as long as it has no proxy to report to, and for a moment after.
            failed = container.health == "unhealthy" and service_of(container) != GUARD
            if crashed or failed or time.monotonic() > deadline:
                last_lines = container.logs(tail=15).decode(errors="replace").strip()
                when = "" if crashed or failed else f" within {seconds:g} s"
                raise SetupError(
                    f"{last_lines}\n{container.name} did not become healthy{when}; the lines above are its last."
                )
        time.sleep(0.2)
