"""Reading and writing HTTP/1's heads, and bodies in each of its three framings.

A request must be plainly right. A response is repaired where that is safe.

llhttp, through httptools, checks the header fields. The first line is read here, since llhttp knows only a fixed list
of methods, and every listener must read a target in the same way.
"""

import re
from typing import Protocol

import httptools

from egressgate.proxy.http.messages import HTTP_2, HTTP_10, HTTP_11, Fields, Headers, HeadTooLarge, Request, Response
from egressgate.proxy.policy.destination import Malformed, encode, parse_request_line, parse_url, recordable_host

HEAD_END = re.compile(rb"\n\r?\n")
_STATUS_LINE = re.compile(rb"(HTTP/1\.[01]) +([1-9][0-9]{2})(?: ([^\x00\r]*))?\r?")
_FIELD = re.compile(rb"([!#$%&'*+.^_`|~0-9A-Za-z-]+)[ \t]*:(.*)", re.DOTALL)
_CHECKED_FIELD = re.compile(r"\n([^\0- :]++):[ \t]*+([^\r]*+)")
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_MOST_DIGITS = 32
_NO_CLEAR_LENGTH = "Content-Length and Transfer-Encoding do not give the body one clear length"
_NOT_ONE_LINE = "a header is not one line of the form Name: value"
_FRAMING = ("content-length", "transfer-encoding")
_EXPECT_A_LENGTH = ("POST", "PUT", "PATCH")

_FIRST_SIZE_LINE = re.compile(rb"(?=[0-9A-Fa-f])(0*+[0-9A-Fa-f]{0,16}+)[ \t]*+(?:;[\t -~\x80-\xff]*+)?\r?\n")
_NEXT_SIZE_LINE = re.compile(rb"\r?\n" + _FIRST_SIZE_LINE.pattern)
_WHOLE_LINE = re.compile(rb"(?:\r?\n)?+[^\n]*+\n")
_LINE_END = re.compile(rb"\n")
_CHUNKS_AT_ONCE = 1024
_BAD_CHUNK = "a chunk of the body is not well formed"


class BadMessage(Exception):
    """Something that is not HTTP, or that two programs could read in different ways."""


def parse_fields(block: bytes) -> Fields:
    """Parse the lines after a head's first, with the empty one that ends them. No line may be folded."""
    if (lines := block.count(b"\n")) != block.count(b"\r\n"):
        block = re.sub(rb"\r?\n", b"\r\n", block)
    try:
        httptools.HttpResponseParser(None).feed_data(b"HTTP/1.1 200 OK\r\n" + block)
    except httptools.HttpParserError as error:
        is_framing = "Content-Length" in str(error) or "Transfer-Encoding" in str(error)
        raise BadMessage(_NO_CLEAR_LENGTH if is_framing else _NOT_ONE_LINE) from None
    fields = _CHECKED_FIELD.findall(text := "\n" + block.decode("latin-1"))
    if len(fields) != lines - 1:
        raise BadMessage(_NOT_ONE_LINE)
    return [(name, value.rstrip(" \t")) for name, value in fields] if " \r" in text or "\t" in text else fields


def parse_length(digits: str) -> int:
    if len(digits) > _MOST_DIGITS:
        raise BadMessage(f"Content-Length has over {_MOST_DIGITS} digits")
    return int(digits)


def parse_request_head(head: bytes) -> Request:
    """Raise `Malformed`, with the host if the request names one in a whole URL."""
    first, _, block = head.partition(b"\n")
    line = parse_request_line(first.removesuffix(b"\r"))
    if line.method.upper() == "CONNECT":
        why = "CONNECT, in capitals, must be the first request on its connection"
        raise Malformed(why, recordable_host(line.target))
    url = None if line.target.startswith("/") or line.target == "*" else parse_url(line.target)
    try:
        headers = Headers(parse_fields(block))
        if len(headers) < len(headers.fields) and len(headers.get_all("host")) > 1:
            raise BadMessage("the request has more than one Host header")
        if "content_length" in headers or "transfer_encoding" in headers:  # CGI and WSGI read _ as a hyphen.
            raise BadMessage(_NO_CLEAR_LENGTH)
        length: int | None = parse_length(headers["content-length"]) if "content-length" in headers else 0
        if "transfer-encoding" in headers:
            if (
                headers.words("transfer-encoding") != ["chunked"]
                or "content-length" in headers
                or line.version == HTTP_10
            ):
                raise BadMessage(_NO_CLEAR_LENGTH)
            length = None
    except BadMessage as error:
        raise Malformed(str(error), str(url.destination.host) if url else "") from None
    return Request(line.method, url.path if url else line.target, headers, length, length != 0, line.version, url)


