"""Allowed traffic is left alone: it streams, half-closes and arrives whole."""

import socket
import struct
import threading
import time
from contextlib import suppress

import pytest

from tests.lab import wire
from tests.lab.origins import digest_of, echo, pattern, server_context
from tests.lab.process import rule
from tests.lab.routes import Route
from tests.lab.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.also("mitmdump", long=True)]

MiB = 2**20
FLAT = 24 * MiB
NO_PIPES = "import os; os.pipe2 = lambda flags: os.close(-1)"  # As if no descriptor were left for one.


def slowly(sock, size):
    """`size` bytes, from a reader that stalls long enough for any buffer to fill, and dawdles all the way."""
    time.sleep(1.5)
    for start in range(0, size, 16 * MiB):
        yield wire.read_exactly(sock, min(16 * MiB, size - start))
        time.sleep(0.02)


def send_until_blocked(sock, most):
    sent = 0
    sock.settimeout(1.5)
    with suppress(OSError):
        while sent < most:
            sent += sock.send(b"x" * 2**14)
    return sent


@pytest.mark.parametrize("name", ["tunnelled", "inspected"])
@pytest.mark.parametrize("size", [128 * MiB, pytest.param(1024 * MiB, marks=pytest.mark.long)])
def test_a_download_reaches_a_slow_reader_intact_in_flat_memory(start, web, name, size):
    route = Route(name)
    origin = web(tls=route.tls)
    proxy = start([route.rule(origin)])
    with route.open(proxy, origin) as sock:
        wire.ask(sock, route.request(origin))
        before = proxy.peak_memory()
        sock.sendall(route.request(origin, f"/bytes?n={size}"))
        wire.read_reply(sock, body=False)
        assert digest_of(slowly(sock, size)) == digest_of(pattern(size))
    assert proxy.peak_memory() - before < FLAT
    assert proxy.record("close")["bytes_down"] > size


def test_an_upload_reaches_a_slow_origin_intact_in_flat_memory(start, tcp, route):
    size, digests = 128 * MiB, []
    origin = tcp(lambda sock: wire.read_head(sock) and digests.append(digest_of(slowly(sock, size))), tls=route.tls)
    proxy = start([route.rule(origin)])
    with route.open(proxy, origin) as sock:
        before = proxy.peak_memory()
        sock.sendall(route.request(origin, "/", "POST", f"Content-Length: {size}"))
        for chunk in pattern(size):
            sock.sendall(chunk)
        assert eventually(lambda: digests) == [digest_of(pattern(size))]
    assert proxy.peak_memory() - before < FLAT


def test_a_response_streams_before_it_is_complete(start, web, route):
    origin = web(tls=route.tls)
    proxy = start([route.rule(origin)])
    with route.open(proxy, origin) as sock:
        sock.sendall(route.request(origin, "/held"))
        wire.read_reply(sock, body=False)
        assert wire.read_exactly(sock, 5) == b"first"
        origin.release.set()
        assert wire.read_exactly(sock, 6) == b"second"


def test_both_ways_stream_at_once(start, tcp):
    route, size = Route("plain"), 64 * MiB

    def mirror(sock):
        wire.read_head(sock)
        sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size)
        echo(sock)

    origin = tcp(mirror)
    proxy = start([route.rule(origin)])
    with route.open(proxy, origin) as sock:
        sock.sendall(route.request(origin, "/", "POST", f"Content-Length: {size}"))
        threading.Thread(target=lambda: [sock.sendall(chunk) for chunk in pattern(size)], daemon=True).start()
        wire.read_reply(sock, body=False)
        assert digest_of(slowly(sock, size)) == digest_of(pattern(size))


def test_a_request_arrives_as_sent_but_for_what_was_meant_for_the_proxy(start, web, readable):
    origin = web(tls=readable.tls)
    proxy = start([readable.rule(origin)])
    headers = ("Transfer-Encoding: chunked", "Expect: 100-continue", proxy.login("agent"), "X-Mine: a:b")
    with readable.open(proxy, origin) as sock:
        assert wire.ask(sock, b"\r\n" + readable.request(origin, "/a%2Fb/../c;d?e=f", "POST", *headers)).status == 100
        assert wire.ask(sock, b"3\r\nabc\r\n0\r\n\r\n").json == {"size": 3, "digest": digest_of([b"abc"])}
    (seen,) = origin.requests
    assert (seen.path, seen.headers.keys()) == ("/a%2Fb/../c;d?e=f", ["Host", "Transfer-Encoding", "Expect", "X-Mine"])


