"""What both ends of HTTP/2 do alike: sending within the peer's windows, and granting it window of our own.

The connection's window is given back at once, so that no stream can hold up another. A stream earns window only as
what it sent goes on, and that bounds what waits here.
"""

import asyncio
from collections.abc import Callable
from typing import Any

import h2.events
import hpack
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.settings import SettingCodes, Settings
from h2.stream import H2Stream

from egressgate.proxy.gate.ledger import Share
from egressgate.proxy.http.http1.heads import BadMessage
from egressgate.proxy.http.http2.heads import Block, read_trailers, write_fields
from egressgate.proxy.http.messages import Body, Fields, Headers, Message
from egressgate.proxy.http.peers import Meter
from egressgate.proxy.net.stream import Stream, Waiter

MOST_STREAMS = 100
STREAM_WINDOW = 2**16 - 1
_WIDENING = 2**19 - STREAM_WINDOW
_MOST_WIDENED = 8
"""Streams that have shown that they flow get a wider window, but only so many, since any of them may yet stall."""
_CONNECTION_WINDOW = 2**24
_SLICE = 2**14
"""Frames are dear to parse, and a peer chooses how many it packs into a read."""
_PAUSE_FOR_A_RESET = 0.001
"""No limit on streams binds a peer that cancels each as it starts it, so one that cancels many at once is slowed."""
_MOST_UNSENT = 256
"""A peer can make HTTP/2 answer, so one that leaves this many writes unread is not read either."""


class _Encoder(hpack.Encoder):
    def encode(self, headers: Any, huffman: bool = False) -> bytes:
        """The library's Huffman coder takes time that grows with the square of a value's length."""
        return super().encode(headers, huffman)


class _Connection(H2Connection):
    def _receive_goaway_frame(self, frame: Any) -> tuple[list[Any], list[h2.events.Event]]:
        """Let the streams that have started finish, which the library would forbid."""
        event = h2.events.ConnectionTerminated()
        event.last_stream_id = frame.last_stream_id
        return [], [event]

    def _begin_new_stream(self, stream_id: int, allowed_ids: Any) -> H2Stream:
        """We check lengths. The library would end the whole connection for one stream's."""
        stream = super()._begin_new_stream(stream_id, allowed_ids)
        stream._initialize_content_length = id  # type: ignore[method-assign,assignment]
        return stream


class Http2Connection[S: "Http2Stream"]:
    def __init__(self, stream: Stream, share: Share, *, to_origin: bool, max_head: int) -> None:
        self.stream, self.share = stream, share
        self.streams: dict[int, S] = {}
        self.is_broken = False
        self._owed = 0
        checks = ("normalize_inbound_headers", "validate_inbound_headers", "validate_outbound_headers")
        self.h2 = _Connection(H2Configuration(to_origin, **dict.fromkeys(checks, False)))  # type: ignore[arg-type]
        settings = {
            SettingCodes.ENABLE_PUSH: 0,
            SettingCodes.MAX_CONCURRENT_STREAMS: MOST_STREAMS,
            SettingCodes.MAX_HEADER_LIST_SIZE: max_head,
        }
        self.h2.local_settings, self.h2.encoder = Settings(to_origin, settings), _Encoder()
        self.h2.decoder.max_header_list_size = max_head
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(_CONNECTION_WINDOW - self.h2.inbound_flow_control_window)
        self.write()

    def write(self) -> None:
        if data := self.h2.data_to_send():
            self.stream.write(data)

    def say_goodbye(self) -> None:
        if not self.is_broken:
            self.is_broken = True
            self.h2.close_connection()
        self.write()
        self.stream.say_goodbye()

    async def read_frames(self) -> None:
        """Take all that has come. Raises what h2 does: `H2Error`, `ValueError` or `IndexError`."""
        data = self.stream.take()
        for start in range(0, len(data), _SLICE):
            await self.share.pace()
            if self.is_broken:
                return
            events = self.h2.receive_data(data[start : start + _SLICE])
            for event in events:
                self._take(event)
            if self._owed > _CONNECTION_WINDOW // 2:
                self.h2.increment_flow_control_window(self._owed)
                self._owed = 0
            self.write()
            if len(events) > MOST_STREAMS and (resets := sum(type(each) is h2.events.StreamReset for each in events)):
                await asyncio.sleep(resets * _PAUSE_FOR_A_RESET)
        if len(self.stream.unsent) > _MOST_UNSENT:
            await self.stream.drain()

    def _take(self, event: h2.events.Event) -> None:
        stream = self.streams.get(getattr(event, "stream_id", 0))
        match event:
            case h2.events.DataReceived():
                self._owed += event.flow_controlled_length
                if stream:
                    stream.receive(event.data, event.flow_controlled_length)
            case h2.events.TrailersReceived() if stream:
                stream.receive_trailers(event.headers)
            case h2.events.StreamEnded() if stream:
                stream.receive_end()
            case h2.events.WindowUpdated() | h2.events.RemoteSettingsChanged():
                for each in [stream] if stream else self.streams.values():
                    each.room.wake()


