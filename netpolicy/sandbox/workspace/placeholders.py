"""Placeholders for protected paths that do not exist, since only what exists can be mounted over.

Removing one would undo its mount in every sandbox. So each sandbox's owner holds a shared lock on it, and the last to
leave removes it. One that a crash left behind is known by its content, and goes with the next sandbox.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.workspace import files
from egressgate.proxy.common.governing import inode_of
from egressgate.proxy.common.state import ADMIN_TOKEN

NOTE = b"# egressgate holds this place while a sandbox runs, and removes it afterwards.\n"
THIS_FOLDER = b"./\n"
"""As git's `commondir`, which can hold no comment, this means what the file's absence means."""
LINKS = ".egressgate-links"
"""A placeholder that holds a second name for each protected file.

Editors such as Vim then save the file in place, which keeps the mount, and not by replacing it.
"""

_MARKER, _IGNORE_ALL = ".gitignore", NOTE + b"*\n"  # With this in it, `git status` and `git clean` pass a folder by.
_PATIENCE = 10


def is_placeholder(path: Path) -> bool:
    if path.is_dir():
        return files.read_or_empty(path / _MARKER) == _IGNORE_ALL
    return files.read_or_empty(path) == (THIS_FOLDER if path.name == "commondir" else NOTE)


@contextmanager
def held(path: Path, content: bytes | None, owner: User, mode: int = 0o755) -> Iterator[None]:
    """Keep the path in being. If it is missing, make a file with this content, or with none a folder."""
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        with ExitStack() as stack:
            with suppress(FileExistsError):
                _make_folder(path, owner, mode) if content is None else files.create(path, content, owner)
            try:
                stack.enter_context(_locked(path, fcntl.LOCK_SH))
            except (BlockingIOError, FileNotFoundError):  # Its last holder is removing it.
                time.sleep(0.01)
                continue
            yield
            return
    raise TimeoutError(0, "Another program keeps it locked", str(path))


@contextmanager
def unheld(path: Path) -> Iterator[bool]:
    """Yield whether the path exists and nobody holds it. If so, nobody can until the block ends."""
    with ExitStack() as stack:
        try:
            stack.enter_context(_locked(path, fcntl.LOCK_EX))
        except OSError:
            yield False
        else:
            yield True


def remove_if_unheld(path: Path) -> None:
    """Remove a placeholder. What someone on the host has put in it stays."""
    with unheld(path) as free, suppress(OSError):
        if not free or not is_placeholder(path):
            return
        if not path.is_dir():
            files.unlink(path)
        elif not (path / ADMIN_TOKEN).exists():  # Otherwise it has become a state folder, which git must ignore.
            for entry in list(path.iterdir()) if path.name == LINKS else [path / _MARKER]:
                files.unlink(entry)
            with files.parent_of(path) as folder:
                os.rmdir(path.name, dir_fd=folder)


def link_into(links: Path, path: Path) -> None:
    """Give the file a second name in the placeholder `links`, where the file system allows it."""
    with suppress(OSError), files.parent_of(path) as source, files.parent_of(links / path.name) as target:
        if is_placeholder(links):
            os.link(path.name, str(path.lstat().st_ino), src_dir_fd=source, dst_dir_fd=target, follow_symlinks=False)


def _make_folder(path: Path, owner: User, mode: int) -> None:
    with files.parent_of(path) as folder:
        os.mkdir(path.name, mode, dir_fd=folder)
        if os.geteuid() == 0:
            os.chown(path.name, *owner, dir_fd=folder, follow_symlinks=False)
    files.create(path / _MARKER, _IGNORE_ALL, owner)


@contextmanager
def _locked(path: Path, how: int) -> Iterator[None]:
    descriptor = files.open_entry(path)
    try:
        fcntl.flock(descriptor, how | fcntl.LOCK_NB)
        if files.inode_at(path) != inode_of(os.fstat(descriptor)):
            raise FileNotFoundError(path)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A child that another thread is starting may share the descriptor.
        os.close(descriptor)
