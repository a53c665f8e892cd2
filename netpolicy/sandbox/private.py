"""The one place on the host for what no sandbox may reach: the top of the home folder, which is never mounted.

Nothing falls back to another place. A temporary folder can be mounted, and so can the current one.
"""

import os
import secrets
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from egressgate.proxy.common.errors import SetupError, trying_to

# The pipe closes when the owner dies. Until then only a shell waits, which costs a fraction of a Python.
_WATCH = ["/bin/sh", "-c", 'read -r _; exec "$@"', "egressgate-reaper"]
_CALL = "import pkgutil, sys; pkgutil.resolve_name(sys.argv[1])(*sys.argv[2:])"


@contextmanager
def if_orphaned(clean_up: Callable[..., object], *arguments: str, holding: Sequence[int] = ()) -> Iterator[None]:
    """Call `clean_up` in another process, if this one dies inside the block.

    That process keeps the descriptors in `holding` open, under the same numbers, until it is done.
    """
    command = [*_WATCH, sys.executable, "-P", "-c", _CALL, f"{clean_up.__module__}:{clean_up.__name__}", *arguments]
    quiet = subprocess.DEVNULL
    watcher = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, pass_fds=holding, start_new_session=True
    )
    try:
        yield
    finally:
        watcher.kill()
        watcher.communicate()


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
        with trying_to(f"make {folder}", "Set HOME to a folder of yours."):
            folder.mkdir(mode=0o700)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
