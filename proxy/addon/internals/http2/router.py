"""The layer between an HTTP/2 client and its origin. Each request is judged, held, charged and refused by itself.

HTTP/2 is spoken on both sides or on neither, because a translation is where requests get smuggled.
"""

from mitmproxy.connection import Connection
from mitmproxy.flow import Error
from mitmproxy.proxy import events
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layer import CommandGenerator, Layer
from mitmproxy.proxy.layers import http

from egressgate.proxy.addon.heads import fields_of
from egressgate.proxy.addon.internals.http2.client import ClientSide
from egressgate.proxy.addon.internals.http2.origin import OriginSide
from egressgate.proxy.addon.internals.http2.side import MOST_STREAMS, Flush
from egressgate.proxy.addon.internals.owner import LastWords, Owner, TurnDown
from egressgate.proxy.addon.internals.routing import Router

_MOST_QUEUED = 1024
"""Frames for one request that waits. The window limits their bytes, but not their number."""


class Http2(Router[OriginSide]):
    alpn = b"h2"

    def __init__(self, context: Context, owner: Owner, max_head: int) -> None:
        super().__init__(context, owner)
        self._requests: dict[int, http.HttpStream] = {}
        """Until each has ended for the client and waits for nothing, so that resetting them makes no room."""
        self._client = self.connections[context.client] = ClientSide(context.fork(), owner, max_head, self._has_room)

    @property
    def idle(self) -> bool:
        return not self._requests

    def wants_more_from(self, peer: Connection) -> bool:
        if peer is not self.context.client and peer not in self.origins:
            return True  # Its handshake is what they wait for.
        return all(len(request._paused_event_queue) < _MOST_QUEUED for request in self._requests.values())

    def open_side(self, context: Context) -> OriginSide:
        if context.server.alpn != self.alpn:
            self.owner.origin_broke("it does not speak HTTP/2, and the client speaks nothing else")
        return OriginSide(context)

    def takes_requests(self, origin: Connection) -> bool:
        side = self.origins.get(origin)
        return origin.connected and side is not None and not (side.leaving or side.closed)

    def make_stream(self, stream_id: int) -> CommandGenerator[None]:
        yield from super().make_stream(stream_id)
        self._requests[stream_id] = self.streams[stream_id]

    def event_to_child(self, child: Layer, event: events.Event) -> CommandGenerator[None]:
        is_origin = child is not self._client and not isinstance(child, http.HttpStream)
        if not (is_origin and isinstance(event, http.HttpEvent)) or self._may_go_out(event):
            yield from super().event_to_child(child, event)

    def _handle_event(self, event: events.Event) -> CommandGenerator[None]:
        match event:
            case LastWords(decision):
                for number in list(self._client.streams):
                    self._client.refuse(number, decision)
                yield from self._client.flush()
                yield from self._client.say_goodbye()
                return
            case TurnDown(flow, decision):
                for number in [number for number, request in self._requests.items() if request.flow is flow]:
                    self._client.refuse(number, decision)
                    _kill(self._requests[number])
            case _:
                yield from super()._handle_event(event)
        yield from self._settle()

    def _settle(self) -> CommandGenerator[None]:
        """After each event: send what can be sent, clear away what has ended, and let the peers send more."""
        for number, request in self._requests.items():
            if request.server_state == request.state_done and not request._paused:
                self._client.end(number)  # mitmproxy would wait for the end of the request.
        yield from self._client.flush()
        for number, request in list(self._requests.items()):
            if number not in self._client.streams:
                self._clear_away(number, request)
        flush = Flush(lambda number: self._waits(number) or self._client.backlog(number))
        for origin in list(self.origins):
            yield from self.event_to_child(self.connections[origin], flush)
        yield from self._client.grant_window(
            lambda number: self._waits(number) or any(origin.backlog(number) for origin in self.origins.values())
        )
        if self.idle and self.owner.draining:
            yield from self._client.close()

    def _clear_away(self, number: int, request: http.HttpStream) -> None:
        _kill(request)
        for origin in self.origins.values():
            origin.drop(number)
        if not request._paused:
            del self._requests[number]
            self.streams.pop(number, None)
            self.owner.request_over(request.flow)

    def _may_go_out(self, event: http.HttpEvent) -> bool:
        request = self._requests.get(event.stream_id)
        if request is None or request.flow.error or event.stream_id not in self._client.streams:
            return False
        if refusal := self.owner.charge(request.flow, _size(event)):
            self._client.refuse(event.stream_id, refusal)
            _kill(request)
            for origin in self.origins.values():
                origin.drop(event.stream_id)
        return refusal is None

    def _waits(self, number: int) -> bool:
        return number in self._requests and self._requests[number]._paused is not None

    def _has_room(self) -> bool:
        return len(self._requests) < 2 * MOST_STREAMS and not self.owner.draining


def _kill(request: http.HttpStream) -> None:
    if request.flow.live:
        request.flow.live, request.flow.error = False, Error(Error.KILLED_MESSAGE)


def _size(event: http.HttpEvent) -> int:
    match event:
        case http.RequestData(data=data):
            return len(data)
        case http.RequestHeaders(request=request):
            return sum(len(name) + len(value) for name, value in fields_of(request))
        case http.RequestTrailers(trailers=trailers):
            return len(bytes(trailers))
    return 0
