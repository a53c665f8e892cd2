import json
import subprocess

import jsonschema
import pytest
import yaml

from egressgate import load_policy
from egressgate.review.lint import CODES, lint
from egressgate.review.schema import schema
from tests.behaviour.review.conftest import NOW
from tests.lab.process import BIN, ROOT, clean_environment, egressgate, policy_text
from tests.lab.waiting import eventually

A = {"host": "a.test"}


@pytest.mark.parametrize(
    ("allow", "deny", "codes"),
    [
        ([{"host": "*.github.io"}], [], ["rentable_wildcard"]),
        ([{"host": ".co.uk"}], [], ["rentable_wildcard"]),
        ([{"host": "*.amazonaws.com"}], [], ["rentable_wildcard", "shared_storage"]),
        ([{"host": "*.blob.core.windows.net"}], [], ["rentable_wildcard"]),
        ([{"host": "acme.github.io"}, {"host": "*.acme.co.uk"}, {"host": "acme.s3.amazonaws.com"}], [], []),
        ([{"host": "s3.eu-west-1.amazonaws.com"}], [], ["shared_storage"]),
        ([{"host": "storage.googleapis.com", "requests": ["GET /acme/**"]}], [], []),
        ([{"host": "*.github.com"}], [], ["paste_site"]),
        ([{"host": "*.github.com"}], ["gist.github.com"], []),
        ([{"host": "*.github.com"}], ["gist.github.com:80"], ["paste_site"]),
        ([{"host": "abc.ngrok.io"}], [], ["tunnel_service"]),
        ([{"host": "dns.google"}, {"host": "1.1.1.0/24"}], [], ["dns_over_https"] * 2),
        (
            [{"host": "notpastebin.com", "accept": "paste_site"}, {"host": "pastebin.com", "accept": "paste_site"}],
            [],
            [],
        ),
        ([A | {"credential": {"secret": "key", "keep": ["Authorisation"]}}], [], ["unused_keep"]),
        ([A | {"credential": {"secret": "key", "header": "X-Pin", "keep": ["x_pin", "sig", "Job-Token"]}}], [], []),
        ([A | {"requests": "GET /p/a%2F*"}, A | {"id": "b", "requests": "GET /p/a%2Fb"}], [], ["dead_rule"]),
        ([A | {"requests": "GET /p/a%2Fb"}, A | {"id": "b", "requests": "GET /p/a%2F*"}], [], []),
        ([A | {"requests": "GET /p/*"}, A | {"id": "b", "requests": "GET /p/a%2F*"}], [], []),
        ([], [A | {"agents": ["ML-*"]}], ["agent_case"]),
        ([A | {"agents": ["web", "Ci-1"]}], [{"host": "b.test", "agents": "ci-*"}], ["agent_case"]),
        ([], [A | {"agents": ["ML-*", "ml-*", "7*"]}], []),
        ([], [A | {"agents": ["ML-*"], "accept": "agent_case"}], []),
        ([], [A | {"accept": "case"}], ["unknown_accept"]),
        ([A | {"accept": "paste"}], [], ["unknown_accept"]),
        ([{"host": "10.0.0.0/8"}, {"host": "11.0.0.0/16"}, A | {"resolves_to": "10.0.0.0/15"}], [], ["wide_range"] * 3),
        ([{"host": "10.1.0.0/16"}, {"host": "11.0.0.0/24"}, A | {"resolves_to": "10.0.0.0/16"}], [], []),
        ([{"host": ".a.test"}], ["a.test", "*.a.test:443"], ["dead_rule"]),
        ([{"host": ".a.test"}], ["*.a.test"], []),
        ([A | {"ports": [80, 443]}], ["a.test:80"], []),
        ([A | {"agents": "ci-1*"}], [A | {"agents": "ci-*"}], ["dead_rule"]),
        ([A], [A | {"agents": "*"}], []),
        ([{"host": "10.1.1.0/24"}], ["10.0.0.0/8"], ["dead_rule"]),
        ([{"host": "169.254.169.254"}], [], ["dead_rule"]),
        ([{"host": ".a.test"}, A | {"inspect": True}], [], ["dead_rule"]),
        ([A, {"host": ".a.test"}], [], []),
        (
            [A | {"requests": "* /a/**"}, A | {"id": "b", "requests": "GET /a/*", "approval": "required"}],
            [],
            ["dead_rule"],
        ),
        ([A | {"requests": "GET /a/*"}, A | {"id": "b", "requests": "* /a/**"}], [], []),
        ([A | {"expires": "2031-01-01"}, A | {"id": "b"}], [], []),
        ([A | {"purpose": None}], [], ["missing_purpose"]),
        ([A | {"expires": "2030-03-16"}, {"host": "b.test", "expires": "2030-03-20"}], [], ["expired", "expires_soon"]),
    ],
)
def test_lint_beside_its_near_misses(policy, allow, deny, codes):
    loaded = policy([{"purpose": "work"} | rule for rule in allow], deny)
    assert [finding.code for finding in lint(loaded, "egress.yaml", NOW)] == codes


