"""What the filters that search a stream share: decoding gRPC's messages, and when a held tail is let go."""

import asyncio
import io
from collections import deque
from typing import Protocol

from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.content.streams import CODINGS, COMPRESSED, Decoder, Piece, RpcReader
from egressgate.proxy.gate.ledger import Account
from egressgate.proxy.http.filters.base import check_size, cut, decoded_pieces, media_type
from egressgate.proxy.http.messages import Body, Headers, Message, Request, Response

_OFFERS = ("grpc-accept-encoding", "connect-accept-encoding")
MESSAGE_CODINGS = ("grpc-encoding", "connect-content-encoding")
_IN_BASE64 = "application/grpc-web-text"

_SHORT_WAIT, _LONG_WAIT = 2, 25
"""In ticks."""
_BURST = 2**13
"""After more bytes than this, a pause may be only the network's, and a sandbox could aim it at a secret."""


def is_rpc(headers: Headers) -> bool:
    """Return whether a body is a series of messages, each after its length."""
    media = media_type(headers)
    return media.startswith(("application/grpc", "application/connect+")) and not media.startswith(_IN_BASE64)


def coding_of_messages(headers: Headers) -> str | None:
    """Return what the messages of a body may be compressed with. Raise `Unreadable` if they could not be decoded."""
    coding = ",".join([each for name in MESSAGE_CODINGS for each in headers.words(name) if each != "identity"])
    if coding and coding not in CODINGS:
        raise Unreadable("its messages are compressed with none of gzip, deflate, br and zstd")
    if coding and media_type(headers).startswith(_IN_BASE64):
        raise Unreadable("its messages are both compressed and in base64. Use the binary form of gRPC-Web")
    return coding or None


def accept_only_known_message_codings(request: Request) -> None:
    if request.headers.has_any(_OFFERS):
        for name in filter(request.headers.__contains__, _OFFERS):
            known = [each for each in request.headers.words(name) if each in (*CODINGS, "identity")]
            request.headers = request.headers.replacing(name, ",".join(known) or "identity")


def decompress_messages(account: Account, response: Response) -> None:
    """Each message says whether it is compressed, so a client takes a decoded one whatever was agreed."""
    if coding := coding_of_messages(response.headers):
        response.headers = response.headers.without(MESSAGE_CODINGS)
        response.set_body(_decoded_messages(account, coding, response.body), None)


async def _decoded_messages(account: Account, coding: str, body: Body) -> Body:
    reader, decoder, flags, message = RpcReader(), None, 0, io.BytesIO()
    async for data in body:
        if not data:
            yield data
        for item in reader.feed(data):
            await account.pace()
            if not isinstance(item, Piece):
                decoder, flags = Decoder(coding) if item.head[0] & COMPRESSED else None, item.head[0] & ~COMPRESSED
                if decoder is None:
                    yield item.head
            elif decoder is None:
                yield item.data
            else:
                async for piece in decoded_pieces(account, decoder, item.data):
                    check_size(account, message.tell() + len(piece))
                    await account.take(2 * len(piece))  # It is copied once, to go behind its length.
                    message.write(piece)
                if item.is_last:
                    decoder.finish()
                    for piece in cut(bytes([flags]) + message.tell().to_bytes(4) + message.getvalue()):
                        yield piece
                    # It is written by itself, or TLS records would show how well the origin could compress it.
                    await asyncio.sleep(0)
                    account.give_back(2 * message.tell())
                    decoder, message = None, io.BytesIO()
    if decoder or reader.unread:
        raise Unreadable("it ends in the middle of a message")


class Tail(Protocol):
    """Offsets count from the start of the body."""

    received: int

    @property
    def settled(self) -> int:
        """No secret that is still to be found begins before this offset."""

    @property
    def is_holding(self) -> bool: ...

    def release(self, until: int) -> bytes: ...


class ReleaseTimer:
    """No byte waits much more than half a second. In a conversation, a pause of some 50 ms releases all of them.

    The choice rests on the clock and on counts of bytes, and never on what the secrets are.
    """

    __slots__ = ("_marks", "_may_converse", "_message", "_tail", "_wants_ticks")

    def __init__(self, tail: Tail, message: Message, *, may_converse: bool) -> None:
        self._tail, self._message, self._may_converse = tail, message, may_converse
        self._marks: deque[int] | None = None
        """How much had been received at each of the last ticks."""
        self._wants_ticks = False

    def follow(self) -> None:
        """Call after each piece, so that the body ticks for as long as something is held."""
        is_holding = self._tail.is_holding
        self._message.tick_wanters += is_holding - self._wants_ticks
        self._wants_ticks = is_holding

    def tick(self) -> bytes:
        """Return what may go on now."""
        tail, marks = self._tail, self._marks or deque([0], _LONG_WAIT + 1)
        marks.append(tail.received)
        self._marks, until = marks, marks[0]
        if self._may_converse and len(marks) > _SHORT_WAIT and tail.received - marks[0] < _BURST:
            waited = marks[-1 - _SHORT_WAIT]
            until = waited if waited == tail.received else max(until, min(waited, tail.settled))
        return tail.release(until) if tail.is_holding else b""
