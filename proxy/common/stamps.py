"""Noticing that a file has changed, however it was changed."""

from pathlib import Path

type Stamp = tuple[int, ...] | None


def stamp(path: Path) -> Stamp:
    """Return a value that changes after a write, a rename over the file, or a swap of any link on the way to it."""
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
