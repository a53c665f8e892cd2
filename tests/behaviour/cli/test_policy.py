import json
import re

import pytest

from tests.lab.process import ROOT, egressgate


def test_init_starts_a_policy_that_loads_and_never_overwrites_one(tmp_path):
    assert "egressgate init" in egressgate("check", cwd=tmp_path).stderr
    assert egressgate("init", cwd=tmp_path).returncode == 0
    assert "0 allow rules, 1 deny rule" in egressgate("check", cwd=tmp_path).stdout
    policy = tmp_path / "egress.yaml"
    policy.write_text(uncommented := policy.read_text().replace("\n    # ", "\n    "))
    assert json.loads(egressgate("check", "--json", cwd=tmp_path).stdout)["allows"] == 3
    assert egressgate("init", cwd=tmp_path).returncode == 2
    assert policy.read_text() == uncommented


def test_check_gives_file_line_and_fix(tmp_path):
    (tmp_path / "p.yaml").write_text("egress:\n  alow: []\n")
    result = egressgate("check", "--policy", "p.yaml", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (
        2,
        'p.yaml:2: unknown key "alow" in `egress`. Did you mean `allow`?\n',
    )
    result = egressgate("check", "--json", cwd=tmp_path, EGRESSGATE_POLICY="p.yaml")
    assert (result.returncode, json.loads(result.stdout)["errors"][0]["line"]) == (2, 2)


@pytest.mark.parametrize(
    ("arguments", "status", "reason"),
    [
        (["https://API.openai.com/v1?x=1", "--method", "POST", "--agent", "ci"], 0, "allowed"),
        (["artifacts.corp.example:443", "--address", "10.20.0.1"], 0, "allowed"),
        (["artifacts.corp.example:443", "--address", "10.20.0.1", "--address", "10.9.0.1"], 1, "private_address"),
        (["files.duckdns.org:443"], 1, "explicit_deny"),
        (["2852039166:80"], 2, "malformed"),
    ],
)
def test_explain_exits_by_its_answer(arguments, status, reason):
    result = egressgate("explain", "--json", *arguments, cwd=ROOT)
    decision = json.loads(result.stdout)
    assert (result.returncode, decision["reason"]) == (status, reason)
    assert {"verdict", "reason", "rule", "host", "port"} <= decision.keys()


def test_explain_tells_a_person_which_line_decided():
    said = egressgate("explain", "files.duckdns.org", cwd=ROOT).stdout
    assert said.startswith("deny files.duckdns.org:443 (explicit_deny)\n  rule     .duckdns.org, at egress.yaml:")
    assert "Bad value for --address" in egressgate("explain", "a.test", "--address", "b.test", cwd=ROOT).stderr


@pytest.mark.parametrize(
    "damage", [("10.213.0.0/22", "ten"), ("127.0.0.1:9128", "here"), ("x-egressgate:", "x-other:")]
)
def test_a_damaged_compose_file_is_a_clear_error(tmp_path, damage):
    filled = re.sub(r"\$\{\w+:-([^}]*)\}", r"\1", (ROOT / "compose/compose.yaml").read_text())
    (tmp_path / "egressgate.compose.yaml").write_text(filled.replace(*damage))
    result = egressgate("token", "list", cwd=tmp_path)
    assert (result.returncode, "x-egressgate section" in result.stderr) == (2, True), result.stderr
