"""The guards' reports: kept for those who ask, put on record, and shown as metrics."""

import time

from egressgate.proxy.common.guard_reports import MAX_AGE, DriftEvent, DriftKind, GuardReport, ReceivedReport, Sightings
from egressgate.proxy.common.text import printable
from egressgate.proxy.common.units import format_time
from egressgate.proxy.gate.recorder import Recorder
from egressgate.proxy.telemetry.metrics import Metrics

_MOST_BRIDGES = 256
"""A bridge's name is a label of the metrics. Beyond this many, the one that has been silent longest is forgotten."""


class FirewallReports:
    def __init__(self, recorder: Recorder, metrics: Metrics) -> None:
        self._recorder = recorder
        self._metrics = metrics
        self._latest: dict[str, tuple[float, GuardReport]] = {}

    def receive(self, report: GuardReport) -> None:
        bridge = report.bridge
        if bridge not in self._latest and len(self._latest) >= _MOST_BRIDGES:
            self._forget(min(self._latest, key=lambda name: self._latest[name][0]))
        self._latest[bridge] = (time.monotonic(), report)
        self._metrics.firewall_ok.labels(bridge).set_function(lambda: self._is_ok(bridge))
        self._metrics.firewall_dropped.labels(bridge).inc(report.dropped)
        self._metrics.firewall_repairs.labels(bridge).inc(sum(sighting.repaired for sighting in report.sightings))
        for sighting in report.sightings:
            self._record(bridge, sighting)

    def take_note(self, seen: Sightings) -> None:
        """This can only raise an alarm, and only for a bridge that has a guard, so that it makes no new labels."""
        for drift in seen.drift if seen.bridge in self._latest else ():
            self._record(seen.bridge, DriftEvent(drift, repaired=False, time=format_time(time.time())))

    def latest(self) -> list[ReceivedReport]:
        return [ReceivedReport(report, time.monotonic() - heard) for heard, report in self._latest.values()]

    def _record(self, bridge: str, sighting: DriftEvent) -> None:
        self._metrics.firewall_drift.labels(bridge, sighting.drift.kind).inc()
        fields = {"bridge": bridge, "kind": sighting.drift.kind, "detail": printable(sighting.drift.detail, 2000)}
        action = "repaired" if sighting.repaired else "drifted"
        self._recorder.write("firewall", {"action": action, **fields, "seen": printable(sighting.time)})

    def _forget(self, bridge: str) -> None:
        metrics = self._metrics
        for metric in (metrics.firewall_ok, metrics.firewall_dropped, metrics.firewall_repairs):
            metric.remove(bridge)
        for kind in DriftKind:
            metrics.firewall_drift.remove(bridge, kind)
        del self._latest[bridge]

    def _is_ok(self, bridge: str) -> bool:
        heard, report = self._latest[bridge]
        return not report.drift and time.monotonic() - heard < MAX_AGE
