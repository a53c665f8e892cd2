"""The guard keeps the rules in place, and reports what it sees to the proxy. When it stops, the rules stay."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from egressgate.netpolicy.admin_client import AdminClient
from egressgate.netpolicy.firewall.firewall import Firewall, Survey
from egressgate.netpolicy.firewall.rules import Family, FirewallSpec
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.messages import MAX_AGE, Drift, DriftEvent, DriftKind, GuardReport
from egressgate.proxy.net.endpoints import parse_endpoint
from egressgate.proxy.policy.destination import parse_address

logger = logging.getLogger(__name__)

INTERVAL = 0.5
_MAX_UNREPORTED = 1000
_FIXED_BY_INSTALLING = (DriftKind.RULES_MISSING, DriftKind.BRIDGE_FILTERING_OFF)


def with_reported_ports(fence: FirewallSpec, answer: Mapping[str, Any]) -> FirewallSpec:
    """Return the fence with the ports in `answer`, which comes from the admin API's `firewall` route."""
    transparent_ports = ((parse_address(host), port) for host, port in map(parse_endpoint, answer["doors"]))
    return fence.with_ports(
        port for address, port in transparent_ports if address == fence.address or address.is_unspecified
    )


def with_transparent_ports(fence: FirewallSpec, admin: AdminClient) -> FirewallSpec:
    """Return the fence with the proxy's transparent ports, or unchanged if the proxy cannot be asked."""
    try:
        return with_reported_ports(fence, admin.get("firewall"))
    except SetupError:
        return fence


class Guard:
    """Repairs run in one thread and reports in another, so a slow proxy or engine never delays a repair."""

    def __init__(
        self, firewall: Firewall, admin: AdminClient, sandboxes: Callable[[], list[Drift]], heartbeat: Path | None
    ) -> None:
        self._firewall = firewall
        self._given = self._wanted = firewall.fence
        """The fence as it was given, and the same fence with the transparent ports that the proxy last reported."""
        self._admin = admin
        self._sandboxes = sandboxes
        self._heartbeat = heartbeat
        self._lock = threading.Lock()
        self._events: deque[DriftEvent] = deque(maxlen=_MAX_UNREPORTED)
        self._drift: list[Drift] = []
        self._missing_at_start: list[Drift] = []
        """This is drift only if another guard has reported on the bridge, and not on a new one or after a boot."""
        self._checked_at = -MAX_AGE
        self._counters: dict[Family, int] | None = None
        self._dropped = 0

    def run(self, stop: threading.Event) -> None:
        logger.info("Guarding %s with %s.", self._firewall.fence.bridge, self._firewall.backend.name)
        # An earlier guard's rules may be right, and only have transparent ports that we do not know yet.
        with suppress(SetupError):
            if any(drift.kind is DriftKind.RULES_ALTERED for drift in self._firewall.survey().drift):
                self._firewall.fence = self._wanted = with_transparent_ports(self._given, self._admin)
        self._check(first=True)
        threading.Thread(target=self._keep_reporting, args=(stop,), daemon=True).start()
        while not stop.wait(INTERVAL):
            self._check()

    def _check(self, *, first: bool = False) -> None:
        found: list[Drift] = []
        try:
            before = self._firewall.survey()
            found = before.drift
            self._count_drops(before)
            after = self._firewall.repair(before)
            if after is not before:
                self._count_drops(after)
            if (wanted := self._wanted) != self._firewall.fence:  # A change that the policy asked for is no drift.
                self._firewall.fence = wanted
                self._count_drops(after := self._firewall.repair(self._firewall.survey()))
            remaining = after.drift
            if first and not any(table.chain_exists for table in before.installed.values()):
                logger.info("Installed the rules.")
                self._missing_at_start = [drift for drift in found if drift.kind is DriftKind.RULES_MISSING]
                found = [drift for drift in found if drift.kind not in _FIXED_BY_INSTALLING]
        except SetupError as error:
            remaining = [*found, Drift(DriftKind.UNKNOWN, str(error))]
        self._record_drift([drift for drift in found if drift not in remaining], repaired=True)
        self._record_drift([drift for drift in remaining if drift not in self._drift], repaired=False)
        self._drift, self._checked_at = remaining, time.monotonic()

    def _count_drops(self, survey: Survey) -> None:
        counters = {family: installed.dropped for family, installed in survey.installed.items()}
        with self._lock:
            for family, before in (self._counters or {}).items():  # A rule that is written again counts from 0.
                self._dropped += counters[family] - (before if counters[family] >= before else 0)
            self._counters = counters

    def _record_drift(self, drifts: list[Drift], *, repaired: bool) -> None:
        for drift in drifts:
            logger.warning("%s: %s", "Repaired" if repaired else "DRIFT", drift.detail)
            with self._lock:
                self._events.append(DriftEvent(drift, repaired, datetime.now(UTC).isoformat(timespec="milliseconds")))

    def _keep_reporting(self, stop: threading.Event) -> None:
        sandbox_drift: list[Drift] = []
        failure = ""
        while not stop.is_set():
            try:
                known, sandbox_drift = sandbox_drift, self._sandboxes()
            except SetupError as error:
                known, sandbox_drift = sandbox_drift, [Drift(DriftKind.UNKNOWN, str(error))]
            self._record_drift([drift for drift in sandbox_drift if drift not in known], repaired=False)
            try:
                self._report(sandbox_drift)
                failure = ""
            except (SetupError, OSError) as error:
                if failure != str(error):
                    logger.warning("The rules are kept, but cannot be reported: %s", error)
                failure = str(error)
            stop.wait(INTERVAL)

    def _report(self, sandbox_drift: list[Drift]) -> None:
        if time.monotonic() - self._checked_at > MAX_AGE:
            return  # The repair thread is stuck, so send nothing and let the last report expire.
        fence, drift = self._firewall.fence, self._drift + sandbox_drift
        if self._missing_at_start:
            if any(guard["report"]["bridge"] == fence.bridge for guard in self._admin.get("firewall")["guards"]):
                self._record_drift([each for each in self._missing_at_start if each not in drift], repaired=True)
            self._missing_at_start = []
        with self._lock:
            report = GuardReport(fence.bridge, fence.proxy, drift, list(self._events), self._dropped)
        self._wanted = with_reported_ports(self._given, self._admin.call("POST", "firewall", report))
        with self._lock:
            self._dropped -= report.dropped
            for _ in range(min(len(report.sightings), len(self._events))):
                self._events.popleft()
        if self._heartbeat:
            temporary = self._heartbeat.with_suffix(".new")
            temporary.write_text(f"{0 if drift else int(time.time() + MAX_AGE)}\n")
            temporary.replace(self._heartbeat)
