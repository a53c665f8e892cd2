"""Copying a state folder, while its proxy runs or not, and putting the copy back.

The copy is itself a state folder.
"""

import filecmp
import os
import shutil
import sqlite3
import tempfile
import time
from fnmatch import fnmatchcase
from pathlib import Path

from cryptography import x509
from msgspec import Struct, field

from egressgate.proxy.access.store.sqlite import COMPANIONS, Contents, copy_database, read_database, write_database
from egressgate.proxy.audit.disk import sync
from egressgate.proxy.audit.files import first_record, last_record, open_all, read_lines, rotated_files, size_of
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.state import FolderInUse, StateDir, StateLock, read_token
from egressgate.proxy.server.carry_over import CarryOver, Closings

LOG = "audit.jsonl"
DRAFT, REPLACED = ".restoring", "replaced"
"""The folders in which a restore prepares its files, and keeps those that it replaces."""
_NOT_COPIED_AS_FILES = (
    "store.sqlite*",
    f"{LOG}*",
    f".{LOG}.lock",
    "proxy.json",
    "monitoring",
    "history",
    DRAFT,
    REPLACED,
)
"""The store and the log need more care. The rest is made again when it is needed, or is a restore's."""

_KEYS = ("admin-token", "guard/token", "ca.key", "webhook.key")
"""One of these that differs from the backup's was replaced on purpose, perhaps because it had leaked."""
_FROM_THE_CA = ("ca.pem", "ca-bundle.pem")
_EXPORT_POSITIONS = "export-*.json"
_OUT_OF_REACH = (
    *(sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_CANTOPEN),
    *(sqlite3.SQLITE_PERM, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_FULL),
)


def back_up(state: StateDir, target: Path) -> None:
    """Make the new folder `target`. It appears only once it is whole."""
    if not (state.store.exists() or state.ca_certificate.exists()):
        raise SetupError(f"No proxy has run with the state folder {state.path}. Give its path with --state-dir.")
    if os.path.lexists(target):
        raise SetupError(f"{target} is already there, and is left as it is. Name a new folder.")
    if target.resolve().is_relative_to(state.path.resolve()):
        raise SetupError(f"{target} is inside the state folder, and would be lost with it. Name a folder outside.")
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as scratch:
            copy_state(state, draft := StateDir(Path(scratch) / "state"))
            keep_owners_and_sync(state.path, draft.path)
            draft.path.rename(target)
    except sqlite3.Error as error:
        raise SetupError(f"Cannot copy the store {state.store}: {error}. Nothing was saved; try again.") from None
    except OSError as error:
        raise SetupError(f"Cannot back up {state.path} to {target}: {error}. Nothing was saved.") from None


def copy_state(state: StateDir, copy: StateDir) -> None:
    def left_out(folder: str, names: list[str]) -> list[str]:
        patterns = _NOT_COPIED_AS_FILES if Path(folder) == state.path else ()
        return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]

    shutil.copytree(state.path, copy.path, symlinks=True, ignore=left_out)
    if state.store.exists():
        copy_database(state.store, copy.store)
    if (state.path / LOG).exists():
        with open_all(state.path / LOG) as files:
            for file in files:
                (path := copy.path / Path(file.name).name).touch(0o640)
                with path.open("wb") as into:
                    shutil.copyfileobj(file, into)


def keep_owners_and_sync(original: Path, copy: Path) -> None:
    """Give root's copy to the user that the proxy runs as, and see that all of it is on the disk."""
    owner = original.stat()
    for path in (*copy.rglob("*"), copy):
        if os.geteuid() == 0:
            os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)
        if not path.is_symlink():
            sync(path)


