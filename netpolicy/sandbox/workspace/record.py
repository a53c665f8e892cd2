"""What one sandbox has changed in one folder: what waits, and what was applied and can be undone.

A change to a file has a *slot*. While the change waits, that holds the sandbox's version. Applying it trades the slot
for the user's entry, and so does undoing it, so no version is ever overwritten.
"""

import os
import secrets
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from enum import StrEnum, auto
from pathlib import Path
from typing import Any, Self

from msgspec import Struct, field, structs

from egressgate.netpolicy.sandbox.workspace import storage
from egressgate.netpolicy.sandbox.workspace.storage import Origin
from egressgate.netpolicy.sandbox.workspace.tree import FOLDER, Entry, Tree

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
    """A file, a link or a folder. Its versions are those of `tree.py`."""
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
            database.execute("PRAGMA synchronous = OFF")
            if not (place / "origin.json").exists():
                database.executescript(_SCHEMA)
            if origin != Origin.read(place):
                origin.write(place)
            record = cls(origin, place, database, stack.enter_context(Tree(place / "slots")))
            yield record
            record.commit()

    def find(self, state: State, *kinds: Kind, path: str | None = None) -> list[Change]:
        """Return changes in the order in which they were last saved."""
        where, values = f"state = ? AND kind IN ({','.join('?' * len(kinds or Kind))})", [state, *(kinds or Kind)]
        if path is None:
            rows = self._database.execute(f"SELECT * FROM changes WHERE {where} ORDER BY rowid", values)
        else:
            query = f"SELECT * FROM changes INDEXED BY by_path WHERE path = ? AND {where} ORDER BY rowid"
            rows = self._database.execute(query, [os.fsencode(path), *values])
        return [Change(*map(_decoded, row)) for row in rows]

    def latest(self, state: State, like: Change) -> Change | None:
        found = self.find(state, Kind(like.kind), path=like.path)
        return next((each for each in reversed(found) if each.name == like.name), None)

    def propose(self, change: Change) -> None:
        """Add a change that waits. It replaces an earlier one of the same thing, and may cancel that."""
        if earlier := self.latest(State.WAITING, change):
            change.before = earlier.before
            self.drop(earlier)
        self.drop(change) if change.before == change.after else self.save(change)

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
        self.drop(change) if change.before == change.after else self.save(change)

    def supersede(self, path: str) -> None:
        """Note that the copy has been given the user's version of a file, so that the sandbox's own waits apart."""
        waiting = self.find(State.WAITING, Kind.FILE, path=path)
        if latest := next((each for each in waiting if not each.name), None):
            for each in waiting:
                self.drop(each) if each is not latest else self.save(structs.replace(each, name=SUPERSEDED))

    def save(self, change: Change) -> None:
        row = list(structs.astuple(change))
        for at in (1, 2, 3, 4, 7, 8):  # These hold names, which need not be text.
            row[at] = os.fsencode(row[at])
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
            self._catch_up(host, self.find(State.WAITING, Kind.FILE))
        self.commit()
        marker.touch()
        yield
        self.commit()
        marker.unlink()

    def _catch_up(self, host: Tree, waiting: Iterable[Change]) -> None:
        for change in (*waiting, *self.find(State.APPLIED, Kind.FILE)):
            slot = self.slot(change)
            if entry := host.find(change.path):
                beside, kept = entry.stand_ins(slot)
                beside.remove()
                if kept.status() and change.state == State.WAITING and entry.version() != change.before:
                    slot.remove()
                    kept.move_to(slot)
                kept.remove()
            if change.state == State.WAITING and (version := slot.version()) != change.after:
                change.before, change.why = version, ""
                self.note_applied(change)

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
