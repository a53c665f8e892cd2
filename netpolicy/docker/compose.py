"""Running Docker Compose, and finding, awaiting and removing the containers that it makes."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, Self

import docker
import yaml
from msgspec import Struct
from msgspec.structs import replace

from egressgate.netpolicy.docker import engine
from egressgate.netpolicy.docker.compose_files import GUARD
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.findings import CheckFailed
from egressgate.proxy.common.errors import SetupError

_MIN_VERSION = (1, 28)  # This is the first version with profiles.
_TIMEOUT = 120

STACK_LABEL = "egressgate.stack"
_SERVICE_LABEL = "com.docker.compose.service"


class Compose(Struct, frozen=True):
    command: tuple[str, ...]
    version: str

    @classmethod
    def find(cls) -> Self:
        for command in (("docker", "compose"), ("docker-compose",)):
            if (version := _ask_version(command)) is None:
                continue
            found = cls(command, version)
            if "podman" in version:
                raise CheckFailed(f"`{found}` is podman-compose, not Docker Compose.", _install_command())
            if found._version_number and found._version_number < _MIN_VERSION:
                raise CheckFailed(
                    f"Docker Compose {version} is too old: the stack needs 1.28 or later.", _install_command()
                )
            return found
        raise CheckFailed("Docker Compose is not installed. Install its plugin.", _install_command())

    def __str__(self) -> str:
        return " ".join(self.command)

    def with_arguments(self, *arguments: str) -> Self:
        return replace(self, command=(*self.command, *arguments))

    def start(self, services: Iterable[str], if_port_is_taken: str) -> None:
        result = self._run("up", "--detach", *services)
        if result.returncode:
            in_use = "already in use" in result.stderr or "already allocated" in result.stderr
            hint = f" {if_port_is_taken}" * in_use
            raise SetupError(f"{result.stderr.strip()}\nCompose could not start the stack.{hint}")

    def service(self, name: str, document: str = "") -> dict[str, Any]:
        """Return a service as Compose reads it, with its variables filled in. `document` is the file named `-`."""
        services = yaml.safe_load(self._config(document=document).replace("$$", "$"))["services"]
        if name not in services:
            raise SetupError(f"The compose file has no service {name}. Restore it, or make the file again.")
        return dict(services[name])

    def cannot_replace(self, containers: list[Any]) -> list[Any]:
        """Return those of these containers that are out of date, and that `start` would stop and fail to replace.

        To replace a container, Compose 1 reads a field of its image that current engines no longer send.
        """
        if not containers or self._version_number[:1] != (1,):
            return []
        services = {container.labels["com.docker.compose.service"] for container in containers}
        current = self._config("--hash", ",".join(services)).split()
        return [each for each in containers if each.labels.get("com.docker.compose.config-hash") not in current]

    @property
    def _version_number(self) -> tuple[int, ...]:
        """Return the major and minor version, or an empty tuple for a build that gives none."""
        match = re.match(r"v?(\d+)\.(\d+)", self.version)
        return tuple(map(int, match.groups())) if match else ()

    def _config(self, *arguments: str, document: str = "") -> str:
        result = self._run("config", *arguments, input=document)
        if result.returncode:
            raise SetupError(f"Compose cannot read the stack's files: {result.stderr.strip()}")
        return result.stdout

    def _run(self, *arguments: str, input: str = "") -> subprocess.CompletedProcess[str]:
        environment = os.environ | {"DOCKER_HOST": engine.address(), "COMPOSE_IGNORE_ORPHANS": "true"}
        return subprocess.run(
            [*self.command, *arguments], env=environment, input=input, capture_output=True, text=True, errors="replace"
        )


def _ask_version(command: tuple[str, ...]) -> str | None:
    try:
        output = subprocess.check_output(
            [*command, "version"], stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True, timeout=_TIMEOUT
        )
    except (OSError, subprocess.SubprocessError):
        return None
    if "podman-compose" in output:
        return "podman-compose"
    match = re.search(r"version ([^\s,]+)", output)
    return match[1] if match else "of an unknown version"


def _install_command() -> str | None:
    """Return the command that installs Compose. Docker, Ubuntu and Debian each name the package differently."""
    if shutil.which("apt-cache"):
        for package in ("docker-compose-plugin", "docker-compose-v2", "docker-compose"):
            if subprocess.run(["apt-cache", "show", package], capture_output=True).stdout:
                return f"sudo apt-get install {package}"
    return "sudo dnf install docker-compose-plugin" if shutil.which("dnf") else None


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
