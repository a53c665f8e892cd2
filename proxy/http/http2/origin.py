"""Speaking HTTP/2 to an origin."""

import h2.events
from h2.errors import ErrorCodes
from h2.exceptions import H2Error

from egressgate.proxy.http.http1.heads import BadMessage
from egressgate.proxy.http.http2.connection import Http2Side, Stream
from egressgate.proxy.http.http2.heads import as_fields, read_response
from egressgate.proxy.http.messages import END, End, Ending, Fields, Part, RequestHead, Reset
from egressgate.proxy.http.side import OriginSide, Received

_MAX_RESPONSE_HEAD = 2**18


class Http2Origin(Http2Side, OriginSide):
    def __init__(self) -> None:
        super().__init__(to_origin=True, max_head=_MAX_RESPONSE_HEAD)
        self._by_id: dict[int, Stream] = {}
        self._most_streams = 1  # Until it has said how many it takes.
        self._is_leaving = False
        self._is_reused = False

    @property
    def is_idle(self) -> bool:
        return not self._streams

    def takes(self, head: RequestHead) -> bool:
        return not (self._is_leaving or head.is_websocket)

    def send(self, number: int, part: Part) -> None:
        if isinstance(part, RequestHead):
            self._streams[number] = Stream(number, None, part.method)
        super().send(number, part)

    def receive(self, data: bytes) -> Received:
        try:
            events = self._h2.receive_data(data)
        except (H2Error, ValueError, IndexError):
            yield from self._break(Reset())
            return
        trailers: dict[int, Fields] = {}
        for event in events:
            yield from self._take(event, trailers)

    def receive_end(self, ending: Ending) -> Received:
        yield from self._break(Reset(may_retry=self._is_reused))

    def finish(self, number: int, reset: Reset | None = None) -> None:
        self._is_reused = True
        if stream := self._streams.get(number):
            self._by_id.pop(stream.id or 0, None)
            stream.is_finished = True
            if reset or not stream.end:
                self._drop(stream, ErrorCodes.CANCEL)

    def advance(self) -> None:
        super().advance()
        for stream in () if self._is_broken else self._streams.values():
            if stream.id is None and self._h2.open_outbound_streams < self._most_streams:
                stream.id = self._h2.get_next_available_stream_id()
                self._by_id[stream.id] = stream
                self._write(stream, is_new=True)
        if self._is_leaving and not self._streams:
            self.ending = self.ending or Ending.CLEAN

    def _take(self, event: h2.events.Event, trailers: dict[int, Fields]) -> Received:
        stream = self._by_id.get(getattr(event, "stream_id", 0))
        match event:
            case h2.events.DataReceived(data=data):
                self._note_data(stream, event)
                if stream and data:
                    yield stream.number, data
            case h2.events.ResponseReceived() | h2.events.InformationalResponseReceived() if stream:
                has_body = isinstance(event, h2.events.ResponseReceived) and not event.stream_ended
                try:
                    head = read_response(event.headers, stream.method, has_body=has_body)
                except BadMessage:
                    del self._by_id[stream.id or 0]
                    yield stream.number, Reset()
                else:
                    yield stream.number, head
            case h2.events.TrailersReceived() if stream:
                trailers[stream.number] = as_fields(event.headers)
            case h2.events.StreamEnded() if stream:
                yield stream.number, End(trailers[stream.number]) if stream.number in trailers else END
            case h2.events.StreamReset(error_code=code) if stream:
                yield stream.number, self._refusal() if code == ErrorCodes.REFUSED_STREAM else Reset(code)
            case h2.events.RemoteSettingsChanged():
                self._most_streams = self._h2.remote_settings.max_concurrent_streams
            case h2.events.ConnectionTerminated(last_stream_id=last):
                self._is_leaving = True
                unseen = [each for each in self._streams.values() if each.id is None or each.id > (last or 0)]
                yield from [(each.number, self._refusal()) for each in unseen]

    def _refusal(self) -> Reset:
        return Reset(ErrorCodes.REFUSED_STREAM, may_retry=self._is_reused)

    def _break(self, reset: Reset) -> Received:
        self._is_broken, self.ending = True, Ending.RAGGED
        yield from [(number, reset) for number in self._streams]
