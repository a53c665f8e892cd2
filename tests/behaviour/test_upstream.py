"""Behind a corporate proxy."""

import base64
import gzip
import select
import socket
import ssl
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
import trustme

from tests.behaviour.test_carrying import FLAT, MiB, send_until_blocked
from tests.lab import wire
from tests.lab.needs import need_programs
from tests.lab.origins import echo, pattern, server_context
from tests.lab.process import egressgate, free_port, raw, rule
from tests.lab.waiting import eventually

LOGIN, PASSWORD = "corp:p%40ss%2Cword@", "p@ss,word"
BASIC = base64.b64encode(f"corp:{PASSWORD}".encode())
CORPORATE_CA = trustme.CA()
SQUID = """
http_port 127.0.0.1:{port}
auth_param basic program /usr/lib/squid/basic_fake_auth
acl known proxy_auth REQUIRED
acl tls port {tls_port}
acl barred dstdomain -n barred.test
http_access deny !known
http_access deny CONNECT !tls
http_access deny barred
http_access allow all
hosts_file {folder}/hosts
dns_nameservers 127.0.0.1
pid_filename none
access_log stdio:{folder}/access.log
cache_log {folder}/cache.log
buffered_logs off
cache deny all
pinger_enable off
visible_hostname corp.test
"""


def relay(client, origin):
    """Until the origin ends. In one thread, since a read on a TLS socket can fail while another thread writes to it."""
    sources = [client, origin]
    while True:
        is_decrypted = isinstance(client, ssl.SSLSocket) and client.pending()
        ready = [client] if is_decrypted else select.select(sources, [], [], 60)[0]
        if client in ready and not passes_on(client, origin):
            sources.remove(client)
            with suppress(OSError):
                origin.shutdown(socket.SHUT_WR)
        if not ready or (origin in ready and not passes_on(origin, client)):
            return


def passes_on(source, sink):
    with suppress(OSError):
        sink.sendall(data := source.recv(2**16))
        return bool(data)


def corporate(heads):
    def talk(sock):
        heads.append(head := wire.read_head(sock))
        port = int(head.split()[1].rpartition(b":")[2].partition(b"/")[0])
        with socket.create_connection(("127.0.0.1", port), 60) as origin:
            if head.startswith(b"CONNECT"):
                sock.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                origin.sendall(head)
            relay(sock, origin)

    return talk


@pytest.fixture(params=["http", "https"])
def upstream(request, tcp, tmp_path):
    heads, is_tls = [], request.param == "https"
    server = tcp(corporate(heads), tls=server_context("corp.test", ca=CORPORATE_CA) if is_tls else None)
    CORPORATE_CA.cert_pem.write_to_path(tmp_path / "corp.pem")
    server.heads, server.settings = heads, {"upstream": f"{request.param}://{LOGIN}corp.test:{server.port}"}
    server.settings |= {"upstream_ca": tmp_path / "corp.pem"} if is_tls else {}
    return server


def test_all_that_is_allowed_goes_through_it_by_name(start, web, dns, route, upstream):
    origin = web(tls=route.tls)
    proxy = start([route.rule(origin)], **upstream.settings)
    assert proxy.connect(f"denied.test:{origin.port}").status == 403
    assert upstream.connections == 0
    with route.open(proxy, origin) as sock:
        sock.sendall(route.request(origin, "/", "POST", "Content-Length: 2") + b"hi")
        assert wire.read_reply(sock).json["size"] == 2
    (head,), target = upstream.heads, f"allowed.test:{origin.port}"
    assert head.startswith(
        f"POST http://{target}/ ".encode() if route.name == "plain" else f"CONNECT {target} ".encode()
    )
    assert b"Proxy-Authorization: Basic " + BASIC in head
    assert (origin.connections, dns.names) == (1, {"corp.test"})
    assert proxy.records(verdict="allow")[0]["upstream"] == f"corp.test:{upstream.port}"
    eventually(lambda: upstream.finished == 1)
    assert "word" not in proxy.stop_and_read()


def test_a_tunnel_through_it_streams_half_closes_and_frees_its_sockets(start, tcp, upstream):
    def answer_at_the_end(sock):
        sock.sendall(b"220 ready")
        wire.read_to_end(sock)
        for chunk in pattern(64 * MiB):
            sock.sendall(chunk)

    origin, deaf = tcp(answer_at_the_end), tcp(lambda sock: time.sleep(30))
    proxy = start([raw("allowed.test", origin), raw("allowed.test", deaf)], idle_timeout="2s", **upstream.settings)
    memory = proxy.peak_memory()
    with proxy.tunnel("allowed.test", origin.port) as sock:
        assert wire.read_exactly(sock, 9) == b"220 ready"
        sock.shutdown(socket.SHUT_WR)
        time.sleep(0.5)
        assert wire.read_exactly(sock, 64 * MiB) == b"".join(pattern(64 * MiB))
    with proxy.tunnel("allowed.test", deaf.port) as sock:
        busy = proxy.sockets()
        assert send_until_blocked(sock, 128 * MiB) < 48 * MiB
    eventually(lambda: proxy.sockets() <= busy - (4 if "upstream_ca" in upstream.settings else 2))
    assert proxy.peak_memory() - memory < FLAT


def test_exceptions_go_direct_and_keep_the_whole_guard(start, tcp, upstream):
    origin = tcp(echo)
    allow = [raw("a.inside.test", origin), raw("b.inside.test", origin, resolves_to=[]), f"127.0.0.1:{origin.port}"]
    proxy = start(allow, upstream_except="*.inside.test,127.0.0.0/8", **upstream.settings)
    for host in ("a.inside.test", "127.0.0.1"):
        with proxy.tunnel(host, origin.port) as sock:
            assert wire.echoes(sock)
    assert proxy.connect(f"b.inside.test:{origin.port}").outcome == (403, "private_address")
    assert (upstream.connections, origin.connections) == (0, 2)


