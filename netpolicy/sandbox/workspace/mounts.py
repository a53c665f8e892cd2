"""A host's folder in a sandbox, and the places that are never given to one."""

import os
import pwd
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.private import home
from egressgate.netpolicy.sandbox.workspace.credentials import holds_a_login, is_credential
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.state import ADMIN_TOKEN

WORKSPACE = "/workspace"
OUTPUT = "/output"
_SYSTEM = ("/etc", "/proc", "/sys", "/dev", "/boot", "/run", "/var/run", "/var/lib/docker", "/var/lib/containerd")
_HOMES = ("/home", "/Users")
_DOCKER_SOCKET = "/var/run/docker.sock"


class Mount(Struct, frozen=True):
    """A file or folder of the host's at a place in a sandbox."""

    target: str
    source: Path | None
    """With no source, the sandbox sees an empty folder that it cannot write."""
    writable: bool = False


class SharedFolder(Struct, frozen=True):
    folder: Path
    target: str
    writable: bool
    hidden: Sequence[str] = ()
    """Paths within the folder that the sandbox sees as empty."""
    harmless: Sequence[str] = ()
    """Paths within the folder that only look like credentials, and that the sandbox may have."""


def prepare_output(folder: Path, user: User) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if os.geteuid() == 0 and folder.stat().st_uid == 0 and not any(folder.iterdir()):
            os.chown(folder, *user)
    except OSError as error:
        raise SetupError(f"Cannot make the output folder {folder}: {error.strerror}.") from None


def users_homes() -> set[Path]:
    """Return the user's home, root's, and that of whoever ran sudo."""
    users = {"0", str(os.getuid()), os.environ.get("SUDO_UID")}
    return {home(), *(Path(entry.pw_dir) for entry in pwd.getpwall() if str(entry.pw_uid) in users)}


def require_safe_location(folder: Path, engine_socket: Path | None = None) -> None:
    """Raise if the folder's location alone makes it unsafe to mount."""
    folder = folder.resolve()
    homes = {each.resolve() for each in users_homes()}
    named = os.environ.get("DOCKER_HOST", "").partition("unix://")[2]
    if any(Path(path).resolve().is_relative_to(folder) for path in (engine_socket, named, _DOCKER_SOCKET) if path):
        what = "the Docker socket, which is root on this machine"
    elif any(each.is_relative_to(folder) for each in homes) or {str(folder), str(folder.parent)} & set(_HOMES):
        what = "a home folder"
    elif any(folder.is_relative_to(place) or place.is_relative_to(folder) for place in map(Path, _SYSTEM)):
        what = "a part of the system"
    elif any(is_credential(str(part)) for part in (folder, *folder.parents)):
        what = "credentials"
    elif login := next((part for part in folder.parents if part not in homes and holds_a_login(part)), None):
        what = f"a part of {login}, which has a coding agent's credentials and settings"
    elif any((part / ADMIN_TOKEN).exists() for part in (folder, *folder.parents)):
        what = "a proxy's state folder"
    else:
        return
    raise unsafe_location(folder, what)


def unsafe_location(folder: Path, what: str) -> SetupError:
    return SetupError(f"Mounting {folder} would give the sandbox {what}. Give it a folder with only what it needs.")
