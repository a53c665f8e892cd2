"""The record of the policy that the user last accepted. It is kept outside the project, so no pull can bring one.

The record holds a copy of every file of the policy. A later version is compared with that copy as `diff` would, and
counts as accepted if it opens nothing more. A digest would not do: it cannot tell a change that only narrows.
"""

import errno
import fcntl
import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from egressgate.proxy.common.errors import SHORTAGES, EgressError, SetupError
from egressgate.proxy.common.paths import stamp
from egressgate.proxy.common.state import is_locked, locked, write_public
from egressgate.proxy.common.trust import make_record_folder, users_state_folder
from egressgate.proxy.policy.load.files import ON_DISK, Files
from egressgate.proxy.server.settings import Settings

if TYPE_CHECKING:
    from egressgate.proxy.policy.diff.diff import PolicyChange
    from egressgate.proxy.policy.policy import Policy


class _Copy(Struct):
    """A policy's files, each under its path from the policy's folder."""

    identities: dict[bytes, bytes] = {}
    contents: dict[bytes, bytes] = {}


class Snapshot(Files):
    """A policy's files. Each is read from `source` only once, so that what is shown is what gets accepted."""

    def __init__(self, policy: Path, source: Files | None = ON_DISK, copy: _Copy | None = None) -> None:
        self._policy, self._source = policy, source
        self.copy = copy or _Copy()

    @property
    def paths(self) -> list[Path]:
        return [self._path(key) for key in self.copy.contents]

    def identity(self, path: Path) -> str:
        key = self._key(path)
        if self._source and key not in self.copy.identities:
            self.copy.identities[key] = os.fsencode(self._source.identity(path))
        return os.fsdecode(self.copy.identities.get(key, key))

    def read(self, path: Path, max_bytes: int) -> bytes:
        key = self._key(path)
        if key not in self.copy.contents:
            if not self._source:
                raise FileNotFoundError(errno.ENOENT, "it was not there when the policy was accepted")
            self.copy.contents[key] = self._source.read(path, max_bytes)
        return self.copy.contents[key][:max_bytes]

    def with_file(self, path: Path, data: bytes) -> "Snapshot":
        """Return these files, with other contents for one of them."""
        identity = self.identity(path)
        changed = {self._key(each): data for each in (path, *self.paths) if self.identity(each) == identity}
        return Snapshot(self._policy, self._source, _Copy(dict(self.copy.identities), self.copy.contents | changed))

    def is_on_disk(self) -> bool:
        with suppress(OSError):
            return all(ON_DISK.read(self._path(key), len(data) + 1) == data for key, data in self.copy.contents.items())
        return False

    def _key(self, path: Path) -> bytes:
        folder = self._policy.parent
        return bytes(path.relative_to(folder) if path.is_relative_to(folder) else path)

    def _path(self, key: bytes) -> Path:
        return self._policy.parent / os.fsdecode(key)


class Review(Struct, frozen=True):
    """A version of the policy, and how it stands to the one that the user accepted."""

    policy: "Policy"
    files: Snapshot
    widenings: "list[PolicyChange] | None"
    """None if no version is on record."""

    @property
    def is_accepted(self) -> bool:
        return self.widenings == []


class Acceptance:
    """One policy's entry in the record."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        policy, self._folder = settings.policy, users_state_folder() / "policies"
        name = _hash(Path(os.path.realpath(policy.parent), policy.name))
        self._record = self._folder / name
        self._requirement = self._folder / f"{name}.{_hash(os.path.realpath(settings.state_dir))}"
        """An empty folder, which is locked while a sandbox needs this proxy to load only what is accepted."""

    def review(self, files: Files = ON_DISK) -> Review:
        """Load the policy, and compare it with the accepted one.

        A narrower one takes that one's place on record, so that going back to the wider one needs another look.
        """
        snapshot = Snapshot(self._settings.policy, files)
        policy = self._settings.load_policy(files=snapshot)
        with self.locked():
            accepted = self._read()
            widenings = [] if accepted == snapshot.copy else self._widenings(accepted, policy)
            # A proxy may be looking at a version that `allow` has since extended.
            if widenings == [] and accepted != snapshot.copy and snapshot.is_on_disk():
                with suppress(SetupError):
                    self.accept(snapshot)
        return Review(policy, snapshot, widenings)

    def accept(self, files: Snapshot) -> None:
        with self._writing():
            write_public(self._record, msgspec.msgpack.encode(files.copy), 0o600)

    def revoke(self) -> None:
        if self._record.exists():
            with self._writing():
                self._record.unlink()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep others from reading the record, while a policy's file and its copy there change together."""
        with locked(self._folder) if os.access(self._folder, os.R_OK) else nullcontext():  # Nothing is on record.
            yield

    def require(self) -> int:
        """Have this state folder's proxy load only what is accepted, until the descriptor that is returned closes."""
        with self._writing():
            self._requirement.mkdir(exist_ok=True)
            descriptor = os.open(self._requirement, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        return descriptor

    @property
    def is_required(self) -> bool:
        """A shortage of descriptors must not lift the requirement."""
        return self._ask_if_required() is not False

    def stamp(self) -> object:
        """Return a value that changes when a policy that had to wait may no longer have to, or None in a shortage."""
        is_required = self._ask_if_required()
        return None if is_required is None else (stamp(self._record), is_required)

    def _ask_if_required(self) -> bool | None:
        if not self._requirement.exists():
            return False
        with suppress(OSError), self.locked():  # Otherwise two that ask would see each other's lock.
            return is_locked(self._requirement, against=fcntl.LOCK_EX)
        return None

    def _read(self) -> _Copy | None:
        try:
            return msgspec.msgpack.decode(self._record.read_bytes(), type=_Copy)
        except (OSError, msgspec.DecodeError) as error:
            if getattr(error, "errno", None) in SHORTAGES:
                raise
            return None

    def _widenings(self, accepted: _Copy | None, policy: "Policy") -> "list[PolicyChange] | None":
        from egressgate.proxy.policy.diff.diff import diff  # A start with an unchanged policy does not wait for this.

        try:
            earlier = accepted and self._settings.load_policy(files=Snapshot(self._settings.policy, None, accepted))
        except EgressError:  # It was accepted under other limits, or by a release that read it otherwise.
            return None
        return [change for change in diff(earlier, policy, time.time()) if change.opens] if earlier else None

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            make_record_folder(self._folder)
            yield
        except (OSError, SetupError) as error:
            why = getattr(error.__context__ if isinstance(error, SetupError) else error, "strerror", error)
            raise SetupError(
                f"Cannot record the policy in {self._folder}: {why}. Set XDG_STATE_HOME to a folder of yours."
            ) from None


def _hash(path: str | Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
