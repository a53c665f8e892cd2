"""Choosing what to hide in the system's folders.

A sandbox has its user's id and groups, so the kernel would let it read all that they may. It is to see only what any
user of the machine may, less the credentials that were left open to all.
"""

import fcntl
import math
import os
import re
import stat
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.workspace.mounts import holds_a_token, is_credential, may_hold_a_token
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.state import write_public
from egressgate.proxy.common.text import escape_controls
from egressgate.proxy.common.trust import users_state_folder
from egressgate.proxy.common.version import __version__

_MAX_AGE = 86400
_ALWAYS_LISTED = 10_000
"""The entries that are examined at every start in each of the system's folders. Its subfolders have equal shares."""
_SETTLED = 2 * 10**9
"""A change time more recent than this, in nanoseconds, might not move at the next change."""
_OPEN = stat.S_IROTH | stat.S_IXOTH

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


class _Listing(Struct, array_like=True, gc=False):
    changed: int
    size: int
    folders: tuple[bytes, ...]
    suspects: tuple[bytes, ...]


class _Index(Struct):
    version: str
    made: float
    listings: dict[bytes, _Listing]


def suspects(roots: Sequence[Path], is_suspect_name: Callable[[str], bool]) -> list[Path]:
    """Return what is in these folders and is closed to other users, cannot be listed, or has a suspect name.

    Nothing inside a closed folder is returned, and no link is followed.

    Examining half a million files takes seconds, so what was found in each folder is kept, in the user's XDG state
    folder, which no sandbox can write. A folder is listed again once its change time moves, which any new name in it
    causes. A file's own chmod does not move that time, so /etc and the top of every other tree are always listed, and
    the rest daily.
    """
    with ExitStack() as stack:
        if (index := _load()) is None:
            with suppress(OSError):  # Sandboxes that start together wait for one to do the work.
                _file().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                fcntl.flock(stack.enter_context(_file().with_suffix(".lock").open("ab")), fcntl.LOCK_EX)
            index = _load() or _Index(__version__, time.time(), {})
        walk = _Walk(index.listings, is_suspect_name)
        for root in roots:
            walk.through(bytes(root), is_always_listed=root == Path("/etc"))
        if walk.has_news:
            with suppress(SetupError):  # Without the file, the next start is only slower.
                write_public(_file(), msgspec.msgpack.encode(index))
    return [Path(os.fsdecode(path)) for path in walk.found]


class _Walk:
    def __init__(self, listings: dict[bytes, _Listing], is_suspect_name: Callable[[str], bool]) -> None:
        self._listings, self._is_suspect_name = listings, is_suspect_name
        self.found: list[bytes] = []
        self.has_news = False

    def through(self, root: bytes, *, is_always_listed: bool) -> None:
        trees = self._visit(root, math.inf)[1]
        for tree in trees:
            share, pending = math.inf if is_always_listed else _ALWAYS_LISTED / len(trees), deque([tree])
            while pending:
                spent, folders = self._visit(pending.popleft(), share)
                share -= spent
                pending += folders

    def _visit(self, folder: bytes, share: float) -> tuple[int, Sequence[bytes]]:
        """Note a folder's suspects. Return how much of the share that took, and its subfolders."""
        spent, listing = 0, self._listings.get(folder)
        try:
            status = os.lstat(folder)
            if status.st_mode & _OPEN != _OPEN or not stat.S_ISDIR(status.st_mode):
                raise PermissionError
            if listing is None or listing.changed != status.st_ctime_ns or 0 < listing.size <= share:
                known, listing = listing, self._list(folder, status.st_ctime_ns)
                self._listings[folder] = listing
                self.has_news |= listing != known
                spent = listing.size if listing.size <= share else 0
        except FileNotFoundError:
            return 0, ()
        except OSError:
            self.found.append(folder)
            return 0, ()
        if listing.suspects:
            self.found += [folder + name for name in listing.suspects]
        return spent, listing.folders and [folder + name for name in listing.folders]

    def _list(self, folder: bytes, changed: int) -> _Listing:
        is_settled = time.time_ns() - changed > _SETTLED
        path, folders, suspects = os.fsdecode(folder), [], []
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)  # Then the kernel walks no whole path for each file.
        try:
            entries = list(os.scandir(descriptor))
            for entry in entries:
                if entry.is_symlink():
                    continue
                if self._is_suspect_name(f"{path}/{entry.name}") or not (entry.is_dir() or _is_public(entry)):
                    suspects.append(b"/" + os.fsencode(entry.name))
                if entry.is_dir():
                    folders.append(b"/" + os.fsencode(entry.name))
        finally:
            os.close(descriptor)
        return _Listing(changed if is_settled else 0, len(entries), tuple(folders), tuple(suspects))


def _is_public(entry: os.DirEntry[str]) -> bool:
    try:
        return bool(entry.stat().st_mode & stat.S_IROTH)
    except FileNotFoundError:
        return True


def _load() -> _Index | None:
    with suppress(OSError, msgspec.DecodeError):
        index = msgspec.msgpack.decode(_file().read_bytes(), type=_Index)
        if index.version == __version__ and 0 <= time.time() - index.made < _MAX_AGE:
            return index
    return None


def _file() -> Path:
    return users_state_folder() / "system-index"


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
