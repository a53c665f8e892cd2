"""Speaking HTTP/1 to an origin. A connection is used again only after an exchange that ended exactly as it should."""

from collections.abc import Callable, Hashable

from egressgate.proxy.http.http1.bodies import BodyReader, Chunked, Counted, UntilClose
from egressgate.proxy.http.http1.heads import HEAD_END, BadMessage, keeps_alive, parse_response_head
from egressgate.proxy.http.http1.writing import BodyWriter, request_head
from egressgate.proxy.http.messages import END, End, Ending, HeadTooLarge, Part, RequestHead, Reset, ResponseHead
from egressgate.proxy.http.side import OriginSide, Received

_MAX_RESPONSE_HEAD = 2**20


class Http1Origin(OriginSide):
    def __init__(self) -> None:
        self._unread = b""
        self._output: list[bytes] = []
        self._number: int | None = None
        """That of the exchange which has this connection."""
        self._method = ""
        self._reader: BodyReader | None = None
        self._writer: BodyWriter | None = None
        self._awaits_head = False
        self._keep_alive = True
        self._is_reused = self._has_spoken = False
        self._pool_key: Hashable = None

    @property
    def is_idle(self) -> bool:
        return self._number is None

    def takes(self, head: RequestHead) -> bool:
        """Nothing tells a late second response from the next request's own, so the same redaction must await it."""
        return self._number is None and (not self._is_reused or head.pool_key == self._pool_key)

    def send(self, number: int, part: Part) -> None:
        if isinstance(part, RequestHead):
            self._number, self._method, self._keep_alive = number, part.method, keeps_alive(part)
            self._awaits_head, self._has_spoken, self._pool_key = True, False, part.pool_key
            self._output.append(request_head(part))
            self._writer = BodyWriter(part.length, is_chunked=part.length is None) if part.has_body else None
        elif self._writer and not isinstance(part, ResponseHead):
            self._writer.write(part, self._output)
            if isinstance(part, End):
                self._writer = None

    def receive(self, data: bytes) -> Received:
        if (number := self._number) is None:  # It speaks out of turn, so its next response could not be trusted.
            self.ending = Ending.CLEAN
            return
        self._has_spoken = True
        data, self._unread = self._unread + data, b""
        try:
            while self._awaits_head and (end := HEAD_END.search(data := data.lstrip(b"\r\n"))):
                head, data = parse_response_head(data[: end.end()], self._method), data[end.end() :]
                self._begin_response(head)
                yield number, head
            if self._awaits_head:
                if len(data) > _MAX_RESPONSE_HEAD or not b"HTTP/1.".startswith(data.lstrip(b"\r\n")[:7]):
                    raise BadMessage("this is not an HTTP/1 response")
                self._unread = data
                return
            body, last, data = self._reader.read(data) if self._reader else (b"", None, data)
        except (BadMessage, HeadTooLarge):
            yield from self._fail(Reset())
            return
        self._keep_alive = self._keep_alive and not data
        if last:
            self._reader = None
        if body:
            yield number, body
        if last:
            yield number, last

    def receive_end(self, ending: Ending) -> Received:
        runs_until_close = isinstance(self._reader, UntilClose)
        if runs_until_close and self._number is not None and ending is not Ending.RESET:
            self._reader = None
            yield self._number, End(ending=ending) if ending is Ending.RAGGED else END
        is_stale = self._is_reused and not self._has_spoken
        yield from self._fail(
            Reset(ending=ending if runs_until_close or is_stale else Ending.RAGGED, may_retry=is_stale)
        )

    def finish(self, number: int, reset: Reset | None = None) -> None:
        if self._awaits_head or self._reader or self._writer or not self._keep_alive:
            self.ending = self.ending or Ending.CLEAN
        self._number, self._is_reused = None, True

    def is_backed_up(self, number: int) -> bool:
        return self.congested

    def regulate(self, is_blocked: Callable[[int], bool]) -> bool:
        return self._number is None or not is_blocked(self._number)

    def take_output(self) -> bytes:
        output, self._output = self._output, []
        return b"".join(output)

    def _begin_response(self, head: ResponseHead) -> None:
        if head.is_interim:
            return
        self._awaits_head = False
        self._keep_alive = self._keep_alive and keeps_alive(head) and not head.until_close
        if head.until_close:
            self._reader = UntilClose()
        else:
            self._reader = Chunked(_MAX_RESPONSE_HEAD, strict=False) if head.length is None else Counted(head.length)
        if head.status == 101:
            self._writer = BodyWriter(None, is_chunked=False)

    def _fail(self, reset: Reset) -> Received:
        self.ending = self.ending or Ending.RAGGED
        if self._number is not None:
            yield self._number, reset
