"""Copying a state folder, while its proxy runs or not. The copy is itself a state folder."""

import os
import shutil
import sqlite3
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

from egressgate.proxy.audit.disk import sync
from egressgate.proxy.audit.files import open_all
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.state import StateDir
from egressgate.proxy.store.sqlite import copy_database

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
