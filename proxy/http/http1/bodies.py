"""Reading and writing a body, in each of HTTP/1's three framings."""

from typing import Protocol

import httptools

from egressgate.proxy.http.http1.heads import BadMessage
from egressgate.proxy.http.messages import Fields, Headers, HeadTooLarge

_CHUNKED_HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
_EMPTY_LINE = b"\r\n\r\n"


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
    """llhttp decodes the chunks, as the body of a head that we give it."""

    def __init__(self, max_trailers: int, *, strict: bool) -> None:
        self._fields: list[tuple[str, str]] = []
        self._max_trailers, self._strict = max_trailers, strict
        self._chunks: list[bytes] = []
        self._end: Fields | None = None
        self._overhead = 0
        """Bytes since the last of the body's own."""
        self._has_more = False
        self._parser = httptools.HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(
            lenient_spaces_after_chunk_size=True,
            lenient_optional_cr_before_lf=not strict,
            lenient_optional_crlf_after_chunk=not strict,
        )
        self._parser.feed_data(_CHUNKED_HEAD)
        self._fields.clear()

    def read(self, data: bytes) -> tuple[bytes, Fields | None, bytes]:
        start = 0
        while start < len(data) and self._end is None:
            stop = _next_possible_end(data, start) if self._strict else len(data)
            self._feed(data[start:stop])
            start = stop
        body = b"".join(self._chunks)
        self._chunks.clear()
        return body, self._end, data[-1:] if self._has_more else data[start:]

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.append((name.decode("latin-1"), value.rstrip(b" \t").decode("latin-1")))

    def on_body(self, chunk: bytes) -> None:
        if self._end is None:
            self._chunks.append(chunk)
            self._overhead = 0

    def on_message_complete(self) -> None:
        self._end = tuple(self._fields) if self._end is None else self._end

    def on_message_begin(self) -> None:
        self._has_more = self._end is not None

    def _feed(self, data: bytes) -> None:
        self._overhead += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            if self._end is None:
                raise BadMessage("a chunk of the body is not well formed") from None
            self._has_more = True
        if self._overhead > self._max_trailers:
            raise HeadTooLarge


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


def _next_possible_end(data: bytes, start: int) -> int:
    """llhttp does not say where a message ends, so it is fed up to each empty line, which may have begun earlier."""
    if (at := data.find(b"\n", start, len(_EMPTY_LINE))) >= 0:
        return at + 1
    at = data.find(_EMPTY_LINE, max(start - len(_EMPTY_LINE) + 1, 0))
    return len(data) if at < 0 else at + len(_EMPTY_LINE)
