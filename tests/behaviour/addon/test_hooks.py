"""A user's other addons under stock mitmdump get their HTTP hooks, and can never widen what the policy allows."""

import json
import ssl

import pytest
import yaml

from tests.lab import wire
from tests.lab.origins import digest_of, server_context
from tests.lab.process import rule
from tests.lab.waiting import eventually

HOST = "allowed.test"


@pytest.fixture
def beside(prepare, tmp_path):
    """Start a proxy with another script, and with a secret named `key`."""

    def beside(allow, source, *arguments):
        (tmp_path / "other.py").write_text(source)
        (tmp_path / "secrets.yaml").write_text(yaml.safe_dump({"secrets": {"key": {"command": "echo plain words"}}}))
        arguments = ["-s", tmp_path / "other.py", *arguments]
        return prepare(allow, flavour="mitmdump", arguments=arguments, secrets=tmp_path / "secrets.yaml").start()

    return beside


def ask(proxy, origin, data):
    with proxy.tls(HOST, origin.port, inspected=True) as sock:
        return wire.ask(sock, data)


def test_each_hook_is_called_in_order_and_none_sees_the_secret(beside, web):
    source = """
def note(name):
    def hook(flow):
        with open("hooks", "a") as file:
            print(name, flow.request.method, flow.request.headers, flow.response and flow.response.headers, file=file)
    return hook
requestheaders, request, responseheaders, response = map(note, range(4))
"""
    origin = web(tls=server_context(HOST))
    proxy = beside([rule(HOST, origin.port, credential={"secret": "key"})], source)
    assert ask(proxy, origin, wire.request("/reflect", HOST)).headers["x-got"] == "Bearer REDACTED"
    assert ask(proxy, origin, wire.request("/", HOST, "POST", "Content-Length: 2") + b"hi").json["size"] == 2
    lines = eventually(lambda: (lines := (proxy.folder / "hooks").read_text().splitlines())[7:] and lines)
    assert [line.split()[:2] for line in lines] == [[str(n), method] for method in ("GET", "POST") for n in range(4)]
    assert ("words" in str(lines), origin.requests[0].headers["Authorization"]) == (False, "Bearer plain words")


def test_an_addon_can_have_bodies_whole_and_change_them(beside, web):
    source = """
def requestheaders(flow): flow.request.stream = False
def request(flow): flow.request.content += b" there"
def responseheaders(flow): flow.response.stream = False
def response(flow): flow.response.text = f"[{flow.response.text}]"
"""
    origin = web(tls=server_context(HOST))
    proxy = beside([rule(HOST, origin.port, inspect=True)], source)
    reply = ask(proxy, origin, wire.request("/", HOST, "POST", "Content-Length: 2") + b"hi")
    assert json.loads(reply.body) == [{"size": 8, "digest": digest_of([b"hi there"])}]


@pytest.mark.parametrize("hook", ["requestheaders", "request"])
def test_what_an_addon_changes_is_judged_again(beside, web, hook):
    changes = {
        "path": "flow.request.path = '/closed'",
        "method": "flow.request.method = 'DELETE'",
        "override": "flow.request.headers['X-HTTP-Method-Override'] = 'DELETE'",
        "header": "flow.request.headers['Host'] = 'other.test'",
        "scheme": "flow.request.scheme = 'http'",
        "line": r"flow.request.headers['X'] = 'a\r\n\r\nGET /closed HTTP/1.1'",
        "rule": "flow.request.path = '/another'",
        "fine": "flow.request.path = '/open/changed'",
    }
    source = f"def {hook}(flow): exec({changes!r}[flow.request.path_components[-1]])"
    origin = web(tls=server_context(HOST))
    allow = [rule(HOST, origin.port, id=name, requests=[f"GET /{name}/**"]) for name in ("open", "another")]
    proxy = beside(allow, source)
    statuses = {name: ask(proxy, origin, wire.request(f"/open/{name}", HOST)).status for name in changes}
    assert statuses == dict.fromkeys(changes, 403) | {"fine": 404}
    assert [seen.path for seen in origin.requests] == ["/open/changed"]


