"""Teams: who decides, what a team's file may say, and what happens when it is broken."""

import errno
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from egressgate import PolicyError, load_policy
from egressgate.proxy.policy.load.fallback import TeamFallback
from egressgate.proxy.policy.load.files import MAX_SIZE, MAX_VALUES, Files
from egressgate.proxy.policy.load.loader import PolicyLoader

NOW = 1_800_000_000
ML = {"name": "ml", "agents": ["ml-*"], "file": "ml.yaml", "owner": "#ml"}
WEB = {"name": "web", "agents": ["web-*", "site"], "file": "web.yaml"}


class InMemory(Files):
    def __init__(self, top, **teams):
        contents = {
            "egress": {"egress": {"identity": "optional", "teams": [ML, WEB], **top}},
            "ml": {"allow": []},
            "web": {"allow": []},
        } | teams
        self.contents = {f"{name}.yaml": each for name, each in contents.items() if each is not None}

    def read(self, path, max_bytes):
        if isinstance(
            content := self.contents.get(str(path), FileNotFoundError(errno.ENOENT, "No such file")), OSError
        ):
            raise content
        return (content if isinstance(content, str) else yaml.dump(content, Dumper=yaml.CSafeDumper)).encode()


def strictly(top=None, **teams):
    return load_policy(files=InMemory(top or {}, **teams))


class Running:
    """Loads again and again, as a proxy does."""

    def __init__(self):
        self._loader, self._fallback = PolicyLoader(Path("egress.yaml"), MAX_SIZE, MAX_VALUES), TeamFallback()

    def load(self, top=None, **teams):
        return self._fallback.settle(self._loader.load(InMemory(top or {}, **teams), lambda path: None), NOW)[0]


def outcome(policy, target, agent, *addresses, method=None):
    decision = policy.explain(target, NOW, addresses, agent=agent, method=method)
    return decision.verdict.value, decision.reason.value, decision.rule


def test_a_teams_rules_are_for_its_own_agents_and_carry_its_name():
    policy = strictly(ml={"allow": ["hub.test", {"id": "gpu", "host": "gpu.test", "agents": ["*-gpu"]}]})
    assert outcome(policy, "hub.test:443", "ml-1") == ("allow", "allowed", "ml/hub.test:443")
    assert outcome(policy, "gpu.test:443", "ml-gpu") == ("allow", "allowed", "ml/gpu")
    assert outcome(policy, "gpu.test:443", "ml-1") == ("deny", "wrong_agent", "ml/gpu")
    for stranger in ("web-1", "web-gpu", "other", None):
        for host in ("hub.test", "gpu.test"):
            assert outcome(policy, f"{host}:443", stranger) == ("deny", "default_deny", None)


def test_the_top_level_decides_first_even_against_a_more_specific_rule_of_the_team():
    top = {"allow": [{"id": "read", "host": "*.s3.test", "requests": ["GET /**"]}], "deny_explicit": [".paste.test"]}
    policy = strictly(top, ml={"allow": ["models.s3.test", "models.s3.test:8443", "a.paste.test"]})
    assert outcome(policy, "https://models.s3.test/", "ml-1", method="PUT") == ("deny", "request_not_allowed", "read")
    assert outcome(policy, "models.s3.test:8443", "ml-1")[0] == "allow"
    assert outcome(policy, "a.paste.test:443", "ml-1")[:2] == ("deny", "explicit_deny")


def test_a_teams_deny_binds_its_own_agents_only():
    policy = strictly({"allow": ["shared.test"]}, ml={"deny_explicit": ["shared.test"]})
    assert outcome(policy, "shared.test:443", "ml-1") == ("deny", "explicit_deny", "ml/shared.test")
    assert [outcome(policy, "shared.test:443", agent)[0] for agent in ("web-1", None)] == ["allow", "allow"]


def test_no_team_takes_a_host_from_another():
    policy = strictly(ml={"allow": ["*.s3.test"]}, web={"allow": ["models.s3.test"]})
    assert outcome(policy, "models.s3.test:443", "ml-1") == ("allow", "allowed", "ml/*.s3.test:443")
    assert outcome(policy, "models.s3.test:443", "site") == ("allow", "allowed", "web/models.s3.test:443")


