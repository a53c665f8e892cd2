"""The systemd unit that restores the rules at boot, before Docker restarts any sandbox. It runs none of our code."""

from string import Template

from egressgate.netpolicy.firewall.backend import Tables
from egressgate.netpolicy.firewall.rules import Family, Fence, chain_name, hook
from egressgate.netpolicy.package_data import data_path

_ONLY_FOR = {Family.IPV4: "-4", Family.IPV6: "-6"}
"""Both programs read the same text, and each skips the lines that are marked for the other."""


def render_unit(fence: Fence, tables: Tables) -> str:
    chain = chain_name(fence.bridge)
    rules = [f"{mark} -A {chain} {rule}" for family, mark in _ONLY_FOR.items() for rule in fence.rules(family)]
    lines = ["*mangle", f":{chain} - [0:0]", *rules, f"-I PREROUTING 1 {hook(fence.bridge)}", "COMMIT"]
    return Template(data_path("compose/egressgate-firewall.service").read_text()).substitute(
        bridge=fence.bridge,
        tables="" if tables is Tables.AUTO else f"-{tables}",
        rules="\n".join(f"StandardInputText={line}" for line in lines),
    )
