"""Trading a platform's token for a proxy token. The issuer is a mock, with the claims of a GitHub Actions job."""

import base64
import hashlib
import hmac
import json
import subprocess
import time
from contextlib import closing

import httpx
import pytest
import yaml
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from tests.lab import wire
from tests.lab.issuers import Platform, rsa_key
from tests.lab.process import BIN, clean_environment, egressgate, policy_text, rule
from tests.lab.waiting import eventually


@pytest.fixture
def platform(cleanup):
    return cleanup.enter_context(closing(Platform()))


@pytest.fixture
def trusting(prepare):
    def trusting(*entries, allow=(), **options):
        proxy = prepare(text=policy_text(allow, identity="required"), **options)
        proxy.settings["issuers"] = proxy.folder / "issuers.yaml"
        proxy.settings["issuers"].write_text(yaml.safe_dump({"issuers": list(entries)}))
        return proxy

    return trusting


def trade(proxy, token, renew=None):
    headers = {"Authorization": f"Bearer {token}"} | ({"Egressgate-Renew": renew} if renew else {})
    return httpx.post(
        f"{proxy.url}/.well-known/egressgate/token", headers=headers, trust_env=False, verify=False, timeout=30
    )


def forged(token, algorithm, key=None):
    def encoded(data):
        return base64.urlsafe_b64encode(data).decode().rstrip("=")

    signed = f"{encoded(json.dumps({'alg': algorithm, 'kid': 'first'}).encode())}.{token.split('.')[1]}"
    return f"{signed}.{encoded(hmac.digest(key, signed.encode(), hashlib.sha256)) if key else ''}"


@pytest.mark.also("mitmdump")
def test_a_job_trades_its_token_and_is_known_by_its_claims(platform, trusting, web):
    origin = web()
    proxy = trusting(platform.entry(), allow=[rule("api.test", origin.port, agents=["ci-74"])]).start()
    (file := proxy.folder / "jwt").write_text(offered := platform.token() + "\n")

    token = egressgate("token", "exchange", "--jwt-file", file, HTTPS_PROXY=proxy.url).stdout.strip()

    assert proxy.get("api.test", origin.port, "/", wire.basic("ci-74", token)).status == 200
    assert proxy.record(verdict="allow")["principal"] == "builder"
    assert proxy.record("token", action="issued", agent="ci-74")["actor"] == platform.url
    assert not any(text in proxy.log.read_text() + proxy.output for text in (token, offered.split(".")[2].strip()))


def test_a_token_that_is_wrong_in_any_way_is_refused_on_record(platform, trusting):
    proxy, now = trusting(platform.entry()).start(), int(time.time())
    public = rsa_key("first").public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    wrong = {
        "issuer": platform.token(iss=f"{platform.url}/"),
        "audience": platform.token(aud="another"),
        "no audience": platform.token(aud=None),
        "expired": platform.token(exp=now - 120),
        "never expires": platform.token(exp=None),
        "not yet valid": platform.token(nbf=now + 600),
        "another owner": platform.token(repository_owner_id="650"),
        "no owner": platform.token(repository_owner_id=None),
        "no agent": platform.token(repository_id=None),
        "a pattern as agent": platform.token(repository_id="*"),
        "another key": platform.token("stranger", kid="first"),
        "no algorithm": forged(platform.token(), "none"),
        "the public key as a secret": forged(platform.token(), "HS256", public),
        "an algorithm that is a list": forged(platform.token(), ["RS256"]),
        "no token": "a.b.c",
    }
    reasons = {name: trade(proxy, token).json().get("reason") for name, token in wrong.items()}
    assert reasons == dict.fromkeys(wrong, "bad_token")
    assert proxy.records("token") == []
    assert eventually(lambda: proxy.records(via="exchange", reason="bad_token"))
    assert trade(proxy, platform.token()).status_code == 200


def test_keys_rotate_and_unknown_ones_cause_few_fetches(platform, trusting):
    proxy = trusting(platform.entry()).start()
    assert [trade(proxy, platform.token()).status_code for _ in range(3)] == [200] * 3
    assert [seen.path for seen in platform.requests].count("/keys") == 1

    platform.key_names = ["second"]
    assert trade(proxy, platform.token("second")).status_code == 200
    assert trade(proxy, platform.token("first")).json()["reason"] == "bad_token"
    assert not any(trade(proxy, platform.token(kid=f"k{number}")).is_success for number in range(40))
    assert [seen.path for seen in platform.requests].count("/keys") <= 4


def test_an_issuer_that_cannot_be_reached_gives_no_token(platform, trusting):
    proxy = trusting(platform.entry()).start()
    platform.close()
    assert trade(proxy, platform.token()).json()["reason"] == "origin_error"


def test_the_exchange_is_rate_limited_for_each_agent(platform, trusting):
    proxy, token = trusting(platform.entry()).start(), platform.token()
    replies = [trade(proxy, token) for _ in range(40)]
    assert [reply.status_code for reply in replies[:20]] == [200] * 20
    assert any(reply.status_code == 429 and reply.headers["Retry-After"] for reply in replies)
    assert trade(proxy, platform.token(repository_id="75")).status_code == 200


