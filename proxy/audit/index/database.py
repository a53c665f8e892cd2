"""The index's files, and the proof that they are as the indexer left them.

SQLite has no checksums in its main file, so a damaged page can silently lose rows or change sums. Here, that file
changes only in `checkpoint`, which checks it first and saves its new checksum after. All other writes go to SQLite's
write-ahead log, whose own checksums SQLite tests when it opens it. So an index that has just been opened is sound.
"""

import hashlib
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from egressgate.proxy.audit.index.tables import SCHEMA, VERSION, Stale
from egressgate.proxy.common.stamps import stamp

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


class Database:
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
