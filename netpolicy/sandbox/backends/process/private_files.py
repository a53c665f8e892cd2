"""Choosing what to hide in the system's folders.

A sandbox has its user's id and groups, so the kernel would let it read all that they may. It is to see only what any
user of the machine may, less the credentials that were left open to all.
"""

import os
import re
import stat
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.backends.process.system_index import suspects
from egressgate.netpolicy.sandbox.workspace.credentials import holds_a_token, is_credential, may_hold_a_token
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.text import escape_controls

MAX_HIDDEN = 200
"""Each is a mount, and bubblewrap's time grows with the square of their number."""

_KEYS = r"ssh_host_\w+_key|.+\.keytab|auth\.conf(\.d)?|boto\.cfg|passwd-s3fs|(k3s|rke2)\.yaml|(super-)?admin\.conf"
_SETTINGS = (
    r".+[._]key|.*key\.pem|key\.json|npmrc|pip\.conf|uv\.toml|\.?condarc|gitconfig|environment|wgetrc|settings\.xml"
    r"|uv-receipt\.toml|go\.env|apt\.conf|\d+-?proxy|.*proxy\.(conf|sh)|.+\.(list|sources|repo)"
)
_NAMES = re.compile(f"(?P<key>{_KEYS})|{_SETTINGS}")
"""The system's own credential files, and the files that are hidden only if `_SECRET` is found in them."""
_SECRET = re.compile(
    rb"PRIVATE KEY-----|<password>[^$<{]"
    rb"|^[^#;\n]*?(://[^/\s:@]+:[^/\s@$]+@|extraheader|(_auth|token|password|secret|_key) *= *(?!\"?\$)\S)",
    re.IGNORECASE | re.MULTILINE,
)
_XML_COMMENT = re.compile(rb"<!--.*?(-->|\Z)", re.DOTALL)
_MAX_SETTINGS = 2**16
_NEEDED = {Path(path) for path in ("/usr/bin", "/usr/sbin", "/usr/lib", "/usr/lib64", "/usr/local", "/usr/share")}


def private_files(roots: Sequence[Path], user: User, warnings: list[str]) -> set[Path]:
    """Return the paths to hide from a sandbox of this user. If a folder has to be hidden whole, add a warning."""
    groups = {user.gid, *((os.getegid(), *os.getgroups()) if os.geteuid() else ())}
    found = {path for path in suspects(roots, _is_suspect_name) if _must_hide(path, user.uid, groups)}
    hidden = {path for path in found if found.isdisjoint(path.parents)}
    needed = {folder for root in (*roots, *_NEEDED) for folder in (root, *root.parents)}
    whole: set[Path] = set()
    while len(hidden) > MAX_HIDDEN:
        whole.add(folder := _most_crowded(hidden, needed))
        hidden = {folder, *(path for path in hidden if folder not in path.parents)}
    if names := ", ".join(map(str, sorted(whole & hidden))):
        warnings.append(
            escape_controls(f"Hidden whole, for holding too many private files to hide one by one: {names}.")
        )
    return hidden


def _is_suspect_name(path: str) -> bool:
    return is_credential(path) or may_hold_a_token(path) or _NAMES.fullmatch(path.rpartition("/")[2]) is not None


def _must_hide(path: Path, uid: int, groups: Collection[int]) -> bool:
    try:
        status = path.lstat()
        mode, is_folder = status.st_mode, stat.S_ISDIR(status.st_mode)
        if not mode & stat.S_IROTH or (is_folder and not mode & stat.S_IXOTH):
            can_enter = is_folder and bool(mode & stat.S_IXOTH)  # It cannot be listed, so what is in it is unknown.
            return can_enter or status.st_uid == uid or status.st_gid in groups or _has_access_list(path)
        return _is_secret_folder(path) if is_folder else stat.S_ISREG(mode) and is_secret_file(path)
    except FileNotFoundError:
        return False
    except OSError:
        return True


def _has_access_list(path: Path) -> bool:
    with suppress(OSError):
        return any("acl" in name for name in os.listxattr(path, follow_symlinks=False))
    return False


def _is_secret_folder(path: Path) -> bool:
    os.scandir(path).close()  # One that cannot be listed cannot be checked.
    return path.name == "auth.conf.d" or (is_credential(str(path)) and not path.name.startswith(".env"))


def is_secret_file(path: Path) -> bool:
    if is_credential(str(path)) or holds_a_token(str(path)):
        return True
    if (name := _NAMES.fullmatch(path.name)) is None:
        return False
    with path.open("rb") as file:
        return bool(name["key"] or _SECRET.search(_XML_COMMENT.sub(b"", file.read(_MAX_SETTINGS))))


def _most_crowded(paths: Collection[Path], needed: set[Path]) -> Path:
    """Return the deepest folder that holds over half as many of the paths as any folder that could be hidden does."""
    counts = Counter(folder for path in paths for folder in path.parents if folder not in needed)
    least = max(1, max(counts.values(), default=0) // 2)
    if crowded := [folder for folder, count in counts.items() if count > least]:
        return max(crowded, key=lambda folder: (len(folder.parts), counts[folder], folder))
    folder = Counter(path.parent for path in paths).most_common(1)[0][0]
    raise SetupError(
        f"{folder} has too many private files for the process back end to hide, which is at most {MAX_HIDDEN} in all. "
        "Move them into one private folder, or use --backend docker."
    )
