"""What filters are made of: their interface, the decoding and holding of bodies, and the base of content rules.

One filter sees one exchange, in whichever version of HTTP.
"""

import io
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial
from sys import getsizeof
from typing import ClassVar

from egressgate.proxy.common.units import format_size
from egressgate.proxy.content.errors import ContentTooLarge, Unreadable
from egressgate.proxy.content.streams import CODINGS, PIECE, Decoder, EventSplitter, decoder_for, hides_bytes
from egressgate.proxy.gate.ledger import Account
from egressgate.proxy.gate.request_permit import RequestPermit
from egressgate.proxy.http.byte_ranges import is_in_bytes, is_partial
from egressgate.proxy.http.messages import Body, Headers, Request, Response
from egressgate.proxy.http.refusals import Wording
from egressgate.proxy.policy.choice import Sifted
from egressgate.proxy.policy.decision import Decision, Reason
from egressgate.proxy.policy.operations import Operation

EVENT_STREAM = "text/event-stream"
QUICK_SIZE = 2**14
"""A body of up to this size is parsed at once, and a larger one in a thread."""
UNPACED = 2**9
"""Whatever a piece of this size holds, it costs about as much as the read that brought it."""
_SLICE = 2**13
_ABOUT_THE_ENCODED_BYTES = ("content-encoding", "content-length", "content-md5", "content-digest", "repr-digest")

_JSON_TYPES = frozenset(("application/json", "application/vnd.git-lfs+json"))
_UTF_8 = frozenset(("charset=utf-8", 'charset="utf-8"', "charset=utf8", ""))
_ABOUT_THE_CLIENTS_BYTES = ("content-encoding", "content-md5", "content-digest", "repr-digest", "x-amz-content-sha256")
"""These are wrong once a body is decoded or changed. Without the last, a signature covers the bytes that are sent."""
_PARSED = 2
"""What a reader's result is taken to weigh until it has been measured, as a multiple of its text."""
_FEW = 16
"""So many operations are judged in one go."""
_OBJECT = 64


class Filter:
    """The interface of a filter. One instance sees one exchange, in whichever versions of HTTP it is carried.

    `request` is awaited before the origin sees anything of the request, and `response` before the client sees anything
    of the response. So a filter can:

    - change the message in place;
    - read its body, or the start of it, and put in its place a body that gives the same or something else;
    - wrap its body in a generator, to see or change each piece as it passes. An empty piece, a tick, is passed on;
    - refuse, by raising `Unreadable` or what `permit.refuse` returns, or answer by raising a `Reply`.

    Whatever it holds, it first takes from `permit.account`.
    """

    def __init__(self, permit: RequestPermit) -> None:
        self.permit = permit

    async def request(self, request: Request) -> None:
        pass

    async def response(self, response: Response) -> None:
        """This is called for interim responses too."""

    def wording(self, decision: Decision) -> Wording | None:
        """Return a refusal's body, if what this filter has read lets it say more than the head alone does."""
        return None

    def abandoned(self, reason: Reason) -> None:
        """Hear that the exchange has ended before its response was whole."""


def media_type(headers: Headers) -> str:
    return (headers.get("content-type") or "").partition(";")[0].strip().lower()


def check_size(account: Account, size: int) -> None:
    if size > account.limit:
        raise ContentTooLarge(f"it is over {format_size(account.limit)}. Make it smaller, or raise --max-body")


# Decoding.


def decoder_of(message: Request | Response) -> Decoder | None:
    if message.headers.words("transfer-encoding") not in ([], ["chunked"]):
        raise Unreadable("it has a Transfer-Encoding other than chunked")
    return decoder_for(message.headers.words("content-encoding"))


async def decoded(account: Account, decoder: Decoder, body: Body) -> Body:
    async for data in body:
        if not data:
            yield data
        async for piece in decoded_pieces(account, decoder, data):
            yield piece
    decoder.finish()


async def decoded_pieces(account: Account, decoder: Decoder, data: bytes) -> Body:
    """Yield what some data decodes to. Each step waits for its memory, and for the client's turn."""
    held = decoder.memory
    for piece in decoder.feed(data):
        if piece:
            yield piece
        held = await account.adjust(held, decoder.working_memory)
        await account.pace()
    await account.adjust(held, decoder.memory)


async def in_slices(account: Account, body: Body) -> Body:
    """Pace a body for a reader whose work grows with the number of parts, such as events, that a sender packs in."""
    async for data in body:
        if len(data) <= UNPACED:
            yield data
            continue
        for start in range(0, len(data), _SLICE):
            await account.pace()
            yield data[start : start + _SLICE]


def accept_only_known_codings(request: Request) -> None:
    """Ask only for what can be decoded. A range of a compressed body cannot be.

    The answer to a HEAD has only the compressed length, which could show that a guess resembles a secret in the body.
    """
    offered = request.headers.words("accept-encoding")
    known = [each for each in offered if each.partition(";")[0].strip() in CODINGS or each.startswith("identity")]
    if "range" in request.headers or request.method == "HEAD":
        known = []
    if known != offered:
        request.headers = request.headers.replacing("Accept-Encoding", ", ".join(known) or "identity")