def says(answer):
    return lambda sock: (wire.read_head(sock), sock.sendall(answer))


@pytest.mark.parametrize(
    ("scheme", "talk", "reason", "cause"),
    [
        ("http", None, "upstream_unreachable", "connection refused"),
        ("http", says(b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n"), "upstream_auth_failed", "login"),
        ("http", says(b"HTTP/1.1 403 No\r\nX-Squid-Error: 1\r\n\r\n" + BASIC), "upstream_refused", "403"),
        ("https", echo, "upstream_unreachable", "does not speak TLS"),
        ("https", "untrusted", "upstream_unreachable", "--upstream-ca"),
        ("https", lambda sock: time.sleep(30), "upstream_unreachable", "in time"),
    ],
)
def test_when_it_fails_nothing_goes_direct(start, tcp, dns, scheme, talk, reason, cause):
    origin = tcp()
    tls = server_context("corp.test", ca=CORPORATE_CA) if talk == "untrusted" else None
    port = tcp(echo if tls else talk, tls=tls).port if talk else free_port()
    proxy = start(
        [rule("allowed.test", origin.port)], upstream=f"{scheme}://{LOGIN}corp.test:{port}", connect_timeout="1s"
    )
    for reply in (proxy.connect(f"allowed.test:{origin.port}"), proxy.get("allowed.test", origin.port)):
        assert (reply.outcome, cause in reply.json["detail"], BASIC in reply.body) == ((502, reason), True, False)
    eventually(lambda: len(proxy.records("close", reason=reason)) == 2)
    assert (origin.connections, dns.names) == (0, {"corp.test"})


@pytest.mark.parametrize("coding", ["identity", "gzip"])
def test_its_login_is_taken_out_of_an_error_page_that_quotes_the_request(start, tcp, coding):
    def quote(sock):
        page = b"Blocked: " + wire.read_head(sock)
        page = gzip.compress(page) if coding == "gzip" else page
        head = f"HTTP/1.1 403 No\r\nContent-Encoding: {coding}\r\nContent-Length: {len(page)}\r\nX-Login: "
        sock.sendall(head.encode() + BASIC + b"\r\n\r\n" + page)

    proxy = start([rule("allowed.test", 80)], upstream=f"http://{LOGIN}127.0.0.1:{tcp(quote).port}")
    reply = httpx.get("http://allowed.test/", proxy=f"http://127.0.0.1:{proxy.port}", trust_env=False)
    assert (reply.status_code, reply.text.startswith("Blocked: GET http://allowed.test/")) == (403, True)
    assert ("Basic REDACTED" in reply.text, BASIC[:12].decode() in f"{reply.headers}{reply.text}") == (True, False)


def test_squid_carries_tls_and_plain_http_and_its_password_stays_ours(start, web, cleanup):
    need_programs("squid")
    secure, plain, port = web(tls=server_context("allowed.test")), web(), free_port()
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
    folder.chmod(0o777)
    (folder / "hosts").write_text("127.0.0.1 allowed.test barred.test\n")
    (folder / "conf").write_text(SQUID.format(port=port, tls_port=secure.port, folder=folder))
    squid = cleanup.enter_context(subprocess.Popen(["squid", "-N", "-n", f"test{port}", "-f", folder / "conf"]))
    cleanup.callback(squid.kill)
    eventually(lambda: (folder / "cache.log").exists() and "Accepting HTTP" in (folder / "cache.log").read_text())

    allow = [rule("allowed.test", secure.port), rule("allowed.test", plain.port), rule("barred.test", plain.port)]
    proxy = start(allow, upstream=f"http://{LOGIN}127.0.0.1:{port}")
    with proxy.tls("allowed.test", secure.port) as sock:
        assert wire.ask(sock, wire.request("/", "allowed.test")).body == b"hello"
    assert proxy.get("allowed.test", plain.port).body == b"hello"
    assert ("squid" in plain.requests[0].headers["Via"], plain.requests[0].headers["Proxy-Authorization"]) == (
        True,
        None,
    )
    assert proxy.get("barred.test", plain.port).outcome == (502, "upstream_refused")
    trace = wire.request(f"http://allowed.test:{plain.port}/", None, "TRACE", "Max-Forwards: 0")
    assert proxy.ask(trace).outcome == (403, "unsafe_for_credential")
    anonymous = start(allow, upstream=f"http://127.0.0.1:{port}")
    assert anonymous.connect(f"allowed.test:{secure.port}").outcome == (502, "upstream_auth_failed")
    assert (secure.connections, len(plain.requests)) == (1, 1)


def test_bad_settings_name_their_fix_and_not_the_password(prepare):
    folder = prepare().folder
    for flags, fix in (
        (["--upstream", "socks5://u:hunter2@corp.test:1080"], "http://HOST:PORT"),
        (["--upstream", "http://u:hunter2/x@corp.test:8080"], "percent-encoded"),
        (["--upstream", "http://u:hunter2@corp.test:0"], "1 to 65535"),
        (["--upstream-except", "a.test"], "needs --upstream"),
        (["--upstream", "https://corp.test", "--upstream-ca", "egress.yaml"], "PEM"),
    ):
        result = egressgate("serve", "--listen=127.0.0.1:0", "--admin=127.0.0.1:0", *flags, cwd=folder, timeout=20)
        assert (result.returncode, fix in result.stderr, "hunter2" in result.stderr) == (2, True, False), result.stderr
