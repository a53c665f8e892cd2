"""One proxy for each state folder.

The lock is on the folder itself, so taking it touches no file there, and there is no lock file to delete or to copy.
"""

import fcntl
import os
import threading
from pathlib import Path

from egressgate.proxy.common.errors import SetupError

_MOUNTS = Path("/proc/self/mountinfo")


class FolderInUse(SetupError):
    """Another proxy holds the state folder."""


class StateLock:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._descriptor: int | None = None
        self._mutex = threading.Lock()
        self._mounted_from = _mount_source(folder)
        self.hold()

    def hold(self) -> None:
        """Lock the folder that a restart would use, even if it has been replaced. Raise `SetupError` if that fails."""
        with self._mutex:
            try:
                if self._descriptor is None or not os.path.samestat(os.fstat(self._descriptor), self._folder.stat()):
                    self._acquire()
                source = _mount_source(self._folder)
            except BlockingIOError:
                raise FolderInUse(
                    f"Another proxy is using the state folder {self._folder}. Stop it, or give another --state-dir."
                ) from None
            except OSError as error:
                raise SetupError(f"Cannot use the state folder {self._folder}: {error.strerror}.") from None
        if source != self._mounted_from:  # A mount follows the old folder, and the new one is out of reach.
            raise SetupError(
                "The state folder was moved or replaced on the host. Put it back, or restart the proxy's container."
            )

    def _acquire(self) -> None:
        descriptor = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(descriptor)
            raise
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = descriptor


def is_locked(folder: Path, against: int = fcntl.LOCK_SH) -> bool:
    """Return whether a proxy is using the folder. With `against=LOCK_EX`, a shared lock counts too."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return False
    try:
        fcntl.flock(descriptor, against | fcntl.LOCK_NB)
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A child that was forked meanwhile has the descriptor too.
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(descriptor)
    return False


def _mount_source(folder: Path) -> bytes | None:
    """If the folder is a mount, as in a container, return the path that its source has at this moment."""
    if not folder.is_mount():
        return None
    mounts = map(bytes.split, _MOUNTS.read_bytes().splitlines())
    return {target: source for _, _, _, source, target, *_ in mounts}.get(bytes(folder.resolve()))
