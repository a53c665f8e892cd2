"""Decoding the compressed messages of a gRPC response, so that they can be redacted. gRPC-Web and Connect are alike."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from egressgate.proxy.content.encodings import CODINGS, PIECE, Decoder
from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.content.frames import COMPRESSED, Piece, RpcReader
from egressgate.proxy.http.filters.base import Filter, Wait
from egressgate.proxy.http.filters.bodies import Pace, check_size, media_type, refusing_unreadable, reserve
from egressgate.proxy.http.filters.permit import RequestPermit
from egressgate.proxy.http.messages import End, Headers, RequestHead, RequestPart, ResponseHead, ResponsePart

_OFFERS = ("grpc-accept-encoding", "connect-accept-encoding")
_ENCODINGS = ("grpc-encoding", "connect-content-encoding")
_IN_BASE64 = "application/grpc-web-text"


def is_rpc(headers: Headers) -> bool:
    """Return whether a body is a series of messages, each after its length."""
    media = media_type(headers)
    return media.startswith(("application/grpc", "application/connect+")) and not media.startswith(_IN_BASE64)


def coding_of_messages(headers: Headers) -> str | None:
    """Return what the messages of a body may be compressed with. Raise `Unreadable` if they could not be decoded."""
    coding = ",".join([each for name in _ENCODINGS for each in headers.words(name) if each != "identity"])
    if coding and coding not in CODINGS:
        raise Unreadable("its messages are compressed with none of gzip, deflate, br and zstd")
    if coding and media_type(headers).startswith(_IN_BASE64):
        raise Unreadable("its messages are both compressed and in base64. Use the binary form of gRPC-Web")
    return coding or None


class DecompressMessages(Filter):
    """Each message says whether it is compressed, so a client takes a decoded one whatever was agreed."""

    __slots__ = ("_coding", "_decoder", "_flags", "_message", "_pace", "_permit", "_reader")

    def __init__(self, permit: RequestPermit) -> None:
        self._permit = permit
        self._reader: RpcReader | None = None
        self._decoder: Decoder | None = None

    def request(self, part: RequestPart) -> Iterable[RequestPart]:
        if isinstance(part, RequestHead) and part.headers.has_any(_OFFERS):
            for name in filter(part.headers.__contains__, _OFFERS):
                known = [each for each in part.headers.words(name) if each in (*CODINGS, "identity")]
                part = replace(part, headers=part.headers.replacing(name, ",".join(known) or "identity"))
        return (part,)

    def response(self, part: ResponsePart) -> Iterable[ResponsePart | Wait]:
        if isinstance(part, ResponseHead):
            is_named = part.has_body and part.headers.has_any(_ENCODINGS)
            return (self._begin(part) if is_named else part,)
        return self._decode(self._reader, part) if self._reader else (part,)

    def _begin(self, head: ResponseHead) -> ResponseHead:
        with refusing_unreadable(self._permit, "response"):
            coding = coding_of_messages(head.headers)
        if coding is None:
            return head
        reserve(self._permit, Decoder(coding).memory)
        self._reader, self._coding, self._pace, self._message = RpcReader(), coding, Pace(self._permit), bytearray()
        return replace(head, headers=head.headers.without((*_ENCODINGS, "content-length")), length=None)

    def _decode(self, reader: RpcReader, part: bytes | End) -> Iterator[ResponsePart | Wait]:
        with refusing_unreadable(self._permit, "response"):
            if isinstance(part, End):
                if self._decoder or reader.unread:
                    raise Unreadable("it ends in the middle of a message")
                yield part
                return
            for item in reader.feed(part):
                if isinstance(item, Piece):
                    yield from self._add(self._decoder, item) if self._decoder else (item.data,)
                elif item.head[0] & COMPRESSED:
                    self._decoder, self._flags = Decoder(self._coding), item.head[0] ^ COMPRESSED
                else:
                    yield item.head

    def _add(self, decoder: Decoder, piece: Piece) -> Iterator[bytes | Wait]:
        for data in decoder.feed(piece.data):
            check_size(self._permit, len(self._message) + len(data))
            reserve(self._permit, len(data))
            self._message += data
            yield from self._pace.after(PIECE)
        if piece.is_last:
            decoder.finish()
            message, self._message, self._decoder = self._message, bytearray(), None
            yield bytes([self._flags]) + len(message).to_bytes(4) + message
            # It is written by itself, or TLS records would show how well the origin could compress it.
            yield Wait(self._permit.bodies.pause)
            self._permit.bodies.give_back(len(message))
