"""Finding where a folder and its copy differ from their base: among the entries that inotify names, or by a scan."""

import ctypes
import errno
import fcntl
import os
import select
import stat
import struct
import sys
import termios
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from egressgate.netpolicy.sandbox.workspace.base import COPY, HOST, Base, Listing, folders_in
from egressgate.netpolicy.sandbox.workspace.entry import (
    FOLDER_STAMP,
    SPECIAL_STAMP,
    UNSURE,
    EntryStamp,
    FolderEntry,
    stamp_of,
)
from egressgate.netpolicy.sandbox.workspace.screen import Screen
from egressgate.netpolicy.sandbox.workspace.tree import Tree, join, lineage
from egressgate.proxy.common.state import ADMIN_TOKEN

_EVENT = struct.Struct("iIII")
_CHANGES = 0x2 | 0x4 | 0x8 | 0x40 | 0x80 | 0x100 | 0x200
"""inotify's MODIFY, ATTRIB, CLOSE_WRITE, MOVED_FROM, MOVED_TO, CREATE and DELETE."""
_OVERFLOW, _WATCH_ENDED = 0x4000, 0x8000
_libc = ctypes.CDLL(None, use_errno=True)

MAX_DEPTH, MAX_PATH = 200, 3000
TOO_DEEP = "too deep"


class Watcher[Key]:
    def __init__(self) -> None:
        self._inotify = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._alarm = os.eventfd(0)
        self._keys: dict[int, Key] = {}
        self.is_working = self._inotify >= 0
        """False once the user's allowance of watches has run out. Then only a scan finds a change."""

    def watch(self, folder: int, key: Key) -> None:
        """Report the changes in an open folder under `key`, which replaces any that it had."""
        if not self.is_working:
            return
        watch = _libc.inotify_add_watch(self._inotify, b"/proc/self/fd/%d" % folder, _CHANGES)
        if watch >= 0:
            self._keys[watch] = key
        elif ctypes.get_errno() != errno.EACCES:  # A folder that is locked is reported by its parent once it is not.
            self.is_working = False
            while self._keys:  # The user's editor needs them more.
                _libc.inotify_rm_watch(self._inotify, self._keys.popitem()[0])

    def changes(self) -> Iterator[tuple[Key, str] | None]:
        """Yield the key and the name of each change since the last call, and None if some went unreported."""
        if not self.is_working:
            yield None
            return
        size = int.from_bytes(fcntl.ioctl(self._inotify, termios.FIONREAD, bytes(4)), sys.byteorder)
        data, offset = os.read(self._inotify, size) if size else b"", 0
        while offset < len(data):
            watch, mask, _, length = _EVENT.unpack_from(data, offset)
            offset += _EVENT.size + length
            if mask & _OVERFLOW:
                yield None
            elif mask & _WATCH_ENDED:
                self._keys.pop(watch, None)
            elif length and watch in self._keys:
                yield self._keys[watch], os.fsdecode(data[offset - length : offset].rstrip(b"\0"))

    def wait(self, seconds: float) -> None:
        """Return when there is a change, when the time is up, or once `interrupt` has been called."""
        waiting = select.poll()
        waiting.register(self._alarm, select.POLLIN)
        if self.is_working:
            waiting.register(self._inotify, select.POLLIN)
        waiting.poll(max(seconds, 0) * 1000)

    def interrupt(self) -> None:
        os.eventfd_write(self._alarm, 1)

    def close(self) -> None:
        os.close(self._alarm)
        if self._inotify >= 0:
            os.close(self._inotify)


class Phase(Enum):
    """How far the sandbox has got."""

    STARTING = auto()
    RUNNING = auto()
    ENDED = auto()


class Difference(NamedTuple):
    path: str
    host: EntryStamp | None
    copy: EntryStamp | None

    @property
    def is_git(self) -> bool:
        return self.path.endswith("/.git") or self.path == ".git"


