"""Speaking HTTP/1 to a client, and to an origin.

A request that a client sends early is read only when the one before has been answered. A connection to an origin is
used again only after an exchange that ended exactly as it should.
"""

import ssl
from collections.abc import Callable, Hashable
from time import monotonic

from msgspec.structs import replace

from egressgate.proxy.common.limits import ConnectionLimits
from egressgate.proxy.http.http1.messages import (
    HEAD_END,
    BadMessage,
    BodyReader,
    BodyWriter,
    Chunked,
    Counted,
    UntilClose,
    framed,
    keeps_alive,
    parse_request_head,
    parse_response_head,
    request_head,
    response_head,
)
from egressgate.proxy.http.messages import (
    HTTP_10,
    Body,
    ClientReset,
    Headers,
    HeadTooLarge,
    Message,
    OriginReset,
    Request,
    Reset,
    Response,
)
from egressgate.proxy.http.peers import Meter
from egressgate.proxy.http.tls import explain_failure
from egressgate.proxy.net.stream import Ending, Stream
from egressgate.proxy.policy.destination import NOT_HTTP, Malformed, could_be_http

_MAX_RESPONSE_HEAD = 2**20


class _Http1:
    """What both ends do alike: reading a body, and writing one."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._reader: BodyReader | None = None
        """Set until the body that is coming has been read."""
        self._writer: BodyWriter | None = None
        """Set until the body that is going has been written."""
        self._keep_alive = True

    @property
    def is_backed_up(self) -> bool:
        return bool(self.stream.unsent)

    async def drain(self) -> None:
        await self.stream.drain()

    def send(self, data: bytes) -> None:
        if self._writer:
            self.stream.write(self._writer.piece(data))

    def end(self, message: Message) -> None:
        if self._writer and (last := self._writer.end(message.trailers)):
            self.stream.write(last)
        self._writer = None

    async def _body(self, message: Message, meter: Meter | None = None) -> Body:
        stream = self.stream
        while reader := self._reader:
            if stream.unread:
                try:
                    data, trailers, stream.unread = reader.read(stream.unread)
                except (BadMessage, HeadTooLarge) as error:
                    raise self._unreadable(error) from None
                if trailers is not None:
                    self._reader, message.trailers = None, trailers
                if meter:
                    meter.bytes_down += len(data) + (Headers(trailers).size if trailers else 0)
                if data:
                    yield data
            elif stream.ending:
                self._cut_short(message, stream.ending)
            elif not message.tick_wanters:
                await stream.more().wait()
            elif await stream.more().wait_for_tick():
                yield b""

    def _unreadable(self, error: BadMessage | HeadTooLarge) -> Exception:
        raise NotImplementedError

    def _cut_short(self, message: Message, ending: Ending) -> None:
        """Raise, unless the end of the connection is the end of the body."""
        raise NotImplementedError


class Http1Client(_Http1):
    is_multiplexed = False

    def __init__(self, stream: Stream, limits: ConnectionLimits) -> None:
        super().__init__(stream)
        self._limits = limits
        self._is_old = self._is_for_head = False
        """What the request under way was, if there is one."""
        self._is_fresh, self._is_draining = True, False
        self.on_reset: Callable[[Reset], None] | None = None
        self.ending: Ending | None = None
        """Set when the connection is to be closed, once all of its output has been sent."""
        stream.on_end = self._check_presence

    async def read_request(self) -> Request | None:
        """Return the next request, or None if none will come. Raise `Malformed`, `HeadTooLarge` or `TimeoutError`."""
        stream, limits = self.stream, self._limits
        deadline, searched = monotonic() + limits.head_timeout if self._is_fresh else None, 0
        while True:
            if data := stream.unread:
                start = len(data) - len(data.lstrip(b"\r\n")) if data[0] in b"\r\n" else 0  # Empty lines may be first.
                if end := HEAD_END.search(data, max(start, searched - 2), limits.max_head):
                    break
                if len(data) > limits.max_head:
                    raise HeadTooLarge
                if not could_be_http(data):
                    raise Malformed(NOT_HTTP)
                deadline, searched = deadline or monotonic() + limits.head_timeout, len(data)
            if stream.ending or (self._is_draining and not deadline):
                if data.strip(b"\r\n") and stream.ending is not Ending.RESET:
                    raise Malformed("the client stopped before the end of its head")
                return None
            if deadline is None:
                await stream.more().wait()
            elif (left := deadline - monotonic()) > 0:
                await stream.more().wait_at_most(left)
            elif data:
                raise TimeoutError
            else:  # Browsers open connections ahead of need.
                return None
        request = parse_request_head(data[start : end.end()])
        self._is_old, self._is_for_head = request.version == HTTP_10, request.method == "HEAD"
        stream.unread, self._is_fresh, self._keep_alive = data[end.end() :], False, keeps_alive(request)
        if request.has_body:
            self._reader = Chunked(limits.max_head, strict=True) if request.length is None else Counted(request.length)
            request.body = self._body(request)
        stream.more()  # It is read meanwhile, so that its leaving is noticed.
        return request

    @property
    def has_left(self) -> bool:
        """Without TLS, a client that only sends no more still gets its response."""
        stream = self.stream
        return stream.is_deaf or stream.ending is Ending.RESET or bool(stream.ending and stream.tls)

    def send_head(self, response: Response) -> None:
        is_old, is_for_head = self._is_old, self._is_for_head
        if response.is_interim:
            self.stream.flush(b"" if is_old else response_head(response))
            return
        headers, until_close = response.headers, response.until_close
        if response.length is None and not until_close and (is_old or response.version == HTTP_10):
            headers, until_close = headers.without(("transfer-encoding",)), True  # HTTP/1.0 has no chunks.
            headers = headers.replacing("Connection", "close") if "connection" in headers else headers
        elif not (until_close or is_for_head or response.status in (204, 304)):
            headers = framed(headers, response.length)
        self._keep_alive = self._keep_alive and not until_close and keeps_alive(response)
        if self._is_draining and response.status != 101:
            headers = headers.replacing("Connection", "close")
        self.stream.write(
            response_head(response if headers is response.headers else replace(response, headers=headers))
        )
        # A refusal of HEAD keeps its body, which explains it, since the connection ends there.
        if response.has_body and not (is_for_head and self._keep_alive):
            self._writer = BodyWriter(response.length, is_chunked=response.length is None and not until_close)

    def end(self, message: Message) -> None:
        super().end(message)
        if message.ending is not Ending.CLEAN:
            self.ending = message.ending

    def switch(self, request: Request) -> Body:
        self._reader = UntilClose()
        return self._body(request)

    def finish(self, reset: Reset | None) -> None:
        if reset or self._reader or self._is_draining or not self._keep_alive:
            self.ending = self.ending or (reset.ending if reset else Ending.CLEAN)
        self._reader = self._writer = self.on_reset = None
        self._is_old = self._is_for_head = False

    def close_when_idle(self) -> None:
        self._is_draining = True
        self.stream.arrival.wake()

    def _check_presence(self) -> None:
        has_last_words = isinstance(self._reader, UntilClose) and not self.stream.is_deaf
        if self.on_reset and self.has_left and not has_last_words:
            self.on_reset(ClientReset())

    def _unreadable(self, error: BadMessage | HeadTooLarge) -> Exception:
        return Malformed(str(error)) if isinstance(error, BadMessage) else error

    def _cut_short(self, message: Message, ending: Ending) -> None:
        raise ClientReset


class Http1Origin(_Http1):
    def __init__(self, stream: Stream, on_change: Callable[[], None]) -> None:
        """`on_change` is called when it has come free, or has become useless."""
        super().__init__(stream)
        self._on_change = stream.on_end = on_change
        self._method = ""
        self._pool_key: Hashable = None
        self.is_idle = True
        self._awaits_head = self._is_reused = self._has_spoken = False

    @property
    def is_spent(self) -> bool:
        """Whether it can only be closed. If it speaks out of turn, its next response could not be trusted."""
        return self.is_idle and (not self._keep_alive or bool(self.stream.unread or self.stream.ending))

    def takes(self, request: Request) -> bool:
        """Nothing tells a late second response from the next request's own, so the same redaction must await it."""
        return self.is_idle and not self.is_spent and (not self._is_reused or request.pool_key == self._pool_key)

    def begin(self, request: Request) -> "Http1Origin":
        self._method, self._pool_key, self._keep_alive = request.method, request.pool_key, keeps_alive(request)
        self.is_idle, self._awaits_head, self._has_spoken = False, True, False
        if request.has_body:
            self._writer = BodyWriter(request.length, is_chunked=request.length is None)
        self.stream.write(request_head(request))
        return self

    async def read_response(self, meter: Meter) -> Response:
        stream, searched = self.stream, 0
        if not (stream.unread or stream.ending):
            await stream.more().wait()
        while not (end := HEAD_END.search(data := stream.unread.lstrip(b"\r\n"), max(searched - 2, 0))):
            if data:
                searched, self._has_spoken = len(data), True
                if searched > _MAX_RESPONSE_HEAD or not b"HTTP/1.".startswith(data[:7]):
                    raise OriginReset
            stream.unread = data
            if stream.ending:
                is_stale = self._is_reused and not self._has_spoken
                raise self._reset(stream.ending if is_stale else Ending.TRUNCATED, may_retry=is_stale)
            await stream.more().wait()
        stream.unread, self._has_spoken = data[end.end() :], True
        try:
            response = parse_response_head(data[: end.end()], self._method)
        except BadMessage:
            raise OriginReset from None
        meter.bytes_down += response.size
        if not response.is_interim:
            self._begin_response(response, meter)
        return response

    def when_gone(self, callback: Callable[[], object]) -> None:
        self.stream.on_end = callback
        if self.stream.ending or self.stream.is_deaf:
            callback()

    def finish(self) -> None:
        if self._awaits_head or self._reader or self._writer:
            self._keep_alive = False
        self.is_idle = self._is_reused = True
        self._reader, self.stream.on_end = None, self._on_change
        self.stream.more()
        self._on_change()

    def say_goodbye(self) -> None:
        self.stream.say_goodbye()

    def _begin_response(self, response: Response, meter: Meter) -> None:
        self._awaits_head = False
        self._keep_alive = self._keep_alive and keeps_alive(response) and not response.until_close
        if response.until_close:
            self._reader = UntilClose()
        elif response.length is None:
            self._reader = Chunked(_MAX_RESPONSE_HEAD, strict=False)
        elif response.length:
            self._reader = Counted(response.length)
        if self._reader:
            response.body = self._body(response, meter)
        if response.status == 101:
            self._writer = BodyWriter(None, is_chunked=False)

    def _reset(self, ending: Ending, *, may_retry: bool = False) -> OriginReset:
        reset, error = OriginReset(ending=ending, may_retry=may_retry), self.stream.tls_error
        if isinstance(error, ssl.SSLError):
            reset.why = explain_failure(error)
        return reset

    def _unreadable(self, error: BadMessage | HeadTooLarge) -> Exception:
        return OriginReset()

    def _cut_short(self, message: Message, ending: Ending) -> None:
        if not isinstance(self._reader, UntilClose):
            raise self._reset(Ending.TRUNCATED)
        if ending is Ending.RESET:
            raise self._reset(ending)
        self._reader, message.ending = None, ending
