"""Several credentials in one rule, and one in the query."""

import secrets
from urllib.parse import parse_qsl, quote, urlsplit

import pytest

from egressgate import load_policy
from egressgate.proxy.policy.diff.diff import diff
from tests.lab.origins import Handler, server_context
from tests.lab.process import egressgate, policy_text, rule

KEYS = {"ONE": f"{secrets.token_hex(8)}+/=&x", "TWO": secrets.token_hex(12)}
SOURCES = {"one": {"env": "ONE"}, "two": {"env": "TWO"}}
BOTH = [
    {"secret": "one", "query": "appid", "placeholder": "APP_ID"},
    {"secret": "two", "header": "X-App", "placeholder": "APP_KEY"},
]


class Redirecting(Handler):
    def do_GET(self):
        said = f"{self.path} {self.headers['X-App']}"
        self.answer(said.encode(), 302, Location=f"/v2{self.path}", Link=f"</login?next={quote(self.path, safe='')}>")


def test_each_secret_goes_in_its_place_and_none_comes_back(with_secrets, web, sandbox):
    origin = web(handler=Redirecting, tls=server_context("api.test"))
    proxy = with_secrets([rule("api.test", origin.port, credential=BOTH)], SOURCES, KEYS, audit_paths=True)

    reply = sandbox(proxy, origin).get("/a?q=1&appid=own&AppId=own", headers={"X-App": "own"})

    (seen,) = origin.requests
    assert parse_qsl(urlsplit(seen.path).query) == [("q", "1"), ("appid", KEYS["ONE"])]
    assert seen.headers.get_all("X-App") == [KEYS["TWO"]]
    assert reply.headers["Location"] == "/v2/a?q=1&appid=REDACTED"
    assert proxy.record(method="GET")["credential"] == "one, two"
    proxy.stop()
    everything = f"{reply.headers.raw}{reply.text}{proxy.log.read_text()}{proxy.output}"
    assert not any(key[:16] in everything for key in KEYS.values())


def test_one_missing_secret_refuses_the_request(with_secrets, web, sandbox):
    origin = web(tls=server_context("api.test"))
    proxy = with_secrets([rule("api.test", origin.port, credential=BOTH)], SOURCES, {"ONE": KEYS["ONE"]})
    assert sandbox(proxy, origin).get("/").json()["reason"] == "secret_unavailable"
    assert origin.requests == []


def test_a_sandbox_gets_a_placeholder_for_each(with_secrets):
    signing = {"secret": "aws", "sigv4": {"services": ["s3"]}}
    proxy = with_secrets([rule("api.test", 443, credential=BOTH), rule("s3.test", 443, credential=signing)], SOURCES)
    said = proxy.cli("env").stdout
    for name in ("APP_ID", "APP_KEY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        assert f"{name}=added-by-egressgate" in said


@pytest.mark.parametrize(
    ("credential", "fix"),
    [
        ([{"secret": "a"}, {"secret": "b"}], "its own `header` or `query`"),
        ({"secret": "a", "query": "key", "header": "X-Key"}, "no `header` or `basic`"),
        ({"secret": "a", "sigv4": {"services": ["s3", "STS"]}}, "never signed for"),
        ({"secret": "a", "sigv4": {}}, "needs `services`"),
        ({"secret": "a", "sigv4": {"services": ["*"]}}, "one service's signing name"),
        ({"secret": "a", "sigv4": {"services": ["s3"]}, "keep": ["Authorization"]}, "Remove `keep`"),
    ],
)
def test_a_credential_that_cannot_work_does_not_load(tmp_path, credential, fix):
    (tmp_path / "egress.yaml").write_text(policy_text([{"host": "api.test", "credential": credential}]))
    result = egressgate("check", cwd=tmp_path)
    assert result.returncode
    assert fix in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (BOTH[0], BOTH),
        (BOTH[0], BOTH[0] | {"query": "other"}),
        ({"secret": "a", "sigv4": {"services": ["s3"]}}, {"secret": "a", "sigv4": {"services": ["s3", "iam"]}}),
    ],
)
def test_diff_calls_another_secret_place_or_service_a_widening(tmp_path, before, after):
    for name, credential in {"old.yaml": before, "new.yaml": after}.items():
        (tmp_path / name).write_text(policy_text([{"host": "api.test", "credential": credential}]))
    old, new = load_policy(tmp_path / "old.yaml"), load_policy(tmp_path / "new.yaml")
    assert "wider" in {change.shift.direction for change in diff(old, new, 0)}
    assert old.digest != new.digest
