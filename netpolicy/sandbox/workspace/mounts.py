"""Mounting the host's folders in a sandbox. Each is checked before Docker is asked to mount it."""

import os
import pwd
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.workspace.credentials import danger_of, is_credential
from egressgate.netpolicy.sandbox.workspace.protection import Protection
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.governing import inode_of
from egressgate.proxy.common.state import ADMIN_TOKEN, StateDir

WORKSPACE = "/workspace"
OUTPUT = "/output"
_SYSTEM = ("/etc", "/proc", "/sys", "/dev", "/boot", "/run", "/var/run", "/var/lib/docker", "/var/lib/containerd")
_HOMES = ("/home", "/Users")
_DOCKER_SOCKET = "/var/run/docker.sock"
_MAX_LISTED = 5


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


def require_safe_location(folder: Path, engine_socket: Path | None = None) -> None:
    """Raise if the folder's location alone makes it unsafe to mount."""
    folder = folder.resolve()
    homes = {Path.home(), *(Path(entry.pw_dir) for entry in pwd.getpwall() if entry.pw_uid in (0, os.getuid()))}
    named = os.environ.get("DOCKER_HOST", "").partition("unix://")[2]
    if any(Path(path).resolve().is_relative_to(folder) for path in (engine_socket, named, _DOCKER_SOCKET) if path):
        what = "the Docker socket, which is root on this machine"
    elif any(home.resolve().is_relative_to(folder) for home in homes) or {str(folder), str(folder.parent)} & set(
        _HOMES
    ):
        what = "a home folder"
    elif any(folder.is_relative_to(place) or place.is_relative_to(folder) for place in map(Path, _SYSTEM)):
        what = "a part of the system"
    elif any(is_credential(str(part)) for part in (folder, *folder.parents)):
        what = "credentials"
    elif any((part / ADMIN_TOKEN).exists() for part in (folder, *folder.parents)):
        what = "a proxy's state folder"
    else:
        return
    raise _unsafe_location(folder, what)


def mounts_for(share: SharedFolder, user: User, protection: Protection) -> list[Mount]:
    folder = share.folder.resolve()
    require_safe_location(folder, protection.engine_socket)
    if not folder.is_dir():
        raise SetupError(f"{share.folder} is not a folder.")
    if any(inode_of(part.stat()) in protection.states for part in (folder, *folder.parents)):
        raise _unsafe_location(folder, "a proxy's state folder")
    if share.writable:
        _require_safe_to_write(folder, user, protection)
    hidden = {_inside(folder, name, "--hide") for name in share.hidden}
    harmless = {_inside(folder, name, "--harmless") for name in share.harmless}
    dangers, states = _scan(folder, hidden, harmless, protection)
    if share.writable and (used := [state for state in states if StateDir(state).runtime_info()]):
        raise _could_change(folder, str(used[0]))
    hidden |= states
    if dangers:
        named = ", ".join(f"{path.relative_to(folder)} ({what})" for path, what in dangers[:_MAX_LISTED])
        more = f" and {len(dangers) - _MAX_LISTED} more" * (len(dangers) > _MAX_LISTED)
        fix = f"Move it away{', or add --hide PATH' * (share.target == WORKSPACE)}."
        raise SetupError(f"{share.folder} holds what a sandbox must not have: {named}{more}. {fix}")
    bind = Mount(share.target, folder, share.writable)
    outermost = (path for path in hidden if not hidden & set(path.parents))
    return [bind, *(_empty_mount(f"{share.target}/{path.relative_to(folder)}", path.is_dir()) for path in outermost)]


def _unsafe_location(folder: Path, what: str) -> SetupError:
    return SetupError(f"Mounting {folder} would give the sandbox {what}. Give it a folder with only what it needs.")


def _could_change(folder: Path, what: str) -> SetupError:
    return SetupError(
        f"A sandbox that can write {folder} could change {what}, and so its own limits. "
        "Mount it read-only, or give the sandbox a folder that holds none of the proxy's files."
    )


def _require_safe_to_write(folder: Path, user: User, protection: Protection) -> None:
    if protection.doubts:
        raise SetupError(
            f"{folder} cannot be mounted writable, because it is not known which files govern sandboxes. "
            f"{protection.doubts[0]}"
        )
    for place, governing in protection.conflicts(folder):
        elsewhere = place != folder and not Path(governing).is_relative_to(place)
        raise _could_change(folder, governing + f" (by way of {place})" * elsewhere)
    status = folder.stat()
    if not status.st_mode & (0o200 if status.st_uid == user.uid else 0o020 if status.st_gid == user.gid else 0o002):
        raise SetupError(f"The sandbox runs as {user} and could not write {folder}. Run: chown -R {user} {folder}")


def _inside(folder: Path, name: str, flag: str) -> Path:
    path = (folder / name).resolve()
    if path == folder or not path.is_relative_to(folder) or not path.exists():
        raise SetupError(f"{flag} {name}: there is no such path inside {folder}.")
    return path


def _scan(
    folder: Path, hidden: set[Path], harmless: set[Path], protection: Protection
) -> tuple[list[tuple[Path, str]], set[Path]]:
    """Walk what is not hidden. Return what a sandbox must not have, and the state folders, which it never sees."""
    dangers, states = [], set()
    pending, skipped = [str(folder)], set(map(str, hidden))
    while pending:
        current = pending.pop()
        try:
            with os.scandir(current) as listing:
                entries = [entry for entry in listing if entry.path not in skipped]
            if any(entry.name == ADMIN_TOKEN for entry in entries):
                states.add(Path(current))
                continue
            for entry in entries:
                with suppress(FileNotFoundError):
                    inode = inode_of(entry.stat(follow_symlinks=False))
                    if inode in protection.states:
                        states.add(Path(entry.path))
                    elif inode in protection.secrets:
                        dangers.append((Path(entry.path), "a secret of the proxy's"))
                    elif what := danger_of(entry, Path(entry.path) in harmless):
                        dangers.append((Path(entry.path), what))
                    elif entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
        except FileNotFoundError:
            continue
        except OSError:
            dangers.append((Path(current), "a folder that cannot be checked"))
    return dangers, states


def _empty_mount(target: str, is_folder: bool) -> Mount:
    return Mount(target, None if is_folder else Path("/dev/null"))
