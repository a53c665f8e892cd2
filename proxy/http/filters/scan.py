"""A rule's `scan`. The request streams, and the origin sees neither a secret nor the end of a request that has one.

Under `scan: redact`, a body of text is first held, and its secrets are overwritten. The scan then refuses what is left.
What is held back depends on the public shapes of keys, and never on how nearly a body matches the proxy's secrets.
"""

from collections.abc import Generator, Sequence
from functools import partial
from itertools import chain

from egressgate.proxy.content import secret_redaction as redaction
from egressgate.proxy.content import strict_json
from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.content.secret_scan import Shapes, StreamScan, check_expansion
from egressgate.proxy.content.secret_shapes import issued_by
from egressgate.proxy.content.streams import Decoder, MessageDecoder, MessageEnds
from egressgate.proxy.gate.request_permit import RequestPermit
from egressgate.proxy.http.filters.base import (
    QUICK_SIZE,
    UNPACED,
    Filter,
    decoded_pieces,
    decoder_of,
    in_slices,
    media_type,
    read_whole,
    sent,
)
from egressgate.proxy.http.filters.streaming import ReleaseTimer, coding_of_messages, is_rpc
from egressgate.proxy.http.messages import Body, Fields, Request, body_of
from egressgate.proxy.policy.destination import encode
from egressgate.proxy.policy.rules import Rule
from egressgate.proxy.policy.stripping import stripper_for
from egressgate.proxy.policy.terms import Credential, Scan, SecretKind

_MOST_HELD = 2**16
_COMPRESSED_BLOCK = 2**17
"""A decoder may give nothing of a block until it has all of it."""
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

    def __init__(self, searches: list[StreamScan], head: Request) -> None:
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
        self.permit, self.exempt = permit, {*scan.exempt}
        self.sign_in = issued_by(str(permit.destination.host)) if scan.redacts else set()
        """The kinds of key that are spared where an agent signs in with them."""
        self.clean: tuple[Sequence[Shapes], bytes] | None = None
        """A whole body in which these shapes were not found, and which need not be scanned again."""
        self.spared: frozenset[SecretKind] = frozenset()
        """The kinds that the body holds only where its provider signed them."""
        self._stripper = stripper_for(*credentials) if credentials else None

    async def request(self, request: Request) -> None:
        if request.is_websocket:
            raise Unreadable("it opens a WebSocket, whose messages cannot be scanned")
        target = self._stripper.target(request.target) if self._stripper else request.target
        self._scan_fields(f"{request.method} {target}", request.headers.fields)
        self.exempt |= self.spared
        if request.has_body:
            body = in_slices(self.permit.account, request.body) if is_rpc(request.headers) else request.body
            request.body = self._scanned(request, body, _decoder_of(request))
            # A body of unknown length may be a stream whose client first waits for the response's head.
            if request.length:
                request.body = body_of(await anext(request.body, b""), request.body)

    async def _scanned(self, request: Request, body: Body, decoder: Decoder | None) -> Body:
        account, shapes = self.permit.account, self.permit.known_secrets.shapes
        content = StreamScan(shapes, self.exempt, self._found)
        # A gzip header's file name, for one, is sent but not decoded.
        as_sent = [StreamScan(shapes, self.exempt, self._found, opens_gzip=False)] if decoder else []
        tail = _Tail([content, *as_sent], request)
        timer = ReleaseTimer(tail, request, may_converse=request.length is None)
        length, last = request.length, b""
        async for data in body:
            if data and self.clean != (shapes, data):
                for _ in chain.from_iterable(search.feed(data) for search in as_sent):
                    await account.pace()
                async for piece in decoded_pieces(account, decoder, data) if decoder else body_of(data):
                    for _ in content.feed(piece):
                        check_expansion(tail.received + len(data), content.size, account.limit)
                        if content.size > UNPACED:
                            await account.pace()
            self.clean = None
            if last or tail.received + len(data) == length:  # The last piece waits for the verdict.
                await account.take(len(data))
                last += data
                continue
            ready = tail.add(data) if data else timer.tick()
            timer.follow()
            if ready or not data:
                yield ready
        self._scan_fields("", request.trailers)
        if decoder:
            decoder.finish()
        for search in (content, *as_sent):
            search.finish()
        yield tail.release(tail.received) + last
        account.give_back(len(last))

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
        StreamScan(self.permit.known_secrets.shapes, exempt, self._found).scan_whole(text)

    def _found(self, kind: SecretKind) -> None:
        self.permit.report_secret(kind)
        self.exempt.add(kind)  # In report mode, once is enough.


def _decoder_of(request: Request) -> Decoder | None:
    decoder, coding = decoder_of(request), coding_of_messages(request.headers)
    if coding and decoder:
        raise Unreadable("it is compressed twice, as a whole and message by message")
    return MessageDecoder(coding) if coding else decoder


class RedactFilter(Filter):
    """Holds a body of text, and sends it on decoded, with its secrets overwritten. Any other passes as it is."""

    def __init__(self, permit: RequestPermit, scan: ScanFilter, *, signs_again: bool) -> None:
        self.permit, self._scan, self._signs_again = permit, scan, signs_again

    async def request(self, request: Request) -> None:
        if syntax := self._syntax_to_redact(request):
            read = await read_whole(self.permit.account, request)
            body = await self._redacted(read, syntax)
            if body is not read or "content-encoding" in request.headers:
                request.headers = request.headers.without(("content-encoding", _AWS_DIGEST))
            request.set_body(sent(self.permit.account, body), len(body))

    def _syntax_to_redact(self, head: Request) -> redaction.Syntax | None:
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
        return syntax if head.length <= self.permit.account.limit else None

    async def _redacted(self, body: bytes, syntax: redaction.Syntax) -> bytes:
        account, known = self.permit.account, self.permit.known_secrets
        await known.refresh()
        shapes, exempt = known.shapes, self._scan.exempt
        if self._scan.sign_in and redaction.is_token_request(body):
            exempt |= self._scan.sign_in  # The scan that follows shares this set.
        if not await self._paced(redaction.has_secret(body, shapes, exempt, account.limit)):
            self._scan.clean = shapes, body
            return body
        held = await account.adjust(len(body), 2 * len(body) + strict_json.weight(body))  # It is loaded and copied.
        result, kinds = await self._paced(redaction.redact(body, await self._passages(body, syntax), shapes, exempt))
        if kinds and await self._passages(result, syntax):
            self.permit.report_redaction(kinds)
            body = result
        rest = await account.run(partial(redaction.without_signed, body), is_quick=len(body) <= QUICK_SIZE)
        if rest and not await self._paced(redaction.has_secret(rest, shapes, exempt, account.limit)):
            self._scan.spared = redaction.WELL_KNOWN_KINDS
        await account.adjust(held, len(body))
        return body

    async def _passages(self, body: bytes, syntax: redaction.Syntax) -> list[tuple[int, int]]:
        return await self.permit.account.run(
            partial(redaction.passages, body, syntax), is_quick=len(body) <= QUICK_SIZE
        )

    async def _paced[T](self, steps: Generator[int, None, T]) -> T:
        while True:
            try:
                next(steps)
            except StopIteration as stop:
                result: T = stop.value
                return result
            await self.permit.account.pace()
