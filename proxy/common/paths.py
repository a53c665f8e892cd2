"""Small questions about paths: whether a file has changed, where a program is, and how to name a socket."""

import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

type Stamp = tuple[int, ...] | None

_MAX_ADDRESS = 100


def stamp(path: Path) -> Stamp:
    """Return a value that changes after a write, a rename over the file, or a swap of any link on the way to it."""
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def overlap(some: Iterable[str], others: Collection[str]) -> bool:
    """Return whether one folder holds another. Each is text that ends with a slash."""
    return any(one.startswith(other) or other.startswith(one) for one in some for other in others)


def search_path() -> str:
    """Return PATH without its relative and empty entries, which would let the current folder supply programs."""
    return os.pathsep.join(filter(os.path.isabs, os.get_exec_path())) or os.defpath


def find_program(name: str) -> str | None:
    return shutil.which(name, path=search_path())


@contextmanager
def short_path(path: Path) -> Iterator[str]:
    """Yield an address for the socket at `path`. A long one goes by way of its open folder."""
    if len(bytes(path)) <= _MAX_ADDRESS:
        yield str(path)
        return
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)
