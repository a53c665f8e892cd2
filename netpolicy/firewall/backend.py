"""Choosing how to write the rules, so that they land in the tables that the host's own iptables shows."""

from enum import StrEnum, auto
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from egressgate.netpolicy.firewall import tools
from egressgate.netpolicy.firewall.restore import Restore
from egressgate.netpolicy.firewall.rules import CHAIN_PREFIX, Family, Fence, Installed
from egressgate.proxy.common.errors import SetupError


class Tables(StrEnum):
    AUTO = auto()
    NFT = auto()
    LEGACY = auto()


class Backend(Protocol):
    """Reads and writes the rules. Each change is one transaction, so no packet ever meets half of it."""

    @property
    def name(self) -> str: ...

    def read(self, fence: Fence, family: Family) -> Installed: ...

    def apply(self, fence: Fence, family: Family) -> None:
        """Make the chain exactly the fence's rules, and hook it first."""

    def remove(self, bridge: str, family: Family) -> None: ...


def choose_backend(tables: Tables) -> Backend:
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
