"""One container from creation to removal. However the caller leaves, the container is gone."""

import random
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from ipaddress import IPv4Address
from typing import Any

import docker
import docker.errors
import requests

from egressgate.netpolicy.docker import engine
from egressgate.netpolicy.docker.network import Network
from egressgate.netpolicy.sandbox.backends.commands import ExitStatus
from egressgate.netpolicy.sandbox.backends.docker.streams import Attached, says_running
from egressgate.netpolicy.sandbox.identity import AddressTaken
from egressgate.netpolicy.sandbox.reaper import if_orphaned
from egressgate.proxy.common.errors import SetupError

_MAX_ADDRESS_ATTEMPTS = 100
_OF_THE_CONTAINER = ("name", "user", "environment", "working_dir", "entrypoint", "healthcheck", "use_config_proxy")
"""The other options are the host's."""


class Container(Attached):
    """A container that has started, as the `Process` of its main command."""

    def __init__(self, client: docker.DockerClient, name: str) -> None:
        super().__init__(client.api.attach_socket(name, {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}), name)
        self.client, self.name = client, name
        self._ended = False

    @cached_property
    def pid(self) -> int:
        """Its first process, as the engine's host knows it."""
        return int(self.client.api.inspect_container(self.name)["State"]["Pid"])

    def wait(self) -> ExitStatus:
        with engine.explained():
            code = self.client.api.wait(self.name, timeout=None)["StatusCode"]
            self._ended = True
            return ExitStatus(code, self.client.api.inspect_container(self.name)["State"]["OOMKilled"])

    def is_running(self) -> bool:
        return says_running(self.client, lambda api: api.inspect_container(self.name)["State"])

    def signal(self, number: int) -> None:
        if not self._ended:
            with suppress(requests.RequestException):  # It has just ended by itself, or `wait` will fail too.
                self.client.api.kill(self.name, int(number))

    def kill(self) -> None:
        """Kill everything in the container. The engine answers once that is dead."""
        self.signal(9)

    def resize(self, rows: int, columns: int) -> None:
        """Do nothing, since a main command has no terminal."""


@contextmanager
def started(
    client: docker.DockerClient,
    image: str,
    command: Sequence[str],
    options: dict[str, Any],
    address: IPv4Address | None = None,
    starting: Callable[[], object] = lambda: None,
) -> Iterator[Container]:
    """Start a container, and remove it when the block ends.

    `options` are those of `containers.create`, plus `endpoint_options`: driver options for the network endpoint.
    `starting` is called once the container has been created, just before it is started.
    """
    name = options.get("name") or f"egressgate-sandbox-{secrets.token_hex(6)}"
    with if_orphaned(remove, engine.address(), name):
        try:
            _create(client.api, image, command, options | {"name": name}, address)
            with closing(Container(client, name)) as container:
                starting()
                _start(client.api, name)
                yield container
        finally:
            with suppress(docker.errors.NotFound):
                client.api.remove_container(name, force=True, v=True)


def remove(engine_address: str, name: str) -> None:
    docker.APIClient(engine_address).remove_container(name, force=True, v=True)


def at_a_free_address[T](client: docker.DockerClient, network: Network, attempt: Callable[[IPv4Address], T]) -> T:
    """Call `attempt` with an address that Docker does not hand out, and with another if that one is taken.

    Knowing the address beforehand lets an identity be bound to it before the container's first packet.
    """
    attached = client.api.inspect_network(network.name)["Containers"].values()
    in_use = (IPv4Address(member["IPv4Address"].partition("/")[0]) for member in attached if member["IPv4Address"])
    subnet, reserved = network.subnet, {network.gateway, network.fence.address, *in_use}
    for _ in range(_MAX_ADDRESS_ATTEMPTS):
        address = subnet[random.randrange(1, subnet.num_addresses - 1)]
        if address not in reserved and (address not in network.dynamic or network.dynamic == subnet):
            with suppress(AddressTaken):
                return attempt(address)
    raise SetupError(
        f"{subnet} has no free address for another sandbox. Wait for some to end, or use a larger --subnet."
    )


def _create(
    api: docker.APIClient, image: str, command: Sequence[str], options: dict[str, Any], address: IPv4Address | None
) -> None:
    own = {key: options.pop(key) for key in _OF_THE_CONTAINER if key in options}
    network, endpoint_options = options.pop("network"), options.pop("endpoint_options", None)
    users = {"UsernsMode": options.pop("userns_mode", "")}  # The library refuses Podman's values.
    if address or endpoint_options:
        endpoint = api.create_endpoint_config(ipv4_address=address and str(address), driver_opt=endpoint_options)
        own["networking_config"] = api.create_networking_config({network: endpoint})
    host = api.create_host_config(network_mode=network, **options) | users
    api.create_container(image, list(command), stdin_open=True, host_config=host, **own)


def _start(api: docker.APIClient, name: str) -> None:
    try:
        api.start(name)
    except docker.errors.APIError as error:
        if "Address already in use" in str(error.explanation):
            raise AddressTaken(str(error.explanation)) from None
        raise
