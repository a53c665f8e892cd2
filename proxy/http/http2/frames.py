"""One HTTP/2 connection, as both of its ends have it: reading frames, and passing each to its stream.

What is wrong with one stream fails only that stream. h2's state machine would end the connection for most such faults,
and it costs more than all the rest of a request, so the little state that a proxy needs is kept here.

The connection's window is given back at once, so that no stream can hold up another.
"""

import asyncio
import struct
from functools import partial
from typing import Protocol

import hpack
from h2.errors import ErrorCodes
from hyperframe.exceptions import HyperframeError, InvalidDataError
from hyperframe.frame import (
    ContinuationFrame,
    DataFrame,
    Frame,
    GoAwayFrame,
    HeadersFrame,
    PingFrame,
    PriorityFrame,
    PushPromiseFrame,
    RstStreamFrame,
    SettingsFrame,
    WindowUpdateFrame,
)

from egressgate.proxy.gate.ledger import Share
from egressgate.proxy.http.http2.heads import NO_TABLE, Block
from egressgate.proxy.http.messages import HeadTooLarge
from egressgate.proxy.net.stream import Stream, Waiter

MOST_STREAMS = 100
FIRST_WINDOW, MAX_WINDOW = 2**16 - 1, 2**31 - 1
MAX_FRAME = 2**14
"""The least that a peer may take, and so the most that is sent or taken here."""
END_STREAM, _ACK, _END_HEADERS = 1, 1, 4
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_HEADER = struct.Struct(">LBL")
_CONNECTION_WINDOW = 2**24
_QUICK_BLOCK = 2**13
"""A longer header block takes milliseconds to decode, so a thread does that."""
_PAUSE_FOR_RESETS = 0.1
"""No limit on streams binds a peer that cancels each as it starts it, so one that cancels many at once is slowed."""
_MOST_UNSENT_WRITES, _MOST_UNSENT_BYTES = 256, 2**20
"""No window limits heads or the answers to frames, so a peer that leaves this much unread is not read either."""


class ProtocolError(Exception):
    """A fault of the whole connection."""

    def __init__(self, code: int = ErrorCodes.PROTOCOL_ERROR) -> None:
        self.code = code


class Receiver(Protocol):
    """A stream, as its connection needs it."""

    room: Waiter

    @property
    def is_open(self) -> bool: ...

    def receive_data(self, data: bytes, window: int, *, is_last: bool) -> None: ...

    def receive_window(self, change: int) -> None: ...

    def receive_reset(self, code: int | None) -> None: ...

    def abort(self, code: int) -> None: ...


