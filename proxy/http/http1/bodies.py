"""Reading and writing a body, in each of HTTP/1's three framings."""

import re
from typing import Protocol

from egressgate.proxy.http.http1.heads import HEAD_END, BadMessage, parse_fields
from egressgate.proxy.http.messages import Fields, Headers, HeadTooLarge

_FIRST_SIZE_LINE = re.compile(rb"(?=[0-9A-Fa-f])(0*+[0-9A-Fa-f]{0,16}+)[ \t]*+(?:;[\t -~\x80-\xff]*+)?\r?\n")
_NEXT_SIZE_LINE = re.compile(rb"\r?\n" + _FIRST_SIZE_LINE.pattern)
_WHOLE_LINE = re.compile(rb"(?:\r?\n)?+[^\n]*+\n")
_LINE_END = re.compile(rb"\n")
_CHUNKS_AT_ONCE = 1024
_BAD_CHUNK = "a chunk of the body is not well formed"


class BodyReader(Protocol):
    def read(self, data: bytes) -> tuple[bytes, Fields | None, bytes]:
        """Return the body's bytes in `data`, its trailers if its end has come, and what follows the end."""


class Counted:
    def __init__(self, length: int) -> None:
        self._left = length

    def read(self, data: bytes) -> tuple[bytes, Fields | None, bytes]:
        if len(data) < self._left:
            self._left -= len(data)
            return data, None, b""
        return data[: self._left], (), data[self._left :]


class UntilClose:
    def read(self, data: bytes) -> tuple[bytes, Fields | None, bytes]:
        return data, None, b""


class Chunked:
    """Unless it is strict, a line may end in a bare LF. Clients accept that from an origin, and llhttp cannot."""

    def __init__(self, max_line: int, *, strict: bool) -> None:
        self._max_line, self._strict = max_line, strict
        self._unread = b""
        """The start of a size line or of the trailers."""
        self._awaited = _LINE_END
        """Until this comes, that start is not read again. Otherwise each byte of a long one would cost milliseconds."""
        self._left = 0
        self._size_line = _FIRST_SIZE_LINE

    def read(self, data: bytes) -> tuple[bytes, Fields | None, bytes]:
        """A sender chooses how many chunks a read holds, so some of them may be left for the next call."""
        searched, data = len(self._unread), self._unread + data
        if searched and len(data) < self._max_line and not self._awaited.search(data, searched - 2):
            self._unread = data
            return b"", None, b""
        self._unread, at, pieces = b"", 0, list[bytes]()
        while at < len(data) and len(pieces) < _CHUNKS_AT_ONCE:
            if self._left:
                pieces.append(piece := data[at : at + self._left])
                at, self._left = at + len(piece), self._left - len(piece)
            elif (line := self._size_line.match(data, at, at + self._max_line)) and (size := int(line[1], 16)):
                self._check_line_ends(line[0])
                at, self._left, self._size_line = line.end(), size, _NEXT_SIZE_LINE
            elif line and (end := HEAD_END.search(data, line.end() - 1, at + self._max_line)):
                self._check_line_ends(data[at : end.end()])
                return b"".join(pieces), parse_fields(data[line.end() : end.end()]), data[end.end() :]
            elif not line and _WHOLE_LINE.match(data, at, at + self._max_line):
                raise BadMessage(_BAD_CHUNK)
            elif len(data) - at >= self._max_line:
                raise HeadTooLarge
            else:
                self._unread, self._awaited, at = data[at:], HEAD_END if line else _LINE_END, len(data)
        return b"".join(pieces), None, data[at:]

    def _check_line_ends(self, lines: bytes) -> None:
        if self._strict and lines.count(b"\n") != lines.count(b"\r\n"):
            raise BadMessage(_BAD_CHUNK)


class BodyWriter:
    """Raises `BadMessage` for a body that is longer or shorter than its head says, which could smuggle a message."""

    __slots__ = ("_is_chunked", "_left")

    def __init__(self, length: int | None, *, is_chunked: bool) -> None:
        self._left, self._is_chunked = length, is_chunked

    def piece(self, data: bytes) -> bytes:
        """The data may not be empty."""
        if self._left is not None:
            if len(data) > self._left:
                raise BadMessage("the body is longer than its Content-Length")
            self._left -= len(data)
        return b"%x\r\n%s\r\n" % (len(data), data) if self._is_chunked else data

    def end(self, trailers: Fields) -> bytes:
        if self._left:
            raise BadMessage("the body is shorter than its Content-Length")
        return b"0\r\n" + Headers(trailers).text.encode("latin-1") if self._is_chunked else b""
