"""A folder that someone else is writing, whose entries are named by relative paths.

Every step starts from an open folder and follows no link, so nothing here can be led out of the tree.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.workspace.entry import (
    ABSENT,
    CREATE,
    FOLDER_STAMP,
    NOTHING,
    OPEN_FOLDER,
    SIZE_BITS,
    SPECIAL_STAMP,
    EntryStamp,
    FolderEntry,
    Version,
    owner_of,
)

_WORKING_FOLDER = -100
_MAX_OPEN = 8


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


def read_small(path: Path) -> bytes:
    """Return the start of a regular file, or nothing if a link, a pipe or anything else is there."""
    return FolderEntry(_WORKING_FOLDER, str(path)).read()


class Tree:
    """A folder. The path "" is the folder itself."""

    def __init__(self, root: Path, owner: User | None = None) -> None:
        """`owner` gets whatever is made in it."""
        self.root, self.owner = root, owner
        self._open = [("", os.open(root, OPEN_FOLDER))]
        """The top, and then the last few folders on the way to the one that was used last."""

    @classmethod
    def of_user(cls, root: Path) -> Self:
        """Open a folder in which whatever is made belongs to the folder's owner."""
        return cls(root, owner_of(root.stat()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._open:
            os.close(self._open.pop()[1])

    def forget(self) -> None:
        """Let go of the folders that were used last, which may have been moved since."""
        self.folder("")

    @property
    def has_moved(self) -> bool:
        try:
            return not os.path.samestat(os.fstat(self._open[0][1]), self.root.lstat())
        except OSError:
            return True

    def folder(self, path: str, *, make: bool = False) -> int:
        """Return a descriptor of a folder. It lasts only until another folder of this tree is used."""
        opened = self._open
        if path == opened[-1][0]:
            return opened[-1][1]
        while not is_within(path, opened[-1][0]):
            os.close(opened.pop()[1])
        for name in filter(None, path[len(opened[-1][0]) :].split("/")):
            above, descriptor = opened[-1]
            if make and not FolderEntry(descriptor, name).status():
                os.mkdir(name, dir_fd=descriptor)
                FolderEntry(descriptor, name).give_to(self.owner)
            opened.append((join(above, name), os.open(name, OPEN_FOLDER, dir_fd=descriptor)))
            if len(opened) > _MAX_OPEN:
                os.close(opened.pop(1)[1])
        return opened[-1][1]

    def find_folder(self, path: str) -> int | None:
        """Return a descriptor of a folder, or None if there is no folder there."""
        try:
            return self.folder(path)
        except OSError as error:
            if error.errno in ABSENT:
                return None
            raise

    def has_folder(self, path: str) -> bool:
        return self.find_folder(path) is not None

    def entry(self, path: str, *, make: bool = False) -> FolderEntry:
        """Return an entry, which lasts as its folder's descriptor does. With `make`, missing folders are made."""
        folder, _, name = path.rpartition("/")
        return FolderEntry(self.folder(folder, make=make), name)

    def find(self, path: str) -> FolderEntry | None:
        """Return an entry, or None if no folder leads to it."""
        folder, _, name = path.rpartition("/")
        descriptor = self.find_folder(folder)
        return None if descriptor is None else FolderEntry(descriptor, name)

    def status(self, path: str) -> os.stat_result | None:
        entry = self.find(path)
        return entry.status() if entry else None

    def version(self, path: str) -> Version:
        entry = self.find(path)
        return entry.version() if entry else NOTHING

    def listing(self, path: str) -> dict[str, EntryStamp]:
        """Return the stamp of each entry in a folder. A folder that is not there has none."""
        stamps: dict[str, EntryStamp] = {}
        folder = self.find_folder(path)
        if folder is None:
            return stamps
        with os.scandir(folder) as entries:
            for entry in entries:
                try:  # This is `stamp_of`, without the calls that would cost a fifth of a scan.
                    if entry.is_file(follow_symlinks=False) or entry.is_symlink():
                        info = entry.stat(follow_symlinks=False)
                        facts = info.st_ino, info.st_mode, info.st_mtime_ns, info.st_ctime_ns
                        stamps[entry.name] = hash(facts) << SIZE_BITS | info.st_size
                    else:
                        stamps[entry.name] = FOLDER_STAMP if entry.is_dir() else SPECIAL_STAMP
                except FileNotFoundError:
                    continue
        return stamps

    def files(self, path: str) -> Iterator[tuple[str, EntryStamp]]:
        """Yield each file and link below a folder, with its path from there."""
        pending = [""]
        while pending:
            folder = pending.pop()
            for name, stamp in self.listing(join(path, folder)).items():
                if stamp == FOLDER_STAMP:
                    pending.append(join(folder, name))
                elif stamp != SPECIAL_STAMP:
                    yield join(folder, name), stamp

    def unlock(self) -> None:
        """Give the owner the use of everything in the tree."""
        pending = [""]
        while pending:
            folder = pending.pop()
            for name, stamp in self.listing(folder).items():
                self.entry(join(folder, name)).unlock()
                if stamp == FOLDER_STAMP:
                    pending.append(join(folder, name))

    def read(self, path: str, limit: int = 2**20) -> bytes:
        with suppress(OSError):
            return self.entry(path).read(limit)
        return b""

    def create(self, path: str, content: bytes) -> FolderEntry:
        """Write a new file. Raise `FileExistsError` if the name is taken, as git does for a lock."""
        entry = self.entry(path, make=True)
        with os.fdopen(os.open(entry.name, CREATE, 0o666, dir_fd=entry.folder), "wb") as file:
            file.write(content)
        entry.give_to(self.owner)
        return entry

    def remove(self, path: str) -> None:
        if entry := self.find(path):
            entry.remove()