@pytest.mark.parametrize(("top", "own", "ml", "others"), [
    ("enforce", {"mode": "report"}, "would_deny", "deny"),
    ("report", {"mode": "enforce"}, "deny", "would_deny"),
    ("report", {}, "would_deny", "would_deny"),
])  # fmt: skip
def test_a_team_has_its_own_mode(top, own, ml, others):
    policy = strictly({"mode": top, "teams": [ML | own, WEB], "allow": ["shared.test"], "deny_explicit": ["no.test"]})
    assert [outcome(policy, "new.test:443", agent)[0] for agent in ("ml-1", "web-1", None)] == [ml, others, others]
    assert [outcome(policy, target, "ml-1")[0] for target in ("no.test:443", "shared.test:22")] == ["deny", "deny"]


def test_a_teams_report_mode_does_not_loosen_a_top_level_content_rule():
    rule = {"host": "mcp.test", "mcp": {"tools": ["read"]}}
    teams = [ML | {"mode": "report"}]
    for top, own, verdict in (([rule], [], "deny"), ([], [rule], "would_deny")):
        policy = strictly({"teams": teams, "allow": top}, ml={"allow": own})
        assert policy.explain("mcp.test:443", NOW, agent="ml-1", operation="tool:delete").verdict == verdict


def test_a_refusal_says_whom_to_ask():
    paste = {"hosts": ["a.test", "b.test"], "owner": "#security", "message": "Use the wiki."}
    policy = strictly({"deny_explicit": [paste]}, ml={"allow": [{"host": "hub.test", "requests": ["GET /**"]}]})
    for host in paste["hosts"]:
        told = policy.explain(f"{host}:443", NOW).to_dict()
        assert (told["owner"], told["message"]) == ("#security", "Use the wiki.")
        assert "Use the wiki." in told["detail"]
    assert policy.explain("https://hub.test/", NOW, agent="ml-1", method="PUT").to_dict()["owner"] == "#ml"
    assert policy.explain("new.test:443", NOW, agent="ml-1").to_dict()["owner"] == "#ml"
    assert "owner" not in policy.explain("new.test:443", NOW, agent="web-1").to_dict()


@pytest.mark.parametrize(("rule", "grant"), [
    ({"host": "a.test", "credential": {"secret": "hub"}}, {"secrets": ["hub"]}),
    ({"host": "a.test", "credential": [{"secret": "hub"}, {"secret": "b", "query": "k"}]}, {"secrets": ["hub", "b"]}),
    ({"host": "a.test", "resolves_to": ["10.30.1.0/24"]}, {"resolves_to": ["10.30.0.0/16"]}),
    ({"host": "a.test", "resolves_to": ["host-gateway"]}, {"resolves_to": ["host-gateway"]}),
    ({"host": "10.30.0.7"}, {"resolves_to": ["10.30.0.0/16"]}),
    ({"host": "[::ffff:10.30.0.7]"}, {"resolves_to": ["10.30.0.0/16"]}),
    ({"host": "8.0.0.0/6"}, {"resolves_to": ["8.0.0.0/6"]}),
])  # fmt: skip
def test_a_team_uses_only_what_it_is_granted(rule, grant):
    near_miss = {"secrets": ["other"], "resolves_to": ["10.30.1.0/25"]}
    with pytest.raises(PolicyError, match=rf"ml.yaml:\d+: in team ml, team ml is not granted .* `{min(grant)}`"):
        strictly({"teams": [ML | near_miss, WEB | grant]}, ml={"allow": [rule]})
    assert len(strictly({"teams": [ML | grant]}, ml={"allow": [rule]}).allows) == 1


@pytest.mark.parametrize(("content", "complaint"), [
    ({"mode": "report"}, "cannot set `mode`"),
    ({"identity": "optional"}, "cannot set `identity`"),
    ({"default": "ask"}, "cannot set `default`"),
    ({"include": ["web.yaml"]}, "cannot have `include`"),
    ({"teams": [WEB]}, "or `teams`"),
    ({"allow": [{"host": "db.test", "port": 5432, "listen": 15432}]}, "`listen` opens a port for every team"),
    ({"tests": [{"deny": "a.test:443", "agent": "web-1"}]}, "web-1 is not in team ml"),
    ("", "the file is empty"),
    (None, "cannot read ml.yaml"),
])  # fmt: skip
def test_what_a_teams_file_cannot_say(content, complaint):
    with pytest.raises(PolicyError, match=complaint):
        strictly(ml=content)


