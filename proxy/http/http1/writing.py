"""Writing messages. The framing comes from a head's `length`, and the body is held to it."""

from egressgate.proxy.http.http1.heads import BadMessage
from egressgate.proxy.http.messages import HTTP_2, HTTP_11, End, Fields, Headers, RequestHead, ResponseHead
from egressgate.proxy.policy.targets import encode

_FRAMING = ("content-length", "transfer-encoding")
_EXPECT_A_LENGTH = ("POST", "PUT", "PATCH")


def request_head(head: RequestHead) -> bytes:
    headers, version = head.headers, head.version
    if version == HTTP_2:
        version = HTTP_11
        if len(cookies := headers.get_all("cookie")) > 1:
            headers = headers.replacing("cookie", "; ".join(cookies))
        if head.method in _EXPECT_A_LENGTH:  # Some origins answer 411 without one, even if there is no body.
            headers = framed(headers, head.length)
    if head.has_body or "content-length" in headers or "transfer-encoding" in headers:
        headers = framed(headers, head.length)
    return encode(f"{head.method} {head.target} {version}\r\n") + _lines(headers.fields)


def response_head(head: ResponseHead) -> bytes:
    version = HTTP_11 if head.version == HTTP_2 else head.version
    return f"{version} {head.status} {head.reason}\r\n".encode("latin-1") + _lines(head.headers.fields)


def framed(headers: Headers, length: int | None) -> Headers:
    """Return the headers as they are if they give this length, and otherwise with a framing that does."""
    if length is None:
        if headers.words("transfer-encoding")[-1:] == ["chunked"] and "content-length" not in headers:
            return headers
        return headers.without(_FRAMING).replacing("Transfer-Encoding", "chunked")
    if headers.get("content-length") == str(length) and "transfer-encoding" not in headers:
        return headers
    return headers.without(_FRAMING).replacing("Content-Length", str(length))


class BodyWriter:
    """Raises `BadMessage` for a body that is longer or shorter than its head says, which could smuggle a message."""

    __slots__ = ("_is_chunked", "_left")

    def __init__(self, length: int | None, *, is_chunked: bool) -> None:
        self._left, self._is_chunked = length, is_chunked

    def write(self, part: bytes | End, output: list[bytes]) -> None:
        if isinstance(part, End):
            if self._left:
                raise BadMessage("the body is shorter than its Content-Length")
            if self._is_chunked:
                output.append(b"0\r\n" + _lines(part.trailers))
        elif part:
            if self._left is not None:
                if len(part) > self._left:
                    raise BadMessage("the body is longer than its Content-Length")
                self._left -= len(part)
            output += (b"%x\r\n" % len(part), part, b"\r\n") if self._is_chunked else (part,)


def _lines(fields: Fields) -> bytes:
    return ("".join([f"{name}: {value}\r\n" for name, value in fields]) + "\r\n").encode("latin-1")
