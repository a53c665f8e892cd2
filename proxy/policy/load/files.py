"""Where a policy's files come from."""

import errno
import os
import stat
from pathlib import Path

SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
"""The errors that say nothing of the file, and may pass."""


class Files:
    """Those on disk."""

    def identity(self, path: Path) -> str:
        """The same for two paths to one file."""
        return os.path.realpath(path)

    def read(self, path: Path, most: int) -> bytes:
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a named pipe would wait for ever.
            raise OSError(0, "it is not a file")
        with path.open("rb") as file:
            return file.read(most)


ON_DISK = Files()
