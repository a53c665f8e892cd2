"""Where copies and records of changes are kept: in the user's XDG state folder, within bounds of age and size.

Each copy and each record is a folder with a lock. A copy serves one sandbox at a time, and is kept for the next.
"""

import fcntl
import hashlib
import itertools
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Self

import msgspec
from msgspec import Struct

from egressgate.netpolicy.sandbox.workspace.tree import Tree
from egressgate.proxy.common.trust import users_state_folder

DAY, GIB = 86400, 2**30
COPIES_LAST, COPIES_TAKE = 7 * DAY, 40 * GIB
RECORDS_LAST, RECORDS_TAKE = 30 * DAY, 10 * GIB
_PRUNE_EVERY = 600
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class ChangeSource(Struct, kw_only=True):
    """The sandbox and the folder that some changes belong to, with what the filter must know of them."""

    id: str
    """A name that no other sandbox has had."""
    name: str
    name_for_refs: str
    folder: str
    seen_at: list[str]
    """The paths at which the sandbox had the folder."""
    started_in: str
    started: float
    mode: str
    governing: list[str] = []
    left_out: list[str] = []
    readable: list[str] = []
    """The places outside the folder that the sandbox could read."""

    @classmethod
    def read(cls, place: Path) -> Self | None:
        with suppress(OSError, ValueError, msgspec.ValidationError):
            return msgspec.convert(json.loads((place / "origin.json").read_bytes()), cls)
        return None

    def write(self, place: Path) -> None:
        write_whole(place / "origin.json", json.dumps(msgspec.to_builtins(self)).encode())


class Supplied:
    """The ids of the files that a folder's sandboxes have offered for paths that are held back."""

    def __init__(self, folder: str) -> None:
        self._place = home("folders") / key_of(folder)

    def __contains__(self, blob: str) -> bool:
        return (self._place / blob).exists()

    def add(self, blob: str) -> None:
        self._place.mkdir(exist_ok=True)
        (self._place / blob).touch()

    def discard(self, blob: str) -> None:
        (self._place / blob).unlink(missing_ok=True)


def home(kind: str) -> Path:
    """Return the folder of all `copies`, `changes`, `folders` or `drafts`."""
    place = users_state_folder() / "workspaces"
    for each in (place, place / kind):
        each.mkdir(mode=0o700, parents=True, exist_ok=True)
    return Path(os.path.realpath(place / kind))


def key_of(path: str | Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def write_whole(path: Path, data: bytes) -> None:
    draft = path.with_suffix(".new")
    draft.write_bytes(data)
    draft.replace(path)


@contextmanager
def changing(folder: str) -> Iterator[None]:
    """Hold the lock under which a user's folder and its records are changed."""
    with (home("folders") / f"{key_of(folder)}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def take(place: Path) -> IO[str] | None:
    """Lock a copy or a record until the returned file is closed. Return None if a sandbox is using it."""
    with suppress(FileNotFoundError):
        lock = (place / "lock").open("a")
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(lock.fileno()), (place / "lock").stat()):
                return lock
        lock.close()
    return None


def copies_of(folder: str | Path) -> list[Path]:
    return sorted(home("copies").glob(f"{key_of(folder)}-*"))


def copied_folders() -> set[str]:
    return {folder for copy in home("copies").iterdir() if (folder := _folder_of(copy))}


def take_a_copy(folder: Path) -> tuple[Path, IO[str]]:
    """Return a free copy of the folder, or the place for a new one. A copy with an origin has yet to be collected."""
    numbers = itertools.count()
    while True:
        place = home("copies") / f"{key_of(folder)}-{next(numbers)}"
        place.mkdir(exist_ok=True)
        if lock := take(place):
            if not ChangeSource.read(place):
                write_whole(place / "folder", bytes(folder))
                return place, lock
            lock.close()


def remove(place: Path) -> None:
    with Tree(place.parent) as parent:
        parent.remove(place.name)


def retire(place: Path) -> None:
    """Remove a copy or a record. If that is cut short, what is left is not taken for a sandbox's changes."""
    (place / "origin.json").unlink(missing_ok=True)
    remove(place)


def retire_copies(folder: str | Path) -> bool:
    """Remove a folder's copies, with whatever sandboxes have hidden in them. Return whether none had to stay."""
    for place in copies_of(folder):
        if lock := take(place):
            with lock:
                if not ChangeSource.read(place):
                    retire(place)
    return not copies_of(folder)


def seal(copy: Path) -> None:
    """Note that a copy matches its base and that no sandbox has it, so the next start need not read all of it."""
    (copy / "seal").write_bytes(_BOOT_ID.read_bytes())


def unseal(copy: Path) -> int:
    """Return when a copy was sealed, in nanoseconds, or else 0. A restart since then may have cost it some writes."""
    with suppress(FileNotFoundError):
        sealed_at, boot = (copy / "seal").stat().st_ctime_ns, (copy / "seal").read_bytes()
        (copy / "seal").unlink()
        return sealed_at if boot == _BOOT_ID.read_bytes() else 0
    return 0


def note_size(place: Path, size: int) -> None:
    """Record how much a copy or a record holds, and that it was in use until now."""
    write_whole(place / "size", b"%d" % size)


def prune(has_waiting: Callable[[Path], bool]) -> None:
    """Remove the copies and the records that are past their bounds, oldest first. What waits is never removed."""
    marker, now = home("folders") / "pruned", time.time()
    if marker.exists() and 0 <= now - marker.stat().st_mtime < _PRUNE_EVERY:
        return
    marker.touch()
    for draft in home("drafts").iterdir():  # Only a kill leaves one behind.
        if 0 < _use_of(draft)[0] < now - DAY:
            remove(draft)
    for kind, lasts, room, must_stay in (
        ("copies", COPIES_LAST, COPIES_TAKE, ChangeSource.read),
        ("changes", RECORDS_LAST, RECORDS_TAKE, has_waiting),
    ):
        by_age = sorted(((*_use_of(place), place) for place in home(kind).iterdir()), reverse=True)
        for used, size, place in by_age:
            is_due = now - used > lasts or (room < size and place != by_age[0][2]) or _is_orphan(place)
            room -= size
            if is_due and (lock := take(place)):
                with lock:
                    if not must_stay(place):
                        retire(place)
                        room += size


def _use_of(place: Path) -> tuple[float, int]:
    with suppress(OSError, ValueError):
        return (place / "size").stat().st_mtime, int((place / "size").read_bytes())
    with suppress(OSError):
        return place.stat().st_mtime, 0
    return 0, 0


def _is_orphan(copy: Path) -> bool:
    folder = _folder_of(copy)
    return folder is not None and not os.path.isdir(folder)  # noqa: PTH112 - `Path.is_dir` may raise.


def _folder_of(copy: Path) -> str | None:
    with suppress(FileNotFoundError):
        return os.fsdecode((copy / "folder").read_bytes())
    return None
