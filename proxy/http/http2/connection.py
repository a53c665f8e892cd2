"""What both ends of HTTP/2 do alike: sending within the peer's windows, and granting it window of our own.

The connection's window is given back at once, so that no stream can hold up another. A stream earns window only as
what it sent goes on, and that bounds what waits here.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import h2.events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.settings import SettingCodes, Settings

from egressgate.proxy.http.http2.heads import Block, write_fields, write_head
from egressgate.proxy.http.messages import End, Part, RequestHead, ResponseHead
from egressgate.proxy.http.side import Side

MOST_STREAMS = 100
_STREAM_WINDOW = 2**16 - 1
_WIDENING = 2**19 - _STREAM_WINDOW
_MOST_WIDENED = 8
"""Streams that have shown that they flow get a wider window, but only so many, since any of them may yet stall."""
_CONNECTION_WINDOW = 2**24


class _Connection(H2Connection):
    def _receive_goaway_frame(self, frame: Any) -> tuple[list[Any], list[h2.events.Event]]:
        """Let the streams that have started finish, which the library would forbid."""
        event = h2.events.ConnectionTerminated()
        event.last_stream_id = frame.last_stream_id
        return [], [event]


@dataclass(eq=False)
class Stream:
    number: int
    id: int | None
    """Its id on this connection. It is None until the origin has room for it."""
    method: str = ""
    heads: list[Block] = field(default_factory=list)
    data: bytearray = field(default_factory=bytearray)
    end: End | None = None
    """Set once all that it will send is here."""
    is_sent: bool = False
    is_finished: bool = False
    """Whether its exchange is over, so that it is only kept until the rest is sent."""
    owed: int = 0
    is_widened: bool = False


class Http2Side(Side):
    def __init__(self, *, to_origin: bool, max_head: int) -> None:
        self._streams: dict[int, Stream] = {}
        self._owed = 0
        config = H2Configuration(to_origin, normalize_inbound_headers=False, validate_outbound_headers=False)
        self._h2 = _Connection(config)
        settings = {
            SettingCodes.ENABLE_PUSH: 0,
            SettingCodes.MAX_CONCURRENT_STREAMS: MOST_STREAMS,
            SettingCodes.MAX_HEADER_LIST_SIZE: max_head,
        }
        self._h2.local_settings = Settings(to_origin, settings)
        self._h2.decoder.max_header_list_size = max_head
        self._h2.initiate_connection()
        self._h2.increment_flow_control_window(_CONNECTION_WINDOW - self._h2.inbound_flow_control_window)
        self._is_broken = self._has_said_goodbye = False

    def send(self, number: int, part: Part) -> None:
        if (stream := self._streams.get(number)) is None or stream.end:
            return
        if isinstance(part, RequestHead | ResponseHead):
            stream.heads.append(write_head(part))
            is_final = isinstance(part, RequestHead) or not part.is_interim
            if is_final and (not part.has_body or (isinstance(part, ResponseHead) and stream.method == "HEAD")):
                stream.end = End()
        elif isinstance(part, End):
            stream.end = part
        else:
            stream.data += part
        self._write(stream)

    def is_backed_up(self, number: int) -> bool:
        return number in self._streams and bool(self._streams[number].data)

    def advance(self) -> None:
        for stream in list(self._streams.values()):
            self._write(stream)
            if stream.is_finished and (stream.is_sent or not self._is_open(stream)):
                self._drop(stream, ErrorCodes.NO_ERROR)  # RFC 9113 section 8.1: no more of the request is wanted.

    def regulate(self, is_blocked: Callable[[int], bool]) -> bool:
        if self._is_broken:
            return False
        for stream in self._streams.values():
            if stream.owed > _STREAM_WINDOW // 2 and self._is_open(stream) and not is_blocked(stream.number):
                self._grant(stream)
        if self._owed > _CONNECTION_WINDOW // 2:
            self._h2.increment_flow_control_window(self._owed)
            self._owed = 0
        return True

    def take_output(self) -> bytes:
        if self.ending and not (self._is_broken or self._has_said_goodbye):
            self._has_said_goodbye = True
            self._h2.close_connection()
        return self._h2.data_to_send()

    def _note_data(self, stream: Stream | None, event: h2.events.DataReceived) -> None:
        self._owed += event.flow_controlled_length
        if stream:
            stream.owed += event.flow_controlled_length

    def _grant(self, stream: Stream) -> None:
        if not stream.is_widened and sum(other.is_widened for other in self._streams.values()) < _MOST_WIDENED:
            stream.is_widened, stream.owed = True, stream.owed + _WIDENING
        self._h2.increment_flow_control_window(stream.owed, stream.id)
        stream.owed = 0

    def _drop(self, stream: Stream, code: int) -> None:
        del self._streams[stream.number]
        if stream.id and self._is_open(stream):
            self._h2.reset_stream(stream.id, code)

    def _is_open(self, stream: Stream) -> bool:
        known = self._h2.streams.get(stream.id or 0)
        return known is not None and not (known.closed or self._is_broken or self._has_said_goodbye)

    def _write(self, stream: Stream, *, is_new: bool = False) -> None:
        if stream.id is None or stream.is_sent or not (is_new or self._is_open(stream)):
            return

        def is_last() -> bool:
            stream.is_sent = stream.end is not None and not (stream.heads or stream.data or stream.end.trailers)
            return stream.is_sent

        while stream.heads:
            self._h2.send_headers(stream.id, stream.heads.pop(0), end_stream=is_last())
        while stream.data:
            room = min(self._h2.local_flow_control_window(stream.id), self._h2.max_outbound_frame_size)
            if room <= 0 or self.congested:
                return
            data = bytes(stream.data[:room])
            del stream.data[:room]
            self._h2.send_data(stream.id, data, end_stream=is_last())
        if stream.end and not stream.is_sent:
            stream.is_sent = True
            if trailers := write_fields(stream.end.trailers):
                self._h2.send_headers(stream.id, trailers, end_stream=True)
            else:
                self._h2.end_stream(stream.id)
