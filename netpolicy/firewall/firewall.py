"""Inspecting and repairing one bridge's firewall. Rules that are already right are not touched."""

from pathlib import Path

from msgspec import Struct

from egressgate.netpolicy.firewall.backend import Backend
from egressgate.netpolicy.firewall.bridge import Bridge, find_bridge
from egressgate.netpolicy.firewall.rules import Family, Fence, Installed
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.guard_reports import Drift, DriftKind


def families() -> list[Family]:
    """Return the kernel's IP families. Even on an IPv4 network the host has an IPv6 link-local address."""
    return list(Family) if Path("/proc/net/if_inet6").exists() else [Family.IPV4]


class Survey(Struct, frozen=True):
    """The state of a bridge and its rules at one moment, beside the fence that they should match."""

    fence: Fence
    installed: dict[Family, Installed]
    bridge: Bridge | None

    @property
    def rule_drift(self) -> dict[Family, Drift]:
        found = {family: table.drift(self.fence.bridge, family) for family, table in self.installed.items()}
        return {family: drift for family, drift in found.items() if drift}

    @property
    def to_write(self) -> list[Family]:
        return [family for family, table in self.installed.items() if table.lacks_ports or family in self.rule_drift]

    @property
    def drift(self) -> list[Drift]:
        absent = Drift(DriftKind.BRIDGE_MISSING, f"there is no bridge {self.fence.bridge} in this network namespace")
        of_bridge = self.bridge.drift(list(self.installed)) if self.bridge else absent
        return [*self.rule_drift.values(), *([of_bridge] if of_bridge else [])]

    @property
    def lacks_flags(self) -> bool:
        return self.bridge is not None and self.bridge.own_flags != set(Family)


class Firewall:
    def __init__(self, fence: Fence, backend: Backend) -> None:
        self.fence = fence
        self.backend = backend

    def survey(self) -> Survey:
        installed = {family: self.backend.read(self.fence, family) for family in families()}
        return Survey(self.fence, installed, find_bridge(self.fence.bridge))

    def repair(self, survey: Survey) -> Survey:
        """Repair what the survey found, and return a new survey. One step that fails does not stop the others."""
        if not survey.to_write and not survey.lacks_flags:
            return survey
        failures = []
        for family in survey.to_write:
            try:
                self.backend.apply(self.fence, family)
            except SetupError as error:
                failures.append(error)
        if survey.bridge and survey.lacks_flags:
            survey.bridge.filter_traffic()
        if failures:
            raise failures[0]
        return self.survey()


def remove_rules(bridge: str, backend: Backend) -> None:
    for family in families():
        backend.remove(bridge, family)
