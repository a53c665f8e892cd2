"""`explain`, `diff` and `learn` with a `model` rule, which reads only some of the routes that its `requests` cover."""

import pytest

from egressgate import explain, load_policy
from egressgate.proxy.audit.attempts import Entry
from egressgate.proxy.policy.diff.diff import diff
from egressgate.review.learn import RefusedContent
from tests.lab.process import policy_text


@pytest.fixture
def reading(tmp_path):
    def reading(*requests, **more):
        rule = {"id": "models", "host": "a.test", "model": {"api": "openai", "models": ["small-*"]} | more}
        (path := tmp_path / "egress.yaml").write_text(
            policy_text([rule | ({"requests": requests} if requests else {})])
        )
        return load_policy(path)

    return reading


def test_diff_finds_each_widening(reading):
    for narrow, wide, summary in (
        (reading(), reading(shared_ids=True), "now allows stored_id:"),
        (reading("GET /v1/files/*"), reading("GET /v1/files/*", shared_ids=True), "now allows stored_id:"),
        (reading("POST /a/**"), reading("POST /a/**", "POST /b/**"), "allows more requests"),
        (reading("POST /v1/*"), reading("POST /v1/*", "DELETE /v1/*/*"), "allows more requests"),
        (reading("POST /a/**"), reading("POST /a/**", models=["*"]), "now allows model:"),
    ):
        shifts = [change.shift for change in diff(narrow, wide, 0)]
        assert {shift.direction for shift in shifts} == {"wider"}, summary
        assert any(summary in shift.summary for shift in shifts)


@pytest.mark.parametrize(
    "route", ["POST /v1/**", "* /**", "POST /gateway/*/*", "POST /openai/deployments/*/embeddings"]
)
def test_explain_finds_a_route_that_the_rule_can_read(reading, route):
    policy = reading(route)
    verdicts = [explain(policy, "a.test", operation=f"model:{name}").verdict for name in ("small-1", "large-1")]
    assert verdicts == ["allow", "deny"]


def test_learn_says_how_to_share_ids_and_nothing_of_a_declined_websocket(reading):
    refused = RefusedContent(reading(), 0)
    for more in ({"reason": "websocket_declined"}, {"reason": "content_not_allowed", "operation": "stored_id:file-1"}):
        assert not refused.passes_over(Entry(1, "decision", "", host="a.test", port=443, rule="models", **more))
    (note,) = refused.notes()
    assert "shared_ids: true" in str(note)
