"""Switching from SQLite to Redis, which must lift no halt."""

import sqlite3
from pathlib import Path

from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.store.database import StoreError
from egressgate.proxy.store.redis import CLOSING, RedisDatabase
from egressgate.proxy.store.sqlite import add_rows, read_database

_HANDED_OVER = "handed_over"
"""The kind of the entries that say what Redis has been given, so that a halt which is lifted there stays lifted."""


def hand_over_closings(own: Path, shared: RedisDatabase) -> None:
    """Give Redis whatever closes access in a proxy's own store, if it has one."""
    if not own.exists():
        return
    try:
        rows = read_database(own).rows
        marks = {name: (_HANDED_OVER, " ".join(name)) for name in rows if name[0] in CLOSING}
        if new := {name: rows[name] for name, mark in marks.items() if rows.get(mark) != rows[name]}:
            shared.save_last(new)
            add_rows(own, {marks[name]: text for name, text in new.items()})
    except (OSError, sqlite3.Error, StoreError) as error:
        why = str(error).rstrip(".")
        raise SetupError(
            f"Cannot give Redis the halts in {own}: {why}. To start without them, move it aside."
        ) from None
