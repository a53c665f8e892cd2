"""The metrics. No label takes a value that a sandbox chose: only fixed codes and what the policy says."""

import socket
import time
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address
from itertools import accumulate
from operator import itemgetter

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from egressgate.proxy.policy.addresses import METADATA_NAMES, AddressKind, classify
from egressgate.proxy.policy.decision import Decision, Reason, Verdict
from egressgate.proxy.policy.operations import Operation
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.telemetry.drops import Drops

_SECONDS = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0)
_NAMED_EXPIRIES = 20
_WEEK = 7 * 24 * 3600


def aims_at_metadata(target: str) -> bool:
    """Judge a refusal by its address, or else its host. Its reason is only that of the check that refused it first."""
    with suppress(OSError, ValueError):
        if ":" in target:
            return classify(IPv6Address(target.strip("[]"))) is AddressKind.METADATA
        if target[:1].isdigit():  # inet_aton also reads the integer, octal and hex spellings that disguise an address.
            return classify(IPv4Address(socket.inet_aton(target.removesuffix(".")))) is AddressKind.METADATA
    return target in METADATA_NAMES


class Tally(Collector):
    """A counter for one thread. The library's own looks up its labels and takes a lock each time."""

    def __init__(self, name: str, help: str, *labels: str) -> None:
        self._about = (f"egress_{name}", help)
        self._labels = labels
        self.counts: defaultdict[tuple[str, ...], int] = defaultdict(int, {} if labels else {(): 0})

    def collect(self) -> Iterator[CounterMetricFamily]:
        family = CounterMetricFamily(*self._about, labels=self._labels)
        for values, count in list(self.counts.items()):
            family.add_metric(list(map(str, values)), count)
        yield family


class Timing(Collector):
    """A histogram of seconds, for one thread."""

    def __init__(self, name: str, help: str) -> None:
        self._about = (f"egress_{name}", help)
        self._counts = [0] * (len(_SECONDS) + 1)
        self._sum = 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(_SECONDS, seconds)] += 1
        self._sum += seconds

    def collect(self) -> Iterator[HistogramMetricFamily]:
        buckets = zip([*map(str, _SECONDS), "+Inf"], accumulate(self._counts), strict=True)
        yield HistogramMetricFamily(*self._about, buckets=list(buckets), sum_value=self._sum)


class AuditDisk(Collector):
    """Measured at each scrape. A disk that cannot be measured has no samples, because 0 would mean that it is full."""

    def __init__(self) -> None:
        self.measure: Callable[[], tuple[int, int, int]] | None = None
        """Returns the total, used and free bytes."""

    def collect(self) -> Iterator[GaugeMetricFamily]:
        free = GaugeMetricFamily("egress_audit_disk_free_bytes", "Room left on the audit log's file system.")
        size = GaugeMetricFamily("egress_audit_disk_size_bytes", "Size of the audit log's file system.")
        if self.measure:
            with suppress(OSError):
                total, _, room = self.measure()
                free.add_metric([], room)
                size.add_metric([], total)
        yield from (free, size)


