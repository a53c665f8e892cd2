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
from egressgate.netpolicy.sandbox.workspace.entry import FOLDER, Entry
from egressgate.netpolicy.sandbox.workspace.storage import Origin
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


class Kind(StrEnum):
    FILE = auto()
    """A file, a link or a folder. Its versions are those of `entry.py`."""
    REPOSITORY = auto()
    """A repository that the sandbox made. Its version is a description in JSON."""
    REF = auto()
    HEAD = auto()
    """A switch. Its versions are names of branches, or commits."""


class State(StrEnum):
    WAITING = auto()
    APPLIED = auto()
    UNDONE = auto()


class Change(Struct):
    kind: str
    path: str
    """The entry, or the top of the work tree."""
    name: str
    """The ref. For a switch, it is the path of the work tree that has the refs, which a linked one does not."""
    before: str
    after: str
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    state: str = State.WAITING
    why: str = ""
    held: str = ""
    """The path that is held back, if that is why it waits."""
    commits: int = 0

    @property
    def store(self) -> str:
        """Return the path of the repository that holds the objects of a ref or a switch."""
        return self.name if self.kind == Kind.HEAD else self.path

    @property
    def is_a_link(self) -> bool:
        """Return whether the sandbox's version of a file is a link."""
        return self.after.startswith(f"{stat.S_IFLNK:o}:")

    @property
    def is_of_a_folder(self) -> bool:
        return {self.before, self.after} <= {FOLDER, "", UNKNOWN} and FOLDER in (self.before, self.after)


class Record:
    def __init__(self, origin: Origin, place: Path, database: sqlite3.Connection, slots: Tree) -> None:
        self.origin, self.place, self._database, self._slots = origin, place, database, slots
        self._dropped: list[Change] = []

    @staticmethod
    def place_of(origin: Origin) -> Path:
        return storage.home("changes") / f"{origin.id}-{storage.key_of(origin.folder)}"

    @classmethod
    @contextmanager
    def open(cls, origin: Origin) -> Iterator[Self]:
        """Yield the record, which is made if need be. Meanwhile nobody else changes it or its folder."""
        place = cls.place_of(origin)
        with storage.changing(origin.folder), ExitStack() as stack:
            (place / "slots").mkdir(parents=True, exist_ok=True)
            database = stack.enter_context(closing(sqlite3.connect(place / "changes.sqlite")))
            if not (place / "origin.json").exists():
                database.executescript(_SCHEMA)
            if origin != Origin.read(place):
                origin.write(place)
            record = cls(origin, place, database, stack.enter_context(Tree(place / "slots")))
            yield record
            record.commit()

    def find(self, state: State, *kinds: Kind, path: str | None = None) -> list[Change]:
        """Return changes in the order in which they were last saved."""
        if path is not None:
            return [each for each in self._at(path) if each.state == state and each.kind in (kinds or Kind)]
        kinds = kinds or tuple(Kind)
        return self._select(f"state = ? AND kind IN ({','.join('?' * len(kinds))})", state, *kinds)

    def latest(self, state: State, like: Change) -> Change | None:
        for each in reversed(self._at(like.path)):
            if (each.state, each.kind, each.name) == (state, like.kind, like.name):
                return each
        return None

    def current(self, paths: Iterable[str] | None) -> list[Change]:
        """Return the changes to files that wait and that the copy still has, at some paths or at all."""
        found = self.find(State.WAITING, Kind.FILE) if paths is None else chain.from_iterable(map(self._at, paths))
        return [each for each in found if (each.state, each.kind, each.name) == (State.WAITING, Kind.FILE, "")]

    def waiting_because(self, why: str) -> set[str]:
        found = self._select("state = ? AND kind = ? AND why = ?", State.WAITING, Kind.FILE, os.fsencode(why))
        return {each.path for each in found}

    def has_waiting(self) -> bool:
        return bool(self._database.execute("SELECT 1 FROM changes WHERE state = ?", [State.WAITING]).fetchone())

    def propose(self, change: Change) -> None:
        """Add a change that waits. It replaces an earlier one of the same thing, and may cancel that."""
        if earlier := self.latest(State.WAITING, change):
            change.before = earlier.before
            self.drop(earlier)
        self._keep(change)

    def note_applied(self, change: Change) -> None:
        """Mark a change as applied. If it follows on one of the sandbox's own, only the user's version is kept."""
        change.state, change.held = State.APPLIED, ""
        change.name = "" if change.kind == Kind.FILE else change.name
        earlier = self.latest(State.APPLIED, change)
        if earlier and earlier.after == change.before:
            self.drop(change)
            change = structs.replace(
                earlier, after=change.after, commits=earlier.commits + change.commits, why=change.why or earlier.why
            )
        self._keep(change)

    def wait(self, change: Change, why: str, held: str = "") -> None:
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

    def save(self, change: Change) -> None:
        # Names need not be text, so whatever may hold one is stored as bytes.
        kind, path, name, before, after, id_, state, why, held, commits = structs.astuple(change)
        names, reasons = map(os.fsencode, (path, name, before, after)), map(os.fsencode, (why, held))
        row = (kind, *names, id_, state, *reasons, commits)
        self._database.execute("INSERT OR REPLACE INTO changes VALUES (?,?,?,?,?,?,?,?,?,?)", row)

    def drop(self, change: Change) -> None:
        self._database.execute("DELETE FROM changes WHERE id = ?", [change.id])
        self._dropped.append(change)

    def commit(self) -> None:
        self._database.commit()
        while self._dropped:
            self.slot(self._dropped.pop()).remove()

    def slot(self, change: Change) -> Entry:
        return Entry(self._slots.folder(""), change.id)

    def slot_path(self, change: Change) -> Path:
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
        for change in (*self.find(State.APPLIED, Kind.FILE), *self.find(State.WAITING, Kind.FILE)):
            slot, is_waiting = self.slot(change), change.state == State.WAITING
            with suppress(PermissionError):  # No trade was begun in a folder that cannot be entered.
                if entry := host.find(change.path):
                    mend(entry, slot, change.after if is_waiting else change.before)
            version = slot.version()
            if is_waiting and version != change.after:
                change.before, change.why = version, ""
                self.note_applied(change)
            elif not is_waiting and version == change.after:
                change.state = State.UNDONE
                self.save(change)
        self.commit()
        known = {each for (each,) in self._database.execute("SELECT id FROM changes")}
        for name in self._slots.listing(""):
            if name.partition(".")[0] not in known:
                self._slots.remove(name)

    def _keep(self, change: Change) -> None:
        if change.before == change.after:
            self.drop(change)
        else:
            self.save(change)

    def _at(self, path: str) -> list[Change]:
        return self._select("path = ?", os.fsencode(path))

    def _select(self, where: str, *values: str | bytes) -> list[Change]:
        rows = self._database.execute(f"SELECT * FROM changes WHERE {where} ORDER BY rowid", values)
        return [Change(*map(_decoded, row)) for row in rows]

    def finish(self) -> None:
        """Let go of the objects that nothing waits for, and note how much is kept."""
        self.commit()
        if not self.find(State.WAITING, Kind.REF, Kind.HEAD):
            for store in (marker.parent for marker in self.place.glob("git/*/path")):
                for objects in (*store.glob("objects/??"), *store.glob("objects/pack/*"), store / "lfs"):
                    storage.remove(objects)
        sizes = (os.lstat(f"{folder}/{name}").st_blocks for folder, _, names in os.walk(self.place) for name in names)
        storage.note_size(self.place, 512 * sum(sizes))


def _decoded(value: object) -> Any:
    return os.fsdecode(value) if isinstance(value, bytes) else value
