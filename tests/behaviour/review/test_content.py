"""`explain`, `check`, `diff` and `allow` with content rules."""

import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from egressgate import EgressError, PolicyError, explain, load_policy
from egressgate.cli import app
from egressgate.proxy.audit.attempts import Entry
from egressgate.proxy.policy.diff.diff import diff
from egressgate.review.lint import lint
from egressgate.review.presets import PRESETS
from egressgate.review.replay import replay
from tests.lab.process import policy_text

GIT = {"repos": ["acme/app"], "push": ["refs/heads/agent/**"]}
MODEL = {"api": "openai", "models": ["small-*"]}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("content") / "egress.yaml"

    def load(*rules, **more):
        path.write_text(policy_text([{"host": "a.test", "purpose": "tests"} | rule for rule in rules], **more))
        return load_policy(path)

    return load


def run(path, *words):
    return CliRunner().invoke(app, [*words, "--policy", str(path)])


@pytest.mark.parametrize(
    ("rule", "fix"),
    [
        ({"git": GIT, "mcp": {}}, "Write a rule for each"),
        ({"git": {"push": ["refs/heads/a"]}}, "needs `repos`"),
        ({"git": GIT | {"push": ["main"]}}, "refs/heads/main"),
        ({"git": GIT | {"repos": ["https://a.test/acme/app"]}}, "not a URL"),
        ({"git": GIT, "inspect": False}, "Remove `inspect`"),
        ({"mcp": {"tool": ["a"]}}, "Did you mean `tools`"),
        ({"mcp": {"tools": "a, b"}}, "For several"),
        ({"model": {"models": ["a"]}}, "needs `api`"),
        ({"limits": {"tokens": "5/day"}}, "`model` rule"),
        ({"scan": True}, "Write `secrets`"),
        ({"scan": "secrets", "scan_except": ["proxy_secret"]}, "`private_key`"),
    ],
)
def test_a_mistake_names_its_fix(load, rule, fix):
    with pytest.raises(PolicyError, match=fix):
        load(rule)


def test_a_plain_twin_cannot_cancel_a_content_rule_or_a_scan_and_a_wide_one_is_pointed_out(load):
    for rule in ({"graphql": {}}, {"scan": "secrets"}):
        with pytest.raises(PolicyError, match="cancels"):
            load(rule, {"id": "plain"})
    for twin in ({"requests": ["POST /**"]}, {"scan": "secrets"}):
        wide = load({"graphql": {}}, {"id": "rest"} | twin)
        assert [finding.code for finding in lint(wide, "", 0)] == ["content_bypass"]
    assert [finding.code for finding in lint(load({"model": MODEL | {"hosted_tools": ["*"]}}), "", 0)] == ["open_web"]


def test_explain_takes_an_operation(load):
    other = {"id": "other", "git": {"repos": ["acme/docs"], "push": ["refs/heads/main"]}}
    policy = load({"git": GIT}, other, {"id": "tools", "mcp": {"tools": ["*"], "ask": ["deploy"]}})
    for target, operation, verdict in (
        ("a.test", "push:refs/heads/agent/a/b", "allow"),
        ("a.test", "push:refs/heads/agent", "deny"),
        ("a.test", "push:refs/heads/main", "allow"),
        ("https://a.test/acme/app.git", "push:refs/heads/main", "deny"),
        ("a.test", "delete:refs/heads/agent/a", "deny"),
        ("a.test", "fetch:acme/secret", "deny"),
        ("a.test", "tool:search", "allow"),
        ("a.test", "tool:Deploy", "ask"),
        ("a.test", "mutation:anything", "deny"),
    ):
        assert explain(policy, target, operation=operation).verdict == verdict, (target, operation)
    with pytest.raises(EgressError, match="whole ref"):
        explain(policy, "a.test", operation="push:main")


@pytest.mark.parametrize(
    ("narrow", "wide", "summary"),
    [
        ({"git": GIT}, {"git": GIT | {"push": ["refs/heads/**"]}}, "now allows push:refs/heads/"),
        ({"git": GIT}, {"git": GIT | {"delete": True}}, "now allows delete:"),
        ({"git": GIT}, {"git": GIT | {"repos": ["acme/*"]}}, "allows more requests"),
        ({"git": GIT, "requests": ["* /**"]}, {"git": GIT | {"repos": ["**"]}, "requests": ["* /**"]}, "allows fetch:"),
        ({"graphql": {}}, {"graphql": {"mutation": ["merge"]}}, "now allows mutation:merge"),
        ({"graphql": {}}, {"requests": ["GET,POST /graphql"]}, "no longer read as graphql"),
        ({"mcp": {"ask": ["deploy"]}}, {"mcp": {"tools": ["deploy"]}}, "no longer needs approval for tool:deploy"),
        ({"mcp": {"tools": ["*"], "ask": ["a"]}}, {"mcp": {"tools": ["*"]}}, "no longer needs approval for tool:a"),
        ({"model": MODEL}, {"model": MODEL | {"hosted_tools": ["mcp"]}}, "now allows hosted_tool:mcp"),
        ({"model": MODEL, "limits": {"tokens": "5/day"}}, {"model": MODEL}, "limit on tokens"),
        ({"scan": "secrets"}, {"scan": "secrets", "scan_except": ["npm_token"]}, "no longer scanned for npm_token"),
        ({"scan": "secrets"}, {"inspect": True}, "no longer scanned for secrets"),
    ],
)
def test_diff_calls_a_wider_list_a_widening(load, narrow, wide, summary):
    narrow, wide = load(narrow), load(wide)
    assert any(summary in change.shift.summary for change in diff(narrow, wide, 0) if change.shift.direction == "wider")
    assert {change.shift.direction for change in diff(wide, narrow, 0)} == {"narrower"}
    assert narrow.digest != wide.digest


