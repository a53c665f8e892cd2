import pytest

from egressgate.proxy.audit.journal import LogLimiter

USUAL = {"client": "10.0.0.2", "agent": "ci-1", "host": "a.test", "verdict": "deny", "reason": "default_deny"}
KINDS = {
    "refusal": ("decision", USUAL),
    "another reason": ("decision", USUAL | {"reason": "metadata_address"}),
    "another agent at that address": ("decision", USUAL | {"agent": "ci-2"}),
    "another address": ("decision", USUAL | {"client": "10.0.0.3"}),
    "ask": ("decision", USUAL | {"verdict": "ask", "reason": "approval_required"}),
    "allowed lookup": ("dns", USUAL | {"verdict": "allow", "reason": "allowed"}),
    "lookup in report mode": ("dns", USUAL | {"verdict": "would_deny"}),
    "refused lookup": ("dns", USUAL | {"reason": "direct_dns", "cause": "default_deny"}),
    "denied lookup": ("dns", USUAL | {"reason": "direct_dns", "cause": "explicit_deny"}),
    "malformed lookup": ("dns", USUAL | {"reason": "malformed"}),
}


@pytest.mark.parametrize("flooding", KINDS)
def test_a_flood_uses_up_no_other_kinds_allowance(flooding):
    flood, (event, record) = LogLimiter(1000), KINDS[flooding]
    assert sum(flood.absorbs(event, record) for _ in range(1300)) == 300
    assert [name for name, kind in KINDS.items() if flood.absorbs(*kind)] == [flooding]
    (summary,) = flood.tick()
    assert summary.items() >= (record | {"event": event, "count": 301}).items()


def test_new_names_earn_no_new_allowance_and_crowd_out_no_other_kinds_names():
    flood = LogLimiter(1)
    written = [not flood.absorbs("decision", USUAL | {"host": f"n{number}.test"}) for number in range(500)]
    written += [not flood.absorbs(*KINDS["another reason"]) for _ in range(2)]
    summaries = list(flood.tick())
    assert (sum(written), len(summaries), sum(each["count"] for each in summaries)) == (2, 22, 500)
    assert summaries[-1]["host"] == "a.test"
