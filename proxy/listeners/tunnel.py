"""A tunnel. No byte of the client's reaches the origin until its first bytes have passed their check."""

import asyncio
import socket
from functools import partial

from egressgate.proxy.gate import denials
from egressgate.proxy.gate.connection import Connection
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.gate.permit import Permit, State
from egressgate.proxy.http.server import HttpServer
from egressgate.proxy.listeners.client import Client
from egressgate.proxy.listeners.preface import PrefaceReader
from egressgate.proxy.net.relay import Relay
from egressgate.proxy.net.stream import Ending, Stream, abort
from egressgate.proxy.policy.decision import Refused
from egressgate.proxy.policy.destination import is_http
from egressgate.proxy.policy.rules import Protocol


async def carry(
    gate: Gate, http: HttpServer, connection: Connection, permit: Permit, client: Client, go_ahead: bytes
) -> None:
    """Dial, tell the client `go_ahead`, and carry its traffic to the end."""
    if permit.state is State.AWAITING_REQUEST:
        await client.go_ahead(go_ahead)
        return await serve_http(http, connection, client, tls=await _check_web(gate, connection, permit, client))
    origin = await gate.dial(permit)
    relay = Relay(connection, permit, client.socket, client.watch, origin, partial(_cut, gate, connection))
    try:
        await client.go_ahead(go_ahead)
        if permit.decision.protocol is not Protocol.WEB:
            relay.down.start()  # The server may speak first.
            await _check_anything(gate, connection, permit, client)
        elif not (tls := await _check_web(gate, connection, permit, client)) or permit.decision.inspect:
            return await serve_http(http, connection, client, origin=socket.socket(fileno=origin.detach()), tls=tls)
        client.refusal_format = None
        await asyncio.sleep(0)  # The tunnels of one turn of the loop go on together. Sends in a row cost less.
        relay.up.start(client.take())
        relay.down.start()
        client.ended = await relay.finished
    finally:
        relay.stop()
        abort(origin) if connection.cut_for else origin.close()
    return None


async def serve_http(
    http: HttpServer, connection: Connection, client: Client, *, origin: socket.socket | None = None, tls: bool = False
) -> None:
    """Serve a client whose HTTP can be read. If the connection has a tunnel, `origin` may be dialled already."""
    stream, client.refusal_format = Stream(client.socket, connection, client.watch), None
    stream.unread = client.take()
    try:
        client.is_cut = await http.serve(connection, stream, origin, tls=tls) is Ending.RESET
    finally:
        stream.detach()


async def _check_web(gate: Gate, connection: Connection, permit: Permit, client: Client) -> bool:
    """Return whether the client speaks TLS. If it does not, it speaks HTTP."""
    preface = PrefaceReader(gate, connection, client, soon=False)
    if await preface.starts_tls():
        _check_server_name(gate, connection, permit, await preface.server_name())
        return True
    await preface.until_line()
    if not is_http(client.received):
        raise gate.refuse(connection, denials.NOT_WEB)
    return False


async def _check_anything(gate: Gate, connection: Connection, permit: Permit, client: Client) -> None:
    """The client may be silent for as long as it likes, but if it starts TLS, that must name the right server."""
    client.refusal_format = None
    if client.received or await client.read_more(soon=False):
        preface = PrefaceReader(gate, connection, client)
        if await preface.starts_tls():
            _check_server_name(gate, connection, permit, await preface.server_name())


def _check_server_name(gate: Gate, connection: Connection, permit: Permit, name: str | None) -> None:
    if refusal := denials.check_sni(permit.decision, permit.destination, name):
        raise gate.refuse(connection, refusal)


def _cut(gate: Gate, connection: Connection, error: Exception) -> None:
    refused = error if isinstance(error, Refused) else gate.refuse(connection, denials.crashed(error))
    connection.cut(refused.decision.reason)
