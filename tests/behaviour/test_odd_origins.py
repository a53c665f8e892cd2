"""Origins that a direct client copes with work under inspection, and one that cannot work says why."""

import json
import socket
import ssl
import subprocess
from contextlib import closing, suppress
from datetime import UTC, datetime

import pytest
import trustme
from h2.errors import ErrorCodes

from tests.lab import wire
from tests.lab.endpoints import Server, connect, converse, fetch, inspected, say_hello
from tests.lab.http2 import HOST
from tests.lab.needs import need_programs
from tests.lab.origins import CA, server_context
from tests.lab.process import clean_environment

pytestmark = pytest.mark.also("mitmdump")

CLIENTS = ("1.1", "2")
OK = b"HTTP/1.1 200 OK\r\n"
NO_APPLICATION_PROTOCOL, PROTOCOL_VERSION = 120, 70


@pytest.fixture
def server(cleanup):
    return lambda version, answer=say_hello, **more: cleanup.enter_context(closing(Server(version, answer, **more)))


def ask(proxy, origin, version, *request):
    with closing(connect(origin, version, proxy)) as client:
        return fetch(client, *request)


def curl(proxy, origin, *paths):
    need_programs("curl")
    urls = [f"https://{HOST}:{origin.port}{path}" for path in paths]
    command = ["curl", "-sS", "-m", "20", "--cacert", proxy.ca, "-x", proxy.url, *urls]
    result = subprocess.run(command, capture_output=True, env=clean_environment())
    return result.stdout + result.stderr


def why_502(reply):
    refusal = json.loads(reply.body)
    assert (reply.status, refusal["reason"]) == (502, "origin_error")
    return refusal["detail"]


def send_alert(sock, number):
    sock.recv(2**16)
    sock.sendall(bytes([21, 3, 3, 0, 2, 2, number]))


def test_a_demand_for_a_client_certificate_is_a_502_that_says_so(start, tcp):
    def demanding(version):
        context = server_context(HOST, alpn=["h2", "http/1.1"])
        context.verify_mode, context.maximum_version = ssl.CERT_REQUIRED, version
        CA.configure_trust(context)

        def talk(sock):
            with suppress(ssl.SSLError):
                context.wrap_socket(sock.dup(), server_side=True)
            wire.read_to_end(sock)  # A close with unread bytes is a reset, which could overtake the alert.

        return tcp(talk)

    origins = [demanding(version) for version in (ssl.TLSVersion.TLSv1_3, ssl.TLSVersion.TLSv1_2)]
    proxy = start([inspected(origin) for origin in origins])
    details = [why_502(ask(proxy, origin, version)) for origin in origins for version in CLIENTS]
    assert [("client certificate" in each, "--origin-ca" in each) for each in details] == [(True, False)] * 4, details
    proxy.stop()
    assert [record["reason"] for record in proxy.records("request")] == ["origin_error"] * 4