def parse_response_head(head: bytes, method: str) -> Response:
    first, _, block = head.partition(b"\n")
    if not (line := _STATUS_LINE.fullmatch(first)):
        raise BadMessage("the status line is not HTTP/1")
    try:
        headers = Headers(parse_fields(block))
    except BadMessage:
        headers = Headers(parse_fields(_mended(block)))
    status, reason, version = int(line[2]), (line[3] or b"").decode("latin-1"), line[1].decode()
    if status == 101:
        return Response(status, headers, None, True, reason, version, until_close=True)
    if status < 200 or status in (204, 304) or method == "HEAD":
        return Response(status, headers, 0, False, reason, version)
    if "transfer-encoding" in headers:
        is_chunked = headers.words("transfer-encoding")[-1:] == ["chunked"]
        return Response(status, headers.without(("content-length",)), None, True, reason, version, not is_chunked)
    length = parse_length(text) if (text := headers.get("content-length")) else None
    return Response(status, headers, length, length != 0, reason, version, until_close=length is None)


def keeps_alive(head: Request | Response) -> bool:
    if head.headers.get("connection") == "keep-alive":
        return True
    words = head.headers.words("connection")
    return "keep-alive" in words if head.version == HTTP_10 else "close" not in words


def request_head(head: Request) -> bytes:
    headers, version = head.headers, head.version
    if version == HTTP_2:
        version = HTTP_11
        if len(cookies := headers.get_all("cookie")) > 1:
            headers = headers.replacing("cookie", "; ".join(cookies))
        if head.method in _EXPECT_A_LENGTH:  # Some origins answer 411 without one, even if there is no body.
            headers = framed(headers, head.length)
    if head.has_body or "content-length" in headers or "transfer-encoding" in headers:
        headers = framed(headers, head.length)
    return encode(f"{head.method} {head.target} {version}\r\n") + headers.text.encode("latin-1")


def response_head(head: Response) -> bytes:
    version = HTTP_11 if head.version == HTTP_2 else head.version
    return f"{version} {head.status} {head.reason}\r\n{head.headers.text}".encode("latin-1")


def framed(headers: Headers, length: int | None) -> Headers:
    """Return the headers as they are if they give this length, and otherwise with a framing that does."""
    if length is None:
        if headers.words("transfer-encoding")[-1:] == ["chunked"] and "content-length" not in headers:
            return headers
        return headers.without(_FRAMING).replacing("Transfer-Encoding", "chunked")
    if headers.get("content-length") == str(length) and "transfer-encoding" not in headers:
        return headers
    return headers.without(_FRAMING).replacing("Content-Length", str(length))


def _mended(block: bytes) -> bytes:
    """Unfold lines, drop those that are no header, and leave one Content-Length or none. Two that differ stay."""
    lines = re.sub(rb"\r?\n[ \t]+", b" ", block).split(b"\n")
    fields = [(match[1], _CONTROL.sub(b" ", match[2]).strip()) for match in map(_FIELD.fullmatch, lines) if match]
    lengths = [
        word.strip() for name, value in fields if name.lower() == b"content-length" for word in value.split(b",")
    ]
    fields = [field for field in fields if field[0].lower() != b"content-length"]
    if not any(name.lower() == b"transfer-encoding" for name, _ in fields):
        fields += [(b"Content-Length", length) for length in dict.fromkeys(lengths)]
    return b"".join(b"%s: %s\r\n" % field for field in fields) + b"\r\n"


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
