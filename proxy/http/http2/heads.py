"""Between HTTP/2's header blocks and heads.

A request is held to all that an HTTP/1 head is, since we or the origin's front end may turn it into one.
"""

import re
from collections.abc import Collection, Iterable

from egressgate.proxy.http.http1.heads import BadMessage, parse_length, parse_request_head
from egressgate.proxy.http.messages import HTTP_2, Fields, Headers, Request, Response
from egressgate.proxy.policy.destination import Malformed, recordable_host
from egressgate.proxy.policy.targets import decode, encode

type Block = list[tuple[bytes, bytes]]

_HTTP1_ONLY = frozenset(
    ("connection", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade", "http2-settings")
)
_OF_A_REQUEST = (b":method", b":scheme", b":authority", b":path")
_NAME = re.compile(rb"[!#$%&'*+.^_`|~0-9a-z-]+")
_CONTROL = re.compile(rb"[\0\r\n]")


def read_request(block: Iterable[tuple[bytes, bytes]], *, has_body: bool) -> Request:
    """Raise `Malformed`, which concerns only its own stream."""
    try:
        pseudo, fields = _split(block, _OF_A_REQUEST)
    except BadMessage as error:
        raise Malformed(str(error)) from None
    method, path, authority = (pseudo.get(name, b"") for name in (b":method", b":path", b":authority"))
    if pseudo.get(b":scheme") != b"https" or not (path.startswith(b"/") or path == b"*"):
        raise Malformed("an HTTP/2 request has the scheme https and a path", recordable_host(decode(path)))
    head = parse_request_head(b"\r\n".join([b"%s %s HTTP/1.1" % (method, path), *map(b":".join, fields), b"\r\n"]))
    if head.length is None or (head.length and not has_body):
        raise Malformed("Content-Length is not the length of the body")
    if len({decode(authority), head.headers.get("host") or ""} - {""}) != 1:
        raise Malformed("an HTTP/2 request has an :authority, and no Host that differs from it")
    if has_body and "content-length" not in head.headers:
        head.length = None
    head.has_body, head.version, head.authority = has_body, HTTP_2, decode(authority)
    return head


def read_response(block: Iterable[tuple[bytes, bytes]], method: str, *, has_body: bool) -> Response:
    pseudo, fields = _split(block, (b":status",))
    if not re.fullmatch(rb"[1-9][0-9]{2}", status := pseudo.get(b":status", b"")) or status == b"101":
        raise BadMessage("the status is not valid")
    headers = Headers(_as_fields(fields))
    if method == "HEAD" or status in (b"204", b"304") or int(status) < 200:
        return Response(int(status), headers, 0, False, version=HTTP_2)
    lengths = set(headers.get_all("content-length"))
    text = lengths.pop() if len(lengths) == 1 else ""
    length = parse_length(text) if text.isascii() and text.isdigit() else None
    if length and not has_body:
        raise BadMessage("the body is shorter than its Content-Length")
    return Response(int(status), headers, length if has_body else 0, has_body, version=HTTP_2)


def read_trailers(block: Iterable[tuple[bytes, bytes]]) -> Fields:
    return _as_fields(_split(block, ())[1])


def _as_fields(block: Block) -> Fields:
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in block]


def write_head(head: Request | Response) -> Block:
    if isinstance(head, Response):
        return [(b":status", b"%d" % head.status), *write_fields(head.headers.fields)]
    authority = head.authority or head.headers.get("host") or ""
    pseudo = {":method": head.method, ":scheme": "https", ":authority": authority, ":path": head.target}
    for_one_hop = set(head.headers.words("connection"))
    fields = list(head.headers.without({"host", "te", *for_one_hop}).fields)
    fields += [("te", "trailers")] if "trailers" in head.headers.words("te") else []
    return [*((name.encode(), encode(value)) for name, value in pseudo.items()), *write_fields(fields)]


def write_fields(fields: Fields) -> Block:
    named = ((name.lower(), value) for name, value in fields)
    return [(name.encode(), value.encode("latin-1")) for name, value in named if name not in _HTTP1_ONLY]


def _split(block: Iterable[tuple[bytes, bytes]], known: Collection[bytes]) -> tuple[dict[bytes, bytes], Block]:
    """Return the pseudo-headers and the other fields, if they are as RFC 9113 section 8.2 wants them."""
    every = [(name, value) for name, value in block]
    pseudo = {name: value for name, value in every if name in known}
    fields = every[len(pseudo) :]
    if not all(_NAME.fullmatch(name) for name, _ in fields) or _CONTROL.search(b"".join([each for _, each in every])):
        raise BadMessage("a header is not one line of the form name: value, or a pseudo-header is out of place")
    if any(name.decode() in _HTTP1_ONLY or (name == b"te" and value != b"trailers") for name, value in fields):
        raise BadMessage("HTTP/2 has no headers that are about the connection")
    return pseudo, fields
