"""The proxy's port: CONNECT or SOCKS5 opens a tunnel, and any other request is served as plain HTTP."""

import re
from functools import lru_cache

from egressgate.proxy.gate.connection import Connection, Via
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.gate.permit import Attempt
from egressgate.proxy.http.refusals import http_response, is_challenge
from egressgate.proxy.http.server import HttpServer
from egressgate.proxy.listeners import client_hello, exchange, socks
from egressgate.proxy.listeners.acceptor import Conversation
from egressgate.proxy.listeners.client import Client
from egressgate.proxy.listeners.preface import ClientClosed, PrefaceReader
from egressgate.proxy.listeners.transparent import TransparentListener
from egressgate.proxy.listeners.tunnel import carry, serve_http
from egressgate.proxy.policy.decision import Decision
from egressgate.proxy.policy.destination import Destination, Malformed, parse_destination
from egressgate.proxy.policy.refused import Refused
from egressgate.proxy.policy.targets import first_line, parse_request_line

_CHALLENGES = (3, 2, 1, 0)
_USUAL_HEAD = 1024
_AUTHORIZATION = re.compile(rb"\nproxy-authorization:([^\r\n]*)", re.IGNORECASE)
_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"


class ProxyListener:
    def __init__(self, gate: Gate, http: HttpServer, trade: exchange.Trade) -> None:
        self._trade = trade
        self._gate = gate
        self._http = http
        self._usual_head = min(_USUAL_HEAD, gate.limits.max_head)

    async def __call__(self, connection: Connection, client: Client) -> None:
        try:
            for challenges_left in _CHALLENGES:
                preface = PrefaceReader(self._gate, connection, client)
                await preface.begin()
                if (request := self._whole_connect(client) or await _read_request(preface, connection, client)) is None:
                    return await self._serve_request(preface, connection, client)
                try:
                    permit = await self._gate.admit_tunnel(connection, request)
                    break
                except Refused as refused:
                    # git, for one, sends its token only when challenged, and on the same connection.
                    if not is_challenge(refused.decision) or not challenges_left or client.received or connection.via:
                        raise
                    await client.send(http_response(refused.decision, close=False))
            go_ahead = socks.ESTABLISHED if connection.via else _ESTABLISHED
            await carry(self._gate, self._http, connection, permit, client, go_ahead)
        except ClientClosed:
            pass
        except Malformed as error:
            raise self._gate.refuse(connection, Decision.malformed(error)) from None
        return None

    def leading_to(self, destination: Destination) -> Conversation:
        """Return how to serve a port whose clients all want one destination, and do not say so."""
        return TransparentListener(self._gate, self._http, lambda _: destination).forwarded

    async def _serve_request(self, preface: PrefaceReader, connection: Connection, client: Client) -> None:
        if first_line(client.received) != exchange.REQUEST_LINE:
            return await serve_http(self._http, connection, client)
        await preface.until_head(_head_length)
        return await client.send(await exchange.answer(self._trade, connection, client.take()))

    def _whole_connect(self, client: Client) -> Attempt | None:
        """Nearly every client sends its head in one piece, and the same one each time."""
        is_usual = len(client.received) <= self._usual_head and client.received.startswith(b"CONNECT ")
        if is_usual and (request := _known_head(bytes(client.received))):
            client.received.clear()
            return request
        return None


@lru_cache(maxsize=1024)
def _known_head(head: bytes) -> Attempt | None:
    return _parse_connect(head) if _head_length(head) == len(head) else None


async def _read_request(preface: PrefaceReader, connection: Connection, client: Client) -> Attempt | None:
    """None if it does not ask for a tunnel."""
    await preface.until_line()
    if socks.is_socks(client.received):
        connection.via = Via.SOCKS
        return await socks.read_request(preface, client)
    if client_hello.could_be_tls(client.received):
        raise Malformed("this port speaks plain HTTP: the proxy's URL starts with http://, for HTTPS too")
    if (line := parse_request_line(first_line(client.received))).method != "CONNECT":
        return None
    preface.destination = parse_destination(line.target)
    client.received[:] = client.received.lstrip(b"\r\n")
    await preface.until_head(_head_length)
    return _parse_connect(await preface.take(_head_length(client.received)))


def _parse_connect(head: bytes) -> Attempt:
    """Several logins are joined, which makes them one that is garbled."""
    logins = _AUTHORIZATION.findall(head)
    authorization = b", ".join(logins).decode("latin-1") if logins else None
    return Attempt(
        parse_destination(parse_request_line(first_line(head)).target), "CONNECT", authorization=authorization
    )


def _head_length(data: bytes | bytearray) -> int:
    """0 while the head is incomplete."""
    return min((at + len(end) for end in (b"\n\r\n", b"\n\n") if (at := data.find(end)) >= 0), default=0)
