"""One stream, as both ends of HTTP/2 have it: sending within the peer's windows, and granting it window of our own.

A stream earns window only as what it sent goes on, and that bounds what waits here.
"""

import asyncio
from collections.abc import Callable
from copy import copy
from typing import Any

from h2.errors import ErrorCodes
from hyperframe.frame import DataFrame, RstStreamFrame

from egressgate.proxy.http.http1.messages import BadMessage
from egressgate.proxy.http.http2.frames import END_STREAM, FIRST_WINDOW, MAX_FRAME, MAX_WINDOW, Http2Connection
from egressgate.proxy.http.http2.heads import Block, read_trailers, write_fields
from egressgate.proxy.http.messages import NO_BODY, Body, Fields, Headers, Message, Reset
from egressgate.proxy.http.peers import Meter
from egressgate.proxy.net.stream import Waiter

STREAM_WINDOW = FIRST_WINDOW
_WIDENING = 2**19 - STREAM_WINDOW
_MOST_WIDENED = 8
"""Streams that have shown that they flow get a wider window, but only so many, since any of them may yet stall."""
_NOTHING = memoryview(b"")


class Http2Stream:
    """One exchange's stream, on the connection to its client or to its origin."""

    is_sent = is_received = is_reset = is_widened = False
    failure: Exception | None = None
    """Copies of this are raised, since its traceback would keep the connection in memory."""
    _message: Message | None = None
    _is_whole = False
    _trailers: Fields = ()
    _granted, _owed, _held = STREAM_WINDOW, 0, 0
    _unsent = _NOTHING
    _on_gone: Callable[[], object] | None = None

    def __init__(self, connection: Http2Connection[Any], id: int) -> None:
        self._connection, self.id, self._window = connection, id, connection.first_window
        loop = asyncio.get_running_loop()
        self.arrival, self.room, self._inbox = Waiter(loop), Waiter(loop), bytearray()
        connection.streams[id], connection.last_id = self, id

    @property
    def is_open(self) -> bool:
        return not (self.is_reset or (self.is_sent and self.is_received) or self._connection.is_broken)

    def hold(self, count: int) -> bool:
        """Take bytes from the ledger until it is closed, if they are to be had now."""
        if is_granted := self._connection.share.take_spare(count):
            self._held += count
        return is_granted

    # What the peer sends.

    def receive_data(self, data: bytes, window: int, *, is_last: bool) -> None:
        self._granted, self._owed = self._granted - window, self._owed + window
        if self.is_received:
            self.abort(ErrorCodes.STREAM_CLOSED)
        elif self._granted < 0:
            self.abort(ErrorCodes.FLOW_CONTROL_ERROR)
        else:
            if not self.failure:
                self._inbox += data
            self._note(is_last=is_last)

    def receive_trailers(self, block: Block, *, is_last: bool) -> None:
        if self.is_received:
            self.abort(ErrorCodes.STREAM_CLOSED)
            return
        try:
            self._trailers = read_trailers(block, is_last=is_last)
        except BadMessage as error:
            self.fail(self._unreadable(error))
        self._note(is_last=is_last)

    def receive_window(self, change: int) -> None:
        self._window += change
        self.abort(ErrorCodes.FLOW_CONTROL_ERROR) if self._window > MAX_WINDOW else self.room.wake()

    def receive_reset(self, code: int | None) -> None:
        self.is_reset = True
        self._connection.resets += 1
        self.fail(self._reset(code))

    def abort(self, code: int) -> None:
        """Reset it for a frame that its peer may not send."""
        if self.is_open:
            self._send_reset(code)
            self.receive_reset(None)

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

    def give_body(self, message: Message, length: int | None, meter: Meter | None = None) -> None:
        self._message, message.body = message, self._body(message, length, meter)

    def _note(self, *, is_last: bool) -> None:
        self.is_received, self._is_whole = is_last, is_last and not self.failure
        self.arrival.wake()

    async def _body(self, message: Message, left: int | None, meter: Meter | None) -> Body:
        while self._inbox or not self._is_whole:
            if self._inbox:
                data, self._inbox = bytes(self._inbox), bytearray()
                left = None if left is None else left - len(data)
                if left and (left < 0 or self._is_whole):
                    break
                if meter:
                    meter.bytes_down += len(data)
                yield data
            elif self.failure:
                raise copy(self.failure)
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

    def _grant(self) -> None:
        connection = self._connection
        if self._owed > STREAM_WINDOW // 2 and self.is_open:
            may_widen = not self.is_widened and sum(e.is_widened for e in connection.streams.values()) < _MOST_WIDENED
            if may_widen and self.hold(_WIDENING):
                self.is_widened, self._owed = True, self._owed + _WIDENING
            connection.grant(self.id, self._owed)
            self._granted, self._owed = self._granted + self._owed, 0

    def _unreadable(self, error: BadMessage) -> Exception:
        raise NotImplementedError

    def _reset(self, code: int | None) -> Reset:
        raise NotImplementedError

    # What it is sent.

    def send_block(self, block: bytes, *, is_last: bool) -> None:
        self.is_sent = is_last
        self._connection.write_block(self.id, block, is_last=is_last)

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
        if self.is_sent or not self.is_open:
            return
        if message.trailers and (block := write_fields(message.trailers)):
            self.send_block(block, is_last=True)
        else:
            self.is_sent = True
            self._connection.write(DataFrame.type, END_STREAM, self.id)

    def close(self, code: int) -> None:
        """Reset it, unless both ends have finished."""
        connection, self._on_gone = self._connection, None
        if self.is_open:
            self._send_reset(code)
        if connection.streams.pop(self.id, None) and self._held:
            connection.share.give_back(self._held)
        if self._message:  # A body that was not read to its end refers to its message, which would never be freed.
            self._message.body, self._message = NO_BODY, None

    def _send_reset(self, code: int) -> None:
        self.is_reset = True
        self._connection.write(RstStreamFrame.type, 0, self.id, code.to_bytes(4))

    def _send_what_fits(self) -> bool:
        """Return whether some is left."""
        connection, unsent = self._connection, self._unsent if self.is_open and not self.is_sent else _NOTHING
        while not connection.stream.unsent and (size := min(len(unsent), self._window, connection.window)) > 0:
            data, unsent = unsent[: min(size, MAX_FRAME)], unsent[min(size, MAX_FRAME) :]
            self._window, connection.window = self._window - len(data), connection.window - len(data)
            connection.write(DataFrame.type, 0, self.id, data)
        self._unsent = unsent or _NOTHING
        return bool(unsent)