class Restored(Struct):
    """What a restore did."""

    carried: CarryOver | None = None
    """None if neither folder has a store."""
    had_later_store: bool = False
    """Whether the store that was replaced could be read, and was a later state of the backup's."""
    could_read_log: bool = False
    log_continues: bool = False
    files: list[str] = field(default_factory=list)
    """The files, other than the store and the log, that were put back."""
    kept_keys: list[str] = field(default_factory=list)
    replaced: Path | None = None
    """The folder that holds what was replaced, if anything was."""


def restore(backup: StateDir, state: StateDir, log: Path | None = None) -> Restored:
    """Restore `backup`, which is left as it is. The state folder stays locked until this process ends.

    `log` is the proxy's audit log, if that is outside its state folder.

    The folder itself stays, since it may be a mount, and its files are replaced one at a time, each in one step. A file
    is first kept in `replaced/`. The store is merged before it is put in place, so a proxy that starts after an
    interruption is never more open than before, and running the restore again completes it.
    """
    if not (backup.store.exists() or backup.ca_certificate.exists()):
        raise SetupError(f"{backup.path} is not a backup. Name a folder that `egressgate backup` made.")
    if any(a.resolve().is_relative_to(b.resolve()) for a, b in ((backup.path, state.path), (state.path, backup.path))):
        raise SetupError(f"{backup.path} and the state folder {state.path} overlap. Name a backup that is outside it.")
    is_new = not state.path.exists()
    if is_new:
        state.create()
    try:
        StateLock(state.path)
        if is_new:
            keep_owners_and_sync(backup.path, state.path)
        return _Restore(backup, state, log or state.path / LOG).run()
    except FolderInUse:
        raise SetupError(
            f"A proxy is using the state folder {state.path}, so nothing was restored. "
            "Stop it first, with `egressgate down` or SIGTERM."
        ) from None
    except (OSError, sqlite3.Error) as error:
        raise SetupError(
            f"Cannot restore {backup.path} to {state.path}: {error}. Nothing is lost. Fix that, and run this again."
        ) from None


