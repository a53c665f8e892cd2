"""Keeping the index in step with the log. Each batch is one transaction, so the process may be killed at any time."""

import sqlite3
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import msgspec

from egressgate.proxy.audit.attempts import OpenTunnels
from egressgate.proxy.audit.chain import Record
from egressgate.proxy.audit.cursor import Batch, Cursor, Position
from egressgate.proxy.audit.entries import Entry
from egressgate.proxy.audit.files import by_first_seq, open_all
from egressgate.proxy.audit.filter import NAMES
from egressgate.proxy.audit.times import to_milliseconds
from egressgate.proxy.history.schema import (
    ADD_COUNTS,
    COUNTS,
    DIMENSIONS,
    EVERY_KIND,
    KIND_FIELDS,
    MINUTE,
    SUM_STEPS,
    Stale,
)

_BATCH = 10_000
_IDS_REMEMBERED = 20_000
_COUNTS_FOR_SOMETHING = f"({' OR '.join(COUNTS)})"
_SUM_LEVELS = tuple(product(SUM_STEPS, (f"{EVERY_KIND}", "kind")))
_PASSED = 2
"""Where `passed` is in a row of `records`."""

type _Ids = Callable[[tuple[object, ...]], int]


class Writer:
    """After any exception, this no longer agrees with its database. Make a new one."""

    def __init__(self, database: sqlite3.Connection, log: Path) -> None:
        self._database, self._log = database, log
        self._cursor = Cursor(log, Position(*database.execute("SELECT seq, seal FROM position").fetchone() or ()))
        self._tunnels = OpenTunnels[int](database.execute("SELECT id, n FROM tunnels ORDER BY n"))
        self._last_n: int = database.execute("SELECT coalesce(max(n), 0) FROM records").fetchone()[0]
        self.has_shrunk = False
        """True once all the records of some file have been dropped."""
        self._forget_ids()

    @property
    def position(self) -> Position:
        return self._cursor.position

    def advance(self) -> bool:
        """Take in one batch of the log's new records. Return whether there were any."""
        batch = self._cursor.read(_BATCH)
        if batch.replaced:
            raise Stale("the log was replaced")
        if batch.records:
            with self._database:
                self._add(batch)
                self._database.execute("UPDATE position SET seq = ?, seal = ?", msgspec.structs.astuple(self.position))
        return bool(batch.records)

    def expire(self) -> bool:
        """Drop one batch of the records whose file has left the log. Return whether there were any."""
        with open_all(self._log) as files:
            kept = by_first_seq(files).keys()
        indexed = {file: span for file, *span in self._database.execute("SELECT * FROM files")}
        if any(file <= self.position.seq for file in kept - indexed.keys()):
            raise Stale("older files were added to the log")
        if not (gone := indexed.keys() - kept):
            return False
        first, end = indexed[file := min(gone)]
        last = min(first + _BATCH, end)
        with self._database:
            self._remove(first, last)
            self._database.execute("UPDATE files SET first_n = ? WHERE file = ?", (last + 1, file))
            self._database.execute("DELETE FROM files WHERE file = ? AND first_n > last_n", (file,))
        self.has_shrunk |= last == end
        return True

    def _add(self, batch: Batch) -> None:
        first, were_open = self._last_n + 1, dict(self._tunnels.unsettled)
        rows: dict[int, list[Any]] = {}
        flow_id, kind_id, source_id = self._ids
        for unchecked, offset in zip(batch.records, batch.offsets, strict=True):
            record, entry = _checked(unchecked)
            n = self._last_n = max(self._last_n + 1, entry.seq)
            kind = tuple(map(record.get, KIND_FIELDS))
            ids = flow_id(_flow_of(entry, record)), kind_id(kind), source_id((entry.client,))
            rows[n] = [n, to_milliseconds(entry.time), *entry.counts, entry.delay, batch.file, offset, *ids]
            if entry.id and (step := entry.step):
                for tunnel, is_attempt in self._tunnels.follow(entry.id, step, n):
                    if not is_attempt and tunnel in rows:
                        rows[tunnel][_PASSED] = 0
                    elif not is_attempt:
                        self._uncount(tunnel)
        self._database.executemany("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows.values())
        self._database.execute(
            "INSERT INTO files VALUES (?, ?, ?) ON CONFLICT (file) DO UPDATE SET last_n = excluded.last_n",
            (batch.file, min(rows, default=first), self._last_n),
        )
        self._derive(first, self._last_n)
        self._save_tunnels(were_open)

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
            "SELECT min(n), time, flow FROM records NOT INDEXED WHERE n BETWEEN ? AND ? AND passed GROUP BY flow",
            (first, last),
        )
        self._database.executemany(
            "UPDATE flows SET first_n = ?, first_time = ? WHERE id = ? AND first_n IS NULL", firsts.fetchall()
        )

    def _save_tunnels(self, were_open: dict[str, int]) -> None:
        still_open = self._tunnels.unsettled
        self._database.executemany("DELETE FROM tunnels WHERE id = ?", zip(were_open.keys() - still_open.keys()))
        self._database.executemany("REPLACE INTO tunnels VALUES (?, ?)", still_open.items() - were_open.items())

    def _uncount(self, n: int) -> None:
        """Take back a tunnel's attempt, now that one of its requests counts in its place."""
        self._subtract(n, n)
        self._database.execute("UPDATE records SET passed = 0 WHERE n = ?", (n,))

    def _remove(self, first: int, last: int) -> None:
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
                f"DELETE FROM sums WHERE (step, kind, start, flow) = (?, ?, ?, ?) AND NOT {_COUNTS_FOR_SOMETHING}",
                keys.fetchall(),
            )
        self._database.execute(
            """UPDATE flows SET (first_n, first_time) =
                (SELECT n, time FROM records WHERE flow = id AND n > :last AND passed ORDER BY n LIMIT 1)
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
                WHERE n BETWEEN ? AND ? AND {_COUNTS_FOR_SOMETHING} GROUP BY 1, 2, 3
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


def _checked(record: Record) -> tuple[Record, Entry]:
    """Check a record's types. One with a wrong type counts for nothing, as in a report, but a search still finds it."""
    try:
        return record, msgspec.convert(record, Entry)
    except msgspec.ValidationError:
        text = {name: value for name in ("time", *NAMES) if isinstance(value := record.get(name), str)}
        seq = record["seq"] if 0 <= record["seq"] <= 2**53 else 0
        return text, msgspec.convert({"time": "", **text, "seq": seq, "count": 0}, Entry)


def _flow_of(entry: Entry, record: Record) -> tuple[object, ...]:
    """Return the values of `FLOW_FIELDS`. A record that names no agent is not an anonymous client's."""
    refusal = (entry.verdict, entry.why) if entry.is_refusal else (None, None)
    who = (entry.team, entry.principal)
    return record.get("agent"), entry.host, entry.port, *who, entry.rule, entry.credential, *refusal