@pytest.mark.parametrize(("top", "complaint"), [
    ({"teams": [ML, WEB | {"agents": ["*-1"]}]}, "an agent can be in only one team"),
    ({"teams": [ML, WEB | {"name": "ml"}]}, "also named ml"),
    ({"teams": [ML, WEB | {"file": "./ml.yaml"}]}, "has the same file"),
    ({"teams": [ML | {"agents": []}]}, "has no agents"),
    ({"teams": [{"name": "ml", "agents": ["a"]}]}, "has no `file`"),
    ({"teams": [ML | {"name": "M/L"}]}, "a team's name starts with a letter"),
    ({"allow": [{"id": "ml/hub", "host": "a.test"}]}, "belong to team ml"),
])  # fmt: skip
def test_a_bad_entry_is_a_problem_of_the_whole_policy(top, complaint):
    with pytest.raises(PolicyError, match=complaint):
        Running().load(top)


def test_a_broken_file_keeps_its_teams_last_good_rules_and_the_rest_reloads():
    proxy = Running()
    proxy.load(ml={"allow": ["hub.test", "old.test"]})
    for broken in ("allow: [", None, {"allow": ["10.0.0.1"]}):
        policy = proxy.load({"deny_explicit": ["old.test"]}, ml=broken, web={"allow": ["cdn.test"]})
        asked = [("hub.test:443", "ml-1"), ("old.test:443", "ml-1"), ("cdn.test:443", "web-1")]
        assert [outcome(policy, *each)[0] for each in asked] == ["allow", "deny", "allow"]
        assert (bool(policy.teams["ml"].problem), policy.teams["web"].problem) == (True, None)
    assert proxy.load().teams["ml"].problem is None


@pytest.mark.parametrize(
    "broken", ["allow: [", "", None, OSError(errno.EACCES, "Denied"), {"deny_explict": ["a.test"]}]
)
def test_with_no_good_rules_yet_a_teams_agents_are_refused(broken):
    top, proxy = {"teams": [ML | {"mode": "report"}, WEB], "allow": ["shared.test"]}, Running()
    for _ in range(2):
        policy = proxy.load(top, ml=broken)
        assert {outcome(policy, f"{host}.test:443", "ml-1")[1] for host in ("shared", "new")} == {"team_not_loaded"}
        assert outcome(policy, "shared.test:443", "web-1")[0] == "allow"
    mended = proxy.load(top)
    assert (outcome(mended, "shared.test:443", "ml-1")[0], mended.digest != policy.digest) == ("allow", True)


def test_a_file_that_would_take_too_long_to_read_or_to_decide_by_is_refused():
    hosts, requests = [f"h{n}.test" for n in range(2000)], [f"GET /{n}" for n in range(2000)]
    with pytest.raises(PolicyError, match="`hosts` expanded, the policy has more than 2,000,000 values"):
        strictly(ml={"allow": [{"hosts": hosts, "requests": requests}]})
    agents = [f"ml-{n}" for n in range(9999)]
    for key in ("allow", "deny_explicit"):
        assert strictly(ml={key: [{"host": "a.test", "agents": agents}]}).teams["ml"].problem is None
        with pytest.raises(PolicyError, match=r"the rules for a\.test have more than 10,000"):
            strictly(ml={key: [{"host": "a.test", "agents": agents}, "a.test:22"]})


def test_a_broken_file_does_not_keep_a_grant_or_an_agent_that_was_withdrawn():
    proxy, rules = Running(), [{"host": "hub.test", "credential": {"secret": "hub"}}, "plain.test"]
    proxy.load({"teams": [ML | {"secrets": ["hub"]}]}, ml={"allow": rules})
    policy = proxy.load({"teams": [ML | {"agents": ["ml-2"]}]}, ml={"allow": rules})
    asked = [("hub.test:443", "ml-2"), ("plain.test:443", "ml-2"), ("plain.test:443", "ml-1")]
    assert [outcome(policy, *each)[0] for each in asked] == ["deny", "allow", "deny"]


