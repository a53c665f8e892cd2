"""Requests. What we pass on, a second parser must read as we did, or else refuse."""

import posixpath
import re
from urllib.parse import unquote, urlsplit

import h11
import hpack

from egressgate.proxy.http.http1.messages import parse_request_head, request_head
from egressgate.proxy.http.http2.heads import read_request, write_head
from egressgate.proxy.policy.destination import (
    Malformed,
    could_be_http,
    decode,
    encode,
    is_http,
    parse_host,
    parse_request_line,
    parse_url,
)
from egressgate.proxy.policy.request_rules import Ambiguous, HttpRequest, allows, parse_request_pattern
from tests.fuzz.target import taken, target

URL_WORDS = "http:// https:// wss:// @ : [ ] ? # \\ / ::1 :80 %2f"
HEAD_WORDS = URL_WORDS + " Host: CONNECT content-length transfer-encoding \u0663"
PATH_WORDS = "/ .. . %2e %2f %25 %5c %00 %u ; ? # * ** @a%2f ?_method=PUT \uff0e \uff0f \u2025"
_ENDS_EARLY = re.compile(rb"\n\r?(\n|\Z)|\r\Z")
_PLAIN_HEADER = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+:[^\x00-\x08\x0a-\x1f\x7f]*")
_PUBLIC = [parse_request_pattern("GET /public/**")]


@target("GET / HTTP/1.1", "CONNECT a.test:443 HTTP/1.0", "M-SEARCH http://a.test/?q HTTP/1.1", words=HEAD_WORDS)
def request_line(data):
    if not (line := taken(parse_request_line, data, refusal=Malformed)):
        return False
    assert [encode(part) for part in (line.method, line.target, line.version)] == data.split()
    assert is_http(data + b"\r\n")
    assert all(could_be_http(data[:end]) for end in range(min(len(data), 64))), "it would be refused if it trickled"
    return True


@target("http://a.test/x?y#z", "HTTPS://A.test.:8443", "ws://[2001:db8::1]?q", "http://192.0.2.1/", words=URL_WORDS)
def url(data):
    if not (ours := taken(parse_url, decode(data), refusal=Malformed)):
        return False
    assert ours.path.startswith("/")
    assert parse_url(f"{ours.scheme}://{ours.destination}{ours.path}") == ours
    if data.isascii() and (theirs := taken(_host_and_port, data.decode(), refusal=ValueError)):
        assert parse_host(theirs[0]) == ours.destination.host
        assert theirs[1] in (None, ours.destination.port)
    return True


def _host_and_port(text):
    parts = urlsplit(text)
    return parts.hostname and (parts.hostname, parts.port)


@target(
    "GET http://a.test/x HTTP/1.1\r\nHost: a.test\r\nAccept:\t*/* ",
    "POST /x?y HTTP/1.1\r\nHost: [::1]:80\r\nContent-Length: 3",
    "OPTIONS * HTTP/1.0",
    words=HEAD_WORDS,
)
def http1_head(data):
    if _ENDS_EARLY.search(data) or not (head := taken(parse_request_head, data + b"\r\n\r\n", refusal=Malformed)):
        return False
    lines = [line.removesuffix(b"\r") for line in data.split(b"\n")[1:]]
    assert all(map(_PLAIN_HEADER.fullmatch, lines)), "a folded line or a control character got through"
    assert len(head.headers.fields) == len(lines)
    assert not head.url or parse_host(str(head.url.destination.host)) == head.url.destination.host
    _check_as_forwarded(head)
    return True


@target(
    ":method GET\n:scheme https\n:authority a.test\n:path /x?y\naccept */*",
    ":method POST\n:scheme https\n:path /\nhost a.test\ncontent-length 3\nte trailers",
    words=HEAD_WORDS + " :method :path :protocol",
)
def http2_head(data):
    """A field to a line."""
    fields = [line.partition(b" ")[::2] for line in data.split(b"\n")]
    if not (head := taken(read_request, fields, has_body=True, refusal=Malformed)):
        return False
    changed = (b":authority", b"host", b"te", b"http2-settings")
    written = hpack.Decoder(2**24).decode(write_head(head), raw=True)
    assert sorted(field for field in written if field[0] not in changed) == sorted(
        field for field in fields if field[0] not in changed
    )
    assert all(value.isdigit() for name, value in fields if name == b"content-length")
    _check_as_forwarded(head)
    return True


def _check_as_forwarded(head):
    written, origin = request_head(head), h11.Connection(h11.SERVER)
    assert written.count(b"\n") == written.count(b"\r") == written.count(b"\r\n")
    origin.receive_data(written)
    if seen := taken(origin.next_event, refusal=h11.RemoteProtocolError):
        assert (seen.method, seen.target) == (encode(head.method), encode(head.target))
        names = {name.lower().encode() for name, _ in head.headers.fields}
        assert {name for name, _ in seen.headers} == names | ({b"transfer-encoding"} if head.length is None else set())
        assert origin.trailing_data[0] == b""


@target("/public/a/b.txt?x=1", "/public/@scope%2Fname", "/public/a;v=1//%2541", words=PATH_WORDS + " /public")
def call_path(data):
    call = HttpRequest("GET", decode(data))
    if not (readings := taken(call.readings, refusal=Ambiguous)) or not allows(_PUBLIC, readings):
        return False
    path = call.path
    for _ in range(4):  # However often an origin decodes, and whatever it strips, it stays in the folder.
        for text in (path, re.sub(r";[^/]*", "", path), path.replace("\\", "/"), re.split(r"[?#\0]", path)[0]):
            assert posixpath.normpath(text).lstrip("/").split("/")[0] == "public"
        path = unquote(path)
    return True


@target("GET /repos/acme/**", "get|Post /a/*.json", "* /@scope%2Fname/", words=PATH_WORDS)
def call_pattern(data):
    if not (parsed := taken(parse_request_pattern, decode(data), refusal=ValueError)):
        return False
    assert parsed.covers(next(iter(parsed.methods), "GET"), parsed.segments), "it does not match its own path"
    assert not {".", ".."} & set(parsed.segments)
    return True
