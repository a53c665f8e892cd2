"""Each alert fires, and stays quiet on a near miss, as promtool's unit tests see it. A sample is a minute."""

import subprocess
from typing import NamedTuple

import pytest
import yaml

from tests.lab.needs import need_programs
from tests.lab.process import ROOT

ALERTS = ROOT / "compose/monitoring/alerts.yaml"
GROUPS = yaml.safe_load(ALERTS.read_text())["groups"]
MiB, GiB, DAY = 2**20, 2**30, 86400


def of(name, values, instance="a", job="egressgate", **labels):
    pairs = ",".join(f'{key}="{value}"' for key, value in {"job": job, "instance": instance, **labels}.items())
    return {"series": f"{name}{{{pairs}}}", "values": values}


class Case(NamedTuple):
    """At this minute, the alert fires for exactly these labels. With none, it is quiet."""

    what: str
    minute: int
    series: list
    firing: dict | None = None


A, DRIFTED, BRIDGE = {"instance": "a"}, {"bridge": "br0", "kind": "not_first"}, {"bridge": "br0"}
OLD = [of("process_start_time_seconds", "-9000x40"), of("egress_open_connections", "0x40")]
NEW = [of("process_start_time_seconds", "0x40"), of("egress_open_connections", "0x40")]
RESTARTED = [of("process_start_time_seconds", "-9000x19 1200x20"), of("egress_open_connections", "0x40")]


def disk(free, size):
    return [of("egress_audit_disk_free_bytes", free), of("egress_audit_disk_size_bytes", f"{size}x9")]


def single_events(name, **labels):
    def count(values, instance="a"):
        return of(name, values, instance, **labels)

    return [
        Case("one", 21, [*OLD, count("0x19 1x20"), count("0x40", "b")], A | labels),
        Case("one before the first scrape", 1, [*NEW, count("1x40")], A | labels),
        Case("as many after a restart as before it", 21, [*RESTARTED, count("1x40")], A | labels),
        Case("none in a new process", 1, [*NEW, count("0x40")]),
        Case("an old count, first scraped now", 1, [*OLD, count("3x40")]),
        Case("one that is over", 32, [*OLD, count("0x19 1x20")]),
        Case("a restart that clears the count", 21, [*RESTARTED, count("3x19 0x20")]),
    ]


def spikes(name, floor):
    """`floor` is the most in a minute that never fires."""

    def per_minute(before, then):
        before, then = int(before * floor), int(then * floor)
        return [of(name, f"0+{before}x70 {before * 70 + then}+{then}x9")]

    return [
        Case("from nothing", 76, per_minute(0, 1.5), A),
        Case("to ten times the usual", 76, per_minute(2, 20), A),
        Case("with no history", 5, [of(name, f"0+{2 * floor}x9")], A),
        Case("below the floor", 76, per_minute(0, 0.9)),
        Case("to four times the usual", 76, per_minute(2, 8)),
        Case("high and steady", 76, per_minute(20, 20)),
    ]


def drift(values):
    return of("egress_firewall_drift_total", values, **DRIFTED)


def guard(values):
    return of("egress_firewall_ok", values, **BRIDGE)


def expiry(moment, instance="a"):
    return of("egress_policy_rule_expiry_timestamp_seconds", f"{moment}x9", instance, rule="trial")


def refusals(values, instance="a", team="ml"):
    return of("egress_team_refusals_total", values, instance, team=team)


def sent(values, instance="a", rule="hub", direction="up"):
    return of("egress_bytes_total", values, instance, direction=direction, rule=rule, team="ml")


def paced(*stretches):
    """A counter that rises by so many MiB an hour, for so many hours."""
    total, parts = 0, ["0"]
    for mebibytes, hours in stretches:
        step, minutes = int(mebibytes * MiB / 60), int(hours * 60)
        parts.append(f"{total + step}+{step}x{minutes - 1}")
        total += step * minutes
    return " ".join(parts)


ML, HUB, OTLP = {"team": "ml"}, {"team": "ml", "rule": "hub"}, {"sink": "otlp"}
STEADY = [of("process_start_time_seconds", "-9000x4400"), of("egress_open_connections", "0x4400"), of("up", "1x4400")]

