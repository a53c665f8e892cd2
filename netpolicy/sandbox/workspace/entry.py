"""One name in an open folder that someone else may be writing: reading, copying and removing it, through no link."""

import errno
import fcntl
import hashlib
import io
import itertools
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from egressgate.netpolicy.docker.users import User

type EntryStamp = int
"""A number that changes whenever a file or a link does. It covers the ctime, which no program can set."""
type Version = str
"""What an entry holds: its mode in octal and a digest of its content, or one of the two constants."""

FOLDER_STAMP, UNSURE, SPECIAL_STAMP = 0, 1, 2
"""The stamps of any folder, of what changed while it was read, and of what is never copied, such as a pipe."""
NOTHING, FOLDER = "", "folder"

OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
OPEN_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
CLOCK_TICK = 0.012
"""Seconds. Two writes within one tick of the kernel's clock may leave a file with the same times."""
SIZE_BITS = 48
"""A stamp ends with the size, so that the size of a tree is known without another look at it."""
SIZE_MASK = 2**SIZE_BITS - 1

_FICLONE = 0x40049409
_BLOCK = 2**16


def stamp_of(status: os.stat_result | None) -> EntryStamp | None:
    if status is None:
        return None
    if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
        return (
            hash((status.st_ino, status.st_mode, status.st_mtime_ns, status.st_ctime_ns)) << SIZE_BITS | status.st_size
        )
    return FOLDER_STAMP if stat.S_ISDIR(status.st_mode) else SPECIAL_STAMP


def owner_of(status: os.stat_result) -> User | None:
    """Return to whom root must give what it makes beside this. Anyone else's files are their own."""
    return User(status.st_uid, status.st_gid) if os.geteuid() == 0 else None


