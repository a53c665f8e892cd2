"""`allow HOST`, for a host with and without rules of its own, and the quiet denies of presets."""

import time

import pytest
from typer.testing import CliRunner

from egressgate import EgressError, load_policy
from egressgate.cli import app
from egressgate.cli.allow import extend_policy
from egressgate.proxy.policy.diff.diff import diff
from egressgate.proxy.server.settings import Settings
from egressgate.review.editing import Addition
from tests.lab.process import policy_text

MODEL = {"host": "a.test", "model": {"api": "openai", "models": ["small"]}}
GUARDED = MODEL | {
    "credential": {"secret": "api"},
    "scan": "secrets",
    "limits": {"requests": "5/minute", "tokens": "9/day"},
    "resolves_to": "10.0.0.1",
    "agents": ["coder-*"],
}


class File:
    def __init__(self, path):
        self.path = path

    def write(self, *rules, **more):
        self.path.write_text(policy_text(rules, **more))

    def allow(self, *words):
        return CliRunner().invoke(app, ["allow", *words, "--policy", str(self.path)], catch_exceptions=False).stdout

    def refuses(self, *words, saying):
        before = self.path.read_bytes()
        with pytest.raises(EgressError, match=saying):
            self.allow(*words)
        assert self.path.read_bytes() == before

    def ask(self, target, *addresses, **more):
        return load_policy(self.path).explain(target, time.time(), addresses, **more)


@pytest.fixture
def file(tmp_path):
    return File(tmp_path / "egress.yaml")


def test_a_new_host_gets_just_what_was_asked_for(file):
    file.write()
    file.allow("whole.test")
    file.allow("read.test", "--read-only")
    file.allow("one.test", "--request", "POST /x", "--request", "GET /y")
    passing = {
        (host, method, path)
        for host in ("whole", "read", "one")
        for method, path in (("GET", "x"), ("POST", "x"), ("GET", "y"))
        if file.ask(f"https://{host}.test/{path}", method=method).passes
    }
    assert passing == {
        *(("whole", "GET", "x"), ("whole", "POST", "x"), ("whole", "GET", "y")),
        *(("read", "GET", "x"), ("read", "GET", "y"), ("one", "POST", "x"), ("one", "GET", "y")),
    }


@pytest.mark.parametrize(
    "text",
    [
        "egress:\n  allow: [\n    # Nothing yet. Ask the security team before you add a host here.\n  ]\n",
        "egress:\n  allow:\n    - host: a.test\n      resolves_to: [\n        # Ask the security team.\n      ]\n",
        f"# Ask the security team.\negress:\n  allow: [{' ' * 100}]\n  default: deny\n",
        "# Ask the security team.\negress:\n  allow: [b.test]\n---\n",
        "---\n---\n# Ask the security team.\negress:\n  allow:\n    - b.test\n...\n",
    ],
)
def test_a_file_with_an_empty_list_or_an_empty_document_still_loads_and_keeps_its_comments(file, text):
    file.path.write_text(text)
    file.allow("a.test", "--resolves-to", "10.0.0.1")
    assert (file.ask("a.test", "10.0.0.1").passes, "Ask the security team" in file.path.read_text()) == (True, True)


def test_a_rule_that_its_include_narrows_again_is_not_copied_to_more_agents(file):
    wide = {"host": "*.corp.test", "agents": ["*-prod"], "requests": ["GET /**"]}
    file.path.with_name("ci.yaml").write_text(policy_text([wide]))
    file.write(include=[{"file": "ci.yaml", "agents": ["ci-*"]}])
    file.refuses("api.corp.test", "--request", "POST /x", "--agent", "ci-prod", saying="Add the rule to that file")


