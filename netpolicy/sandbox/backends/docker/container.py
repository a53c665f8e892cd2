"""One container from creation to removal. However the caller leaves, the container is gone."""

import random
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from ipaddress import IPv4Address
from typing import Any

import docker
import docker.errors
import requests
from docker.utils.socket import STDERR, frames_iter
from msgspec import Struct

from egressgate.netpolicy.docker import engine
from egressgate.netpolicy.docker.network import Network
from egressgate.netpolicy.sandbox.reaper import if_orphaned
from egressgate.proxy.common.errors import SetupError

type Sink = Callable[[bytes], object]
"""A function that takes a container's output. It must not block once the container has ended."""

_MAX_ADDRESS_ATTEMPTS = 100
_INSPECT_TIMEOUT = 0.5


class ExitStatus(Struct, frozen=True):
    exit_code: int
    timed_out: bool
    out_of_memory: bool


class AddressTaken(SetupError):
    """Another container or token already has this IP address."""


class RunningContainer:
    """A container that has started. Its output is copied to the sinks, and it is killed when its time is up."""

    def __init__(self, container: Any, stream: Any, seconds: float, stdout: Sink, stderr: Sink) -> None:
        self.container = container
        self._stream, self._socket = stream, stream._sock  # The stream forgets its socket when it is closed.
        self._timed_out = False
        self._failure: Exception | None = None
        self.deadline = time.monotonic() + seconds
        self.timer = threading.Timer(seconds, self._time_out)
        self.timer.daemon = True
        self.timer.start()
        self._reader = threading.Thread(target=self._copy_output, args=(stdout, stderr), daemon=True)
        self._reader.start()

    @property
    def output_ended(self) -> bool:
        return not self._reader.is_alive()

    def feed(self, chunks: Iterable[bytes]) -> None:
        """Send the chunks to the container's standard input in the background, and then close it."""

        def copy() -> None:
            with suppress(OSError, ValueError):
                try:
                    for chunk in chunks:
                        self._socket.sendall(chunk)
                finally:
                    self._socket.shutdown(socket.SHUT_WR)

        threading.Thread(target=copy, daemon=True).start()

    def wait(self) -> ExitStatus:
        status = self.container.wait(timeout=None)["StatusCode"]
        self.timer.cancel()
        self._reader.join()
        if self._failure:
            raise SetupError(f"Output was lost on its way from Docker ({self._failure}).") from self._failure
        self.container.reload()
        return ExitStatus(status, self._timed_out, self.container.attrs["State"]["OOMKilled"])

    def stop(self) -> None:
        """Kill the container, without waiting for it to end."""
        threading.Thread(target=self._kill, daemon=True).start()

    def _time_out(self) -> None:
        self._timed_out = True
        self._kill()

    def _kill(self) -> None:
        with suppress(requests.RequestException):  # It has just ended by itself, or `wait` will fail too.
            self.container.kill()

    def _copy_output(self, stdout: Sink, stderr: Sink) -> None:
        try:
            for channel, data in frames_iter(self._stream, tty=False):
                (stderr if channel == STDERR else stdout)(data)
        except Exception as error:
            self._failure = error
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # Docker cannot end a container while it waits to write.
            self._kill()


@contextmanager
def started(
    client: docker.DockerClient,
    image: str,
    command: Sequence[str],
    options: dict[str, Any],
    *,
    seconds: float,
    stdout: Sink,
    stderr: Sink,
    address: IPv4Address | None = None,
) -> Iterator[RunningContainer]:
    """Start a container, and remove it when the block ends.

    `options` are those of `containers.create`, plus `endpoint_options`: driver options for the network endpoint.
    """
    name = options.get("name") or new_name()
    options = options | {"name": name, "stdin_open": True}
    endpoint_options = options.pop("endpoint_options", None)
    if address or endpoint_options:
        options["networking_config"] = {
            options["network"]: client.api.create_endpoint_config(
                ipv4_address=address and str(address), driver_opt=endpoint_options
            )
        }
    with if_orphaned(remove, engine.address(), name):
        try:
            container = client.containers.create(image, list(command), **options)
            stream = container.attach_socket(params={"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1})
            stream._sock.settimeout(None)
            try:
                _start(container)
                running = RunningContainer(container, stream, seconds, stdout, stderr)
                try:
                    yield running
                finally:
                    running.timer.cancel()
            finally:
                with suppress(OSError):
                    stream._sock.shutdown(socket.SHUT_RDWR)
                stream._response.close()
        finally:
            with suppress(docker.errors.NotFound):
                client.api.remove_container(name, force=True, v=True)


def is_running(client: docker.DockerClient, name: str) -> bool:
    """Return whether the engine says at once that the container runs. It is silent while it sends the last output."""
    api = docker.APIClient(engine.address(), version=client.api.api_version, timeout=_INSPECT_TIMEOUT)
    with closing(api), suppress(requests.RequestException):
        return bool(api.inspect_container(name)["State"]["Running"])
    return False


def remove(engine_address: str, name: str) -> None:
    docker.APIClient(engine_address).remove_container(name, force=True, v=True)


def new_name() -> str:
    return f"egressgate-sandbox-{secrets.token_hex(6)}"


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


def _start(container: Any) -> None:
    try:
        container.start()
    except docker.errors.APIError as error:
        if "Address already in use" in str(error.explanation):
            raise AddressTaken(str(error.explanation)) from None
        raise
