"""A host's folder in a sandbox, and the places that are never given to one."""

import os
import pwd
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

from msgspec import Struct

from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.private import home
from egressgate.netpolicy.sandbox.workspace.tree import read_small
from egressgate.proxy.common.errors import SetupError, escaped_error, trying_to
from egressgate.proxy.common.state import ADMIN_TOKEN

KIT_PREFIX = ".egressgate-kit-"
"""The start of the name of a folder that holds a running sandbox's token."""

_NAMES = re.compile(
    r"\.(ssh|aws|azure|gnupg|kube|netrc|git-credentials|pypirc|pgpass|vault-token|terraformrc|envrc)"
    r"|id_(rsa|dsa|ecdsa|ed25519)(_sk)?"
    r"|\.env(\.(?!(.+\.)?(example|sample|template|tmpl|tpl|dist|schema)$).+)?"
    r"|application_default_credentials\.json"
    r"|\.credentials\.json|\.claude\.json(\.backup.*)?|oauth_creds\.json|oauth-keys\.env"  # Coding agents' logins.
    rf"|{re.escape(KIT_PREFIX)}\w+"
)
_PATHS = (".docker/config.json", ".config/gcloud", ".config/gh", ".cargo/credentials", ".cargo/credentials.toml")
# Files that are harmless unless they hold a token.
_CONTENTS = {
    ".npmrc": re.compile(rb"_(auth|authToken|password)\s*=\s*(?!\$)\S"),
    ".git/config": re.compile(rb"(?i)extraheader|://[^/\s:@]+:[^/\s@]+@|://[\w-]{30,}@"),
    "auth.json": re.compile(rb'"(OPENAI_API_KEY|refresh_token|refresh)"\s*:\s*"'),  # Codex's, and OpenCode's.
}
_ENDINGS = tuple(f"/{name}" for name in _CONTENTS)
_SUSPECT = re.compile(
    "|".join([_NAMES.pattern, *(re.escape(each.rpartition("/")[2]) for each in (*_PATHS, *_CONTENTS))])
)
"""The last name of whatever may be a credential, by which most files are passed with one match."""
_DEPENDENCIES = frozenset(("node_modules", "site-packages"))
"""What is installed there is public, and its keys are for its own tests."""
_LOGINS = {".credentials.json": re.compile(rb'"claudeAiOauth"'), "auth.json": re.compile(rb'"OPENAI_API_KEY"\s*:')}
"""The files by which a coding agent's folder is known, wherever it has been moved."""

WORKSPACE = "/workspace"
OUTPUT = "/output"
_SYSTEM = ("/etc", "/proc", "/sys", "/dev", "/boot", "/run", "/var/run", "/var/lib/docker", "/var/lib/containerd")
_HOMES = ("/home", "/Users")
_DOCKER_SOCKET = "/var/run/docker.sock"


def is_credential(path: str) -> bool:
    """Return whether the path's name alone marks it as a credential."""
    return _NAMES.fullmatch(path.rpartition("/")[2]) is not None or path.endswith(_PATHS)


def holds_a_login(folder: Path) -> bool:
    """Return whether the folder is one in which a coding agent keeps its login and its settings."""
    return any(token.search(read_small(Path(os.path.realpath(folder / name)))) for name, token in _LOGINS.items())


def may_be_a_credential(path: str) -> bool:
    """Return whether the path's last name is one that `is_a_credential` looks into."""
    return _SUSPECT.fullmatch(path.rpartition("/")[2]) is not None


def is_a_credential(folder: Path, path: str, is_folder: bool, *, is_harmless: bool) -> bool:
    """Return whether a file or a folder in a shared folder is one that a sandbox must not have."""
    if not may_be_a_credential(path):
        return False
    name = path.rpartition("/")[2]
    if is_harmless or _DEPENDENCIES.intersection(path.split("/")):
        return name.startswith(KIT_PREFIX)
    whole = f"{folder}/{path}"
    if is_folder:
        return is_credential(whole) and not name.startswith(".env")
    with suppress(OSError):
        return is_credential(whole) or holds_a_token(whole)
    return False


def may_hold_a_token(path: str) -> bool:
    """Return whether `holds_a_token` would have to read the file."""
    return path.endswith(_ENDINGS)


def holds_a_token(path: str) -> bool:
    """Return whether this is a file of settings that is harmless as a rule, but has a token in it."""
    if not may_hold_a_token(path):
        return False
    with Path(path).open("rb") as file:
        content = file.read(2**20)
    return any(path.endswith(f"/{name}") and token.search(content) for name, token in _CONTENTS.items())


class Mount(Struct, frozen=True):
    """A file or folder of the host's at a place in a sandbox."""

    target: str
    source: Path | None
    """With no source, the sandbox sees an empty folder that it cannot write."""
    writable: bool = False


class ShareMode(StrEnum):
    """How a folder is shared. Each value is the suffix that asks for it."""

    READ_ONLY = "ro"
    RW = "rw"
    """A private copy, kept in step both ways."""
    REVIEW = "review"
    """A private copy, whose changes wait until the user applies them."""
    DIRECT = "direct"
    """The folder itself, with every `.git` read-only."""


class SharedFolder(Struct, frozen=True):
    folder: Path
    """The folder, with no link in its path."""
    target: str
    mode: ShareMode
    hidden: Sequence[str] = ()
    """Paths within the folder that the sandbox does not get."""
    harmless: Sequence[str] = ()
    """Paths within the folder that only look like credentials, and that the sandbox may have."""
    at_own_path: bool = False
    """Whether the sandbox has it at the host's path too, where virtual environments and worktrees expect it."""

    @property
    def places(self) -> list[str]:
        return [str(self.folder), self.target] if self.at_own_path else [self.target]


class Guest(Struct, frozen=True, kw_only=True):
    """The sandbox that folders are shared with."""

    id: str
    name: str
    user: User
    readable: Sequence[str] = ()
    progress: Callable[[str], None] = lambda _: None


def split_mode(text: str, default: ShareMode) -> tuple[str, ShareMode]:
    """Split the suffix from DIR:rw and the like."""
    folder, colon, suffix = text.rpartition(":")
    return (folder, ShareMode(suffix)) if colon and suffix in ShareMode else (text, default)


def prepare_output(folder: Path, user: User) -> None:
    with trying_to(f"make the output folder {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        if os.geteuid() == 0 and folder.stat().st_uid == 0 and not any(folder.iterdir()):
            os.chown(folder, *user)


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
    elif login := next((part for part in (folder, *folder.parents) if part not in homes and holds_a_login(part)), None):
        what = f"a coding agent's credentials or settings ({login})"
    elif any((part / ADMIN_TOKEN).exists() for part in (folder, *folder.parents)):
        what = "a proxy's state folder"
    else:
        return
    raise unsafe_location(folder, what)


def unsafe_location(folder: Path, what: str) -> SetupError:
    return escaped_error(f"Mounting {folder} would give the sandbox {what}. Give it a folder with only what it needs.")


def could_change(folder: Path, what: str, fix: str) -> SetupError:
    return escaped_error(
        f"A sandbox that can write {folder} could change {what}, and so its own limits. "
        f"{fix}, or give the sandbox a folder that holds none of the proxy's files."
    )
