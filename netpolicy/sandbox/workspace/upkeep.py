"""Looking after copies and records between sandboxes: finding them, recovering from a crash, and expiring them."""

import re
import sqlite3
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path

from egressgate.netpolicy.sandbox.workspace import storage
from egressgate.netpolicy.sandbox.workspace.history import History
from egressgate.netpolicy.sandbox.workspace.mounts import Mode, SharedFolder
from egressgate.netpolicy.sandbox.workspace.protection import Protection
from egressgate.netpolicy.sandbox.workspace.record import Record, State
from egressgate.netpolicy.sandbox.workspace.screen import Screen
from egressgate.netpolicy.sandbox.workspace.storage import Origin
from egressgate.netpolicy.sandbox.workspace.sync import Sync
from egressgate.netpolicy.sandbox.workspace.tree import Tree


def recover(copies: Iterable[Path]) -> list[str]:
    """Collect from the copies of sandboxes that ended without doing so, and return the names of those with more."""
    names = []
    for place in copies:
        if (place / "origin.json").exists() and (lock := storage.take(place)):
            with lock, suppress(OSError, sqlite3.Error):
                if not (origin := Origin.read(place)):
                    continue
                screen = Screen(SharedFolder(Path(origin.folder), "", Mode.REVIEW), Protection(), Protection)
                screen.governing, screen.left_out = {*origin.governing}, dict.fromkeys(origin.left_out, Screen.HIDDEN)
                with closing(Sync(origin, place, screen, None)) as sync:
                    is_whole = sync.recover()
                if is_whole:  # It is never used again, since the sandbox may not be quite dead.
                    storage.remove(place)
                names += [origin.name] * _has_waiting(Record.place_of(origin))
    return names


def prune() -> None:
    def must_stay(place: Path) -> bool:
        if _has_waiting(place):
            return True
        if (origin := Origin.read(place)) and Path(origin.folder).is_dir():
            with Record.open(origin) as record, Tree.of_user(Path(origin.folder)) as host:
                History(record, host).tidy(expired=True)
        return False

    with suppress(OSError, sqlite3.Error):
        storage.prune(must_stay)


def name_for_refs(name: str, sandbox_id: str) -> str:
    """Return the name under which a new sandbox's commits wait. An earlier sandbox may have had its own name."""
    is_taken = name != sandbox_id and any(origin.name == name and origin.id != sandbox_id for origin in origins())
    return sandbox_id if is_taken else re.sub(r"\.(?=\.|lock$|$)", "-", name)


def origins(pattern: str = "*") -> list[Origin]:
    return [origin for place in storage.home("changes").glob(pattern) if (origin := Origin.read(place))]


def _has_waiting(place: Path) -> bool:
    if not (origin := Origin.read(place)):
        return False
    with Record.open(origin) as record:
        return bool(record.find(State.WAITING))
