"""Speaking HTTP/2 to a client, and to an origin. What is wrong with one stream fails only that stream."""

import asyncio
from collections import deque
from collections.abc import Callable
from time import monotonic

import h2.events
from h2.errors import ErrorCodes
from h2.exceptions import DenialOfServiceError, H2Error

from egressgate.proxy.common.limits import ConnectionLimits
from egressgate.proxy.gate.ledger import Share
from egressgate.proxy.http.http1.heads import BadMessage
from egressgate.proxy.http.http2.heads import read_request, read_response, write_head
from egressgate.proxy.http.http2.streams import Http2Connection, Http2Stream
from egressgate.proxy.http.messages import Body, ClientReset, HeadTooLarge, OriginReset, Request, Reset, Response
from egressgate.proxy.http.peers import Meter
from egressgate.proxy.http.tls import explain_failure
from egressgate.proxy.net.stream import Stream
from egressgate.proxy.policy.destination import Malformed

_MAX_RESPONSE_HEAD = 2**18
_MOST_INTERIM = 4
"""No window limits interim responses, so those that a client is too slow for are dropped."""
_HEADERS_FRAME = b"\x01"


class ClientStream(Http2Stream):
    is_multiplexed = True
    on_reset: Callable[[Reset], None] | None = None
    method = ""

    @property
    def is_reset(self) -> bool:
        return isinstance(self.failure, Reset)

    def fail(self, failure: Exception) -> None:
        super().fail(failure)
        if self.on_reset and isinstance(failure, Reset):
            self.on_reset(failure)

    def send_head(self, response: Response) -> None:
        if self._is_open:
            is_last = not response.is_interim and (not response.has_body or self.method == "HEAD")
            self.send_block(write_head(response), is_last=is_last)

    def switch(self, request: Request) -> Body:
        raise NotImplementedError("HTTP/2 has no upgrades.")

    def finish(self, reset: Reset | None) -> None:
        """The origin's own code goes on, since REFUSED_STREAM tells the client that a retry is safe.

        NO_ERROR says that no more of the request is wanted (RFC 9113 section 8.1).
        """
        self.on_reset = None
        is_whole = self.is_sent and not reset
        self.close(reset.code if reset and reset.code is not None else 0 if is_whole else ErrorCodes.INTERNAL_ERROR)
        if not self._connection.streams:
            self._connection.stream.arrival.wake()  # It may be draining.

    def _unreadable(self, error: BadMessage) -> Exception:
        return Malformed(str(error))


class Http2Client(Http2Connection[ClientStream]):
    def __init__(self, stream: Stream, share: Share, limits: ConnectionLimits) -> None:
        super().__init__(stream, share, to_origin=False, max_head=limits.max_head)
        self._limits = limits
        self._has_begun = self._has_spoken = self._is_draining = False
        self._arrived: list[tuple[ClientStream, Request | Malformed]] = []
        self._deadline: float | None = monotonic() + limits.head_timeout

    async def read_requests(self) -> list[tuple[ClientStream, Request | Malformed]]:
        """Return the next requests, or none if none will come. Raise `Malformed`, `HeadTooLarge` or `TimeoutError`."""
        stream = self.stream
        while not self._arrived:
            if stream.unread:
                await self._read()
            elif stream.ending or stream.is_deaf:
                self.is_broken = True
                return []
            elif self._is_draining and self._has_begun and not self.streams:
                return []
            elif self._deadline is None:
                await stream.more().wait()
            elif (left := self._deadline - monotonic()) > 0:
                await stream.more().wait_at_most(left)
            elif self._has_spoken:
                raise TimeoutError
            else:  # Browsers open connections ahead of need.
                return []
        arrived, self._arrived = self._arrived, []
        return arrived

    def close_when_idle(self) -> None:
        self._is_draining = True
        self.stream.arrival.wake()

    async def _read(self) -> None:
        self._has_spoken = True
        try:
            await self.read_frames()
        except (H2Error, ValueError, IndexError) as error:
            self.is_broken = True
            if isinstance(error, DenialOfServiceError):
                raise HeadTooLarge from None
            raise Malformed("this is not valid HTTP/2") from None
        frames = self.h2.incoming_buffer
        if self._has_begun and not frames._headers_buffer and frames._data[3:4] != _HEADERS_FRAME:
            self._deadline = None
        elif self._deadline is None or self._arrived:
            self._deadline = monotonic() + self._limits.head_timeout

    def _take(self, event: h2.events.Event) -> None:
        match event:
            case h2.events.RequestReceived():
                self._begin(event)
            case h2.events.StreamReset() if event.stream_id in self.streams:
                self.streams[event.stream_id].fail(ClientReset(event.error_code))
            case _:
                self._has_begun |= isinstance(event, h2.events.RemoteSettingsChanged)
                super()._take(event)

    def _begin(self, event: h2.events.RequestReceived) -> None:
        stream = self.streams[event.stream_id] = ClientStream(self, event.stream_id)
        if self._is_draining:
            stream.close(ErrorCodes.REFUSED_STREAM)
            return
        try:
            request = read_request(event.headers, has_body=not event.stream_ended)
        except Malformed as error:
            self._arrived.append((stream, error))
            return
        stream.method = request.method
        if request.has_body:
            request.body = stream.body(request, request.length)
        self._arrived.append((stream, request))


