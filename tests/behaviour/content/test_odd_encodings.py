"""Bodies that are framed or encoded in an old or sloppy way arrive as they would with no proxy."""

import gzip
import json
import zlib

import pytest

from tests.lab import wire
from tests.lab.endpoints import HOST
from tests.lab.origins import server_context

TEXT = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/list"}).encode()
RAW = zlib.compress(TEXT, wbits=-zlib.MAX_WBITS)
RESPONSES = {
    "/bare": b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\n%s\n0\n\n" % (len(TEXT), TEXT),
    "/raw": b"HTTP/1.1 200 OK\r\nContent-Encoding: deflate\r\n\r\n" + RAW,
    "/old": b"HTTP/1.0 200 OK\r\nContent-Encoding: gzip\r\n\r\n" + gzip.compress(TEXT),
    "/old-events": b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\nContent-Encoding: deflate\r\n"
    b"Content-Length: %d\r\n\r\n%s" % (len(RAW), RAW),
}


@pytest.mark.parametrize("version", ["1.1", "2"])
def test_a_response_that_is_decoded_has_a_framing_that_its_version_allows(site, tcp, version):
    def talk(sock):
        sock.sendall(RESPONSES[wire.read_head(sock).split()[1].decode()])
        sock.unwrap()

    site.origin = tcp(talk, tls=server_context(HOST))
    proxy = site.start(mcp={}, requests=["GET /*"], secret="a-secret-value", credential={"secret": "key"})
    for path in RESPONSES:
        reply = site.send(path)
        assert (reply.status, reply.body, reply.ended) == (200, TEXT, True), path
        with proxy.tls(HOST, site.origin.port, inspected=True) as sock:
            sock.sendall(wire.request(path, HOST))
            head = wire.read_head(sock).lower()
        assert not (head.startswith(b"http/1.0") and b"chunked" in head), path


def test_a_request_in_raw_deflate_is_read(site):
    site.start(mcp={})
    assert (site.post("/mcp", RAW, ("content-encoding", "deflate")).status, site.seen[0].body) == (200, TEXT)
