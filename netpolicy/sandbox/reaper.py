"""Removing a container whose owner has died, even by SIGKILL, so that it cannot outlive its time limit."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# The pipe ends when the owner does. Nothing is imported until then.
_WATCH = """
import sys
sys.stdin.read()
import docker
docker.APIClient(sys.argv[1]).remove_container(sys.argv[2], force=True, v=True)
"""


@contextmanager
def reaped(engine_address: str, container: str) -> Iterator[None]:
    command = [sys.executable, "-P", "-c", _WATCH, engine_address, container]
    quiet = subprocess.DEVNULL
    watcher = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True)
    try:
        yield
    finally:
        watcher.kill()
        watcher.communicate()
