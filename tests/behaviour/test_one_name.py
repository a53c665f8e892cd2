"""The CONNECT target, the SNI and every Host agree, or nothing is forwarded."""

import socket
import ssl
import time

import pytest
import trustme

from egressgate.proxy.listeners.preface import ACCESS_DENIED
from tests.lab import wire
from tests.lab.origins import echo, server_context
from tests.lab.process import rule
from tests.lab.waiting import eventually

pytestmark = pytest.mark.also("mitmdump")

KINDS = {"web": {}, "tcp": {"protocol": "tcp"}, "inspected": {"inspect": True}}


def assert_heard_nothing(origin):
    eventually(lambda: origin.finished == origin.connections)
    assert origin.heard == b""


@pytest.mark.parametrize("kind", KINDS)
def test_a_hello_for_another_name_or_none_is_not_forwarded(start, tcp, kind):
    origin = tcp()
    proxy = start([rule("allowed.test", origin.port, **KINDS[kind]), rule("other.test", origin.port)])
    for name in ("other.test", "evil.test", "sub.allowed.test", None):
        with proxy.tunnel("allowed.test", origin.port) as sock:
            sock.sendall(wire.client_hello(name))
            assert wire.read_to_end(sock) == ACCESS_DENIED
        assert proxy.record(verdict="deny", reason="name_mismatch", host="allowed.test", presented=name or "")
    assert_heard_nothing(origin)


@pytest.mark.parametrize("kind", ["web", "tcp"])
def test_a_hello_is_checked_across_packets_and_records(start, tcp, kind):
    origin = tcp(echo)
    proxy = start([rule("allowed.test", origin.port, **KINDS[kind])])
    for name in ("ALLOWED.test.", "evil.test"):
        hello = wire.in_records(wire.client_hello(name)[5:], 7)
        with proxy.tunnel("allowed.test", origin.port) as sock:
            for piece in (hello[:1], hello[1:2], hello[2:6], hello[6:200], hello[200:]):
                sock.sendall(piece)
                time.sleep(0.02)
            expected = ACCESS_DENIED if name == "evil.test" else hello
            assert wire.read_exactly(sock, len(expected)) == expected


def test_a_hello_sent_along_with_connect_is_checked_too(start, tcp):
    origin = tcp()
    proxy = start([rule("allowed.test", origin.port)])
    connect = wire.request(f"allowed.test:{origin.port}", None, "CONNECT")
    with proxy.dial() as sock:
        assert wire.ask(sock, connect + wire.client_hello("evil.test")).status == 200
        assert wire.read_to_end(sock) == ACCESS_DENIED
    assert_heard_nothing(origin)
    with proxy.dial() as sock:
        sock.sendall(connect + (hello := wire.client_hello("allowed.test")))
        eventually(lambda: origin.heard == hello)


def test_an_address_takes_no_name(start, web):
    origin = web(tls=server_context("127.0.0.1", "evil.test"))
    proxy = start([{"host": "127.0.0.1", "port": origin.port, "protocol": "web"}])
    with pytest.raises(ssl.SSLError, match="ACCESS_DENIED"):
        proxy.tls("127.0.0.1", origin.port, sni="evil.test")
    with proxy.tls("127.0.0.1", origin.port) as sock:
        assert wire.ask(sock, wire.request("/", "127.0.0.1")).body == b"hello"


def test_a_web_tunnel_carries_nothing_else(start, tcp):
    origin = tcp()
    proxy = start([rule("allowed.test", origin.port)], head_timeout="10m")
    openings = {
        b"SSH-2.0-OpenSSH_9.2 Debian\r\n": "protocol_mismatch",
        b"\x00\x00\x00\x08\x04\xd2\x16\x2f": "protocol_mismatch",
        b"PRI * HTTP/2.0\r\n\r\n": "protocol_mismatch",
        b"\x80\x2e\x01\x00\x02": "protocol_mismatch",  # SSL 2, which has no SNI
        b"\x16\x03\x01\x00\x04\x02\x00\x00\x00": "malformed",
        wire.client_hello("allowed.test")[:50]: "malformed",
    }
    for data in openings:
        with proxy.tunnel("allowed.test", origin.port) as sock:
            sock.sendall(data)
            if openings[data] == "malformed":
                sock.shutdown(socket.SHUT_WR)
            wire.read_to_end(sock)
    assert [record["reason"] for record in proxy.records(verdict="deny", host="allowed.test")] == [*openings.values()]
    assert_heard_nothing(origin)


def test_a_forbidden_tunnel_is_refused_at_connect_whatever_follows(start, tcp):
    origin = tcp()
    proxy = start([rule("allowed.test", origin.port, protocol="tcp")])
    for data in (b"", b"\x00\x01 neither TLS nor HTTP", wire.client_hello("allowed.test")):
        connect = wire.request(f"forbidden.test:{origin.port}", f"allowed.test:{origin.port}", "CONNECT")
        assert proxy.ask(connect + data).outcome == (403, "default_deny")
    assert len(proxy.records(host="forbidden.test", reason="default_deny")) == 3
    assert origin.connections == 0


