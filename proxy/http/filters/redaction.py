"""Keeping a rule's secret out of a response, in case the origin echoes it: its heads, its body and its trailers."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain

from msgspec.structs import replace

from egressgate.proxy.content.encodings import PIECE
from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.content.masking import BlockMasker, Masker, RpcMasker, WebSocketMasker, masked
from egressgate.proxy.content.secret_search import SecretSearch
from egressgate.proxy.http.filters.base import Filter, Later, Wait
from egressgate.proxy.http.filters.bodies import EVENT_STREAM, Pace, decoder_of, media_type, refusing_unreadable
from egressgate.proxy.http.filters.decompression import Decompress, is_encoded
from egressgate.proxy.http.filters.grpc import is_rpc
from egressgate.proxy.http.filters.holdback import ReleaseTimer
from egressgate.proxy.http.filters.permit import RequestPermit
from egressgate.proxy.http.messages import End, Fields, Headers, RequestHead, RequestPart, ResponseHead, ResponsePart
from egressgate.proxy.policy.credentials import Credential, Secret

_EXTENSIONS = "sec-websocket-extensions"
_LINE_END = re.compile(rb"\n")
_RECORD_ENDS = {
    EVENT_STREAM: re.compile(rb"\n\r?\n"),
    "application/x-ndjson": _LINE_END,
    "application/jsonl": _LINE_END,
}


class Searches:
    """What finds the secrets of one rule."""

    def __init__(self, *added: tuple[Credential, Secret]) -> None:
        parts = {part for _, secret in added for part in secret.parts}
        logins = (each.header_value(secret.text) for each, secret in added if each.basic is not None)
        verbatim = {login.removeprefix("Basic ").rstrip("=") for login in logins}
        # When S3 rejects a signature, it shows the signed headers byte by byte.
        verbatim |= {part.encode().hex(" ") for _, secret in added if (part := secret.session_token)}
        self.in_bodies = SecretSearch(parts, verbatim=verbatim)
        self._in_heads = SecretSearch(parts, verbatim=verbatim, any_case=True)

    def head(self, head: ResponseHead) -> ResponseHead:
        whole = "\n".join([head.reason, *chain.from_iterable(head.headers.fields)])
        if not self._in_heads.find(whole.encode("latin-1")).spans:
            return head
        return replace(head, reason=self._text(head.reason), headers=Headers(self.fields(head.headers.fields)))

    def fields(self, fields: Fields) -> Fields:
        return [(self._text(name), self._text(value)) for name, value in fields]

    def _text(self, text: str) -> str:
        data = text.encode("latin-1")
        return masked(data, self._in_heads.find(data).spans, keeps_length=False).decode("latin-1")


_compiled = lru_cache(maxsize=256)(Searches)


def searches_for(permit: RequestPermit, credentials: tuple[Credential, ...]) -> Searches:
    return _compiled(*[(each, permit.secrets[each.secret]) for each in credentials])


class Redact(Filter):
    __slots__ = ("_credentials", "_decompress", "_is_rpc", "_masker", "_pace", "_permit", "_searches", "_timer")

    def __init__(self, permit: RequestPermit, credentials: tuple[Credential, ...], decompress: Decompress) -> None:
        """`decompress` is the filter that a response passes before this one."""
        self._permit, self._credentials, self._decompress = permit, credentials, decompress
        self._pace, self._is_rpc = Pace(permit), False
        self._searches: Searches
        self._masker: Masker

    def request(self, part: RequestPart) -> Iterable[RequestPart]:
        if isinstance(part, RequestHead):
            self._is_rpc = part.method == "POST" and is_rpc(part.headers)
            if _EXTENSIONS in part.headers:  # An extension, such as compression, would hide what the frames say.
                return (replace(part, headers=part.headers.without((_EXTENSIONS,))),)
        return (part,)

    def response(self, part: ResponsePart) -> Iterable[ResponsePart | Wait | Later]:
        if isinstance(part, bytes):
            return self._mask(part)
        if isinstance(part, End):
            end = replace(part, trailers=self._searches.fields(part.trailers)) if part.trailers else part
            return (rest, end) if (rest := self._masker.finish()) else (end,)
        self._searches = searches_for(self._permit, self._credentials)
        self._masker = self._masker_for(part, self._searches.in_bodies)
        self._timer = ReleaseTimer(self._masker, may_converse=part.length is None and part.status != 101)
        return (self._searches.head(part), *self._end_write())

    def _masker_for(self, head: ResponseHead, search: SecretSearch) -> Masker:
        if head.status == 101:
            with refusing_unreadable(self._permit, "response"):
                if head.headers.get(_EXTENSIONS):
                    raise Unreadable("it turns on a WebSocket extension that was not offered")
            return WebSocketMasker(search)
        if self._decompress.is_decoding:
            return BlockMasker(search, _RECORD_ENDS.get(media_type(head.headers)))
        # A sandbox can give a stored file any type, and would then choose where its "messages" end.
        return RpcMasker(search) if self._is_rpc and is_rpc(head.headers) else Masker(search, head.length)

    def _mask(self, data: bytes) -> Iterator[bytes | Wait | Later]:
        with refusing_unreadable(self._permit, "response"):
            pieces = self._masker.feed(data)
        for piece in filter(None, pieces):
            yield piece
            yield from self._end_write()
        yield from self._timer.set()
        yield from self._pace.after(self._masker.extra_work)

    def _end_write(self) -> tuple[Wait, ...]:
        """Each part of a decoded response is written by itself, or TLS records would show how many one read gave."""
        return (Wait(self._permit.bodies.pause),) if self._decompress.is_decoding else ()


class DecompressToRedact(Decompress):
    """A compressed body of known length may be a stored file with a checksum. If it is clean, it is not changed."""

    __slots__ = ("_credentials", "_held")

    def __init__(self, permit: RequestPermit, credentials: tuple[Credential, ...]) -> None:
        super().__init__(permit)
        self._credentials = credentials
        self._held: tuple[ResponseHead, bytearray] | None = None

    def response(self, part: ResponsePart) -> Iterable[ResponsePart | Wait]:
        if self._held is None:
            length = part.length if isinstance(part, ResponseHead) and is_encoded(part) else None
            if not (length and length <= self._permit.bodies.limit and self._permit.bodies.take(length)):
                return super().response(part)
            assert isinstance(part, ResponseHead)
            self.refuse_if_partial(part)
            self._held = part, bytearray()
        elif isinstance(part, bytes):
            self._held[1].extend(part)
        elif isinstance(part, End):
            (head, body), self._held = self._held, None
            return self._release(head, bytes(body), part)
        return ()

    def _release(self, head: ResponseHead, body: bytes, end: End) -> Iterator[ResponsePart | Wait]:
        masker, pace = Masker(searches_for(self._permit, self._credentials).in_bodies), Pace(self._permit)
        with refusing_unreadable(self._permit, "response"):
            decoder = decoder_of(self._permit, head)
            assert decoder
            for piece in decoder.feed(body):
                masker.feed(piece)
                yield from pace.after(PIECE + masker.extra_work)
            decoder.finish()
        for part in (head, body, end):
            yield from super().response(part) if masker.has_masked else (part,)
