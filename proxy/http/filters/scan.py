"""`scan: secrets`. The request streams, and the origin sees neither a secret nor the end of a request that has one."""

from collections.abc import Iterator

from egressgate.proxy.content.encodings import PIECE, Decoder
from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.content.secret_scan import Search, check_expansion
from egressgate.proxy.http.filters.base import Filter, Wait
from egressgate.proxy.http.filters.bodies import Pace, decoder_of, refusing_unreadable
from egressgate.proxy.http.filters.permit import RequestPermit
from egressgate.proxy.http.messages import Fields, RequestHead, RequestPart
from egressgate.proxy.policy.content_rules import Scan, SecretKind
from egressgate.proxy.policy.credentials import Credential
from egressgate.proxy.policy.stripping import stripper_for
from egressgate.proxy.policy.targets import encode

_MOST_HELD = 2**16


class ScanFilter(Filter):
    def __init__(self, permit: RequestPermit, scan: Scan, credentials: tuple[Credential, ...]) -> None:
        self._permit, self._exempt = permit, {*scan.exempt}
        self._stripper = stripper_for(*credentials) if credentials else None
        self._search: Search | None = None
        self._decoder: Decoder | None = None
        self._pace = Pace(permit)
        self._head: RequestHead | None = None
        self._held = b""
        self._received = 0

    def request(self, part: RequestPart) -> Iterator[RequestPart | Wait]:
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
                self._held += part
            else:
                self._scan_fields("", part.trailers)
                self._finish()
            if self._head:
                yield self._head
                self._head = None
            end = -_MOST_HELD if self._search and self._search.is_unsettled else len(self._held)
            ready, self._held = self._held[:end], self._held[end:]
            yield from [ready] * bool(ready) + [part] * (not isinstance(part, bytes))

    def _begin(self, head: RequestHead) -> None:
        if head.is_websocket:
            raise Unreadable("it opens a WebSocket, whose messages cannot be scanned")
        target = self._stripper.target(head.target) if self._stripper else head.target
        self._scan_fields(f"{head.method} {target}", head.headers.fields)
        if head.has_body:
            self._search = Search(self._permit.secret_shapes, self._exempt, self._found)
            self._decoder = decoder_of(self._permit, head)

    def _scan_fields(self, start: str, fields: Fields) -> None:
        """What the rule's `credential` takes out of a request does not leave, and so is not scanned."""
        if start or fields:
            kept = self._stripper.headers(fields) if self._stripper else fields
            text = encode(start) + "".join([f" {name}: {value}" for name, value in kept]).encode("latin-1")
            search = Search(self._permit.secret_shapes, self._exempt, self._found)
            search.scan_whole(text)

    def _scan(self, data: bytes) -> Iterator[Wait]:
        assert self._search
        self._received += len(data)
        for piece in self._decoder.feed(data) if self._decoder else (data,):
            yield from self._pace.after(PIECE if self._decoder else 0)
            for work in self._search.feed(piece):
                check_expansion(self._received, self._search.size, self._permit.bodies.limit)
                yield from self._pace.after(work)

    def _finish(self) -> None:
        if self._decoder:
            self._decoder.finish()
        if self._search:
            self._search.finish()

    def _found(self, kind: SecretKind) -> None:
        self._permit.report_secret(kind)
        self._exempt.add(kind)  # In report mode, once is enough.
