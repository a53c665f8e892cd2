"""The files of one log: `audit.jsonl`, and before it `audit.jsonl.N`, where N is the `seq` it starts with."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from proxy.audit.chain import MAX_LINE
from proxy.errors import SetupError

_ROTATED = re.compile(r"\.([0-9]{12,})")


def rotated_name(log: Path, first_seq: int) -> Path:
    return log.with_name(f"{log.name}.{first_seq:012d}")


def first_seq_in_name(path: Path) -> int | None:
    match = _ROTATED.fullmatch(path.suffix)
    return int(match[1]) if match else None


def rotated_files(log: Path) -> list[Path]:
    """Oldest first."""
    paths = log.parent.glob(f"{glob.escape(log.name)}.*")
    return sorted(path for path in paths if path.stem == log.name and first_seq_in_name(path) is not None)


@contextmanager
def open_all(log: Path) -> Iterator[list[BinaryIO]]:
    """Every file of a log, oldest first, opened together so that a rotation meanwhile loses nothing."""
    with ExitStack() as stack:
        files: list[BinaryIO] = []
        try:
            # The current file first: if it is rotated now, it turns up again below and ends the list.
            with suppress(FileNotFoundError):
                files.append(stack.enter_context(log.open("rb")))
            current = files[:]
            for path in rotated_files(log):
                with suppress(FileNotFoundError):
                    file = stack.enter_context(path.open("rb"))
                    if current and os.path.sameopenfile(file.fileno(), current[0].fileno()):
                        break
                    files.insert(len(files) - len(current), file)
        except OSError as error:
            raise SetupError(f"Cannot read {error.filename}: {error.strerror}.") from None
        if not files:
            raise SetupError(f"There is no audit log at {log}. Give its path, or run this where the proxy runs.")
        if files[0].peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff"):  # type: ignore[attr-defined]
            raise SetupError(f"{files[0].name} was saved as UTF-16. Use the original, or convert it to UTF-8.")
        yield files


def read_lines(file: BinaryIO) -> Iterator[bytes]:
    """Lines with their ends. One that is longer than any record comes in pieces, so memory stays bounded."""
    return iter(lambda: file.readline(MAX_LINE), b"")


def read_lines_backwards(file: BinaryIO, end: int) -> Iterator[bytes]:
    """The lines before the offset `end`, last first, with their ends."""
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