@pytest.mark.parametrize("prelude", ["", NO_PIPES], ids=["splice", "copy"])
def test_a_client_that_half_closes_gets_its_whole_reply(start, tcp, prelude):
    origin = tcp(lambda sock: sock.sendall(wire.read_to_end(sock) * MiB))
    proxy = start([rule("allowed.test", origin.port, protocol="tcp")], prelude=prelude)
    proxy.connect(f"allowed.test:{origin.port}")  # The resolver opens its socket now.
    proxy.record("close")
    before = proxy.sockets()
    with proxy.tunnel("allowed.test", origin.port) as sock:
        sock.sendall(b"12345678")
        sock.shutdown(socket.SHUT_WR)
        time.sleep(0.2)
        assert wire.read_to_end(sock) == b"12345678" * MiB
        assert proxy.record("close", reason="done", bytes_up=8, bytes_down=8 * MiB)
        eventually(lambda: proxy.sockets() <= before)


@pytest.mark.parametrize("name", ["plain", "plain in CONNECT"])
def test_an_http_client_that_half_closes_gets_its_whole_reply(start, web, name):
    route, origin = Route(name), web()
    proxy = start([route.rule(origin)])
    with route.open(proxy, origin) as sock:
        sock.sendall(route.request(origin, f"/bytes?n={MiB}"))
        sock.shutdown(socket.SHUT_WR)
        assert wire.read_reply(sock).body == b"".join(pattern(MiB))
        assert wire.read_to_end(sock) == b""
        eventually(lambda: origin.finished == 1)
    assert proxy.record("close", reason="done")


def test_a_server_may_speak_first_and_half_close(start, tcp):
    heard = []

    def greet(sock):
        sock.sendall(b"220 ready\r\n")
        sock.shutdown(socket.SHUT_WR)
        heard.append(wire.read_to_end(sock))

    origin = tcp(greet)
    proxy = start([{"host": "mail.test", "port": origin.port, "resolves_to": ["127.0.0.1"]}], head_timeout="200ms")
    with proxy.tunnel("mail.test", origin.port) as sock:
        assert wire.read_to_end(sock) == b"220 ready\r\n"
        time.sleep(0.5)
        sock.sendall(b"x" * MiB)
    assert eventually(lambda: heard) == [b"x" * MiB]


