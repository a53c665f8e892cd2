"""Reading a log's records in order: those that it has now, and then those that are added, across rotations.

A position names a record by its `seq` and its seal, so it stays good when files are renamed, copied or restored. A
cursor keeps no file open between reads, so a reader that hangs does not keep deleted files on the disk.
"""

import heapq
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import chain, islice, pairwise
from operator import itemgetter
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct, field
from msgspec.structs import replace

from egressgate.proxy.audit.chain import Line, Record, parse_record
from egressgate.proxy.audit.files import by_first_seq, first_record, last_record, lines_since, open_all, read_lines
from egressgate.proxy.audit.filter import RecordFilter
from egressgate.proxy.common.errors import SetupError

_MOST_BYTES = 2**22

_POLL = 0.1


class Position(Struct, frozen=True):
    """The last record that was read. The default is the place before the oldest record that the log still has."""

    seq: int = 0
    seal: str = ""

    @classmethod
    def of(cls, record: Record) -> "Position":
        return cls(record["seq"], str(record.get("hash") or record.get("hmac") or ""))


class Batch(Struct):
    """Records that follow each other in one file."""

    position: Position
    """Save this once the records have been dealt with."""
    records: list[Record] = field(default_factory=list)
    lines: list[bytes] = field(default_factory=list)
    """Each record's own bytes."""
    file: int = 0
    """The `seq` of the first record of their file, which identifies the file even after it is rotated."""
    offsets: list[int] = field(default_factory=list)
    """Where each record's line starts in that file."""
    replaced: bool = False
    """True if the log no longer holds the chain that was being read. These records are then the new log's oldest."""


class Cursor:
    def __init__(self, log: Path, position: Position | None = None) -> None:
        self._log = log
        self.position = position or Position()
        self._last = (0, 0, b"")
        """The file, the offset and the text of the line at `position`, which save a search for it."""

    def read(self, most: int = 1000) -> Batch:
        """Return the next records, up to `most` of them and about 4 MiB. An empty batch means that there are no more.

        A line that is no record is skipped, and an unfinished one is left for later. This raises `SetupError` if the
        log is missing or cannot be opened, and `OSError` if a read fails. The position then stays as it was.
        """
        with open_all(self._log) as opened:
            files = by_first_seq(opened)
            remaining = self._seek(files)
            batch = Batch(self.position, replaced=remaining is None)
            if remaining is None:
                remaining = list(files)
                for file in opened:
                    file.seek(0)
            for first_seq in remaining:
                batch.file = first_seq
                if self._fill(batch, files[first_seq], most):
                    break
        self.position = batch.position
        return batch

    def _fill(self, batch: Batch, file: BinaryIO, most: int) -> bool:
        offset, size = file.tell(), 0
        for line in read_lines(file):
            if line.endswith(b"\n") and (record := parse_record(line)):
                batch.records.append(record)
                batch.lines.append(line)
                batch.offsets.append(offset)
                size += len(line)
                if len(batch.records) >= most or size >= _MOST_BYTES:
                    break
            offset += len(line)
        if batch.records:
            batch.position = Position.of(batch.records[-1])
            self._last = (batch.file, batch.offsets[-1], batch.lines[-1])
        return bool(batch.records)

    def _seek(self, files: dict[int, BinaryIO]) -> list[int] | None:
        """Move to just after the position, and return the files that remain. Return None if this is another chain."""
        seq = self.position.seq
        if not seq:
            return list(files)
        later = [first_seq for first_seq in files if first_seq > seq]
        if holder := max((first_seq for first_seq in files if first_seq <= seq), default=None):
            if self._seek_in(holder, files[holder]):
                return [holder, *later]
            if _last_position(files[holder]).seq >= seq or (not later and files[holder].name == str(self._log)):
                return None
        following = first_record(files[later[0]]) if later else None
        if following and following["seq"] == seq + 1 and following.get("prev") != self.position.seal:
            return None
        return later

    def _seek_in(self, first_seq: int, file: BinaryIO) -> bool:
        last_file, offset, line = self._last
        file.seek(offset)
        if last_file == first_seq and file.read(len(line)) == line:
            return True
        file.seek(0)
        seal = self.position.seal.encode()
        for line in read_lines(file):
            if seal in line and (record := parse_record(line)) and Position.of(record) == self.position:
                self._last = (first_seq, file.tell() - len(line), line)
                return True
        return False


def end_of(log: Path) -> Position:
    """Return the position of the log's newest record, for a reader that wants only what is written from now on."""
    with open_all(log) as files:
        return _end_of(files)


def _end_of(files: Sequence[BinaryIO]) -> Position:
    return next((position for position in map(_last_position, reversed(files)) if position.seq), Position())


def _last_position(file: BinaryIO) -> Position:
    return Position.of(record) if (record := last_record(file)) else Position()


def tail_records(
    logs: Sequence[Path], wanted: RecordFilter, count: int | None, *, follow: bool, on_foreign: Callable[[], None]
) -> Iterator[Line]:
    """Yield the last `count` records that `wanted` keeps, oldest first. With `follow`, go on to yield each new one.

    The past records of several logs, such as those of replicas, are merged in the order of their times.
    """
    with ExitStack() as stack:
        pasts, cursors = [], []
        for log in logs:
            files, past = stack.enter_context(open_all(log)), wanted
            if follow:  # Whatever is written from here on belongs to what follows.
                cursors.append(Cursor(log, _end_of(files)))
                past = replace(wanted, before=cursors[-1].position.seq + 1)
            lines = records_in(files, wanted.since, backwards=count is not None, on_foreign=on_foreign)
            found = _kept(lines, past)
            pasts.append(found if count is None else reversed(list(islice(found, count))))
        merged = (line for _, line in heapq.merge(*map(_with_sort_keys, pasts), key=itemgetter(0)))
        yield from merged if count is None else deque(merged, count)
    while cursors:
        added = [line for cursor in cursors for line in _new_lines(cursor)]
        yield from _kept(added, wanted)
        if not added:
            time.sleep(_POLL)


def records_in(
    files: Sequence[BinaryIO], since: str, *, backwards: bool, on_foreign: Callable[[], None] = lambda: None
) -> Iterator[Line]:
    """Yield the records of a log's files. Some of those that are dated before `since` are left out."""
    for file in reversed(files) if backwards else files:
        for text in lines_since(file, os.fstat(file.fileno()).st_size, since, backwards=backwards):
            if record := parse_record(text):
                yield Line.of(record, text)
            elif text.strip():
                on_foreign()


def _kept(lines: Iterable[Line], wanted: RecordFilter) -> Iterator[Line]:
    return (line for line in lines if wanted.keeps(line.record))


def _new_lines(cursor: Cursor) -> Iterable[Line]:
    with suppress(SetupError):  # Someone has moved the log, and the proxy has not started a new file yet.
        batch = cursor.read()
        return map(Line.of, batch.records, batch.lines)
    return ()


def _with_sort_keys(lines: Iterable[Line]) -> Iterator[tuple[str, Line]]:
    """Pair each record with the median of its time and its neighbours', so that one wrong date moves no other."""
    before = ""
    for line, following in pairwise(chain(lines, [Line({"time": "~"}, b"")])):
        now = str(line.record.get("time"))
        yield sorted((before, now, str(following.record.get("time"))))[1], line
        before = now
