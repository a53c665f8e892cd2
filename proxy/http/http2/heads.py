"""Between HTTP/2's header blocks and heads.

A request is held to all that an HTTP/1 head is, since we or the origin's front end may turn it into one.
"""

import re
from collections.abc import Iterable

from egressgate.proxy.http.http1.heads import BadMessage, parse_fields, parse_length, parse_request_head
from egressgate.proxy.http.messages import HTTP_2, Fields, Headers, RequestHead, ResponseHead
from egressgate.proxy.policy.destination import Malformed, recordable_host
from egressgate.proxy.policy.targets import decode, encode

type Block = list[tuple[bytes, bytes]]

_HTTP1_ONLY = frozenset(
    ("connection", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade", "http2-settings")
)
_LINE_BREAK = re.compile(rb"[\r\n]")


def read_request(block: Iterable[tuple[bytes, bytes]], *, has_body: bool) -> RequestHead:
    pseudo, fields = _split(block)
    method, path, authority = (pseudo.get(name, b"") for name in (b":method", b":path", b":authority"))
    if pseudo.get(b":scheme") != b"https" or not (path.startswith(b"/") or path == b"*") or b":protocol" in pseudo:
        raise Malformed("an HTTP/2 request has the scheme https and a path", recordable_host(decode(path)))
    head = parse_request_head(_as_lines([b"%s %s HTTP/1.1" % (method, path), *map(b":".join, fields)]))
    if head.length is None or (head.length and not has_body):
        raise Malformed("Content-Length is not the length of the body")
    if has_body and "content-length" not in head.headers:
        head.length = None
    head.has_body, head.version, head.authority = has_body, HTTP_2, decode(authority)
    return head


def read_response(block: Iterable[tuple[bytes, bytes]], method: str, *, has_body: bool) -> ResponseHead:
    pseudo, fields = _split(block)
    if not re.fullmatch(rb"[1-9][0-9]{2}", status := pseudo.get(b":status", b"")) or status == b"101":
        raise BadMessage("the status is not valid")
    headers = Headers(as_fields(fields))
    if method == "HEAD" or status in (b"204", b"304") or int(status) < 200:
        return ResponseHead(int(status), headers, 0, False, version=HTTP_2)
    lengths = set(headers.get_all("content-length"))
    text = lengths.pop() if len(lengths) == 1 else ""
    length = parse_length(text) if text.isascii() and text.isdigit() else None
    if length and not has_body:
        raise BadMessage("the body is shorter than its Content-Length")
    return ResponseHead(int(status), headers, length if has_body else 0, has_body, version=HTTP_2)


def read_trailers(block: Iterable[tuple[bytes, bytes]]) -> Fields:
    """Read a client's trailers."""
    try:
        return parse_fields(_as_lines([b":".join(field) for field in block]))
    except BadMessage as error:
        raise Malformed(str(error)) from None


def as_fields(block: Iterable[tuple[bytes, bytes]]) -> Fields:
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in block]


def write_head(head: RequestHead | ResponseHead) -> Block:
    if isinstance(head, ResponseHead):
        return [(b":status", b"%d" % head.status), *write_fields(head.headers.fields)]
    authority = head.authority or head.headers.get("host") or ""
    pseudo = {":method": head.method, ":scheme": "https", ":authority": authority, ":path": head.target}
    for_one_hop = set(head.headers.words("connection")) - {"content-length"}
    fields = list(head.headers.without({"host", "te", *for_one_hop}).fields)
    fields += [("te", "trailers")] if "trailers" in head.headers.words("te") else []
    return [*((name.encode(), encode(value)) for name, value in pseudo.items()), *write_fields(fields)]


def write_fields(fields: Fields) -> Block:
    named = ((name.lower(), value) for name, value in fields)
    return [(name.encode(), value.encode("latin-1")) for name, value in named if name not in _HTTP1_ONLY]


def _split(block: Iterable[tuple[bytes, bytes]]) -> tuple[dict[bytes, bytes], Block]:
    every = [(name, value) for name, value in block]
    pseudo = {name: value for name, value in every if name.startswith(b":")}
    return pseudo, every[len(pseudo) :]


def _as_lines(lines: list[bytes]) -> bytes:
    if _LINE_BREAK.search(b"".join(lines)):
        raise Malformed("a header is not one line of the form Name: value")
    return b"\r\n".join([*lines, b"", b""])
