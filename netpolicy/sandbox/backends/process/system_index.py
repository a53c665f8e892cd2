"""Finding the few entries of the system's folders that need a closer look, without looking at every file each time.

Examining half a million files takes seconds, so what was found in each folder is kept, in the user's XDG state folder,
which no sandbox can write. A folder is listed again once its change time moves, which any new name in it causes. A
file's own chmod does not move that time, so /etc and the top of every other tree are always listed, and the rest daily.
"""

import fcntl
import math
import os
import stat
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.state import write_public
from egressgate.proxy.common.trust import users_state_folder
from egressgate.proxy.common.version import __version__

_MAX_AGE = 86400
_ALWAYS_LISTED = 10_000
"""The entries that are examined at every start in each of the system's folders. Its subfolders have equal shares."""
_SETTLED = 2 * 10**9
"""A change time more recent than this, in nanoseconds, might not move at the next change."""
_OPEN = stat.S_IROTH | stat.S_IXOTH


class _Listing(Struct, array_like=True, gc=False):
    changed: int
    size: int
    folders: tuple[bytes, ...]
    suspects: tuple[bytes, ...]


class _Index(Struct):
    version: str
    made: float
    listings: dict[bytes, _Listing]


def suspects(roots: Sequence[Path], is_suspect_name: Callable[[str], bool]) -> list[Path]:
    """Return what is in these folders and is closed to other users, cannot be listed, or has a suspect name.

    Nothing inside a closed folder is returned, and no link is followed.
    """
    with ExitStack() as stack:
        if (index := _load()) is None:
            with suppress(OSError):  # Sandboxes that start together wait for one to do the work.
                _file().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                fcntl.flock(stack.enter_context(_file().with_suffix(".lock").open("ab")), fcntl.LOCK_EX)
            index = _load() or _Index(__version__, time.time(), {})
        walk = _Walk(index.listings, is_suspect_name)
        for root in roots:
            walk.through(bytes(root), is_always_listed=root == Path("/etc"))
        if walk.has_news:
            with suppress(SetupError):  # Without the file, the next start is only slower.
                write_public(_file(), msgspec.msgpack.encode(index))
    return [Path(os.fsdecode(path)) for path in walk.found]


class _Walk:
    def __init__(self, listings: dict[bytes, _Listing], is_suspect_name: Callable[[str], bool]) -> None:
        self._listings, self._is_suspect_name = listings, is_suspect_name
        self.found: list[bytes] = []
        self.has_news = False

    def through(self, root: bytes, *, is_always_listed: bool) -> None:
        trees = self._visit(root, math.inf)[1]
        for tree in trees:
            share, pending = math.inf if is_always_listed else _ALWAYS_LISTED / len(trees), deque([tree])
            while pending:
                spent, folders = self._visit(pending.popleft(), share)
                share -= spent
                pending += folders

    def _visit(self, folder: bytes, share: float) -> tuple[int, Sequence[bytes]]:
        """Note a folder's suspects. Return how much of the share that took, and its subfolders."""
        spent, listing = 0, self._listings.get(folder)
        try:
            status = os.lstat(folder)
            if status.st_mode & _OPEN != _OPEN or not stat.S_ISDIR(status.st_mode):
                raise PermissionError
            if listing is None or listing.changed != status.st_ctime_ns or 0 < listing.size <= share:
                known, listing = listing, self._list(folder, status.st_ctime_ns)
                self._listings[folder] = listing
                self.has_news |= listing != known
                spent = listing.size if listing.size <= share else 0
        except FileNotFoundError:
            return 0, ()
        except OSError:
            self.found.append(folder)
            return 0, ()
        if listing.suspects:
            self.found += [folder + name for name in listing.suspects]
        return spent, listing.folders and [folder + name for name in listing.folders]

    def _list(self, folder: bytes, changed: int) -> _Listing:
        is_settled = time.time_ns() - changed > _SETTLED
        path, folders, suspects = os.fsdecode(folder), [], []
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)  # Then the kernel walks no whole path for each file.
        try:
            entries = list(os.scandir(descriptor))
            for entry in entries:
                if entry.is_symlink():
                    continue
                if self._is_suspect_name(f"{path}/{entry.name}") or not (entry.is_dir() or _is_public(entry)):
                    suspects.append(b"/" + os.fsencode(entry.name))
                if entry.is_dir():
                    folders.append(b"/" + os.fsencode(entry.name))
        finally:
            os.close(descriptor)
        return _Listing(changed if is_settled else 0, len(entries), tuple(folders), tuple(suspects))


def _is_public(entry: os.DirEntry[str]) -> bool:
    try:
        return bool(entry.stat().st_mode & stat.S_IROTH)
    except FileNotFoundError:
        return True


def _load() -> _Index | None:
    with suppress(OSError, msgspec.DecodeError):
        index = msgspec.msgpack.decode(_file().read_bytes(), type=_Index)
        if index.version == __version__ and 0 <= time.time() - index.made < _MAX_AGE:
            return index
    return None


def _file() -> Path:
    return users_state_folder() / "system-index"
