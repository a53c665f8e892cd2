"""Request rules, and credentials that the sandbox never holds."""

import base64
import ssl
import sys
import time

import certifi
import pytest
import yaml

from tests.lab import wire
from tests.lab.origins import server_context
from tests.lab.process import rule
from tests.lab.routes import Route
from tests.lab.waiting import eventually

pytestmark = pytest.mark.also("mitmdump")

SECRET = "s3cret/+value"
INSPECTED = Route("inspected")


def with_secrets(prepare, allow, sources, **options):
    proxy = prepare(allow, **options)
    (proxy.folder / "secrets.yaml").write_text(yaml.safe_dump({"secrets": sources}))
    proxy.settings["secrets"], proxy.environment["THE_KEY"] = proxy.folder / "secrets.yaml", SECRET
    return proxy.start()


def fetch(proxy, origin, path="/", method="GET", *headers, host="allowed.test"):
    with proxy.tls(host, origin.port, inspected=True) as sock:
        return wire.ask(sock, wire.request(path, host, method, *headers))


def test_only_allowed_requests_reach_the_origin_and_as_they_were_sent(start, web, readable, dns):
    origin = web(tls=readable.tls)
    proxy = start([readable.rule(origin, requests=["GET /repos/acme/**", "GET /@acme/*"]) | {"inspect": True}])
    for path, method, header, reason in (
        ("/repos/acme/x", "POST", f"Content-Length: {2**33}", "request_not_allowed"),
        ("/repos/evil/x", "GET", "X: y", "request_not_allowed"),
        ("//repos/acme/x", "GET", "X: y", "request_not_allowed"),
        ("/repos/acme/x", "GET", "X-HTTP-Method-Override: DELETE", "request_not_allowed"),
        ("/repos/acme/%2e%2e/evil", "GET", "X: y", "ambiguous_request"),
        ("/repos/acme/..;/evil", "GET", "X: y", "ambiguous_request"),
    ):
        with readable.open(proxy, origin) as sock:
            assert wire.ask(sock, readable.request(origin, path, method, header)).outcome == (403, reason)
    smuggled = wire.request("/repos/evil", "allowed.test", "POST")
    with readable.open(proxy, origin) as sock:
        carrier = readable.request(origin, "/repos/acme/x", "GET", f"Content-Length: {len(smuggled)}")
        assert wire.ask(sock, carrier + smuggled).outcome == (403, "ambiguous_request")
    assert (dns.questions, origin.connections) == ([], 0)
    paths = ["/@acme%2Fname", "/repos/acme//a%20b;v=1?q=../.."]
    for path in paths:
        with readable.open(proxy, origin) as sock:
            assert "proxy-status" not in wire.ask(sock, readable.request(origin, path)).headers
    assert [seen.path for seen in origin.requests] == paths


def test_a_get_with_a_body_and_a_named_encoded_slash_arrive_as_sent(start, tcp, readable):
    heard = []

    def talk(sock):
        heard.append((wire.read_head(sock).split()[:2], wire.read_exactly(sock, 2)))
        sock.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")

    origin, path = tcp(talk, tls=readable.tls), "/projects/acme%2Fapp/issues"
    proxy = start([readable.rule(origin, requests=[f"GET,POST {path}"]) | {"inspect": True}])
    for sent, status in ((path.replace("%2F", "/"), 403), (path, 204)):
        with readable.open(proxy, origin) as sock:
            assert wire.ask(sock, readable.request(origin, sent, "GET", "Content-Length: 2") + b"{}").status == status
    assert heard == [([b"GET", path.encode()], b"{}")]


def test_each_request_on_a_connection_is_judged_and_gets_only_its_own_rules_secret(prepare, web):
    origin = web(tls=INSPECTED.tls)
    first = INSPECTED.rule(origin, id="with", requests=["GET /"], credential={"secret": "key"})
    proxy = with_secrets(
        prepare, [first, INSPECTED.rule(origin, id="without", requests=["POST /"])], {"key": {"env": "THE_KEY"}}
    )
    with INSPECTED.open(proxy, origin) as sock:
        assert [wire.ask(sock, INSPECTED.request(origin, "/", method)).status for method in ("GET", "POST", "PUT")] == [
            200,
            200,
            403,
        ]
    assert [seen.headers["Authorization"] for seen in origin.requests] == [f"Bearer {SECRET}", None]


@pytest.mark.parametrize("basic", [False, True], ids=["bearer", "basic"])
def test_the_secret_replaces_the_sandboxs_and_comes_back_in_no_header_log_or_metric(prepare, web, basic):
    origin = web(tls=server_context("allowed.test", "other.test"))
    credential = {"secret": "key"} | ({"basic": "x-access-token"} if basic else {})
    allow = [INSPECTED.rule(origin, credential=credential), rule("other.test", origin.port, inspect=True)]
    proxy = with_secrets(prepare, allow, {"key": {"env": "THE_KEY", "hosts": ["allowed.test"]}}, audit_paths=True)
    reply = fetch(proxy, origin, "/reflect", "GET", "Authorization: Bearer mine", "authorization: another")
    encoded = base64.b64encode(f"x-access-token:{SECRET}".encode()).decode()
    assert origin.requests[0].headers.get_all("Authorization") == [f"Basic {encoded}" if basic else f"Bearer {SECRET}"]
    assert [text.count("REDACTED") for text in (reply.phrase, reply.headers["location"], reply.headers["x-got"])] == [
        1,
        1,
        1,
    ]
    assert fetch(proxy, origin, host="other.test").status == 200
    assert origin.requests[1].headers["Authorization"] is None
    assert proxy.records(credential="key")
    said = str(reply) + proxy.admin("/metrics").text + proxy.admin("/api/v1/sandbox", proxy.token).text
    proxy.stop()
    said += proxy.output + "".join(path.read_text("latin-1") for path in proxy.state.rglob("*") if path.is_file())
    assert ("s3cret" in said, encoded[20:-4] in said) == (False, False)


