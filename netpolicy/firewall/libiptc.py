"""The back end for the legacy tables, through python-iptables. It cannot see nf_tables at all."""

import fcntl
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from egressgate.netpolicy.firewall.rules import (
    CHAIN_PREFIX,
    Family,
    FirewallRule,
    FirewallSpec,
    Installed,
    chain_name,
    hook,
)
from egressgate.proxy.common.errors import SetupError

with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
    import iptc

_PROTOCOL_NAMES: dict[str | None, str] = {"ipv6-icmp": "icmpv6"}
_LOCK = Path("/run/xtables.lock")


class Libiptc:
    name = "python-iptables (legacy tables)"

    def read(self, fence: FirewallSpec, family: Family) -> Installed:
        with _table(family) as table:
            exists = table.is_chain(chain := chain_name(fence.bridge))
            ours = iptc.Chain(table, chain).rules if exists else []
            options = [match.get_all_parameters() for rule in ours for match in rule.matches]
            partial_fence = fence.limited_to(port for given in options for port in given.get("dport", ()))
            wanted = [_build(rule, family) for rule in partial_fence.rules(family)]
            return Installed(
                hooks=[_hooked_bridge(rule, family) for rule in iptc.Chain(table, "PREROUTING").rules],
                chain_exists=exists,
                chain_matches=[_comparable(rule) for rule in ours] == [_comparable(rule) for rule in wanted],
                dropped=sum(rule.get_counters()[0] for rule in ours if rule.target.name == "DROP"),
                lacks_ports=fence.has_family(family) and partial_fence != fence,
            )

    def apply(self, fence: FirewallSpec, family: Family) -> None:
        with _table(family) as table:
            name = chain_name(fence.bridge)
            chain = iptc.Chain(table, name) if table.is_chain(name) else table.create_chain(name)
            chain.flush()
            for rule in fence.rules(family):
                chain.append_rule(_build(rule, family))
            _unhook(table, name)
            iptc.Chain(table, "PREROUTING").insert_rule(_build(hook(fence.bridge), family))
            table.commit()

    def remove(self, bridge: str, family: Family) -> None:
        with _table(family) as table:
            if table.is_chain(name := chain_name(bridge)):
                _unhook(table, name)
                table.flush_entries(name)
                table.delete_chain(name)
                table.commit()


@contextmanager
def _table(family: Family) -> Iterator[Any]:
    """Yield a fresh copy of the table. Changes to it take effect at `commit`.

    A commit replaces the whole table, and the library does not take iptables' lock, so we do.
    """
    try:
        with _LOCK.open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            table = (iptc.Table if family is Family.IPV4 else iptc.Table6)("mangle", autocommit=False)
            table.refresh()
            try:
                yield table
            finally:
                table.refresh()  # This drops whatever a failure left uncommitted.
    except (iptc.IPTCError, iptc.XTablesError, OSError) as error:
        raise SetupError(f"python-iptables failed on the {family} mangle table: {error}") from None


def _build(rule: FirewallRule, family: Family) -> Any:
    built = iptc.Rule() if family is Family.IPV4 else iptc.Rule6()
    selectors = {
        "src": rule.source,
        "dst": rule.destination,
        "in_interface": rule.interface,
        "protocol": _PROTOCOL_NAMES.get(rule.protocol, rule.protocol),
    }
    for attribute, value in selectors.items():
        if value:
            setattr(built, attribute, value)
    for match in rule.matches:
        module = built.create_match(match.module)
        for name, value in match.options:
            module.set_parameter(name, value)
    built.create_target(rule.target)
    return built


def _comparable(rule: Any) -> object:
    """Return a value for comparing rules. The library's own comparison misses real differences and finds false ones."""
    selectors = (
        rule.src,
        rule.dst,
        rule.in_interface,
        rule.out_interface,
        rule.protocol,
        getattr(rule, "fragment", False),
    )
    matches = [(match.name, match.get_all_parameters()) for match in rule.matches]
    return (selectors, matches, rule.target.name, rule.target.goto)


def _hooked_bridge(rule: Any, family: Family) -> str | None:
    target = rule.target.name if rule.target else ""
    if not target.startswith(CHAIN_PREFIX):
        return None
    bridge: str = target.removeprefix(CHAIN_PREFIX)
    return bridge if _comparable(rule) == _comparable(_build(hook(bridge), family)) else None


def _unhook(table: Any, name: str) -> None:
    for chain in table.chains:
        for rule in chain.rules:
            if rule.target and rule.target.name == name:
                chain.delete_rule(rule)
