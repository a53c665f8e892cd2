"""Reading the JSON documents of a list, which is a file, an archive or a folder of those. Everything here blocks.

Nothing is unpacked to the disk, and every size is checked before that many bytes are read.
"""

import gzip
import io
import math
import os
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from egressgate.proxy.common.paths import stamp
from egressgate.proxy.common.units import format_size

MAX_DOCUMENT = 256 * 2**20
MAX_TOTAL = 2 * 2**30
"""The bytes of a whole list, once they are unpacked."""
MAX_FILES = 1_000_000
MAX_LINKS = 1000
"""The proxy follows each link in a folder every second, to keep sandboxes from what it leads to."""
_MAX_HEADER = 64 * 2**20
"""The bytes of a zip's table of contents, or of one header in a tar archive."""
_JSON = (".json", ".jsonl", ".ndjson")
_ARCHIVES = (".zip", ".tar", ".tgz", ".gz")
_DAMAGE = (
    *(zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error),
    *(EOFError, NotImplementedError, OverflowError, RecursionError, ValueError),
)
_DAMAGED = "is a damaged archive, or is only partly written"


class BadList(Exception):
    """A list cannot be read. The text goes on from the list's name, and has no name or content from inside it."""


class ListSurvey(Struct, frozen=True):
    stamp: int
    """It changes when any file of the list does."""
    links: list[str]
    """The symbolic links among a folder's files, which may lead out of it."""


def survey(path: Path) -> ListSurvey:
    mark, links = hash(stamp(path)), []
    try:
        for entry in _walk(path) if path.is_dir() else ():
            mark = hash((mark, entry.path, stamp(Path(entry.path))))
            if entry.is_symlink():
                links.append(entry.path)
    except (OSError, BadList):
        pass  # Reading the list meets the same error.
    return ListSurvey(mark, links)


def _walk(folder: Path) -> Iterator[os.DirEntry[str]]:
    """Yield the folders under a folder, and the files that may hold records, in a fixed order."""
    pending, count = [str(folder)], 0
    while pending:
        with os.scandir(pending.pop()) as found:
            entries = sorted((entry for entry in found if not _is_hidden(entry.name)), key=lambda entry: entry.name)
        count += len(entries)
        _require_few(count)
        yield from (entry for entry in entries if entry.name.lower().endswith(_JSON + _ARCHIVES) or entry.is_dir())
        pending += (entry.path for entry in reversed(entries) if entry.is_dir(follow_symlinks=False))


def _is_hidden(name: str) -> bool:
    """Git, editors, macOS and Kubernetes all keep files of their own under such names."""
    return name.startswith(".") and name not in (".", "..")


def _require_few(files: int) -> None:
    if files > MAX_FILES:
        raise BadList(f"takes the list past {MAX_FILES:,} files and folders")


