"""The metrics that exist for the alerts. These tests decide and count, and open no socket."""

import shutil
import time
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from egressgate.proxy.policy.decision import Decision, Reason, Verdict
from egressgate.proxy.policy.load.loader import load_policy
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.telemetry.metrics import Metrics
from tests.lab.process import ROOT, policy_text

METADATA = "169.254.169.254"
ATTEMPTS = "egress_metadata_attempts_total"
EXPIRY = "egress_policy_rule_expiry_timestamp_seconds"
DAY = 86400


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "egress.yaml").write_text(text)
        return load_policy(tmp_path / "egress.yaml")

    return load


def samples(metrics, name):
    return [sample for family in metrics.registry.collect() for sample in family.samples if sample.name == name]


def counted(decision, name):
    metrics = Metrics()
    assert metrics.registry.get_sample_value(name) == 0
    metrics.count(decision)
    return metrics.registry.get_sample_value(name)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        pytest.param((ROOT / "egress.yaml").read_text(), "explicit_deny", id="shipped"),
        pytest.param(policy_text(), "metadata_address", id="empty"),
        pytest.param(policy_text(deny=["169.254.0.0/16"]), "explicit_deny", id="wider deny"),
        pytest.param(policy_text(identity="required"), "identity_required", id="no identity"),
    ],
)
def test_a_metadata_attempt_counts_whatever_refuses_it(load, text, reason):
    decision = load(text).explain(f"{METADATA}:80", 0)
    assert (decision.reason, counted(decision, ATTEMPTS)) == (reason, 1)


@pytest.mark.parametrize(
    ("target", "addresses", "attempts"),
    [
        ("a.example:443", [METADATA], 1),
        ("a.example:443", ["fd00:ec2::254"], 1),
        ("[fd00:ec2::254]:80", [], 1),
        (f"[::ffff:{METADATA}]:80", [], 1),
        ("100.100.100.200:80", [], 1),
        ("2852039166:80", [], 1),
        ("0xa9fea9fe:80", [], 1),
        (f"{METADATA}.:80", [], 1),
        ("Metadata.Google.Internal:80", [], 1),
        ("a.example:443", ["10.0.0.1"], 0),
        ("169.255.0.1:80", [], 0),
        ("[2001:db8::1]:80", [], 0),
        (f"{METADATA}.example:80", [], 0),
        ("metadata.example:80", [], 0),
        ("1\0:::", [], 0),
    ],
)
def test_what_counts_as_a_metadata_attempt(load, target, addresses, attempts):
    decision = load(policy_text(["a.example"], ["169.254.0.0/16"])).explain(target, 0, addresses)
    assert (counted(decision, ATTEMPTS), counted(decision, "egress_refusals_total")) == (attempts, 1)


def test_a_query_for_a_metadata_name_is_an_attempt():
    metrics = Metrics()
    for name in ("metadata.google.internal", "metadata.example"):
        metrics.count_query(Decision(verdict=Verdict.DENY, reason=Reason.DIRECT_DNS, host=name))
    assert metrics.registry.get_sample_value(ATTEMPTS) == 1


@pytest.mark.parametrize("options", [{"allow": ["a.example"]}, {"default": "ask"}, {"mode": "report"}])
def test_only_a_deny_is_a_refusal(load, options):
    assert counted(load(policy_text(**options)).explain("a.example:443", 0), "egress_refusals_total") == 0


def ending(rule, name, seconds):
    return replace(rule, id=name, expires=datetime.fromtimestamp(time.time() + seconds, UTC))


def test_of_a_hundred_thousand_expiries_the_next_twenty_are_named(load):
    (rule,), metrics = load(policy_text(["a.example"])).allows, Metrics()
    metrics.show(Policy([ending(rule, f"r{n}", (n - 99.5) * 3600) for n in reversed(range(100_000))], []))
    assert [sample.labels["rule"] for sample in samples(metrics, EXPIRY)] == [f"r{n}" for n in range(100, 120)]
    counts = [metrics.registry.get_sample_value(f"egress_policy_{kind}_rules") for kind in ("expired", "expiring")]
    assert counts == [100, 7 * 24]


def test_an_expiry_is_shown_once_until_it_passes_or_is_reloaded_away(load, monkeypatch):
    (rule,), metrics = load(policy_text(["a.example"])).allows, Metrics()
    first, second = ending(rule, "first", DAY), ending(rule, "second", 3 * DAY)
    metrics.show(Policy([first, first, second, rule], []))
    assert [sample.value for sample in samples(metrics, EXPIRY)] == [r.expires.timestamp() for r in (first, second)]
    monkeypatch.setattr(time, "time", first.expires.timestamp)
    assert [sample.labels for sample in samples(metrics, EXPIRY)] == [{"rule": "second"}]
    metrics.show(Policy([rule], []))
    assert samples(metrics, EXPIRY) == []


def test_a_disk_that_cannot_be_measured_does_not_look_full(tmp_path):
    metrics = Metrics()
    metrics.audit_disk.measure = lambda: shutil.disk_usage(tmp_path)
    assert metrics.registry.get_sample_value("egress_audit_disk_size_bytes") == shutil.disk_usage(tmp_path).total
    metrics.audit_disk.measure = lambda: shutil.disk_usage(tmp_path / "gone")
    assert samples(metrics, "egress_audit_disk_free_bytes") == []
