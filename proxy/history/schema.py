"""The index's tables. All times are milliseconds since 1970.

The index holds no record, only where each one is in the log and what it counts for. The fields that can be searched
repeat a great deal, so each combination of them is stored once, as a *flow*, a *kind* and a *source*. A filter is
tested on those three small tables, and the records then follow from their ids.
"""

import sqlite3
from pathlib import Path

VERSION = 1
"""Raise this whenever the tables or their meaning change. An index of another version is built again."""

MINUTE, HOUR, DAY = 60_000, 3_600_000, 86_400_000
SUM_STEPS = (DAY, HOUR)
FLOW_FIELDS = ("agent", "host", "port", "team", "principal", "rule", "credential", "refusal", "why")
KIND_FIELDS = ("event", "verdict", "reason", "operation")
DIMENSIONS = {"flow": FLOW_FIELDS, "kind": KIND_FIELDS, "source": ("client",)}
"""Each is a column of `records`, which refers to the table whose name is its plural."""
EVERY_KIND = 0
COUNTS = ("passed", "refused", "bytes_up", "bytes_down")
ADD_COUNTS = ", ".join(f"{name} = {name} + excluded.{name}" for name in COUNTS)
"""What an upsert does to add its counts to those of the row that is there."""

_TABLES = f"""
BEGIN;

-- Who went where. A refusal's flow also has its verdict, as `refusal`, and its reason, as `why`.
-- The flow's first attempt that passed is the record `first_n`.
CREATE TABLE flows (id INTEGER PRIMARY KEY, {", ".join(FLOW_FIELDS)}, first_n, first_time);
CREATE INDEX flows_by_fields ON flows ({", ".join(FLOW_FIELDS)});
CREATE INDEX flows_by_agent ON flows (agent, team);
CREATE INDEX flows_by_place ON flows (host, port, rule, refusal, why, credential);
CREATE INDEX flows_by_start ON flows (first_time, first_n);

CREATE TABLE kinds (id INTEGER PRIMARY KEY, {", ".join(KIND_FIELDS)});
CREATE INDEX kinds_by_fields ON kinds ({", ".join(KIND_FIELDS)});

CREATE TABLE sources (id INTEGER PRIMARY KEY, client UNIQUE);

-- `n` is the record's `seq`, unless the log is out of order. Its bytes moved up to `delay` before its `time`.
CREATE TABLE records (
    n INTEGER PRIMARY KEY, time INTEGER, {", ".join(COUNTS)}, delay, file, offset,
    flow INTEGER, kind INTEGER, source INTEGER
);
-- Each of these two holds the other's column, so a filter on both need not read the records that fail it.
CREATE INDEX records_by_flow ON records (flow, n, kind);
CREATE INDEX records_by_kind ON records (kind, n, flow);
CREATE INDEX records_by_source ON records (source);

-- Which records lie in each minute, and when the earliest of their bytes may have moved. A clock may be set back, so
-- the ranges of two minutes may overlap.
CREATE TABLE minutes (start INTEGER PRIMARY KEY, first_n, last_n, earliest);

-- Each flow's counts in each hour and in each day: for each kind, and as the kind {EVERY_KIND} for all together.
CREATE TABLE sums (
    step INTEGER, kind INTEGER, start INTEGER, flow INTEGER, {", ".join(COUNTS)}, PRIMARY KEY (step, kind, start, flow)
) WITHOUT ROWID;

-- The log's files, by the `seq` of their first records.
CREATE TABLE files (file INTEGER PRIMARY KEY, first_n, last_n);

-- The tunnels that count as attempts until a request follows.
CREATE TABLE tunnels (id TEXT PRIMARY KEY, n) WITHOUT ROWID;

CREATE TABLE position (seq, seal);
INSERT INTO position VALUES (0, '');

PRAGMA user_version = {VERSION};
COMMIT;
"""

_SETTINGS = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA wal_autocheckpoint = 0;
PRAGMA journal_size_limit = 0;
PRAGMA temp_store = MEMORY;
PRAGMA cache_size = -32000;
PRAGMA hard_heap_limit = 200000000;
"""


class Stale(Exception):
    """The index does not describe the log that is there, so it must be built again."""


def connect(path: Path) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=1)
    try:
        database.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
        database.executescript(_SETTINGS)
        if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
            database.executescript(_TABLES)
        if database.execute("PRAGMA user_version").fetchone() != (VERSION,):
            raise Stale("another version of egressgate made it")
    except BaseException:
        database.close()
        raise
    return database