class _Headers:
    """A file, as an archive's library sees it. Those read a header whole, whatever size the archive claims for it."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._file, self.seek, self.tell, self.seekable = file, file.seek, file.tell, file.seekable
        self.left: float = _MAX_HEADER

    def read(self, size: int = -1) -> bytes:
        self.left -= max(size, 0)
        if self.left < 0:
            raise BadList(f"has a table of contents or a header of more than {format_size(_MAX_HEADER)}")
        return self._file.read(size)


class ListReader:
    """One reading of a list."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._files = self._size = 0
        self.place = ""
        """The file in the folder or the archive that is being read, for an error's message."""

    def documents(self) -> Iterator[bytes]:
        try:
            if self._path.is_dir():
                yield from self._in_folder()
            else:
                yield from self._in_file(str(self._path))
        except _DAMAGE:
            raise BadList(_DAMAGED) from None
        except FileNotFoundError:
            raise BadList("does not exist") from None
        except OSError as error:
            raise BadList(f"cannot be read ({error.strerror})") from None

    def _in_folder(self) -> Iterator[bytes]:
        links = 0
        for entry in _walk(self._path):
            links += entry.is_symlink()
            if links > MAX_LINKS:
                raise BadList(f"has more than {MAX_LINKS:,} symbolic links in it")
            self.place = entry.path.removeprefix(f"{self._path}/")
            if not entry.is_dir():
                yield from self._in_file(entry.path)
                self.place = ""
            elif entry.is_symlink():
                raise BadList("is a link to a folder, which must be named in `advisories` by itself")

    def _in_file(self, path: str) -> Iterator[bytes]:
        status = os.stat(path)  # noqa: PTH116 - Making a Path takes as long as reading a record.
        if not stat.S_ISREG(status.st_mode):  # Opening a named pipe would wait for ever.
            raise BadList("is not a file or a folder")
        if not status.st_size:  # The same goes for reading some of the kernel's files, which have no size.
            yield b""
            return
        with open(path, "rb") as file:  # noqa: PTH123
            start = file.peek(512)
            if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
                yield from self._in_zip(file)
            elif start.startswith(b"\x1f\x8b"):
                with gzip.open(file) as unpacked:
                    yield from self._in_stream(unpacked, None)
            else:
                yield from self._in_stream(file, status.st_size)

    def _in_stream(self, file: io.BufferedIOBase, size: int | None) -> Iterator[bytes]:
        start = file.read(512)
        file.seek(0)
        if start[257:265] in (tarfile.POSIX_MAGIC, tarfile.GNU_MAGIC):
            yield from self._in_tar(file)
        elif size is None:
            data = file.read(MAX_DOCUMENT + 1)
            self._count(len(data))
            yield data
        else:
            self._count(size)
            yield file.read(size)

    def _in_zip(self, file: io.BufferedIOBase) -> Iterator[bytes]:
        headers, outer = _Headers(file), self.place
        with zipfile.ZipFile(headers) as archive:
            headers.left = math.inf
            members = [each for each in archive.infolist() if self._wants(each.filename, each.file_size)]
            for member in members:
                self.place = f"{outer}/{member.filename}".lstrip("/")
                # With the other methods, the library unpacks all that there is, and not only what is asked for.
                if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise BadList("is encrypted, or is compressed with another method than deflate")
                with archive.open(member) as opened:
                    yield opened.read(member.file_size + 1)

    def _in_tar(self, file: io.BufferedIOBase) -> Iterator[bytes]:
        headers, outer = _Headers(file), self.place
        with tarfile.TarFile(fileobj=headers) as archive:  # type: ignore[arg-type]
            while member := archive.next():
                headers.left = _MAX_HEADER
                archive.members.clear()  # type: ignore[attr-defined]
                self._size += member.offset_data - member.offset
                if self._wants(member.name, member.size) and member.isreg():
                    self.place = f"{outer}/{member.name}".lstrip("/")
                    file.seek(member.offset_data)
                    yield file.read(member.size)
                self.place = outer
        # The library takes a cut or a bad header for the end. A true end is followed by zeros.
        if set(file.read(2**20)) != {0}:
            raise BadList(_DAMAGED)

    def _wants(self, name: str, size: int) -> bool:
        """Count a member of an archive, and return whether it is to be read."""
        is_shown = not any(map(_is_hidden, name.split("/")))
        self._count(size)
        if is_shown and name.lower().endswith(_ARCHIVES):
            raise BadList("has another archive in it, and must be unpacked first")
        return is_shown and name.lower().endswith(_JSON)

    def _count(self, size: int) -> None:
        self._files, self._size = self._files + 1, self._size + size
        _require_few(self._files)
        if not 0 <= size <= MAX_DOCUMENT:
            raise BadList(f"has more than {format_size(MAX_DOCUMENT)} in one file, and must be split into several")
        if self._size > MAX_TOTAL:
            raise BadList(f"takes the list past {format_size(MAX_TOTAL)}, once it is unpacked")