def test_lint_of_the_policy_as_a_whole(policy):
    loaded = policy(mode="report", identity="required", tests=[{"deny": "a.test"}, {"allow": "a.test", "agent": "ci"}])
    assert [finding.code for finding in lint(loaded, "egress.yaml", NOW)] == ["report_mode", "empty_test"]
    assert [code for code in CODES if f"| `{code}` |" not in (ROOT / "docs/review.md").read_text()] == []


def test_tests_see_agents_methods_and_addresses(policy):
    allow = [A | {"agents": "ci-*", "requests": "GET /**"}, {"host": "b.test", "approval": "required"}]
    holding = [
        {"allow": "https://a.test/x", "agent": "ci-1"},
        {"deny": "https://a.test/x", "agent": "ci-1", "method": "delete"},
        {"deny": "a.test", "agent": "ci-1", "address": "10.0.0.1"},
        {"deny": "a.test", "agent": "anonymous"},
        {"ask": "b.test:443"},
    ]
    failing = [{"deny": "b.test"}, {"allow": "b.test"}, {"ask": "a.test", "agent": "ci-1"}, {"ask": "c.test"}]
    failures = policy(allow, tests=holding + failing).failures(NOW)
    assert [failure.too_open for failure in failures] == [True, False, True, False]
    assert policy(allow, tests=holding).digest == policy([rule | {"accept": "expired"} for rule in allow]).digest


def test_a_failing_deny_test_rejects_a_policy_and_a_failing_allow_test_blocks_no_deny(prepare, start):
    tests = [{"allow": "a.test"}, {"deny": "b.test"}]
    refused = prepare(text=policy_text(["a.test", "b.test"], tests=tests)).launch()
    assert (refused.process.wait(60), "expects deny of b.test" in refused.output) == (2, True)
    proxy = start(text=policy_text(["a.test"], tests=tests))
    assert "expects deny" in proxy.reload(policy_text(["a.test", "b.test"], tests=tests))["detail"]
    assert proxy.connect("b.test:443").outcome == (403, "default_deny")
    assert proxy.reload(policy_text(["a.test"], ["a.test"], tests=tests))["action"] == "loaded"
    assert proxy.connect("a.test:443").outcome == (403, "explicit_deny")
    eventually(lambda: "expects allow" in proxy.output)