class _Restore:
    def __init__(self, backup: StateDir, state: StateDir, log: Path) -> None:
        self._backup, self._state, self._log = backup, state, log
        self._draft = StateDir(state.path / DRAFT)
        self._done = Restored(could_read_log=size_of(log) > 0)

    def run(self) -> Restored:
        draft, done = self._draft, self._done
        shutil.rmtree(draft.path, ignore_errors=True)  # An interrupted restore's may be out of date.
        try:
            copy_state(self._backup, draft)
            done.log_continues = _continues(self._log, draft.path / LOG)
            is_same_deployment = self._merge_stores() or done.log_continues
            keep_owners_and_sync(self._state.path, draft.path)
            self._restore_files(keeps_keys=is_same_deployment)
            self._restore_store()  # Before the log is touched, since that may be the only record of what was closed.
            if not done.log_continues and size_of(draft.path / LOG):
                self._restore_log()
        finally:
            shutil.rmtree(draft.path, ignore_errors=True)
        return done

    def _merge_stores(self) -> bool:
        """Make the new store in the draft. Return whether the one that it replaces may descend from the backup's."""
        draft, has_store = self._draft, self._state.store.exists()
        if not draft.store.exists():
            return False
        backup, later = read_database(draft.store), _read_unless_damaged(self._state.store) if has_store else None
        self._done.carried = carried = CarryOver(backup, later, Closings(draft.path / LOG), Closings(self._log))
        self._done.had_later_store = carried.is_same_store
        draft.store.unlink()
        write_database(draft.store, Contents(backup.lineage, carried.rows))
        return carried.is_same_store if later else has_store

    def _restore_files(self, *, keeps_keys: bool) -> None:
        draft, done = self._draft, self._done
        names = sorted(str(path.relative_to(draft.path)) for path in draft.path.rglob("*") if not _is_folder(path))
        names = [name for name in names if self._differs(name)]
        done.kept_keys = [name for name in names if keeps_keys and name in _KEYS and _is_key(self._state.path / name)]
        left = {*done.kept_keys, *(_FROM_THE_CA if "ca.key" in done.kept_keys else ()), draft.store.name, ".gitignore"}
        left |= {path.name for path in _with_log(draft.path)}
        done.files = [name for name in names if name not in left]
        for name in done.files:
            self._put(name)

    def _restore_store(self) -> None:
        if self._draft.store.exists():
            for ending in COMPANIONS:  # Only a damaged store still has these, and SQLite would apply them to the new.
                self._remove(self._state.store.name + ending)
            self._put(self._state.store.name)

    def _restore_log(self) -> None:
        """Put the backup's log in the place of one that is another chain, or that has lost its end."""
        for path in reversed(_with_log(self._state.path)):
            self._remove(path.name)
        shutil.rmtree(self._state.index, ignore_errors=True)
        for path in _with_log(self._draft.path):
            self._put(path.name)

    def _differs(self, name: str) -> bool:
        old, new = self._state.path / name, self._draft.path / name
        if new.is_symlink():
            return not old.is_symlink() or old.readlink() != new.readlink()
        return not (old.is_file() and filecmp.cmp(old, new, shallow=False))

    def _put(self, name: str) -> None:
        self._keep(name)
        target = self._state.path / name
        self._make_folder(target.parent)
        (self._draft.path / name).replace(target)
        sync(target.parent)

    def _remove(self, name: str) -> None:
        self._keep(name)
        (self._state.path / name).unlink(missing_ok=True)

    def _keep(self, name: str) -> None:
        """Give a file a second name in `replaced/`, so that there is no moment at which it is missing."""
        if not os.path.lexists(path := self._state.path / name):
            return
        if self._done.replaced is None:
            self._make_folder(parent := self._state.path / REPLACED)
            moment = time.strftime("%Y%m%dT%H%M%SZ-", time.gmtime())
            self._done.replaced = parent / Path(tempfile.mkdtemp(prefix=moment, dir=parent)).name
            keep_owners_and_sync(self._state.path, self._done.replaced)
            sync(parent)
        self._make_folder((kept := self._done.replaced / name).parent)
        os.link(path, kept, follow_symlinks=False)
        sync(kept.parent)

    def _make_folder(self, folder: Path) -> None:
        if not folder.exists():
            self._make_folder(folder.parent)
            folder.mkdir(0o700)
            keep_owners_and_sync(self._state.path, folder)
            sync(folder.parent)


def _read_unless_damaged(store: Path) -> Contents | None:
    """A store that is only locked or out of reach is an error, since what it holds would be lost for no reason."""
    try:
        return read_database(store) if store.stat().st_size else None
    except sqlite3.DatabaseError as error:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in _OUT_OF_REACH:
            raise
        return None


def _continues(log: Path, earlier: Path) -> bool:
    """Return whether a log holds the last record of an earlier copy, or has been rotated past it."""
    if not (size_of(log) and size_of(earlier)):
        return False
    with open_all(earlier) as files:
        last = next(filter(None, map(last_record, reversed(files))), None)
    with open_all(log) as files:
        first = next(filter(None, map(first_record, files)), None)
        if not (first and last):
            return first is not None
        seal = str(last.get("hash") or last.get("hmac")).encode()
        return first["seq"] > last["seq"] or any(seal in line for file in files for line in read_lines(file))


def _with_log(folder: Path) -> list[Path]:
    """Return a folder's audit log, oldest file first, after the files that say how far it was exported."""
    paths = (*folder.glob(_EXPORT_POSITIONS), *rotated_files(folder / LOG), folder / LOG)
    return [path for path in paths if path.exists()]


def _is_key(path: Path) -> bool:
    """Return whether a key's file is whole, and so can be what someone replaced the backup's with."""
    try:
        return bool(x509.load_pem_x509_certificate(path.read_bytes()) if path.name == "ca.key" else read_token(path))
    except (OSError, ValueError, SetupError):
        return False


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
