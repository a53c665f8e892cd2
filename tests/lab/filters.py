"""Running a rule's real filters with a real permit, and keeping each write apart as a peer would see it."""

import asyncio
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.content.errors import ContentTooLarge, Unreadable
from egressgate.proxy.gate.connection import Connection
from egressgate.proxy.gate.permit import Attempt
from egressgate.proxy.http.filters.chain import filters_for
from egressgate.proxy.http.messages import Headers, Request, Response
from egressgate.proxy.policy.decision import Reason, Refused
from egressgate.proxy.policy.destination import Destination
from tests.lab.embedded import CLIENT, Embedded, inspected, run


class End(Struct):
    """A message is given as its *parts*: its head, the pieces of its body, and this."""

    trailers: list = []


END, TICK = End(), object()
"""A tick among the parts stands for 20 ms of silence."""
PAUSE = [TICK] * 3
LONG_PAUSE = [TICK] * 27
_HEADS = (Request, Response)


class _NoMoreParts(Exception):
    pass


@cache
def _gate(secret, scan, host):
    async def start():
        how = {"scan": scan} if scan else {"credential": {"secret": "key"}}
        return Embedded([inspected(host=host, **how)], secret, max_body=2**22)

    return run(start())


class Filtered:
    """One exchange under a rule with a credential, or with a scan that knows the secret.

    `request` and `response` return, for each part that goes in, the parts that come out. Those have "wait" wherever a
    write ends early, and they end with the reason if the exchange is refused.
    """

    def __init__(self, secret, *, scans=False, redacts=False, host="allowed.test"):
        self._gate = _gate(secret, scans and ("redact" if redacts else "secrets"), host).gate
        self._destination = Destination(host, 443)
        self.turns = 0
        """How often the filters have offered other clients a turn."""

    def request(self, head, *parts):
        return run(self._request(head, parts))

    def response(self, *parts):
        return run(self._pass(parts, [each.response for each in reversed(self._filters)]))

    async def _request(self, head, parts):
        connection = Connection(CLIENT, asyncio.current_task(), None)
        attempt = Attempt(self._destination, head.method, head.for_rules(), secure=True)
        permit = await self._gate.admit_request(connection, attempt)
        permit.account.close()  # No test need end its exchange, and the ledger still never fills.
        permit.account.pace = self._count_turn  # The real one reads the clock, so no two runs would be alike.
        self._filters = filters_for(permit, head, None)
        return await self._pass((head, *parts), [each.request for each in self._filters])

    async def _count_turn(self):
        self.turns += 1

    async def _pass(self, parts, steps):
        parts, writes = list(parts), []

        async def body(message):
            while parts:
                writes.append([])
                if isinstance(part := parts.pop(0), End):
                    message.trailers = part.trailers
                    return
                if part is not TICK or message.tick_wanters:
                    yield b"" if part is TICK else part
            raise _NoMoreParts

        def note_wait(write, count):
            if write is writes[-1] and len(write) == count:
                write.append("wait")

        def put(part):
            (write := writes[-1]).append(part)
            asyncio.get_running_loop().call_soon(note_wait, write, len(write))

        try:
            while parts and isinstance(parts[0], _HEADS):
                message = replace(parts.pop(0))
                writes.append([])
                if message.has_body:
                    message.body = body(message)
                for step in steps:
                    await step(message)
                put(message)
            async for piece in message.body:
                if piece:
                    put(piece)
            writes[-1].append(End(list(message.trailers)))
        except _NoMoreParts:
            pass
        except Refused as refused:
            writes[-1].append(refused.decision.reason)
        except Unreadable as error:
            writes[-1].append(
                Reason.BODY_TOO_LARGE if isinstance(error, ContentTooLarge) else Reason.CONTENT_UNREADABLE
            )
        return [[*write] for write in writes]


def head_of(writes):
    return next(part for write in writes for part in write if isinstance(part, _HEADS))


def body_of(writes):
    return b"".join(part for write in writes for part in write if isinstance(part, bytes))


def asking(secret, method="GET", target="/", **headers):
    """Return an exchange whose request has gone, and the head that the origin got."""
    filtered = Filtered(secret)
    return filtered, head_of(filtered.request(Request(method, target, _headers(headers))))


def upload_head(length=None, **headers):
    return Request("POST", "/", _headers(headers), length, True)


def response_head(status=200, length=None, **headers):
    return Response(status, _headers(headers), length)


def _headers(named):
    return Headers([(name.replace("_", "-"), value) for name, value in named.items()])


def cut(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def rpc_message(data, flags=0):
    return bytes([flags]) + len(data).to_bytes(4) + data


def frame(data, opcode=1, final=True):
    length = bytes([len(data)]) if len(data) < 126 else b"\x7e" + len(data).to_bytes(2)
    return bytes([0x80 * final | opcode]) + length + data