def is_encoded(response: Response) -> bool:
    """Return whether its body has to be decoded before it can be read."""
    headers = response.headers
    if not (response.has_body and response.length != 0 and response.status != 101):
        return False
    if "transfer-encoding" in headers and headers.words("transfer-encoding") != ["chunked"]:
        return True
    return "content-encoding" in headers and hides_bytes(headers.words("content-encoding"))


def whole_decoder_of(response: Response) -> Decoder:
    """Return the decoder of a response that is encoded."""
    if response.status == 206 and is_partial(response.headers.get("content-range")):
        raise Unreadable("it is a range of a compressed file. Ask for the whole file")
    decoder = decoder_of(response)
    assert decoder
    return decoder


def decompress(account: Account, response: Response) -> bool:
    """Make a response give its body decoded, as it arrives. Return whether it was encoded."""
    if not is_encoded(response):
        return False
    response.body = decoded(account, whole_decoder_of(response), response.body)
    response.headers, response.length = response.headers.without(_ABOUT_THE_ENCODED_BYTES), None
    if response.status in (200, 206) and is_in_bytes(response.headers.get("content-range")):
        response.status, response.reason = 200, "OK"  # The range counted the encoded bytes.
        response.headers = response.headers.without(("content-range",))
    return True


# Holding.


async def read_whole(account: Account, message: Request | Response, *, decodes: bool = True) -> bytes:
    """Return a body, within --max-body. Its length stays in the account until it is given back or `sent`."""
    check_size(account, message.length or 0)
    body, data = message.body, io.BytesIO()
    if decodes and (decoder := decoder_of(message)):
        body = decoded(account, decoder, _within_limit(account, body))
    async for piece in body:
        check_size(account, data.tell() + len(piece))
        await account.take(len(piece))
        data.write(piece)
        if UNPACED < len(piece) < data.tell():
            await account.pace()
    return data.getvalue()  # This makes no copy.


async def sent(account: Account, data: bytes) -> Body:
    """Return a body that was held. It leaves the account once it has gone on."""
    if data:
        yield data
    account.give_back(len(data))


def cut(data: bytes) -> Iterator[bytes]:
    """Yield a part of a stream in pieces. Whoever reads a stream keeps its last piece until the next one comes."""
    return (data[start : start + PIECE] for start in range(0, len(data), PIECE))


async def events_of(account: Account, body: Body) -> AsyncIterator[list[bytes]]:
    """Yield server-sent events as they become whole, and at the end whatever is left. Only one is kept meanwhile."""
    splitter, held = EventSplitter(), 0
    async for data in in_slices(account, body):
        if events := splitter.feed(data):
            yield events
            events.clear()  # Its reader may keep the list.
        check_size(account, len(splitter.rest))
        held = await account.adjust(held, len(splitter.rest))
    if splitter.rest:
        yield [bytes(splitter.rest)]


async def _within_limit(account: Account, body: Body) -> Body:
    received = 0
    async for piece in body:
        received += len(piece)
        check_size(account, received)
        yield piece


class ContentFilter(Filter):
    quick_size: ClassVar[int] = QUICK_SIZE
    _kept = 0

    async def request(self, request: Request) -> None:
        if request.is_websocket:
            raise Unreadable("it opens a WebSocket, whose messages cannot be judged")
        await self.judge(request)

    async def judge(self, request: Request) -> None:
        """Read as much as it takes to find the request's operations, and `authorize` them."""
        raise NotImplementedError

    async def read_json(self, request: Request) -> bytes:
        """Return the body. An origin reads a body by its declared type, so that must be JSON."""
        media, *parameters = (request.headers.get("content-type") or "").lower().replace(" ", "").split(";")
        if media not in _JSON_TYPES or not _UTF_8.issuperset(parameters):
            raise Unreadable("its Content-Type is not application/json, in UTF-8")
        return await read_whole(self.permit.account, request)

    async def parse[T](self, data: bytes, reader: Callable[[bytes], T]) -> T:
        """Return what a reader makes of some text. That is counted until `authorize`, which counts what is kept."""
        account = self.permit.account
        self._kept = await account.adjust(self._kept, self._kept + _PARSED * len(data))
        return await account.run(partial(reader, data), is_quick=len(data) <= self.quick_size)

    async def authorize(self, operations: Sequence[Operation] = (), *, tokens: int = 0, also_kept: int = 0) -> None:
        """Take the decision, or raise `Refused`. The permit keeps the operations until the request ends."""
        permit, kept = self.permit, also_kept
        if len(operations) > _FEW and (rule := permit.decision.matched):
            operations = Sifted(operations)
            for some in operations.sift(rule):
                kept += _weight(some)
                await permit.account.pace()
        else:
            operations = tuple(operations)
            kept += _weight(operations)
        self._kept = await permit.account.adjust(self._kept, kept)
        await permit.authorize_operations(operations, tokens)

    def pass_on(self, request: Request, body: bytes, *, is_changed: bool = False) -> None:
        """Let the origin have just what was read."""
        if is_changed or "content-encoding" in request.headers:
            request.headers = request.headers.without(_ABOUT_THE_CLIENTS_BYTES)
        request.set_body(sent(self.permit.account, body), len(body))


def _weight(operations: Sequence[Operation]) -> int:
    return sum([_OBJECT + getsizeof(each.name + each.path) + len(each.arguments or "") for each in operations])
