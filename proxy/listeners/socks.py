"""SOCKS5 (RFC 1928) on the proxy's port: CONNECT only, with an agent and its token as the login (RFC 1929)."""

import base64
from ipaddress import ip_address

from egressgate.proxy.gate.permit import Attempt
from egressgate.proxy.listeners.client import Client
from egressgate.proxy.listeners.preface import PrefaceReader
from egressgate.proxy.policy.decision import Decision, Reason, Verdict
from egressgate.proxy.policy.destination import Destination, Malformed, parse_host, recordable_host
from egressgate.proxy.policy.targets import decode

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
