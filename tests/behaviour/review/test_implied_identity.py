"""The offline commands agree with the proxy on when a policy requires identity."""

import json

import pytest

DENY = [{"host": "shared.test", "agents": ["ml-*"]}]
SHARED = [{"host": "shared.test", "purpose": "work"}]


def test_explain_and_check_follow_it(policy, run):
    policy(SHARED, DENY, tests=[{"allow": "shared.test:443"}, {"allow": "shared.test:443", "agent": "web-1"}])
    assert json.loads(run("explain", "shared.test", "--json").stdout)["reason"] == "identity_required"
    result = run("check")
    assert (result.returncode, "Give it an `agent`" in result.stdout, "1 of 2 pass" in result.stdout) == (1, True, True)
    assert "identity required by a deny with `agents`" in result.stdout


@pytest.mark.parametrize("new", [{"deny": DENY, "identity": "optional"}, {}])
def test_diff_shows_that_anonymous_clients_are_let_in(policy, run, new):
    policy(SHARED, DENY, name="old.yaml")
    policy(SHARED, **new, name="new.yaml")
    result = run("diff", "old.yaml", "new.yaml")
    assert (result.returncode, "anonymous clients are let in" in result.stdout) == (1, True)


def test_to_write_what_is_implied_changes_nothing(policy, run):
    policy(SHARED, DENY, name="old.yaml")
    policy(SHARED, DENY, identity="required", name="new.yaml")
    assert json.loads(run("diff", "old.yaml", "new.yaml", "--json").stdout)["changes"] == []
