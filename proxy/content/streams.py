"""Taking a stream apart as it arrives, in pieces of bounded size: its Content-Encoding, its frames and its events."""

import codecs
import re
import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import brotli
from msgspec import Struct

from egressgate.proxy.content.errors import Unreadable

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PIECE = 2**18
_INPUT = _TABLES = 2**14
_WINDOWS = {"gzip": 2**16, "x-gzip": 2**16, "deflate": 2**16, "zstd": 2**23, "br": 2**24}
"""The most memory that each decoder may use. HTTP limits zstd's window to this."""
CODINGS = frozenset(_WINDOWS)
_NOT_CODINGS = frozenset(("", "identity", "none", "binary", "utf-8", "utf8", "aws-chunked"))
"""Object stores serve whatever their users put in this header. None of these hides a body's bytes."""

_LONGEST_HEAD = 127
"""That of a WebSocket's control frame, whose payload is read with it."""
_RPC_HEAD = 5
COMPRESSED = 0x01
"""The flag of a compressed gRPC message."""
_FINAL, _RESERVED, _CONTROL, _MASKED = 0x80, 0x70, 0x08, 0x80

_END = re.compile(rb"(?:\r\n|\n|\r(?!\n)){2}")


class Decoder:
    def __init__(self, coding: str) -> None:
        self._coding, self._given, self._window = coding, 0, _WINDOWS[coding]
        self._library: Any = None
        """The decompressor, while it is inside a compressed stream. A body may be several streams in a row."""

    @property
    def has_ended(self) -> bool:
        return self._library is None

    @property
    def memory(self) -> int:
        """What it holds between two calls of `feed`: its tables, and as much of its window as it has filled."""
        return 0 if self.has_ended else _TABLES + min(self._given, self._window)

    @property
    def working_memory(self) -> int:
        """What it holds by the end of its next step. Brotli may fill its whole window before it gives a piece."""
        filled = self._window if self._coding == "br" else min(self._given + PIECE, self._window)
        return _TABLES + filled + 2 * PIECE

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yield what the data adds. A piece may be empty, as the first is, so that a caller can wait before a step."""
        try:
            for start in range(0, len(data), _INPUT):
                rest = data[start : start + _INPUT]
                while rest:
                    self._library = self._library or self._begin(rest[0])
                    yield b""
                    rest = yield from (self._feed_brotli if self._coding == "br" else self._feed_stream)(rest)
        except (zlib.error, zstd.ZstdError, brotli.error):
            raise Unreadable(f"it is not valid {self._coding}") from None

    def finish(self) -> None:
        if not self.has_ended:
            raise Unreadable(f"it ends in the middle of its {self._coding} stream")

    def _begin(self, first_byte: int) -> Any:
        self._given = 0
        if self._coding == "br":  # RFC 7932 section 9.1.
            self._window = 2 ** (17 + (first_byte >> 1 & 7) if first_byte & 1 else 16)
            return brotli.Decompressor()
        if self._coding == "zstd":
            return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 23})
        if self._coding == "deflate":  # Some servers leave out zlib's header, and clients have learnt to accept that.
            return zlib.decompressobj(zlib.MAX_WBITS if first_byte & 0x0F == zlib.DEFLATED else -zlib.MAX_WBITS)
        return zlib.decompressobj(zlib.MAX_WBITS + 16)

    def _feed_stream(self, data: bytes) -> Generator[bytes, None, bytes]:
        """Return what follows the stream's end, if that comes."""
        library = self._library
        while True:
            piece = library.decompress(data, PIECE)
            self._given += len(piece)
            yield piece
            if library.eof:
                self._library = None
                return bytes(library.unused_data)
            if len(piece) < PIECE:
                return b""
            data = b"" if self._coding == "zstd" else library.unconsumed_tail

    def _feed_brotli(self, data: bytes) -> Generator[bytes, None, bytes]:
        library = self._library
        while piece := library.process(data, output_buffer_limit=PIECE):
            self._given += len(piece)
            yield piece
            data = b""
            if library.is_finished():
                break
        if library.is_finished():
            self._library = None
        return b""


def hides_bytes(codings: Sequence[str]) -> bool:
    return not _NOT_CODINGS.issuperset(codings)


def decoder_for(codings: Sequence[str]) -> Decoder | None:
    """Return the decoder for a Content-Encoding, or None if the body is not encoded."""
    if not (codings := [coding for coding in codings if coding not in _NOT_CODINGS]):
        return None
    if len(codings) > 1 or codings[0] not in CODINGS:
        raise Unreadable("its Content-Encoding is not one of gzip, deflate, br and zstd")
    return Decoder(codings[0])


class Frame(Struct, frozen=True):
    head: bytes
    length: int
    """That of the payload which follows."""


class Piece(Struct, frozen=True):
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


class EventSplitter:
    def __init__(self) -> None:
        self.rest = bytearray()
        """The start of an event whose end has not come."""
        self._ended_in_cr = False

    def feed(self, data: bytes) -> list[bytes]:
        """Return the events that are now whole, each with its blank line."""
        if not (self.rest or self._ended_in_cr) and data.find(b"\n\n") == len(data) - 2 >= 0 and b"\r" not in data:
            return [data]  # Most reads bring just one event.
        events, start, searched = [], 0, max(len(self.rest) - 3, 0)
        if self._ended_in_cr and data.startswith(b"\n"):  # This is the last byte of the event before.
            events, start, searched = [b"\n"], 1, 1
        self.rest += data
        for end in [match.end() for match in _END.finditer(self.rest, searched)]:
            events.append(bytes(self.rest[start:end]))
            start = end
        del self.rest[:start]
        self._ended_in_cr = not self.rest and data.endswith(b"\r") if data else self._ended_in_cr
        return events


def data_of(event: bytes) -> bytes:
    lines = event.removeprefix(codecs.BOM_UTF8).splitlines()
    return b"\n".join([line[5:].removeprefix(b" ") for line in lines if line.startswith(b"data:")])


def with_data(event: bytes, data: bytes) -> bytes:
    """Return the event with other data, which must be one line. Its id and its type stay."""
    lines = event.removeprefix(codecs.BOM_UTF8).splitlines()
    return b"\n".join([*(line for line in lines if line and not line.startswith(b"data:")), b"data: " + data, b"\n"])
