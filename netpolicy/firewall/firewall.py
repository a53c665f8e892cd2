"""Inspecting and repairing one bridge's firewall. Rules that are already right are not touched."""

from pathlib import Path
from string import Template

import msgspec
from msgspec import Struct

from egressgate.netpolicy.firewall import tools
from egressgate.netpolicy.firewall.backend import RulesBackend, Tables
from egressgate.netpolicy.firewall.rules import Family, FirewallSpec, Installed, chain_name, hook
from egressgate.netpolicy.package_data import data_path
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.messages import Drift, DriftKind

HOST_WIDE = Path("/proc/sys/net/bridge")
"""The folder of the settings for all bridges. It exists only while br_netfilter is loaded."""
LOAD_MODULE = "sudo sh -c 'modprobe br_netfilter && echo br_netfilter > /etc/modules-load.d/egressgate.conf'"
_FLAGS = {Family.IPV4: "nf_call_iptables", Family.IPV6: "nf_call_ip6tables"}

_ONLY_FOR = {Family.IPV4: "-4", Family.IPV6: "-6"}
"""Both programs read the same text, and each skips the lines that are marked for the other."""


class Bridge(Struct, frozen=True):
    name: str
    own_flags: frozenset[Family]
    """The families that this bridge filters by its own setting, whatever the host-wide settings say."""

    def drift(self, families: list[Family]) -> Drift | None:
        # Loading the module turns filtering on for every bridge of the host, so that is the operator's to do.
        if not HOST_WIDE.is_dir():
            return Drift(DriftKind.BRIDGE_FILTERING_OFF, f"br_netfilter is not loaded: run `{LOAD_MODULE}`")
        if off := [family for family in families if family not in self.own_flags and not _on_host_wide(family)]:
            return Drift(
                DriftKind.BRIDGE_FILTERING_OFF, f"{' and '.join(off)} traffic within {self.name} is not filtered"
            )
        return None

    def filter_traffic(self) -> None:
        switches = [word for flag in _FLAGS.values() for word in (flag, "1")]
        tools.run("ip", "link", "set", "dev", self.name, "type", "bridge", *switches)


def find_bridge(name: str) -> Bridge | None:
    try:
        (link,) = msgspec.json.decode(tools.run("ip", "-json", "-details", "link", "show", "dev", name))
    except SetupError as error:
        if "does not exist" in str(error):
            return None
        raise
    info = link.get("linkinfo", {})
    if info.get("info_kind") != "bridge":
        raise SetupError(f"{name} is a network interface, but not a bridge. Choose another name with --bridge.")
    return Bridge(name, frozenset(family for family, flag in _FLAGS.items() if info["info_data"].get(flag)))


def _on_host_wide(family: Family) -> bool:
    return (HOST_WIDE / f"bridge-{_FLAGS[family].replace('_', '-')}").read_text().strip() == "1"


def families() -> list[Family]:
    """Return the kernel's IP families. Even on an IPv4 network the host has an IPv6 link-local address."""
    return list(Family) if Path("/proc/net/if_inet6").exists() else [Family.IPV4]


class Survey(Struct, frozen=True):
    """The state of a bridge and its rules at one moment, beside the fence that they should match."""

    fence: FirewallSpec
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
    def __init__(self, fence: FirewallSpec, backend: RulesBackend) -> None:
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


def remove_rules(bridge: str, backend: RulesBackend) -> None:
    for family in families():
        backend.remove(bridge, family)


def render_unit(fence: FirewallSpec, tables: Tables) -> str:
    chain = chain_name(fence.bridge)
    rules = [f"{mark} -A {chain} {rule}" for family, mark in _ONLY_FOR.items() for rule in fence.rules(family)]
    lines = ["*mangle", f":{chain} - [0:0]", *rules, f"-I PREROUTING 1 {hook(fence.bridge)}", "COMMIT"]
    return Template(data_path("compose/egressgate-firewall.service").read_text()).substitute(
        bridge=fence.bridge,
        tables="" if tables is Tables.AUTO else f"-{tables}",
        rules="\n".join(f"StandardInputText={line}" for line in lines),
    )