CASES = {
    "EgressProxyDown": [
        Case("one replica of two", 3, [of("up", "1 0 0 0"), of("up", "1x3", "b")], A),
        Case("one missed scrape", 2, [of("up", "1 1 0 1")]),
        Case("another job", 3, [of("up", "0x3", job="node")]),
    ],
    "EgressProxyMissing": [
        Case("the last replica goes", 4, [of("up", "1 stale"), of("up", "1x9", job="node")], {}),
        Case("it is replaced", 4, [of("up", "1 stale"), of("up", "_ _ 1x9", "b")]),
    ],
    "EgressAuditDiskNearlyFull": [
        Case("9% left", 3, disk(f"{9 * GiB}x9", 100 * GiB), A),
        Case("11% left", 3, disk(f"{110 * MiB}x9", 1000 * MiB)),
        Case("5% of a large disk", 3, disk(f"{50 * GiB}x9", 1000 * GiB)),
        Case("a dip", 2, disk(f"{50 * GiB} {GiB} {GiB} {50 * GiB}", 100 * GiB)),
    ],
    "EgressAuditWriteFailed": single_events("egress_audit_write_failures_total"),
    "EgressExportFailing": [
        Case("for a long time", 12, [of("egress_export_ok", "1 0x20", **OTLP)], A | OTLP),
        Case("a collector that restarts", 5, [of("egress_export_ok", "1 0x5 1x9", **OTLP)]),
    ],
    "EgressExportLostRecords": single_events("egress_export_lost_records_total", **OTLP),
    "EgressStoreFailing": [
        Case("for one replica of two", 3, [of("egress_store_ok", "1 0 0 0"), of("egress_store_ok", "1x3", "b")], A),
        Case("a store that restarts", 1, [of("egress_store_ok", "1 0 1 1")]),
    ],
    "EgressMetadataAttempt": single_events("egress_metadata_attempts_total"),
    "EgressSecretDetected": single_events("egress_secret_attempts_total"),
    "EgressRefusalSpike": spikes("egress_refusals_total", 60),
    "EgressTeamRefusalBurst": [
        Case("beside a noisy team", 72, [refusals("0x70 80x9"), refusals("0+900x80", team="web")], ML),
        Case("spread over two replicas", 72, [refusals("0x70 30x9"), refusals("0x70 30x9", "b")], ML),
        Case("a few", 72, [refusals("0x70 30x9")]),
        Case("as many as always", 72, [refusals("0+40x80")]),
        Case("one that is over", 79, [refusals("0x70 80x9")]),
    ],
    "EgressUploadSpike": spikes("egress_upload_bytes_total", 20 * MiB),
    "EgressUnusualUpload": [
        Case("2 KiB a second", 220, [*STEADY, sent(paced((0.1, 3), (7, 1)))], HUB),
        Case("beside a busy rule", 220, [*STEADY, sent(paced((0, 3), (7, 1))), sent(paced((900, 4)), rule="x")], HUB),
        Case("over two replicas", 240, [*STEADY, *(sent(paced((0, 3), (3, 1)), each) for each in "ab")], HUB),
        Case("ten times a busy rule's usual", 240, [*STEADY, sent(paced((50, 3), (500, 1)))], HUB),
        Case("at once, under a rule not used before", 21, [*STEADY, sent(f"_x20 {5 * MiB}x9")], HUB),
        Case("before the first scrape", 1, [*NEW, sent(f"{5 * MiB}x9")], HUB),
        Case("half before a restart", 30, [*RESTARTED, sent(f"0x9 {3 * MiB}x9 {2 * MiB}x20")], HUB),
        Case("an old count, first scraped now", 9, [*STEADY, sent(f"{GiB}x9")]),
        Case("below the floor", 240, [*STEADY, sent(paced((0, 3), (3.5, 1)))]),
        Case("four times the usual", 240, [*STEADY, sent(paced((50, 3), (200, 1)))]),
        Case("a job that runs every night", 1500, [*STEADY, sent(paced((900, 1), (0, 23), (900, 1)))]),
        Case("a download", 240, [*STEADY, sent(paced((0, 3), (900, 1)), direction="down")]),
    ],
    "EgressUnusualDailyUpload": [
        Case("half a KiB a second", 60 * 60, [*STEADY, sent(paced((0.05, 50), (2, 10)))], HUB),
        Case("as much as always", 50 * 60, [*STEADY, sent(paced((2, 50)))]),
        Case("on the first day", 12 * 60, [*STEADY, sent(paced((2, 12)))]),
    ],
    "EgressTeamFileRejected": [
        Case("it stays broken", 3, [of("egress_team_stale", "0 1 1 1", team="ml")], A | ML),
        Case("a typo that is corrected at once", 1, [of("egress_team_stale", "0 1 0 0", team="ml")]),
    ],
    "EgressPolicyReloadFailed": [
        Case("it stays broken", 3, [of("egress_policy_stale", "0 1 1 1")], A),
        Case("a typo that is mended at once", 1, [of("egress_policy_stale", "0 1 0 0")]),
    ],
    "EgressRuleExpiring": [
        Case("in six days, once for two replicas", 1, [expiry(6 * DAY), expiry(6 * DAY, "b")], {"rule": "trial"}),
        Case("in eight days", 1, [expiry(8 * DAY)]),
    ],
    "EgressFirewallDrift": [
        Case("the first of its kind", 20, [*OLD, drift("_x20 1x20")], A | DRIFTED),
        Case("the first, soon after Prometheus starts", 3, [*OLD, drift("_ _ 1x20")], A | DRIFTED),
        Case("another", 21, [*OLD, drift("1x19 2x20")], A | DRIFTED),
        Case("before the first scrape", 1, [*NEW, drift("1x40")], A | DRIFTED),
        Case("a guard that only installed", 1, [*NEW, guard("1x40")]),
        Case("an old count, first scraped now", 1, [*OLD, drift("1x40")]),
        Case("one that is over", 32, [*OLD, drift("_x20 1x20")]),
        Case("a restart that clears the count", 22, [*RESTARTED, drift("1x19 stale")]),
    ],
    "EgressFirewallUnguarded": [
        Case("silent or unrepaired", 3, [guard("1 0 0 0")], A | BRIDGE),
        Case("not heard since the proxy restarted", 30, [guard("1 1 stale"), of("up", "1x40")], A | BRIDGE),
        Case("a guard that restarts", 1, [guard("1 0 1 1")]),
        Case("no guard ever", 30, [of("up", "1x40")]),
        Case("the proxy is down, which has its own alert", 9, [guard("1 1 stale"), of("up", "1 1 0x40")]),
    ],
}


