"""The record of which projects are the user's own. It is kept outside them, so that none can vouch for itself.

A record names folders by their identity as well as their path, so it does not pass to another clone at the same path.
"""

import ctypes
import hashlib
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from egressgate.proxy.common.errors import SetupError, trying_to

STATE_FOLDER = ".egressgate"
_RECORDS = "trust"
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME = -100, 0x100, 0x800
_STATX = struct.Struct("=I76xqI164x")
"""Of `struct statx`, the mask and the two parts of the time of birth."""

type _Identity = tuple[int, int]
"""An inode number and a time of birth. The number alone is given to the next folder as soon as one is deleted."""


class _Record(Struct, frozen=True):
    path: bytes
    folder: _Identity
    state: _Identity | None = None
    """None until the project has a state folder. The first one is then the user's."""
    reviewed: bool = False

    @property
    def place(self) -> Path:
        return Path(os.fsdecode(self.path))


class Project:
    """A folder that holds a policy and a state folder, or that will."""

    def __init__(self, folder: Path) -> None:
        self.folder = Path(os.path.realpath(folder))
        self.state = self.folder / STATE_FOLDER

    @property
    def is_recorded(self) -> bool:
        """Whether the project, with the state folder that it now has, is on record as the user's own."""
        record = self._read()
        return record is not None and record.state in (None, _identity(self.state))

    @property
    def is_reviewed(self) -> bool:
        """Whether the user has vouched for the project's other files too. Making a state folder does not do that."""
        record = self._read()
        return record is not None and record.reviewed

    @property
    def has_state(self) -> bool:
        """Whether the state folder holds anything. A running sandbox keeps its place with only a `.gitignore`."""
        if not os.path.lexists(self.state):
            return False
        with suppress(OSError):
            return self.state.is_symlink() or any(entry.name != ".gitignore" for entry in self.state.iterdir())
        return True

    def record(self, *, reviewed: bool = False) -> None:
        """Put the project on record, with whatever its state folder now holds."""
        state = _identity(self.state) if os.path.lexists(self.state) else None
        record = _Record(bytes(self.folder), _identity(self.folder), state, reviewed or self.is_reviewed)
        if record == self._read():
            return
        file = self._file
        with trying_to(
            f"record the project in {file.parent}",
            "Set XDG_STATE_HOME to a folder of yours, or name the state folder with --state-dir.",
        ):
            make_record_folder(file.parent)
            draft = file.with_suffix(f".{os.urandom(8).hex()}")
            draft.write_bytes(msgspec.json.encode(record))
            draft.replace(file)
            for stale in (name for name, each in _all_records() if not os.path.lexists(each.place)):
                stale.unlink(missing_ok=True)  # Every sandbox's start reads them all.

    def record_if_own(self, *, reviewed: bool = False) -> None:
        """Put the project on record, unless its state folder holds what the user has not accepted.

        A proxy needs no home folder, so it is no error if the record cannot be written.
        """
        if not self.has_state or self.is_recorded:
            with suppress(SetupError):
                self.record(reviewed=reviewed)

    def revoke(self) -> None:
        with trying_to(f"delete {self._file}"):
            self._file.unlink(missing_ok=True)

    def leads_out(self, path: Path) -> bool:
        return not Path(os.path.realpath(path)).is_relative_to(self.folder)

    @property
    def _file(self) -> Path:
        return users_state_folder() / _RECORDS / f"{hashlib.sha256(bytes(self.folder)).hexdigest()}.json"

    def _read(self) -> _Record | None:
        record = _read_record(self._file)
        return record if record and record.folder == _identity(self.folder) else None


def find_project(policy_name: str) -> Path:
    """Return the path from here to the nearest folder that has a policy, or the current folder if none counts.

    The search stays within a repository and below the home folder. It ends at a folder that another user could have
    put a policy in, such as /tmp.
    """
    with suppress(OSError):
        here, home = Path.cwd(), os.path.realpath(os.path.expanduser("~"))  # noqa: PTH111 - There may be no home.
        owners = {os.geteuid(), here.stat().st_uid}
        for depth, folder in enumerate(here.parents, 1):
            below = here.parents[depth - 2] if depth > 1 else here
            if any(os.path.lexists(below / name) for name in (policy_name, STATE_FOLDER, ".git")):
                break
            status = folder.stat()
            if home in (str(folder), str(below)) or status.st_uid not in owners or status.st_mode & stat.S_IWOTH:
                break
            if os.path.lexists(policy := folder / policy_name) and policy.lstat().st_uid in owners:
                return Path(*[".."] * depth)
    return Path()


def recorded_projects() -> Iterator[Project]:
    """Yield each project that is on record, and is still the same folder."""
    for _, record in _all_records():
        if record.folder == _identity(record.place):
            yield Project(record.place)


def users_state_folder() -> Path:
    """Return our folder in the user's XDG state folder. A relative XDG_STATE_HOME would be in a project."""
    chosen = Path(os.environ.get("XDG_STATE_HOME", ""))
    usual = Path("/", os.path.expanduser("~/.local/state"))  # noqa: PTH111 - A container's user may have no home.
    return (chosen if chosen.is_absolute() else usual) / "egressgate"


def make_record_folder(folder: Path) -> None:
    if next(filter(Path.exists, (folder, *folder.parents))).stat().st_uid != os.geteuid() == 0:
        # Under `sudo -E`, root would leave folders in the user's home that the user cannot write.
        raise PermissionError(0, "it is another user's", str(folder))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)


def _all_records() -> Iterator[tuple[Path, _Record]]:
    with suppress(OSError):
        for file in (users_state_folder() / _RECORDS).glob("*.json"):
            if record := _read_record(file):
                yield file, record


def _read_record(file: Path) -> _Record | None:
    try:
        return msgspec.json.decode(file.read_bytes(), type=_Record)
    except (OSError, msgspec.DecodeError):
        return None


def _identity(path: Path) -> _Identity:
    try:
        status = path.lstat()
    except OSError:
        return 0, 0
    return status.st_ino, _birth_time(path)


def _birth_time(path: Path) -> int:
    """Return when a file was made, in nanoseconds, or 0 if its file system does not say. `os.stat` lacks this."""
    answer = ctypes.create_string_buffer(_STATX.size)
    if statx := getattr(ctypes.CDLL(None), "statx", None):  # musl has it only from 1.2.5.
        statx(_AT_FDCWD, bytes(path), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, answer)
    known, seconds, nanoseconds = _STATX.unpack(answer)
    return int(seconds * 10**9 + nanoseconds) if known & _STATX_BTIME else 0
