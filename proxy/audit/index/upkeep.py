"""The index as a whole: its file, its recovery from damage, and the limits on a query.

The log is the record, so any doubt about the index is settled by deleting it. It never takes the last of the disk,
because a log that cannot be written stops traffic.
"""

import hashlib
import logging
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import msgspec

from egressgate.proxy.audit.attempts import Entry
from egressgate.proxy.audit.chain import Record
from egressgate.proxy.audit.files import by_first_seq, open_all, size_of
from egressgate.proxy.audit.filter import NAMES
from egressgate.proxy.audit.index.queries import TIME_LIMIT, Answer, Latest, Query, Search, Unanswered
from egressgate.proxy.audit.index.search import IndexedRecords, scan
from egressgate.proxy.audit.index.summary import summarise
from egressgate.proxy.audit.index.tables import BATCH, SCHEMA, VERSION, IndexTables, Stale
from egressgate.proxy.audit.reading import Cursor, Position, end_of
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.paths import stamp
from egressgate.proxy.common.units import format_size

_TRUSTED_FOR = 60.0
"""For how many seconds a check holds. Only a fault of the disk itself can change a file and leave its stamp alone."""
_LEAST_CHECKPOINT = 2**24

_SETTINGS = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA wal_autocheckpoint = 0;
PRAGMA journal_size_limit = 0;
PRAGMA temp_store = MEMORY;
PRAGMA cache_size = -32000;
PRAGMA hard_heap_limit = 200000000;
"""

logger = logging.getLogger(__name__)

RESERVE = 64 * 2**20
"""How much of the disk the index leaves free for the log."""
_CATCH_UP = 1.0
"""How many seconds a query waits for the index to take in the newest records."""
_RETRY_AFTER = 30.0
_STEPS_BETWEEN_CHECKS = 100_000
_TOO_LARGE = "This takes too long. Ask for a shorter period, or add a filter. `egressgate audit report` has no limit."


class IndexFiles:
    """The index's files, and the proof that they are as the indexer left them.

    SQLite has no checksums in its main file, so a damaged page can silently lose rows or change sums. Here, that file
    changes only in `checkpoint`, which checks it first and saves its new checksum after. All other writes go to
    SQLite's write-ahead log, whose own checksums SQLite tests when it opens it. So an index that has just been opened
    is sound.
    """

    def __init__(self, folder: Path) -> None:
        """Open the index, or make an empty one. This raises `Stale` if it is not as it was left."""
        self._path, self._wal, self._checksum = (folder / f"index.{end}" for end in ("sqlite", "sqlite-wal", "sha256"))
        if not self._path.exists():
            self._wal.unlink(missing_ok=True)  # A journal must not outlive its database.
            folder.mkdir(0o700, exist_ok=True)
            self._path.touch(0o600)  # SQLite gives its journal the same mode.
            self._save(_connect(self._path))
        started, self._stamp = time.monotonic(), stamp(self._path)
        if not self._checksum.exists() or self._checksum.read_bytes() != self._digest():
            raise Stale("it does not match its checksum")
        now = time.monotonic()
        self._trusted_until = now + max(_TRUSTED_FOR, 20 * (now - started))
        self.connection = _connect(self._path)
        self.note_own_writes()

    @property
    def is_check_due(self) -> bool:
        return time.monotonic() > self._trusted_until

    @property
    def is_checkpoint_due(self) -> bool:
        """A checkpoint reads the whole file, so they come less often as it grows."""
        return self._wal.stat().st_size > max(_LEAST_CHECKPOINT, self._path.stat().st_size // 4)

    def is_untouched(self, *, but_for_own_writes: bool = False) -> bool:
        """Return whether no other program has changed or replaced the files since they were opened."""
        return stamp(self._path) == self._stamp and (but_for_own_writes or stamp(self._wal) == self._wal_stamp)

    def note_own_writes(self) -> None:
        self._wal_stamp = stamp(self._wal)

    def close(self) -> None:
        self.connection.close()

    def checkpoint(self) -> None:
        """Move the write-ahead log into the main file, and close. Do it just after opening, or damage may be saved."""
        self._save(self.connection)

    def _save(self, connection: sqlite3.Connection) -> None:
        with closing(connection):
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        self._checksum.write_bytes(self._digest())

    def _digest(self) -> bytes:
        """No connection may be open, since to close any descriptor of a file drops the process's locks on it."""
        with self._path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest().encode()


