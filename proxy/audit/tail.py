"""Reading the end of a log, and then what is added to it, across rotations."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from itertools import islice, takewhile
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct

from proxy.audit.chain import Record, parse_record
from proxy.audit.files import first_seq_in_name, open_all, read_lines, read_lines_backwards, rotated_files
from proxy.units import parse_duration

_POLL = 0.1


class Filter(Struct, frozen=True):
    agent: str | None = None
    reason: str | None = None
    verdict: str | None = None
    since: str = ""
    """In the log's own time format, which sorts as text."""
    client: str | None = None

    def recent(self, record: Record) -> bool:
        return str(record.get("time", "")) >= self.since

    def keeps(self, record: Record) -> bool:
        wanted = (("agent", self.agent), ("reason", self.reason), ("verdict", self.verdict), ("client", self.client))
        return self.recent(record) and all(value in (None, record.get(field)) for field, value in wanted)


def parse_since(text: str) -> str:
    """A duration before now, a date or a time, in the log's time format. A time with no zone is UTC."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        try:
            moment = datetime.now(UTC) - timedelta(seconds=parse_duration(text))
        except (ValueError, OverflowError):
            raise ValueError(f"{text!r} is not a time: write 15m, 2h, 2027-03-31 or 2027-03-31T18:00Z") from None
    moment = moment.astimezone(UTC) if moment.tzinfo else moment
    return moment.replace(tzinfo=None).isoformat(timespec="milliseconds") + "Z"


def tail(
    log: Path, wanted: Filter, count: int | None, *, follow: bool, on_foreign: Callable[[], None]
) -> Iterator[Record]:
    """The last `count` records that `wanted` keeps, oldest first; with `follow`, then each new one for ever."""

    def records(lines: Iterable[bytes]) -> Iterator[Record]:
        for line in lines:
            if record := parse_record(line):
                yield record
            elif line.strip():
                on_foreign()

    with open_all(log) as files:
        ends = [os.fstat(file.fileno()).st_size for file in files]
        if follow:  # A line that is being written belongs to what follows.
            last = next(read_lines_backwards(files[-1], ends[-1]), b"")
            ends[-1] -= 0 if last.endswith(b"\n") else len(last)
        if count is None:
            past = records(line for pair in zip(files, ends, strict=True) for line in _lines_up_to(*pair))
            yield from filter(wanted.keeps, past)
        else:
            pairs = zip(reversed(files), reversed(ends), strict=True)
            past = records(line for pair in pairs for line in read_lines_backwards(*pair))
            yield from reversed(list(islice(filter(wanted.keeps, takewhile(wanted.recent, past)), count)))
        if follow:
            files[-1].seek(ends[-1])
            yield from filter(wanted.keeps, records(_follow(log, files[-1])))


def _lines_up_to(file: BinaryIO, end: int) -> Iterator[bytes]:
    return takewhile(lambda _: file.tell() <= end, read_lines(file))


def _follow(log: Path, file: BinaryIO) -> Iterator[bytes]:
    while True:
        successor = _successor(log, file)  # Before reading, so that the file's last lines are not missed.
        for line in read_lines(file):
            if not line.endswith(b"\n") and successor is None:
                file.seek(-len(line), os.SEEK_CUR)
                break
            yield line
        if successor is None:
            time.sleep(_POLL)
        else:
            file.close()
            file = successor


def _successor(log: Path, file: BinaryIO) -> BinaryIO | None:
    """The file after this one, once this one has been rotated away. Several rotations may have passed."""
    try:
        current = log.open("rb")
        status = os.fstat(file.fileno())
        if os.path.samestat(status, os.fstat(current.fileno())):
            current.close()
            return None
        last = parse_record(next(read_lines_backwards(file, status.st_size), b""))
        for path in rotated_files(log):
            if last and (first_seq_in_name(path) or 0) > last["seq"]:
                current.close()
                return path.open("rb")
        return current
    except FileNotFoundError:
        return None
