"""Tokens that the proxy mints, from mocks of their issuers."""

import json
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme
import yaml

from tests.lab.apis import Forge
from tests.lab.issuers import Mint, guarded_by
from tests.lab.origins import CA, server_context
from tests.lab.process import egressgate, policy_text, rule
from tests.lab.waiting import eventually


@pytest.fixture
def api(mint, web):
    return web(handler=guarded_by(mint), tls=server_context("api.test"))


@pytest.fixture
def begin(mint, api, with_secrets, sandbox):
    def begin(*others, source=None, **settings):
        allow = [rule("api.test", api.port, credential={"secret": "api"}), *others]
        sources = {"api": source or mint.oauth2(), "fixed": {"env": "FIXED"}}
        proxy = with_secrets(allow, sources, {"CLIENT": mint.client_secret, "FIXED": "a-fixed-value"}, **settings)
        return proxy, sandbox(proxy, api)

    return begin


@pytest.mark.parametrize("login", ["basic", "form"])
def test_an_oauth_token_is_minted_once_and_redacted(mint, begin, login):
    proxy, client = begin(source=mint.oauth2(scopes=["read", "write"], audience="api", login=login))
    replies = [client.get("/") for _ in range(3)]
    assert all(reply.text.startswith("hello, Bearer REDACTED") for reply in replies)
    (asked,) = mint.asked
    assert {"grant_type": "client_credentials", "scope": "read write", "audience": "api"}.items() <= asked.items()
    assert ("client_secret" in asked) == (login == "form")
    assert "minted-" not in proxy.stop_and_read()


def test_one_refresh_serves_all_who_wait(mint, begin):
    proxy, client = begin()
    mint.release.clear()
    with ThreadPoolExecutor(12) as pool:
        replies = [pool.submit(client.get, "/") for _ in range(12)]
        eventually(lambda: mint.asked and proxy.sockets() > 12)
        mint.release.set()
    assert ([reply.result().status_code for reply in replies], len(mint.asked)) == ([200] * 12, 1)


def test_a_token_is_renewed_before_it_expires_and_nobody_waits_for_that(mint, api, begin):
    mint.life = 14
    _, client = begin()
    assert client.get("/").status_code == 200
    mint.release.clear()
    while len(mint.asked) < 2:
        assert client.get("/").status_code == 200
        time.sleep(0.2)
    assert client.get("/").status_code == 200
    assert len({seen.headers["Authorization"] for seen in api.requests}) == 1
    mint.release.set()
    eventually(lambda: client.get("/") and len({seen.headers["Authorization"] for seen in api.requests}) == 2)


def test_a_401_drops_the_token_but_cannot_make_the_issuer_run_hot(mint, begin):
    _, client = begin()
    assert client.get("/").status_code == 200
    mint.expiries.clear()
    assert [client.get("/").status_code for _ in range(2)] == [401, 200]
    mint.expiries.clear()
    assert [client.get("/").status_code for _ in range(5)] == [401] * 5
    assert len(mint.asked) == 2


def test_a_refusal_by_the_issuer_is_named_by_its_error_and_nothing_else_of_it(mint, begin):
    proxy, client = begin(source=mint.oauth2(client_id="stranger"))
    reply = client.get("/")
    said = reply.text + proxy.stop_and_read()
    assert ("answered 401 with the error invalid_client" in said, mint.client_secret in said) == (True, False)


@pytest.mark.parametrize("status", [500, 307])
def test_a_failing_issuer_refuses_only_its_own_requests_and_is_not_followed(mint, api, begin, web, sandbox, status):
    other = web(tls=server_context("other.test"))
    proxy, client = begin(rule("other.test", other.port, credential={"secret": "fixed"}))
    mint.trouble = status

    replies = [client.get("/") for _ in range(20)]

    assert {reply.json()["reason"] for reply in replies} == {"secret_unavailable"}
    assert (api.requests, {seen.path for seen in mint.requests}) == ([], {"/token"})
    assert 1 <= proxy.metric("egress_secret_failures_total", secret="api") == len(mint.asked) <= 3
    assert sandbox(proxy, other, "other.test").get("/").status_code == 200
    mint.trouble = None
    eventually(lambda: client.get("/").status_code == 200)
    assert mint.client_secret not in replies[0].text + proxy.stop_and_read()


def test_an_issuer_with_an_untrusted_certificate_gets_no_secret(begin):
    stranger = Mint(tls=server_context("localhost", ca=trustme.CA()))
    proxy, client = begin(source=stranger.oauth2())
    assert client.get("/").json()["reason"] == "secret_unavailable"
    eventually(lambda: "--origin-ca" in proxy.output)
    assert stranger.requests == []
    stranger.close()


