"""Reading a policy's files."""

import errno
import os
import stat
from pathlib import Path

MAX_SIZE = 16 * 2**20
MAX_VALUES = 2_000_000
SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
"""These errors mean that the machine is short of something, so a later try may succeed."""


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