def test_a_reset_is_passed_on_and_not_mistaken_for_the_end(start, tcp):
    def reset(sock):
        sock.recv(1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    origin = tcp(reset)
    proxy = start([rule("allowed.test", origin.port, protocol="tcp")])
    with proxy.tunnel("allowed.test", origin.port) as sock:
        sock.sendall(b"x")
        with pytest.raises(ConnectionResetError):
            sock.recv(1)
    assert proxy.record("close", reason="reset")


def test_bytes_left_over_from_one_tunnel_never_reach_another(start, tcp):
    loud, quiet = tcp(lambda sock: sock.sendall(b"A" * 64 * MiB)), tcp(echo)
    proxy = start([rule("allowed.test", origin.port, protocol="tcp") for origin in (loud, quiet)])
    for number in range(1, 4):
        with proxy.tunnel("allowed.test", loud.port):
            time.sleep(0.2)  # Every buffer and a pipe fill, and are then abandoned.
        eventually(lambda: len(proxy.records("close", port=loud.port)) == number)  # noqa: B023
        with proxy.tunnel("allowed.test", quiet.port) as sock:
            for _ in range(3):
                sock.sendall(b"B")
                assert sock.recv(100) == b"B"


def test_a_client_that_leaves_in_mid_download_frees_the_origin(start, web, route):
    origin = web(tls=route.tls)
    proxy = start([route.rule(origin)])
    with route.open(proxy, origin) as sock:
        sock.sendall(route.request(origin, f"/bytes?n={1024 * MiB}"))
        wire.read_reply(sock, body=False)
    assert proxy.record("close")["bytes_down"] < 64 * MiB
    eventually(lambda: origin.finished == 1 and proxy.metric("egress_open_connections") == 0)
    assert "Traceback" not in proxy.stop_and_read()


@pytest.mark.parametrize("framing", [f"Content-Length: {2**33}", "Transfer-Encoding: chunked"])
def test_a_refused_upload_gets_its_403_before_the_body(start, tcp, framing):
    origin = tcp()
    proxy = start([rule("allowed.test", origin.port)])
    before = proxy.peak_memory()
    for expect in ([], ["Expect: 100-continue"]):
        with proxy.dial() as sock:
            head = wire.request(f"http://denied.test:{origin.port}/", "denied.test", "POST", framing, *expect)
            assert wire.ask(sock, head).outcome == (403, "default_deny")
    with proxy.dial() as sock:  # A client that sends first and listens later still gets the answer.
        sock.sendall(head + b"4000000\r\n" + b"x" * 64 * MiB)
        assert wire.read_reply(sock).outcome == (403, "default_deny")
    assert proxy.peak_memory() - before < FLAT
    assert origin.connections == 0


def test_nothing_piles_up_while_a_request_waits(start, tcp, dns):
    stalled = tcp(lambda sock: time.sleep(30))
    dns.answers["slow.test"] = "silence"
    hosts = ("slow.test", "allowed.test")
    proxy = start([rule(host, stalled.port, inspect=True) for host in hosts], dns_timeout="1m", connect_timeout="1m")
    upload = ("POST", f"Content-Length: {2**33}")
    waits = {
        "for DNS": (proxy.dial(), wire.request(f"http://slow.test:{stalled.port}/", "slow.test", *upload)),
        "for TLS": (
            proxy.tls("allowed.test", stalled.port, inspected=True),
            wire.request("/", "allowed.test", *upload),
        ),
        "for a response": (proxy.tunnel("allowed.test", stalled.port), wire.request("/", "allowed.test")),
    }
    before = proxy.peak_memory()
    for wait, (sock, head) in waits.items():
        with sock:
            sock.sendall(head)
            assert send_until_blocked(sock, 128 * MiB) < 32 * MiB, wait
    assert proxy.peak_memory() - before < FLAT


def test_a_keep_alive_client_may_change_host_and_holds_one_origin_at_a_time(start, web):
    origin = web()
    proxy = start([rule("*.lab.test", origin.port)])
    with proxy.dial() as sock:
        for name in "abacab":
            assert (
                wire.ask(sock, wire.request(f"http://{name}.lab.test:{origin.port}/", f"{name}.lab.test")).status == 200
            )
        eventually(lambda: origin.connections - origin.finished == 1)
    assert [seen.headers["Host"][0] for seen in origin.requests] == list("abacab")
    eventually(lambda: [record["host"][0] for record in proxy.records("close")] == list("abacab"))


def test_an_origin_that_hangs_up_between_requests_is_dialled_again(start, tcp, dns, readable):
    def answer_once(sock):
        wire.read_head(sock)
        sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")

    origin, dns.ttl = tcp(answer_once, tls=readable.tls), 0
    proxy = start([readable.rule(origin)])
    with readable.open(proxy, origin) as sock:
        for _ in range(7):
            assert wire.ask(sock, readable.request(origin)).body == b"ok"
            eventually(lambda: origin.finished == origin.connections)
            time.sleep(0.1)
    assert (origin.connections, dns.lookups("allowed.test")) == (7, 1)


def test_an_origin_that_does_not_speak_http_is_a_502(start, tcp):
    origins = [
        tcp(lambda sock: wire.read_head(sock)),
        tcp(lambda sock: wire.read_head(sock) and sock.sendall(b"<script>nonsense\r\n\r\n")),
        tcp(lambda sock: wire.read_head(sock) and sock.sendall(b"HTTP/1.1 200 OK\r\nX: " + b"x" * 64 * MiB)),
    ]
    proxy = start([rule("allowed.test", origin.port) for origin in origins])
    before = proxy.peak_memory()
    for origin in origins:
        reply = proxy.get("allowed.test", origin.port)
        assert (reply.outcome, reply.json["verdict"]) == ((502, "origin_error"), "allow")
    assert proxy.peak_memory() - before < FLAT


def test_an_https_url_without_connect_is_fetched_over_verified_tls(start, web):
    good, impostor = web(tls=server_context("allowed.test")), web(tls=server_context("other.test"))
    proxy = start([rule("allowed.test", origin.port) for origin in (good, impostor)])
    assert proxy.ask(wire.request(f"https://allowed.test:{good.port}/", "allowed.test")).body == b"hello"
    assert proxy.ask(wire.request(f"https://allowed.test:{impostor.port}/", "allowed.test")).status == 502
    assert impostor.requests == []
