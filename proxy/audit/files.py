"""The files of one log: `audit.jsonl`, and before it `audit.jsonl.N`, where N is the `seq` it starts with."""

import codecs
import glob
import io
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from egressgate.proxy.audit.chain import MAX_LINE, Record, parse_record
from egressgate.proxy.common.errors import SetupError

_ROTATED = re.compile(r"\.([0-9]{12,})")
_ATTEMPTS = 100

_BLOCK = 2**19
_FINGERPRINT = 2**12
_MAX_CACHED = 2**16
_TIME = re.compile(rb'time": *"([^"]*)')

_newest: dict[tuple[int, int], bytes] = {}
"""Each block's newest time, by its offset and the hash of its last bytes, whose seal covers all that came before."""


def rotated_name(log: Path, first_seq: int) -> Path:
    return log.with_name(f"{log.name}.{first_seq:012d}")


def first_seq_in_name(path: Path) -> int | None:
    match = _ROTATED.fullmatch(path.suffix)
    return int(match[1]) if match else None


def rotated_files(log: Path) -> list[Path]:
    """Return the log's rotated files, oldest first."""
    paths = log.parent.glob(f"{glob.escape(log.name)}.*")
    return sorted(path for path in paths if path.stem == log.name and first_seq_in_name(path) is not None)


def size_of(log: Path) -> int:
    """Return how many bytes the log and its rotated files hold."""
    size = 0
    for path in (*rotated_files(log), log):
        with suppress(FileNotFoundError):
            size += path.stat().st_size
    return size


@contextmanager
def open_all(log: Path) -> Iterator[list[BinaryIO]]:
    """Open every file of a log, oldest first, as they were at one moment, even if the proxy is rotating them."""
    for _ in range(_ATTEMPTS):
        with ExitStack() as stack:
            older = rotated_files(log)
            files = [stack.enter_context(file) for path in (*older, log) if (file := _open(path))]
            if rotated_files(log) != older:
                continue
            if not files:
                raise SetupError(f"There is no audit log at {log}. Give its path, or run this where the proxy runs.")
            yield files
            return
    raise SetupError(f"{log} is rotated too often to be read. Raise --audit-max-size.")


def _open(path: Path) -> BinaryIO | None:
    try:
        file = path.open("rb")
        mark = os.pread(file.fileno(), 2, 0)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}. The log must be a regular file.") from None
    if mark in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        file.close()
        raise SetupError(f"{path} was saved as UTF-16. Use the original, or convert it to UTF-8.")
    return file


def by_first_seq(files: Iterable[BinaryIO]) -> dict[int, BinaryIO]:
    """Name the files by the `seq` of their first records, which a rotation does not change. Leave out empty ones."""
    return {first["seq"]: file for file in files if (first := first_record(file))}


def first_record(file: BinaryIO) -> Record | None:
    """Return the file's first whole record, and leave the file at its start."""
    file.seek(0)
    first = _first_whole(read_lines(file))
    file.seek(0)
    return first


def last_record(file: BinaryIO) -> Record | None:
    return _first_whole(read_lines_backwards(file, os.fstat(file.fileno()).st_size))


def _first_whole(lines: Iterable[bytes]) -> Record | None:
    return next(filter(None, (parse_record(line) for line in lines if line.endswith(b"\n"))), None)


def read_lines(file: BinaryIO) -> Iterator[bytes]:
    """Yield the lines with their line ends. One that is longer than any record comes in pieces, to bound memory."""
    return iter(lambda: file.readline(MAX_LINE), b"")


def read_lines_backwards(file: BinaryIO, end: int) -> Iterator[bytes]:
    """Yield the lines before the offset `end`, last first, with their line ends."""
    rest = b""
    while end > 0:
        start = max(end - 2**16, 0)
        data = os.pread(file.fileno(), end - start, start) + rest
        end = start
        rest, *lines = re.findall(rb"[^\n]*\n|[^\n]+", data) or [b""]
        yield from reversed(lines)
        if len(rest) > MAX_LINE:
            yield rest
            rest = b""
    if rest:
        yield rest


def lines_since(file: BinaryIO, end: int, since: str, *, backwards: bool = False) -> Iterator[bytes]:
    """Yield the lines before the offset `end`. Some of those that are dated before `since` are left out.

    A clock can be set back, so no record's time says anything about its neighbours. Each block is searched once for
    its newest time, which is far cheaper than parsing it. A log only grows, so the process remembers the answer.
    """
    step = -1 if backwards else 1
    for start in range(0, end, _BLOCK)[::step]:
        if not since or start + _BLOCK + MAX_LINE > end or _newest_time(file, start, end) >= since.encode():
            yield from io.BytesIO(_read_block(file, start, end)).readlines()[::step]


def _newest_time(file: BinaryIO, start: int, end: int) -> bytes:
    key = (start, hash(os.pread(file.fileno(), _FINGERPRINT, start + _BLOCK - _FINGERPRINT)))
    if (newest := _newest.get(key)) is None:
        if len(_newest) >= _MAX_CACHED:
            _newest.clear()
        newest = _newest[key] = max(_TIME.findall(_read_block(file, start, end)), default=b"")[:32]
    return newest


def _read_block(file: BinaryIO, start: int, end: int) -> bytes:
    """Return the lines that begin in this block. One that is longer than any record is cut short."""
    file.seek(max(start - 1, 0))
    if start:
        file.readline(_BLOCK + 1)
    data = file.read(max(min(start + _BLOCK, end) - file.tell(), 0))
    return data + file.readline(min(MAX_LINE, end - file.tell())) if data and not data.endswith(b"\n") else data
