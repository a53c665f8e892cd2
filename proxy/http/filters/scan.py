"""`scan: secrets`. The request streams, and the origin sees neither a secret nor the end of a request that has one.

What is held back depends on the public shapes of keys, and never on how nearly a body matches the proxy's secrets.
"""

from collections.abc import Iterator

from egressgate.proxy.content.encodings import PIECE, Decoder
from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.content.frames import MessageDecoder, MessageEnds
from egressgate.proxy.content.secret_scan import Search, check_expansion
from egressgate.proxy.http.filters.base import Filter, Later, Wait
from egressgate.proxy.http.filters.bodies import Pace, decoder_of, refusing_unreadable, reserve
from egressgate.proxy.http.filters.grpc import coding_of_messages, is_rpc
from egressgate.proxy.http.filters.holdback import ReleaseTimer
from egressgate.proxy.http.filters.permit import RequestPermit
from egressgate.proxy.http.messages import Fields, RequestHead, RequestPart
from egressgate.proxy.policy.credentials import Credential
from egressgate.proxy.policy.scanning import Scan, SecretKind
from egressgate.proxy.policy.stripping import stripper_for
from egressgate.proxy.policy.targets import encode

_MOST_HELD = 2**16
_COMPRESSED_BLOCK = 2**17
"""A decoder may give nothing of a block until it has all of it."""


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
        self._permit, self._exempt = permit, {*scan.exempt}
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
            self._searches = [Search(shapes, self._exempt, self._found)]
            if self._decoder:  # A gzip header's file name, for one, is sent but not decoded.
                self._searches.append(Search(shapes, self._exempt, self._found, opens_gzip=False))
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
            text = encode(start) + "".join([f" {name}: {value}" for name, value in kept]).encode("latin-1")
            search = Search(self._permit.secret_shapes, self._exempt, self._found)
            search.scan_whole(text)

    def _scan(self, data: bytes) -> Iterator[Wait]:
        assert self._tail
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
        self._exempt.add(kind)  # In report mode, once is enough.
