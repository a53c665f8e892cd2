"""Decoding a compressed response, for the filters that read it."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from egressgate.proxy.content.encodings import CODINGS, PIECE, Decoder, hides_bytes
from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.content.ranges import is_in_bytes, is_partial
from egressgate.proxy.http.filters.base import Filter, Wait
from egressgate.proxy.http.filters.bodies import Pace, decoder_of, refusing_unreadable
from egressgate.proxy.http.filters.permit import RequestPermit
from egressgate.proxy.http.messages import RequestHead, RequestPart, ResponseHead, ResponsePart

_ABOUT_THE_ENCODED_BYTES = ("content-encoding", "content-length", "content-md5", "content-digest", "repr-digest")


def accepting_known_codings(head: RequestHead) -> RequestHead:
    """Ask only for what can be decoded. A range of a compressed body cannot be.

    The answer to a HEAD has only the compressed length, which could show that a guess resembles a secret in the body.
    """
    offered = head.headers.words("accept-encoding")
    known = [each for each in offered if each.partition(";")[0].strip() in (*CODINGS, "identity")]
    if "range" in head.headers or head.method == "HEAD":
        known = []
    if known == offered:
        return head
    return replace(head, headers=head.headers.replacing("Accept-Encoding", ", ".join(known) or "identity"))


class Decompress(Filter):
    """Hands on a response decoded, as it arrives, for the filters before this one in the chain to read."""

    __slots__ = ("_decoder", "_pace", "_permit")

    def __init__(self, permit: RequestPermit) -> None:
        self._permit = permit
        self._decoder: Decoder | None = None

    @property
    def is_decoding(self) -> bool:
        return self._decoder is not None

    def request(self, part: RequestPart) -> Iterable[RequestPart]:
        return (accepting_known_codings(part) if isinstance(part, RequestHead) else part,)

    def response(self, part: ResponsePart) -> Iterable[ResponsePart | Wait]:
        return self._decode(part) if self._decoder or is_encoded(part) else (part,)

    def refuse_if_partial(self, head: ResponseHead) -> None:
        with refusing_unreadable(self._permit, "response"):
            if head.status == 206 and is_partial(head.headers.get("content-range")):
                raise Unreadable("it is a range of a compressed file. Ask for the whole file")

    def _decode(self, part: ResponsePart) -> Iterator[ResponsePart | Wait]:
        with refusing_unreadable(self._permit, "response"):
            if isinstance(part, ResponseHead):
                self.refuse_if_partial(part)
                self._decoder, self._pace = decoder_of(self._permit, part), Pace(self._permit)
                yield _decoded(part)
            elif isinstance(part, bytes):
                assert self._decoder
                for piece in self._decoder.feed(part):
                    yield piece
                    yield from self._pace.after(PIECE)
            else:
                assert self._decoder
                self._decoder.finish()
                yield part


def _decoded(head: ResponseHead) -> ResponseHead:
    head = replace(head, headers=head.headers.without(_ABOUT_THE_ENCODED_BYTES), length=None)
    if head.status in (200, 206) and is_in_bytes(head.headers.get("content-range")):  # It counts the encoded bytes.
        return replace(head, status=200, reason="OK", headers=head.headers.without(("content-range",)))
    return head


def is_encoded(part: ResponsePart) -> bool:
    """Return whether this is the head of a body that has to be decoded."""
    if not isinstance(part, ResponseHead) or not part.has_body or part.length == 0 or part.status == 101:
        return False
    if part.headers.words("transfer-encoding") not in ([], ["chunked"]):
        return True
    return "content-encoding" in part.headers and hides_bytes(part.headers.words("content-encoding"))
