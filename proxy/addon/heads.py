"""From the lines of a request's head to mitmproxy's `Request`, with the target read by our one normaliser."""

import re
import time

from mitmproxy import http

from proxy.policy.destination import Malformed, recordable_host
from proxy.policy.request import encode, parse_request_line, parse_url

# No folded lines, and no control character that an origin might take for the end of one.
_HEADER = re.compile(rb"([!#$%&'*+.^_`|~0-9A-Za-z-]+):([^\x00-\x08\x0a-\x1f\x7f]*)")


def read_request(lines: list[bytes], *, in_tunnel: bool) -> http.Request:
    line = parse_request_line(lines[0])
    if line.method.upper() == "CONNECT":
        raise Malformed(
            "CONNECT, in capitals, must be the first request on its connection", recordable_host(line.target)
        )
    host, port, scheme, authority, path = "", 0, "", "", line.target
    if not (in_tunnel and (path.startswith("/") or path == "*")):
        url = parse_url(line.target)
        host, port, scheme, path = str(url.destination.host), url.destination.port, url.scheme, url.path
        authority = str(url.destination)
    matches = [_HEADER.fullmatch(header) for header in lines[1:]]
    headers = http.Headers([(match[1], match[2].strip(b" \t")) for match in matches if match])
    if not all(matches):
        raise Malformed("a header is not one line of the form Name: value", host)
    if len(headers.get_all("Host")) > 1:
        raise Malformed("the request has more than one Host header", host)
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
