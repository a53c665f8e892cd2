import copy
import itertools
import json
import random
import subprocess
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
from msgspec.structs import replace

from egressgate import PolicyError, load_policy
from egressgate.proxy.policy.agents import PatternIndex, Subject
from egressgate.proxy.policy.destination import Destination, parse_host
from egressgate.proxy.policy.diff.agent_kinds import agent_kinds
from egressgate.proxy.policy.diff.diff import diff
from egressgate.proxy.policy.load.files import Files
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.request_rules import HttpRequest
from egressgate.review.lint import lint
from tests.behaviour.review.conftest import NOW

ROUNDS = 60
A = {"host": "a.test"}
ML = {"allow": ["a.test"]}


def said(old, new, team=None):
    changes = [change.to_dict() for change in diff(old, new, NOW, team)]
    return [(each["direction"], each["kind"], each["agents"], each["teams"]) for each in changes]


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ({"allow": ["a.test", "b.test"]}, "reachable"),
        ({"mode": "report"}, "report_mode"),
        ({"secrets": ["hub"]}, "grant"),
        ({"resolves_to": ["10.30.0.0/16"]}, "grant"),
        ({"resolves_to": ["host-gateway"]}, "grant"),
    ],
)
def test_a_change_to_one_team_is_for_its_agents_alone(company, change, kind):
    old, new = company({"ml": ML, "web": ML}), company({"ml": ML | change, "web": ML})
    assert said(old, new) == said(old, new, "ml") == [("wider", kind, ["ml-*"], ["ml"])]
    assert said(new, old) == [("narrower", kind, ["ml-*"], ["ml"])]
    assert said(old, new, "web") == []


def test_agents_that_move_gain_one_teams_hosts_and_lose_the_others(company):
    web = {"allow": ["b.test"]}
    old = company({"ml": ML | {"agents": ["ml-*", "bot"]}, "web": web})
    new = company({"ml": ML, "web": web | {"agents": ["web-*", "bot"]}})
    assert [(c.shift.summary, c.rule and c.rule.id, list(c.agents)) for c in diff(old, new, NOW)] == [
        ("newly reachable", "web/b.test:443", [("bot",)]),
        ("no longer reachable", "ml/a.test:443", [("bot",)]),
        ("agents move from team ml to team web", None, [("bot",)]),
    ]


def test_a_host_that_only_the_old_team_names_is_compared_for_each_new_team(company):
    old = company({"ml": {"allow": [{"host": "b.a.test", "approval": "required"}]}})
    new = company({"lab": {"agents": ["ml-1"], "allow": ["*.a.test"]}})
    assert ("wider", "approval", ["ml-1"], ["lab", "ml"]) in said(old, new)


def test_a_top_level_rule_that_overrules_a_teams_conditions_widens(company):
    teams = {"ml": {"allow": [A | {"approval": "required"}]}}
    assert ("wider", "approval", ["ml-*"], ["ml"]) in said(company(teams), company(teams, [A]))


def test_a_teams_deny_is_an_exception_to_who_gains(company):
    teams = {"ml": {"deny_explicit": ["a.test"]}, "web": {}}
    (change,) = diff(company(teams), company(teams, [A]), NOW)
    assert (change.to_dict()["agents"], change.to_dict()["except"]) == (["*"], {"*": ["ml-*"]})


def test_owners_messages_and_hosts_change_no_meaning(company):
    new = {"allow": [{"hosts": ["b.test", "a.test"], "id": "both", "message": "Hello."}], "owner": "#other"}
    assert said(company({"ml": {"allow": ["a.test", "b.test"]}}), company({"ml": new})) == []


def git(*words):
    subprocess.run(["git", "-c", "user.name=test", "-c", "user.email=t@example.test", *words], check=True)


def commit():
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
        git(*step)


def test_base_reads_the_teams_files_from_git_and_says_who_gains(company, run):
    company({"ml": ML, "web": ML})
    commit()
    Path("teams/ml.yaml").write_text("allow: [a.test, b.test]")
    result = run("diff", "--base", "HEAD")
    assert result.returncode == 1
    assert [line.strip() for line in result.stdout.splitlines()] == [
        "WIDER     rule ml/b.test:443 (teams/ml.yaml:1): newly reachable",
        "for ml-* (team ml)",
        "egressgate explain b.test:443 --agent ml-x   # deny (default_deny) -> allow",
        "Access widens in 1 way.",
    ]
    assert run("diff", "--base", "HEAD", "--team", "web").stdout == "The two mean the same for team web.\n"
    assert run("diff", "--base", "HEAD", "teams/ml.yaml").returncode == 1
    assert "its teams are ml, web" in run("diff", "--base", "HEAD", "--team", "mll").stderr
    assert "is a team's file" in run("diff", "teams/web.yaml", "teams/ml.yaml").stderr