def test_the_url_and_the_host_header_must_both_be_allowed(start, tcp, dns):
    origin = tcp()
    proxy = start([rule("allowed.test", origin.port)])
    forbidden = proxy.ask(wire.request(f"http://forbidden.test:{origin.port}/", "allowed.test"))
    assert forbidden.outcome == (403, "default_deny")
    fronted = proxy.ask(wire.request(f"http://allowed.test:{origin.port}/", "forbidden.test"))
    assert (fronted.outcome, fronted.json["presented"]) == ((403, "name_mismatch"), "forbidden.test")
    assert (dns.questions, origin.connections) == ([], 0)


def test_every_request_on_a_connection_must_name_its_host(start, web, readable):
    origin = web(tls=readable.tls)
    proxy = start([readable.rule(origin)])
    tricks = [
        (readable.request(origin, "/bad", host="evil.test"), "name_mismatch"),
        (readable.request(origin, "/bad", host="allowed.test:1"), "name_mismatch"),
        (readable.request(origin, "/bad", host="allowed.test@evil.test"), "name_mismatch"),
        (readable.request(origin, "/bad", host="allowed.test, evil.test"), "name_mismatch"),
        (readable.request(origin, "/bad", "GET", "Host: evil.test"), "malformed"),
        (readable.request(origin, "/bad", "GET", "Host : evil.test"), "malformed"),
        (readable.request(origin, "/bad", "GET", "X: a\rHost: evil.test"), "malformed"),
        (readable.request(origin, "/bad", "GET", "X: a", " Host: evil.test"), "malformed"),
        (readable.request(origin, "/bad", "POST", "Content-Length: 5", "Transfer-Encoding: chunked"), "malformed"),
        (readable.request(origin, "/bad", "POST", "Content-Length: 5", "Content-Length: 6"), "malformed"),
        (wire.request("evil.test:443", "allowed.test", "CONNECT"), "malformed"),
        (
            wire.request(f"http://evil.test:{origin.port}/bad", "allowed.test"),
            "default_deny" if readable.name == "plain" else "name_mismatch",
        ),
    ]
    for trick, reason in tricks:
        with readable.open(proxy, origin) as sock:
            sock.sendall(readable.request(origin, host="ALLOWED.test.") + trick)
            assert wire.read_reply(sock).body == b"hello"
            assert wire.read_reply(sock).json["reason"] == reason, trick
            assert wire.read_to_end(sock) == b""
    assert [seen.path for seen in origin.requests] == ["/"] * len(tricks)
    assert len(proxy.records(verdict="deny")) == len(tricks)


def test_a_request_with_no_host_gets_the_right_one(start, web, readable):
    origin = web(tls=readable.tls)
    proxy = start([readable.rule(origin)])
    with readable.open(proxy, origin) as sock:
        assert wire.ask(sock, readable.request(origin, host="").replace(b"HTTP/1.1", b"HTTP/1.0")).body == b"hello"
    assert origin.requests[0].headers["Host"] == f"allowed.test:{origin.port}"


def test_an_inspected_origin_must_prove_that_it_has_the_judged_name(start, web):
    origins = [web(tls=server_context("other.test")), web(tls=server_context("allowed.test", ca=trustme.CA()))]
    proxy = start([rule("allowed.test", origin.port, inspect=True) for origin in origins])
    for origin in origins:
        with proxy.tls("allowed.test", origin.port, inspected=True) as sock:
            reply = wire.ask(sock, wire.request("/", "allowed.test"))
        assert reply.outcome == (502, "origin_error")
        assert "Certificate verify failed" in reply.json["detail"]
        assert origin.requests == []


def test_only_a_websocket_may_take_over_a_readable_connection(start, tcp, readable):
    heads = []

    def upgrade(sock):
        heads.append(wire.read_head(sock))
        protocol = b"websocket" if b"websocket" in heads[-1] else b"h2c"
        sock.sendall(b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: %s\r\n\r\n" % protocol)
        echo(sock)

    origin = tcp(upgrade, tls=readable.tls)
    proxy = start([readable.rule(origin)])
    with readable.open(proxy, origin) as sock:
        asked = readable.request(origin, "/", "GET", "Connection: Upgrade", "Upgrade: h2c")
        assert wire.ask(sock, asked).outcome == (403, "protocol_mismatch")
        assert b"h2c" not in heads[0]
    with readable.open(proxy, origin) as sock:
        asked = readable.request(origin, "/", "GET", "Connection: Upgrade", "Upgrade: websocket")
        assert wire.ask(sock, asked).status == 101
        sock.sendall(b"\x81\x80mask")
        assert wire.read_exactly(sock, 6) == b"\x81\x80mask"
