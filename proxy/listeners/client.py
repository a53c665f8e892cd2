"""A client's socket, with the bytes that were read from it but have not been passed on."""

import asyncio
import select
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

from proxy.gate.refusal import http_response
from proxy.policy.decision import Decision

_READ = 2**14
_LINGER = 2.0
_MOST_LINGERING = 256


class Client:
    _lingering = 0

    def __init__(self, sock: socket.socket, received: bytes = b"") -> None:
        self.socket = sock
        self.received = bytearray(received)
        self.refusal_format: Callable[[Decision], bytes] | None = http_response
        """How to say no in the protocol that the client is speaking now, if there is a way."""

    async def read_more(self) -> bool:
        """Add to `received`. False at the end of the stream."""
        data = await asyncio.get_running_loop().sock_recv(self.socket, _READ)
        self.received += data
        return bool(data)

    def has_left(self) -> bool:
        """Whether it has closed its side. Nothing is read, so nothing that it sent has to be kept."""
        poll = select.poll()
        poll.register(self.socket, getattr(select, "POLLRDHUP", 0))  # Errors and hang-ups are always reported.
        return bool(poll.poll(0))

    def take(self) -> bytes:
        data, self.received = bytes(self.received), bytearray()
        return data

    async def send(self, data: bytes) -> None:
        await asyncio.get_running_loop().sock_sendall(self.socket, data)

    def tell(self, refusal: Decision) -> None:
        """Refusals are short and go into an empty buffer, so this never has to wait."""
        if self.refusal_format:
            with suppress(OSError):
                self.socket.send(self.refusal_format(refusal))

    async def close(self) -> None:
        """End politely. Closing with bytes unread sends a reset, which can destroy our answer on its way."""
        Client._lingering += 1
        try:
            with suppress(OSError):
                self.socket.shutdown(socket.SHUT_WR)
                async with asyncio.timeout(_LINGER if Client._lingering <= _MOST_LINGERING else 0):
                    while await self.read_more():
                        self.received.clear()
                        await asyncio.sleep(0)  # A fast sender never makes the read wait.
        finally:
            Client._lingering -= 1
            self.socket.close()


def abort(sock: socket.socket) -> None:
    """Close with a reset, so that the peer cannot take a stream that was cut for one that is complete."""
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()
