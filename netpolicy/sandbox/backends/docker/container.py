"""One container from creation to removal. However the caller leaves, the container is gone."""

import os
import random
import secrets
import socket
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from ipaddress import IPv4Address
from typing import Any

import docker
import docker.errors
import requests

from egressgate.netpolicy.docker import engine
from egressgate.netpolicy.docker.network import SandboxNetwork
from egressgate.netpolicy.sandbox.backends.commands import STDOUT, ExitStatus
from egressgate.netpolicy.sandbox.identity import AddressTaken
from egressgate.netpolicy.sandbox.private import if_orphaned
from egressgate.proxy.common.errors import SetupError

_HEADER = struct.Struct(">BxxxL")
_CHUNK = 2**16
_INSPECT_TIMEOUT = 0.5

_MAX_ADDRESS_ATTEMPTS = 100
_OF_THE_CONTAINER = ("name", "user", "environment", "working_dir", "entrypoint", "healthcheck", "use_config_proxy")
"""The other options are the host's."""


class Attached:
    """If we die while the input is open, another process holds it open until it has killed the container.

    Otherwise the command would take input that was cut short for the whole.
    """

    def __init__(self, stream: Any, container: str, terminal: bool = False) -> None:
        self._response, self._socket, self._terminal = stream._response, stream._sock, terminal
        # The library reads the bare socket, and so loses any output that arrived together with the HTTP head.
        self._reader = self._response.raw._fp.fp
        self._socket.settimeout(None)
        self._releasing, self._holder, descriptor = threading.Lock(), ExitStack(), self._socket.fileno()
        self._holder.enter_context(
            if_orphaned(kill_orphan, engine.address(), container, str(descriptor), holding=[descriptor])
        )

    def write(self, data: bytes) -> None:
        self._socket.sendall(data)

    def close_input(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        self.let_input_end_with_us()

    def output(self) -> Iterator[tuple[int, bytes]]:
        # The engine resets the connection if it ends with input unread. The reader is closed if we have hung up.
        with suppress(ConnectionResetError, ValueError):
            while self._terminal and (data := self._reader.read1(_CHUNK)):
                yield STDOUT, data
            while len(header := self._reader.read(_HEADER.size)) == _HEADER.size:
                stream, length = _HEADER.unpack(header)
                yield stream, self._reader.read(length)

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # Docker cannot end a command while it waits to write.
        self._response.close()
        self.let_input_end_with_us()

    def let_input_end_with_us(self) -> None:
        with self._releasing:
            self._holder.close()


def kill_orphan(engine_address: str, container: str, descriptor: str) -> None:
    def discard_output() -> None:  # Docker cannot end a command while it waits to write.
        while os.read(int(descriptor), _CHUNK):
            pass

    threading.Thread(target=discard_output, daemon=True).start()
    with suppress(requests.RequestException):
        docker.APIClient(engine_address).kill(container)


def says_running(client: docker.DockerClient, state: Callable[[docker.APIClient], dict[str, Any]]) -> bool:
    """Return whether the engine says at once that a command runs. It is silent while it sends the last output."""
    api = docker.APIClient(engine.address(), version=client.api.api_version, timeout=_INSPECT_TIMEOUT)
    with closing(api), suppress(requests.RequestException):
        return bool(state(api)["Running"])
    return False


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


def at_a_free_address[T](
    client: docker.DockerClient, network: SandboxNetwork, attempt: Callable[[IPv4Address], T]
) -> T:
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
