"""The side that faces the origin."""

import h2.events
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from mitmproxy.http import Headers
from mitmproxy.proxy import events
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layer import CommandGenerator
from mitmproxy.proxy.layers import http

from egressgate.proxy.addon.heads import fields_of, read_h2_response
from egressgate.proxy.addon.internals.http2.side import Flush, Reset, Side, Stream

_MAX_RESPONSE_HEAD = 2**18


class OriginSide(Side):
    def __init__(self, context: Context) -> None:
        super().__init__(context, context.server, _MAX_RESPONSE_HEAD)
        self.leaving = False
        """It has sent GOAWAY, and takes no new request."""
        self._most_streams = 1  # Until it has said how many it takes.

    def flush(self) -> CommandGenerator[None]:
        for stream in self.streams.values():
            if stream.id is None and self._h2.open_outbound_streams < self._most_streams:
                stream.id = self._h2.get_next_available_stream_id()
                self._write(stream.id, stream)
        yield from super().flush()
        if self.leaving and not self.streams and not self.closed:
            yield from self.close()

    def _handle_event(self, event: events.Event) -> CommandGenerator[None]:
        match event:
            case events.DataReceived(data=data) if not self.closed:
                try:
                    happenings = self._h2.receive_data(data)
                except (H2Error, ValueError, IndexError):
                    yield from self._break()
                    return
                for happening in happenings:
                    yield from self._take(happening)
            case events.ConnectionClosed():
                yield from self._break()
            case Flush(is_held_up):
                yield from self.flush()
                yield from self.grant_window(is_held_up)
            case http.RequestHeaders(stream_id=number) if self.closed or self.leaving:
                yield http.ReceiveHttp(Reset(number, ErrorCodes.REFUSED_STREAM))
            case http.RequestHeaders(stream_id=number, request=request):
                self.streams[number] = Stream(None, [fields_of(request)], complete=event.end_stream)
            case http.HttpEvent():
                self._queue(event)

    def _take(self, event: h2.events.Event) -> CommandGenerator[None]:
        id = getattr(event, "stream_id", 0)
        number = next((number for number, stream in self.streams.items() if stream.id == id), 0)
        match event:
            case h2.events.RemoteSettingsChanged():
                self._most_streams = self._h2.remote_settings.max_concurrent_streams
            case h2.events.ConnectionTerminated():
                self.leaving = True
                for number, stream in list(self.streams.items()):
                    if stream.id is None or stream.id > (event.last_stream_id or 0):
                        yield from self._fail(Reset(number, ErrorCodes.REFUSED_STREAM))
            case h2.events.DataReceived(data=data):
                self._owed[number, id] += event.flow_controlled_length
                if data:
                    yield http.ReceiveHttp(http.ResponseData(number, data))
            case h2.events.ResponseReceived():
                if response := read_h2_response(event.headers):
                    yield http.ReceiveHttp(http.ResponseHeaders(number, response, bool(event.stream_ended)))
                else:
                    yield from self._fail(_broken(number))
            case h2.events.TrailersReceived():
                yield http.ReceiveHttp(http.ResponseTrailers(number, Headers(event.headers)))
            case h2.events.StreamEnded() if number:
                self.streams[number].peer_done = True
                yield http.ReceiveHttp(http.ResponseEndOfMessage(number))
            case h2.events.StreamReset() if number:
                yield from self._fail(Reset(number, event.error_code))

    def _fail(self, error: http.ResponseProtocolError) -> CommandGenerator[None]:
        """A response that is whole stays so, whatever comes after it."""
        stream = self.streams.get(error.stream_id)
        self.drop(error.stream_id)
        if stream and not stream.peer_done:
            yield http.ReceiveHttp(error)

    def _break(self) -> CommandGenerator[None]:
        self.closed = True
        for number in list(self.streams):
            yield from self._fail(_broken(number))
        yield from self.close()


def _broken(number: int) -> http.ResponseProtocolError:
    return http.ResponseProtocolError(number, "no valid response", http.ErrorCode.GENERIC_SERVER_ERROR)
