"""Cutting a stream into the frames of a WebSocket or the messages of gRPC, without holding their payloads."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from egressgate.proxy.content.encodings import Decoder
from egressgate.proxy.content.errors import Unreadable

_LONGEST_HEAD = 127
"""That of a WebSocket's control frame, whose payload is read with it."""
_RPC_HEAD = 5
COMPRESSED = 0x01
"""The flag of a compressed gRPC message."""
_FINAL, _RESERVED, _CONTROL, _MASKED = 0x80, 0x70, 0x08, 0x80


class Frame(NamedTuple):
    head: bytes
    length: int
    """That of the payload which follows."""


class Piece(NamedTuple):
    """Some of a frame's payload. Every frame has a last piece, even if that is empty."""

    data: bytes
    is_last: bool


class FrameReader(ABC):
    def __init__(self) -> None:
        self.unread = b""
        """The start of a head whose end has not come."""
        self._left = 0

    def feed(self, data: bytes) -> Iterator[Frame | Piece]:
        data, self.unread, at = self.unread + data, b"", 0
        while at < len(data):
            if not self._left:
                if (frame := self._read_head(data[at : at + _LONGEST_HEAD])) is None:
                    self.unread = data[at:]
                    return
                at, self._left = at + len(frame.head), frame.length
                yield frame
            payload = data[at : at + self._left]
            at, self._left = at + len(payload), self._left - len(payload)
            yield Piece(payload, not self._left)

    @abstractmethod
    def _read_head(self, data: bytes) -> Frame | None:
        """Return the frame that the data begins with, or None if its head is not whole."""


class RpcReader(FrameReader):
    """gRPC, gRPC-Web and Connect put a byte of flags and four bytes of length before each message."""

    def _read_head(self, data: bytes) -> Frame | None:
        return Frame(data[:_RPC_HEAD], int.from_bytes(data[1:_RPC_HEAD])) if len(data) >= _RPC_HEAD else None


class WebSocketReader(FrameReader):
    """Reads what a server sends (RFC 6455 section 5.2). A control frame is all head."""

    def _read_head(self, data: bytes) -> Frame | None:
        if len(data) < 2:
            return None
        if data[0] & _RESERVED or data[1] & _MASKED:
            raise Unreadable("it has a WebSocket frame that is compressed or masked")
        if data[0] & _CONTROL:
            if 2 + data[1] > _LONGEST_HEAD:
                raise Unreadable("it has a WebSocket control frame that is too long")
            size, length = 2 + data[1], 0
        else:
            size = {126: 4, 127: 10}.get(data[1], 2)
            length = int.from_bytes(data[2:size]) if size > 2 else data[1]
        return Frame(data[:size], length) if len(data) >= size else None


def is_control(frame: Frame) -> bool:
    return bool(frame.head[0] & _CONTROL)


def ends_message(frame: Frame) -> bool:
    return frame.head[0] & (_FINAL | _CONTROL) == _FINAL


class MessageEnds:
    """Follows a gRPC stream, only to know where its messages end."""

    def __init__(self) -> None:
        self.last = 0
        """The offset at which the last whole message ended."""
        self.has_compressed = False
        self._reader, self._next = RpcReader(), 0

    def feed(self, data: bytes) -> None:
        for item in self._reader.feed(data):
            if isinstance(item, Frame):
                self._next += len(item.head) + item.length
                self.has_compressed |= bool(item.head[0] & COMPRESSED)
            elif item.is_last:
                self.last = self._next


class MessageDecoder(Decoder):
    """Gives the payloads of a gRPC stream one after another, with those that are compressed decoded."""

    def __init__(self, coding: str) -> None:
        super().__init__(coding)
        self._reader, self._is_compressed = RpcReader(), False

    def feed(self, data: bytes) -> Iterator[bytes]:
        for item in self._reader.feed(data):
            if isinstance(item, Frame):
                self.finish()
                self._is_compressed = bool(item.head[0] & COMPRESSED)
                yield b"\n"
            else:
                yield from super().feed(item.data) if self._is_compressed else (item.data,)
