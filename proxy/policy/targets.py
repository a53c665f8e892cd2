"""Reading where an HTTP request wants to go. Every listener and `explain` read it the same way."""

import re

from msgspec import Struct

from egressgate.proxy.policy.destination import Destination, Malformed, parse_destination, recordable_host

NOT_HTTP = "this is not an HTTP/1.1 request line"
_TOKEN = rb"[!#$%&'*+.^_`|~0-9A-Za-z-]{1,32}"
_START = re.compile(rb"[\r\n]*(?:" + _TOKEN + rb"(?: |\Z)|\Z)")
_LINE = re.compile(rb"(" + _TOKEN + rb") ([^\x00-\x20\x7f]+) (HTTP/1\.[01])")
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://([^/?#]*)(.*)", re.DOTALL)
_DEFAULT_PORTS = {"http": 80, "https": 443}
_WEBSOCKET_SCHEMES = {"ws": "http", "wss": "https"}


class RequestLine(Struct, frozen=True):
    method: str
    target: str
    version: str


class Url(Struct, frozen=True):
    scheme: str
    destination: Destination
    path: str
    """The path with its query, exactly as it was sent."""

    @property
    def authority(self) -> str:
        """The host, with the port unless that is the scheme's own."""
        return str(self.destination).removesuffix(f":{_DEFAULT_PORTS[self.scheme]}")


def could_be_http(start: bytes | bytearray) -> bool:
    """Return whether these bytes could be the start of a request, so that other protocols are refused at once."""
    return _START.match(start) is not None


def has_first_line(start: bytes | bytearray) -> bool:
    return b"\n" in start.lstrip(b"\r\n")


def first_line(start: bytes | bytearray) -> bytes:
    """Return the request line, skipping the empty lines that RFC 9112 lets a client send before it."""
    return bytes(start.lstrip(b"\r\n").partition(b"\n")[0].removesuffix(b"\r"))


def is_http(start: bytes | bytearray) -> bool:
    return could_be_http(start) and first_line(start).endswith((b" HTTP/1.1", b" HTTP/1.0"))


def parse_request_line(line: bytes) -> RequestLine:
    match = _LINE.fullmatch(line)
    if not match:
        if not could_be_http(line):
            raise Malformed(NOT_HTTP)
        method, _, rest = decode(line).partition(" ")
        host = recordable_host(rest) if method == "CONNECT" or _URL.match(rest) else ""
        raise Malformed("the request line is not METHOD TARGET HTTP/1.1", host)
    return RequestLine(match[1].decode(), decode(match[2]), match[3].decode())


def parse_url(text: str) -> Url:
    match = _URL.fullmatch(text)
    if not match:
        raise Malformed("this is a proxy: send CONNECT host:port, or a request with a whole URL")
    scheme, authority, rest = match[1].lower(), match[2], match[3]
    scheme = _WEBSOCKET_SCHEMES.get(scheme, scheme)
    if scheme not in _DEFAULT_PORTS:
        raise Malformed("a URL starts with http:// or https://", recordable_host(authority))
    destination = parse_destination(authority, _DEFAULT_PORTS[scheme])
    return Url(scheme, destination, rest if rest.startswith("/") else "/" + rest)


def parse_target(text: str) -> Destination:
    """Parse a destination as a person gives it: a URL, `host:port`, or a host, which means port 443."""
    text = text.strip(" ")
    return parse_url(text).destination if "://" in text else parse_destination(text, 443)


def decode(data: bytes) -> str:
    """Decode bytes from the network without loss, so that `encode` restores them."""
    return data.decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def parse_issuer_url(text: str) -> str:
    """Check the URL of an issuer of tokens or keys, which is plain HTTP only on this machine."""
    url = parse_url(text)
    is_here = url.destination.host == "localhost" or getattr(url.destination.host, "is_loopback", False)
    if url.scheme != "https" and not is_here:
        raise Malformed("write an https:// URL")
    return text
