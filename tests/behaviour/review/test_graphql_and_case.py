"""`explain` and `diff` with `ignore_case`, and with `own` and `deny` under `graphql`."""

import pytest

from egressgate import PolicyError, explain
from egressgate.proxy.policy.diff.diff import diff

READS = {"requests": ["GET /repos/Acme/kit/**"]}
GIT = {"git": {"repos": ["Acme/kit"], "push": ["refs/heads/agent/*"]}}
OWN = {"own": ["addComment.subjectId"]}


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        ({"requests": ["GET /acme/**"]}, {"requests": ["GET /acme/**"], "ignore_case": True}),
        ({"git": {"repos": ["acme/app"]}}, {"git": {"repos": ["acme/app"]}, "ignore_case": True}),
        ({"graphql": {"query": ["*"]}}, {"graphql": {"query": ["*"]} | OWN}),
        ({"graphql": OWN}, {"graphql": {"mutation": ["addComment"]}}),
        ({"graphql": {"query": ["*"], "deny": ["*Token"]}}, {"graphql": {"query": ["*"], "deny": ["cloneToken"]}}),
    ],
)
def test_diff_sees_each_of_them(policy, narrow, wide):
    narrow, wide = policy([{"host": "a.test"} | narrow]), policy([{"host": "a.test"} | wide])
    assert {change.shift.direction for change in diff(narrow, wide, 0)} == {"wider"}
    assert {change.shift.direction for change in diff(wide, narrow, 0)} == {"narrower"}
    assert narrow.digest != wide.digest


@pytest.mark.parametrize("ignores", [False, True])
def test_case_is_ignored_only_where_asked_and_never_in_a_ref(policy, ignores):
    reads, git = (policy([{"host": "a.test", "ignore_case": ignores} | each]) for each in (READS, GIT))
    assert explain(reads, "https://a.test/repos/Acme/kit/issues").passes
    assert explain(reads, "https://a.test/repos/acme/KIT/issues").passes == ignores
    assert not explain(reads, "https://a.test/repos/acme/%E2%84%AAit/issues").passes  # It has the Kelvin sign.
    assert explain(git, "a.test", operation="fetch:ACME/Kit").passes == ignores
    assert explain(git, "https://a.test/ACME/Kit.git", operation="push:refs/heads/agent/a").passes == ignores
    assert not explain(git, "https://a.test/Acme/kit.git", operation="push:refs/heads/Agent/a").passes


@pytest.mark.parametrize(
    ("rule", "fix"),
    [({"ignore_case": True}, "is about `requests` or `git`"), ({"graphql": {"own": ["addComment"]}}, "the argument")],
)
def test_what_could_have_no_effect_does_not_load(policy, rule, fix):
    with pytest.raises(PolicyError, match=fix):
        policy([{"host": "a.test"} | rule])