def test_a_team_that_fails_a_top_level_test_falls_back_and_holds_up_no_deny():
    proxy, top = Running(), {"tests": [{"deny": "paste.test:443", "agent": "ml-1"}]}
    proxy.load(top, ml={"allow": ["hub.test"]})
    policy = proxy.load(top | {"deny_explicit": ["urgent.test"]}, ml={"allow": ["hub.test", "paste.test"]})
    reasons = [outcome(policy, f"{host}.test:443", "ml-1")[1] for host in ("hub", "paste", "urgent")]
    assert (reasons, "paste.test" in policy.teams["ml"].problem) == (["allowed", "default_deny", "explicit_deny"], True)
    assert outcome(Running().load(top, ml={"allow": ["paste.test"]}), "paste.test:443", "ml-1")[0] == "deny"
    with pytest.raises(PolicyError, match=r"paste\.test"):
        proxy.load(top | {"allow": ["paste.test"]})


def test_a_teams_own_test_cannot_stop_a_reload():
    policy = Running().load({"allow": ["shared.test"]}, ml={"tests": [{"deny": "shared.test:443"}]})
    assert outcome(policy, "shared.test:443", "web-1")[0] == "allow"


def test_a_shortage_of_descriptors_is_not_blamed_on_the_team():
    with pytest.raises(PolicyError) as raised:
        Running().load(ml=OSError(errno.EMFILE, "Too many open files"))
    assert raised.value.transient


NAMES = ["a.test", "x.a.test", "y.x.a.test", "b.test"]
HOSTS = st.sampled_from([*NAMES, "*.a.test", ".a.test", "*.x.a.test", "203.0.113.0/24", "10.1.0.0/16"])
COMMON = {
    "port": st.sampled_from([443, 22]),
    "agents": st.sampled_from([["*"], ["ml-1"], ["web-*"], ["*-1"]]),
    "id": st.sampled_from(["one", "two", "web/one"]),
}
ALLOWS = st.fixed_dictionaries(
    {"host": HOSTS},
    optional=COMMON
    | {
        "requests": st.sampled_from([["GET /**"], ["* /**"]]),
        "approval": st.just("required"),
        "expires": st.just("2020-01-01"),
        "resolves_to": st.just(["10.1.0.0/16"]),
    },
)
DENIES = st.fixed_dictionaries({"host": HOSTS | st.just("*")}, optional=COMMON)
RULES = st.fixed_dictionaries({"allow": st.lists(ALLOWS, max_size=3), "deny_explicit": st.lists(DENIES, max_size=1)})
TESTS = st.lists(st.fixed_dictionaries({"deny": st.sampled_from([f"{name}:443" for name in NAMES])}), max_size=1)
EDITS = st.builds(lambda rules, tests: rules | {"tests": tests}, RULES, TESTS) | st.sampled_from(
    [None, "allow: [", {"mode": "report"}, {"include": ["web.yaml"]}]
)
MODES = st.sampled_from(["enforce", "report"])
QUESTIONS = [
    (f"{host}:{port}", addresses, method)
    for host in (*NAMES, "10.1.0.1", "new.test")
    for port, addresses, method in ((443, (), None), (22, (), None), (443, ["10.1.0.1"], "PUT"))
]


@settings(max_examples=150, suppress_health_check=[HealthCheck.too_slow, HealthCheck.filter_too_much])
@given(top=RULES, web=RULES, edits=st.lists(EDITS, min_size=1, max_size=2), modes=st.tuples(MODES, MODES))
def test_no_edit_to_a_teams_file_touches_another_agent_or_loosens_the_top_level(top, web, edits, modes):
    top |= {"mode": modes[0], "teams": [ML | {"mode": modes[1], "resolves_to": ["10.0.0.0/8"]}, WEB]}
    proxy = Running()
    try:
        before = proxy.load(top, web=web)
    except PolicyError:
        return

    def decisions(policy, agent):
        return [policy.explain(to, NOW, addresses, agent=agent, method=method) for to, addresses, method in QUESTIONS]

    outside = {agent: decisions(before, agent) for agent in ("web-1", "other-1", None)}
    inside = decisions(before, "ml-1")
    for edit in edits:
        after = proxy.load(top, web=web, ml=edit)
        assert {agent: decisions(after, agent) for agent in outside} == outside
        for old, new in zip(inside, decisions(after, "ml-1"), strict=True):
            if old.matched:  # A top-level rule decided, and only a deny of the team's may change that.
                assert new == old or new.reason == "explicit_deny"
