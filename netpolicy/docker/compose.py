"""Running Docker Compose: the plugin if there is one, or else the standalone program."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import yaml

from egressgate.netpolicy.docker import engine
from egressgate.netpolicy.findings import CheckFailed
from egressgate.proxy.common.errors import SetupError

_MIN_VERSION = (1, 28)  # This is the first version with profiles.
_TIMEOUT = 120


@dataclass(frozen=True)
class Compose:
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