def test_the_issuer_is_called_through_the_upstream_proxy(tmp_path, tcp):
    mint, heads = Mint(tls=server_context("login.test")), []

    def corporate(sock):
        heads.append(sock.recv(4096))
        sock.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        with socket.create_connection(("127.0.0.1", mint.port)) as far:
            while data := (ready := select.select([sock, far], [], [])[0][0]).recv(65536):
                (far if ready is sock else sock).sendall(data)

    upstream = f"http://corp:word@127.0.0.1:{tcp(corporate).port}"
    source = mint.oauth2(token_url="https://login.test/token")
    result = check(tmp_path, {"api": source}, [], "--secrets", CLIENT=mint.client_secret, EGRESSGATE_UPSTREAM=upstream)
    mint.close()
    assert "works secret api" in result.stdout, result
    assert [(head.split()[1], b"Proxy-Authorization: Basic" in head) for head in heads] == [(b"login.test:443", True)]


def test_an_apps_token_is_narrowed_and_works_with_the_graphql_rule(mint, web, with_secrets, sandbox, tmp_path):
    forge = web(handler=guarded_by(mint, Forge), tls=server_context("api.test"))
    narrowing = {"repositories": ["app"], "permissions": {"contents": "write"}}
    allow = rule("api.test", forge.port, credential={"secret": "app"}, graphql={"query": ["*"]})
    client = sandbox(with_secrets([allow], {"app": mint.github_app(tmp_path, **narrowing)}), forge)

    assert "data" in client.post("/graphql", json={"query": "{repository{id}}"}).json()
    assert "errors" in client.post("/graphql", json={"query": "mutation{mergePullRequest{id}}"}).json()
    assert (mint.asked, len(forge.requests)) == ([narrowing], 1)


def test_a_minted_token_and_its_client_secret_are_scanned_for(mint, begin, web, sandbox):
    other = web(tls=server_context("other.test"))
    proxy, client = begin(rule("other.test", other.port, scan="secrets"))
    assert client.get("/").status_code == 200
    for text in (*mint.expiries, mint.client_secret):
        reply = sandbox(proxy, other, "other.test").post("/", content=f"see {text}")
        assert reply.json()["reason"] == "secret_detected"


def check(folder, sources, allow, *flags, **environment):
    (folder / "egress.yaml").write_text(policy_text(allow))
    (folder / "secrets.yaml").write_text(yaml.safe_dump({"secrets": sources}))
    CA.cert_pem.write_to_path(folder / "ca.pem")
    settings = {"EGRESSGATE_SECRETS": "secrets.yaml", "EGRESSGATE_ORIGIN_CA": "ca.pem"}
    return egressgate("check", *flags, cwd=folder, **settings | environment)


def test_check_fetches_secrets_only_when_asked_and_prints_none(mint, tmp_path):
    sources = {"api": mint.oauth2(), "app": mint.github_app(tmp_path), "unset": {"env": "UNSET"}}
    allow = [{"id": name, "host": f"{name}.test", "credential": {"secret": name}} for name in ("api", "absent")]
    assert (check(tmp_path, sources, allow, CLIENT=mint.client_secret).returncode, mint.connections) == (0, 0)

    result = check(tmp_path, sources, allow, "--secrets", CLIENT=mint.client_secret)

    said = result.stdout + result.stderr
    for line in ("works secret api", "works secret app", "secret unset: it is empty", "rule absent: its secret absent"):
        assert line in said
    assert (result.returncode, len(mint.asked), "minted-" in said, mint.client_secret in said) == (1, 2, False, False)
    report = json.loads(check(tmp_path, sources, allow, "--secrets", "--json", CLIENT=mint.client_secret).stdout)
    assert (report["secrets"], list(report["gaps"])) == ({"api": None, "app": None, "unset": "it is empty"}, ["absent"])


@pytest.mark.parametrize(
    ("source", "fix"),
    [
        ({"oauth2": {"token_url": "http://login.test", "client_id": "a", "client_secret": {"env": "A"}}}, "https://"),
        (
            {"oauth2": {"token_url": "https://login.test", "client_id": "a", "client_secret": "pasted-here"}},
            "{env: NAME}",
        ),
        ({"github_app": {"app_id": 1, "installation": 2, "key": {"env": "A"}, "repositories": []}}, "is empty"),
        ({"github_app": {"app_id": 1, "key": {"env": "A"}}}, "needs `installation`"),
        ({"aws": {}, "cache": "1h"}, "Remove `cache`"),
    ],
)
def test_a_wrong_source_names_its_fix(tmp_path, source, fix):
    result = check(tmp_path, {"a": source}, [], "--secrets")
    assert result.returncode
    assert fix in result.stderr
    assert "pasted-here" not in result.stderr
