"""Speaking HTTP/1 to a client. A request that it sends early is read only when the one before has been answered."""

from collections.abc import Callable

from msgspec.structs import replace

from egressgate.proxy.http.http1.bodies import BodyReader, Chunked, Counted, UntilClose
from egressgate.proxy.http.http1.heads import HEAD_END, BadMessage, keeps_alive, parse_request_head
from egressgate.proxy.http.http1.writing import BodyWriter, framed, response_head
from egressgate.proxy.http.messages import (
    END,
    HTTP_10,
    End,
    Ending,
    HeadTooLarge,
    Part,
    RequestHead,
    Reset,
    ResponseHead,
)
from egressgate.proxy.http.side import ClientSide, Received
from egressgate.proxy.policy.destination import Malformed
from egressgate.proxy.policy.targets import could_be_http


class Http1Client(ClientSide):
    is_multiplexed = False

    def __init__(self, max_head: int, *, may_half_close: bool) -> None:
        """With `may_half_close`, a client that sends no more still gets its response. Otherwise it has left."""
        self._max_head, self._may_half_close = max_head, may_half_close
        self._unread = b""
        self._output: list[bytes] = []
        self._number = 0
        self._request: RequestHead | None = None
        self._reader: BodyReader | None = None
        """Set while a request's body is being read."""
        self._writer: BodyWriter | None = None
        """Set while a response's body is being written."""
        self._keep_alive = True
        self._draining = self._half_closed = self._broken = False

    @property
    def awaits_head(self) -> bool:
        return self._request is None and (bool(self._unread) or not self._number)

    def receive(self, data: bytes) -> Received:
        self.has_unread = False
        if self._broken or self.ending:
            return
        data, self._unread = self._unread + data, b""
        try:
            if self._request is None and (head := self._read_head(data)):
                yield self._number, head
                data, self._unread = self._unread, b""
                if not head.has_body:
                    yield self._number, END
            if self._reader:
                body, end, data = self._reader.read(data)
                if end:
                    # If the response is already whole, this end finishes the exchange, and `finish` looks for more.
                    self._reader, self._unread = None, data
                if body:
                    yield self._number, body
                if end:
                    yield self._number, end
        except (Malformed, HeadTooLarge, BadMessage) as error:
            self._broken = True
            if isinstance(error, BadMessage):
                raise Malformed(str(error)) from None
            raise
        self._unread = data
        if self._half_closed:
            yield from self.receive_end(Ending.CLEAN)

    def receive_end(self, ending: Ending) -> Received:
        self._half_closed = True
        if self._request is None:
            if self._unread.strip(b"\r\n") and ending is not Ending.RESET and not self._broken:
                self._broken = True
                raise Malformed("the client stopped before the end of its head")
            self.ending = self.ending or (None if self._broken else Ending.CLEAN)
        elif self._reader or ending is Ending.RESET or not self._may_half_close:
            yield self._number, Reset()

    def send(self, number: int, part: Part) -> None:
        if isinstance(part, ResponseHead):
            self._send_head(part)
        elif self._writer and not isinstance(part, RequestHead):
            try:
                self._writer.write(part, self._output)
            except BadMessage:
                self._writer, self.ending = None, Ending.RAGGED
            if isinstance(part, End):
                self._writer = None
                if part.ending is not Ending.CLEAN:
                    self.ending = part.ending

    def finish(self, number: int, reset: Reset | None = None) -> None:
        if reset or self._reader or self._draining or not self._keep_alive:
            self.ending = self.ending or (reset.ending if reset else Ending.CLEAN)
        self._request = self._reader = None
        self.has_unread = bool(self._unread) or self._half_closed

    def is_backed_up(self, number: int) -> bool:
        return self.congested

    def regulate(self, is_blocked: Callable[[int], bool]) -> bool:
        if self._reader:
            return not is_blocked(self._number)
        return len(self._unread) <= self._max_head  # It is read meanwhile, so that its leaving is noticed.

    def take_output(self) -> bytes:
        output, self._output = self._output, []
        return b"".join(output)

    def unreadable_requests(self) -> list[int]:
        return [] if self._request else [self._number + 1]

    def close_when_idle(self) -> None:
        self._draining = True
        if self._request is None and not self.awaits_head:
            self.ending = self.ending or Ending.CLEAN

    def _read_head(self, data: bytes) -> RequestHead | None:
        """Return the head at the start of `data` if it is whole, and leave what follows it in `_unread`."""
        start = len(data) - len(data.lstrip(b"\r\n")) if data[:1] in b"\r\n" else 0  # Empty lines may come first.
        if not (end := HEAD_END.search(data, start, self._max_head)):
            if len(data) > self._max_head:
                raise HeadTooLarge
            if not could_be_http(data):
                raise Malformed("this is not an HTTP/1.1 request")
            return None
        head = self._request = parse_request_head(data[start : end.end()])
        self._number, self._unread = self._number + 1, data[end.end() :]
        self._keep_alive = keeps_alive(head)
        if head.has_body:
            self._reader = Chunked(self._max_head, strict=True) if head.length is None else Counted(head.length)
        return head

    def _send_head(self, head: ResponseHead) -> None:
        is_old = self._request is not None and self._request.version == HTTP_10
        is_for_head = self._request is not None and self._request.method == "HEAD"
        if head.is_interim:
            self._output += [] if is_old else [response_head(head)]
            return
        headers, until_close = head.headers, head.until_close or (is_old and head.length is None)
        if head.status == 101:
            self._reader, self.has_unread = UntilClose(), True
        elif until_close:
            headers = headers if head.until_close else headers.without(("transfer-encoding",))
        elif not is_for_head and head.status not in (204, 304):
            headers = framed(headers, head.length)
        self._keep_alive = self._keep_alive and not until_close and keeps_alive(head)
        if self._draining and head.status != 101:
            headers = headers.replacing("Connection", "close")
        self._output.append(response_head(head if headers is head.headers else replace(head, headers=headers)))
        # A refusal of HEAD keeps its body, which explains it, since the connection ends there.
        if head.has_body and not (is_for_head and self._keep_alive):
            self._writer = BodyWriter(head.length, is_chunked=head.length is None and not until_close)
