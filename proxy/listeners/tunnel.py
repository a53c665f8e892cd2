"""A tunnel. No byte of the client's reaches the origin until its first bytes have passed their check."""

import asyncio
import socket
import typing

from egressgate.proxy.gate import denials
from egressgate.proxy.gate.connection import Connection, Route
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.listeners.client import Client, abort
from egressgate.proxy.listeners.preface import PrefaceReader
from egressgate.proxy.net.relay import Relay
from egressgate.proxy.policy.targets import is_http


class HandOver(typing.Protocol):
    """Serves a client whose HTTP can be read, and asks the gate about each request.

    If the connection has a passage the client is inside its tunnel, and `origin` may be dialled already; if not, it
    speaks to a proxy. The caller closes both sockets.
    """

    async def __call__(
        self,
        connection: Connection,
        client: socket.socket,
        received: bytes,
        *,
        origin: socket.socket | None = None,
        tls: bool = False,
    ) -> None: ...


class Tunnel:
    __slots__ = ("_client", "_connection", "_gate", "_hand_over", "_passage")

    def __init__(self, gate: Gate, hand_over: HandOver, connection: Connection, passage: Route, client: Client) -> None:
        self._gate = gate
        self._hand_over = hand_over
        self._connection = connection
        self._passage = passage
        self._client = client

    async def run(self, go_ahead: bytes) -> None:
        """Dial, tell the client `go_ahead`, and carry its traffic to the end."""
        client, permit = self._client, self._passage.latest
        if permit.deferred:
            await client.go_ahead(go_ahead)
            await self._hand_to_addon(None, tls=await self._check_web())
            return
        origin = await self._gate.dial(self._passage)
        relay = Relay(self._gate, self._connection, self._passage, client, origin)
        try:
            # The tunnels of one turn of the loop take each step together. Sends that follow each other cost less.
            await asyncio.sleep(0)
            await client.go_ahead(go_ahead)
            if not permit.is_web:
                await self._check_anything(relay)
            elif not (tls := await self._check_web()) or permit.decision.inspect:
                await self._hand_to_addon(origin, tls=tls)
                return
            client.refusal_format = None
            await asyncio.sleep(0)
            relay.up.start(client.take())
            relay.down.start()
            client.ended = await relay.finished
        finally:
            relay.stop()
            abort(origin) if self._connection.cut_for else origin.close()

    async def _check_anything(self, relay: Relay) -> None:
        self._client.refusal_format = None
        relay.down.start()  # The server may speak first, and the client may be silent for as long as it likes.
        if self._client.received or await self._client.read_more(soon=False):
            opening = PrefaceReader(self._gate, self._connection, self._client)
            if await opening.starts_tls():
                self._gate.confirm_sni(self._connection, self._passage, await opening.server_name())

    async def _check_web(self) -> bool:
        """Whether the client speaks TLS. If not, it speaks HTTP."""
        opening = PrefaceReader(self._gate, self._connection, self._client, soon=False)
        if await opening.starts_tls():
            self._gate.confirm_sni(self._connection, self._passage, await opening.server_name())
            return True
        await opening.until_line()
        if not is_http(self._client.received):
            raise self._gate.reject(self._connection, denials.NOT_WEB)
        return False

    async def _hand_to_addon(self, origin: socket.socket | None, *, tls: bool) -> None:
        await self._hand_over(self._connection, *self._client.give_up(), origin=origin, tls=tls)
