"""Reading and changing a folder that someone else is writing at the same time.

Every step starts from an open folder and follows no link, so nothing here can be led out of the tree. An entry is
replaced in one step, and what was there is looked at afterwards, since a look before the step could miss a save.
"""

import ctypes
import errno
import fcntl
import hashlib
import io
import os
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from egressgate.netpolicy.docker.users import User

type Stamp = int
"""A number that changes whenever a file or a link does. It covers the ctime, which no program can set."""
type Version = str
"""What an entry holds: its mode in octal and the SHA-256 of its content, or one of the two constants."""

FOLDER_STAMP, UNSURE = 0, 1
NOTHING, FOLDER = "", "folder"

_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_NOREPLACE, _EXCHANGE = 1, 2
_WORKING_FOLDER = -100
_FICLONE = 0x40049409
_CLOCK_TICK = 12_000_000
"""Nanoseconds. Two writes within one tick of the kernel's clock may leave a file with the same times."""
_LARGE = 2**20
_libc = ctypes.CDLL(None, use_errno=True)


def stamp_of(status: os.stat_result | None) -> Stamp | None:
    """Return None for what is never copied: a socket, a pipe or a device."""
    if status and (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
        return hash((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return FOLDER_STAMP if status and stat.S_ISDIR(status.st_mode) else None


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder and name else folder or name


def lineage(path: str) -> Iterator[str]:
    """Yield the folders that lead to a path, from the top one down, and then the path."""
    at = 0
    while at := path.find("/", at) + 1:
        yield path[: at - 1]
    yield path


def is_within(path: str, folder: str) -> bool:
    return not folder or path == folder or path.startswith(f"{folder}/")


class Entry(NamedTuple):
    """A name in an open folder. Nothing need be there."""

    folder: int
    name: str

    def status(self) -> os.stat_result | None:
        try:
            return os.lstat(self.name, dir_fd=self.folder)
        except FileNotFoundError:
            return None

    def open(self) -> io.FileIO:
        descriptor = os.open(self.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=self.folder)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise FileNotFoundError(errno.ENOENT, "Not a regular file", self.name)
        return io.FileIO(descriptor)

    def read(self, limit: int = 2**20) -> bytes:
        """Return the start of a regular file, or nothing if there is none that can be read."""
        with suppress(OSError), self.open() as file:
            return file.read(min(limit, os.fstat(file.fileno()).st_size))
        return b""

    def link(self) -> str:
        return os.readlink(self.name, dir_fd=self.folder)

    def version(self) -> Version:
        if (status := self.status()) is None or stat.S_ISDIR(status.st_mode):
            return FOLDER if status else NOTHING
        if not stat.S_ISREG(status.st_mode):
            target = os.fsencode(self.link()) if stat.S_ISLNK(status.st_mode) else b""
            return f"{stat.S_IFMT(status.st_mode):o}:{hashlib.sha256(target).hexdigest()}"
        with self.open() as file:
            return f"{status.st_mode:o}:{hashlib.file_digest(file, 'sha256').hexdigest()}"

    def is_full_folder(self) -> bool:
        try:
            descriptor = os.open(self.name, _OPEN_FOLDER, dir_fd=self.folder)
        except OSError as error:
            return error.errno not in _ABSENT
        try:
            with os.scandir(descriptor) as entries:
                return any(entries)
        finally:
            os.close(descriptor)

    def copy_to(self, target: "Entry", owner: User | None, *, mask: int = 0o777, durable: bool = False) -> Stamp:
        """Make `target` a copy, and return the stamp of what was read. A folder is copied without its entries.

        A `durable` file appears only once it is whole and on the disk.
        """
        status = os.lstat(self.name, dir_fd=self.folder)
        if 0 <= (age := time.time_ns() - status.st_ctime_ns) < _CLOCK_TICK and not stat.S_ISDIR(status.st_mode):
            time.sleep((_CLOCK_TICK - age) / 1e9)
        if stat.S_ISDIR(status.st_mode):
            os.mkdir(target.name, status.st_mode & mask | 0o700, dir_fd=target.folder)
        elif stat.S_ISLNK(status.st_mode):
            os.symlink(self.link(), target.name, dir_fd=target.folder)
        else:
            self._copy_file(target, status, status.st_mode & mask | 0o400, durable)
        target.give_to(owner)
        stamp = stamp_of(status)
        return stamp if stamp is not None and stamp == stamp_of(self.status()) else UNSURE

    def give_to(self, owner: User | None) -> None:
        if owner:
            os.chown(self.name, *owner, dir_fd=self.folder, follow_symlinks=False)

    def trade(self, slot: "Entry", seen: os.stat_result | None) -> Stamp | None:
        """Swap this entry with `slot`, which is private, and return the stamp of what is now here.

        Raise `FileExistsError` if this is no longer as it was `seen`, or is a folder that holds anything.
        """
        if self.is_full_folder():
            raise FileExistsError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), self.name)
        try:
            return self._swap(slot, seen)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
        beside, kept = self.stand_ins(slot)
        try:
            for source, target in ((self, kept), (slot, beside)):
                if status := source.status():
                    source.copy_to(target, owner_of(status), durable=True)
            stamp = self._swap(beside, seen)
            slot.remove()
            kept.move_to(slot)
            return stamp
        finally:
            beside.remove()
            kept.remove()

    def stand_ins(self, slot: "Entry") -> tuple["Entry", "Entry"]:
        """Return where a trade between two file systems puts its copies: one beside this, and one beside the slot."""
        return Entry(self.folder, f".egressgate-{slot.name}"), Entry(slot.folder, f"{slot.name}.kept")

    def move_to(self, target: "Entry") -> None:
        with suppress(FileNotFoundError):
            os.rename(self.name, target.name, src_dir_fd=self.folder, dst_dir_fd=target.folder)

    def remove(self) -> None:
        """Remove whatever is here, with all that it holds."""
        if (status := self.status()) and stat.S_ISDIR(status.st_mode):
            self.unlock()
            shutil.rmtree(self.name, dir_fd=self.folder)
        elif status:
            os.unlink(self.name, dir_fd=self.folder)

    def unlock(self) -> None:
        """Give the owner the use of everything here. Only for a tree that nothing else is changing."""
        pending = [(os.dup(self.folder), [self.name])]
        while pending:
            folder, names = pending[-1]
            if not names:
                os.close(pending.pop()[0])
                continue
            mode = os.lstat(name := names.pop(), dir_fd=folder).st_mode
            needed = 0o700 if stat.S_ISDIR(mode) else 0o400
            if mode & needed != needed:
                os.chmod(name, stat.S_IMODE(mode) | needed, dir_fd=folder, follow_symlinks=False)
            if stat.S_ISDIR(mode):
                inner = os.open(name, _OPEN_FOLDER, dir_fd=folder)
                pending.append((inner, os.listdir(inner)))  # noqa: PTH208 - It is a descriptor.

    def _copy_file(self, target: "Entry", status: os.stat_result, mode: int, durable: bool) -> None:
        source = os.open(self.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=self.folder)
        try:
            copy, is_named = _create(target, unnamed=durable)
            try:
                _copy_bytes(source, copy, status.st_size)
                os.fchmod(copy, mode)
                os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
                if durable:
                    os.fsync(copy)
                if not is_named:
                    os.link(f"/proc/self/fd/{copy}", target.name, dst_dir_fd=target.folder)
            except BaseException:
                target.remove()
                raise
            finally:
                os.close(copy)
        finally:
            os.close(source)

    def _swap(self, slot: "Entry", seen: os.stat_result | None) -> Stamp | None:
        brought = slot.status()
        _exchange(self, slot, seen, brought)
        if not _is_same(displaced := slot.status(), seen) or slot.is_full_folder():
            try:
                _exchange(self, slot, brought, displaced)
            except (FileExistsError, FileNotFoundError):  # It was changed once more, and the latest change stays.
                return UNSURE
            if _is_same(slot.status(), brought):
                raise FileExistsError(errno.EEXIST, "It was changed meanwhile", self.name)
            _exchange(self, slot, displaced, brought)
            return UNSURE
        return stamp_of(status) if _is_same(status := self.status(), brought) else UNSURE


class Tree:
    """A folder, whose entries are named by relative paths. "" is the folder itself."""

    def __init__(self, root: Path, owner: User | None = None) -> None:
        """`owner` gets whatever is made in it."""
        self.root, self.owner = root, owner
        self._top = os.open(root, _OPEN_FOLDER)
        self._last = "", self._top

    @classmethod
    def of_user(cls, root: Path) -> Self:
        """Open a folder in which whatever is made belongs to the folder's owner."""
        return cls(root, owner_of(root.stat()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.forget()
        os.close(self._top)

    def forget(self) -> None:
        """Let go of the folder that was opened last, which may have been moved since."""
        if self._last[0]:
            os.close(self._last[1])
        self._last = "", self._top

    @property
    def has_moved(self) -> bool:
        try:
            return not os.path.samestat(os.fstat(self._top), self.root.lstat())
        except OSError:
            return True

    def folder(self, path: str, *, make: bool = False) -> int:
        """Return a descriptor of a folder. It lasts only until another folder of this tree is used."""
        if not is_within(path, self._last[0]):
            self.forget()
        for name in filter(None, path[len(self._last[0]) :].split("/")):
            above, entry = self._last[0], Entry(self._last[1], name)
            if make and not entry.status():
                os.mkdir(name, dir_fd=entry.folder)
                entry.give_to(self.owner)
            descriptor = os.open(name, _OPEN_FOLDER, dir_fd=entry.folder)
            self.forget()
            self._last = join(above, name), descriptor
        return self._last[1]

    def entry(self, path: str, *, make: bool = False) -> Entry:
        """Return an entry, which lasts as its folder's descriptor does. With `make`, missing folders are made."""
        folder, _, name = path.rpartition("/")
        return Entry(self.folder(folder, make=make), name)

    def find(self, path: str) -> Entry | None:
        """Return an entry, or None if no folder leads to it."""
        try:
            return self.entry(path)
        except OSError as error:
            if error.errno in _ABSENT:
                return None
            raise

    def has_folder(self, path: str) -> bool:
        return self.find(join(path, ".")) is not None

    def status(self, path: str) -> os.stat_result | None:
        return entry.status() if (entry := self.find(path)) else None

    def version(self, path: str) -> Version:
        return entry.version() if (entry := self.find(path)) else NOTHING

    def listing(self, path: str) -> dict[str, Stamp]:
        """Return the stamp of each file, link and folder in a folder. A folder that is not there has none."""
        stamps: dict[str, Stamp] = {}
        if not self.has_folder(path):
            return stamps
        with os.scandir(self.folder(path)) as entries:
            for entry in entries:
                try:  # This is `stamp_of`, without the calls that would cost a fifth of a scan.
                    if entry.is_file(follow_symlinks=False) or entry.is_symlink():
                        info = entry.stat(follow_symlinks=False)
                        stamps[entry.name] = hash((info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns))
                    elif entry.is_dir():
                        stamps[entry.name] = FOLDER_STAMP
                except FileNotFoundError:
                    continue
        return stamps

    def files(self, path: str) -> Iterator[tuple[str, Stamp]]:
        """Yield each file and link below a folder, with its path from there."""
        pending = [""]
        while pending:
            folder = pending.pop()
            for name, stamp in self.listing(join(path, folder)).items():
                if stamp == FOLDER_STAMP:
                    pending.append(join(folder, name))
                else:
                    yield join(folder, name), stamp

    def read(self, path: str, limit: int = 2**20) -> bytes:
        with suppress(OSError):
            return self.entry(path).read(limit)
        return b""

    def create(self, path: str, content: bytes) -> Entry:
        """Write a new file. Raise `FileExistsError` if the name is taken, as git does for a lock."""
        entry = self.entry(path, make=True)
        with os.fdopen(
            os.open(entry.name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=entry.folder), "wb"
        ) as file:
            file.write(content)
        entry.give_to(self.owner)
        return entry

    def remove(self, path: str) -> None:
        if entry := self.find(path):
            entry.remove()


def read_small(path: Path) -> bytes:
    """Return the start of a regular file, or nothing if a link, a pipe or anything else is there."""
    return Entry(_WORKING_FOLDER, str(path)).read()


def owner_of(status: os.stat_result) -> User | None:
    """Return to whom root must give what it makes beside this. Anyone else's files are their own."""
    return User(status.st_uid, status.st_gid) if os.geteuid() == 0 else None


def _is_same(now: os.stat_result | None, then: os.stat_result | None) -> bool:
    """Return whether an entry is unchanged but for its ctime, which a rename changes. A folder's times do not count."""
    if now is None or then is None:
        return now is then
    if (now.st_ino, now.st_mode) != (then.st_ino, then.st_mode):
        return False
    return stat.S_ISDIR(now.st_mode) or (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns)


def _exchange(one: Entry, other: Entry, in_one: object, in_other: object) -> None:
    """Swap two entries, of which either may be missing. Raise if one that was thought missing is there."""
    if in_one and in_other:
        _rename(one, other, _EXCHANGE)
    elif in_one or in_other:
        _rename(*((one, other) if in_one else (other, one)), _NOREPLACE)


def _rename(source: Entry, target: Entry, how: int) -> None:
    if not _libc.renameat2(source.folder, os.fsencode(source.name), target.folder, os.fsencode(target.name), how):
        return
    if (code := ctypes.get_errno()) != errno.EINVAL:
        raise OSError(code, os.strerror(code), source.name)
    # NFS and some others have only the plain rename.
    if how == _EXCHANGE:
        aside = source.stand_ins(target)[1]
        for each, place in ((source, aside), (target, source), (aside, target)):
            each.move_to(place)
    elif target.status():
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target.name)
    else:
        source.move_to(target)


def _create(entry: Entry, *, unnamed: bool) -> tuple[int, bool]:
    """Return the descriptor of a new file, and whether it has its name. Some file systems make none without."""
    if unnamed:
        with suppress(OSError):
            return os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o600, dir_fd=entry.folder), False
    return os.open(entry.name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=entry.folder), True


def _copy_bytes(source: int, copy: int, size: int) -> None:
    if size >= _LARGE:
        with suppress(OSError):  # Where the file system can, the two files share their blocks.
            fcntl.ioctl(copy, _FICLONE, source)
            return
        room = os.fstatvfs(copy)
        if size > room.f_bavail * room.f_frsize:  # A sparse file may claim any size.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    while size and (sent := os.sendfile(copy, source, None, size)):
        size -= sent
