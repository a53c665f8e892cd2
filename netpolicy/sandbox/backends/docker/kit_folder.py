"""The folder on the host from which a sandbox's kit is mounted.

The kit holds the sandbox's token. So the folder is where no other sandbox can mount it, and it is removed however its
owner ends.
"""

import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePath

import docker.errors
from docker.types import Mount

from egressgate.netpolicy.clients.kit import APT_FILE, APT_MOUNT_POINT, MOUNT_POINT, Kit
from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.backends.base import HOME
from egressgate.netpolicy.sandbox.reaper import if_orphaned
from egressgate.netpolicy.sandbox.workspace.credentials import KIT_PREFIX
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.state import write_public

_PASSWD = "root:x:0:0::/root:/bin/sh\nsandbox:x:{user}::{home}:/bin/sh\n"


def in_a_private_folder[T](lasting: ExitStack, attempt: Callable[[Path], T]) -> T:
    """Call `attempt` with a new private folder, and with one elsewhere if the engine cannot mount from there.

    The home comes first, since an engine in a virtual machine may share nothing else. Neither it nor /dev can be
    mounted in a sandbox. The temporary folder can, so that is the last resort. The folder is removed with `lasting`.
    """
    problems = []
    home = Path(os.path.expanduser("~")).absolute()  # noqa: PTH111 - `Path.home` raises for a user who has none.
    for parent in (home, Path("/dev/shm"), Path(tempfile.gettempdir())):
        with ExitStack() as stack:
            folder = stack.enter_context(_removed(parent / f"{KIT_PREFIX}{secrets.token_hex(8)}"))
            try:
                folder.mkdir(mode=0o700)
            except OSError as error:
                problems.append(f"{parent} cannot be written ({error.strerror})")
                continue
            try:
                result = attempt(folder)
            except docker.errors.APIError as error:
                if folder.name not in str(error.explanation) or "invalid mount config" not in str(error.explanation):
                    raise
                problems.append(f"Docker cannot mount from {parent}")
                continue
            lasting.push(stack.pop_all())
            return result
    raise SetupError(
        f"There is no place for the sandbox's settings: {'; '.join(problems)}. "
        "Set TMPDIR to a folder that the Docker engine shares."
    )


def kit_mounts(kit: Kit, user: User, private: Path) -> list[Mount]:
    """Write the kit into a private folder, and return the mounts that give it to a sandbox."""
    kit.write(folder := private / "client")
    passwd = private / "passwd"  # ssh will not run for a user who has no name.
    write_public(passwd, _PASSWD.format(user=user, home=HOME).encode())
    places = {MOUNT_POINT: folder, APT_MOUNT_POINT: folder / APT_FILE, PurePath("/etc/passwd"): passwd}
    places |= {PurePath(HOME, place): folder / name for name, place in kit.mounts.items()}
    return [Mount(str(target), str(source), "bind", read_only=True) for target, source in places.items()]


@contextmanager
def _removed(folder: Path) -> Iterator[Path]:
    with if_orphaned(shutil.rmtree, str(folder)):
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
