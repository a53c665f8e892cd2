"""What the filters that read bodies share: decoding them, and holding them within the limits."""

import io
from collections.abc import AsyncIterator, Iterator

from egressgate.proxy.common.units import format_size
from egressgate.proxy.content.encodings import CODINGS, PIECE, Decoder, decoder_for, hides_bytes
from egressgate.proxy.content.errors import TooLarge, Unreadable
from egressgate.proxy.content.event_stream import EventSplitter
from egressgate.proxy.content.ranges import is_in_bytes, is_partial
from egressgate.proxy.gate.ledger import Account
from egressgate.proxy.http.messages import Body, Headers, Request, Response

EVENT_STREAM = "text/event-stream"
QUICK_SIZE = 2**14
"""A body of up to this size is parsed at once, and a larger one in a thread."""
UNPACED = 2**9
"""Whatever a piece of this size holds, it costs about as much as the read that brought it."""
_SLICE = 2**13
_ABOUT_THE_ENCODED_BYTES = ("content-encoding", "content-length", "content-md5", "content-digest", "repr-digest")


def media_type(headers: Headers) -> str:
    return (headers.get("content-type") or "").partition(";")[0].strip().lower()


def check_size(account: Account, size: int) -> None:
    if size > account.limit:
        raise TooLarge(f"it is over {format_size(account.limit)}. Make it smaller, or raise --max-body")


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
