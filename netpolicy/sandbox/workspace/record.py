"""What one sandbox has changed in one folder: what waits, and what was applied and can be undone.

A change to a file has a *slot*. While the change waits, that holds the sandbox's version. Applying it trades the slot
for the user's entry, and so does undoing it, so no version is ever overwritten.
"""

import os
import secrets
import sqlite3
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from enum import StrEnum, auto
from itertools import chain
from pathlib import Path
from typing import Any, Self

from msgspec import Struct, field, structs

from egressgate.netpolicy.sandbox.workspace import storage
from egressgate.netpolicy.sandbox.workspace.entry import FOLDER, FolderEntry
from egressgate.netpolicy.sandbox.workspace.storage import ChangeSource
from egressgate.netpolicy.sandbox.workspace.trade import mend
from egressgate.netpolicy.sandbox.workspace.tree import Tree

UNKNOWN = "?"
"""What a change was made to, if the user had already replaced that."""
SUPERSEDED = "superseded"
"""The name of a file's change that lost a conflict, once the copy has the user's version."""

_SCHEMA = """
CREATE TABLE IF NOT EXISTS changes (kind, path, name, before, after, id PRIMARY KEY, state, why, held, commits);
CREATE INDEX IF NOT EXISTS by_path ON changes (path);
CREATE INDEX IF NOT EXISTS by_state ON changes (state, kind);
PRAGMA user_version = 1;
"""


class ChangeKind(StrEnum):
    FILE = auto()
    """A file, a link or a folder. Its versions are those of `entry.py`."""
    REPOSITORY = auto()
    """A repository that the sandbox made. Its version is a description in JSON."""
    REF = auto()
    HEAD = auto()
    """A switch. Its versions are names of branches, or commits."""


class ChangeState(StrEnum):
    WAITING = auto()
    APPLIED = auto()
    UNDONE = auto()


class RecordedChange(Struct):
    kind: str
    path: str
    """The entry, or the top of the work tree."""
    name: str
    """The ref. For a switch, it is the path of the work tree that has the refs, which a linked one does not."""
    before: str
    after: str
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    state: str = ChangeState.WAITING
    why: str = ""
    held: str = ""
    """The path that is held back, if that is why it waits."""
    commits: int = 0

    @property
    def store(self) -> str:
        """Return the path of the repository that holds the objects of a ref or a switch."""
        return self.name if self.kind == ChangeKind.HEAD else self.path

    @property
    def is_a_link(self) -> bool:
        """Return whether the sandbox's version of a file is a link."""
        return self.after.startswith(f"{stat.S_IFLNK:o}:")

    @property
    def is_of_a_folder(self) -> bool:
        return {self.before, self.after} <= {FOLDER, "", UNKNOWN} and FOLDER in (self.before, self.after)


