"""Speaking HTTP/2 to a client, and to an origin."""

import asyncio
from collections import deque
from collections.abc import Callable
from copy import copy
from itertools import chain
from time import monotonic

from h2.errors import ErrorCodes
from hyperframe.frame import SettingsFrame

from egressgate.proxy.common.limits import ConnectionLimits
from egressgate.proxy.gate.ledger import Share
from egressgate.proxy.http.http1.messages import BadMessage
from egressgate.proxy.http.http2.frames import MOST_STREAMS, Http2Connection, ProtocolError
from egressgate.proxy.http.http2.heads import Block, read_request, read_response, write_head
from egressgate.proxy.http.http2.streams import Http2Stream
from egressgate.proxy.http.messages import Body, ClientReset, HeadTooLarge, OriginReset, Request, Reset, Response
from egressgate.proxy.http.peers import Meter
from egressgate.proxy.http.tls import explain_failure
from egressgate.proxy.net.stream import Stream, Waiter
from egressgate.proxy.policy.destination import Malformed

_MAX_RESPONSE_HEAD = 2**18
_MOST_EXCHANGES = 2 * MOST_STREAMS
"""A request that is cancelled keeps its place until it has ended, so cancelling makes no room for more at once."""
_USUAL_HEAD, _FOR_A_FIELD, _COPIES = 2**15, 400, 4
"""Bytes of memory: for a head that is not counted, for each field's objects, and for each byte of its text."""
_LAST_ID = 2**31 - 1


class ClientStream(Http2Stream):
    _connection: "Http2Client"
    is_multiplexed = True
    on_reset: Callable[[Reset], None] | None = None
    _method = ""

    def receive_request(self, block: Block, *, is_last: bool) -> Request | Malformed:
        self._note(is_last=is_last)
        try:
            request = read_request(block, has_body=not is_last)
        except Malformed as error:
            return Malformed(str(error), error.host)  # Without its traceback, which refers to the connection.
        self._method = request.method
        if request.has_body:
            self.give_body(request, request.length)
        return request

    def fail(self, failure: Exception) -> None:
        super().fail(failure)
        if self.on_reset and isinstance(failure, Reset):
            self.on_reset(failure)

    def send_head(self, response: Response) -> None:
        if self.is_open and not self.is_sent:
            is_last = not response.is_interim and (not response.has_body or self._method == "HEAD")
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
        if self._connection.is_draining:
            self._connection.stream.arrival.wake()

    def _unreadable(self, error: BadMessage) -> Exception:
        return Malformed(str(error))

    def _reset(self, code: int | None) -> Reset:
        return ClientReset(code)


class Http2Client(Http2Connection[ClientStream]):
    def __init__(self, stream: Stream, share: Share, limits: ConnectionLimits) -> None:
        super().__init__(stream, share, to_origin=False, max_head=limits.max_head)
        self._limits = limits
        self._has_spoken = self.is_draining = False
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
            elif self.is_draining and self._has_begun and not self.streams:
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
        self.is_draining = True
        self.stream.arrival.wake()

    async def _read(self) -> None:
        self._has_spoken = True
        try:
            await self._read_frames()
        except BaseException as error:
            self._arrived.clear()
            if isinstance(error, ProtocolError):
                raise Malformed("this is not valid HTTP/2") from None
            raise
        self._deadline = (self._deadline or monotonic() + self._limits.head_timeout) if self._awaits_head else None

    async def _take_block(self, id: int, block: Block, *, is_last: bool) -> None:
        self._deadline = None
        if id > self.last_id and id % 2:
            if self._has_room_for(new := ClientStream(self, id), block):
                self._arrived.append((new, new.receive_request(block, is_last=is_last)))
            else:
                self.resets += 1
                new.close(ErrorCodes.REFUSED_STREAM)
        elif stream := self._open_stream(id):
            stream.receive_trailers(block, is_last=is_last)

    def _has_room_for(self, new: ClientStream, block: Block) -> bool:
        """A few bytes can unpack to a long head, so those beside a connection's first are counted."""
        count = len(self.streams)
        if self.is_draining or count > _MOST_EXCHANGES:
            return False
        if count > MOST_STREAMS and sum(each.is_open for each in self.streams.values()) > MOST_STREAMS:
            return False
        size = _FOR_A_FIELD * len(block) + _COPIES * sum(map(len, chain.from_iterable(block)))
        return size <= _USUAL_HEAD or count == 1 or new.hold(size)


