"""The state folder: the deployment's secrets, where its proxy can be found, and the lock that allows one proxy."""

import fcntl
import os
import re
import secrets
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from egressgate.proxy.common.errors import SHORTAGES, SetupError, trying_to
from egressgate.proxy.common.mount_table import mount_table
from egressgate.proxy.common.trust import STATE_FOLDER, Project

ADMIN_TOKEN = "admin-token"
_TOKEN = re.compile(r"[!-~]{16,512}")


class RuntimeInfo(Struct, frozen=True):
    """Where a running proxy listens, so that other commands can find it with no flags."""

    listen: str
    admin: str
    audit_log: str | None
    """The log's path, if it is outside the state folder. The folder itself may be mounted under another path."""
    dns: str | None = None
    shared_store: bool = False


class StateDir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.admin_token = path / ADMIN_TOKEN
        self.guard_token = path / "guard" / "token"
        """This has a folder of its own, which is the only part of the state that the guard's container sees."""
        self.ca_key = path / "ca.key"
        self.ca_certificate = path / "ca.pem"
        self.ca_bundle = path / "ca-bundle.pem"
        self.store = path / "store.sqlite"
        self.index = path / "history"
        """The index of the audit log. It is here wherever the log is, because no sandbox can reach this folder."""
        self.secrets = path / "secrets.yaml"
        self.origin_roots = path / "origin-roots.pem"
        self._runtime_info = path / "proxy.json"

    def create(self) -> None:
        """Make the folder if need be, which records its project as the user's, and see that git ignores all of it."""
        ignore = self.path / ".gitignore"
        with _as_setup_error(self.path):
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            patterns = ignore.read_bytes().splitlines() if ignore.is_file() and not ignore.is_symlink() else []
        if self.path.name == STATE_FOLDER:
            Project(self.path.parent).record_if_own()
        if patterns[-1:] != [b"*"]:  # The last pattern that matches decides.
            write_public(ignore, b"\n".join([*patterns, b"*\n"]))

    def ensure_admin_token(self) -> str:
        return _ensure_token(self.admin_token)

    def ensure_guard_token(self) -> str:
        """Return the token with which a firewall guard may report, and do nothing else."""
        with _as_setup_error(self.guard_token):
            self.guard_token.parent.mkdir(mode=0o700, exist_ok=True)
        return _ensure_token(self.guard_token)

    def announce(self, runtime_info: RuntimeInfo) -> None:
        write_public(self._runtime_info, msgspec.json.encode(runtime_info))

    def runtime_info(self) -> RuntimeInfo | None:
        try:
            return msgspec.json.decode(self._runtime_info.read_bytes(), type=RuntimeInfo)
        except (OSError, msgspec.DecodeError):
            return None


def read_token(path: Path) -> str:
    fix = f"Make one with: (umask 077; openssl rand -hex 32 > {path})"
    with trying_to(f"read the admin token {path}", fix):
        token = path.read_text("utf-8-sig", errors="replace").strip()
    if not _TOKEN.fullmatch(token):
        raise SetupError(f"The admin token in {path} must be one word of at least 16 ASCII characters. {fix}")
    return token


def _ensure_token(path: Path) -> str:
    ensure_secret(path, lambda: f"{secrets.token_urlsafe(32)}\n".encode())
    return read_token(path)


def ensure_secret(path: Path, make: Callable[[], bytes]) -> bytes:
    """Return the secret in `path`, creating it with mode 0600 if needed. Processes that race get the same secret."""
    with _as_setup_error(path):
        if not path.exists():
            with _temporary_copy(path, make()) as temporary, suppress(FileExistsError):
                path.hardlink_to(temporary)
        if path.stat().st_mode & 0o007:
            raise SetupError(f"Anyone on this machine can read {path}. Run: chmod 600 {path}")
        return path.read_bytes()


def write_public(path: Path, data: bytes, mode: int = 0o644) -> None:
    """Replace a file in one step, so that no reader sees half of it."""
    with _as_setup_error(path), _temporary_copy(path, data) as temporary:
        temporary.chmod(mode)
        temporary.replace(path)


@contextmanager
def _temporary_copy(path: Path, data: bytes) -> Iterator[Path]:
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)


@contextmanager
def _as_setup_error(path: Path) -> Iterator[None]:
    with trying_to(f"use {path}", "Fix that, or give another --state-dir."):
        yield


class FolderInUse(SetupError):
    """Another proxy holds the state folder."""


class StateLock:
    """The lock is on the folder itself, so taking it touches no file, and there is no lock file to delete or copy."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._descriptor: int | None = None
        self._mutex = threading.Lock()
        self._mounted_from = _mount_source(folder)
        self.hold()

    def hold(self) -> None:
        """Lock the folder that a restart would use, even if it has been replaced. Raise `SetupError` if that fails."""
        with self._mutex:
            try:
                if self._descriptor is None or not os.path.samestat(os.fstat(self._descriptor), self._folder.stat()):
                    self._acquire()
                source = _mount_source(self._folder)
            except BlockingIOError:
                raise FolderInUse(
                    f"Another proxy is using the state folder {self._folder}. Stop it, or give another --state-dir."
                ) from None
            except OSError as error:
                raise SetupError(f"Cannot use the state folder {self._folder}: {error.strerror}.") from None
        if source != self._mounted_from:  # A mount follows the old folder, and the new one is out of reach.
            raise SetupError(
                "The state folder was moved or replaced on the host. Put it back, or restart the proxy's container."
            )

    def _acquire(self) -> None:
        descriptor = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(descriptor)
            raise
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = descriptor


@contextmanager
def locked(path: Path, how: int = fcntl.LOCK_EX) -> Iterator[None]:
    """Hold a lock on a file or a folder that exists."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A child that was forked meanwhile has the descriptor too.
        os.close(descriptor)


def is_locked(path: Path, against: int = fcntl.LOCK_SH) -> bool:
    """A proxy locks the state folder that it uses. With `against=LOCK_EX`, a shared lock counts too."""
    try:
        with locked(path, against | fcntl.LOCK_NB):
            return False
    except OSError as error:
        if error.errno in SHORTAGES:  # That says nothing about the lock.
            raise
        return isinstance(error, BlockingIOError)


def _mount_source(folder: Path) -> Path | None:
    """If the folder is a mount, as in a container, return the path that its source has at this moment."""
    if not folder.is_mount():
        return None
    return {each.place: each.root for each in mount_table()}.get(folder.resolve())