def test_the_secret_goes_only_over_tls_that_is_verified_for_its_host(prepare, web, tcp):
    plain, impostor, good = tcp(), web(tls=server_context("other.test")), web(tls=INSPECTED.tls)
    allow = [INSPECTED.rule(origin, credential={"secret": "key"}) for origin in (plain, impostor, good)]
    proxy = with_secrets(prepare, allow, {"key": {"env": "THE_KEY"}})
    assert proxy.get("allowed.test", plain.port).outcome == (403, "unsafe_for_credential")
    with proxy.tunnel("allowed.test", plain.port) as sock:
        assert wire.ask(sock, wire.request(f"https://allowed.test:{plain.port}/", "allowed.test")).outcome == (
            403,
            "unsafe_for_credential",
        )
    assert fetch(proxy, impostor).outcome == (502, "origin_error")
    assert fetch(proxy, good, "/", "TRACE").outcome == (403, "unsafe_for_credential")
    assert (plain.heard, impostor.requests, good.requests) == (b"", [], [])


def test_files_and_commands_are_read_again_after_their_cache_time(prepare, web, tmp_path):
    origin, file = web(tls=server_context("file.test", "command.test")), tmp_path / "key"
    file.write_text("first-key\n")
    mint = [sys.executable, "-c", "import time; print('minted', time.time_ns())"]
    allow = [
        rule(f"{name}.test", origin.port, credential={"secret": name, "header": "X-Api-Key"})
        for name in ("file", "command")
    ]
    proxy = with_secrets(prepare, allow, {"file": {"file": str(file)}, "command": {"command": mint, "cache": "3s"}})

    def key(name):
        fetch(proxy, origin, "/", "GET", "X_Api_Key: mine", host=f"{name}.test")
        assert "X_Api_Key" not in origin.requests[-1].headers
        return origin.requests[-1].headers["X-Api-Key"]

    minted = key("command")
    assert (key("command"), minted.startswith("minted "), key("file")) == (minted, True, "first-key")
    file.write_text("second-key")
    eventually(lambda: time.sleep(0.2) or (key("file") == "second-key" and key("command") != minted))


def test_a_secret_that_is_missing_broken_or_another_hosts_refuses(prepare, web):
    sources = {
        "unset": {"env": "NO_SUCH_VARIABLE"},
        "absent": {"file": "nowhere"},
        "failing": {"command": ["sh", "-c", "echo $THE_KEY; echo $THE_KEY >&2; exit 3"]},
        "lines": {"command": ["sh", "-c", "echo $THE_KEY; echo Injected: header"]},
        "bound": {"env": "THE_KEY", "hosts": ["elsewhere.test"]},
    }
    names = [*sources, "unknown"]
    origin = web(tls=server_context(*(f"{name}.test" for name in names)))
    proxy = with_secrets(
        prepare, [rule(f"{name}.test", origin.port, credential={"secret": name}) for name in names], sources
    )
    replies = [fetch(proxy, origin, host=f"{name}.test") for name in names]
    assert ({reply.outcome for reply in replies}, origin.requests) == ({(403, "secret_unavailable")}, [])
    eventually(lambda: f"Rule unknown.test:{origin.port} will refuse" in proxy.output)
    assert "s3cret" not in str(replies) + proxy.stop_and_read()


def test_one_bundle_verifies_an_inspected_host_and_a_tunnelled_one(start, web):

    origin = web(tls=server_context("read.test", "sealed.test"))
    credential = {"secret": "key", "placeholder": "API_KEY"}
    proxy = start(
        [rule("read.test", origin.port, credential=credential, agents=["ci-*"]), rule("sealed.test", origin.port)]
    )
    needs = proxy.admin("/api/v1/sandbox", proxy.token, agent="ci-1").json()
    assert list(needs["placeholders"]) == ["API_KEY"]
    assert certifi.contents() in needs["ca_bundle"] == (proxy.state / "ca-bundle.pem").read_text()
    context, issuers = ssl.create_default_context(cadata=needs["ca_bundle"].encode("ascii", "ignore").decode()), set()
    for host in ("read.test", "sealed.test"):
        with context.wrap_socket(proxy.tunnel(host, origin.port, proxy.login("ci-1")), server_hostname=host) as sock:
            issuers.add(sock.getpeercert()["issuer"])
    assert len(issuers) == 2
    others = proxy.admin("/api/v1/sandbox", proxy.token, agent="dev").json()
    assert (others["placeholders"], others["ca_bundle"]) == ({}, (proxy.state / "origin-roots.pem").read_text())
    assert proxy.ca.read_text() not in others["ca_bundle"]
