"""Reaching a Docker engine on which containment can hold, and putting its errors into our words."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import docker
import docker.errors
import requests
from docker.context import ContextAPI

from proxy.errors import SetupError

_DEFAULT_HOST = "unix:///var/run/docker.sock"


@contextmanager
def engine() -> Iterator[docker.DockerClient]:
    """A client. Whatever the engine refuses inside the block comes out as a `SetupError`."""
    try:
        with closing(_connect()) as client:
            yield client
    except docker.errors.APIError as error:
        raise SetupError(f"Docker refused: {error.explanation or error}") from None
    except (docker.errors.DockerException, requests.RequestException) as error:
        raise SetupError(f"Docker failed: {error}") from None


def address() -> str:
    """Where the `docker` command would look."""
    if host := os.environ.get("DOCKER_HOST"):
        return host
    context = ContextAPI.get_context(os.environ.get("DOCKER_CONTEXT") or None)
    return str(context.Host).removeprefix("http+") if context and context.name != "default" else _DEFAULT_HOST


def socket_path() -> Path:
    return Path(address().removeprefix("unix://"))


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
            raise SetupError(f"You may not use Docker at {host}. Join the docker group, or use sudo.") from None
        raise SetupError(f"No Docker engine answers at {host}. Install or start Docker, or set DOCKER_HOST.") from None
    if any("name=rootless" in option for option in client.info().get("SecurityOptions") or ()):
        client.close()
        raise SetupError(
            "This Docker engine is rootless: its bridges are out of the firewall's reach, so rules would protect "
            "nothing. Use an engine that runs as root."
        )
    return client