def test_origin_ca_is_advised_only_for_an_unknown_issuer(start, server, tcp):
    expired = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    CA.issue_cert(HOST, not_after=datetime(2020, 1, 1, tzinfo=UTC)).configure_cert(expired)
    origins = {
        "unknown issuer": server("1.1", tls=server_context(HOST, ca=trustme.CA())),
        "other name": server("1.1", tls=server_context("other.test")),
        "expired": server("1.1", tls=expired),
        "alert": tcp(lambda sock: send_alert(sock, PROTOCOL_VERSION)),
        "no TLS": tcp(lambda sock: sock.recv(2**16) and sock.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")),
        "hangs up": tcp(lambda sock: sock.recv(2**16)),
    }
    proxy = start([inspected(origin) for origin in origins.values()])
    for version in CLIENTS:
        details = {name: why_502(ask(proxy, origin, version)) for name, origin in origins.items()}
        assert [name for name, detail in details.items() if "--origin-ca" in detail] == ["unknown issuer"], details


def test_origin_ca_may_be_the_issuing_intermediate(start, server, tmp_path):
    root = trustme.CA()
    issuer, sibling = root.create_child_ca(), root.create_child_ca()
    issuer.cert_pem.write_to_path(tmp_path / "issuer.pem")
    good, bad = (server("1.1", tls=server_context(HOST, ca=ca)) for ca in (issuer, sibling))
    proxy = start([inspected(good), inspected(bad)], origin_ca=tmp_path / "issuer.pem")
    assert [ask(proxy, origin, "1.1").status for origin in (good, bad)] == [200, 502]


def test_a_kept_connection_that_closes_as_it_is_reused_is_left_to_the_clients_retry(start, tcp):
    heard = []

    def talk(sock):
        heard.append(wire.read_head(sock).split()[1])
        if heard[-1] != b"/never":
            sock.sendall(OK + b"Content-Length: 2\r\n\r\nok")
            heard.extend(sock.recv(2**16).split()[1:2])

    origin = tcp(talk, tls=server_context(HOST))
    proxy = start([inspected(origin)])
    with proxy.tls(HOST, origin.port, inspected=True) as sock:
        assert wire.ask(sock, wire.request("/first", HOST)).body == b"ok"
        sock.sendall(wire.request("/pay", HOST, "POST", "Content-Length: 0"))
        assert wire.read_to_end(sock) == b""
    assert heard == [b"/first", b"/pay"]  # The proxy repeats nothing: only the client knows whether that is safe.
    assert curl(proxy, origin, "/a", "/b") == b"okok"
    assert why_502(ask(proxy, origin, "1.1", "/never"))
    for method, status, reset in (("GET", None, ErrorCodes.REFUSED_STREAM), ("POST", "502", None)):
        with closing(connect(origin, "2", proxy)) as client:
            assert fetch(client, "/first").status == 200
            reply = fetch(client, "/again", method)
        assert (reply.headers.get(":status"), reply.reset) == (status, reset)


@pytest.mark.parametrize("manner", ["sends an alert", "hangs up", "speaks HTTP/2 anyway"])
def test_a_client_that_offers_both_versions_reaches_an_origin_with_only_http2(start, tcp, manner):
    context, paths = server_context(HOST, alpn=["h2"]), []

    def answer(origin):
        paths.append(origin.got.headers[":path"])
        say_hello(origin)

    def talk(sock):
        if manner == "sends an alert" and b"\x02h2" not in sock.recv(2**16, socket.MSG_PEEK):
            send_alert(sock, NO_APPLICATION_PROTOCOL)
            return
        with context.wrap_socket(sock, server_side=True) as tls:
            if tls.selected_alpn_protocol() or manner == "speaks HTTP/2 anyway":
                converse(tls, "2", answer)

    origin = tcp(talk)
    proxy = start([inspected(origin)])
    assert (curl(proxy, origin, "/a", "/b"), paths) == (b"hellohello", ["/a", "/b"])
    assert origin.connections <= 3


MENDED = {
    "/repeated": b"Content-Length: 5\r\nContent-Length: 5\r\nX-Note: a b\r\n\r\nhello",
    "/listed": b"Content-Length: 5, 5\r\nX-Note: a b\r\n\r\nhello",
    "/space": b"Content-Length: 5\r\nX-Note : a b\r\n\r\nhello",
    "/space-in-framing": b"Content-Length : 5\r\nX-Note: a b\r\n\r\nhello",
    "/folded": b"Content-Length: 5\r\nX-Note: a\r\n b\r\n\r\nhello",
    "/bare-line-feeds": b"Content-Length: 5\nX-Note: a b\n\nhello",
    "/both": b"Content-Length: 99\r\nTransfer-Encoding: chunked\r\nX-Note: a b\r\n\r\n5\r\nhello\r\n0\r\n\r\n",
    "/extension": b"Transfer-Encoding: Chunked\r\nX-Note: a b\r\n\r\n05;x=y\r\nhello\r\n0\r\n\r\n",
}
UNCLEAR = {
    "/two-lengths": b"Content-Length: 5\r\nContent-Length: 6\r\n\r\nhello!",
    "/negative": b"Content-Length: -5\r\n\r\nhello",
}


def test_a_sloppy_response_is_mended_and_has_one_framing(start, tcp):
    def talk(sock):
        sock.sendall(OK + (MENDED | UNCLEAR)[wire.read_head(sock).split()[1].decode()])
        wire.read_to_end(sock)

    origin = tcp(talk, tls=server_context(HOST))
    proxy = start([inspected(origin)])
    for version in CLIENTS:
        replies = {path: ask(proxy, origin, version, path) for path in MENDED}
        seen = {path: (reply.body, reply.ended, reply.headers.get("x-note")) for path, reply in replies.items()}
        assert seen == dict.fromkeys(MENDED, (b"hello", True, "a b"))
        assert all(why_502(ask(proxy, origin, version, path)) for path in UNCLEAR)
    for path in MENDED:  # The client's parser mends some of this too, so look at the bytes.
        with proxy.tls(HOST, origin.port, inspected=True) as sock:
            sock.sendall(wire.request(path, HOST))
            lines = wire.read_head(sock).lower().split(b"\r\n")[1:-2]
        lines.remove(b"x-note: a b")
        assert lines in ([b"content-length: 5"], [b"transfer-encoding: chunked"]), path


def test_an_upgrade_that_cannot_be_read_is_removed_and_the_record_says_so(start, server):
    heads = []
    origin = server("1.1", lambda origin: heads.append(origin.got.headers) or say_hello(origin))
    proxy = start([inspected(origin)], audit_paths=True)
    assert ask(proxy, origin, "1.1", "/exec", "POST", ("upgrade", "SPDY/3.1"), ("connection", "Upgrade")).status == 200
    assert ask(proxy, origin, "1.1", "/plain").status == 200
    assert "upgrade" not in heads[0]
    assert proxy.record("request", path="/exec")["upgrade_removed"] == "SPDY/3.1"
    assert "upgrade_removed" not in proxy.record("request", path="/plain")


def test_a_refused_head_has_no_body(start, server):
    origin = server("1.1")
    proxy = start([inspected(origin, requests=["GET /"])])
    for version in CLIENTS:
        reply = ask(proxy, origin, version, "/", "HEAD")
        assert (reply.status, reply.body, reply.ended) == (403, b"", True)
