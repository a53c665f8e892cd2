"""Bridge filtering. Without it, what one sandbox sends to another never meets the firewall."""

from pathlib import Path

import msgspec
from msgspec import Struct

from egressgate.netpolicy.firewall import tools
from egressgate.netpolicy.firewall.rules import Family
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.guard_reports import Drift, DriftKind

HOST_WIDE = Path("/proc/sys/net/bridge")
"""The folder of the settings for all bridges. It exists only while br_netfilter is loaded."""
LOAD_MODULE = "sudo sh -c 'modprobe br_netfilter && echo br_netfilter > /etc/modules-load.d/egressgate.conf'"
_FLAGS = {Family.IPV4: "nf_call_iptables", Family.IPV6: "nf_call_ip6tables"}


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
