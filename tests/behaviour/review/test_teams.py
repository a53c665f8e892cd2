"""`check`, `explain`, `allow` and `learn`, by team."""

import json
import re
from pathlib import Path

import pytest
import yaml

from egressgate import load_policy
from egressgate.review.lint import lint
from tests.behaviour.review.conftest import NOW
from tests.lab.process import egressgate

A = {"host": "a.test", "purpose": "work"}
WIDE, NARROW = A | {"host": "*.s3.test"}, A | {"host": "models.s3.test"}
ML, WEB = {"agents": "ml-*"}, {"agents": "web-*"}


def warnings(policy, team=None):
    return [(each.code, Path(each.problem.file).name) for each in lint(policy, "egress.yaml", NOW, team)]


def test_a_host_that_a_narrower_rule_takes_is_a_warning_and_under_teams_is_not_taken(policy, company, run):
    assert not policy([WIDE | ML, NARROW | WEB]).explain("models.s3.test", NOW, agent="ml-1").passes
    result = run("check", "--strict")
    assert result.returncode == 1
    assert "(ml-*) lose models.s3.test:443, because this rule is more specific than rule *.s3.test:443" in result.stdout
    teams = company({"ml": {"allow": [WIDE]}, "web": {"allow": [NARROW]}})
    assert teams.explain("models.s3.test", NOW, agent="ml-1").passes
    assert run("check", "--strict").returncode == 0


@pytest.mark.parametrize(
    ("allow", "deny", "is_lost"),
    [
        ([WIDE, NARROW | WEB], [], True),
        ([WIDE | ML, NARROW | {"agents": "ml-ci-*"}], [], True),
        ([WIDE | ML, A | WEB | {"host": "*.eu.s3.test"}], [], True),
        ([A | ML | {"host": "10.0.0.0/24"}, A | WEB | {"host": "10.0.0.0/28"}], [], True),
        ([WIDE | ML, NARROW], [], False),
        ([WIDE | ML, NARROW | WEB, NARROW | {"agents": "m*"}], [], False),
        ([WIDE | ML, NARROW | WEB | {"port": 8443}], [], False),
        ([WIDE | ML, NARROW | WEB], [NARROW | ML], False),
        ([WIDE | ML, NARROW | WEB | {"accept": "lost_host"}], [], False),
        ([WIDE | ML, WIDE | WEB], [], False),
    ],
)
def test_which_rules_take_a_host(policy, allow, deny, is_lost):
    assert warnings(policy(allow, deny)) == [("lost_host", "egress.yaml")] * is_lost


@pytest.mark.parametrize(
    ("own", "allow", "deny", "code", "words"),
    [
        (NARROW, [WIDE | {"owner": "#security"}], [], "dead_rule", "never decides there. Ask #security"),
        (A, [A | WEB], [], "dead_rule", "governs a.test:443,"),
        (A | {"ports": [22, 443]}, [A], [], "dead_rule", "governs a.test:443,"),
        (A, [], [".a.test"], "dead_rule", "cannot lift a deny"),
        (A, [], [A | ML], "dead_rule", "cannot lift a deny"),
        (A | WEB, [], [], "dead_rule", "is in team ml"),
        (WIDE, [NARROW | WEB], [], "lost_host", "cannot reach models.s3.test:443"),
        (WIDE, [NARROW], [], None, ""),
        (A, [A | {"port": 22}], [A | WEB], None, ""),
    ],
)
def test_a_team_is_warned_of_a_rule_that_cannot_decide(company, own, allow, deny, code, words):
    loaded = company({"ml": {"allow": [own]}, "web": {"deny_explicit": ["a.test"]}}, allow, deny)
    assert warnings(loaded, "ml") == [(code, "ml.yaml")] * bool(code)
    assert all(words in each.problem.message for each in lint(loaded, "egress.yaml", NOW, "ml"))
    assert warnings(loaded, "web") == []


def test_a_teams_mode_and_its_own_rules_are_checked_as_the_top_levels_are(company):
    rules = [A | {"scan": "secrets"}, {"hosts": ["b.test", "c.test", "d.test"]}]
    ml = {"mode": "report", "allow": rules, "deny_explicit": ["d.test", {"host": "e.test"} | WEB]}
    assert warnings(company({"ml": ml, "web": {"allow": rules[:1], "agents": "Web-*"}})) == [
        ("report_mode", "egress.yaml"),
        ("agent_case", "egress.yaml"),
        *((code, "ml.yaml") for code in ("reported_content", "missing_purpose", "dead_rule", "dead_rule")),
    ]


