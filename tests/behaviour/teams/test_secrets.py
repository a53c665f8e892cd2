"""A team's rule may use only a secret that has `hosts`."""

import json

import pytest
import yaml

from tests.lab import wire
from tests.lab.origins import server_context
from tests.lab.process import policy_text, rule
from tests.lab.waiting import eventually


@pytest.fixture
def origin(web):
    return web(tls=server_context("*.lab.test"))


@pytest.fixture
def prepared(prepare, origin, teams):
    """The top level and the team each have a rule with the secret. The team's lies within a wider one without it."""
    with_secret = {"credential": {"secret": "hub"}}
    allow, granted = [rule("top.lab.test", origin.port, **with_secret)], [teams[0] | {"secrets": ["hub"]}]
    proxy = prepare(text=policy_text(allow, teams=granted))
    own = [rule("hub.lab.test", origin.port, id="hub", **with_secret), rule("*.lab.test", origin.port, inspect=True)]
    (proxy.folder / "ml.yaml").write_text(policy_text(own))
    proxy.state.mkdir()
    return proxy


def save_secret(proxy, **more):
    (proxy.state / "secrets.yaml").write_text(yaml.safe_dump({"secrets": {"hub": {"command": "echo words", **more}}}))


def test_the_rule_follows_the_secrets_file_and_the_others_stay(prepared, origin):
    save_secret(prepared)
    proxy = prepared.start()
    ml = proxy.login("ml-1")

    def sent(name):
        with proxy.tls(f"{name}.lab.test", origin.port, inspected=True, headers=[ml]) as sock:
            assert wire.ask(sock, wire.request("/", f"{name}.lab.test")).status == 200
        return origin.requests[-1].headers["Authorization"]

    def assert_refused():
        before, reply = len(origin.requests), proxy.connect(f"hub.lab.test:{origin.port}", ml)
        assert (reply.outcome, len(origin.requests)) == ((403, "secret_unavailable"), before)
        assert "`hosts: [hub.lab.test]`" in reply.json["detail"]
        assert (proxy.metric("egress_team_stale"), sent("top"), sent("other")) == (1, "Bearer words", None)

    assert_refused()
    assert "rule ml/hub does not load" in proxy.record("team", action="rejected")["detail"]
    save_secret(proxy, hosts=["hub.lab.test"])
    assert proxy.record("team", action="loaded")
    assert sent("hub") == "Bearer words"
    with proxy.tls("hub.lab.test", origin.port, inspected=True, headers=[ml]) as sock:
        save_secret(proxy)
        eventually(lambda: proxy.records("close", reason="revoked"))
        assert wire.read_to_end(sock) == b""
    assert_refused()
    proxy.reload(proxy.policy.read_text() + "# Again.\n")
    assert_refused()


def test_check_and_explain_say_so_and_fetch_nothing(prepared, origin):
    def run(*words):
        return prepared.cli(*words, "--policy", prepared.policy)

    command = ["touch", str(prepared.folder / "fetched")]
    save_secret(prepared, command=command)
    for result in (run("check"), run("check", "--team", "ml")):
        assert (result.returncode, "ml.yaml:3: rule ml/hub does not load" in result.stderr) == (2, True)
        assert "`hosts: [hub.lab.test]`" in result.stderr
    explained = run("explain", f"hub.lab.test:{origin.port}", "--team", "ml", "--json")
    assert json.loads(explained.stdout)["reason"] == "secret_unavailable"
    save_secret(prepared, command=command, hosts=["hub.lab.test"])
    assert (run("check").returncode, (prepared.folder / "fetched").exists()) == (0, False)
