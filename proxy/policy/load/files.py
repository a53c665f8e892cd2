"""Reading a policy's files."""

import os
import stat
from pathlib import Path

MAX_SIZE = 16 * 2**20
MAX_VALUES = 2_000_000


class Files:
    """Reads files from disk. A subclass may read them from elsewhere, such as a git commit."""

    def identity(self, path: Path) -> str:
        """Return a value that is the same for any two paths to one file."""
        return os.path.realpath(path)

    def read(self, path: Path, max_bytes: int) -> bytes:
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a named pipe would wait for ever.
            raise OSError(0, "it is not a file")
        with path.open("rb") as file:
            return file.read(max_bytes)


ON_DISK = Files()


class Edited(Files):
    """The files on disk, with one as it is about to be saved."""

    def __init__(self, path: Path, data: bytes) -> None:
        self._path, self._data = self.identity(path), data

    def read(self, path: Path, max_bytes: int) -> bytes:
        return self._data[:max_bytes] if self.identity(path) == self._path else super().read(path, max_bytes)
