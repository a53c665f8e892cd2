"""The index's tables. All times are milliseconds since 1970.

The index holds no record, only where each one is in the log and what it counts for. The fields that can be searched
repeat a great deal, so each combination of them is stored once, as a *flow*, a *kind* and a *source*. A filter is
tested on those three small tables, and the records then follow from their ids.
"""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import lru_cache, partial
from itertools import batched, product, repeat
from operator import attrgetter

from egressgate.proxy.audit.attempts import NOTHING, Attempts, Counts, Entry, OpenAttempt
from egressgate.proxy.audit.chain import to_milliseconds
from egressgate.proxy.common.errors import SetupError

VERSION = 2
"""Raise this whenever the tables or their meaning change. An index of another version is built again."""

MINUTE, HOUR, DAY = 60_000, 3_600_000, 86_400_000
SUM_STEPS = (DAY, HOUR)
FLOW_FIELDS = ("agent", "host", "port", "team", "principal", "rule", "credential", "refusal", "why")
KIND_FIELDS = ("event", "verdict", "reason", "operation", "repository")
DIMENSIONS = {"flow": FLOW_FIELDS, "kind": KIND_FIELDS, "source": ("client",)}
"""Each is a column of `records`, which refers to the table whose name is its plural."""
EVERY_KIND = 0
COUNTS = Counts._fields
OUTCOMES = ("passed", "refused", "reported", "waiting")
"""The counts of attempts, as against those of what the attempts moved."""
REACHED = "(passed OR bytes_up)"
"""The condition that a record shows contact with an origin. An attempt that is cut short has had that too."""
ADD_COUNTS = ", ".join(f"{name} = {name} + excluded.{name}" for name in COUNTS)
"""What an upsert does to add its counts to those of the row that is there."""

SCHEMA = f"""
BEGIN;

-- Who went where. A refusal's flow also has its verdict, as `refusal`, and its reason, as `why`.
-- The first record by which the flow reached its origin is `first_n`.
CREATE TABLE flows (id INTEGER PRIMARY KEY, {", ".join(FLOW_FIELDS)}, first_n, first_time);
CREATE INDEX flows_by_fields ON flows ({", ".join(FLOW_FIELDS)});
CREATE INDEX flows_by_agent ON flows (agent, team);
CREATE INDEX flows_by_place ON flows (host, port, rule, refusal, why, credential);
CREATE INDEX flows_by_start ON flows (first_time, first_n);

CREATE TABLE kinds (id INTEGER PRIMARY KEY, {", ".join(KIND_FIELDS)});
CREATE INDEX kinds_by_fields ON kinds ({", ".join(KIND_FIELDS)});

CREATE TABLE sources (id INTEGER PRIMARY KEY, client UNIQUE);

-- `n` is the record's `seq`, unless the log is out of order. Its bytes moved up to `delay` before its `time`.
-- `attempt` is the `n` of its attempt's first record.
CREATE TABLE records (
    n INTEGER PRIMARY KEY, time INTEGER, {", ".join(COUNTS)}, delay, file, offset,
    flow INTEGER, kind INTEGER, source INTEGER, attempt INTEGER, is_traffic
);
-- Each of these two holds the other's column, so a filter on both need not read the records that fail it.
CREATE INDEX records_by_flow ON records (flow, n, kind);
CREATE INDEX records_by_kind ON records (kind, n, flow);
CREATE INDEX records_by_source ON records (source);
CREATE INDEX records_by_attempt ON records (attempt) WHERE attempt != n;

-- Which records lie in each minute, and when the earliest of their bytes may have moved. A clock may be set back, so
-- the ranges of two minutes may overlap.
CREATE TABLE minutes (start INTEGER PRIMARY KEY, first_n, last_n, earliest);

-- Each flow's counts in each hour and in each day: for each kind, and as the kind {EVERY_KIND} for all together.
CREATE TABLE sums (
    step INTEGER, kind INTEGER, start INTEGER, flow INTEGER, {", ".join(COUNTS)}, PRIMARY KEY (step, kind, start, flow)
) WITHOUT ROWID;

-- The log's files, by the `seq` of their first records.
CREATE TABLE files (file INTEGER PRIMARY KEY, first_n, last_n);

-- The attempts whose outcome a later record may still change.
CREATE TABLE open_attempts (id, place, first, outcome, verdict, PRIMARY KEY (id, place)) WITHOUT ROWID;

CREATE TABLE position (seq, seal);
INSERT INTO position VALUES (0, '');

PRAGMA user_version = {VERSION};
COMMIT;
"""

