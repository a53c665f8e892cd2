"""A rule's `scan`. The request streams, and the origin sees neither a secret nor the end of a request that has one.

Under `scan: redact`, a body of text is first held, and its secrets are overwritten. The scan then refuses what is left.
What is held back depends on the public shapes of keys, and never on how nearly a body matches the proxy's secrets.
"""

from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from egressgate.proxy.content import secret_redaction as redaction
from egressgate.proxy.content.encodings import PIECE, Decoder
from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.content.frames import MessageDecoder, MessageEnds
from egressgate.proxy.content.secret_scan import Search, Shapes, check_expansion
from egressgate.proxy.content.secret_shapes import issued_by
from egressgate.proxy.http.filters.base import Filter, Later, Wait
from egressgate.proxy.http.filters.bodies import (
    HeldBody,
    Pace,
    decoder_of,
    in_turn,
    media_type,
    refusing_unreadable,
    reserve,
)
from egressgate.proxy.http.filters.grpc import coding_of_messages, is_rpc
from egressgate.proxy.http.filters.holdback import ReleaseTimer
from egressgate.proxy.http.filters.permit import RequestPermit
from egressgate.proxy.http.messages import END, Fields, RequestHead, RequestPart, ResponseHead, ResponsePart
from egressgate.proxy.policy.credentials import Credential
from egressgate.proxy.policy.rules import Rule
from egressgate.proxy.policy.scanning import Scan, SecretKind
from egressgate.proxy.policy.stripping import stripper_for
from egressgate.proxy.policy.targets import encode

_MOST_HELD = 2**16
_COMPRESSED_BLOCK = 2**17
"""A decoder may give nothing of a block until it has all of it."""
_QUICK_SIZE = 2**14
_SIGN_IN_HEADERS = ("authorization", "x-api-key", "x-goog-api-key")
_AWS_DIGEST = "x-amz-content-sha256"
_VOUCHERS = ("content-md5", "content-digest", "repr-digest", "digest", "signature", "x-amz-checksum", "x-goog-hash")
"""A header whose name begins so vouches for the body's bytes, and an origin would refuse any others."""


def with_scan(permit: RequestPermit, rule: Rule, content: list[Filter]) -> list[Filter]:
    """Put a rule's scan round the filters for its content, so that those judge the very bytes that will be sent."""
    if not rule.scan:
        return content
    scan = ScanFilter(permit, rule.scan, rule.credentials)
    if not rule.scan.redacts:
        return [*content, scan]
    return [RedactFilter(permit, scan, signs_again=bool(rule.signs_for)), *content, scan]


class _Tail:
    """The bytes of a body that have been scanned and have not yet gone on. Offsets count from the body's start."""

    def __init__(self, searches: list[Search], head: RequestHead) -> None:
        self.received = self.settled = 0
        self._searches, self._held = searches, b""
        self._reach = searches[0].reach and searches[0].reach + _COMPRESSED_BLOCK * (len(searches) > 1)
        self._ends = MessageEnds() if is_rpc(head.headers) and "content-encoding" not in head.headers else None

    @property
    def _is_unsettled(self) -> bool:
        return any(search.is_unsettled for search in self._searches)

    @property
    def is_holding(self) -> bool:
        """A pause releases neither the start of a well-known key nor half of a message."""
        return bool(self._held) and not (self._is_unsettled or self._ends)

    def add(self, data: bytes) -> bytes:
        """Return what may go on now."""
        self._held, self.received = self._held + data, self.received + len(data)
        until = self.received - max(self._reach, _MOST_HELD * self._is_unsettled)
        if self._ends:
            self._ends.feed(data)
        return self.release(max(until, self._ends.last) if self._ends else until)

    def release(self, until: int) -> bytes:
        count = max(len(self._held) - (self.received - until), 0)
        data, self._held = self._held[:count], self._held[count:]
        return data


