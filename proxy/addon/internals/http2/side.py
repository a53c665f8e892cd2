"""What the client's side and the origin's have in common: queueing, sending, and granting window."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import h2.events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.settings import SettingCodes, Settings
from mitmproxy.connection import Connection
from mitmproxy.proxy import commands, events
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layer import CommandGenerator
from mitmproxy.proxy.layers import http

from egressgate.proxy.addon.heads import Fields

MOST_STREAMS = 100
_STREAM_WINDOW = 2**19
_CONNECTION_WINDOW = 2**21


class _Connection(H2Connection):
    def _receive_goaway_frame(self, frame: Any) -> tuple[list[Any], list[h2.events.Event]]:
        """Streams that have started may finish, which the library would forbid."""
        event = h2.events.ConnectionTerminated()
        event.last_stream_id = frame.last_stream_id
        return [], [event]


@dataclass
class Stream:
    """What is yet to be sent on one stream."""

    id: int | None
    """On this connection. None until the origin has room for it."""
    heads: list[Fields] = field(default_factory=list)
    data: bytearray = field(default_factory=bytearray)
    trailers: Fields | None = None
    answered: bool = False
    complete: bool = False
    """Whether all that it will send is here."""
    sent: bool = False
    peer_done: bool = False


class Reset(http.ResponseProtocolError):
    """The client gets the origin's own code, since REFUSED_STREAM tells it that a retry is safe."""

    def __init__(self, stream_id: int, h2_code: int) -> None:
        super().__init__(stream_id, "reset", http.ErrorCode.CANCEL)
        self.h2_code = h2_code


@dataclass
class Flush(events.Event):
    """An event and not a call, because what an origin's side sends must pass through its TLS layer."""

    is_held_up: Callable[[int], bool]


class Side(http.HttpConnection):
    """Streams are known by the client's numbers on both sides. Nothing is written before `flush`."""

    def __init__(self, context: Context, conn: Connection, max_head: int) -> None:
        super().__init__(context, conn)
        to_origin = conn is not context.client
        self.streams: dict[int, Stream] = {}
        self.closed = False
        self._owed: Counter[tuple[int, int]] = Counter()
        config = H2Configuration(to_origin, normalize_inbound_headers=False, validate_outbound_headers=False)
        self._h2 = _Connection(config)
        settings = {
            SettingCodes.ENABLE_PUSH: 0,
            SettingCodes.INITIAL_WINDOW_SIZE: _STREAM_WINDOW,
            SettingCodes.MAX_CONCURRENT_STREAMS: MOST_STREAMS,
            SettingCodes.MAX_HEADER_LIST_SIZE: max_head,
        }
        self._h2.local_settings = Settings(to_origin, settings)
        self._h2.decoder.max_header_list_size = max_head
        self._h2.initiate_connection()
        self._h2.increment_flow_control_window(_CONNECTION_WINDOW - self._h2.inbound_flow_control_window)

    def backlog(self, number: int) -> bool:
        return number in self.streams and bool(self.streams[number].data)

    def end(self, number: int) -> None:
        if stream := self.streams.get(number):
            stream.complete = True

    def drop(self, number: int, code: int = ErrorCodes.CANCEL) -> None:
        stream = self.streams.pop(number, None)
        if stream and stream.id and self._is_open(stream.id):
            self._h2.reset_stream(stream.id, code)

    def flush(self) -> CommandGenerator[None]:
        for number, stream in list(self.streams.items()):
            if stream.id and not stream.sent and self._is_open(stream.id):
                self._write(stream.id, stream)
            self._wrote(number, stream)
        if data := self._h2.data_to_send():
            yield commands.SendData(self.conn, data)

    def grant_window(self, is_held_up: Callable[[int], bool]) -> CommandGenerator[None]:
        for number, id in [key for key in self._owed if not is_held_up(key[0]) and not self.closed]:
            self._h2.acknowledge_received_data(self._owed.pop((number, id)), id)
        if data := self._h2.data_to_send():
            yield commands.SendData(self.conn, data)

    def say_goodbye(self) -> CommandGenerator[None]:
        if not self.closed:
            self.closed = True
            self.streams.clear()
            self._h2.close_connection()
        yield from self.flush()

    def close(self) -> CommandGenerator[None]:
        yield from self.say_goodbye()
        yield commands.CloseConnection(self.conn)

    def _is_open(self, id: int) -> bool:
        return not self.closed and id in self._h2.streams and not self._h2.streams[id].closed

    def _queue(self, event: http.HttpEvent) -> None:
        if (stream := self.streams.get(event.stream_id)) is None or stream.complete:
            return
        match event:
            case http.RequestData(data=data) | http.ResponseData(data=data):
                stream.data += data
            case http.RequestTrailers(trailers=trailers) | http.ResponseTrailers(trailers=trailers):
                stream.trailers = list(trailers.fields)
            case http.RequestEndOfMessage() | http.ResponseEndOfMessage():
                stream.complete = True

    def _write(self, id: int, stream: Stream) -> None:
        def is_all() -> bool:
            stream.sent = stream.complete and not (stream.heads or stream.data or stream.trailers)
            return stream.sent

        while stream.heads:
            self._h2.send_headers(id, stream.heads.pop(0), end_stream=is_all())
        while stream.data:
            if (room := min(self._h2.local_flow_control_window(id), self._h2.max_outbound_frame_size)) <= 0:
                return
            data = bytes(stream.data[:room])
            del stream.data[:room]
            self._h2.send_data(id, data, end_stream=is_all())
        if stream.complete and not stream.sent:
            stream.sent = True
            self._h2.send_headers(id, stream.trailers, end_stream=True) if stream.trailers else self._h2.end_stream(id)

    def _wrote(self, number: int, stream: Stream) -> None:
        pass
