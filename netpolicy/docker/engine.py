"""Connecting to a Docker engine on which containment can work, and turning its errors into ours."""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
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


@contextmanager
def engine() -> Iterator[docker.DockerClient]:
    """Yield a client. Any error from the engine inside the block is raised as a `SetupError`."""
    with explained(), closing(_connect()) as client:
        yield client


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
    """Return the address of the engine that the `docker` command would use."""
    if host := os.environ.get("DOCKER_HOST"):
        return host
    context = ContextAPI.get_context(os.environ.get("DOCKER_CONTEXT") or None)
    return str(context.Host).removeprefix("http+") if context and context.name != "default" else _DEFAULT_HOST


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
        client = docker.DockerClient(host, timeout=120)
    except docker.errors.DockerException as error:
        if "Permission denied" in str(error):
            raise CheckFailed(
                f"You may not use Docker at {host}. Use sudo, or join the docker group and log in again.",
                'sudo usermod -aG docker "$USER"',
            ) from None
        raise CheckFailed(
            f"No Docker engine answers at {host}. Install or start Docker, or set DOCKER_HOST.",
            "sudo systemctl enable --now docker" if host == _DEFAULT_HOST and shutil.which("dockerd") else None,
        ) from None
    if any("name=rootless" in option for option in facts_of(client).get("SecurityOptions") or ()):
        client.close()
        raise CheckFailed(
            "This Docker engine is rootless: its bridges are out of the firewall's reach, so rules would protect "
            "nothing. Use an engine that runs as root.",
            f"export DOCKER_HOST={_DEFAULT_HOST}" if host != _DEFAULT_HOST else None,
        )
    return client