def test_a_broken_file_stops_only_its_own_teams_diff_and_its_repair_is_for_a_person_to_review(company, run):
    company({"ml": ML, "web": ML})
    Path("teams/web.yaml").write_text("allow: [")
    commit()
    statuses = [run("diff", "--base", "HEAD", *more).returncode for more in ([], ["--team", "web"], ["--team", "ml"])]
    assert statuses == [2, 2, 0]
    Path("teams/web.yaml").write_text("allow: []")
    result = run("diff", "--base", "HEAD")
    assert (result.returncode, "the old file of team web does not load" in result.stdout) == (1, True)


def test_replay_takes_a_pattern_of_agents_and_a_team(company, log, run):
    company({"ml": {}, "research": {}}, name="old.yaml")
    company({"ml": {}, "research": {}}, ["a.test"])
    path = log(*(A | {"agent": agent} for agent in ("research-1", "research-2", "ml-1", "anonymous")))

    def replayed(*more):
        answer = json.loads(run("diff", "old.yaml", "--replay", path, "--json", *more).stdout)
        return [agent for change in answer["replay"]["changes"] for agent in change["agents"]]

    assert replayed("--agent", "research-*") == ["research-1", "research-2"]
    assert replayed("--team", "ml") == ["ml-1"]
    assert "no effect without --replay" in run("diff", "old.yaml", "--agent", "ml-1").stderr
    assert "No recorded attempt matches" in run("diff", "old.yaml", "--replay", path, "--agent", "Research-*").stderr


def test_replay_judges_an_operation_by_the_rule_of_the_agents_team(company, log, run):
    def allowing(*tools):
        return {"ml": {"allow": [A | {"mcp": {"tools": list(tools)}, "requests": ["POST /tools"]}]}}

    company(allowing("read", "deploy"))
    commit()
    company(allowing("read"))
    path = log(A | {"agent": "ml-1", "method": "POST", "operation": "tool:deploy"})
    assert "a.test:443: no longer allows tool:deploy  (ml-1 x1)" in run("diff", "--base=HEAD", "--replay", path).stdout


def test_a_thousand_rules_on_one_host_each_give_their_own_change(policy):
    """bench/teams.py has the time that they take."""
    rules = [A | {"agents": [f"group{n}-*", f"bot{n}"], "purpose": "work"} for n in range(1000)]
    old, new = policy([rule | {"approval": "required"} for rule in rules]), policy(rules)
    assert list(lint(new, "egress.yaml", NOW)) == []
    gains = [(change.shift.kind, sorted(change.agents)) for change in diff(old, new, NOW)]
    assert sorted(gains) == sorted(("approval", [(f"bot{n}",), (f"group{n}-*",)]) for n in range(1000))


def test_the_kinds_of_agent_stand_for_every_name():
    chance = random.Random(3)
    names = ["".join(word) for size in range(1, 6) for word in itertools.product("abx", repeat=size)]
    for _ in range(60):
        patterns = frozenset("".join(chance.choices("abx**", k=chance.randint(1, 4))) for _ in range(4))
        matched = {name: frozenset(each for each in patterns if fnmatchcase(name, each)) for name in names}
        kinds, index = agent_kinds(patterns)[1:], PatternIndex(patterns)
        assert all(set(index.overlapping(name)) == matched[name] for name in names), patterns
        assert all(kind.patterns == {each for each in patterns if fnmatchcase(kind.name, each)} for kind in kinds)
        assert set(matched.values()) <= {kind.patterns for kind in kinds}, patterns


CHOICES = {
    "host": ["a.test", "*.a.test", ".a.test", "b.a.test", "*.b.a.test", "10.0.0.0/30", "10.0.0.2"],
    "ports": [[443], [22], [22, 443]],
    "agents": [["a*"], ["*1"], ["a1", "b2"], ["b*", "c*"], ["*"]],
    "requests": [["GET /a/*"], ["* /a/**"]],
    "expires": ["2020-01-01", "2031-01-01"],
    "approval": ["required"],
}
MEMBERS = [["a*"], ["b*"], ["c*"], ["a1", "b1"], ["a2", "c*2"], ["b2"], ["*"], ["*1"]]
SETTINGS = [{}, {}, {}, {"mode": "report"}, {"default": "ask"}, {"identity": "required"}]
HOSTS = ["a.test", "b.a.test", "c.a.test", "c.b.a.test", "other.test", "10.0.0.1", "10.0.0.2"]
DESTINATIONS = [Destination(parse_host(host), port) for host in HOSTS for port in (22, 443)]
AGENTS = [None, "a1", "a2", "b1", "b2", "c1", "c2", "d1", "d2"]
ASKED = [(NOW, HttpRequest("GET", "/a/b")), (NOW, HttpRequest("PUT", "/a")), (2e9, HttpRequest("GET", "/"))]


