"""The proxy's port: CONNECT or SOCKS5 opens a tunnel, and any other request is served as plain HTTP."""

import base64
import re
from collections.abc import Awaitable, Callable
from functools import lru_cache
from ipaddress import ip_address

import msgspec

from egressgate.proxy.audit.chain import Record
from egressgate.proxy.common.messages import EXCHANGE_PATH, RENEW_HEADER
from egressgate.proxy.gate.connection import Connection, Via
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.gate.permit import Attempt
from egressgate.proxy.http.refusals import http_response, is_challenge
from egressgate.proxy.http.server import HttpServer
from egressgate.proxy.listeners.acceptor import Conversation
from egressgate.proxy.listeners.client import Client
from egressgate.proxy.listeners.preface import ClientClosed, PrefaceReader, could_be_tls
from egressgate.proxy.listeners.transparent import TransparentListener
from egressgate.proxy.listeners.tunnel import carry, serve_http
from egressgate.proxy.policy.decision import Decision, Reason, Refused, Verdict
from egressgate.proxy.policy.destination import (
    Destination,
    Malformed,
    decode,
    first_line,
    parse_destination,
    parse_host,
    parse_request_line,
    recordable_host,
)

_VERSION = 5
_NO_LOGIN, _PASSWORD = 0, 2
_CONNECT = 1
_NAME = 3
_ADDRESS_SIZES = {1: 4, 4: 16}
_FAILED, _NOT_ALLOWED, _HOST_UNREACHABLE, _CONNECTION_REFUSED, _NO_SUCH_COMMAND, _NO_SUCH_ADDRESS = 1, 2, 4, 5, 7, 8
_CODES = {
    Reason.DNS_FAILED: _HOST_UNREACHABLE,
    Reason.CONNECT_TIMEOUT: _HOST_UNREACHABLE,
    Reason.CONNECT_FAILED: _CONNECTION_REFUSED,
    Reason.MALFORMED: _FAILED,
}

type Trade = Callable[[Connection, str, str | None], Awaitable[Record]]

REQUEST_LINE = f"POST {EXCHANGE_PATH} HTTP/1.1".encode()
_OFFERED = re.compile(rb"\nauthorization: *bearer +([!-~]+)", re.IGNORECASE)
_RENEWED = re.compile(rb"\n%s: *([!-~]+)" % RENEW_HEADER.encode(), re.IGNORECASE)
_HEAD = (
    b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nCache-Control: no-store\r\nConnection: close\r\n"
    b"Content-Length: %d\r\n\r\n"
)

_CHALLENGES = (3, 2, 1, 0)
_USUAL_HEAD = 1024
_AUTHORIZATION = re.compile(rb"\nproxy-authorization:([^\r\n]*)", re.IGNORECASE)
_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"


def _reply(code: int) -> bytes:
    """The bound address is left empty: where a name led is not the sandbox's to know."""
    return bytes((_VERSION, code, 0, 1)) + bytes(6)


ESTABLISHED = _reply(0)


def is_socks(start: bytes | bytearray) -> bool:
    return start[:1] in (b"\x04", b"\x05")


async def read_request(preface: PrefaceReader, client: Client) -> Attempt:
    """Raises `Malformed`. At each step the client is set to be refused in the form that it then expects."""
    if client.received[0] != _VERSION:
        _refuse_with(client, bytes((0, 91)) + bytes(6))
        raise Malformed("SOCKS4 is not spoken here: use socks5h://")
    _refuse_with(client, bytes((_VERSION, 0xFF)))
    await preface.take(1)
    methods, authorization = await _take_counted(preface), None
    if _PASSWORD in methods:
        await client.send(bytes((_VERSION, _PASSWORD)))
        authorization = await _read_login(preface, client)
    elif _NO_LOGIN in methods:
        await client.send(bytes((_VERSION, _NO_LOGIN)))
    else:
        raise Malformed("the SOCKS client offers neither a password nor to do without one")

    client.refusal_format = _refusal
    version, command, reserved, kind = await preface.take(4)
    if (version, reserved) != (_VERSION, 0):
        raise Malformed("this is not a SOCKS5 request")
    if kind == _NAME:
        host = decode(await _take_counted(preface))
    elif kind in _ADDRESS_SIZES:
        host = str(ip_address(await preface.take(_ADDRESS_SIZES[kind])))
    else:
        _refuse_with(client, _reply(_NO_SUCH_ADDRESS))
        raise Malformed("a SOCKS5 destination is a name or an IP address")
    port = int.from_bytes(await preface.take(2))
    if command != _CONNECT:
        _refuse_with(client, _reply(_NO_SUCH_COMMAND))
        raise Malformed("of the SOCKS5 commands only CONNECT is spoken, so there is no UDP", recordable_host(host))
    try:
        if not port:
            raise Malformed("a port is a number from 1 to 65535")
        return Attempt(Destination(parse_host(host), port), "CONNECT", authorization=authorization)
    except Malformed as error:
        raise Malformed(str(error), recordable_host(host)) from None


async def _read_login(preface: PrefaceReader, client: Client) -> str | None:
    """Any login is taken for now, so that a bad one is judged and recorded with its destination."""
    _refuse_with(client, b"\x01\x01")
    if await preface.take(1) != b"\x01":
        raise Malformed("this is not a SOCKS5 login")
    agent, token = await _take_counted(preface), await _take_counted(preface)
    await client.send(b"\x01\x00")
    return f"Basic {base64.b64encode(agent + b':' + token).decode()}" if agent or token else None


async def _take_counted(preface: PrefaceReader) -> bytes:
    return await preface.take((await preface.take(1))[0])


def _refuse_with(client: Client, answer: bytes) -> None:
    client.refusal_format = lambda _: answer


def _refusal(decision: Decision) -> bytes:
    return _reply(_CODES.get(decision.reason, _NOT_ALLOWED if decision.verdict is Verdict.DENY else _FAILED))


async def answer(trade: Trade, connection: Connection, head: bytes) -> bytes:
    offered, renewed = (found[1].decode() if (found := each.search(head)) else None for each in (_OFFERED, _RENEWED))
    body = msgspec.json.encode(await trade(connection, offered or "", renewed))
    return _HEAD % len(body) + body


class ProxyListener:
    def __init__(self, gate: Gate, http: HttpServer, trade: Trade) -> None:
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
            go_ahead = ESTABLISHED if connection.via else _ESTABLISHED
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
        if first_line(client.received) != REQUEST_LINE:
            return await serve_http(self._http, connection, client)
        await preface.until_head(_head_length)
        return await client.send(await answer(self._trade, connection, client.take()))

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
    if is_socks(client.received):
        connection.via = Via.SOCKS
        return await read_request(preface, client)
    if could_be_tls(client.received):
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
