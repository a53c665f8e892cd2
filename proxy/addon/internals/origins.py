"""One client's sockets to its origins. Each comes from the gate, and leads where the client's passage does."""

import socket
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress

from mitmproxy import connection as mitm

from egressgate.proxy.addon import streams
from egressgate.proxy.gate import denials
from egressgate.proxy.gate.connection import Connection, Route
from egressgate.proxy.gate.gate import Gate


class Origins:
    def __init__(self, gate: Gate, connection: Connection, dialled: socket.socket | None) -> None:
        self._gate = gate
        self._connection = connection
        self._dialled = dialled
        self._in_tunnel = connection.passage is not None
        self._open: dict[mitm.Connection, tuple[Route, streams.Writer]] = {}

    async def connect(
        self, origin: mitm.Server, turn: Callable[[], Awaitable[None]], may_send: Callable[[Route, int], bool]
    ) -> tuple[streams.Reader, streams.Writer]:
        """To the passage's vetted addresses, and only if that is where mitmproxy wants to go."""
        passage = self._connection.passage
        judged = passage and not passage.deferred and (str(passage.destination.host), passage.destination.port)
        if passage is None or origin.via or origin.address != judged:
            raise self._gate.reject(self._connection, denials.REROUTED)
        dialled, self._dialled = self._dialled, None
        origin.timestamp_start = time.time()
        plain_http = not (self._in_tunnel or origin.tls)
        sock = dialled if dialled and _still_open(dialled) else await self._gate.dial(passage, plain_http=plain_http)

        def count_down(count: int) -> None:
            passage.bytes_down += count
            self._connection.active_at = time.monotonic()

        def permit_up(count: int) -> bool:
            if permitted := may_send(passage, count):
                passage.bytes_up += count
            return permitted

        reader = streams.Reader(turn, count_down)
        writer = await streams.attach(sock, reader)
        writer.permit = permit_up
        self._open[origin] = (passage, writer)
        origin.state, origin.peername = mitm.ConnectionState.OPEN, (passage.address or "", passage.destination.port)
        return reader, writer

    def close(self, origin: mitm.Connection) -> None:
        if entry := self._open.pop(origin, None):
            entry[1].transport.abort()

    def left_behind(self) -> Iterator[mitm.Connection]:
        """Those of a passage that the client has given up for another."""
        return (origin for origin, (passage, _) in list(self._open.items()) if passage is not self._connection.passage)

    async def drain(self) -> None:
        for _, writer in list(self._open.values()):
            with suppress(OSError):  # The origin's own reader will find out.
                await writer.drain()


def _still_open(origin: socket.socket) -> bool:
    """Whether an origin that was dialled at CONNECT is still waiting, silently, for its first request."""
    try:
        origin.recv(1, socket.MSG_PEEK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
