"""Connecting to a Docker engine on which containment can work, and turning its errors into ours."""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import docker
import docker.errors
import requests
from docker.context import ContextAPI
from docker.types import Mount

from egressgate.netpolicy.findings import CheckFailed
from egressgate.proxy.common.errors import SetupError

_DEFAULT_HOST = "unix:///var/run/docker.sock"
_NO_IMAGE = "0" * 64
_TIMEOUT = 300
_CGROUP_FEATURES = {"MemoryLimit": "memory", "PidsLimit": "processes", "CpuCfsQuota": "CPU"}
_OUT_OF_REACH = "rootless, so its bridges are out of the firewall's reach"


@contextmanager
def any_engine() -> Iterator[docker.DockerClient]:
    """Yield a client. Any error from the engine inside the block is raised as a `SetupError`."""
    with explained(), closing(_connect()) as client:
        yield client


@contextmanager
def engine() -> Iterator[docker.DockerClient]:
    """Yield a client, as `any_engine` does, of an engine that can run the stack."""
    with any_engine() as client:
        if not can_run_stack(client):
            kind = "Podman, whose networks lack Docker's options" if is_podman(client) else _OUT_OF_REACH
            raise CheckFailed(
                f"The engine at {address()} is {kind}. This needs a Docker engine that runs as root. Sandboxes do "
                "not: `egressgate run` works here with no stack."
            )
        yield client


def can_run_stack(client: docker.DockerClient) -> bool:
    return not (is_rootless(client) or is_podman(client))


def needs_no_stack() -> bool:
    """Return whether an engine answers whose sandboxes get their proxy as those of the process back end do."""
    with suppress(SetupError), any_engine() as client:
        return not can_run_stack(client)
    return False


def require_limits(client: docker.DockerClient) -> None:
    facts = facts_of(client)
    if is_rootless(client) and facts.get("CgroupVersion") != "2":
        raise SetupError("A rootless engine can keep no limits on cgroup v1. Boot with cgroup v2.")
    if is_podman(client):  # It misreports the controllers of cgroup v2, but refuses a limit that it cannot keep.
        return
    if lacking := [what for feature, what in _CGROUP_FEATURES.items() if facts.get(feature) is False]:
        raise SetupError(f"This engine cannot limit {' or '.join(lacking)}. Enable those cgroup controllers.")


def is_rootless(client: docker.DockerClient) -> bool:
    return any("name=rootless" in option for option in facts_of(client).get("SecurityOptions") or ())


def is_podman(client: docker.DockerClient) -> bool:
    return "BuildahVersion" in facts_of(client)


@contextmanager
def explained() -> Iterator[None]:
    """Turn the errors of Docker's client library into a `SetupError`."""
    try:
        yield
    except docker.errors.APIError as error:
        raise SetupError(f"Docker refused: {error.explanation or error}") from None
    except (docker.errors.DockerException, requests.RequestException) as error:
        raise SetupError(f"Docker failed: {error}") from None


@lru_cache(maxsize=1)
def facts_of(client: docker.DockerClient) -> dict[str, Any]:
    """Return the engine's description of itself. It runs several programs to make that, so it is asked once."""
    return dict(client.info())


def address() -> str:
    """Return the address of the engine that the `docker` command would use, or else of the user's Podman."""
    if host := os.environ.get("DOCKER_HOST"):
        return host
    context = ContextAPI.get_context(os.environ.get("DOCKER_CONTEXT") or None)
    if context and context.name != "default":
        return str(context.Host).removeprefix("http+")
    podman = f"/run/user/{os.geteuid()}/podman/podman.sock"
    has_docker = os.access(_DEFAULT_HOST.removeprefix("unix://"), os.W_OK)
    return f"unix://{podman}" if not has_docker and os.access(podman, os.W_OK) else _DEFAULT_HOST


def socket_path() -> Path:
    return Path(address().removeprefix("unix://"))


def has_path(client: docker.DockerClient, path: Path) -> bool:
    """Return whether the engine sees this path. It may be in a virtual machine, with other files and another kernel.

    This asks for a container that mounts the path, from an image that cannot exist. The engine checks the mounts before
    it looks for the image, so its refusal gives the answer and nothing is created.
    """
    config = client.api.create_host_config(mounts=[Mount("/probe", str(path), "bind", read_only=True)])
    try:
        client.api.create_container(_NO_IMAGE, host_config=config, use_config_proxy=False)
    except docker.errors.APIError as error:
        return "bind source path does not exist" not in str(error.explanation)
    return True


def _connect() -> docker.DockerClient:
    if not (host := address()).startswith("unix://"):
        raise SetupError(
            f"The Docker engine at {host} is remote, so rules made here would protect nothing. "
            "Run egressgate on the engine's own machine."
        )
    try:
        return docker.DockerClient(host, timeout=_TIMEOUT)
    except docker.errors.DockerException as error:
        if host == _DEFAULT_HOST and os.geteuid() and shutil.which("podman") and not shutil.which("dockerd"):
            raise CheckFailed("Podman's socket is off.", "systemctl --user enable --now podman.socket") from None
        if "Permission denied" in str(error):
            raise CheckFailed(
                f"You may not use Docker at {host}. Use sudo, or join the docker group and log in again.",
                'sudo usermod -aG docker "$USER"',
            ) from None
        raise CheckFailed(
            f"No Docker engine answers at {host}. Install or start Docker, or set DOCKER_HOST.",
            "sudo systemctl enable --now docker" if host == _DEFAULT_HOST and shutil.which("dockerd") else None,
        ) from None
