"""Choosing how to write the rules, so that they land in the tables that the host's own iptables shows."""

import re
from collections.abc import Iterable
from enum import StrEnum, auto
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from egressgate.netpolicy.firewall import tools
from egressgate.netpolicy.firewall.rules import CHAIN_PREFIX, Family, FirewallSpec, Installed, chain_name, hook
from egressgate.proxy.common.errors import SetupError

_SAVED_RULE = re.compile(r"^\[(\d+):\d+\] -A (\S+) ?(.*)$", re.MULTILINE)
_PORT_MATCH = re.compile(r" -m (?:tcp|udp) --[sd]port \d+")
# From this version on, ports are stored in nf_tables in a form that earlier versions leave out when they print a rule.
_PRINTS_EVERY_PORT = (1, 8, 8)


class _SavedRule(Struct, frozen=True):
    packets: int
    chain: str
    text: str


class Restore:
    def __init__(self, tables: str) -> None:
        self._tables = tables
        self.name = f"iptables-restore ({tables} tables)"

    def read(self, fence: FirewallSpec, family: Family) -> Installed:
        chain = chain_name(fence.bridge)
        exists, saved = self._save(chain, family)
        ours = [rule for rule in saved if rule.chain == chain]
        partial_fence = fence.limited_to(re.findall(r"--dport (\d+)", " ".join(rule.text for rule in ours)))
        texts = [rule.text for rule in ours]
        return Installed(
            hooks=[_hooked_bridge(rule.text) for rule in saved if rule.chain == "PREROUTING"],
            chain_exists=exists,
            chain_matches=texts == [str(rule) for rule in partial_fence.rules(family)],
            dropped=sum(rule.packets for rule in ours if rule.text == "-j DROP"),
            lacks_ports=fence.has_family(family) and partial_fence != fence,
            ports_hidden=_lacks_only_ports(texts, fence, family) and self._hides_ports(family),
        )

    def apply(self, fence: FirewallSpec, family: Family) -> None:
        chain = chain_name(fence.bridge)
        _, saved = self._save(chain, family)
        rules = [f"-A {chain} {rule}" for rule in fence.rules(family)]
        # Declaring a chain makes it, or empties it.
        self._commit(
            family, f":{chain} - [0:0]", *rules, *_unhook(chain, saved), f"-I PREROUTING 1 {hook(fence.bridge)}"
        )

    def remove(self, bridge: str, family: Family) -> None:
        chain = chain_name(bridge)
        exists, saved = self._save(chain, family)
        if exists:
            self._commit(family, *_unhook(chain, saved), f"-F {chain}", f"-X {chain}")

    def _save(self, chain: str, family: Family) -> tuple[bool, list[_SavedRule]]:
        text = tools.run(self._program(family, "save"), "--counters", "--table", "mangle")
        return f"\n:{chain} " in text, [_SavedRule(int(count), *rest) for count, *rest in _SAVED_RULE.findall(text)]

    def _hides_ports(self, family: Family) -> bool:
        if self._tables != "nft":
            return False
        version = re.search(r" v(\d+)\.(\d+)\.(\d+)", tools.run(self._program(family, "save"), "--version"))
        return version is not None and tuple(map(int, version.groups())) < _PRINTS_EVERY_PORT

    def _commit(self, family: Family, *lines: str) -> None:
        script = "\n".join(["*mangle", *lines, "COMMIT", ""])
        tools.run(self._program(family, "restore"), "--noflush", "--wait=5", input=script)

    def _program(self, family: Family, job: str) -> str:
        stem = "iptables" if family is Family.IPV4 else "ip6tables"
        # Before 1.8 there were only the legacy tables, under the plain names.
        plain = self._tables == "legacy" and not tools.find("iptables-legacy") and not tools.find("iptables-nft")
        return f"{stem}-{job}" if plain else f"{stem}-{self._tables}-{job}"


def _lacks_only_ports(texts: list[str], fence: FirewallSpec, family: Family) -> bool:
    """Return whether these are the fence's rules without their ports. The rules of all TCP ports then look alike."""
    bare = [_PORT_MATCH.sub("", str(rule)) for rule in fence.rules(family)]
    return fence.has_family(family) and set(texts) == set(bare) and texts[-1] == bare[-1]


def _hooked_bridge(text: str) -> str | None:
    bridge = text.rpartition(f"-j {CHAIN_PREFIX}")[2]
    return bridge if text == str(hook(bridge)) else None


def _unhook(chain: str, saved: Iterable[_SavedRule]) -> list[str]:
    return [f"-D {rule.chain} {rule.text}" for rule in saved if rule.text.endswith((f"-j {chain}", f"-g {chain}"))]


class Tables(StrEnum):
    AUTO = auto()
    NFT = auto()
    LEGACY = auto()


class RulesBackend(Protocol):
    """Reads and writes the rules. Each change is one transaction, so no packet ever meets half of it."""

    @property
    def name(self) -> str: ...

    def read(self, fence: FirewallSpec, family: Family) -> Installed: ...

    def apply(self, fence: FirewallSpec, family: Family) -> None:
        """Make the chain exactly the fence's rules, and hook it first."""

    def remove(self, bridge: str, family: Family) -> None: ...


def choose_backend(tables: Tables) -> RulesBackend:
    if not tools.is_privileged():
        raise SetupError("Changing the firewall needs root. Use sudo, or `egressgate up`, whose guard does it for you.")
    if tables is Tables.AUTO:
        tables = _tables_in_use()
    if tables is Tables.LEGACY and find_spec("iptc"):
        from egressgate.netpolicy.firewall.libiptc import Libiptc

        return Libiptc()
    return Restore(tables)


def _tables_in_use() -> Tables:
    """Return the tables that hold our chains, or else Docker's. A container's `iptables` says nothing of the host's."""
    saved = {tables: _saved(tables) for tables in (Tables.NFT, Tables.LEGACY)}
    for marker in (f"\n:{CHAIN_PREFIX}", "\n:DOCKER "):
        if len(holders := [tables for tables, text in saved.items() if marker in text]) == 1:
            return holders[0]
    return Tables.NFT if "nf_tables" in tools.run("iptables", "--version") else Tables.LEGACY


def _saved(tables: Tables) -> str:
    if tables is Tables.LEGACY and not Path("/proc/thread-self/net/ip_tables_names").exists():
        return ""
    try:
        return tools.run(f"iptables-{tables}-save")  # With no table named, this loads none.
    except SetupError:
        return ""
