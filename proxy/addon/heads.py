"""Between heads on the wire and mitmproxy's messages, with every target read by our one normaliser."""

import re
import time
from collections.abc import Iterable
from urllib.parse import quote

from mitmproxy import http

from egressgate.proxy.gate.refusal import http_answer
from egressgate.proxy.policy.decision import Decision
from egressgate.proxy.policy.destination import Malformed, parse_destination, recordable_host
from egressgate.proxy.policy.targets import decode, encode, parse_request_line, parse_url

# No folded lines, and no control character that an origin might take for the end of one.
_HEADER = re.compile(rb"([!#$%&'*+.^_`|~0-9A-Za-z-]+):([^\x00-\x08\x0a-\x1f\x7f]*)")
_GRPC_STATUS = {403: b"7", 407: b"16", 429: b"8", 502: b"14", 504: b"14"}
_GRPC_INTERNAL = b"13"

type Fields = list[tuple[bytes, bytes]]


def read_request(lines: list[bytes], *, in_tunnel: bool, direct: bool = False) -> http.Request:
    """A `direct` client takes the proxy for its origin, so only its Host header says where it wants to go."""
    line = parse_request_line(lines[0])
    if line.method.upper() == "CONNECT":
        raise Malformed(
            "CONNECT, in capitals, must be the first request on its connection", recordable_host(line.target)
        )
    host, port, scheme, authority, path = "", 0, "", "", line.target
    if not ((in_tunnel or direct) and (path.startswith("/") or path == "*")):
        url = parse_url(line.target)
        host, port, scheme, path = str(url.destination.host), url.destination.port, url.scheme, url.path
        authority = str(url.destination)
    matches = [_HEADER.fullmatch(header) for header in lines[1:]]
    headers = http.Headers([(match[1], match[2].strip(b" \t")) for match in matches if match])
    if not all(matches):
        raise Malformed("a header is not one line of the form Name: value", host)
    if len(headers.get_all("Host")) > 1:
        raise Malformed("the request has more than one Host header", host)
    if direct and not host:
        if "Host" not in headers:
            raise Malformed("the request has no Host header, and so names no destination")
        host, port, scheme = str(parse_destination(headers["Host"], 80).host), 80, "http"
    return http.Request(
        host=host,
        port=port,
        method=encode(line.method),
        scheme=encode(scheme),
        authority=encode(authority),
        path=encode(path),
        http_version=encode(line.version),
        headers=headers,
        content=None,
        trailers=None,
        timestamp_start=time.time(),
        timestamp_end=None,
    )


def read_h2_request(fields: Iterable[tuple[bytes, bytes]], *, has_body: bool) -> http.Request:
    """Held to all that an HTTP/1 head is, since the origin's front end may turn it into one."""
    pseudo, headers = _split(fields)
    method, path = pseudo.get(b":method", b""), pseudo.get(b":path", b"")
    if pseudo.get(b":scheme") != b"https" or not (path.startswith(b"/") or path == b"*"):
        raise Malformed("an HTTP/2 request has the scheme https and a path", recordable_host(decode(path)))
    request = read_request([b"%s %s HTTP/1.1" % (method, path), *map(b":".join, headers)], in_tunnel=True)
    lengths = [value for name, value in request.headers.fields if name.lower() == b"content-length"]
    if len(lengths) > 1 or not all(map(bytes.isdigit, lengths)) or (not has_body and lengths not in ([], [b"0"])):
        raise Malformed("Content-Length is not the length of the body")
    request.data.http_version, request.data.authority = b"HTTP/2.0", pseudo.get(b":authority", b"")
    request.data.content = None if has_body else b""
    return request


def read_h2_response(fields: Iterable[tuple[bytes, bytes]]) -> http.Response | None:
    pseudo, headers = _split(fields)
    if not re.fullmatch(rb"[2-9][0-9]{2}", status := pseudo.get(b":status", b"")):
        return None
    return http.Response(b"HTTP/2.0", int(status), b"", http.Headers(headers), None, None, time.time(), None)


def fields_of(message: http.Request | http.Response) -> Fields:
    if isinstance(message, http.Response):
        return [(b":status", b"%d" % message.status_code), *message.headers.fields]
    data = message.data
    pseudo = {b":method": data.method, b":scheme": data.scheme, b":authority": data.authority, b":path": data.path}
    return [*((name, value) for name, value in pseudo.items() if value), *message.headers.fields]


def refusal_in_h2(decision: Decision, *, grpc: bool) -> tuple[Fields, bytes]:
    """A gRPC client reads no body, and shows `grpc-message`."""
    status, phrase, headers, body = http_answer(decision)
    fields = {b":status": b"%d" % status} | {name.lower().encode(): value.encode() for name, value in headers.items()}
    if grpc:
        del fields[b"content-length"]
        fields[b"content-type"], fields[b"grpc-status"] = b"application/grpc", _GRPC_STATUS.get(status, _GRPC_INTERNAL)
        fields[b"grpc-message"] = quote(f"{phrase}. {decision.detail}", safe=" :()").encode()
    return list(fields.items()), b"" if grpc else body


def _split(fields: Iterable[tuple[bytes, bytes]]) -> tuple[dict[bytes, bytes], Fields]:
    every = [(name, value) for name, value in fields]
    pseudo = {name: value for name, value in every if name.startswith(b":")}
    return pseudo, every[len(pseudo) :]