class ChangeRecord:
    def __init__(self, origin: ChangeSource, place: Path, database: sqlite3.Connection, slots: Tree) -> None:
        self.origin, self.place, self._database, self._slots = origin, place, database, slots
        self._dropped: list[RecordedChange] = []

    @staticmethod
    def place_of(origin: ChangeSource) -> Path:
        return storage.home("changes") / f"{origin.id}-{storage.key_of(origin.folder)}"

    @classmethod
    @contextmanager
    def open(cls, origin: ChangeSource) -> Iterator[Self]:
        """Yield the record, which is made if need be. Meanwhile nobody else changes it or its folder."""
        place = cls.place_of(origin)
        with storage.changing(origin.folder), ExitStack() as stack:
            (place / "slots").mkdir(parents=True, exist_ok=True)
            database = stack.enter_context(closing(sqlite3.connect(place / "changes.sqlite")))
            if not (place / "origin.json").exists():
                database.executescript(_SCHEMA)
            if origin != ChangeSource.read(place):
                origin.write(place)
            record = cls(origin, place, database, stack.enter_context(Tree(place / "slots")))
            yield record
            record.commit()

    def find(self, state: ChangeState, *kinds: ChangeKind, path: str | None = None) -> list[RecordedChange]:
        """Return changes in the order in which they were last saved."""
        if path is not None:
            return [each for each in self._at(path) if each.state == state and each.kind in (kinds or ChangeKind)]
        kinds = kinds or tuple(ChangeKind)
        return self._select(f"state = ? AND kind IN ({','.join('?' * len(kinds))})", state, *kinds)

    def latest(self, state: ChangeState, like: RecordedChange) -> RecordedChange | None:
        for each in reversed(self._at(like.path)):
            if (each.state, each.kind, each.name) == (state, like.kind, like.name):
                return each
        return None

    def current(self, paths: Iterable[str] | None) -> list[RecordedChange]:
        """Return the changes to files that wait and that the copy still has, at some paths or at all."""
        found = (
            self.find(ChangeState.WAITING, ChangeKind.FILE)
            if paths is None
            else chain.from_iterable(map(self._at, paths))
        )
        return [
            each for each in found if (each.state, each.kind, each.name) == (ChangeState.WAITING, ChangeKind.FILE, "")
        ]

    def waiting_because(self, why: str) -> set[str]:
        found = self._select(
            "state = ? AND kind = ? AND why = ?", ChangeState.WAITING, ChangeKind.FILE, os.fsencode(why)
        )
        return {each.path for each in found}

    def has_waiting(self) -> bool:
        return bool(self._database.execute("SELECT 1 FROM changes WHERE state = ?", [ChangeState.WAITING]).fetchone())

    def propose(self, change: RecordedChange) -> None:
        """Add a change that waits. It replaces an earlier one of the same thing, and may cancel that."""
        if earlier := self.latest(ChangeState.WAITING, change):
            change.before = earlier.before
            self.drop(earlier)
        self._keep(change)

    def note_applied(self, change: RecordedChange) -> None:
        """Mark a change as applied. If it follows on one of the sandbox's own, only the user's version is kept."""
        change.state, change.held = ChangeState.APPLIED, ""
        change.name = "" if change.kind == ChangeKind.FILE else change.name
        earlier = self.latest(ChangeState.APPLIED, change)
        if earlier and earlier.after == change.before:
            self.drop(change)
            change = structs.replace(
                earlier, after=change.after, commits=earlier.commits + change.commits, why=change.why or earlier.why
            )
        self._keep(change)

    def wait(self, change: RecordedChange, why: str, held: str = "") -> None:
        """Note why a change waits."""
        change.why, change.held = why, held
        self.save(change)

    def supersede(self, paths: Iterable[str], host: Tree) -> None:
        """Set the sandbox's versions of some files apart for good, before the copy is given the user's."""
        for change in self.current(paths):
            change.name = SUPERSEDED
            self.save(change)
            with suppress(OSError):
                if host.version(change.path) == change.after:  # The user has taken it by hand.
                    self.drop(change)
        self.commit()

    def save(self, change: RecordedChange) -> None:
        # Names need not be text, so whatever may hold one is stored as bytes.
        kind, path, name, before, after, id_, state, why, held, commits = structs.astuple(change)
        names, reasons = map(os.fsencode, (path, name, before, after)), map(os.fsencode, (why, held))
        row = (kind, *names, id_, state, *reasons, commits)
        self._database.execute("INSERT OR REPLACE INTO changes VALUES (?,?,?,?,?,?,?,?,?,?)", row)

    def drop(self, change: RecordedChange) -> None:
        self._database.execute("DELETE FROM changes WHERE id = ?", [change.id])
        self._dropped.append(change)

    def commit(self) -> None:
        self._database.commit()
        while self._dropped:
            self.slot(self._dropped.pop()).remove()

    def slot(self, change: RecordedChange) -> FolderEntry:
        return FolderEntry(self._slots.folder(""), change.id)

    def slot_path(self, change: RecordedChange) -> Path:
        return self.place / "slots" / change.id

    @contextmanager
    def trading(self, host: Tree) -> Iterator[None]:
        """Mark the time in which slots may be ahead of their rows, and make up for such a time that was cut short."""
        marker = self.place / "trading"
        if marker.exists():
            self._catch_up(host)
        self.commit()
        marker.touch()
        yield
        self.commit()
        marker.unlink()

    def _catch_up(self, host: Tree) -> None:
        """Bring each row into line with its slot, and remove the slots that have no row."""
        for change in (
            *self.find(ChangeState.APPLIED, ChangeKind.FILE),
            *self.find(ChangeState.WAITING, ChangeKind.FILE),
        ):
            slot, is_waiting = self.slot(change), change.state == ChangeState.WAITING
            with suppress(PermissionError):  # No trade was begun in a folder that cannot be entered.
                if entry := host.find(change.path):
                    mend(entry, slot, change.after if is_waiting else change.before)
            version = slot.version()
            if is_waiting and version != change.after:
                change.before, change.why = version, ""
                self.note_applied(change)
            elif not is_waiting and version == change.after:
                change.state = ChangeState.UNDONE
                self.save(change)
        self.commit()
        known = {each for (each,) in self._database.execute("SELECT id FROM changes")}
        for name in self._slots.listing(""):
            if name.partition(".")[0] not in known:
                self._slots.remove(name)

    def _keep(self, change: RecordedChange) -> None:
        if change.before == change.after:
            self.drop(change)
        else:
            self.save(change)

    def _at(self, path: str) -> list[RecordedChange]:
        return self._select("path = ?", os.fsencode(path))

    def _select(self, where: str, *values: str | bytes) -> list[RecordedChange]:
        rows = self._database.execute(f"SELECT * FROM changes WHERE {where} ORDER BY rowid", values)
        return [RecordedChange(*map(_decoded, row)) for row in rows]

    def finish(self) -> None:
        """Let go of the objects that nothing waits for, and note how much is kept."""
        self.commit()
        if not self.find(ChangeState.WAITING, ChangeKind.REF, ChangeKind.HEAD):
            for store in (marker.parent for marker in self.place.glob("git/*/path")):
                for objects in (*store.glob("objects/??"), *store.glob("objects/pack/*"), store / "lfs"):
                    storage.remove(objects)
        sizes = (os.lstat(f"{folder}/{name}").st_blocks for folder, _, names in os.walk(self.place) for name in names)
        storage.note_size(self.place, 512 * sum(sizes))


def _decoded(value: object) -> Any:
    return os.fsdecode(value) if isinstance(value, bytes) else value