GLOBS = st.lists(st.text("ab*", min_size=1, max_size=3), max_size=2)


@settings(max_examples=40)
@given(GLOBS, GLOBS, GLOBS, GLOBS)
def test_diff_misses_no_tool_that_brute_force_finds(load, tools, ask, new_tools, new_ask):
    old, new = load({"mcp": {"tools": tools, "ask": ask}}), load({"mcp": {"tools": new_tools, "ask": new_ask}})
    names = [a + b + c for a in "abz" for b in ("", *"abz") for c in ("", *"abz")]
    before, after = (
        [explain(each, "a.test", operation=f"tool:{n}").verdict.openness for n in names] for each in (old, new)
    )
    if any(was < now for was, now in zip(before, after, strict=True)):
        assert any(change.shift.direction == "wider" for change in diff(old, new, 0))


def test_replay_finds_the_recorded_operations_that_would_be_refused(load):
    pushed = {
        "method": "POST",
        "operation": "push:refs/heads/agent/a, push:refs/heads/agent/b",
        "repository": "acme/app",
    }
    entry = Entry(1, "decision", "", host="a.test", port=443, **pushed)
    result = replay(load({"git": GIT}), load({"git": GIT | {"push": ["refs/heads/agent/a"]}}), 0, [entry])
    assert [effect.summary for effect in result.effects] == ["no longer allows push:refs/heads/agent/b"]


LAYOUTS = {
    "empty": "# Mine.\negress:\n  allow:   # Hosts.\n    # - old.test\n\n  # Denies.\n  deny_explicit: [bad.test]\n",
    "no key": "egress:\n    default: deny  # Always.",
    "flush dashes": "egress:\n  allow:\n  - a.test # First.\n  tests:\n  - allow: a.test\n...\n",
    "brackets": "egress:\n  allow: [] # None yet.\n  tests: ~\n",
    "a flow list": "egress:\n  allow: [a.test,\n    b.test, ] # Two.\n",
    "flow": "egress: {default: deny} # Short.\n",
    "json": json.dumps({"egress": {"allow": ["a.test"], "tests": []}}, indent=2),
    "strict": "egress:\n  identity: required\n  mode: report\n",
}


@pytest.mark.parametrize(
    ("layout", "encoding", "newline"),
    [*((name, "utf-8", "\n") for name in LAYOUTS), ("empty", "utf-8-sig", "\r\n"), ("flush dashes", "utf-16", "\r\n")],
)
def test_allow_only_inserts_and_every_preset_passes_its_own_tests(tmp_path, layout, encoding, newline):
    (path := tmp_path / "egress.yaml").write_text(LAYOUTS[layout], encoding, newline=newline)
    inode = path.stat().st_ino
    for name in PRESETS:
        result = run(path, "allow", "--preset", name, *["acme/app"] * name.startswith("github"))
        assert result.exit_code == 0, result.exception
    assert run(path, "allow", "*.cdn.test:8443", "--purpose", 'for "café": #1').exit_code == 0
    policy, text = load_policy(path), path.read_bytes().decode(encoding)
    assert (list(policy.failures(time.time())), len(policy.tests) > 15, path.stat().st_ino) == ([], True, inode)
    assert explain(policy, "x.cdn.test:8443", agent="a").purpose == 'for "café": #1'
    assert explain(policy, "https://api.github.com/repos/acme/app/actions/caches?key=pip", agent="a").passes
    remaining = iter(text)
    assert all(each in remaining for each in LAYOUTS[layout].replace(" []", "").replace(" ~", ""))
    assert text.count("\n") == text.count(newline)
    assert "already has" in run(path, "allow", "--preset", "openai").output
    assert path.read_bytes().decode(encoding) == text


@pytest.mark.parametrize(
    ("text", "words", "why"),
    [
        ("egress: {allow: [github.com]}", "--preset github-pr acme/app", "would no longer load"),
        ("egress: {deny_explicit: [.openai.com]}", "--preset openai", "disagree"),
        ("egress: {tests: [{deny: a.test}]}", "a.test --purpose p", "disagree"),
        ("egress: {allow: a.test}", "b.test --purpose p", "plain list"),
        ("egress: {allow: []}", "https://a.test/path --purpose p", "not a URL"),
        ("egress: {allow: []}", "--preset github-pr acme/app]", "one repository"),
        ("egress: {allow: []}", "a.test --request /x", "a method and a path"),
        ("egress: {alow: []}", "a.test --purpose p", "Did you mean"),
    ],
)
def test_a_file_that_would_not_be_right_is_never_written(tmp_path, text, words, why):
    (path := tmp_path / "egress.yaml").write_text(text)
    assert why in str(run(path, "allow", *words.split()).exception)
    assert path.read_text() == text


def test_a_presets_rule_stays_as_the_user_has_it(tmp_path):
    own = '{id: openai, host: api.openai.com, model: {api: openai, models: ["small-*"]}, scan: secrets}'
    (path := tmp_path / "egress.yaml").write_text(f"egress:\n  allow:\n    - {own}\n")
    assert "already has that, in rule openai" in run(path, "allow", "--preset", "openai").output
    assert run(path, "allow", "--preset", "codex").exit_code == 0
    ids = [rule.id for rule in load_policy(path).allows]
    assert (ids.count("openai"), "codex" in ids, own in path.read_text()) == (1, True, True)
