"""Speaking HTTP/2 to a client."""

import h2.events
from h2.errors import ErrorCodes
from h2.exceptions import DenialOfServiceError, H2Error

from egressgate.proxy.http.http2.connection import Http2Side, Stream
from egressgate.proxy.http.http2.heads import read_request, read_trailers
from egressgate.proxy.http.messages import END, End, Ending, Fields, HeadTooLarge, Reset
from egressgate.proxy.http.side import ClientSide, Received
from egressgate.proxy.policy.destination import Malformed


class Http2Client(Http2Side, ClientSide):
    is_multiplexed = True

    def __init__(self, max_head: int) -> None:
        super().__init__(to_origin=False, max_head=max_head)
        self._has_begun = self._draining = False
        self._lengths: dict[int, int] = {}
        """How much is still due of each body that has a Content-Length. h2 does not check that when trailers follow."""

    @property
    def awaits_head(self) -> bool:
        return not self._has_begun

    def receive(self, data: bytes) -> Received:
        if self._is_broken or self.ending:
            return
        try:
            events = self._h2.receive_data(data)
        except (H2Error, ValueError, IndexError) as error:
            self._is_broken = True
            if isinstance(error, DenialOfServiceError):
                raise HeadTooLarge from None
            raise Malformed("this is not valid HTTP/2") from None
        trailers: dict[int, Fields] = {}
        for event in events:
            yield from self._take(event, trailers)

    def receive_end(self, ending: Ending) -> Received:
        self._is_broken, self.ending = True, Ending.CLEAN
        yield from [(number, Reset()) for number in self._streams]

    def finish(self, number: int, reset: Reset | None = None) -> None:
        self._lengths.pop(number, None)
        if stream := self._streams.get(number):
            stream.is_finished = True
            if reset:  # The origin's own code goes on, since REFUSED_STREAM tells the client that a retry is safe.
                self._drop(stream, ErrorCodes.INTERNAL_ERROR if reset.code is None else reset.code)

    def advance(self) -> None:
        super().advance()
        if self._draining and self._has_begun and not self._streams:
            self.ending = self.ending or Ending.CLEAN

    def unreadable_requests(self) -> list[int]:
        return [number for number, stream in self._streams.items() if not stream.method]

    def close_when_idle(self) -> None:
        self._draining = True

    def _take(self, event: h2.events.Event, trailers: dict[int, Fields]) -> Received:
        match event:
            case h2.events.DataReceived(stream_id=number, data=data):
                self._note_data(self._streams.get(number), event)
                if number in self._lengths:
                    self._lengths[number] -= len(data)
                if data:
                    yield number, data
            case h2.events.RequestReceived(stream_id=number):
                stream = self._streams[number] = Stream(number, number)
                if self._draining:
                    self._drop(stream, ErrorCodes.REFUSED_STREAM)
                    return
                head = read_request(event.headers, has_body=not event.stream_ended)
                stream.method = head.method
                if head.length:
                    self._lengths[number] = head.length
                yield number, head
            case h2.events.TrailersReceived(stream_id=number):
                trailers[number] = read_trailers(event.headers)
            case h2.events.StreamEnded(stream_id=number):
                if self._lengths.pop(number, 0):
                    raise Malformed("Content-Length is not the length of the body")
                yield number, End(trailers[number]) if number in trailers else END
            case h2.events.StreamReset(stream_id=number):
                self._streams.pop(number, None)
                yield number, Reset(event.error_code)
            case h2.events.RemoteSettingsChanged():
                self._has_begun = True
