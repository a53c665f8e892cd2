"""The files that govern a proxy, described so that whoever starts a sandbox can keep it from changing them.

A path alone is not enough: a folder may have been renamed since, or be seen elsewhere under another name. So every
folder, link and file on the way is also given by its device and inode.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct


class Governing(Struct, frozen=True):
    state_dir: str
    files: list[str]
    """Absolute paths, as the proxy sees them. Some may not exist yet."""
    inodes: list[tuple[int, int]]


def describe(state_dir: Path, files: Iterable[Path], private: Iterable[Path]) -> Governing:
    """Describe the state folder and the files that the proxy reads. Those in `private` hold secrets too."""
    paths = sorted({path.absolute() for path in (*files, *private)})
    inodes = {inode for path in (state_dir.absolute(), *paths) for inode in _inodes_on_the_way(path)}
    return Governing(str(state_dir.absolute()), list(map(str, paths)), sorted(inodes))


def _inodes_on_the_way(path: Path) -> Iterator[tuple[int, int]]:
    real = Path(os.path.realpath(path))
    for step in (path, *path.parents, real, *real.parents):
        with suppress(OSError):
            status = step.lstat()
            yield status.st_dev, status.st_ino
