"""The one request that is for the proxy itself, on the only port that a sandbox can reach: the exchange of a token."""

import re
from collections.abc import Awaitable, Callable

import msgspec

from egressgate.proxy.audit.chain import Record
from egressgate.proxy.common.exchange import EXCHANGE_PATH, RENEW_HEADER
from egressgate.proxy.gate.connection import Connection

type Trade = Callable[[Connection, str, str | None], Awaitable[Record]]

REQUEST_LINE = f"POST {EXCHANGE_PATH} HTTP/1.1".encode()
_OFFERED = re.compile(rb"\nauthorization: *bearer +([!-~]+)", re.IGNORECASE)
_RENEWED = re.compile(rb"\n%s: *([!-~]+)" % RENEW_HEADER.encode(), re.IGNORECASE)
_HEAD = (
    b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nCache-Control: no-store\r\nConnection: close\r\n"
    b"Content-Length: %d\r\n\r\n"
)


async def answer(trade: Trade, connection: Connection, head: bytes) -> bytes:
    offered, renewed = (found[1].decode() if (found := each.search(head)) else None for each in (_OFFERED, _RENEWED))
    body = msgspec.json.encode(await trade(connection, offered or "", renewed))
    return _HEAD % len(body) + body