class Expiries(Collector):
    """Only the next few rules to expire are named, so a scrape costs the same for a policy of any size."""

    def __init__(self) -> None:
        self._ends: list[tuple[float, str]] = []

    def follow(self, policy: Policy) -> None:
        self._ends = sorted((rule.expires.timestamp(), rule.id) for rule in policy.allows if rule.expires)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        now = time.time()
        past, soon = (bisect_right(self._ends, moment, key=itemgetter(0)) for moment in (now, now + _WEEK))
        yield GaugeMetricFamily("egress_policy_expired_rules", "Allow rules that have expired.", past)
        yield GaugeMetricFamily("egress_policy_expiring_rules", "Allow rules that expire within 7 days.", soon - past)
        named = GaugeMetricFamily(
            "egress_policy_rule_expiry_timestamp_seconds", "When each of the next rules expires.", labels=["rule"]
        )
        for moment, rule in dict.fromkeys(self._ends[past : past + _NAMED_EXPIRIES]):  # Equal twins share an id.
            named.add_metric([rule], moment)
        yield named


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry(auto_describe=True)  # So that ours can be found by name.
        ProcessCollector(registry=self.registry)

        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(name, help, labels, namespace="egress", registry=self.registry)

        def gauge(name: str, help: str, *labels: str) -> Gauge:
            return Gauge(name, help, labels, namespace="egress", registry=self.registry)

        def own[T: Collector](collector: T) -> T:
            self.registry.register(collector)
            return collector

        def tally(name: str, help: str, *labels: str) -> defaultdict[tuple[str, ...], int]:
            return own(Tally(name, help, *labels)).counts

        self.audit_disk, self._expiries = own(AuditDisk()), own(Expiries())
        self._decisions = tally("decisions_total", "Decisions.", "verdict", "reason", "rule", "team")
        self._bytes = tally("bytes_total", "Bytes to (up) and from (down) origins.", "direction", "rule", "team")
        self.closes = tally("closes_total", "Allowed connections that ended, by how.", "reason")
        self._operations = tally("operations_total", "Operations that content rules let by.", "kind", "rule")
        self.model_tokens = tally("model_tokens_total", "Tokens that calls of models used.", "rule")
        self._secrets_detected = tally("secrets_detected_total", "Secrets that scans found.", "kind", "rule")
        self.secrets_redacted = tally(
            "secrets_redacted_total", "Requests in which a scan overwrote a secret.", "kind", "rule"
        )
        self.held_bytes = gauge("held_bytes", "Memory set aside for the bodies that are being read.")
        self.open_connections = gauge("open_connections", "Client connections that are open.")
        self.decision_seconds = own(Timing("decision_seconds", "Time to judge, resolve and vet a destination."))
        self.dial_seconds = own(Timing("dial_seconds", "Time to connect to an origin, or to fail to."))
        self.dns_failures = counter("dns_failures_total", "Allowed names that did not resolve.")
        self._policy = gauge("policy_info", "The policy in force.", "digest", "mode")
        self._rules = gauge("policy_rules", "Rules in force.", "kind")
        self._teams = gauge("team_info", "The teams of the policy in force.", "team", "mode", "owner")
        self._stale_teams = gauge(
            "team_stale", "1 while a team's file is rejected, and older rules or none hold.", "team"
        )
        self.reload_failures = counter("policy_reload_failures_total", "Reloads that were rejected.")
        self.stale_policy = gauge("policy_stale", "1 while the files on disk are rejected and an older policy holds.")
        self.audit_failures = counter("audit_write_failures_total", "Records that could not be written.")
        self.slowed_clients = gauge("audit_slowed_clients", "Clients that are past their share of the audit log.")
        self.stale_secrets = gauge("secrets_stale", "1 while the secrets file is rejected and an older one holds.")
        self.stale_issuers = gauge("issuers_stale", "1 while the list of issuers is rejected and an older one holds.")
        self.stale_advisories = gauge("advisories_stale", "1 while a list of advisories cannot be read.")
        self._secret_failures = counter("secret_failures_total", "Fetches of a secret that failed.", "secret")
        self.drops = Drops(self.registry)
        self.pending_approvals = gauge("pending_approvals", "Requests that wait for approval.")
        self.halts = gauge("halts", "Halts in force.")
        self.tainted_agents = gauge("tainted_agents", "Agents that have a taint.")
        self.taints = tally("taints_total", "Taints that this proxy gave to agents.", "taint")
        self.store_ok = gauge("store_ok", "1 while the store can be reached and written.")
        self.dns_queries = counter("dns_queries_total", "Queries that sandboxes sent to the DNS stub.", "reason")
        self.firewall_ok = gauge("firewall_ok", "1 while a guard reports, and reports no drift.", "bridge")
        self.firewall_drift = counter("firewall_drift_total", "Drift that a guard found.", "bridge", "kind")
        self.firewall_repairs = counter("firewall_repairs_total", "Drift that a guard repaired.", "bridge")
        self.firewall_dropped = counter("firewall_dropped_packets_total", "Packets that the rules dropped.", "bridge")
        # A series that first appears at 1 shows no increase, so the ones that alerts need start at 0.
        self._refusals = counter("refusals_total", "Decisions to deny, for any reason.")
        self._team_refusals = tally("team_refusals_total", "Decisions to deny a team's agents.", "team")
        self._uploads = tally("upload_bytes_total", "Bytes to origins, under any rule.")
        self._metadata_attempts = counter("metadata_attempts_total", "Refused attempts on a cloud metadata service.")
        self._secret_attempts = counter("secret_attempts_total", "Requests in which a scan found a secret.")
        for reason in (Reason.DEFAULT_DENY, Reason.METADATA_ADDRESS):
            self._decisions[Verdict.DENY, reason, "", ""] = 0

    def count(self, decision: Decision, team: str | None = None) -> None:
        self._decisions[decision.verdict, decision.reason, decision.rule or "", team or ""] += 1
        if decision.verdict is Verdict.DENY:
            self._refusals.inc()
            if team:
                self._team_refusals[(team,)] += 1
            if aims_at_metadata(decision.address or decision.host):
                self._metadata_attempts.inc()

    def count_operations(self, decision: Decision, operations: Iterable[Operation]) -> None:
        for operation in operations:
            self._operations[operation.kind, decision.rule or ""] += 1

    def count_secret(self, kind: str, decision: Decision) -> None:
        self._secrets_detected[kind, decision.rule or ""] += 1
        self._secret_attempts.inc()

    def count_fetch(self, secret: str, worked: bool) -> None:
        self._secret_failures.labels(secret).inc(not worked)

    def count_query(self, decision: Decision) -> None:
        self.dns_queries.labels(decision.reason).inc()
        if decision.verdict is Verdict.DENY and decision.host in METADATA_NAMES:
            self._metadata_attempts.inc()

    def count_bytes(self, rule: str | None, up: int, down: int, team: str | None = None) -> None:
        self._bytes["up", rule or "", team or ""] += up
        self._bytes["down", rule or "", team or ""] += down
        self._uploads[()] += up

    def show(self, policy: Policy) -> None:
        self._policy.clear()
        self._policy.labels(policy.digest, policy.mode).set(1)
        self._rules.labels("allow").set(len(policy.allows))
        self._rules.labels("deny").set(len(policy.denies))
        self._expiries.follow(policy)
        self._teams.clear()
        self._stale_teams.clear()
        for team in policy.teams.values():
            self._teams.labels(team.name, team.mode, team.owner or "").set(1)
            self._stale_teams.labels(team.name).set(bool(team.problems))
            self._team_refusals.setdefault((team.name,), 0)
