"""The one normaliser of hosts, and reading where a request wants to go. Rules, listeners and `explain` all use it.

A host comes out in exactly one spelling or not at all, and that spelling is what gets judged, resolved and recorded.
Anything that two parsers could read differently is `Malformed`.
"""

import re
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address

import idna
from msgspec import Struct

from egressgate.proxy.common.errors import EgressError
from egressgate.proxy.common.text import printable

type Address = IPv4Address | IPv6Address
type Host = str | Address

_MAX_NAME = 253
_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
# inet_aton and the WHATWG URL standard read a name that ends in such a label as an IPv4 address.
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_PORT = re.compile(r"[1-9][0-9]{0,4}")
_AUTHORITY = re.compile(r"(\[[^\]]*\]|[^:]*)(?::([^:]*))?")

NOT_HTTP = "this is not an HTTP/1.1 request line"
_TOKEN = rb"[!#$%&'*+.^_`|~0-9A-Za-z-]{1,32}"
_START = re.compile(rb"[\r\n]*(?:" + _TOKEN + rb"(?: |\Z)|\Z)")
_LINE = re.compile(rb"(" + _TOKEN + rb") ([^\x00-\x20\x7f]+) (HTTP/1\.[01])")
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://([^/?#]*)(.*)", re.DOTALL)
_DEFAULT_PORTS = {"http": 80, "https": 443}
_WEBSOCKET_SCHEMES = {"ws": "http", "wss": "https"}


class Malformed(EgressError, ValueError):
    """Text that is not what it should be. The message never quotes it, because it may hold a secret."""

    def __init__(self, why: str, host: str = "") -> None:
        super().__init__(why)
        self.host = host
        """The part that was meant as a host, made safe to record."""


class Destination(Struct, frozen=True, cache_hash=True):
    host: Host
    port: int

    def __str__(self) -> str:
        return join_authority(str(self.host), self.port)


def parse_host(text: str) -> Host:
    """Return an address, or a lower-case ASCII name without its trailing dot."""
    if len(text) > 4 * _MAX_NAME:
        raise Malformed("the host is too long")
    if text.startswith("[") and text.endswith("]"):
        return _parse_ipv6(text[1:-1])
    if ":" in text:
        return _parse_ipv6(text)
    name = (text.lower() if text.isascii() else _to_ascii(text)).removesuffix(".")
    if len(name) > _MAX_NAME or not _NAME.fullmatch(name):
        raise Malformed("a host name is letters, digits, hyphens and underscores, in labels joined by dots")
    if not _NUMBER.fullmatch(name.rpartition(".")[2]):
        return name
    try:
        return IPv4Address(text)
    except ValueError:
        raise Malformed("an IPv4 address is four decimal numbers up to 255, without leading zeros") from None


def parse_address(text: str) -> Address:
    host = parse_host(text)
    if isinstance(host, str):
        raise Malformed("an IP address is needed, not a name")
    return host


@lru_cache(maxsize=4096)
def format_address(address: Address) -> str:
    """Return `str(address)` from a cache, because formatting an address is slow."""
    return str(address)


def parse_port(text: str) -> int:
    if not _PORT.fullmatch(text) or int(text) > 65535:
        raise Malformed("a port is a number from 1 to 65535")
    return int(text)


def split_authority(text: str) -> tuple[str, int | None]:
    """Split `host:port`. Several colons without brackets are an IPv6 address with no port."""
    match = _AUTHORITY.fullmatch(text)
    if not match:
        return text, None
    return match[1], None if match[2] is None else parse_port(match[2])


def join_authority(host: str, port: int | str | None) -> str:
    if port is None:
        return host
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@lru_cache(maxsize=4096)
def parse_destination(authority: str, default_port: int | None = None) -> Destination:
    try:
        if "@" in authority:
            raise Malformed("a destination may not carry a user name or password")
        host, port = split_authority(authority)
        if not (port := port or default_port):
            raise Malformed("the port is missing: write host:port, with brackets round an IPv6 address")
        return Destination(parse_host(host), port)
    except Malformed as error:
        raise Malformed(str(error), recordable_host(authority)) from None


def recordable_host(text: str) -> str:
    """Return the host of a malformed target, without the parts that may hold a secret."""
    text = re.sub(r"\A[A-Za-z][A-Za-z0-9+.-]*://", "", text)
    text = re.split(r"[/?#; ]", text, maxsplit=1)[0].rpartition("@")[2]
    return printable(text[: text.find("]") + 1] if text.startswith("[") else text.partition(":")[0])


def _parse_ipv6(text: str) -> Address:
    if "%" in text:
        raise Malformed("an IPv6 address may not have a zone")
    try:
        address = IPv6Address(text)
    except ValueError:
        raise Malformed("only an IPv6 address may stand in brackets or hold colons") from None
    return address.ipv4_mapped or address


def _to_ascii(text: str) -> str:
    try:
        labels = idna.uts46_remap(text, std3_rules=False).split(".")
        return ".".join(label if label.isascii() else idna.alabel(label).decode() for label in labels)
    except (idna.IDNAError, UnicodeError):
        raise Malformed("the host is not a valid international name") from None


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