class Http2Connection[S: Receiver]:
    def __init__(self, stream: Stream, share: Share, *, to_origin: bool, max_head: int) -> None:
        self.stream, self.share = stream, share
        self.streams: dict[int, S] = {}
        """Those whose exchanges are not over."""
        self.last_id = -1
        self.window = self.first_window = FIRST_WINDOW
        """How much the peer takes on the connection, and on a new stream."""
        self.resets = 0
        self.is_broken = self._has_begun = False
        self._to_origin, self._max_head, self._decoder = to_origin, max_head, hpack.Decoder(max_head)
        self._rest, self._preface, self._block_prefix = b"", b"" if to_origin else _PREFACE, NO_TABLE
        self._head: HeadersFrame | None = None
        """The frame that began a header block, until the block is whole."""
        self._owed = self._head_size = 0
        settings = {
            SettingsFrame.ENABLE_PUSH: 0,
            SettingsFrame.MAX_CONCURRENT_STREAMS: MOST_STREAMS,
            SettingsFrame.MAX_HEADER_LIST_SIZE: max_head,
        }
        stream.write((_PREFACE if to_origin else b"") + SettingsFrame(0, settings).serialize())
        self.grant(0, _CONNECTION_WINDOW - FIRST_WINDOW)

    # Writing.

    def write(self, type: int, flags: int, id: int, payload: bytes | memoryview = b"") -> None:
        if not self.is_broken:
            self.stream.write(_HEADER.pack(len(payload) << 8 | type, flags, id) + payload)

    def write_block(self, id: int, block: bytes, *, is_last: bool) -> None:
        block, self._block_prefix = self._block_prefix + block, b""
        type, flags = HeadersFrame.type, END_STREAM if is_last else 0
        while len(block) > MAX_FRAME:
            self.write(type, flags, id, block[:MAX_FRAME])
            type, flags, block = ContinuationFrame.type, 0, block[MAX_FRAME:]
        self.write(type, flags | _END_HEADERS, id, block)

    def grant(self, id: int, window: int) -> None:
        self.write(WindowUpdateFrame.type, 0, id, window.to_bytes(4))

    def say_goodbye(self) -> None:
        self._go_away(ErrorCodes.NO_ERROR)
        self.stream.say_goodbye()

    def _go_away(self, code: int) -> None:
        last_id = 0 if self._to_origin else max(self.last_id, 0)
        self.write(GoAwayFrame.type, 0, 0, last_id.to_bytes(4) + code.to_bytes(4))
        self.is_broken = True

    # Reading.

    @property
    def _awaits_head(self) -> bool:
        return not self._has_begun or self._head is not None or self._rest[3:4] == bytes([HeadersFrame.type])

    async def _read_frames(self) -> None:
        """Take all the whole frames that have come. Raise `ProtocolError` or `HeadTooLarge`."""
        unsent = self.stream.unsent
        if unsent and (len(unsent) > _MOST_UNSENT_WRITES or sum(map(len, unsent)) > _MOST_UNSENT_BYTES):
            await self.stream.drain()
        data, self.resets = memoryview(self._rest + self.stream.take()), 0
        try:
            if expected := self._preface:
                if not expected.startswith(data[: len(expected)]):
                    raise ProtocolError
                data, self._preface = data[len(expected) :], expected[len(data) :]
            while len(data) >= _HEADER.size and not self.is_broken:
                frame, size = Frame.parse_frame_header(data[: _HEADER.size])
                if size > MAX_FRAME:
                    raise ProtocolError(ErrorCodes.FRAME_SIZE_ERROR)
                if len(data) < (end := _HEADER.size + size):
                    break
                self._take(frame, data[_HEADER.size : end])
                data = data[end:]
                if self._head and "END_HEADERS" in frame.flags:
                    await self._end_block(self._head)
                if self.resets >= MOST_STREAMS:
                    self.resets = 0
                    await asyncio.sleep(_PAUSE_FOR_RESETS)
                await self.share.pace()
        except (HeadTooLarge, hpack.OversizedHeaderListError):
            self._go_away(ErrorCodes.ENHANCE_YOUR_CALM)
            raise HeadTooLarge from None
        except (ProtocolError, HyperframeError, hpack.HPACKError) as error:
            usual = ErrorCodes.COMPRESSION_ERROR if isinstance(error, hpack.HPACKError) else ErrorCodes.PROTOCOL_ERROR
            self._go_away(getattr(error, "code", usual))
            raise ProtocolError from None
        self._rest = b"" if self.is_broken else bytes(data)

    def _take(self, frame: Frame, payload: memoryview) -> None:
        if self._head or isinstance(frame, HeadersFrame):
            self._add_to_block(frame, payload)
        elif isinstance(frame, SettingsFrame):
            frame.parse_body(payload)
            if "ACK" not in frame.flags:
                self._has_begun = True
                self.write(SettingsFrame.type, _ACK, 0)
                self._take_settings(frame.settings)
        elif not self._has_begun:
            raise ProtocolError
        elif isinstance(frame, DataFrame):
            frame.parse_body(payload)
            self._owed += len(payload)
            if self._owed > _CONNECTION_WINDOW // 2:
                self.grant(0, self._owed)
                self._owed = 0
            if stream := self._open_stream(frame.stream_id):
                stream.receive_data(frame.data, len(payload), is_last="END_STREAM" in frame.flags)
        else:
            self._take_control(frame, payload)

    def _take_control(self, frame: Frame, payload: memoryview) -> None:
        """Priorities are ignored, and so are frames of unknown types."""
        match frame:
            case WindowUpdateFrame():
                try:
                    frame.parse_body(payload)
                except InvalidDataError:
                    frame.window_increment = 0
                self._take_window(frame.stream_id, frame.window_increment)
            case RstStreamFrame():
                frame.parse_body(payload)
                if stream := self._open_stream(frame.stream_id):
                    stream.receive_reset(frame.error_code)
            case PingFrame():
                frame.parse_body(payload)
                if "ACK" not in frame.flags:
                    self.write(PingFrame.type, _ACK, 0, payload)
            case GoAwayFrame():
                frame.parse_body(payload)
                self._take_goaway(frame.last_stream_id)
            case PriorityFrame() if len(payload) != 5 and frame.stream_id in self.streams:
                self.streams[frame.stream_id].abort(ErrorCodes.FRAME_SIZE_ERROR)
            case ContinuationFrame() | PushPromiseFrame():
                raise ProtocolError

    def _open_stream(self, id: int) -> S | None:
        """Return None for a stream that is closed. A peer may have sent its frames before it could know that."""
        if stream := self.streams.get(id):
            return stream if stream.is_open else None
        if id > self.last_id or id % 2 == 0:
            raise ProtocolError
        return None

    def _take_window(self, id: int, more: int) -> None:
        if id:
            if stream := self._open_stream(id):
                stream.receive_window(more) if more else stream.abort(ErrorCodes.PROTOCOL_ERROR)
            return
        if not more or self.window + more > MAX_WINDOW:
            raise ProtocolError(ErrorCodes.FLOW_CONTROL_ERROR if more else ErrorCodes.PROTOCOL_ERROR)
        was_shut, self.window = not self.window, self.window + more
        if was_shut:
            for each in self.streams.values():
                each.room.wake()

    def _take_settings(self, settings: dict[int, int]) -> None:
        max_frame = settings.get(SettingsFrame.MAX_FRAME_SIZE, MAX_FRAME)
        if settings.get(SettingsFrame.ENABLE_PUSH, 0) > 1 or not MAX_FRAME <= max_frame < 2**24:
            raise ProtocolError
        window = settings.get(SettingsFrame.INITIAL_WINDOW_SIZE, self.first_window)
        if window > MAX_WINDOW:
            raise ProtocolError(ErrorCodes.FLOW_CONTROL_ERROR)
        change, self.first_window = window - self.first_window, window
        for each in self.streams.values():
            each.receive_window(change)

    def _take_goaway(self, last_id: int) -> None:
        """A client's says only that it wants no pushes."""

    def _add_to_block(self, frame: Frame, payload: memoryview) -> None:
        if self._head is None and isinstance(frame, HeadersFrame) and self._has_begun:
            frame.parse_body(payload)
            self._head, self._head_size = frame, 0
        elif self._head and isinstance(frame, ContinuationFrame) and frame.stream_id == self._head.stream_id:
            self._head.data += payload
        else:
            raise ProtocolError
        self._head_size += _HEADER.size + len(payload)  # Empty frames count too.
        if self._head_size > self._max_head:
            raise HeadTooLarge

    async def _end_block(self, head: HeadersFrame) -> None:
        """Every block is decoded, even one of a closed stream, since it may change the table that later ones use."""
        self._head, decode = None, partial(self._decoder.decode, head.data, raw=True)
        block = decode() if len(head.data) <= _QUICK_BLOCK else await asyncio.shield(await self.share.start_job(decode))
        await self._take_block(head.stream_id, block, is_last="END_STREAM" in head.flags)  # type: ignore[arg-type]

    async def _take_block(self, id: int, block: Block, *, is_last: bool) -> None:
        raise NotImplementedError
