"""Between HTTP/2's header blocks and heads.

A request is held to all that an HTTP/1 head is, since we or the origin's front end may turn it into one.

The blocks that we write are not compressed. That is quickest, and no size then shows whether a header that a sandbox
chose equals a secret.
"""

import re
from collections.abc import Collection, Sequence

from hpack.hpack import encode_integer

from egressgate.proxy.http.http1.messages import BadMessage, parse_fields, parse_length, parse_request_head
from egressgate.proxy.http.messages import HTTP_2, Fields, Headers, Request, Response
from egressgate.proxy.policy.destination import Malformed, decode, encode, recordable_host

type Block = Sequence[tuple[bytes, bytes]]

NO_TABLE = b"\x20"
"""This begins a connection's first block, and says that we keep no table (RFC 7541 section 6.3)."""
_NEVER_INDEXED = "\x10"
_HTTP1_ONLY = frozenset(
    ("connection", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade", "http2-settings", "te")
)
_OF_A_REQUEST = frozenset((b":method", b":scheme", b":authority", b":path"))
_NAMES = re.compile(rb"[!#$%&'*+.^_`|~0-9a-z-]*")
_STATUS = re.compile(rb"(?!101)[1-9][0-9]{2}")


def read_request(block: Block, *, has_body: bool) -> Request:
    """Raise `Malformed`, which concerns only its own stream."""
    try:
        pseudo, fields = _split(block, _OF_A_REQUEST)
        if any(value != value.strip(b" \t") for _, value in block):
            raise BadMessage("a header's value begins or ends with white space")
        method, path = pseudo.get(b":method", b""), pseudo.get(b":path", b"")
        if pseudo.get(b":scheme") != b"https" or not (path.startswith(b"/") or (method, path) == (b"OPTIONS", b"*")):
            raise Malformed("an HTTP/2 request has the scheme https and a path", recordable_host(decode(path)))
        head = parse_request_head(b"\r\n".join([b"%s %s HTTP/1.1" % (method, path), *map(b":".join, fields), b"\r\n"]))
        _check_end_to_end(head.headers)
    except BadMessage as error:
        raise Malformed(str(error)) from None
    authority = decode(pseudo.get(b":authority", b""))
    if head.length and not has_body:
        raise Malformed("Content-Length is not the length of the body")
    if len({authority, head.headers.get("host") or ""} - {""}) != 1:
        raise Malformed("an HTTP/2 request has an :authority, and no Host that differs from it")
    if has_body and "content-length" not in head.headers:
        head.length = None
    head.has_body, head.version, head.authority = has_body, HTTP_2, authority
    return head


def read_response(block: Block, method: str, *, is_last: bool) -> Response:
    pseudo, fields = _split(block, (b":status",))
    if not _STATUS.fullmatch(digits := pseudo.get(b":status", b"")) or (is_last and digits < b"200"):
        raise BadMessage("the status is not valid")
    status, headers = int(digits), _as_headers(fields)
    if method == "HEAD" or status in (204, 304) or status < 200:
        return Response(status, headers, 0, False, version=HTTP_2)
    length = None
    if lengths := headers.get_all("content-length"):
        if len(set(lengths)) > 1 or not (lengths[0].isascii() and lengths[0].isdigit()):
            raise BadMessage("Content-Length is not one number")
        length = parse_length(lengths[0])
    if length and is_last:
        raise BadMessage("the body is shorter than its Content-Length")
    return Response(status, headers, 0 if is_last else length, not is_last, version=HTTP_2)


def read_trailers(block: Block, *, is_last: bool) -> Fields:
    """These too are held to all that HTTP/1's are."""
    if not is_last:
        raise BadMessage("trailers must end their message")
    return parse_fields(_as_headers(_split(block, ())[1]).text.encode("latin-1"))


def write_head(head: Request | Response) -> bytes:
    if isinstance(head, Response):
        return write_fields(head.headers.fields, [(":status", str(head.status))])
    authority = head.authority or head.headers.get("host") or ""
    first = [
        (":method", head.method),
        (":scheme", "https"),
        (":authority", _raw(authority)),
        (":path", _raw(head.target)),
    ]
    if "trailers" in head.headers.words("te"):
        first.append(("te", "trailers"))
    return write_fields(head.headers.fields, first, _HTTP1_ONLY | {"host"})


def write_fields(fields: Fields, first: Fields = (), omitted: Collection[str] = _HTTP1_ONLY) -> bytes:
    """Return a block of literals (RFC 7541 section 6.2.3), without the fields that are about an HTTP/1 connection."""
    kept = [(lower, value.strip(" \t")) for name, value in fields if (lower := name.lower()) not in omitted]
    lines = [f"{_NEVER_INDEXED}{_sized(name)}{_sized(value)}" for name, value in (*first, *kept)]
    return "".join(lines).encode("latin-1")


def _sized(text: str) -> str:
    return (chr(len(text)) if len(text) < 127 else encode_integer(len(text), 7).decode("latin-1")) + text


def _raw(text: str) -> str:
    return encode(text).decode("latin-1")


def _split(block: Block, known: Collection[bytes]) -> tuple[dict[bytes, bytes], Block]:
    """Return the pseudo-headers and the other fields, if they are as RFC 9113 sections 8.2.1 and 8.3 want them."""
    pseudo = {name: value for name, value in block if name in known}
    fields = block[len(pseudo) :]
    names, values = [name for name, _ in fields], b"".join([value for _, value in block])
    if not (all(names) and _NAMES.fullmatch(b"".join(names))) or len(values.translate(None, b"\0\r\n")) < len(values):
        raise BadMessage("a header is not one line of the form name: value, or a pseudo-header is out of place")
    return pseudo, fields


def _as_headers(fields: Block) -> Headers:
    headers = Headers([(name.decode("latin-1"), value.strip(b" \t").decode("latin-1")) for name, value in fields])
    _check_end_to_end(headers)
    return headers


def _check_end_to_end(headers: Headers) -> None:
    if headers.has_any(_HTTP1_ONLY) and (headers.has_any(_HTTP1_ONLY - {"te"}) or headers.words("te") != ["trailers"]):
        raise BadMessage("HTTP/2 has no headers that are about the connection")
