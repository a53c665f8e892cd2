"""An origin that ignores a request's body, as Python's own server does, never runs that body as a request."""

import time
from contextlib import closing, suppress

import pytest

from tests.behaviour.test_requests import INSPECTED, with_secrets
from tests.lab import endpoints, wire
from tests.lab.origins import Handler
from tests.lab.routes import HOST
from tests.lab.waiting import eventually

pytestmark = pytest.mark.also("mitmdump")

WHOLE = f"POST /admin HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode()
OPEN = b"POST /admin HTTP/1.1\r\nX-Swallow: "
"""The next request's head completes this one, and brings the secret."""
BODIES = [WHOLE, OPEN, b" \t" + WHOLE, WHOLE.replace(b" ", b"\xa0", 1), b" " * 300 + WHOLE, b"GET /admin\r\n\r\n"]
UPLOADS, OTHERS = ["POST", "PUT", "PATCH"], ["DELETE", "OPTIONS", "HEAD", "PROPFIND"]


class Ignoring(Handler):
    def do_GET(self):
        self.answer(b"")

    do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = do_HEAD = do_PROPFIND = do_GET


@pytest.fixture
def origin(web):
    return web(handler=Ignoring, tls=INSPECTED.tls)


@pytest.fixture
def proxy(prepare, origin):
    return with_secrets(prepare, [INSPECTED.rule(origin, credential={"secret": "key"})], {"key": {"env": "THE_KEY"}})


def paths_seen(origin):
    eventually(lambda: origin.finished == origin.connections)
    paths = [seen.path for seen in origin.requests]
    origin.requests.clear()
    return paths


def send(proxy, origin, method, pieces, *headers, pause=0.0):
    """Send a request in pieces, and then another on the same connection. Return the first one's status."""
    length = f"Content-Length: {sum(map(len, pieces))}"
    with INSPECTED.open(proxy, origin) as sock:
        with suppress(OSError):
            for piece in (INSPECTED.request(origin, "/item", method, length, *headers), *pieces):
                sock.sendall(piece)
                time.sleep(pause)
        while (status := wire.read_reply(sock, body=False).status) == 100:
            pass
        with suppress(OSError):
            sock.sendall(INSPECTED.request(origin, "/next", "GET", "Connection: close"))
            wire.read_to_end(sock)
    return status


@pytest.mark.parametrize("method", [*UPLOADS, "GET"])
def test_an_upload_that_begins_like_a_request_is_the_last_on_its_connection(proxy, origin, method):
    ways = [([body], (), 0) for body in BODIES]
    ways += [([WHOLE[:cut], WHOLE[cut:]], (), 0.01) for cut in (1, 4, 5)]
    ways += [([WHOLE], (), 0.15), ([WHOLE], ["Expect: 100-continue"], 0), ([WHOLE], ["Connection: keep-alive"], 0)]
    for pieces, headers, pause in ways:
        assert send(proxy, origin, method, pieces, *headers, pause=pause) == 200
        assert paths_seen(origin) in (["/item", "/next"], ["/item"]), (pieces, headers)


@pytest.mark.parametrize("method", OTHERS)
def test_another_method_with_such_a_body_is_refused(proxy, origin, method):
    ways = [([body], (), 0) for body in BODIES]
    ways += [([WHOLE[:2], WHOLE[2:5], WHOLE[5:]], (), 0.06), ([WHOLE], ["Expect: 100-continue"], 0)]
    for pieces, headers, pause in ways:
        assert send(proxy, origin, method, pieces, *headers, pause=pause) == 403
    with closing(endpoints.connect(origin, "2", proxy)) as client:  # Without a length, this would go on in chunks.
        client.begin()
        client.head(endpoints.request_head("/item", method))
        client.data(WHOLE)
        assert client.until().status == 403
    assert paths_seen(origin) == []
    assert len(proxy.records(verdict="deny", reason="ambiguous_request")) == len(ways) + 1


@pytest.mark.parametrize("method", OTHERS)
def test_another_method_with_an_ordinary_body_passes_and_ends_only_the_origins_connection(proxy, origin, method):
    for body in (b'{"ids": [1, 2]}', b"scrollid", b"{ / HTTP/1.1\r\n\r\n" + WHOLE):
        assert send(proxy, origin, method, [body]) == 200
        assert [seen.headers["Connection"] for seen in origin.requests] == ["close", "close"]
        assert paths_seen(origin) == ["/item", "/next"]


def test_ordinary_uploads_share_one_connection_and_an_origins_closing_is_not_the_clients(start, tcp):
    heard = []

    def talk(sock):
        with suppress(AssertionError):
            while head := wire.read_head(sock):
                heard.append(wire.read_exactly(sock, int(head.partition(b"Length: ")[2].split()[0])))
                closing = b"Connection: close\r\n" * (b"Connection: close" in head)
                sock.sendall(b"HTTP/1.1 204 No Content\r\n%s\r\n" % closing)

    origin = tcp(talk, tls=INSPECTED.tls)
    bodies = [b'{"a": "b c"}', b"a=b+c", b"--boundary\r\nName: a", b"\x1f\x8b\x08 \0", b"0014command=ls-refs\n", b"hi"]
    with INSPECTED.open(start([INSPECTED.rule(origin)]), origin) as sock:
        for body in (*bodies, WHOLE, b"{}"):
            reply = wire.ask(sock, INSPECTED.request(origin, "/", "POST", f"Content-Length: {len(body)}") + body)
            assert (reply.status, reply.headers) == (204, {})
    assert (heard, origin.connections) == ([*bodies, WHOLE, b"{}"], 2)