class InMemory(Files):
    def __init__(self, text):
        entries = [
            team["entry"] | {"name": name, "file": name, "resolves_to": "10.0.0.0/24"}
            for name, team in text["teams"].items()
        ]
        self._files = {name: team["rules"] for name, team in text["teams"].items()}
        self._files["egress.yaml"] = {"egress": text["rules"] | text["settings"] | {"teams": entries}}

    def read(self, path, max_bytes):
        return json.dumps(self._files[str(path)]).encode()


class Author:
    """Writes a policy with teams by chance, and edits it."""

    def __init__(self, seed):
        self.chance, self.ids = random.Random(seed), itertools.count()

    def rule(self, key):
        keys = list(CHOICES)[: 6 if key == "allow" else 3]
        rule = {key: self.chance.choice(CHOICES[key]) for key in keys if key == "host" or self.chance.random() < 0.3}
        return rule | {"id": str(next(self.ids))}

    def rules(self):
        counts = {"allow": self.chance.randrange(3), "deny_explicit": self.chance.random() < 0.3}
        return {key: [self.rule(key) for _ in range(count)] for key, count in counts.items()}

    def entry(self):
        return {"agents": self.chance.choice(MEMBERS)} | self.chance.choice(
            [{}, {"mode": "report"}, {"mode": "enforce"}]
        )

    def team(self):
        return {"entry": self.entry(), "rules": self.rules()}

    def policy(self):
        return {
            "rules": self.rules(),
            "settings": self.chance.choice(SETTINGS),
            "teams": {n: self.team() for n in "pq"},
        }

    def edited(self, text):
        text, chance = copy.deepcopy(text), self.chance
        for _ in range(chance.randint(1, 3)):
            teams, name, key = text["teams"], chance.choice("pqr"), chance.choice(["allow", "allow", "deny_explicit"])
            rules = teams.get(name, text)["rules"][key]
            match chance.randrange(7):
                case 0:
                    text["settings"] = chance.choice(SETTINGS)
                case 1:
                    teams.pop(name, None) or teams.update({name: self.team()})
                case 2 | 3 if name in teams:
                    teams[name]["entry"] = self.entry()
                case 4 if rules:
                    rules.pop(chance.randrange(len(rules)))
                case 5 if rules:
                    chance.choice(rules).update(self.rule(key) | {"host": rules[0]["host"]})
                case _:
                    rules.insert(chance.randrange(len(rules) + 1), self.rule(key))
        return text

    def pairs(self):
        for _ in range(ROUNDS * 30):
            texts = (text := self.policy()), self.edited(text)
            try:
                yield texts, *(load_policy(files=InMemory(each)) for each in texts)
            except PolicyError:
                continue


def names(change, agent):
    def is_among(label):
        return label == ("anonymous",) if agent is None else all(fnmatchcase(agent, each) for each in label)

    return any(is_among(label) and not any(map(is_among, others)) for label, others in change.agents.items())


def brute_force(old: Policy, new: Policy):
    """Yield each changed verdict, with its agent and the rules that gave it. This shares no code with `diff`."""
    for to, agent, (now, call) in itertools.product(DESTINATIONS, AGENTS, ASKED):
        before, after = (each.decide(to, now, asker=Subject(agent), call=call) for each in (old, new))
        if step := after.verdict.openness - before.verdict.openness:
            yield "wider" if step > 0 else "narrower", agent, (before.matched, after.matched, None)


@pytest.mark.parametrize("indexed", [False, True])
def test_diff_misses_no_change_of_verdict_and_names_each_agent_that_has_one(indexed, monkeypatch):
    if indexed:  # Small policies then take the path of those with many rules for one host.
        monkeypatch.setattr("egressgate.proxy.policy.diff.host_rules._MANY", 1)
        monkeypatch.setattr("egressgate.proxy.policy.agents._FEW", 0)
    seen = Counter()
    for texts, old, new in itertools.islice(Author(17 + indexed).pairs(), ROUNDS):
        whole, of_team = diff(old, new, NOW), diff(old, new, NOW, "p")
        for direction, agent, rules in set(brute_force(old, new)):
            is_in_team = any((team := each.team_of(agent)) and team.name == "p" for each in (old, new))
            for changes in (whole, of_team)[: 1 + is_in_team]:
                found = [each for each in changes if each.shift.direction == direction and each.rule in rules]
                assert any(names(each, agent) for each in found), (texts, direction, agent, rules)
            seen[direction, is_in_team] += 1
        for example in (each.example for each in whole if each.example and "narrowed" not in each.shift.summary):
            for policy, answer in ((old, example.before), (new, example.after)):
                assert replace(example.probe.evaluate(policy, NOW), detail="") == replace(answer, detail=""), texts
    assert len(seen) == 4
    assert min(seen.values()) > 20