class Http2Stream:
    """One exchange's stream, on the connection to its client or to its origin."""

    def __init__(self, connection: Http2Connection[Any], id: int) -> None:
        self._connection, self.id = connection, id
        loop = asyncio.get_running_loop()
        self.arrival, self.room = Waiter(loop), Waiter(loop)
        self.failure: Exception | None = None
        self.has_ended = self.is_sent = self.is_widened = False
        self._inbox, self._trailers = bytearray(), tuple[tuple[str, str], ...]()
        self._owed = 0
        self._unsent = memoryview(b"")
        self._on_gone: Callable[[], object] | None = None

    # What the peer sends.

    def receive(self, data: bytes, window: int) -> None:
        self._inbox += data
        self._owed += window
        self.arrival.wake()

    def receive_trailers(self, block: Any) -> None:
        try:
            self._trailers = tuple(read_trailers(block))
        except BadMessage as error:
            self.fail(self._unreadable(error))

    def receive_end(self) -> None:
        self.has_ended = not self.failure
        self.arrival.wake()

    def fail(self, failure: Exception) -> None:
        """A message that has come whole stays whole."""
        self.failure = self.failure or failure
        self.arrival.wake()
        self.room.wake()
        if self._on_gone:
            self._on_gone()

    def when_gone(self, callback: Callable[[], object]) -> None:
        self._on_gone = callback
        if self.failure:
            callback()

    async def body(self, message: Message, left: int | None, meter: Meter | None = None) -> Body:
        """`left` is the length that the head has declared."""
        while self._inbox or not self.has_ended:
            if self._inbox:
                data, self._inbox = bytes(self._inbox), bytearray()
                left = None if left is None else left - len(data)
                if left and (left < 0 or self.has_ended):
                    break
                if meter:
                    meter.bytes_down += len(data)
                yield data
            elif self.failure:
                raise self.failure
            else:
                self._grant()
                if not message.tick_wanters:
                    await self.arrival.wait()
                elif await self.arrival.wait_for_tick():
                    yield b""
        if left:
            raise self._unreadable(BadMessage("Content-Length is not the length of the body"))
        message.trailers = self._trailers
        if meter and self._trailers:
            meter.bytes_down += Headers(self._trailers).size

    def _unreadable(self, error: BadMessage) -> Exception:
        raise NotImplementedError

    def _grant(self) -> None:
        connection = self._connection
        if self._owed > STREAM_WINDOW // 2 and self._is_open:
            has_place = sum(each.is_widened for each in connection.streams.values()) < _MOST_WIDENED
            if not self.is_widened and has_place and connection.share.take_spare(_WIDENING):
                self.is_widened, self._owed = True, self._owed + _WIDENING
            connection.h2.increment_flow_control_window(self._owed, self.id)
            connection.write()
            self._owed = 0

    # What it is sent.

    def send_block(self, block: Block, *, is_last: bool) -> None:
        self.is_sent = is_last
        self._connection.h2.send_headers(self.id, block, end_stream=is_last)
        self._connection.write()

    def send(self, data: bytes) -> None:
        self._unsent = memoryview(bytes(self._unsent) + data if self._unsent else data)
        self._send_what_fits()

    @property
    def is_backed_up(self) -> bool:
        return bool(self._unsent or self._connection.stream.unsent)

    async def drain(self) -> None:
        await self._connection.stream.drain()
        while self._send_what_fits():
            await (self._connection.stream.drain() if self._connection.stream.unsent else self.room.wait())

    def end(self, message: Message) -> None:
        """Call this only when it is not backed up."""
        if self._is_open and not self.is_sent:
            self._end(message.trailers)

    def close(self, code: int) -> None:
        """Reset it, unless both ends have finished."""
        connection, self._on_gone = self._connection, None
        if self._is_open:
            connection.h2.reset_stream(self.id, code)
            connection.write()
        if connection.streams.pop(self.id, None) and self.is_widened:
            connection.share.give_back(_WIDENING)

    @property
    def _is_open(self) -> bool:
        known = self._connection.h2.streams.get(self.id)
        return known is not None and not (known.closed or self._connection.is_broken)

    def _end(self, trailers: Fields) -> None:
        if block := write_fields(trailers):
            self.send_block(block, is_last=True)
        else:
            self.is_sent = True
            self._connection.h2.end_stream(self.id)
            self._connection.write()

    def _send_what_fits(self) -> bool:
        """Return whether some is left."""
        connection = self._connection
        if self.is_sent or not self._is_open:
            self._unsent = memoryview(b"")
        while self._unsent and not connection.stream.unsent:
            room = min(connection.h2.local_flow_control_window(self.id), connection.h2.max_outbound_frame_size)
            if room <= 0:
                break
            data, self._unsent = self._unsent[:room], self._unsent[room:] or memoryview(b"")
            connection.h2.send_data(self.id, bytes(data))
            connection.write()
        return bool(self._unsent)
