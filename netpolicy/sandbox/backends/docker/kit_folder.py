"""The folder on the host from which a sandbox's kit is mounted.

The kit holds the sandbox's token. So the folder is where no other sandbox can mount it, and it is removed however its
owner ends.
"""

import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import docker.errors

from egressgate.netpolicy.sandbox.reaper import if_orphaned
from egressgate.netpolicy.sandbox.workspace.credentials import KIT_PREFIX
from egressgate.proxy.common.errors import SetupError


def in_a_private_folder[T](attempt: Callable[[Path], T]) -> T:
    """Call `attempt` with a new private folder, and with one elsewhere if the engine cannot mount from there.

    The home comes first, since an engine in a virtual machine may share nothing else. Neither it nor /dev can be
    mounted in a sandbox. The temporary folder can, so that is the last resort.
    """
    problems = []
    home = Path(os.path.expanduser("~")).absolute()  # noqa: PTH111 - `Path.home` raises for a user who has none.
    for parent in (home, Path("/dev/shm"), Path(tempfile.gettempdir())):
        with _removed(parent / f"{KIT_PREFIX}{secrets.token_hex(8)}") as folder:
            try:
                folder.mkdir(mode=0o700)
            except OSError as error:
                problems.append(f"{parent} cannot be written ({error.strerror})")
                continue
            try:
                return attempt(folder)
            except docker.errors.APIError as error:
                if folder.name not in str(error.explanation) or "invalid mount config" not in str(error.explanation):
                    raise
                problems.append(f"Docker cannot mount from {parent}")
    raise SetupError(
        f"There is no place for the sandbox's settings: {'; '.join(problems)}. "
        "Set TMPDIR to a folder that the Docker engine shares."
    )


@contextmanager
def _removed(folder: Path) -> Iterator[Path]:
    with if_orphaned(shutil.rmtree, str(folder)):
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
