"""Writing the log. Records are either in the file, whole, when the call returns, or it raises and none is.

After the start, only the disk's thread touches the files, and a caller waits for it no longer than `HUNG_AFTER`.
"""

import fcntl
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

from msgspec import Struct

from egressgate.proxy.audit.chain import (
    GENESIS,
    MAX_LINE,
    VERSION,
    Link,
    Record,
    from_milliseconds,
    parse_link,
    parse_record,
    seal,
)
from egressgate.proxy.audit.disk import DiskThread, Syncer
from egressgate.proxy.audit.files import first_seq_in_name, read_lines_backwards, rotated_files, rotated_name
from egressgate.proxy.common.errors import SetupError, trying_to

_LINES_TRIED = 100
_MAX_TORN = 2**16


class AuditLog:
    def __init__(self, path: Path, *, instance: str, max_size: int, keep: int, key: bytes | None = None) -> None:
        self.path = path
        self.capacity = max_size * keep
        """How many bytes of the newest records rotation always keeps."""
        self.listeners: list[Callable[[Record, bytes], None]] = []
        """Told of each record and its line once it is written."""
        self._instance = instance
        self._max_size = max_size
        self._keep = keep
        self._key = key
        self._file: int | None = None
        self._size = 0
        self._unfinished = 0
        """Bytes at the end of the file that are no part of the chain, and go before the next record is written."""
        self._notes: Record = {}
        """What the next record says about the log itself."""
        self._expired: list[Path] = []
        self._disk, self._syncer = DiskThread(), Syncer()
        with trying_to(f"write the audit log {path}", "Give another --audit-log."):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._open()
            self._lock = _lock(path)
            try:
                end = find_end(path, key)
            except BaseException:
                self.close()
                raise
        self._syncer.soon(path.parent.parent)  # The folder may be new too.
        self._seq, self._prev = end.seq, end.seal
        if end.torn:
            self._unfinished = end.torn_size
            self._notes["torn"] = end.torn.decode("utf-8", "backslashreplace")

    def append(self, event: str, fields: Record) -> None:
        self.extend([(event, fields)])

    def extend(self, entries: Iterable[tuple[str, Record]]) -> None:
        """Write records at one go, and sync them soon. After an `OSError`, the chain has not moved."""
        if failure := self._syncer.failure:
            raise OSError(failure.errno, failure.strerror)
        file = self._file
        if file is None or self._unfinished or self._size >= self._max_size:
            file = self._disk.run(self._ready)
        seq, prev, notes, now = self._seq, self._prev, self._notes, timestamp()
        records, lines = [], []
        for event, fields in entries:
            seq += 1
            record = {"v": VERSION, "instance": self._instance, "seq": seq, "time": now, "event": event, **fields}
            if notes:
                record, notes = record | notes, {}
            record["prev"] = prev
            line, prev = seal(record, self._key)
            records.append(record)
            lines.append(line)
        self._disk.run(partial(self._write, file, b"".join(lines)), undo=partial(self._cut_unfinished, file))
        self._seq, self._prev, self._unfinished = seq, prev, 0
        self._syncer.soon(self.path)
        if self._notes is not notes:
            self._notes = notes
            with suppress(TimeoutError):
                self._disk.run(self._delete_expired)
        for listener in self.listeners:
            for record, line in zip(records, lines, strict=True):
                listener(record, line)

    def follow_path(self) -> None:
        """If someone moved or deleted the file, let the next record start a new one where it belongs."""
        with suppress(TimeoutError):
            self._disk.run(self._close_if_moved)

    def disk_usage(self) -> tuple[int, int, int]:
        """Return the total, used and free bytes of the log's file system."""
        return self._disk.run(lambda: shutil.disk_usage(self.path.resolve().parent))

    def sync_last(self) -> None:
        """Wait, within a limit, until all that was written is synced. Nothing is synced after this."""
        self._syncer.close()

    def close(self) -> None:
        self.sync_last()
        self._disk.close()
        self._close_file()
        os.close(self._lock)

    def _close_if_moved(self) -> None:
        with suppress(OSError):
            if self._file is None or os.path.samestat(os.fstat(self._file), self.path.stat()):
                return
        self._close_file()

    def _ready(self) -> int:
        file = self._open() if self._file is None else self._file
        if self._unfinished:
            self._cut_unfinished(file)
        if self._size >= self._max_size:
            self._rotate()
            file = self._open()
        return file

    def _open(self) -> int:
        file = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o640)
        status = os.fstat(file)
        if not stat.S_ISREG(status.st_mode):
            os.close(file)
            raise OSError(0, "it is not a regular file (for standard output, add --audit-stdout)")
        self._file, self._size, self._unfinished = file, status.st_size, 0
        self._syncer.soon(self.path.parent)
        return file

    def _close_file(self) -> None:
        if self._file is not None:
            file, self._file = self._file, None
            with suppress(OSError):
                os.close(file)

    def _write(self, file: int, line: bytes) -> None:
        written = 0
        try:
            while written < len(line):
                written += os.write(file, line[written:])
        except OSError:
            self._unfinished = written
            with suppress(OSError):
                self._cut_unfinished(file)
            raise
        self._size += written
        self._unfinished = written  # Until the caller hears of it, which it will not if the disk took too long.

    def _cut_unfinished(self, file: int) -> None:
        self._size = max(os.fstat(file).st_size - self._unfinished, 0)
        os.ftruncate(file, self._size)
        self._unfinished = 0

    def _rotate(self) -> None:
        self._close_file()
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            first = parse_record(file.readline(MAX_LINE))
            target = rotated_name(self.path, first["seq"] if first else self._seq)
            if target.exists():
                raise OSError(0, f"{target} is in the way of a rotation")
            self.path.rename(target)
            self._syncer.soon(target, target.parent)
        # Retention is declared in the chain before it happens, so that `verify` can tell it from theft.
        older = rotated_files(self.path)
        if len(older) > self._keep:
            self._expired = older[: -self._keep]
            self._notes["kept_from"] = first_seq_in_name(older[-self._keep])

    def _delete_expired(self) -> None:
        while self._expired:
            with suppress(OSError):
                self._expired.pop(0).unlink()
        self._syncer.soon(self.path.parent)


