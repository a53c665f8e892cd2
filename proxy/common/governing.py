"""The files that govern a proxy, described so that whoever starts a sandbox can keep it from changing them.

A path alone is not enough: a folder may have been renamed since, or be seen elsewhere under another name. So every
folder, link and file on the way is also given by its device and inode.
"""

import os
import socket
import stat
from collections.abc import Iterable
from contextlib import suppress
from enum import StrEnum, auto
from functools import cache
from pathlib import Path

from msgspec import Struct, structs

type Inode = tuple[int, int]
"""A device number and an inode number."""

_MAX_LINKS = 40


class FileKind(StrEnum):
    FILE = auto()
    TREE = auto()
    """A file, or a folder with all that is in it."""
    SECRET = auto()
    STATE = auto()
    """The state folder, with all that is in it."""


class Step(Struct, frozen=True):
    path: str
    inode: Inode


class Trace(Struct, frozen=True):
    """A path, with everything that the kernel passes through when it opens the path."""

    path: str
    kind: FileKind
    steps: list[Step]
    """Every folder, link and file that is passed in opening the path, from the root on, as far as they exist."""
    exists: bool
    former_folders: list[Inode] = []
    """If the path is missing, these are the folders that last led to it, which may have been renamed."""
    missing: str | None = None
    """If the path is missing, this is the first name that could not be found, with no link in its folder's path."""


class Machine(Struct, frozen=True):
    kernel: str
    """Identifies the running kernel, since inodes can be compared only between processes of the same one."""
    root: Inode
    hostname: str


class Governing(Struct, frozen=True):
    machine: Machine
    traces: list[Trace]


_last_folders: dict[Path, list[Inode]] = {}


def describe(state_dir: Path, files: Iterable[Path], private: Iterable[Path], trees: Iterable[Path] = ()) -> Governing:
    """Describe the state folder and the files that the proxy reads. Those in `private` hold secrets too.

    Those in `trees` may be folders, which are read whole. Call it often, since it can follow a renamed folder only if
    it has seen it before.
    """
    kinds = dict.fromkeys(files, FileKind.FILE) | dict.fromkeys(trees, FileKind.TREE)
    kinds |= dict.fromkeys(private, FileKind.SECRET)
    traces = [*(trace(path, kind) for path, kind in kinds.items()), *trace_state(state_dir)]
    return Governing(this_machine(), list(map(_with_former_folders, traces)))


def trace_state(folder: Path) -> list[Trace]:
    """Trace a state folder and each of its entries, since one may be a link, or have a second name elsewhere."""
    entries: list[Path] = []
    with suppress(OSError):
        entries = sorted(folder.iterdir())
    kinds = {entry: FileKind.FILE if entry.suffix == ".pem" else FileKind.SECRET for entry in entries}
    return [trace(folder, FileKind.STATE), *(trace(entry, kind) for entry, kind in kinds.items())]


def trace(path: Path, kind: FileKind = FileKind.FILE) -> Trace:
    """Resolve a path one name at a time, as the kernel does."""
    steps: list[Step] = []
    folder, here, links = Path("/"), None, 0
    with suppress(OSError):
        path = path.absolute()
        names = list(reversed(path.parts))
        while names and links <= _MAX_LINKS:
            here = Path(os.path.normpath(folder / names[-1]))  # `folder` has no link in it, so ".." is its parent.
            status = here.lstat()
            steps.append(Step(str(here), inode_of(status)))
            if stat.S_ISLNK(status.st_mode):
                names[-1:] = reversed((folder / here.readlink()).parts)
                links += 1
            elif len(names) > 1 and not stat.S_ISDIR(status.st_mode):
                break
            else:
                folder = here
                names.pop()
        return Trace(str(path), kind, steps, exists=not names)
    in_a_folder = here is not None and os.path.isdir(here.parent)  # noqa: PTH112 - Path's own may raise.
    return Trace(str(path), kind, steps, exists=False, missing=str(here) if in_a_folder else None)


def inode_of(status: os.stat_result) -> Inode:
    return status.st_dev, status.st_ino


def this_machine() -> Machine:
    return Machine(_boot_id(), inode_of(Path("/").stat()), socket.gethostname())


@cache  # A proxy that has run out of descriptors could not read it again.
def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _with_former_folders(found: Trace) -> Trace:
    if not found.exists:
        return structs.replace(found, former_folders=_last_folders.get(Path(found.path), []))
    # Leave out a file's own inode, which is soon given to another file once it is deleted.
    steps = found.steps if found.kind is FileKind.STATE else found.steps[:-1]
    _last_folders[Path(found.path)] = [step.inode for step in steps]
    return found
