"""A client's socket, with the bytes that were read from it but have not been passed on."""

import asyncio
import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from egressgate.proxy.http.refusals import http_response
from egressgate.proxy.net.poller import Watch
from egressgate.proxy.net.stream import abort
from egressgate.proxy.policy.decision import Decision

_READ = 2**14
_LINGER = 2.0
_MOST_LINGERING = 256


class Client:
    __slots__ = ("ended", "is_cut", "received", "refusal_format", "socket", "watch")
    _lingering = 0

    def __init__(self, sock: socket.socket, received: bytes = b"") -> None:
        self.socket = sock
        self.watch = Watch(sock.fileno())
        self.received = bytearray(received)
        self.refusal_format: Callable[[Decision], bytes] | None = http_response
        """How to say no in the protocol that the client is speaking now, if there is a way."""
        self.ended = False
        """Whether all that it sent has been read."""
        self.is_cut = False
        """Whether it is to get a reset, so that it cannot take what it has had for the whole."""

    async def read_more(self, deadline: float | None = None, *, soon: bool = True) -> bool:
        """Add to `received`. False at the end of the stream. Unless it is expected `soon`, wait before trying."""
        while True:
            if not soon:
                self.watch.when_readable(readable := self.watch.poller.signal(deadline))
                try:
                    if not await readable:
                        raise TimeoutError
                finally:
                    self.watch.on_readable = None
                    self.watch.poller.drop(readable)
            try:
                data = self.socket.recv(_READ)
            except BlockingIOError:
                soon = False
            else:
                self.received += data
                return bool(data)

    def has_left(self) -> bool:
        """Whether it has closed its side. Nothing is read, so nothing that it sent has to be kept."""
        poll = select.poll()
        poll.register(self.socket, getattr(select, "POLLRDHUP", 0))  # Errors and hang-ups are always reported.
        return bool(poll.poll(0))

    def when_left(self, callback: Callable[[], object] | None) -> None:
        self.watch.when_hung_up(callback)

    def take(self) -> bytes:
        data, self.received = bytes(self.received), bytearray()
        return data

    async def go_ahead(self, words: bytes) -> None:
        """Tell it that its tunnel is open. In there it may speak HTTP, whatever it spoke so far."""
        if words:
            await self.send(words)
        self.refusal_format = http_response

    async def send(self, data: bytes) -> None:
        try:
            sent = self.socket.send(data)
        except BlockingIOError:
            sent = 0
        if sent < len(data):
            await asyncio.get_running_loop().sock_sendall(self.socket, data[sent:])

    def tell(self, refusal: Decision) -> None:
        """Refusals are short and go into an empty buffer, so this never has to wait."""
        if self.refusal_format:
            with suppress(OSError):
                self.socket.send(self.refusal_format(refusal))

    def close(self) -> None:
        self.watch.stop(closing=True)
        abort(self.socket) if self.is_cut else self.socket.close()

    async def linger(self) -> None:
        """End politely. Closing with bytes unread sends a reset, which can destroy our answer on its way."""
        deadline = time.monotonic() + _LINGER
        Client._lingering += 1
        try:
            with suppress(OSError):
                self.socket.shutdown(socket.SHUT_WR)
                if Client._lingering > _MOST_LINGERING:
                    self.socket.recv(_READ)
                    return
                while time.monotonic() < deadline and await self.read_more(deadline, soon=False):
                    self.received.clear()
        finally:
            Client._lingering -= 1
