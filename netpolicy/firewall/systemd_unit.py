"""The systemd unit that restores the rules at boot, before Docker restarts any sandbox."""

import sys
from string import Template

from egressgate.netpolicy.firewall.backend import Tables
from egressgate.netpolicy.firewall.rules import Fence
from egressgate.netpolicy.package_data import data_path


def render_unit(fence: Fence, tables: Tables) -> str:
    python = sys.executable.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%").replace("$", "$$")
    ports = "".join(f" --port {tcp_port}" for tcp_port in sorted(fence.transparent_ports))
    flags = f"--bridge {fence.bridge} --proxy {fence.proxy}{' --dns' * fence.dns}{ports} --tables {tables}"
    template = Template(data_path("compose/egressgate-firewall.service").read_text())
    return template.substitute(bridge=fence.bridge, python=python, flags=flags)