@pytest.mark.also("redis")
def test_exchanging_again_undoes_no_halt_and_no_revocation(platform, trusting, flavour):
    proxy = trusting(platform.entry()).start()
    token = trade(proxy, platform.token()).json()["token"]
    proxy.cli("halt", "--agent", "ci-*")
    assert trade(proxy, platform.token()).json()["reason"] == "halted"
    proxy.cli("halt", "--agent", "ci-*", "--lift")

    assert proxy.cli("token", "revoke", token).returncode == 0
    proxy.stop()
    proxy.start()
    assert [trade(proxy, platform.token(), each).json()["reason"] for each in (None, token)] == ["revoked"] * 2

    assert proxy.cli("token", "revoke", "--agent", "ci-74", "--release").returncode == 0
    assert trade(proxy, platform.token()).status_code == 200


def test_only_its_own_identity_renews_a_token(platform, trusting):
    proxy = trusting(platform.entry()).start()
    token = trade(proxy, platform.token()).json()["token"]
    by_admin = proxy.call("tokens", agent="ci-74", principal="builder").json()["token"]
    assert trade(proxy, platform.token(), token).json()["token"] == token
    assert trade(proxy, platform.token(repository_id="75"), token).json()["reason"] == "bad_token"
    assert trade(proxy, platform.token(), by_admin).json()["reason"] == "bad_token"
    assert trade(proxy, platform.token(), "egt_short").json()["reason"] == "bad_token"


@pytest.mark.parametrize("claims", [None, {}, {"aud": "egressgate"}, {"sub": "*"}, {"sub": ["a", "**"]}])
def test_an_entry_that_pins_nothing_does_not_load(platform, trusting, claims):
    entry = {key: value for key, value in platform.entry(claims=claims).items() if value is not None}
    proxy = trusting(entry).launch()
    assert proxy.process.wait(60) != 0
    assert "pins no claim beyond the audience" in proxy.output


def test_an_entry_that_gives_nothing_does_not_load(platform, trusting):
    proxy = trusting({"issuer": platform.url, "audience": "a", "claims": {"sub": "b"}, "scopes": {}}).launch()
    assert proxy.process.wait(60) != 0
    assert "gives nothing" in proxy.output


def test_a_job_gets_its_variables_from_a_pipe(platform, trusting, web):
    origin = web()
    proxy = trusting(platform.entry(), allow=[rule("api.test", origin.port)]).start()
    script = f"""{BIN}/egressgate token exchange --proxy {proxy.url} --jwt-file /dev/stdin --env-file proxy.env
    . ./proxy.env; curl -fsS http://api.test:{origin.port}/"""
    options = {"cwd": proxy.folder, "env": clean_environment(), "input": platform.token(), "text": True}
    assert subprocess.check_output(["sh", "-ec", script], **options) == "hello"
    assert (proxy.folder / "proxy.env").stat().st_mode & 0o007 == 0


def test_a_person_has_their_groups_scopes_and_is_the_actor(platform, trusting):
    people = {"issuer": platform.url, "audience": "console", "scopes": {"security": ["all"], "staff": ["read"]}}
    proxy = trusting(people, platform.entry()).start()

    def person(*groups, **more):
        return platform.token(aud="console", email="someone@corp.example", groups=groups, **more)

    def issue(bearer):
        return proxy.call("tokens", bearer, agent="a", principal="p").status_code

    assert proxy.call("tokens", person("staff"), "GET").status_code == 200
    refused = person("staff"), person("guests"), person("security", email_verified=False), platform.token()
    assert [issue(each) for each in refused] == [403, 401, 401, 401]
    assert trade(proxy, person("security")).json()["reason"] == "bad_token"
    assert issue(person("security")) == issue(proxy.token) < 300
    assert [record["actor"] for record in proxy.records("token")] == ["someone@corp.example", "admin"]

    proxy.settings["issuers"].write_text("issuers: [{issuer: broken}]")
    eventually(lambda: proxy.metric("egress_issuers_stale") == 1)
    assert issue(person("security")) < 300
    proxy.settings["issuers"].write_text("issuers: []")
    eventually(lambda: issue(person("security")) == 401)


@pytest.mark.parametrize("narrowed", [{"taints": ["private"]}, {"only_hosts": ["other.test"]}])
def test_a_sandbox_cannot_trade_for_a_name_that_is_free_of_its_limits(platform, trusting, narrowed):
    proxy = trusting(platform.entry()).start()
    assert proxy.call("tokens", agent="box", principal="p", address="127.0.0.1", **narrowed).status_code == 201
    refusal = trade(proxy, platform.token())
    assert (refusal.is_success, "has an identity already" in refusal.text) == (False, True)
    assert proxy.records("token", agent="ci-74") == []


def test_a_job_that_trades_again_keeps_its_taint(platform, trusting, web):
    wiki, other = web(), web()
    allow = [rule("wiki.test", wiki.port, taint="private"), rule("other.test", other.port)]
    proxy = trusting(platform.entry(), allow=allow).start()

    def login():
        return wire.basic("ci-74", trade(proxy, platform.token()).json()["token"])

    assert proxy.get("wiki.test", wiki.port, "/", login()).status == 200
    assert (proxy.get("other.test", other.port, "/", login()).json["reason"], other.connections) == ("tainted", 0)