def _connect(path: Path) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=1)
    try:
        database.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
        database.executescript(_SETTINGS)
        if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
            database.executescript(SCHEMA)
        if database.execute("PRAGMA user_version").fetchone() != (VERSION,):
            raise Stale("another version of egressgate made it")
    except BaseException:
        database.close()
        raise
    return database


class IndexWriter:
    """Keeps the tables in step with the log. Each batch is one transaction, so the process may be killed."""

    def __init__(self, database: sqlite3.Connection, log: Path) -> None:
        self._database, self._log = database, log
        self._cursor = Cursor(log, Position(*database.execute("SELECT seq, seal FROM position").fetchone() or ()))
        self._tables = IndexTables(database)
        self.has_shrunk = False
        """True once all the records of some file have been dropped."""

    @property
    def position(self) -> Position:
        return self._cursor.position

    def advance(self) -> bool:
        """Take in one batch of the log's new records. Return whether there were any."""
        batch = self._cursor.read(BATCH)
        if batch.replaced:
            raise Stale("the log was replaced")
        if batch.records:
            with self._database:
                self._tables.add(batch.file, zip(map(_checked, batch.records), batch.offsets, strict=True))
                self._database.execute("UPDATE position SET seq = ?, seal = ?", msgspec.structs.astuple(self.position))
        return bool(batch.records)

    def expire(self) -> bool:
        """Drop one batch of the records whose file has left the log. Return whether there were any."""
        with open_all(self._log) as files:
            kept = by_first_seq(files).keys()
        indexed = {file: span for file, *span in self._database.execute("SELECT * FROM files")}
        if any(file <= self.position.seq for file in kept - indexed.keys()):
            raise Stale("older files were added to the log")
        if not (gone := indexed.keys() - kept):
            return False
        first, end = indexed[file := min(gone)]
        last = min(first + BATCH, end)
        with self._database:
            self._tables.remove(first, last)
            self._database.execute("UPDATE files SET first_n = ? WHERE file = ?", (last + 1, file))
            self._database.execute("DELETE FROM files WHERE file = ? AND first_n > last_n", (file,))
        self.has_shrunk |= last == end
        return True


class _Unavailable(Exception):
    """The index failed. It has been closed, and will be opened or built again."""


