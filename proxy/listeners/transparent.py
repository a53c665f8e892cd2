"""Clients that take the proxy for their origin. Where they want to go is in their SNI, their Host or their port."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress

from egressgate.proxy.gate import denials
from egressgate.proxy.gate.connection import Connection, Via
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.gate.permit import Attempt
from egressgate.proxy.http.server import HttpServer
from egressgate.proxy.listeners.acceptor import Acceptor, Conversation
from egressgate.proxy.listeners.client import Client
from egressgate.proxy.listeners.preface import ClientClosed, PrefaceReader
from egressgate.proxy.listeners.tunnel import carry, serve_http
from egressgate.proxy.net.endpoints import Endpoint, bind
from egressgate.proxy.policy.decision import Decision
from egressgate.proxy.policy.destination import Address, Destination, Malformed, parse_host, recordable_host
from egressgate.proxy.policy.policy import Policy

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


class TransparentPorts:
    def __init__(self, gate: Gate, direct: TransparentListener) -> None:
        self._gate = gate
        self._direct = direct
        self._open: dict[int, Acceptor] = {}
        self._host = ""
        self.address: Address | None = None
        """Where ports 443 and 80 are open, if they are."""

    @property
    def endpoints(self) -> list[Endpoint]:
        return [Endpoint(self._host, port) for port in sorted(self._open)]

    def open_web(self, address: Address) -> None:
        self._host = str(address)
        self._open_all({TLS_PORT: self._direct.tls, HTTP_PORT: self._direct.http}, "--direct")
        self.address = address

    def open_forwards(self, host: str) -> None:
        """On `host`, unless the web ports are open: then beside them, where the DNS stub sends clients."""
        self._host = str(self.address or host)
        self.follow(self._gate.policy)

    def follow(self, policy: Policy) -> None:
        if not self._gate.connections.draining:
            new = dict.fromkeys(policy.forwards.keys() - self._open.keys(), self._direct.forwarded)
            self._open_all(new, "the rule's `listen`")
            self._close(self._open.keys() - policy.forwards.keys() - {TLS_PORT, HTTP_PORT})

    def close(self) -> None:
        self._close(list(self._open))

    def _open_all(self, doors: Mapping[int, Conversation], setting: str) -> None:
        """All of them, or none."""
        with ExitStack() as on_failure:
            sockets = {port: on_failure.enter_context(bind(Endpoint(self._host, port), setting)) for port in doors}
            on_failure.pop_all()
        for port, listener in sockets.items():
            self._gate.services.local_addresses.listening_on(Endpoint(self._host, port))
            self._open[port] = Acceptor(self._gate, doors[port])
            self._open[port].listen(listener)

    def _close(self, ports: Iterable[int]) -> None:
        for port in ports:
            self._open.pop(port).close()
            self._gate.services.local_addresses.no_longer_on(Endpoint(self._host, port))