class FolderEntry(NamedTuple):
    """A name in an open folder. Nothing need be there."""

    folder: int
    name: str

    def status(self) -> os.stat_result | None:
        try:
            return os.lstat(self.name, dir_fd=self.folder)
        except FileNotFoundError:
            return None

    def settled_status(self) -> os.stat_result | None:
        """Return the status, once enough time has passed for any further write to change it."""
        status = self.status()
        if status and not stat.S_ISDIR(status.st_mode):
            age = time.time() - status.st_ctime
            if 0 <= age < CLOCK_TICK:
                time.sleep(CLOCK_TICK - age)
        return status

    def open(self) -> io.FileIO:
        return io.FileIO(self._open()[0])

    def read(self, limit: int = 2**20) -> bytes:
        """Return the start of a regular file, or nothing if there is none that can be read."""
        with suppress(OSError), self.open() as file:
            return file.read(min(limit, os.fstat(file.fileno()).st_size))
        return b""

    def link(self) -> str:
        return os.readlink(self.name, dir_fd=self.folder)

    def version(self) -> Version:
        status = self.status()
        if status is None:
            return NOTHING
        if stat.S_ISDIR(status.st_mode):
            return FOLDER
        if not stat.S_ISREG(status.st_mode):
            target = os.fsencode(self.link()) if stat.S_ISLNK(status.st_mode) else b""
            return f"{stat.S_IFMT(status.st_mode):o}:{hashlib.sha256(target).hexdigest()}"
        file, status = self._open()
        try:
            return f"{status.st_mode:o}:{_digest(file, status.st_size)}"
        finally:
            os.close(file)

    def is_full_folder(self) -> bool:
        try:
            with self._opened_folder() as folder, os.scandir(folder) as entries:
                return any(entries)
        except OSError as error:
            return error.errno not in ABSENT

    def copy_to(
        self, target: "FolderEntry", owner: User | None, *, mask: int = 0o777, durable: bool = False
    ) -> EntryStamp:
        """Make `target` a copy, and return the stamp of what was read. A folder is copied without its entries.

        A `durable` file has no name until it is whole, so a crash leaves no part of it.
        """
        stamp = stamp_of(status := self.settled_status())
        if status is None or stamp == SPECIAL_STAMP:
            raise FileNotFoundError(errno.ENOENT, "Not a file, a link or a folder", self.name)
        if stat.S_ISREG(status.st_mode):
            self.copy_file_to(target, owner, mask, durable)
        else:
            if stamp == FOLDER_STAMP:
                os.mkdir(target.name, status.st_mode & mask | 0o700, dir_fd=target.folder)
            else:
                os.symlink(self.link(), target.name, dir_fd=target.folder)
            target.give_to(owner)
        return stamp if stamp is not None and stamp == stamp_of(self.status()) else UNSURE

    def copy_file_to(
        self, target: "FolderEntry", owner: User | None, mask: int = 0o777, durable: bool = False
    ) -> os.stat_result:
        """Copy a regular file, without asking whether it is being written, and return the copy's status."""
        source, status = self._open()
        mode = status.st_mode & mask | 0o400
        try:
            unnamed = _create_unnamed(target.folder) if durable else None
            copy = unnamed or os.open(target.name, CREATE, mode & 0o777, dir_fd=target.folder)
            try:
                _copy_bytes(source, copy, status.st_size)
                if owner:
                    os.fchown(copy, *owner)
                os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
                made = os.fstat(copy)
                if stat.S_IMODE(made.st_mode) != mode:  # The umask seldom takes anything away.
                    os.fchmod(copy, mode)
                    made = os.fstat(copy)
                if unnamed:
                    os.link(f"/proc/self/fd/{copy}", target.name, dst_dir_fd=target.folder)
                return made
            except BaseException:
                if not unnamed:
                    target.remove()
                raise
            finally:
                os.close(copy)
        finally:
            os.close(source)

    def sync(self) -> None:
        """Return once a file's content would survive a loss of power."""
        if (status := self.status()) and stat.S_ISREG(status.st_mode):
            with self.open() as file:
                os.fsync(file)

    def give_to(self, owner: User | None) -> None:
        if owner:
            os.chown(self.name, *owner, dir_fd=self.folder, follow_symlinks=False)

    def move_to(self, target: "FolderEntry") -> None:
        with suppress(FileNotFoundError):
            os.rename(self.name, target.name, src_dir_fd=self.folder, dst_dir_fd=target.folder)

    def unlock(self) -> None:
        """Give the owner the use of a file or a folder again."""
        status = self.status()
        needed = 0o700 if stamp_of(status) == FOLDER_STAMP else 0o400
        if status and status.st_mode & needed != needed:
            place = os.open(self.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=self.folder)
            try:
                if os.path.samestat(os.fstat(place), status):
                    os.chmod(f"/proc/self/fd/{place}", stat.S_IMODE(status.st_mode) | needed)  # noqa: PTH101
            finally:
                os.close(place)

    def remove(self) -> None:
        """Remove whatever is here, with all that it holds."""
        try:
            os.unlink(self.name, dir_fd=self.folder)
        except FileNotFoundError:
            pass
        except IsADirectoryError:
            self._empty()
            os.rmdir(self.name, dir_fd=self.folder)

    def _empty(self) -> None:
        """Empty a folder of any depth with a few descriptors, by moving each folder in it up to the top."""
        self.unlock()
        with self._opened_folder() as top:
            pending = [FolderEntry(top, name) for name in os.listdir(top)]  # noqa: PTH208 - It is a descriptor.
            taken = {each.name for each in pending}
            free = (FolderEntry(top, name) for name in map(str, itertools.count()) if name not in taken)
            for outer in pending:
                if stamp_of(outer.status()) != FOLDER_STAMP:
                    outer.remove()
                    continue
                outer.unlock()
                with outer._opened_folder() as folder, os.scandir(folder) as entries:
                    for each in list(entries):
                        inner = FolderEntry(folder, each.name)
                        if each.is_dir(follow_symlinks=False):
                            inner.unlock()
                            pending.append(next(free))
                            inner.move_to(pending[-1])
                        else:
                            inner.remove()
                os.rmdir(outer.name, dir_fd=top)

    @contextmanager
    def _opened_folder(self) -> Iterator[int]:
        folder = os.open(self.name, OPEN_FOLDER, dir_fd=self.folder)
        try:
            yield folder
        finally:
            os.close(folder)

    def _open(self) -> tuple[int, os.stat_result]:
        file = os.open(self.name, OPEN_FILE, dir_fd=self.folder)
        status = os.fstat(file)
        if not stat.S_ISREG(status.st_mode):
            os.close(file)
            raise FileNotFoundError(errno.ENOENT, "Not a regular file", self.name)
        return file, status


def _create_unnamed(folder: int) -> int | None:
    with suppress(OSError):  # Some file systems have no such files.
        return os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o600, dir_fd=folder)
    return None


def _extents(file: int, size: int) -> Iterator[tuple[int, int]]:
    """Yield where each run of data starts and ends. A sparse file may claim any size, and its holes cost nothing."""
    end = 0
    try:
        while (start := os.lseek(file, end, os.SEEK_DATA)) < size:
            end = min(os.lseek(file, start, os.SEEK_HOLE), size)
            yield start, end
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise


def _copy_bytes(source: int, copy: int, size: int) -> None:
    if size <= _BLOCK:  # For a small file, this is quicker than `sendfile`.
        data = os.read(source, size)
        while data:
            data = data[os.write(copy, data) :]
        return
    with suppress(OSError):  # Where the file system can, the two files share their blocks.
        fcntl.ioctl(copy, _FICLONE, source)
        return
    for start, end in _extents(source, size):
        os.lseek(copy, start, os.SEEK_SET)
        while start < end and (sent := os.sendfile(copy, source, start, end - start)):
            start += sent
    os.ftruncate(copy, size)


def _digest(file: int, size: int) -> str:
    """Hash the size and each block that is not all zeros, so that it makes no difference where the holes are."""
    digest, done = hashlib.sha256(b"%d" % size), 0
    for start, end in _extents(file, size) if size > _BLOCK else [(0, size)]:
        for at in range(max(done, start - start % _BLOCK), end, _BLOCK):
            block, done = os.pread(file, _BLOCK, at), at + _BLOCK
            if block != bytes(len(block)):
                digest.update(b":%d:" % at)
                digest.update(block)
    return digest.hexdigest()