@pytest.mark.parametrize("text", ["allow: [", "allow: [{host: b.test, credential: {secret: hub}}]", None])
def test_a_broken_file_fails_check_but_holds_up_no_other_team(company, run, log, text):
    company({"ml": {"allow": [A]}, "web": {}})
    Path("teams/web.yaml").write_text(text) if text else Path("teams/web.yaml").unlink()
    for words in (["check"], ["check", "--team", "web"], ["explain", "a.test", "--agent", "web-1"]):
        result = run(*words)
        assert (result.returncode, "in team web, " in result.stderr) == (2, True)
    assert len(json.loads(run("check", "--team", "web", "--json").stdout)["errors"]) == 1
    assert run("check", "--team", "ml", "--strict").stdout.startswith("OK teams/ml.yaml: team ml, 1 allow rule")
    assert run("explain", "a.test", "--agent", "ml-1").returncode == 0
    assert run("allow", "c.test", "--purpose", "work", "--team", "ml").returncode == 0
    assert run("allow", "d.test", "--purpose", "work").returncode == 0
    assert run("learn", log(), "--team", "ml").returncode == 0


def test_a_team_runs_its_own_tests_and_the_top_level_ones_about_its_agents(company, run):
    teams = {"ml": {"allow": [A], "tests": [{"allow": "a.test"}]}, "web": {"tests": [{"allow": "a.test"}]}, "ops": {}}
    company(teams, tests=[{"deny": "a.test", "agent": "ml-1"}, {"allow": "b.test"}])
    answers = {name: json.loads(run("check", "--team", name, "--json").stdout) for name in teams}
    counts = {name: (answer["tests"], len(answer["failures"]), answer["ok"]) for name, answer in answers.items()}
    assert counts == {"ml": (2, 1, False), "web": (1, 1, False), "ops": (0, 0, True)}
    assert "its teams are ml, web, ops" in run("check", "--team", "ML").stderr


def test_a_teams_file_is_checked_within_the_policy_that_lists_it(company, run, tmp_path):
    company({"ml": {"allow": [A]}})
    assert run("check", "teams/ml.yaml").stdout.startswith("OK teams/ml.yaml: team ml")
    Path("teams/ml.yaml").write_text("egress: {allow: [10.0.0.1]}")  # By itself, this would load.
    result = egressgate("check", "ml.yaml", cwd=tmp_path / "teams")
    assert result.returncode == 2
    assert "--policy ../egress.yaml --team ml" in result.stderr
    assert "team ml is not granted 10.0.0.1" in result.stderr
    assert "the file of team ml" in run("check", "teams/ml.yaml", "--team", "web").stderr
    Path("stray.yaml").write_text("allow: []")
    assert "If this is a team's file" in run("check", "stray.yaml").stderr


def test_explain_shows_the_team_the_owner_and_the_message(company, run):
    company({"ml": {"allow": [A]}}, deny=[{"host": "b.test", "owner": "#security", "message": "Use the mirror."}])

    def rows(*words):
        return dict(line.split(None, 1) for line in run("explain", *words).stdout.splitlines())

    allowed, denied = rows("a.test", "--team", "ml"), rows("b.test", "--agent", "ml-1")
    assert (allowed["team"], allowed["owner"]) == ("ml, mode enforce, asked as ml-x", "#ml")
    assert (denied["owner"], denied["message"]) == ("#security", "Use the mirror.")
    answer = json.loads(run("explain", "c.test", "--team", "ml", "--json").stdout)
    assert (answer["verdict"], answer["team"], answer["owner"]) == ("deny", "ml", "#ml")
    assert "Teams with a rule for it: ml." in run("explain", "a.test").stdout
    assert "not in team ml" in run("explain", "a.test", "--team", "ml", "--agent", "web-1").stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "# Ours\nallow: []  # none yet\n",
        "# Ours\r\nallow:\r\n- hosts: [b.test, c.test]  # two\r\n  id: both\r\n# Last\r\ndeny_explicit: [d.test]",
        "# Ours\ndeny_explicit:\n  - d.test\n",
        "# Ours\negress:\n  allow:\n    - hosts:\n        - b.test  # one\n",
        "{allow: [b.test]}  # Ours",
    ],
)
def test_allow_writes_into_the_teams_file_and_keeps_its_comments(company, run, text, encoding):
    company({"ml": {}, "web": {}})
    top = Path("egress.yaml").read_bytes()
    (path := Path("teams/ml.yaml")).write_bytes(text.encode(encoding))
    assert run("allow", "a.test", "--purpose", "work", "--team", "ml").stdout == f"Added to {path}: ml/a.test:443.\n"
    assert [load_policy().explain("a.test", NOW, agent=agent).passes for agent in ("ml-1", "web-1")] == [True, False]
    assert all(line[line.index("#") :] in path.read_text(encoding) for line in text.splitlines() if "#" in line)
    assert Path("egress.yaml").read_bytes() == top


