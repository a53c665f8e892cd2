"""Reading HTTP/1 breaks nothing: events, interim responses, trailers and WebSockets."""

import http.client
import ssl
import threading
import time
from contextlib import nullcontext

import pytest

from tests.behaviour.test_carrying import FLAT, MiB, send_until_blocked
from tests.lab import wire
from tests.lab.origins import echo, pattern
from tests.lab.routes import HOST, Route

pytestmark = pytest.mark.also("mitmdump")

EVENTS = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n"
UPGRADE = ("Upgrade: websocket", "Connection: Upgrade", "Sec-WebSocket-Version: 13")
SWITCHED = b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n"


def response_on(sock):
    response = http.client.HTTPResponse(sock)
    response.begin()
    return response


def test_one_event_arrives_at_once_and_the_stream_stays_open(start, tcp, route):
    go_on = threading.Event()

    def talk(sock):
        wire.read_head(sock)
        sock.sendall(EVENTS + CHUNKED + b"9\r\ndata: 1\n\n\r\n")
        go_on.wait(60)
        sock.sendall(b"9\r\ndata: 2\n\n\r\n0\r\n\r\n")

    origin = tcp(talk, tls=route.tls)
    with route.open(start([route.rule(origin)], head_timeout="0.5s"), origin) as sock:
        sock.sendall(route.request(origin))
        response = response_on(sock)
        assert response.read(9) == b"data: 1\n\n"
        time.sleep(0.8)
        go_on.set()
        assert response.read() == b"data: 2\n\n"


@pytest.mark.parametrize("chunked", [True, False])
def test_a_long_stream_is_whole_though_its_origin_closes_on_the_last_byte(start, tcp, readable, chunked):
    events = [b"data: %d %s\n\n" % (number, b"x" * 2000) for number in range(4000)]

    def talk(sock):
        wire.read_head(sock)
        sock.sendall(EVENTS + (CHUNKED if chunked else b"\r\n"))
        for event in [*events, b""]:
            sock.sendall(b"%x\r\n%s\r\n" % (len(event), event) if chunked else event)

    origin = tcp(talk, tls=readable.tls)
    with readable.open(start([readable.rule(origin)]), origin) as sock:
        sock.sendall(readable.request(origin))
        time.sleep(0.3)
        assert response_on(sock).read() == b"".join(events)


@pytest.mark.parametrize("clean", [True, False])
def test_a_client_can_tell_whether_its_origin_ended_tls_properly(start, tcp, clean):
    def talk(sock):
        wire.read_head(sock)
        sock.sendall(EVENTS + b"\r\nall of it")
        if clean:
            sock.unwrap()

    route = Route("inspected")
    origin = tcp(talk, tls=route.tls)
    with route.open(start([route.rule(origin)]), origin) as sock:
        sock.suppress_ragged_eofs = False
        sock.sendall(route.request(origin))
        assert wire.read_head(sock)
        assert wire.read_exactly(sock, 9) == b"all of it"
        with nullcontext() if clean else pytest.raises(ssl.SSLEOFError):
            assert sock.recv(1) == b""


def test_interim_responses_neither_hang_nor_lose_the_final_one(start, tcp, readable):
    def talk(sock):
        wire.read_head(sock)
        sock.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = wire.read_exactly(sock, 4)
        sock.sendall(b"HTTP/1.1 102 Processing\r\n\r\nHTTP/1.1 103 Early Hints\r\nLi")
        time.sleep(0.05)
        sock.sendall(b"nk: </a.css>\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\n" + body)

    origin = tcp(talk, tls=readable.tls)
    with readable.open(start([readable.rule(origin)]), origin) as sock:
        for _ in range(2):
            head = readable.request(origin, "/", "POST", "Content-Length: 4", "Expect: 100-continue")
            assert wire.ask(sock, head).status == 100
            assert wire.ask(sock, b"body").status == 102
            assert wire.read_reply(sock).headers == {"link": "</a.css>"}
            assert wire.read_reply(sock).body == b"body"


def test_trailers_pass_both_ways_but_cannot_replace_the_head(start, tcp, readable):
    heard, ending = [], b"2\r\nok\r\n0\r\nX-Status: 0\r\n\r\n"

    def talk(sock):
        for _ in range(2):
            wire.read_head(sock)
            heard.append(wire.read_head(sock))
            sock.sendall(b"HTTP/1.1 200 OK\r\n" + CHUNKED + ending)

    origin = tcp(talk, tls=readable.tls)
    with readable.open(start([readable.rule(origin)]), origin) as sock:
        for _ in range(2):
            sock.sendall(readable.request(origin, "/", "POST", "Transfer-Encoding: chunked"))
            sock.sendall(b"2\r\nhi\r\n0\r\nX-Sum: 7\r\nhost: other.test\r\nX_HTTP_Method: DELETE\r\n\r\n")
            assert (wire.read_reply(sock).status, wire.read_head(sock)) == (200, ending)
    assert heard == [b"2\r\nhi\r\n0\r\nX-Sum: 7\r\n\r\n"] * 2


def test_trailers_without_end_are_not_kept(start, tcp):
    def talk(sock):
        wire.read_head(sock)
        sock.sendall(b"HTTP/1.1 200 OK\r\n" + CHUNKED + b"0\r\nX: " + b"x" * 64 * MiB)

    route, origin = Route("plain"), tcp(talk)
    proxy = start([route.rule(origin)])
    before = proxy.peak_memory()
    with proxy.dial() as sock:
        sock.sendall(route.request(origin))
        assert len(wire.read_to_end(sock)) < 1000
    assert (proxy.record("close")["reason"], proxy.peak_memory() - before < FLAT) == ("origin_error", True)


def websocket(talk):
    return lambda sock: wire.read_head(sock) and (sock.sendall(SWITCHED), talk(sock))


@pytest.mark.parametrize("scheme", ["http", "ws"])
def test_a_websocket_echoes_as_a_proxied_get(start, tcp, scheme):
    origin = tcp(websocket(echo))
    with start([Route("plain").rule(origin)]).dial() as sock:
        assert wire.ask(sock, wire.request(f"{scheme}://{HOST}:{origin.port}/", HOST, "GET", *UPGRADE)).status == 101
        assert wire.echoes(sock)


@pytest.mark.parametrize("name", ["plain in CONNECT", "inspected"])
def test_one_huge_websocket_message_is_neither_assembled_nor_kept(start, tcp, name):
    size, route = 64 * MiB, Route(name)

    def talk(sock):
        sock.sendall(b"\x82\x7f" + size.to_bytes(8))
        for chunk in pattern(size):
            sock.sendall(chunk)
        time.sleep(30)

    origin = tcp(websocket(talk), tls=route.tls)
    proxy = start([route.rule(origin)])
    before = proxy.peak_memory()
    with route.open(proxy, origin) as sock:
        assert wire.ask(sock, route.request(origin, "/", "GET", *UPGRADE)).status == 101
        time.sleep(0.5)
        assert wire.read_exactly(sock, 10 + size)[10:] == b"".join(pattern(size))
        assert send_until_blocked(sock, 256 * MiB) < 128 * MiB  # The kernel has buffers of its own on each hop.
    assert proxy.peak_memory() - before < FLAT