def test_a_request_that_fails_gets_the_error_hook(beside, tcp):
    origin = tcp(wire.read_head)
    proxy = beside([rule(HOST, origin.port)], "def error(flow): open('error', 'w').write(flow.error.msg)")
    assert proxy.get(HOST, origin.port).status == 502
    eventually(lambda: (proxy.folder / "error").exists() and (proxy.folder / "error").read_text() == "origin_error")


def test_mitmproxys_own_addons_work_when_their_option_is_set(beside, web):
    origin = web()
    proxy = beside([rule(HOST, origin.port)], "", "--modify-headers=/~q/X-Added/yes")
    assert (proxy.get(HOST, origin.port).status, origin.requests[0].headers["X-Added"]) == (200, "yes")


def test_no_flow_is_made_when_no_addon_wants_one(start, web):
    origin, no_flows = web(), "import mitmproxy.http; mitmproxy.http.HTTPFlow.__init__ = None"
    assert start([rule(HOST, origin.port)], flavour="mitmdump", prelude=no_flows).get(HOST, origin.port).status == 200


TLS_SCRIPT = """
def note(*words):
    with open("hooks", "a") as file:
        print(*words, file=file)
def tls_clienthello(data):
    note("hello", data.client_hello.sni, data.client_hello.alpn_protocols, data.context.server.address[0])
    data.ignore_connection = True
def tls_established_client(data): note("client", data.conn.sni, data.conn.tls_version, data.conn.alpn)
def tls_established_server(data):
    note("server", data.conn.peername[0], data.conn.tls_version, data.conn.certificate_list[0].altnames[0].value)
def tls_failed_client(data): note("no client", "UNKNOWN_CA" in data.conn.error)
def tls_failed_server(data): note("no server", data.conn.sni, "mismatch" in data.conn.error)
def tls_start_client(data): note("never")
"""


def test_the_tls_hooks_see_each_handshake_and_cannot_stop_the_inspection(beside, web):
    origin, impostor = web(tls=server_context(HOST)), web(tls=server_context("other.test"))
    proxy = beside([rule(HOST, each.port, inspect=True) for each in (origin, impostor)], TLS_SCRIPT)
    with proxy.tls(HOST, origin.port, inspected=True, alpn=["http/1.1"]) as sock:
        assert wire.ask(sock, wire.request("/", HOST)).status == 200
    assert (ask(proxy, impostor, wire.request("/", HOST)).status, impostor.requests) == (502, [])
    with pytest.raises(ssl.SSLCertVerificationError):
        proxy.tls(HOST, origin.port)
    assert eventually(lambda: (lines := (proxy.folder / "hooks").read_text().splitlines())[7:] and lines) == [
        f"hello {HOST} [b'http/1.1'] {HOST}",
        f"client {HOST} TLSv1.3 b'http/1.1'",
        f"server 127.0.0.1 TLSv1.3 {HOST}",
        f"hello {HOST} [] {HOST}",
        f"client {HOST} TLSv1.3 b''",
        f"no server {HOST} True",
        f"hello {HOST} [] {HOST}",
        "no client True",
    ]
    eventually(lambda: "has a tls_start_client hook, which is never called" in proxy.output)


def test_a_tls_hook_that_raises_or_a_tunnel_changes_nothing(beside, web):
    inspected, tunnelled = web(tls=server_context(HOST)), web(tls=server_context(HOST))
    source = "def tls_clienthello(data): open('hooks', 'a').write('x'); raise RuntimeError"
    proxy = beside([rule(HOST, inspected.port, requests=["GET /"]), rule(HOST, tunnelled.port)], source)
    with proxy.tls(HOST, tunnelled.port) as sock:
        assert wire.ask(sock, wire.request("/", HOST)).status == 200
    assert [ask(proxy, inspected, wire.request(path, HOST)).status for path in ("/", "/closed")] == [200, 403]
    eventually(lambda: (proxy.folder / "hooks").read_text() == "xx")
