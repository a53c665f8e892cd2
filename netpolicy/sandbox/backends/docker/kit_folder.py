"""The folder on the host from which a sandbox's kit is mounted.

The kit holds the sandbox's token. So the folder is where no other sandbox can mount it, and it is removed however its
owner ends.
"""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath

import docker.errors
from docker.types import Mount

from egressgate.netpolicy.clients.kit import APT_FILE, APT_MOUNT_POINT, MOUNT_POINT, RESOLVERS_FILE, Kit
from egressgate.netpolicy.sandbox.backends.base import HOME, Plan
from egressgate.netpolicy.sandbox.private import private_folder
from egressgate.netpolicy.sandbox.workspace.credentials import KIT_PREFIX
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.state import write_public

_PASSWD = "root:x:0:0::/root:/bin/sh\nsandbox:x:{user}::{home}:/bin/sh\n"


@contextmanager
def kit_folder() -> Iterator[Path]:
    """Yield the private folder for one kit. If the engine cannot mount from it, say what to do."""
    with private_folder(KIT_PREFIX) as folder:
        try:
            yield folder
        except docker.errors.APIError as error:
            if folder.name not in str(error.explanation) or "invalid mount config" not in str(error.explanation):
                raise
            raise SetupError(
                f"The Docker engine cannot see {folder.parent}, where a sandbox's token is kept. "
                "Share that folder with the engine, or set HOME to a folder of yours that it shares."
            ) from None


def kit_mounts(kit: Kit, plan: Plan, path: str, private: Path, *, has_dns_stub: bool) -> list[Mount]:
    """Write the kit into a private folder, and return the mounts that give it to a sandbox with this PATH."""
    plan.with_locked_index(kit).write(folder := private / "client")
    passwd = private / "passwd"  # ssh will not run for a user who has no name.
    write_public(passwd, _PASSWD.format(user=plan.user, home=HOME).encode())
    places = {MOUNT_POINT: folder, APT_MOUNT_POINT: folder / APT_FILE, PurePath("/etc/passwd"): passwd}
    profile = private / "profile"  # Debian's login shells set a PATH of their own.
    write_public(profile, f"PATH={shlex.quote(path)}:$PATH\n".encode())
    places[PurePath("/etc/profile.d/egressgate.sh")] = profile
    if has_dns_stub:
        places[PurePath("/etc", RESOLVERS_FILE)] = folder / RESOLVERS_FILE
    places |= {PurePath(place): folder / name for name, place in kit.root_mounts.items()}
    for name, place in kit.mounts.items():
        if plan.home:
            plan.home.link(place, MOUNT_POINT / name)
        else:
            places[PurePath(HOME, place)] = folder / name
    return [Mount(str(target), str(source), "bind", read_only=True) for target, source in places.items()]
