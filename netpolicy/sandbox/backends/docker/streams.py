"""A command's input and output, on a connection that the engine has taken over from HTTP."""

import os
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from typing import Any

import docker
import requests

from egressgate.netpolicy.docker import engine
from egressgate.netpolicy.sandbox.backends.commands import STDOUT
from egressgate.netpolicy.sandbox.reaper import if_orphaned

_HEADER = struct.Struct(">BxxxL")
_CHUNK = 2**16
_INSPECT_TIMEOUT = 0.5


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