def test_the_command_in_each_form(tmp_path):
    (file := tmp_path / "a,b.yaml").write_text("egress:\n  allow:\n    - {host: a.test, id: '100%0A::x'}\n")
    assert [egressgate("check", file, *flags).returncode for flags in ([], ["--strict"])] == [0, 1]
    file.write_text(file.read_text() + "  tests:\n    - allow: b.test\n")
    report = json.loads((result := egressgate("check", file, "--json")).stdout)
    assert (result.returncode, report["failures"][0]["line"], report["warnings"][0]["code"]) == (
        1,
        5,
        "missing_purpose",
    )
    warning, error, *_ = egressgate("check", file.name, "--github", cwd=tmp_path).stdout.splitlines()
    assert warning.startswith("::warning file=a%2Cb.yaml,line=3,title=egressgate missing_purpose::rule 100%250A::x ")
    assert error.startswith("::error file=a%2Cb.yaml,line=5,")
    file.write_text("egress:\n  alow: []\n")
    result = egressgate("check", file.name, "--github", cwd=tmp_path)
    assert (result.returncode, result.stdout[:31]) == (2, "::error file=a%2Cb.yaml,line=2,")


def test_the_shipped_policies_are_clean():
    for path in ("egress.yaml", "egressgate/starter.yaml", "compose/example/egress.yaml"):
        assert egressgate("check", "--strict", ROOT / path).returncode == 0
        jsonschema.validate(yaml.safe_load((ROOT / path).read_text()), schema())


def test_the_schema_takes_what_the_docs_show_and_flags_what_the_loader_would():
    assert json.loads((ROOT / "docs/egress.schema.json").read_text()) == schema(), "run: egressgate schema"
    validator = jsonschema.Draft7Validator(schema())
    validator.check_schema(schema())
    example = (ROOT / "docs/policy.md").read_text().split("```yaml")[1].split("```")[0]
    validator.validate(json.loads(json.dumps(yaml.safe_load(example), default=str)))
    validator.validate(
        {"allow": [A | {"credential": {"secret": "key", "keep": ["sig"]}, "limits": {"upload": "1MiB/day"}}]}
    )
    for wrong in ({"alow": []}, {"default": "allow"}, {"allow": [{"port": 1}]}, {"deny_explicit": [A | {"listen": 1}]}):
        assert not validator.is_valid({"egress": wrong})


def test_the_schema_knows_teams_hosts_and_lists_that_an_alias_splices_in(tmp_path):
    text = """
    egress:
      teams:
        - {name: ml, agents: &ml [ml-1, ml-2], file: ml.yaml, owner: "#ml", mode: report, secrets: [hub],
           resolves_to: [10.30.0.0/16]}
      allow:
        - {hosts: [a.test, b.test], agents: &both [*ml, "web-*"], owner: "#security", message: Use the mirror.}
      deny_explicit:
        - {hosts: c.test, agents: [*both, ci], owner: "#security", message: It takes pastes.}
    """
    (tmp_path / "egress.yaml").write_text(text)
    (tmp_path / "ml.yaml").write_text("allow: []")
    assert load_policy(tmp_path / "egress.yaml").denies[0].agents == (("ci", "ml-1", "ml-2", "web-*"),)
    validator = jsonschema.Draft7Validator(schema())
    validator.validate(yaml.safe_load(text))
    for wrong in ({"allow": [A | {"hosts": ["b.test"]}]}, {"teams": [{"name": "ml", "agents": "ml-*"}]}):
        assert not validator.is_valid({"egress": wrong})


def test_the_pre_commit_hook_runs_when_only_an_include_changes(tmp_path):
    def run(*command):
        environment = clean_environment(HOME=tmp_path, PATH=f"{BIN}:{clean_environment()['PATH']}")
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert run("pre-commit", "validate-manifest", ROOT / ".pre-commit-hooks.yaml").returncode == 0
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    config = {"repos": [{"repo": "local", "hooks": [hook | {"language": "system"}]}]}
    (tmp_path / ".pre-commit-config.yaml").write_text(yaml.safe_dump(config))
    (tmp_path / "egress.yaml").write_text(policy_text(include=["team.yaml"], tests=[{"deny": "b.test"}]))
    run("git", "init")
    for host, status in (("a.test", 0), ("b.test", 1)):
        (tmp_path / "team.yaml").write_text(f"allow: [{host}]")
        assert run("pre-commit", "run", "--files", "team.yaml").returncode == status
