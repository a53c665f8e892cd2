"""A small file system that really fills: a tmpfs in a mount namespace that ends with the process that holds it."""

import errno
import subprocess
from pathlib import Path

import pytest

from tests.lab.needs import need_programs, need_root, unavailable
from tests.lab.waiting import PATIENCE

_MEBIBYTES = 32
_HOLD = f'mount -t tmpfs -o size={_MEBIBYTES}m soak "$0" && echo mounted && read -r _'


class SmallDisk:
    def __init__(self, mount_point):
        need_root()
        need_programs("unshare", "mount")
        mount_point.mkdir()
        command = ["unshare", "--mount", "--propagation=private", "sh", "-c", _HOLD, mount_point]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not self._holder.stdout.readline():
            self.close()
            unavailable("cannot mount a tmpfs in a mount namespace")
        self.path = Path(f"/proc/{self._holder.pid}/root{mount_point}")
        self._ballast = self.path / "ballast"

    def fill(self):
        with pytest.raises(OSError, check=lambda error: error.errno == errno.ENOSPC):
            self._ballast.write_bytes(bytes((_MEBIBYTES + 1) * 2**20))

    def free(self):
        self._ballast.unlink()

    def close(self):
        self._holder.communicate(timeout=PATIENCE)