class ScanFilter(Filter):
    def __init__(self, permit: RequestPermit, scan: Scan, credentials: tuple[Credential, ...]) -> None:
        self._permit, self.exempt = permit, {*scan.exempt}
        self.sign_in = issued_by(str(permit.destination.host)) if scan.redacts else set()
        """The kinds of key that are spared where an agent signs in with them."""
        self.clean: tuple[Sequence[Shapes], bytes] | None = None
        """A whole body in which these shapes were not found, and which need not be scanned again."""
        self._stripper = stripper_for(*credentials) if credentials else None
        self._searches: list[Search] = []
        """One for the body's content and, if that is compressed, one for the bytes as they are sent."""
        self._decoder: Decoder | None = None
        self._pace = Pace(permit)
        self._head: RequestHead | None = None
        self._tail: _Tail | None = None

    def request(self, part: RequestPart) -> Iterator[RequestPart | Wait | Later]:
        with refusing_unreadable(self._permit):
            if isinstance(part, RequestHead):
                self._begin(part)
                # A body of unknown length may be a stream whose client first waits for the response's head.
                if part.length or not part.has_body:
                    self._head = part
                else:
                    yield part
                return
            if isinstance(part, bytes):
                yield from self._scan(part)
            else:
                self._scan_fields("", part.trailers)
                self._finish()
            if self._head:
                yield self._head
                self._head = None
            if tail := self._tail:
                ready = tail.add(part) if isinstance(part, bytes) else tail.release(tail.received)
                yield from [ready] * bool(ready)
            yield from self._timer.set() if isinstance(part, bytes) else (part,)

    def _begin(self, head: RequestHead) -> None:
        if head.is_websocket:
            raise Unreadable("it opens a WebSocket, whose messages cannot be scanned")
        target = self._stripper.target(head.target) if self._stripper else head.target
        self._scan_fields(f"{head.method} {target}", head.headers.fields)
        if head.has_body:
            self._decoder, shapes = self._decoder_of(head), self._permit.secret_shapes
            self._searches = [Search(shapes, self.exempt, self._found)]
            if self._decoder:  # A gzip header's file name, for one, is sent but not decoded.
                self._searches.append(Search(shapes, self.exempt, self._found, opens_gzip=False))
            self._tail = _Tail(self._searches, head)
            self._timer = ReleaseTimer(self._tail, may_converse=head.length is None)

    def _decoder_of(self, head: RequestHead) -> Decoder | None:
        decoder, coding = decoder_of(self._permit, head), coding_of_messages(head.headers)
        if coding is None:
            return decoder
        if decoder:
            raise Unreadable("it is compressed twice, as a whole and message by message")
        decoder = MessageDecoder(coding)
        reserve(self._permit, decoder.memory)
        return decoder

    def _scan_fields(self, start: str, fields: Fields) -> None:
        """What the rule's `credential` takes out of a request does not leave, and so is not scanned."""
        if start or fields:
            kept = self._stripper.headers(fields) if self._stripper else fields
            if self.sign_in:
                logins = [field for field in kept if field[0].lower() in _SIGN_IN_HEADERS]
                kept = [field for field in kept if field not in logins]
                self._scan_text("", logins, self.exempt | self.sign_in)
            self._scan_text(start, kept, self.exempt)

    def _scan_text(self, start: str, fields: Fields, exempt: set[SecretKind]) -> None:
        text = encode(start) + "".join([f" {name}: {value}" for name, value in fields]).encode("latin-1")
        Search(self._permit.secret_shapes, exempt, self._found).scan_whole(text)

    def _scan(self, data: bytes) -> Iterator[Wait]:
        assert self._tail
        clean, self.clean = self.clean, None
        if clean == (self._permit.secret_shapes, data):
            return
        content, *as_sent = self._searches
        for search in as_sent:
            for work in search.feed(data):
                yield from self._pace.after(work)
        for piece in self._decoder.feed(data) if self._decoder else (data,):
            yield from self._pace.after(PIECE if self._decoder else 0)
            for work in content.feed(piece):
                check_expansion(self._tail.received + len(data), content.size, self._permit.bodies.limit)
                yield from self._pace.after(work)

    def _finish(self) -> None:
        if self._decoder:
            self._decoder.finish()
        for search in self._searches:
            search.finish()

    def _found(self, kind: SecretKind) -> None:
        self._permit.report_secret(kind)
        self.exempt.add(kind)  # In report mode, once is enough.


