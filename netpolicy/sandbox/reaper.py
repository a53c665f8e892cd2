"""Cleaning up after an owner that has died, even by SIGKILL, so that nothing outlives its time limit."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# The pipe closes when the owner dies. Nothing is imported until then.
_WATCH = "import pkgutil, sys; sys.stdin.read(); pkgutil.resolve_name(sys.argv[1])(*sys.argv[2:])"


@contextmanager
def if_orphaned(clean_up: Callable[..., object], *arguments: str) -> Iterator[None]:
    """Call `clean_up` in another process, if this one dies inside the block."""
    command = [sys.executable, "-P", "-c", _WATCH, f"{clean_up.__module__}:{clean_up.__name__}", *arguments]
    quiet = subprocess.DEVNULL
    watcher = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True)
    try:
        yield
    finally:
        watcher.kill()
        watcher.communicate()
