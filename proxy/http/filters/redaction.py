"""Keeping a rule's secret out of a response, in case the origin echoes it: its heads, its body and its trailers."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain

from msgspec.structs import replace

from egressgate.proxy.content.encodings import PIECE
from egressgate.proxy.content.masking import REDACTED, Masker, spellings_of
from egressgate.proxy.http.filters.base import Filter, Wait
from egressgate.proxy.http.filters.bodies import Pace, decoder_of, refusing_unreadable
from egressgate.proxy.http.filters.decompression import Decompress, is_encoded
from egressgate.proxy.http.filters.permit import RequestPermit
from egressgate.proxy.http.messages import End, Fields, Headers, ResponseHead, ResponsePart
from egressgate.proxy.policy.credentials import Credential, Secret


class _Spellings:
    def __init__(self, *added: tuple[Credential, Secret]) -> None:
        plain = {part for _, secret in added for part in secret.parts}
        logins = (each.header_value(secret.text) for each, secret in added if each.basic is not None)
        plain |= {login.removeprefix("Basic ").rstrip("=") for login in logins}
        # When S3 rejects a signature, it shows the signed headers byte by byte.
        plain |= {part.encode().hex(" ") for _, secret in added if (part := secret.session_token)}
        spellings = sorted({each for text in plain for each in spellings_of(text)}, key=len, reverse=True)
        self.in_bodies = [each.encode() for each in spellings]
        self._in_heads = list(dict.fromkeys(each.lower() for each in spellings))
        self.pattern = re.compile("|".join(map(re.escape, self._in_heads)), re.IGNORECASE)

    def is_in(self, *texts: str) -> bool:
        return any(map("\n".join(texts).lower().__contains__, self._in_heads))

    def redacted(self, fields: Fields) -> Fields:
        return [(self.pattern.sub(REDACTED, name), self.pattern.sub(REDACTED, value)) for name, value in fields]


_compiled = lru_cache(maxsize=256)(_Spellings)


def _spellings_for(permit: RequestPermit, credentials: tuple[Credential, ...]) -> _Spellings:
    return _compiled(*[(each, permit.secrets[each.secret]) for each in credentials])


class Redact(Filter):
    __slots__ = ("_credentials", "_masker", "_permit", "_secret")

    def __init__(self, permit: RequestPermit, credentials: tuple[Credential, ...]) -> None:
        self._permit, self._credentials = permit, credentials
        self._masker: Masker | None = None
        self._secret: _Spellings

    def response(self, part: ResponsePart) -> Iterable[ResponsePart]:
        if isinstance(part, bytes):
            return (self._masker.feed(part) if self._masker else part,)
        if isinstance(part, End):
            end = replace(part, trailers=self._secret.redacted(part.trailers)) if part.trailers else part
            return (rest, end) if self._masker and (rest := self._masker.rest) else (end,)
        secret = self._secret = _spellings_for(self._permit, self._credentials)
        # Holding back the end of a WebSocket's message would stall it.
        self._masker = Masker(secret.in_bodies, holds_back=part.status != 101)
        if not secret.is_in(part.reason, *chain.from_iterable(part.headers.fields)):
            return (part,)
        headers = Headers(secret.redacted(part.headers.fields))
        return (replace(part, reason=secret.pattern.sub(REDACTED, part.reason), headers=headers),)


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
            self._held = part, bytearray()
        elif isinstance(part, bytes):
            self._held[1].extend(part)
        elif isinstance(part, End):
            (head, body), self._held = self._held, None
            return self._release(head, bytes(body), part)
        return ()

    def _release(self, head: ResponseHead, body: bytes, end: End) -> Iterator[ResponsePart | Wait]:
        masker, pace = Masker(_spellings_for(self._permit, self._credentials).in_bodies), Pace(self._permit)
        with refusing_unreadable(self._permit, "response"):
            decoder = decoder_of(self._permit, head)
            for piece in decoder.feed(body) if decoder else ():
                masker.feed(piece)
                yield from pace.after(PIECE)
        for part in (head, body, end):
            yield from super().response(part) if masker.has_masked else (part,)
