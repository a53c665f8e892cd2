"""Files in a folder that a sandbox can write. No link is followed, so nothing here can be led out of that folder.

Every path is absolute, and has no link in it unless a sandbox put one there.
"""

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from egressgate.netpolicy.docker.users import User
from egressgate.proxy.common.governing import Inode, inode_of

SET_ASIDE = ".untrusted"
_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW


@contextmanager
def parent_of(path: Path) -> Iterator[int]:
    """Yield a descriptor of the folder that holds the path."""
    descriptor = os.open("/", _FOLDER)
    try:
        for name in path.parts[1:-1]:
            descriptor, above = os.open(name, _FOLDER, dir_fd=descriptor), descriptor
            os.close(above)
        yield descriptor
    finally:
        os.close(descriptor)


def open_entry(path: Path, flags: int = os.O_RDONLY, mode: int = 0o644) -> int:
    with parent_of(path) as folder:
        return os.open(path.name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode, dir_fd=folder)


def read(path: Path, limit: int = 2**20) -> bytes:
    """Return a regular file's content, or raise `OSError` if it is anything else or is over the limit."""
    descriptor = open_entry(path)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or status.st_size > limit:
            raise OSError(errno.EINVAL, "Not a regular file of the usual size", str(path))
        return os.pread(descriptor, status.st_size, 0)
    finally:
        os.close(descriptor)


def read_or_empty(path: Path) -> bytes:
    try:
        return read(path)
    except OSError:
        return b""


def create(path: Path, content: bytes, owner: User, mode: int = 0o644) -> None:
    with os.fdopen(open_entry(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        give(file.fileno(), owner)
        file.write(content)


def give(descriptor: int, owner: User) -> None:
    """If root made the file, hand it to the folder's user."""
    if os.geteuid() == 0:
        os.fchown(descriptor, *owner)


def unlink(path: Path) -> None:
    with parent_of(path) as folder:
        os.unlink(path.name, dir_fd=folder)


def set_aside(path: Path) -> Path:
    """Give the path a name that no program reads, and return that."""
    aside = path.with_name(path.name + SET_ASIDE)
    if os.path.lexists(aside):
        aside = path.with_name(f"{path.name}.{secrets.token_hex(4)}{SET_ASIDE}")
    with parent_of(path) as folder:
        os.rename(path.name, aside.name, src_dir_fd=folder, dst_dir_fd=folder)
    return aside


def inode_at(path: Path) -> Inode | None:
    try:
        return inode_of(path.lstat())
    except OSError:
        return None