def test_a_further_request_keeps_the_hosts_conditions_and_gets_no_secret(file):
    file.write(GUARDED)
    assert "without the secret api" in file.allow("a.test", "--request", "GET /usage")
    file.allow("a.test", "--request", "POST /v1/**")
    assert "already has that" in file.allow("a.test", "--request", "POST /v1/files")
    for method, path in (("GET", "usage"), ("POST", "v1/files")):
        decision = file.ask(f"https://a.test/{path}", "10.0.0.1", method=method, agent="coder-1")
        rule = decision.matched
        assert (decision.passes, rule.credential, bool(rule.scan), rule.limits.requests.amount) == (True, None, True, 5)
        assert not file.ask(f"https://a.test/{path}", method=method, agent="other").passes
    assert not file.ask("https://a.test/other", agent="coder-1").passes
    assert not file.ask("https://a.test/v1/responses", operation="model:large", agent="coder-1").passes


def test_the_secret_goes_along_only_when_that_is_asked_for(file):
    file.write(GUARDED)
    file.allow("a.test", "--request", "GET /usage", "--with-credential")
    assert file.ask("https://a.test/usage", agent="coder-1").matched.credential.secret == "api"
    file.allow("a.test", "--request", "GET /plain")
    file.refuses("a.test", "--request", "GET /plain", "--with-credential", saying="with no secret")
    file.refuses("b.test", "--request", "GET /x", "--with-credential", saying="has a `credential`")


@pytest.mark.parametrize("host", ["a.x.test", "*.x.test"])
@pytest.mark.parametrize("more", [{}, {"agents": ["coder"]}])
def test_the_whole_host_is_not_taken_out_of_its_restrictions(file, host, more):
    file.write({"host": host, "requests": ["GET /**"], **more})
    file.refuses("a.x.test", saying="--request")


def test_a_host_that_asks_each_time_is_not_said_to_be_allowed(file):
    file.write({"host": "a.test", "approval": "required"})
    file.refuses("a.test", saying="remove its `approval`")


def test_a_name_under_a_wildcard_keeps_its_requests_and_its_neighbours_gain_nothing(file):
    file.write({"host": "*.x.test", "requests": ["GET /**"], "scan": "secrets"})
    file.allow("a.x.test", "--request", "POST /upload")
    file.allow("b.x.test", "--resolves-to", "10.0.0.1")
    assert file.ask("https://a.x.test/page").matched.scan
    assert file.ask("https://a.x.test/upload", method="POST").matched.scan
    assert [file.ask(f"https://{name}.x.test/upload", method="POST").passes for name in "abc"] == [True, False, False]
    assert [file.ask(f"https://{name}.x.test/", "10.0.0.1").passes for name in "abc"] == [False, True, False]


def test_a_new_rule_takes_no_request_from_a_rule_in_an_include(file):
    (file.path.parent / "more.yaml").write_text(policy_text([MODEL]))
    file.write(include=["more.yaml"])
    file.refuses("a.test", "--request", "POST /v1/**", saying="would take requests from rule a.test:443")
    file.refuses("a.test", "--resolves-to", "10.0.0.1", saying="in another file")
    file.allow("a.test", "--request", "POST /v1/files")
    assert file.ask("https://a.test/v1/files", method="POST").passes


def test_rules_for_different_agents_need_the_agent_named(file):
    file.write(*({"host": "a.test", "agents": [name], "requests": [f"GET /{name}"]} for name in "ab"))
    file.refuses("a.test", "--request", "GET /x", saying="--agent NAME")
    file.allow("a.test", "--request", "GET /x", "--agent", "b")
    assert [file.ask("https://a.test/x", agent=name).passes for name in "ab"] == [False, True]


