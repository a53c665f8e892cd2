"""mitmproxy's HTTP/1 layers, with limits on what they buffer, and with our refusals for their error pages."""

from dataclasses import dataclass
from typing import Protocol

from mitmproxy.connection import Connection, ConnectionState
from mitmproxy.net.http import http1
from mitmproxy.net.http.validate import validate_headers
from mitmproxy.proxy import commands, events
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layer import CommandGenerator
from mitmproxy.proxy.layers import http
from mitmproxy.proxy.layers.http._http1 import Http1Client, Http1Server, make_body_reader

from proxy.addon.heads import read_request
from proxy.policy.destination import Malformed
from proxy.policy.request import could_be_http

_ORIGINS_FAULT = (
    http.ErrorCode.CONNECT_FAILED,
    http.ErrorCode.GENERIC_SERVER_ERROR,
    http.ErrorCode.RESPONSE_VALIDATION_FAILED,
)


class Owner(Protocol):
    """What the layers tell the handler. All but the first end the connection."""

    def head_received(self) -> None: ...
    def head_malformed(self, error: Malformed) -> None: ...
    def head_too_large(self) -> None: ...
    def origin_broke(self) -> None: ...

    @property
    def draining(self) -> bool: ...


@dataclass
class LastWords(events.Event):
    """Send this response, if the client is still waiting for one."""

    response: bytes


class ClientSide(Http1Server):
    def __init__(self, context: Context, owner: Owner, *, in_tunnel: bool, max_head: int) -> None:
        super().__init__(context)
        self._owner = owner
        self._in_tunnel = in_tunnel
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
        if isinstance(event, http.ResponseProtocolError) and event.code in _ORIGINS_FAULT:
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
            self.request = read_request([bytes(line) for line in lines], in_tunnel=self._in_tunnel)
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


class Http(http.HttpLayer):
    def __init__(self, context: Context, owner: Owner, *, in_tunnel: bool, max_head: int) -> None:
        super().__init__(context, http.HTTPMode.transparent if in_tunnel else http.HTTPMode.regular)
        self.client_side = ClientSide(context.fork(), owner, in_tunnel=in_tunnel, max_head=max_head)
        self.connections[context.client] = self.client_side

    @property
    def backed_up(self) -> bool:
        """Whether more bytes from the client would only be queued."""
        return self.client_side.overfull or any(stream._paused for stream in self.streams.values())

    def unparsed_from(self, origin: Connection) -> int:
        side = self.connections[origin].context.layers[-1] if origin in self.connections else None
        return len(side.buf) if isinstance(side, Http1Client) else 0

    def forget(self, origin: Connection) -> None:
        self.connections.pop(origin, None)

    def _handle_event(self, event: events.Event) -> CommandGenerator[None]:
        if isinstance(event, LastWords):
            yield from self.client_side.say(event.response)
        else:
            yield from super()._handle_event(event)