class Scanner:
    """A folder and its copy, with their base."""

    def __init__(self, host: Tree, copy: Tree, base: Base, screen: Screen, warn: Callable[[str], None]) -> None:
        self.host, self.copy, self.base, self.screen, self.warn = host, copy, base, screen, warn
        self.watcher = Watcher[tuple[bool, str]]()
        """Its keys are paths, each with whether it is that of a work tree whose git folder is being watched."""
        self.watched: Collection[int] = ()
        """The sides whose folders are watched as they are listed."""
        self.phase = Phase.STARTING
        self.sealed_at = 0
        """When the copy was last known to match the base, in nanoseconds, if no sandbox has had it since."""

    def watch_the_copy(self) -> None:
        """Watch the folders of a copy that matches the base. To begin sooner would only report our own work."""
        self.watched = (*self.watched, COPY)
        for folder in self.base.folders(COPY):
            self.watcher.watch(self.copy.folder(folder), (False, folder))

    def watch_git(self, descriptor: int, work_tree: str) -> None:
        self.watcher.watch(descriptor, (True, work_tree))

    def scan(self, sides: Collection[int]) -> Iterator[Difference]:
        """Yield every difference on some sides, each folder before what is in it."""
        return self._compare("", None, sides)

    def look_at(self, paths: Iterable[str], sides: Collection[int]) -> Iterator[Difference]:
        """Yield the differences at some paths and below them. One may come more than once."""
        by_folder, paths = defaultdict(list), set(paths)
        for path in paths:
            folder, _, name = path.rpartition("/")
            by_folder[folder].append(name)
        for folder, names in sorted(by_folder.items()):
            if paths.isdisjoint(lineage(folder)):  # A token makes a state folder of the one that it is in.
                yield from self._compare(folder, None if ADMIN_TOKEN in names else names, sides)

    def _compare(self, top: str, names: list[str] | None, sides: Collection[int]) -> Iterator[Difference]:
        pending = [(top, self.screen.left_out.keys().isdisjoint(lineage(top)), True)]
        while pending:
            folder, on_host, in_copy = pending.pop()
            was = self.base.listings(folder)
            if names is not None:
                was = _among(was[HOST], names), _among(was[COPY], names)
            host, copy = was
            if HOST in sides:
                host = self._on_host(folder, names, host) if on_host else {}
            if COPY in sides:
                copy = self._in_copy(folder, names, copy) if in_copy else {}
            inner = folders_in(*was)
            if (host, copy) != was:
                yield from _differences(folder, host, copy, was)
                inner |= folders_in(host, copy)
            for name in inner - {".git"}:
                pending.append((join(folder, name), host.get(name) == FOLDER_STAMP, copy.get(name) == FOLDER_STAMP))
            names = None

    def _on_host(self, folder: str, names: list[str] | None, was: Listing) -> Listing:
        """Return what the sandbox may have of a folder of the user's."""
        try:
            listing = self._list(HOST, folder, names)
            if listing is None or (names is None and not self._may_show(folder, listing)):
                return {}
            if listing == was:
                return was
            descriptor = self.host.folder(folder)
            return {
                name: stamp
                for name, stamp in listing.items()
                if stamp == was.get(name)
                or name == ".git"
                or self._admits(join(folder, name), FolderEntry(descriptor, name))
            }
        except PermissionError:
            self.screen.left_out[folder] = Screen.UNREADABLE
            return {}

    def _may_show(self, folder: str, listing: Listing) -> bool:
        self.screen.left_out.pop(folder, None)  # It may have been unreadable until now.
        return self.screen.visit(folder, self.host.folder(folder), listing)

    def _admits(self, path: str, entry: FolderEntry) -> bool:
        status = entry.status()
        if status is None:
            return False
        if stat.S_ISLNK(status.st_mode):
            self.base.links.add(path)
        elif stat.S_ISDIR(status.st_mode) and _is_too_deep(path):
            self.screen.left_out[path] = TOO_DEEP
            return False
        return self.screen.admits(path, status)

    def _in_copy(self, folder: str, names: list[str] | None, was: Listing) -> Listing:
        if self.sealed_at and was and UNSURE not in was.values():
            status = self.copy.status(folder or ".")
            if status and status.st_ctime_ns < self.sealed_at:  # Nothing has come or gone, as by a cleaner of disks.
                return was
        try:
            listing = self._list(COPY, folder, names) or {}
        except PermissionError:  # What the sandbox has locked is looked at once it has ended.
            if self.phase is Phase.RUNNING:
                return was
            raise
        for name in folders_in(listing):
            if _is_too_deep(join(folder, name)):
                listing[name] = SPECIAL_STAMP
                self.warn(f"What is more than {MAX_DEPTH} folders or {MAX_PATH:,} bytes deep does not come out.")
            elif self.phase is Phase.ENDED:
                self.copy.entry(join(folder, name)).unlock()
        return listing

    def _list(self, side: int, folder: str, names: list[str] | None) -> Listing | None:
        """Return the stamps of some entries of a folder, or of all, or None if it is not there."""
        tree = self.copy if side == COPY else self.host
        descriptor = tree.find_folder(folder)
        if descriptor is None:
            return None
        if names is not None:
            stamps = {name: stamp_of(tree.status(join(folder, name))) for name in names}
            return {name: stamp for name, stamp in stamps.items() if stamp is not None}
        if side in self.watched:
            self.watcher.watch(descriptor, (False, folder))
        return tree.listing(folder)


def _differences(folder: str, host: Listing, copy: Listing, was: tuple[Listing, Listing]) -> Iterator[Difference]:
    for name in host | copy | was[HOST] | was[COPY]:
        if host.get(name) != was[HOST].get(name) or copy.get(name) != was[COPY].get(name):
            yield Difference(join(folder, name), host.get(name), copy.get(name))


def _among(listing: Listing, names: list[str]) -> Listing:
    return {name: listing[name] for name in names if name in listing}


def _is_too_deep(folder: str) -> bool:
    return folder.count("/") >= MAX_DEPTH or len(os.fsencode(folder)) > MAX_PATH
