"""The one normaliser, for rules and requests alike.

A host comes out in exactly one spelling or not at all, and that spelling is what gets judged,
resolved and recorded. Anything that two parsers could read differently is `Malformed`.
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
