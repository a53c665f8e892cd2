"""A socket that is read by callbacks and written without waiting.

asyncio's transports drop what a peer has sent once a write to it fails, and with that an origin's early answer.
"""

import socket
import struct
from collections import deque
from contextlib import suppress
from typing import Protocol

from egressgate.proxy.net.poller import Signal, Watch

_READ = 2**18
_MOST_UNSENT = 2**22
"""TLS and HTTP/2 can be made to answer, so a peer that leaves this much unread is not read either."""


class Receiver(Protocol):
    def data_received(self, data: bytes) -> None: ...

    def ended(self, *, reset: bool) -> None:
        """Hear that the peer will send no more."""

    def write_failed(self) -> None:
        """Hear that the peer takes no more. What it has sent can still be read."""

    def drained(self) -> None:
        """Hear that all that had to wait has been sent."""


class Stream:
    def __init__(self, sock: socket.socket, watch: Watch | None = None) -> None:
        self.socket = sock
        self.read_size = _READ
        self.unsent = 0
        self._watch = watch or Watch(sock.fileno())
        self._receiver: Receiver | None = None
        self._queue: deque[memoryview] = deque()
        self._flushed: Signal | None = None
        self._is_wanted = self._has_ended = self._was_reset = False

    def start(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self.set_reading(True)

    def set_reading(self, wanted: bool) -> None:
        self._is_wanted = wanted
        if wanted and self._receiver and not self._has_ended and self.unsent <= _MOST_UNSENT:
            self._watch.when_readable(self._read)
        else:
            self._watch.on_readable = None

    def send(self, data: bytes) -> None:
        """Send now or later. What a peer that has gone cannot take is dropped."""
        sent = 0 if self._queue else self._write(data)
        if sent < len(data):
            self._queue.append(memoryview(data)[sent:])
            self.unsent += len(data) - sent
            self._watch.when_writable(self._flush)
            self.set_reading(self._is_wanted)

    async def finish(self) -> None:
        """Stop reading, and wait until all has been sent."""
        self._receiver = None
        self.set_reading(False)
        if self._queue:
            self._flushed = self._watch.poller.signal()
            await self._flushed

    def detach(self) -> None:
        """Leave the socket and its watch to their owner."""
        self._receiver = self._watch.on_readable = self._watch.on_writable = None

    def close(self, *, reset: bool = False) -> None:
        self._receiver = None
        self._watch.stop(closing=True)
        abort(self.socket) if reset else self.socket.close()

    def _read(self) -> None:
        assert self._receiver
        try:
            data, reset = self.socket.recv(self.read_size), self._was_reset
        except BlockingIOError:
            return
        except OSError:
            data, reset = b"", True
        if data:
            self._receiver.data_received(data)
        else:
            self._has_ended, self._watch.on_readable = True, None
            self._receiver.ended(reset=reset)

    def _write(self, data: bytes | memoryview) -> int:
        try:
            return self.socket.send(data)
        except BlockingIOError:
            return 0
        except OSError as error:
            self._was_reset |= not isinstance(error, BrokenPipeError)  # This took the reset that a read would get.
            if self._receiver:
                self._receiver.write_failed()
            return len(data)

    def _flush(self) -> None:
        while self._queue:
            sent = self._write(first := self._queue.popleft())
            self.unsent -= sent
            if sent < len(first):
                self._queue.appendleft(first[sent:])
                return
        self._watch.on_writable = None
        self.set_reading(self._is_wanted)
        if self._flushed is not None:
            self._flushed()
        elif self._receiver:
            self._receiver.drained()


def abort(sock: socket.socket) -> None:
    """Close with a reset, so that the peer cannot take a stream that was cut for one that is complete."""
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()