def _lock(log: Path) -> int:
    lock = os.open(log.with_name(f".{log.name}.lock"), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        raise SetupError(
            f"Another egressgate is writing {log}. Stop it, or give this one its own --state-dir or --audit-log."
        ) from None
    return lock


def timestamp() -> str:
    """Return the present time as a record gives it."""
    return from_milliseconds(time.time_ns() // 10**6)


class LogEnd(Struct, frozen=True):
    seq: int = 0
    seal: str = GENESIS
    torn: bytes = b""
    torn_size: int = 0
    """The start of a last line that a crash left unfinished, and the size of the whole."""


def find_end(log: Path, key: bytes | None) -> LogEnd:
    lines = _last_lines(log)
    torn = b""
    while lines and not lines[0].endswith(b"\n"):  # A very long line comes in pieces.
        torn = lines.pop(0) + torn
    # Power loss can leave zero bytes in place of all the records that were not synced yet.
    text = torn.rstrip(b"\0")
    if len(text) > _MAX_TORN or not (lines or b'{"v":'.startswith(text[:5])):
        raise _not_an_audit_log(log)
    if not lines and (older := rotated_files(log)):
        lines = _last_lines(older[-1])
    if not lines:
        return LogEnd(torn=torn[:_MAX_TORN], torn_size=len(torn))
    links = [link for line in lines if (link := parse_link(line))]
    if not links:
        raise _not_an_audit_log(log)
    # One edited record must not stop the proxy: `audit verify` names it. If none holds, the key is wrong.
    if not any(link.holds(key) for link in links):
        raise SetupError(
            f"{log} {_how_sealed(links[0], key)}, so its chain cannot be continued. "
            "Start with the --audit-key-file that it was written with, or move the log and its older files aside."
        )
    return LogEnd(links[0].seq, links[0].seal, torn[:_MAX_TORN], len(torn))


def _last_lines(path: Path) -> list[bytes]:
    with path.open("rb") as file:
        return list(islice(read_lines_backwards(file, os.fstat(file.fileno()).st_size), _LINES_TRIED))


def _not_an_audit_log(log: Path) -> SetupError:
    return SetupError(f"{log} does not end like an audit log. Move it aside, or give another --audit-log.")


def _how_sealed(link: Link, key: bytes | None) -> str:
    if link.keyed:
        return "was written with a key" if key is None else "was written with another key"
    return "has been altered" if key is None else "was written without a key"