BATCH = 10_000
"""How many records to add or remove at a time."""
_IDS_REMEMBERED = 20_000
COUNTS_FOR_SOMETHING = f"({' OR '.join(COUNTS)})"
_SUM_LEVELS = tuple(product(SUM_STEPS, (f"{EVERY_KIND}", "kind")))
_who_and_where = attrgetter(*FLOW_FIELDS[:-2])
_kind_of = attrgetter(*KIND_FIELDS)

type _Ids = Callable[[tuple[object, ...]], int]


class Stale(Exception):
    """The index does not describe the log that is there, so it must be built again."""


class IndexTables:
    """Adds records to an index, and takes them out. After any exception, it no longer agrees with its database."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._overruled: list[int] = []
        self._attempts = Attempts[int](lambda n, is_outcome: None if is_outcome else self._overruled.append(n))
        for id, place, *attempt in database.execute("SELECT * FROM open_attempts ORDER BY outcome"):
            self._attempts.open[id, place] = OpenAttempt(*attempt)
        self._last_n: int = database.execute("SELECT coalesce(max(n), 0) FROM records").fetchone()[0]
        self._forget_ids()

    def add(self, file: int, entries: Iterable[tuple[Entry, int]]) -> None:
        """Take in records that follow each other in one file, each with its offset."""
        were_open, rows = dict(self._attempts.open), {}
        flow_id, kind_id, source_id = self._ids
        for entry, offset in entries:
            n = self._last_n = max(self._last_n + 1, entry.seq)
            refusal = (entry.verdict, entry.why) if entry.is_refusal else (None, None)
            ids = flow_id(_who_and_where(entry) + refusal), kind_id(_kind_of(entry)), source_id((entry.client,))
            about = entry.delay, file, offset, *ids, self._attempts.follow(entry, n), entry.is_traffic
            rows[n] = [n, to_milliseconds(entry.time), *entry.counts, *about]
        while self._overruled:
            n = self._overruled.pop()
            if n in rows:
                rows[n][2 : 2 + len(COUNTS)] = NOTHING
            else:
                self._uncount(n)
        first = min(rows)
        self._database.executemany(f"INSERT INTO records VALUES ({', '.join('?' * len(rows[first]))})", rows.values())
        self._database.execute(
            "INSERT INTO files VALUES (?, ?, ?) ON CONFLICT (file) DO UPDATE SET last_n = excluded.last_n",
            (file, first, self._last_n),
        )
        self._derive(first, self._last_n)
        self._save_open_attempts(were_open)

    def _derive(self, first: int, last: int) -> None:
        """Bring the tables that follow from `records` up to date with these new ones."""
        self._add_to_sums(first, last, 1)
        self._database.execute(
            f"""INSERT INTO minutes SELECT time - time % {MINUTE}, min(n), max(n), min(time - delay) FROM records
            WHERE n BETWEEN ? AND ? GROUP BY 1
            ON CONFLICT (start) DO UPDATE SET last_n = excluded.last_n, earliest = min(earliest, excluded.earliest)""",
            (first, last),
        )
        firsts = self._database.execute(
            f"""SELECT n, min(time), flow FROM records NOT INDEXED WHERE n BETWEEN ? AND ? AND {REACHED}
            GROUP BY flow""",
            (first, last),
        )
        self._database.executemany(
            "UPDATE flows SET first_n = ?1, first_time = ?2 WHERE id = ?3 AND coalesce(first_time > ?2, true)",
            firsts.fetchall(),
        )

    def _save_open_attempts(self, were_open: dict[tuple[str, int], OpenAttempt[int]]) -> None:
        are_open = self._attempts.open
        ended, changed = were_open.keys() - are_open.keys(), are_open.items() - were_open.items()
        self._database.executemany("DELETE FROM open_attempts WHERE (id, place) = (?, ?)", ended)
        self._database.executemany("REPLACE INTO open_attempts VALUES (?, ?, ?, ?, ?)", (a + b for a, b in changed))

    def _uncount(self, n: int) -> None:
        """Take back what a decision counted for, now that a later record has overruled it."""
        self._subtract(n, n)
        self._database.execute(f"UPDATE records SET {' = 0, '.join(OUTCOMES)} = 0 WHERE n = ?", (n,))

    def remove(self, first: int, last: int) -> None:
        self._subtract(first, last)
        span = (first, last)
        within = "FROM records WHERE n BETWEEN ? AND ?"
        used = self._database.execute(f"SELECT {', '.join(DIMENSIONS)} {within}", span).fetchall()
        self._database.execute(f"DELETE {within}", span)
        for at, table in enumerate(DIMENSIONS):
            self._database.executemany(
                f"DELETE FROM {table}s WHERE id = ? AND NOT EXISTS (SELECT 1 FROM records WHERE {table} = id)",
                {(ids[at],) for ids in used},
            )
        self._database.execute(
            """DELETE FROM minutes WHERE last_n BETWEEN ? AND ?
            AND NOT EXISTS (SELECT 1 FROM records WHERE n BETWEEN first_n AND last_n)""",
            span,
        )
        self._forget_ids()

    def _subtract(self, first: int, last: int) -> None:
        """Take these records out of the sums, and out of their flows' first attempts."""
        span = {"first": first, "last": last}
        self._add_to_sums(first, last, -1)
        for step, kind in _SUM_LEVELS:
            keys = self._database.execute(
                f"""SELECT DISTINCT {step}, {kind}, time - time % {step}, flow FROM records
                WHERE n BETWEEN :first AND :last""",
                span,
            )
            self._database.executemany(
                f"DELETE FROM sums WHERE (step, kind, start, flow) = (?, ?, ?, ?) AND NOT {COUNTS_FOR_SOMETHING}",
                keys.fetchall(),
            )
        self._database.execute(
            f"""UPDATE flows SET (first_n, first_time) =
                (SELECT n, time FROM records WHERE flow = id AND n > :last AND {REACHED} ORDER BY n LIMIT 1)
            WHERE id IN (SELECT flow FROM records WHERE n BETWEEN :first AND :last)
            AND first_n BETWEEN :first AND :last""",
            span,
        )

    def _add_to_sums(self, first: int, last: int, sign: int) -> None:
        sums = ", ".join(f"{sign} * sum({name}) AS {name}" for name in COUNTS)
        counts = ", ".join(COUNTS)
        levels = (
            f"SELECT {step}, {kind}, time - time % {step}, flow, {counts} FROM finest" for step, kind in _SUM_LEVELS
        )
        self._database.execute(
            f"""WITH finest AS (
                SELECT flow, kind, time - time % {SUM_STEPS[-1]} AS time, {sums} FROM records NOT INDEXED
                WHERE n BETWEEN ? AND ? AND {COUNTS_FOR_SOMETHING} GROUP BY 1, 2, 3
            )
            INSERT INTO sums {" UNION ALL ".join(levels)} WHERE true
            ON CONFLICT (step, kind, start, flow) DO UPDATE SET {ADD_COUNTS}""",
            (first, last),
        )

    def _forget_ids(self) -> None:
        self._ids: list[_Ids] = [
            lru_cache(_IDS_REMEMBERED)(partial(self._id_of, f"{name}s", fields)) for name, fields in DIMENSIONS.items()
        ]

    def _id_of(self, table: str, fields: tuple[str, ...], values: tuple[object, ...]) -> int:
        """Return the id of the flow, kind or source with these values, which is added if it is new."""
        row = f"({', '.join('?' * len(fields))})"
        columns = f"({', '.join(fields)})"
        if found := self._database.execute(f"SELECT id FROM {table} WHERE {columns} IS {row}", values).fetchone():
            return int(found[0])
        return self._database.execute(f"INSERT INTO {table} {columns} VALUES {row}", values).lastrowid or 0


@contextmanager
def temporary_index(entries: Iterable[Entry]) -> Iterator[sqlite3.Connection]:
    """Index some records for one command's sums. What does not fit in memory goes to a temporary file."""
    try:
        with closing(sqlite3.connect("")) as database:
            database.executescript(f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -64000; {SCHEMA}")
            tables = IndexTables(database)
            for batch in batched(entries, BATCH):
                tables.add(0, zip(batch, repeat(0)))
            yield database
    except sqlite3.OperationalError as error:
        raise SetupError(f"The log cannot be summed up: {error}. Set TMPDIR to a folder with more room.") from None
