"""Cleaning up after an owner that has died, even by SIGKILL, so that nothing outlives its time limit."""

import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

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
