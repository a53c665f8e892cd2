"""The metrics. No label takes a value that a sandbox chose: only fixed codes and what the policy says."""

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

from proxy.gate.connection import Passage
from proxy.policy.decision import Decision, Reason, Verdict
from proxy.policy.policy import Policy

_SECONDS = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10)


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)

        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(name, help, labels, namespace="egress", registry=self.registry)

        def gauge(name: str, help: str, *labels: str) -> Gauge:
            return Gauge(name, help, labels, namespace="egress", registry=self.registry)

        def histogram(name: str, help: str) -> Histogram:
            return Histogram(name, help, namespace="egress", registry=self.registry, buckets=_SECONDS)

        self._decisions = counter("decisions_total", "Decisions.", "verdict", "reason", "rule")
        self._bytes = counter("bytes_total", "Bytes to (up) and from (down) origins.", "direction", "rule")
        self.closes = counter("closes_total", "Allowed connections that ended, by how.", "reason")
        self.open_connections = gauge("open_connections", "Client connections that are open.")
        self.decision_seconds = histogram("decision_seconds", "Time to judge, resolve and vet a destination.")
        self.dial_seconds = histogram("dial_seconds", "Time to connect to an origin, or to fail to.")
        self.dns_failures = counter("dns_failures_total", "Allowed names that did not resolve.")
        self._policy = gauge("policy_info", "The policy in force.", "digest", "mode")
        self._rules = gauge("policy_rules", "Rules in force.", "kind")
        self.reload_failures = counter("policy_reload_failures_total", "Reloads that were rejected.")
        self.stale_policy = gauge("policy_stale", "1 while the files on disk are rejected and an older policy holds.")
        self.audit_failures = counter("audit_write_failures_total", "Records that could not be written.")
        self.mirror_drops = counter("audit_stdout_drops_total", "Records that standard output did not take.")
        self.pending_approvals = gauge("pending_approvals", "Requests that wait for approval.")
        self.halts = gauge("halts", "Halts in force.")
        self.dns_queries = counter("dns_queries_total", "Queries that sandboxes sent to the DNS stub.", "reason")
        self.firewall_ok = gauge("firewall_ok", "1 while a guard reports, and reports no drift.", "bridge")
        self.firewall_drift = counter("firewall_drift_total", "Drift that a guard found.", "bridge", "kind")
        self.firewall_repairs = counter("firewall_repairs_total", "Drift that a guard repaired.", "bridge")
        self.firewall_dropped = counter("firewall_dropped_packets_total", "Packets that the rules dropped.", "bridge")
        # A series that first appears at 1 shows no increase, so the ones that alerts need start at 0.
        for reason in (Reason.DEFAULT_DENY, Reason.METADATA_ADDRESS):
            self._decisions.labels(Verdict.DENY, reason, "")

    def count(self, decision: Decision) -> None:
        self._decisions.labels(decision.verdict, decision.reason, decision.rule or "").inc()

    def meter(self, passage: Passage) -> None:
        """Add the bytes that have moved since the last call."""
        moved = (passage.bytes_up, passage.bytes_down)
        if moved != passage.metered:
            for direction, total, before in zip(("up", "down"), moved, passage.metered, strict=True):
                self._bytes.labels(direction, passage.decision.rule or "").inc(total - before)
            passage.metered = moved

    def show(self, policy: Policy) -> None:
        self._policy.clear()
        self._policy.labels(policy.digest, policy.mode).set(1)
        self._rules.labels("allow").set(len(policy.allows))
        self._rules.labels("deny").set(len(policy.denies))