class RedactFilter(Filter):
    """Holds a body of text, and sends it on decoded, with its secrets overwritten. Any other passes as it is."""

    def __init__(self, permit: RequestPermit, scan: ScanFilter, *, signs_again: bool) -> None:
        self._permit, self._scan, self._signs_again = permit, scan, signs_again
        self._pace = Pace(permit)
        self._held: tuple[RequestHead, redaction.Syntax, HeldBody] | None = None

    def request(self, part: RequestPart) -> Iterator[RequestPart | Wait]:
        with refusing_unreadable(self._permit):
            if isinstance(part, RequestHead) and (syntax := self._syntax_to_redact(part)):
                self._held = part, syntax, HeldBody(self._permit, part)
            elif self._held is None:
                yield part
            elif isinstance(part, bytes):
                yield from self._held[2].add(part)
            else:
                head, syntax, held = self._held
                headers, read = head.headers, held.take()
                body = yield from self._redacted(read, syntax)
                if body is not read or "content-encoding" in headers:
                    headers = headers.without(("content-encoding", _AWS_DIGEST))
                yield from (replace(head, headers=headers).for_body(body), body, END)

    def response(self, part: ResponsePart) -> Iterable[ResponsePart]:
        if self._held and isinstance(part, ResponseHead):
            self._held[2].release()
        return (part,)

    def _syntax_to_redact(self, head: RequestHead) -> redaction.Syntax | None:
        headers, syntax = head.headers, redaction.syntax_of(media_type(head.headers))
        if not head.has_body or "trailer" in headers:
            return None
        if any(name.lower().startswith(_VOUCHERS) for name, _ in headers.fields):
            return None
        is_signed = _AWS_DIGEST in headers or (headers.get("authorization") or "").startswith("AWS4-")
        if is_signed and (not self._signs_again or "aws-chunked" in headers.words("content-encoding")):
            return None
        if head.length is None:  # Anything but one JSON value may be a stream, whose client waits for answers.
            return syntax if syntax is redaction.Syntax.JSON else None
        return syntax if head.length <= self._permit.bodies.limit else None

    def _redacted(self, body: bytes, syntax: redaction.Syntax) -> Generator[Wait, None, bytes]:
        yield Wait(self._permit.refresh_secret_shapes)
        shapes, exempt = self._permit.secret_shapes, self._scan.exempt
        if self._scan.sign_in and redaction.is_token_request(body):
            exempt |= self._scan.sign_in  # The scan that follows shares this set.
        if not (yield from self._paced(redaction.has_secret(body, shapes, exempt, self._permit.bodies.limit))):
            self._scan.clean = shapes, body
            return body
        passages = yield from self._passages(body, syntax)
        result, kinds = yield from self._paced(redaction.redact(body, passages, shapes, exempt))
        if not kinds or not (yield from self._passages(result, syntax)):
            return body
        reserve(self._permit, max(len(result) - len(body), 0))
        self._permit.report_redaction(kinds)
        return result

    def _passages(self, body: bytes, syntax: redaction.Syntax) -> Generator[Wait, None, list[tuple[int, int]]]:
        return in_turn(self._permit, partial(redaction.passages, body, syntax), is_quick=len(body) <= _QUICK_SIZE)

    def _paced[T](self, steps: Generator[int, None, T]) -> Generator[Wait, None, T]:
        try:
            while True:
                yield from self._pace.after(next(steps))
        except StopIteration as stop:
            result: T = stop.value
            return result
