"""What the policy's own tools say of public rules and taints."""

import json

import pytest

from egressgate import PolicyError
from egressgate.proxy.policy.diff.diff import diff
from egressgate.review.lint import lint
from tests.behaviour.review.conftest import NOW

WEB = {"host": "*", "public": True, "requests": ["GET,HEAD /**"]}
WIKI = {"host": "wiki.test", "taint": "private"}
MODEL = {"host": "model.test", "model": {"api": "anthropic", "models": ["*"]}, "tolerates": ["private"]}
PACKAGES = {"host": "npm.test", "packages": {"ecosystem": "npm", "index": "https://npm.test/"}}


@pytest.mark.parametrize(
    ("allow", "more", "said"),
    [
        (["*"], {}, "would allow everything"),
        ([WEB | {"public": False}], {}, "would allow everything"),
        ([WEB | {"host": ".a.test"}], {}, 'has host: "*"'),
        ([WEB | {"credential": {"secret": "a"}}], {}, "cannot have `credential`"),
        ([WEB | {"resolves_to": ["10.0.0.0/8"]}], {}, "cannot have `resolves_to`"),
        ([WIKI], {"identity": "optional"}, "Remove `identity: optional`"),
        ([WIKI | {"taint": "a b"}], {}, "a taint's name"),
        ([{"host": "wiki.test", "id": "first"}, WIKI], {}, "cancels"),
        ([{"host": "*", "public": True, "id": "all"}, WEB], {}, "cancels"),
    ],
)
def test_what_does_not_load(policy, allow, more, said):
    with pytest.raises(PolicyError) as error:
        policy(allow, **more)
    assert said in str(error.value)


def test_a_team_takes_a_name_from_the_public_rule_for_its_own_agents_alone(company):
    loaded = company({"ml": {"allow": ["a.test:22"]}, "web": {}}, [WEB])
    assert [loaded.explain("a.test", NOW, agent=agent).passes for agent in ("ml-1", "web-1")] == [False, True]
    with pytest.raises(PolicyError, match="not granted private"):
        company({"ml": {"allow": [{"host": "a.test", "tolerates": ["private"]}]}})


def test_a_provider_may_not_fetch_what_would_taint(policy):
    loaded = policy([WEB, WIKI, MODEL])
    asked = [f"url:https://{host}/" for host in ("news.test", "wiki.test")]
    assert [loaded.explain("model.test", NOW, agent="a", operation=each).passes for each in asked] == [True, False]


@pytest.mark.parametrize(
    ("allow", "codes"),
    [
        ([WEB, WIKI | {"credential": {"secret": "a"}}, MODEL | {"credential": {"secret": "a"}}], []),
        ([WEB, {"host": "a.test", "credential": {"secret": "a"}}], ["missing_taint"]),
        ([WEB, {"host": "a.test", "resolves_to": ["10.0.0.1"]}, {"host": "10.0.0.2"}], ["missing_taint"] * 2),
        ([WEB | {"agents": ["a"]}, {"host": "10.0.0.2", "agents": ["b"]}], []),
        ([WEB, PACKAGES], ["public_mirrors"]),
        ([{"host": "*", "public": True}], ["public_tunnel"]),
    ],
)
def test_the_warnings(policy, allow, codes):
    loaded = policy([{"purpose": "work"} | rule for rule in allow])
    assert [finding.code for finding in lint(loaded, "egress.yaml", NOW)] == codes


@pytest.mark.parametrize(
    ("old", "new", "opens"),
    [
        ([WIKI], [WIKI, WEB], True),
        ([WIKI, WEB], [WIKI], False),
        ([WEB, WIKI], [WEB], True),  # The wiki is then public, and taints nobody.
        ([WEB, {"host": "a.test", "port": 22}], [WEB], True),
        ([{"host": "wiki.test"}], [WIKI], False),
        ([WIKI, {"host": "a.test"}], [WIKI, {"host": "a.test", "taint": "private"}], True),  # It tolerates its own.
        ([WIKI], [WIKI | {"taint": "other"}], True),
        ([WIKI, MODEL], [WIKI, MODEL | {"tolerates": []}], False),
        ([WIKI, WEB], [WIKI, WEB, WEB | {"id": "second", "tolerates": ["private"]}], True),
    ],
)
def test_what_diff_calls_a_widening(policy, old, new, opens):
    changes = diff(policy(old), policy(new), NOW)
    assert (bool(changes), any(change.opens for change in changes)) == (True, opens)


def test_a_teams_new_public_rule_is_a_widening(company):
    assert any(change.opens for change in diff(company({"ml": {}}), company({"ml": {"allow": [WEB]}}), NOW))


def test_explain_tests_and_flows(policy, run):
    git = {"host": "git.test", "git": {"repos": ["a/b"], "push": ["refs/heads/x"]}, "tolerates": ["private"]}
    tests = [{"deny": "news.test", "agent": "a", "taint": "private"}, {"allow": "news.test", "agent": "a"}]
    policy([WEB, WIKI, MODEL, git], tests=tests)
    assert "(tainted)" in run("explain", "news.test", "--agent=a", "--taint=private").stdout
    report = json.loads(run("check", "--flows", "--json").stdout)
    assert (report["ok"], report["tests"]) == (True, 2)
    assert [(each["hosts"], each["carries"]) for each in report["flows"][0]["outlets"]] == [
        (["wiki.test"], "any upload"),
        (["model.test"], "a prompt to any account"),
        (["git.test"], "a push to refs/heads/x"),
    ]
    assert "git.test: a push" in run("check", "--flows").stdout


def test_allow_writes_the_web_once_and_then_opens_one_host_further(policy, run):
    policy()
    assert [run("allow", "--preset=web").stdout.split()[0] for _ in range(2)] == ["Added", "egress.yaml"]
    assert run("check", "--strict").returncode == 0
    assert "warning" not in run("allow", "a.test", "--request=POST /search").stdout
    assert "b.test:80 is now refused" in run("allow", "b.test").stdout
    asked = [("a.test/x", "GET"), ("a.test/search", "POST"), ("a.test/x", "POST"), ("b.test", "PUT"), ("c.test", "PUT")]
    assert [run("explain", f"https://{url}", "--method", method).returncode for url, method in asked] == [0, 0, 1, 0, 1]
