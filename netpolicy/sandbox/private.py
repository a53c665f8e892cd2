"""The one place on the host for what no sandbox may reach: the top of the home folder, which is never mounted.

Nothing falls back to another place. A temporary folder can be mounted, and so can the current one.
"""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from egressgate.netpolicy.sandbox.reaper import if_orphaned
from egressgate.proxy.common.errors import SetupError


def home() -> Path:
    path = Path(os.path.expanduser("~"))  # noqa: PTH111 - `Path.home` raises an error that names no fix.
    if not path.is_absolute():
        raise SetupError("egressgate keeps private files in your home folder. Set HOME to the full path of one.")
    return path


@contextmanager
def private_folder(prefix: str) -> Iterator[Path]:
    """Yield a new folder that only the user may enter. It is removed however its owner ends."""
    folder = home() / f"{prefix}{secrets.token_hex(8)}"
    with if_orphaned(shutil.rmtree, str(folder)):
        try:
            folder.mkdir(mode=0o700)
        except OSError as error:
            raise SetupError(f"Cannot make {folder}: {error.strerror}. Set HOME to a folder of yours.") from None
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
