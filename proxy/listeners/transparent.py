"""Clients that take the proxy for their origin. Where they want to go is in their SNI, their Host or their port."""

from collections.abc import Callable
from contextlib import suppress

from egressgate.proxy.gate import denials
from egressgate.proxy.gate.connection import Connection, Via
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.gate.permit import Attempt
from egressgate.proxy.http.server import HttpServer
from egressgate.proxy.listeners.client import Client
from egressgate.proxy.listeners.preface import ClientClosed, PrefaceReader
from egressgate.proxy.listeners.tunnel import carry, serve_http
from egressgate.proxy.policy.decision import Decision
from egressgate.proxy.policy.destination import Destination, Malformed, parse_host, recordable_host

TLS_PORT, HTTP_PORT = 443, 80


class TransparentListener:
    def __init__(self, gate: Gate, http: HttpServer, forwarded_to: Callable[[int], Destination | None]) -> None:
        self._gate = gate
        self._http = http
        self._forwarded_to = forwarded_to

    async def tls(self, connection: Connection, client: Client) -> None:
        connection.via = Via.DIRECT
        with suppress(ClientClosed):
            preface = PrefaceReader(self._gate, connection, client)
            if not await preface.starts_tls():
                raise self._gate.refuse(connection, denials.NOT_TLS)
            if (name := await preface.server_name()) is None:
                raise self._gate.refuse(connection, denials.NO_SERVER_NAME)
            try:
                destination = Destination(parse_host(name), TLS_PORT)
            except Malformed as error:
                refusal = Decision.malformed(Malformed(str(error), recordable_host(name)))
                raise self._gate.refuse(connection, refusal) from None
            await self._tunnel(connection, client, destination)

    async def http(self, connection: Connection, client: Client) -> None:
        connection.via = Via.DIRECT
        with suppress(ClientClosed):
            await PrefaceReader(self._gate, connection, client).until_line()
            await serve_http(self._http, connection, client)

    async def forwarded(self, connection: Connection, client: Client) -> None:
        """What it speaks is not known, so a refusal can only close the connection."""
        connection.via, client.refusal_format = Via.LISTEN, None
        if destination := self._forwarded_to(client.socket.getsockname()[1]):
            with suppress(ClientClosed):
                await self._tunnel(connection, client, destination)

    async def _tunnel(self, connection: Connection, client: Client, destination: Destination) -> None:
        permit = await self._gate.admit_tunnel(connection, Attempt(destination))
        await carry(self._gate, self._http, connection, permit, client, b"")
