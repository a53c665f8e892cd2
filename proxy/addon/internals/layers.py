"""mitmproxy's HTTP/1 layers, with trailers, with limits on what they buffer, and with our refusals for its errors."""

import re
from collections.abc import Callable

import h11
from h11._readers import ChunkedReader
from h11._receivebuffer import ReceiveBuffer
from mitmproxy.connection import ConnectionState
from mitmproxy.http import Headers, Request
from mitmproxy.net.http import http1
from mitmproxy.net.http.validate import validate_headers
from mitmproxy.proxy import commands, events
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layer import CommandGenerator
from mitmproxy.proxy.layers import http
from mitmproxy.proxy.layers.http._http1 import Http1Client, Http1Connection, Http1Server, make_body_reader

from egressgate.proxy.addon.internals.owner import Owner
from egressgate.proxy.policy.destination import Malformed
from egressgate.proxy.policy.targets import could_be_http

ORIGINS_FAULT = (
    http.ErrorCode.CONNECT_FAILED,
    http.ErrorCode.GENERIC_SERVER_ERROR,
    http.ErrorCode.RESPONSE_VALIDATION_FAILED,
)
_INTERIM = re.compile(rb"HTTP/1\.[01] 1(?!01)[0-9]{2}\b")

type ReadHead = Callable[[list[bytes]], Request]


class _Chunks(ChunkedReader):
    """Keeps the trailers from mitmproxy, which would raise on them."""

    trailers: Headers | None = None

    def __call__(self, buf: ReceiveBuffer) -> h11.Data | h11.EndOfMessage | None:
        event = super().__call__(buf)
        if isinstance(event, h11.EndOfMessage) and event.headers:
            self.trailers = Headers(event.headers.raw_items())
            return h11.EndOfMessage()
        return event


class _WithTrailers(Http1Connection):
    ReceiveTrailers: type[http.RequestTrailers | http.ResponseTrailers]
    _trailers_to_send: Headers | None = None

    def read_body(self, event: events.Event) -> CommandGenerator[None]:
        if type(self.body_reader) is ChunkedReader:
            self.body_reader = _Chunks()
        reader = self.body_reader
        for command in super().read_body(event):
            if isinstance(reader, _Chunks) and reader.trailers and self.stream_id:
                trailers, reader.trailers = reader.trailers, None
                yield http.ReceiveHttp(self.ReceiveTrailers(self.stream_id, trailers))
            yield command

    def _handle_event(self, event: events.Event) -> CommandGenerator[None]:
        if isinstance(event, http.RequestTrailers | http.ResponseTrailers):
            self._trailers_to_send = event.trailers
        elif isinstance(event, http.RequestEndOfMessage | http.ResponseEndOfMessage) and self._trailers_to_send:
            trailers, self._trailers_to_send = self._trailers_to_send, None
            yield commands.SendData(self.conn, b"0\r\n%s\r\n" % bytes(trailers))
            is_request = isinstance(event, http.RequestEndOfMessage)
            yield from self.mark_done(request=is_request, response=not is_request)
        else:
            yield from super()._handle_event(event)


class ClientSide(_WithTrailers, Http1Server):
    ReceiveTrailers = http.RequestTrailers

    def __init__(self, context: Context, owner: Owner, read_head: ReadHead, max_head: int) -> None:
        super().__init__(context)
        self._owner = owner
        self._read_request = read_head
        self._max_head = max_head
        self._half_closed = False

    @property
    def between_requests(self) -> bool:
        return bool(self.state == self.read_headers)

    @property
    def overfull(self) -> bool:
        return len(self.buf) > self._max_head

    def read_headers(self, event: events.ConnectionEvent) -> CommandGenerator[None]:
        try:
            if isinstance(event, events.DataReceived):
                yield from self._read_head(event)
            elif self.buf and self.conn.state is not ConnectionState.CLOSED:
                raise Malformed("the client stopped before the end of its head")
            else:
                yield commands.CloseConnection(self.conn)
        except Malformed as error:
            self.state = self.done
            self._owner.head_malformed(error)

    def read_body(self, event: events.Event) -> CommandGenerator[None]:
        yield from super().read_body(event)
        if self.state == self.read_body and self.overfull:  # A chunk's size line, or trailers, with no end.
            self._owner.head_too_large()

    def wait(self, event: events.Event) -> CommandGenerator[None]:
        # mitmproxy takes the end of the client's stream as a sign that it has left. In TLS it nearly always is.
        if (
            isinstance(event, events.ConnectionClosed)
            and self.conn.state is ConnectionState.CAN_WRITE
            and not self.conn.tls
        ):
            self._half_closed = True
        else:
            yield from super().wait(event)

    def mark_done(self, *, request: bool = False, response: bool = False) -> CommandGenerator[None]:
        yield from super().mark_done(request=request, response=response)
        if self.between_requests and (self._half_closed or self._owner.draining):
            yield commands.CloseConnection(self.conn)

    def send(self, event: http.HttpEvent) -> CommandGenerator[None]:
        if isinstance(event, http.ResponseProtocolError) and event.code in ORIGINS_FAULT:
            self._owner.origin_broke()
            return
        if isinstance(event, http.ResponseHeaders) and event.response.status_code >= 200 and self._owner.draining:
            event.response.headers["Connection"] = "close"
        yield from super().send(event)

    def say(self, response: bytes) -> CommandGenerator[None]:
        if self.response is None or self.response.status_code == 100:
            yield commands.SendData(self.conn, response)

    def _read_head(self, event: events.DataReceived) -> CommandGenerator[None]:
        before = len(self.buf)
        while (lines := self.buf.maybe_extract_lines()) == []:  # Empty lines may come before a request.
            pass
        if (before - len(self.buf) if lines else len(self.buf)) > self._max_head:
            self.state = self.done
            self._owner.head_too_large()
        elif lines:
            self.request = self._read_request([bytes(line) for line in lines])
            try:
                validate_headers(self.request)
                size = http1.expected_http_body_size(self.request)
            except ValueError:
                why = "Content-Length and Transfer-Encoding do not give the body one clear length"
                raise Malformed(why, self.request.host) from None
            self._owner.head_received()
            yield http.ReceiveHttp(http.RequestHeaders(self.stream_id, self.request, size == 0))
            self.body_reader = make_body_reader(size)
            self.state = self.read_body
            yield from self.state(event)
        elif not could_be_http(bytes(self.buf)):
            raise Malformed("this is not an HTTP/1.1 request")


class OriginSide(_WithTrailers, Http1Client):
    ReceiveTrailers = http.ResponseTrailers

    def read_headers(self, event: events.ConnectionEvent) -> CommandGenerator[None]:
        """Interim responses, such as 103, are dropped. mitmproxy, like some clients, takes one as final."""
        while self.request and _INTERIM.match(bytes(self.buf)) and self.buf.maybe_extract_lines():
            pass
        yield from super().read_headers(event)