class Index:
    def __init__(self, log: Path, folder: Path) -> None:
        self._log, self._folder = log, folder
        self._open: tuple[IndexFiles, IndexWriter] | None = None
        self._problem = ""
        self._failed_at = self._retry_at = -_RETRY_AFTER

    def work(self) -> bool:
        """Do a short piece of upkeep. Return whether there may be more to do at once."""
        with suppress(_Unavailable, SetupError), self._opened() as (database, writer):
            if not (writer.has_shrunk or database.is_checkpoint_due):
                return writer.expire() or writer.advance()
            self._checkpoint()  # Only this makes the files smaller.
            return True
        return False

    def answer(self, query: Query) -> Answer:
        """Answer from the index. While that is behind or out of use, a search reads the log instead."""
        if self._open and self._open[0].is_check_due:
            self._disconnect()
        for _ in range(2):  # The first try may find damage, and a small log is soon indexed again.
            with suppress(_Unavailable), self._opened() as (database, writer):
                complete = self._catch_up(writer)
                if complete or not isinstance(query, Search) or query.folded:
                    return self._ask(database.connection, query, complete)
                self._problem = "is still being built. Try again in a minute"
                break
        if isinstance(query, Search) and query.needs_no_index:
            return scan(self._log, query)
        raise Unanswered(
            f"The index of the audit log {self._problem}. The `egressgate audit` commands work without it."
        )

    def close(self) -> None:
        with suppress(Stale, OSError, sqlite3.Error):
            if self._open:
                self._checkpoint()

    def _checkpoint(self) -> None:
        self._disconnect()
        IndexFiles(self._folder).checkpoint()

    def _disconnect(self) -> None:
        if self._open:
            (database, _), self._open = self._open, None
            with suppress(sqlite3.Error):
                database.close()

    def _catch_up(self, writer: IndexWriter) -> bool:
        """Take in every record that was written before now, unless that takes too long. Return whether it did."""
        newest, deadline = end_of(self._log).seq, time.monotonic() + _CATCH_UP
        while writer.expire():
            if time.monotonic() > deadline:
                return False
        while writer.advance() and writer.position.seq < newest:
            if time.monotonic() > deadline:
                return False
        return True

    def _ask(self, database: sqlite3.Connection, query: Query, complete: bool) -> Answer:
        deadline = time.process_time() + TIME_LIMIT  # On a busy machine, this process is the last to get a turn.
        database.execute("BEGIN")  # The rollback then drops the query's temporary tables.
        database.set_progress_handler(lambda: time.process_time() > deadline, _STEPS_BETWEEN_CHECKS)
        try:
            with open_all(self._log) as files:
                records = IndexedRecords(database, by_first_seq(files))
                if isinstance(query, Search):
                    answer = records.search(query)
                elif isinstance(query, Latest):
                    answer = records.latest(query)
                else:
                    answer = summarise(database, query, records)
                answer.complete = complete
                return answer.covering(files)
        except MemoryError:
            raise Unanswered(_TOO_LARGE) from None
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_INTERRUPT:
                raise Unanswered(_TOO_LARGE) from None
            raise
        finally:
            database.set_progress_handler(None, 0)
            database.rollback()

    @contextmanager
    def _opened(self) -> Iterator[tuple[IndexFiles, IndexWriter]]:
        """Yield the open index. If anything is wrong with it, see to that and raise `_Unavailable`."""
        if time.monotonic() < self._retry_at:
            raise _Unavailable
        try:
            if self._open and not self._open[0].is_untouched():
                self._disconnect()
            self._require_room()
            database, _ = self._open = self._open or self._connect()
            try:
                yield self._open
            finally:
                database.note_own_writes()
            if self._open and not database.is_untouched(but_for_own_writes=True):
                raise Stale("it was changed while it was in use")
        except (Unanswered, SetupError):
            raise
        except Exception as error:  # Damage can show as any error, such as a value of the wrong type.
            self._give_up(error)
            raise _Unavailable from error

    def _require_room(self) -> None:
        # A new index needs up to a third of the log's size. With less, it would be built and deleted in turn.
        needed = RESERVE if self._folder.exists() else RESERVE + size_of(self._log) // 3
        if shutil.disk_usage(self._folder.parent).free < needed:
            raise OSError(f"its disk has less than {format_size(needed)} free")

    def _connect(self) -> tuple[IndexFiles, IndexWriter]:
        database = IndexFiles(self._folder)
        try:
            return database, IndexWriter(database.connection, self._log)
        except BaseException:
            database.close()
            raise

    def _give_up(self, error: Exception) -> None:
        """Delete the index. It is built again at once, unless it failed only a moment ago too."""
        self._disconnect()
        shutil.rmtree(self._folder, ignore_errors=True)
        now = time.monotonic()
        if now < self._failed_at + _RETRY_AFTER or isinstance(error, OSError):
            self._retry_at = now + _RETRY_AFTER
        self._failed_at = now
        problem = f"cannot be used, because {error}" if isinstance(error, Stale | OSError) else f"is damaged: {error}"
        if problem != self._problem:
            logger.warning("The index in %s %s. It will be built again from the log.", self._folder, problem)
        self._problem = problem


def _checked(record: Record) -> Entry:
    """Check a record's types. One with a wrong type counts for nothing, as in a report, but a search still finds it."""
    try:
        return msgspec.convert(record, Entry)
    except msgspec.ValidationError:
        text = {name: value for name in ("time", *NAMES) if isinstance(value := record.get(name), str)}
        seq = record["seq"] if 0 <= record["seq"] <= 2**53 else 0
        return msgspec.convert({"time": "", **text, "seq": seq, "count": 0}, Entry)
