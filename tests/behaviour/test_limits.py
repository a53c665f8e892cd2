import time
from contextlib import suppress

import pytest

from egressgate.proxy.listeners.preface import ACCESS_DENIED
from egressgate.proxy.server.settings import Settings
from tests.lab import wire
from tests.lab.origins import echo
from tests.lab.process import rule
from tests.lab.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.also("mitmdump", long=True)]


def trickle(sock, data, until):
    """One byte at a time, never silent for long."""
    with suppress(OSError):
        for byte in data:
            if until():
                return
            sock.sendall(bytes([byte]))
            time.sleep(0.05)


def test_a_head_over_the_limit_is_refused_whether_or_not_it_ends(start, web, readable):
    origin = web(tls=readable.tls)
    proxy = start([readable.rule(origin)], max_head="4KiB", head_timeout="10m")
    large = readable.request(origin, "/bad", "GET", "X: " + "x" * 4096)
    for head in (large, large[:-4], readable.request(origin, "/" + "x" * 5000)):
        with readable.open(proxy, origin) as sock:
            assert wire.ask(sock, readable.request(origin, "/", "GET", "X: " + "x" * 3900)).status == 200
            reply = wire.ask(sock, head)
        assert reply.outcome == (400, "head_too_large")
        assert "--max-head" in reply.json["detail"]
    assert [seen.path for seen in origin.requests] == ["/"] * 3


def test_a_chunk_size_line_has_the_same_limit(start, web, readable):
    origin = web(tls=readable.tls)
    proxy = start([readable.rule(origin)], max_head="4KiB")
    with readable.open(proxy, origin) as sock:
        head = readable.request(origin, "/", "POST", "Transfer-Encoding: chunked")
        assert wire.ask(sock, head + b"1;" + b"x" * 5000).outcome == (400, "head_too_large")


def test_connect_and_its_hello_have_limits(start, tcp):
    origin = tcp()
    proxy = start([rule("allowed.test", origin.port)], max_head="4KiB", max_client_hello="200", head_timeout="10m")
    large = wire.request(f"allowed.test:{origin.port}", None, "CONNECT", "X: " + "x" * 4096)
    assert proxy.ask(large).outcome == (400, "head_too_large")
    assert proxy.record(reason="head_too_large", host="allowed.test")
    assert origin.connections == 0
    with proxy.tunnel("allowed.test", origin.port) as sock:
        sock.sendall(wire.client_hello("allowed.test"))
        assert wire.read_to_end(sock) == ACCESS_DENIED
    assert "--max-client-hello" in proxy.records()[-1]["detail"]
    eventually(lambda: origin.finished)
    assert origin.heard == b""


def test_trickling_does_not_stretch_the_time_for_a_head(start, web, readable):
    origin = web(tls=readable.tls)
    proxy = start([readable.rule(origin)], head_timeout="1s")
    with readable.open(proxy, origin) as sock:
        assert wire.ask(sock, readable.request(origin)).status == 200
        time.sleep(1.3)  # The pause between requests is idleness, which has its own limit.
        assert wire.ask(sock, readable.request(origin)).status == 200
        trickle(sock, readable.request(origin, "/" + "x" * 150), lambda: proxy.records(reason="head_timeout"))
        assert wire.read_reply(sock).outcome == (400, "head_timeout")
    assert len(origin.requests) == 2


def test_connect_the_hello_and_the_handshake_must_each_come_in_time(start, tcp):
    origin = tcp()
    proxy = start([rule("allowed.test", origin.port), rule("read.test", origin.port, inspect=True)], head_timeout="1s")
    silent, slow = proxy.dial(), proxy.dial()
    no_hello, half_hello = proxy.tunnel("allowed.test", origin.port), proxy.tunnel("allowed.test", origin.port)
    no_handshake = proxy.tunnel("read.test", origin.port)
    half_hello.sendall(wire.client_hello("allowed.test")[:100])
    no_handshake.sendall(wire.client_hello("read.test"))
    connect = wire.request(f"allowed.test:{origin.port}", None, "CONNECT", "X: " + "x" * 150)
    trickle(slow, connect, lambda: len(proxy.records(reason="head_timeout")) == 5)
    for sock in (silent, slow, no_hello, half_hello, no_handshake):
        with sock:
            wire.read_to_end(sock)
    assert len(proxy.records(reason="head_timeout")) == 5
    assert origin.heard == b""


def test_only_a_connection_that_is_silent_both_ways_is_idle(start, tcp, web):
    origin, site = tcp(echo), web()
    proxy = start([rule("allowed.test", origin.port, protocol="tcp"), rule("site.test", site.port)], idle_timeout="2s")
    with proxy.tunnel("allowed.test", origin.port) as idle, proxy.tunnel("allowed.test", origin.port) as busy:
        with proxy.tunnel("site.test", site.port) as resting:
            wire.ask(resting, wire.request("/", "site.test"))
            trickle(busy, b"x" * 300, lambda: len(proxy.records("close", reason="idle_timeout")) == 2)
            assert wire.read_to_end(idle) == wire.read_to_end(resting) == b""
        assert len(proxy.records("close")) == 2
    assert Settings().idle_timeout > 10 * 60


def test_connections_are_limited_per_client_and_in_all(start, tcp, cleanup):
    origin = tcp(echo)
    proxy = start([rule("allowed.test", origin.port, protocol="tcp")], max_client_connections=2, max_connections=3)

    def connect(source):
        sock = cleanup.enter_context(proxy.dial(source))
        return sock, wire.ask(sock, wire.request(f"allowed.test:{origin.port}", None, "CONNECT"))

    (first, _), _, (_, third) = (connect("127.0.0.2") for _ in range(3))
    assert third.outcome == (429, "too_many_connections")
    assert connect("127.0.0.3")[1].status == 200
    assert "--max-connections" in connect("127.0.0.4")[1].json["detail"]
    eventually(lambda: origin.connections >= 3)
    assert origin.connections == 3
    first.close()
    proxy.record("close")
    assert connect("127.0.0.2")[1].status == 200
