"""Unix sockets in folders whose paths are longer than a socket's address may be."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_MAX_ADDRESS = 100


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
