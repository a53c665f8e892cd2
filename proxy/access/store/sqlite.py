"""One proxy's own database: SQLite, written by one thread.

It uses a rollback journal, not a write-ahead log, so that the one file holds everything that was acknowledged. Each
write opens the file by its path. If that is not the file that was last written, it is written again from memory.
"""

import logging
import os
import secrets
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from egressgate.proxy.access.store.writer import OnChange, Rows, StoreError
from egressgate.proxy.common.errors import EgressError, SetupError
from egressgate.proxy.common.workers import Workers

logger = logging.getLogger(__name__)

SCHEMA_VERSION = 1
_SCHEMA = "CREATE TABLE entries (kind TEXT, key TEXT, value TEXT NOT NULL, PRIMARY KEY (kind, key)) WITHOUT ROWID"
_LOCK_TIMEOUT = 2
_LAST_WAIT = 5
COMPANIONS = ("-journal", "-wal", "-shm")
"""The endings of the files that SQLite may keep beside a database."""


class Contents(NamedTuple):
    lineage: int
    """A random number that a store gets when it is made, and that its copies share. Before 0.3.0 it was always 0."""
    rows: Rows


class SqliteDatabase:
    completes_saves = False

    def __init__(self, path: Path, hold_folder: Callable[[], None]) -> None:
        """Open the database.

        `hold_folder` raises `SetupError` unless this proxy holds the lock on the file's folder.
        """
        self._path = path
        self._hold_folder = hold_folder
        self._thread = Workers("the store", backlog=1)
        try:
            with _created(path) as sql:
                self._lineage, self._saved = _read(sql)
        except (OSError, sqlite3.Error) as error:
            raise self._unusable(error) from None
        self._as_written = self._stamp()

    def load[T](self, kind: str, decode: Callable[[str], T]) -> dict[str, T]:
        texts = {key: text for (of_kind, key), text in self._saved.items() if of_kind == kind and text}
        try:
            return {key: decode(text) for key, text in texts.items()}
        except msgspec.DecodeError as error:
            raise self._unusable(error) from None

    async def prepare(self, rows: Rows) -> None:
        """Do nothing, since nobody else reads this database."""

    async def save(self, rows: Rows, on_change: OnChange) -> None:
        with _translated():
            await self._thread.run(self._write, rows)

    def save_last(self, rows: Rows) -> None:
        with _translated():
            self._thread.submit(self._write, rows).result(_LAST_WAIT)

    def _write(self, rows: Rows) -> None:
        self._hold_folder()
        if self._stamp() != self._as_written:
            self._write_again()
        if not rows:
            return
        try:
            with _opened(self._path) as sql:
                _put(sql, rows)
        finally:
            now = self._stamp()
            if is_same_file := now[:2] == self._as_written[:2]:  # A write that is rolled back changes the time too.
                self._as_written = now
        if not is_same_file:
            raise StoreError(f"{self._path} was replaced while it was written.")
        for name, text in rows.items():
            if text is None:
                self._saved.pop(name, None)
            else:
                self._saved[name] = text

    def _write_again(self) -> None:
        """Put everything in a new file, and keep what was found in its place under another name."""
        draft, aside = (Path(f"{self._path}.{ending}") for ending in ("new", f"replaced-{time.time_ns()}"))
        draft.unlink(missing_ok=True)
        write_database(draft, Contents(self._lineage, self._saved))
        with suppress(FileNotFoundError):
            aside.hardlink_to(self._path)
        for ending in COMPANIONS:
            with suppress(FileNotFoundError):
                Path(f"{self._path}{ending}").rename(f"{aside}{ending}")
        draft.replace(self._path)
        self._as_written = self._stamp()
        logger.warning(
            "%s was changed from outside, so it was written again from memory. To restore a backup, stop the proxy "
            "and run `egressgate restore`. What was there, if anything, is now %s.",
            self._path,
            aside.name,
        )

    def _stamp(self) -> tuple[int, ...]:
        """Return a value that changes with the file's content. A change of owner or mode does not count."""
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return ()
        return (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)

    def _unusable(self, error: Exception) -> SetupError:
        return SetupError(
            f"Cannot open the store {self._path}: {error}. Restore a backup with `egressgate restore`; or move it "
            "aside, which forgets every token, halt, approval and spent budget."
        )


def read_database(path: Path) -> Contents:
    """Read a database that no proxy is using. Raise `sqlite3.Error` if that fails."""
    with _created(path) as sql:
        return _read(sql)


def write_database(path: Path, contents: Contents) -> None:
    """Make a new database."""
    with _created(path) as sql:
        sql.execute(f"PRAGMA application_id = {contents.lineage}")
        _put(sql, contents.rows)


def add_rows(path: Path, rows: Rows) -> None:
    """Change a database that no proxy is using."""
    with _opened(path) as sql:
        _put(sql, rows)


def copy_database(source: Path, target: Path) -> None:
    """Copy a database as it is at one moment, even while a proxy writes to it. Raise `sqlite3.Error` if that fails."""
    target.touch(0o600)
    with _opened(source) as original, _opened(target) as copy:
        original.execute("BEGIN")
        original.execute("SELECT count(*) FROM entries")  # This waits for a lock for a while, and `backup` for ever.
        original.backup(copy)
        copy.execute("PRAGMA journal_mode = DELETE")
        if (verdict := copy.execute("PRAGMA quick_check").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(verdict)


@contextmanager
def _opened(path: Path) -> Iterator[sqlite3.Connection]:
    uri = f"{path.absolute().as_uri()}?mode=rw"
    with closing(sqlite3.connect(uri, uri=True, timeout=_LOCK_TIMEOUT, isolation_level="IMMEDIATE")) as sql:
        sql.execute("PRAGMA synchronous = EXTRA")
        yield sql


@contextmanager
def _created(path: Path) -> Iterator[sqlite3.Connection]:
    """Open a database, and make it if there is none. An earlier release's write-ahead log is taken into the file."""
    os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
    with _opened(path) as sql:
        (version,) = sql.execute("PRAGMA user_version").fetchone()
        if version > SCHEMA_VERSION:
            raise SetupError(f"{path} was written by a newer egressgate (schema {version}). Upgrade this one.")
        sql.execute("PRAGMA journal_mode = DELETE")
        if version == 0:
            marks = f"PRAGMA user_version = {SCHEMA_VERSION}; PRAGMA application_id = {secrets.randbits(31)}"
            sql.executescript(f"BEGIN; {_SCHEMA}; {marks}; COMMIT")
        yield sql


def _read(sql: sqlite3.Connection) -> Contents:
    rows: Rows = {(kind, key): text for kind, key, text in sql.execute("SELECT * FROM entries")}
    return Contents(sql.execute("PRAGMA application_id").fetchone()[0], rows)


def _put(sql: sqlite3.Connection, rows: Rows) -> None:
    with sql:
        sql.executemany("DELETE FROM entries WHERE kind = ? AND key = ?", rows)
        sql.executemany("INSERT INTO entries VALUES (?, ?, ?)", ((*name, text) for name, text in rows.items() if text))


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise StoreError(f"The store cannot be written ({str(error) or 'it does not answer'}).") from None
    except EgressError as error:
        raise StoreError(str(error)) from None