def promtool(*arguments):
    need_programs("promtool")
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True, timeout=60)
    return result.returncode, result.stdout + result.stderr


def unit_test(alert, case):
    firing = f'max without (alertname, alertstate, severity) (ALERTS{{alertname="{alert}", alertstate="firing"}})'
    labels = ",".join(f'{key}="{value}"' for key, value in {"job": "egressgate", **(case.firing or {})}.items())
    expected = [] if case.firing is None else [{"labels": f"{{{labels}}}", "value": 1}]
    check = {"expr": firing, "eval_time": f"{case.minute}m", "exp_samples": expected}
    return {"name": case.what, "interval": "1m", "input_series": case.series, "promql_expr_test": [check]}


@pytest.mark.parametrize("alert", [rule["alert"] for group in GROUPS for rule in group["rules"] if "alert" in rule])
def test_an_alert_fires_and_a_near_miss_does_not(alert, tmp_path):
    assert {case.firing is None for case in CASES[alert]} == {True, False}
    (group,) = [group for group in GROUPS if any(rule.get("alert") == alert for rule in group["rules"])]
    needed = [rule for rule in group["rules"] if rule.get("alert", alert) == alert]  # It is quicker alone.
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [group | {"rules": needed}]}))
    tests = [unit_test(alert, case) for case in CASES[alert]]
    pace = "10m" if alert == "EgressUnusualDailyUpload" else "1m"
    config = {"rule_files": ["rules.yaml"], "evaluation_interval": pace, "tests": tests}
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump(config))
    status, said = promtool("test", "rules", tmp_path / "tests.yaml")
    assert status == 0, said


def test_the_configuration_and_its_rules_are_valid():
    status, said = promtool("check", "config", "--lint-fatal", ALERTS.with_name("prometheus.yaml"))
    assert (status, f"{sum(len(group['rules']) for group in GROUPS)} rules found" in said) == (0, True), said


def test_the_docs_list_every_alert():
    rows = (ROOT / "docs/monitoring.md").read_text().splitlines()
    assert {row.split("`")[1] for row in rows if row.startswith("| `Egress")} == set(CASES)
