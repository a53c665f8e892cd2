"""Two ways to hold bytes between one socket and another: in a kernel pipe, or in our own memory.

A pipe goes back to the pool only when it is empty, so no byte of one tunnel can appear in another, and an
idle tunnel holds none.
"""

import fcntl
import os
import socket
from contextlib import suppress
from typing import Protocol

_CHUNK = 2**19
"""Larger is cheaper for each byte, but a user who is not root has 64 MiB for all pipes."""
_MOST_SPARE = 16


class RelayBuffer(Protocol):
    held: int

    def fill(self, source: socket.socket) -> int:
        """Take what `source` has, when nothing is held. 0 at its end."""

    def empty(self, sink: socket.socket) -> int:
        """Give `sink` as much as it takes."""

    def release(self) -> None: ...


class Buffer:
    def __init__(self, data: bytes = b"") -> None:
        self._data = memoryview(data)
        self.held = len(data)

    def fill(self, source: socket.socket) -> int:
        self._data = memoryview(source.recv(_CHUNK))
        self.held = len(self._data)
        return self.held

    def empty(self, sink: socket.socket) -> int:
        sent = sink.send(self._data[-self.held :])
        self.held -= sent
        return sent

    def release(self) -> None:
        pass


class Pipe:
    def __init__(self) -> None:
        self._out, self._in = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.held = 0
        with suppress(OSError):  # Past the user's quota a pipe keeps its smaller size.
            fcntl.fcntl(self._in, fcntl.F_SETPIPE_SZ, _CHUNK)

    def fill(self, source: socket.socket) -> int:
        self.held = os.splice(source.fileno(), self._in, _CHUNK, flags=os.SPLICE_F_NONBLOCK)
        return self.held

    def empty(self, sink: socket.socket) -> int:
        sent = os.splice(self._out, sink.fileno(), self.held, flags=os.SPLICE_F_NONBLOCK)
        self.held -= sent
        return sent

    def release(self) -> None:
        if self.held or len(_spare) >= _MOST_SPARE:
            os.close(self._in)
            os.close(self._out)
        else:
            _spare.append(self)


_spare: list[Pipe] = []


def borrow() -> RelayBuffer:
    """Return an empty pipe, or a buffer if no descriptor is left for one."""
    if _spare:
        return _spare.pop()
    try:
        return Pipe()
    except OSError:
        return Buffer()