class OriginStream(Http2Stream):
    _connection: "Http2Origin"
    _has_head = False

    def __init__(self, connection: "Http2Origin", method: str) -> None:
        super().__init__(connection, connection.last_id + 2)
        self._method = method
        self.responses: deque[Response] = deque()

    def receive_block(self, block: Block, *, is_last: bool) -> None:
        if self._has_head:
            self.receive_trailers(block, is_last=is_last)
            return
        try:
            response = read_response(block, self._method, is_last=is_last)
        except BadMessage:
            self.abort(ErrorCodes.PROTOCOL_ERROR)
            return
        self._has_head = not response.is_interim
        self.responses.append(response)
        self._note(is_last=is_last)

    def receive_data(self, data: bytes, window: int, *, is_last: bool) -> None:
        super().receive_data(data, window, is_last=is_last) if self._has_head else self.abort(ErrorCodes.PROTOCOL_ERROR)

    async def read_response(self, meter: Meter) -> Response:
        while not self.responses:
            if self.failure:
                raise copy(self.failure)
            await self.arrival.wait()
        response = self.responses.popleft()
        self._connection.taken.wake()
        meter.bytes_down += response.size
        if response.has_body:
            self.give_body(response, response.length, meter)
        return response

    def finish(self) -> None:
        origin = self._connection
        self.close(ErrorCodes.CANCEL)
        self.responses.clear()
        origin.is_reused = True
        origin.taken.wake()
        origin.on_change()

    def _unreadable(self, error: BadMessage) -> Exception:
        return OriginReset()

    def _reset(self, code: int | None) -> Reset:
        return OriginReset(code, may_retry=code == ErrorCodes.REFUSED_STREAM and self._connection.is_reused)


class Http2Origin(Http2Connection[OriginStream]):
    def __init__(self, stream: Stream, share: Share, on_change: Callable[[], None]) -> None:
        """`on_change` is called when it may have room for another request, or has become useless."""
        super().__init__(stream, share, to_origin=True, max_head=_MAX_RESPONSE_HEAD)
        self.on_change = on_change
        self.is_reused = self.is_leaving = False
        self.taken = Waiter(asyncio.get_running_loop())
        """Woken when an exchange has taken a response."""
        self._most_streams = _MOST_EXCHANGES
        self._reading = asyncio.create_task(self._read())

    @property
    def is_idle(self) -> bool:
        return not self.streams

    @property
    def is_spent(self) -> bool:
        return self.is_leaving and not self.streams

    def takes(self, request: Request) -> bool:
        """Until it has said how many it takes, it gets one."""
        has_room = len(self.streams) < (self._most_streams if self._has_begun else 1)
        return has_room and not (self.is_leaving or request.is_websocket)

    def begin(self, request: Request) -> OriginStream:
        block = write_head(request)
        stream = OriginStream(self, request.method)
        stream.send_block(block, is_last=not request.has_body)
        self.is_leaving = stream.id == _LAST_ID
        return stream

    async def _read(self) -> None:
        stream, may_retry = self.stream, False
        try:
            while stream.unread or not stream.ending:
                await (self._read_frames() if stream.unread else stream.more().wait())
            may_retry = self.is_reused
        except (ProtocolError, HeadTooLarge):
            pass
        finally:
            self.is_broken = self.is_leaving = True
            for each in list(self.streams.values()):
                reset = OriginReset(may_retry=may_retry)
                reset.why = explain_failure(stream.tls_error) if stream.tls_error else reset.why
                each.fail(reset)
            self.on_change()

    async def _take_block(self, id: int, block: Block, *, is_last: bool) -> None:
        """No window limits interim responses, so an origin that sends them faster than its client reads is not read."""
        if stream := self._open_stream(id):
            stream.receive_block(block, is_last=is_last)
            while len(stream.responses) > 1:
                await self.taken.wait()

    def _take_settings(self, settings: dict[int, int]) -> None:
        super()._take_settings(settings)
        self._most_streams = settings.get(SettingsFrame.MAX_CONCURRENT_STREAMS, self._most_streams)
        self.on_change()

    def _take_goaway(self, last_id: int) -> None:
        """The streams that it has seen may finish."""
        self.is_leaving = True
        for unseen in [each for each in self.streams.values() if each.id > last_id]:
            unseen.receive_reset(ErrorCodes.REFUSED_STREAM)
        self.on_change()