class OriginStream(Http2Stream):
    def __init__(self, connection: "Http2Origin", method: str) -> None:
        super().__init__(connection, connection.h2.get_next_available_stream_id())
        self._origin, self._method = connection, method
        self._responses: deque[Response] = deque()

    def receive_head(self, event: h2.events.ResponseReceived | h2.events.InformationalResponseReceived) -> None:
        is_final = isinstance(event, h2.events.ResponseReceived)
        has_body = isinstance(event, h2.events.ResponseReceived) and not event.stream_ended
        try:
            response = read_response(event.headers, self._method, has_body=has_body)
        except BadMessage:
            self.fail(OriginReset())
            return
        if not self.failure and (is_final or len(self._responses) < _MOST_INTERIM):
            self._responses.append(response)
            self.arrival.wake()

    async def read_response(self, meter: Meter) -> Response:
        while not self._responses:
            if self.failure:
                raise self.failure
            await self.arrival.wait()
        response = self._responses.popleft()
        meter.bytes_down += response.size
        if response.has_body:
            response.body = self.body(response, response.length, meter)
        return response

    def finish(self) -> None:
        self.close(ErrorCodes.CANCEL)
        self._origin.is_reused = True
        self._origin.on_change()

    def _unreadable(self, error: BadMessage) -> Exception:
        return OriginReset()


class Http2Origin(Http2Connection[OriginStream]):
    def __init__(self, stream: Stream, share: Share, on_change: Callable[[], None]) -> None:
        """`on_change` is called when it may have room for another request, or has become useless."""
        super().__init__(stream, share, to_origin=True, max_head=_MAX_RESPONSE_HEAD)
        self.on_change = on_change
        self.is_reused = self.is_leaving = False
        self._most_streams = 1  # Until it has said how many it takes.
        self._reading = asyncio.create_task(self._read())

    @property
    def is_idle(self) -> bool:
        return not self.streams

    @property
    def is_spent(self) -> bool:
        return self.is_leaving and not self.streams

    def takes(self, request: Request) -> bool:
        return len(self.streams) < self._most_streams and not (self.is_leaving or request.is_websocket)

    def begin(self, request: Request) -> OriginStream:
        stream = OriginStream(self, request.method)
        self.streams[stream.id] = stream
        stream.send_block(write_head(request), is_last=not request.has_body)
        return stream

    async def _read(self) -> None:
        stream, may_retry = self.stream, False
        try:
            while stream.unread or not stream.ending:
                await (self.read_frames() if stream.unread else stream.more().wait())
            may_retry = self.is_reused
        except (H2Error, ValueError, IndexError):
            pass
        finally:
            self.is_broken = self.is_leaving = True
            for each in list(self.streams.values()):
                reset = OriginReset(may_retry=may_retry)
                reset.why = explain_failure(stream.tls_error) if stream.tls_error else reset.why
                each.fail(reset)
            self.on_change()

    def _take(self, event: h2.events.Event) -> None:
        stream = self.streams.get(getattr(event, "stream_id", 0))
        match event:
            case h2.events.ResponseReceived() | h2.events.InformationalResponseReceived() if stream:
                stream.receive_head(event)
            case h2.events.StreamReset(error_code=code) if stream:
                stream.fail(OriginReset(code, may_retry=code == ErrorCodes.REFUSED_STREAM and self.is_reused))
            case h2.events.ConnectionTerminated(last_stream_id=last):
                self.is_leaving = True
                for unseen in [each for each in self.streams.values() if each.id > (last or 0)]:
                    unseen.fail(OriginReset(ErrorCodes.REFUSED_STREAM, may_retry=self.is_reused))
                self.on_change()
            case h2.events.RemoteSettingsChanged():
                self._most_streams = self.h2.remote_settings.max_concurrent_streams
                super()._take(event)
                self.on_change()
            case _:
                super()._take(event)
