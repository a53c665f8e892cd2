"""Looking after copies and records between sandboxes: finding them, recovering from a crash, and expiring them."""

import re
import sqlite3
from collections.abc import Callable, Iterable
from contextlib import closing, nullcontext, suppress
from pathlib import Path

from egressgate.netpolicy.sandbox.workspace import storage
from egressgate.netpolicy.sandbox.workspace.history import History
from egressgate.netpolicy.sandbox.workspace.mounts import SharedFolder, ShareMode
from egressgate.netpolicy.sandbox.workspace.record import ChangeRecord
from egressgate.netpolicy.sandbox.workspace.screen import Protection, Screen
from egressgate.netpolicy.sandbox.workspace.storage import ChangeSource
from egressgate.netpolicy.sandbox.workspace.sync import Sync
from egressgate.netpolicy.sandbox.workspace.tree import Tree
from egressgate.proxy.common.text import escape_controls


def recover(copies: Iterable[Path], warn: Callable[[str], None]) -> list[str]:
    """Collect from the copies of sandboxes that ended without doing so, and return the names of those with more."""
    names = []
    for place in copies:
        lock = storage.take(place) if (place / "origin.json").exists() else None
        with lock or nullcontext():
            origin = ChangeSource.read(place) if lock else None
            if origin is None or not Path(origin.folder).is_dir():  # A folder that was moved may come back.
                continue
            try:
                _collect(place, origin, warn)
                if _has_waiting(ChangeRecord.place_of(origin)):
                    names.append(origin.name)
            except (OSError, sqlite3.Error) as error:
                warn(escape_controls(f"The last changes of {origin.name} are still only in {place}/files: {error}."))
    return names


def _collect(place: Path, origin: ChangeSource, warn: Callable[[str], None]) -> None:
    # The record's knows what has been learnt since the start.
    origin = ChangeSource.read(ChangeRecord.place_of(origin)) or origin
    screen = Screen(SharedFolder(Path(origin.folder), "", ShareMode.REVIEW), Protection(), Protection)
    screen.governing, screen.left_out = {*origin.governing}, dict.fromkeys(origin.left_out, Screen.HIDDEN)
    with closing(Sync(origin, place, screen, None)) as sync:
        is_whole = sync.recover()
    for warning in sync.warnings:
        warn(warning)
    if is_whole:  # The copy is never used again, since the sandbox may not be quite dead.
        storage.retire(place)


def prune() -> None:
    with suppress(OSError):
        storage.prune(_must_stay)


def _must_stay(place: Path) -> bool:
    """Return whether a record that is past its bounds must be kept. If not, let go of its refs."""
    try:
        if _has_waiting(place):
            return True
        origin = ChangeSource.read(place)
        if origin and Path(origin.folder).is_dir():
            with ChangeRecord.open(origin) as record, Tree.of_user(Path(origin.folder)) as host:
                History(record, host).tidy(expired=True)
    except (OSError, sqlite3.Error):  # Something may wait in it.
        return True
    return False


def name_for_refs(name: str, sandbox_id: str) -> str:
    """Return the name under which a new sandbox's commits wait. An earlier sandbox may have had its own name."""
    is_taken = name != sandbox_id and any(origin.name == name and origin.id != sandbox_id for origin in origins())
    return sandbox_id if is_taken else re.sub(r"\.(?=\.|lock$|$)", "-", name)


def origins(pattern: str = "*") -> list[ChangeSource]:
    return [origin for place in storage.home("changes").glob(pattern) if (origin := ChangeSource.read(place))]


def _has_waiting(place: Path) -> bool:
    if not (origin := ChangeSource.read(place)):
        return False
    with ChangeRecord.open(origin) as record:
        return record.has_waiting()
