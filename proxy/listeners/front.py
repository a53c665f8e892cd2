"""The proxy's port: CONNECT opens a tunnel, and any other request is handed to the addon."""

from contextlib import suppress

from proxy.gate.connection import Connection
from proxy.gate.gate import Gate, Request
from proxy.listeners import hello
from proxy.listeners.client import Client
from proxy.listeners.opening import Left, Opening
from proxy.listeners.tunnel import HandOver, Tunnel
from proxy.policy.decision import Decision
from proxy.policy.destination import Malformed, parse_destination
from proxy.policy.request import first_line, parse_request_line

_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"


class Front:
    def __init__(self, gate: Gate, hand_over: HandOver) -> None:
        self._gate = gate
        self._hand_over = hand_over

    async def __call__(self, connection: Connection, client: Client) -> None:
        try:
            with suppress(Left):
                await self._serve(connection, client)
        except Malformed as error:
            raise self._gate.refuse(connection, Decision.malformed(error)) from None

    async def _serve(self, connection: Connection, client: Client) -> None:
        opening = Opening(self._gate, connection, client)
        await opening.until_line()
        if hello.could_be_tls(client.received):
            raise Malformed("this port speaks plain HTTP: the proxy's URL starts with http://, for HTTPS too")
        line = parse_request_line(first_line(client.received))
        if line.method != "CONNECT":
            client.refusal_format = None
            return await self._hand_over(connection, client.socket, client.take())
        destination = parse_destination(line.target)
        opening.destination = destination
        client.received[:] = client.received.lstrip(b"\r\n")
        await opening.until_head(_head_length)
        del client.received[: _head_length(client.received)]
        passage = await self._gate.admit(connection, Request(destination, line.method))
        return await Tunnel(self._gate, self._hand_over, connection, passage, client).run(_ESTABLISHED)


def _head_length(data: bytearray) -> int:
    """0 while the head is incomplete."""
    return min((at + len(end) for end in (b"\n\r\n", b"\n\n") if (at := data.find(end)) >= 0), default=0)