def test_private_addresses(file):
    file.write()
    file.allow("10.0.0.5:5432")
    file.allow("localhost:8000")
    file.allow("db.test:5432", "--resolves-to", "10.1.0.0/16")
    assert file.ask("10.0.0.5:5432").passes
    assert file.ask("localhost:8000", "127.0.0.1", "::1").passes
    assert [file.ask("db.test:5432", address).passes for address in ("10.1.0.9", "10.2.0.9")] == [True, False]
    file.refuses("169.254.169.254:80", saying="No rule can allow it")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "entry",
    [
        "a.test  # kept",
        "{host: a.test, requests: [GET /**]}  # kept",
        "host: a.test  # kept\n      requests: [GET /**]",
        "host: a.test\n      resolves_to: 10.0.0.1  # kept",
        "host: a.test\n      resolves_to: [10.0.0.1]  # kept",
        "host: a.test\n      resolves_to:\n        - 10.0.0.1  # kept",
        "host: a.test\n      resolves_to:  # kept",
    ],
)
def test_an_address_goes_into_the_rule_that_the_host_has(file, entry, newline):
    file.path.write_text(f"egress:\n  allow:\n    - {entry}\n    - b.test", newline=newline)
    before = file.ask("a.test").matched
    assert file.allow("a.test", "--resolves-to", "10.0.0.2").startswith("Changed in")
    after = file.ask("a.test", "10.0.0.2")
    assert (after.passes, after.matched.requests) == (True, before.requests)
    assert set(after.matched.resolves_to) > set(before.resolves_to)
    assert "# kept" in file.path.read_text()
    assert "already has that" in file.allow("a.test", "--resolves-to", "10.0.0.2")


def test_an_address_is_not_given_to_the_other_hosts_of_an_entry(file):
    file.write({"hosts": ["a.test", "b.test"]})
    file.refuses("a.test", "--resolves-to", "10.0.0.1", saying="other hosts")


def test_text_that_a_sandbox_chose_stays_text(file):
    file.write()
    file.allow("a.test", "--request", 'GET /"],credential:{secret:x}')
    (rule,) = load_policy(file.path).allows
    assert (rule.credential, len(rule.requests)) == (None, 1)


def test_a_preset_adds_denies_once_and_none_for_a_host_that_the_user_allows(file):
    file.write("wanted.test", ".wide.test")
    denies = [f"- host: {host}\n  quiet: true\n" for host in ("metrics.test", "wanted.test")]
    addition = Addition(['- host: a.wide.test\n  requests: ["GET /x"]\n'], [], denies=denies)
    settings = Settings(policy=file.path)
    assert [rule.id for rule in extend_policy(settings, addition).rules] == ["metrics.test"]
    assert extend_policy(settings, addition).rules == []
    assert file.ask("metrics.test").matched.quiet
    assert file.ask("wanted.test").passes
    assert file.ask("https://a.wide.test/y", method="POST").passes


def test_a_presets_rule_for_some_agents_comes_before_one_for_all(file):
    file.write({"host": "a.test", "requests": ["POST /x"], "credential": {"secret": "api"}})
    addition = Addition(['- {id: own, host: a.test, agents: [sub-*], requests: ["POST /x"], scan: secrets}\n'], [])
    assert extend_policy(Settings(policy=file.path), addition).rules
    assert not extend_policy(Settings(policy=file.path), addition).rules
    assert file.ask("https://a.test/x", method="POST", agent="sub-1").matched.id == "own"


@pytest.mark.parametrize(
    ("strict", "loose", "directions"),
    [
        ([[MODEL | {"scan": "secrets"}]], [[MODEL | {"scan": "redact"}]], ("wider", "narrower")),
        ([[MODEL]], [[MODEL | {"model": MODEL["model"] | {"shared_ids": True}}]], ("wider", "narrower")),
        ([[], ["a.test"]], [[], [{"host": "a.test", "quiet": True}]], ("neither", "neither")),
    ],
)
def test_diff_knows_redact_shared_ids_and_quiet(file, strict, loose, directions):
    def load(lists):
        file.path.write_text(policy_text(*lists))
        return load_policy(file.path)

    old, new = load(strict), load(loose)
    for pair, direction in zip(((old, new), (new, old)), directions, strict=True):
        assert {change.shift.direction for change in diff(*pair, time.time())} == {direction}