@pytest.mark.parametrize(
    ("words", "status", "answer"),
    [
        (["a.test"], 0, "The top-level policy already has that, in rule a.test:443"),
        (["own.test"], 0, "teams/ml.yaml already has that, in rule ml/both"),
        (["models.s3.test"], 2, "governs models.s3.test:443, so a team's rule never decides there. Ask #security"),
        (["b.test"], 2, "a team's rule cannot lift a deny"),
        (["10.1.0.1:5432"], 2, "team ml is not granted 10.1.0.1. Ask whoever keeps the team's entry at egress.yaml:"),
        (["--preset", "openai"], 2, "to add it to `secrets`"),
    ],
)
def test_allow_says_what_is_in_a_teams_way_and_writes_nothing(company, run, words, status, answer):
    own = {"hosts": ["other.test", "own.test"], "id": "both", "ports": [80, 443]}
    company({"ml": {"allow": [own]}}, [A, WIDE | WEB | {"owner": "#security"}], ["b.test"])
    before = Path("teams/ml.yaml").read_bytes()
    result = run("allow", *words, *["--purpose", "work"] * (len(words) == 1), "--team", "ml")
    assert (result.returncode, Path("teams/ml.yaml").read_bytes()) == (status, before)
    assert answer in result.stdout + result.stderr


@pytest.mark.parametrize("mode", ["enforce", "report"])
def test_allow_uses_what_a_team_is_granted(company, run, mode):
    company({"ml": {"secrets": ["github"], "resolves_to": "10.1.0.0/16", "mode": mode}}, identity="required")
    assert run("allow", "--preset", "github-pr", "acme/app", "--team", "ml").returncode == 0
    assert run("allow", "10.1.0.1:5432", "--purpose", "work", "--policy", "teams/ml.yaml").returncode == 0
    assert re.search(r"Tests: ([1-9]\d+) of \1 pass", run("check", "--team", "ml").stdout)
    assert run("explain", "10.1.0.1:5432", "--team", "ml").returncode == 0


def test_allow_works_beside_hosts_and_warns_when_it_overrules_a_team(company, run):
    rules = [{"hosts": ["b.test", "c.test"], "owner": "#security"}, {"hosts": ["d.test", "e.test"]} | WEB]
    company({"ml": {"allow": [A | {"approval": "required"}]}}, rules)
    assert "already has that" in run("allow", "c.test", "--purpose", "work").stdout
    assert run("allow", "e.test", "--purpose", "work").stdout == "Added to egress.yaml: e.test:443.\n"
    assert "warning teams/ml.yaml:2: the top-level rule a.test:443" in run("allow", "a.test", "--purpose", "x").stdout


def drafted(result):
    return [rule["host"] for rule in yaml.safe_load(result.stdout)["egress"]["allow"] or ()]


def test_learn_takes_a_pattern_of_agents(log, run):
    path = log(*({"host": f"{agent}.test", "agent": agent} for agent in ("research-1", "research-2", "ml-1")))
    assert drafted(run("learn", path, "--agent", "research-*")) == ["research-1.test", "research-2.test"]
    assert "No recorded attempt matches" in run("learn", path, "--agent", "research").stderr
    assert "Bad value for --agent" in run("learn", path, "--agent", "a b").stderr


def test_learn_drafts_what_a_teams_file_may_hold_and_says_whom_to_ask_for_the_rest(company, log, run):
    security = {"owner": "#security"}
    teams = {"ml": {"mode": "report", "resolves_to": "10.1.0.0/16"}, "web": {"allow": ["a.test"]}}
    company(teams, [NARROW | WEB | security], [{"host": "b.test"} | security])
    private = {"reason": "private_address"}
    records = [{"host": host} for host in ("a.test", "b.test", "models.s3.test")]
    records += [
        private | {"host": "in.test", "address": "10.1.0.1"},
        private | {"host": "out.test", "address": "10.2.0.1"},
    ]
    path = log(*(record | {"agent": "ml-1"} for record in records), {"host": "c.test", "agent": "web-1"})
    result = run("learn", path, "--team", "ml")
    notes = {line.split()[1]: line for line in result.stdout.splitlines() if "(1 attempt by" in line}
    assert all("no team can override. Ask #security" in notes[host] for host in ("b.test", "models.s3.test"))
    assert ["is not granted" in notes[host] for host in ("in.test", "out.test")] == [False, True]
    assert drafted(result) == ["a.test"]
    Path("teams/ml.yaml").write_text(result.stdout)
    assert load_policy().explain("a.test", NOW, agent="ml-1").rule == "ml/a.test:443"


def test_learn_at_the_top_level_takes_no_host_from_a_team(company, log, run):
    company({"ml": {}, "web": {"allow": [A | {"approval": "required"}]}})
    result = run("learn", log({"host": "a.test", "agent": "ml-1"}, {"host": "b.test", "agent": "ml-1"}))
    assert drafted(result) == ["b.test"]
    assert "would take it from team web" in result.stdout
    assert "use --team ml" in result.stdout
