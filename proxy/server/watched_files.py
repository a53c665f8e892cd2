"""Files that are read again when they change, but never while they are being written.

Half a policy may be a valid one that lacks its denies. So a version of a file counts as settled only once it has stayed
the same for a moment. Files are polled, not watched with inotify: `stat` sees through renames, swapped symbolic links,
bind mounts and network file systems alike. Everything here blocks, and so runs in a thread.
"""

import time
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from egressgate.proxy.common.errors import SHORTAGES
from egressgate.proxy.common.paths import Stamp, stamp
from egressgate.proxy.policy.load.files import ON_DISK, Files

_QUIET = 0.25
"""Seconds for which a file must stay the same."""
_TIMEOUT = 0.4
"""Seconds for which a change waits for other files to settle, in case they are saved together."""
_RESTLESS = 2.0


class Unsettled(Exception):
    """A load came upon a file that is new, and so may be half written."""


class _Version(Struct, frozen=True):
    stamp: Stamp
    content: bytes = b""
    error: tuple[int | None, str | None] | None = None


class _File:
    def __init__(self, path: Path, max_size: int) -> None:
        self._path, self._max_size = path, max_size
        self.latest = self._read()
        self.settled: _Version | None = None
        self._changed_at = self.unsettled_since = time.monotonic()

    def poll(self) -> None:
        was_starved = self.latest.error and self.latest.error[0] in SHORTAGES
        if (was_starved or stamp(self._path) != self.latest.stamp) and (version := self._read()) != self.latest:
            if self.settled is self.latest:
                self.unsettled_since = time.monotonic()
            self.latest, self._changed_at = version, time.monotonic()
        elif time.monotonic() - self._changed_at >= _QUIET:
            self.settled = self.latest
        if self.settled is None and time.monotonic() - self.unsettled_since > _QUIET + _TIMEOUT:
            self.settled = _Version(self.latest.stamp, error=(None, "it keeps changing"))  # The others wait no longer.

    def _read(self) -> _Version:
        before = stamp(self._path)  # If the file changes from here on, the next poll sees that.
        try:
            return _Version(before, ON_DISK.read(self._path, self._max_size + 1))
        except OSError as error:
            return _Version(before, error=(error.errno, error.strerror))


class WatchedFiles(Files):
    """The files that a loader has read. It gets the settled version of each, however long it takes."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._files: dict[Path, _File] = {}
        self._loaded: dict[Path, _Version | None] = {}
        self._due_since: float | None = None
        self._at_once = self._must_load = False
        self._identities: dict[Path, str] = {}
        self._condition: Callable[[], bool] | None = None
        self.paths: tuple[Path, ...] = ()
        """Those of the last load, whether or not it succeeded."""

    def poll(self) -> bool:
        """Look at every file, and return whether it is time to load them again."""
        for file in self._files.values():
            file.poll()
        if self._condition and self._condition():
            self.load_again()
        is_loaded = all(file.settled is self._loaded.get(path) for path, file in self._files.items())
        if is_loaded and not self._must_load:
            self._due_since = None
            return False
        self._due_since = self._due_since or time.monotonic()
        all_settled = all(file.settled is file.latest for file in self._files.values())
        return all_settled or time.monotonic() - self._due_since > _TIMEOUT

    def load_again(self) -> None:
        """Make a load due, although no file has changed. Any thread may call this."""
        self._must_load = True

    def load_again_when(self, condition: Callable[[], bool]) -> None:
        """Make a load due once the condition holds. The next load forgets the condition."""
        self._condition = condition

    def restless(self) -> list[Path]:
        """Return the files that have been changing for a while with no pause."""
        since = time.monotonic() - _RESTLESS
        unsettled = ((path, file) for path, file in self._files.items() if file.settled is not file.latest)
        return [path for path, file in unsettled if file.unsettled_since < since]

    def load[T](self, loader: Callable[["WatchedFiles"], T], *, at_once: bool) -> T:
        """Call the loader. With `at_once`, every file counts as settled as it is."""
        self._loaded, self._due_since, self._at_once, self._must_load = {}, None, at_once, False
        self._identities, self._condition = {}, None
        try:
            return loader(self)
        finally:
            self._files = {path: self._files[path] for path in self._loaded}
            self.paths = tuple(self._files)
            self.require_settled()

    def require_settled(self) -> None:
        """Raise `Unsettled` if the load under way has read a file that may be half written."""
        if None in self._loaded.values():
            raise Unsettled

    def watch(self, path: Path) -> None:
        if path not in self._loaded:
            file = self._files[path] = self._files.get(path) or _File(path, self._max_size)
            if self._at_once:
                file.settled = file.latest
            self._loaded[path] = file.settled

    def identity(self, path: Path) -> str:
        """Give one answer throughout a load, as `read` does."""
        if path not in self._identities:
            self._identities[path] = super().identity(path)
        return self._identities[path]

    def read(self, path: Path, most: int) -> bytes:
        self.watch(path)
        version = self._loaded[path] or self._files[path].latest
        if version.error:
            raise OSError(*version.error)
        return version.content[:most]
