"""Summing up the records that a filter keeps. The API, the console and `audit report` all get their sums here.

Whole days and hours come from sums that the index holds ready.
"""

import sqlite3
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from enum import StrEnum, auto
from itertools import groupby, islice
from typing import Any

import msgspec

from egressgate.proxy.audit.chain import from_milliseconds
from egressgate.proxy.audit.filter import RecordFilter
from egressgate.proxy.audit.index.queries import Answer, Ranking, Summarise
from egressgate.proxy.audit.index.search import ENDLESS, IndexedRecords, Selection, temporary_names
from egressgate.proxy.audit.index.tables import (
    ADD_COUNTS,
    COUNTS,
    COUNTS_FOR_SOMETHING,
    DAY,
    EVERY_KIND,
    HOUR,
    MINUTE,
    REACHED,
    SUM_STEPS,
)
from egressgate.proxy.policy.agents import ANONYMOUS
from egressgate.proxy.policy.ecosystems import split_version

type Row = dict[str, Any]

_MOST_BARS = 60
_BAR_STEPS = (1000, 5000, 10_000, 30_000, MINUTE, 2 * MINUTE, 5 * MINUTE, 10 * MINUTE, HOUR, 3 * HOUR, 6 * HOUR)
_LONGEST_EMPTY_SPAN = 31 * DAY
_COUNTS = ", ".join(COUNTS)
_COLUMNS = {
    "agent": f"coalesce(agent, '{ANONYMOUS}')",
    "verdict": "refusal",
    "reason": "why",
    "count": "refused + reported",
}
"""The fields and sums of a ranking that are not columns of that name."""
_IS_REFUSAL = "verdict IN ('deny', 'would_deny')"
_INDEXES = {"agent": "flows_by_agent", "host": "flows_by_place", "first_time": "flows_by_start"}
_DEEDS = {
    "push": "pushes",
    "delete": "pushes",
    "tool": "tools",
    "hosted_tool": "tools",
    "model": "models",
    "package": "packages",
}


class By(StrEnum):
    TEAM = auto()
    AGENT = auto()
    HOUR = auto()
    DAY = auto()
    WEEK = auto()
    MONTH = auto()


_PERIODS = {
    By.HOUR: "strftime('%Y-%m-%dT%H:00Z', {} / 1000, 'unixepoch')",
    By.DAY: "date({} / 1000, 'unixepoch')",
    By.WEEK: "date({} / 1000, 'unixepoch', '-6 days', 'weekday 1')",
    By.MONTH: "strftime('%Y-%m', {} / 1000, 'unixepoch')",
}


def summarise(database: sqlite3.Connection, query: Summarise, records: IndexedRecords) -> Answer:
    summary = Summary(database, query.wanted)
    found: Row = {"since": from_milliseconds(summary.start), "until": from_milliseconds(summary.end)}
    if query.timeline:
        timeline = summary.timeline(query.timeline, query.step)
        found["totals"] = {name: sum(bar[name] for bar in timeline["bars"]) for name in query.timeline}
        found["timeline"] = timeline
    for name, ranking in query.rankings.items():
        found[name] = summary.rank(ranking, query.top)
        for row in found[name] if ranking.with_record else ():
            row["record"] = records.read(summary.latest_refusal(ranking, row), query.wanted).record
    if query.with_new_destinations:
        found["new_destinations"] = summary.firsts(("agent", "host", "port"), query.top)
    return Answer(msgspec.json.encode(found).decode())


class Summary:
    def __init__(self, database: sqlite3.Connection, wanted: RecordFilter, by: Collection[By] = ()) -> None:
        """With `by`, rows are ranked within each period, team or agent."""
        self._database, self._wanted, self._selection = database, wanted, Selection(database, wanted)
        self.start, self.end = self._span()
        self._period = next((period for unit, period in _PERIODS.items() if unit in by), None)
        self._sum_steps = (HOUR,) if By.HOUR in by else SUM_STEPS
        self._groups = ("period",) * bool(self._period) + tuple(
            unit.value for unit in (By.TEAM, By.AGENT) if unit in by
        )
        self._totals: dict[str | None, str] = {}

    def _span(self) -> tuple[int, int]:
        """Return the filter's period. Where that is open or very long, the log's own start or end takes its place."""
        since, until, now = self._selection.since, self._selection.until, time.time_ns() // 10**6 + 1
        first, last = self._database.execute(
            "SELECT (SELECT min(start) FROM minutes), (SELECT max(start) FROM minutes)"
        ).fetchone()
        if until > now + _LONGEST_EMPTY_SPAN:
            until = min(until, last + MINUTE if last and last > now else max(now, since + 1))
        if since < until - _LONGEST_EMPTY_SPAN:
            since = max(since, min(until - MINUTE, ENDLESS if first is None else first))
        return since, max(until, since + 1)

    def extent(self) -> Row:
        """Return how many `records` there are, and the times of the `first` and the `last`."""
        found = self._database.execute(f"SELECT count(*), min(time), max(time) {self._records(self.start, self.end)}")
        count, *times = found.fetchone()
        first, last = (from_milliseconds(each) if count else None for each in times)
        return {"records": count, "first": first, "last": last}

    def timeline(self, names: Sequence[str], step: int | None = None) -> Row:
        least = (self.end - self.start) // _MOST_BARS
        step = step or next((each for each in _BAR_STEPS if each >= least), -(-least // DAY) * DAY)
        bars = {bar: Counter[str]() for bar in range(self.start - self.start % step, self.end, step)}
        for source, moment in self._sources([each for each in SUM_STEPS if not step % each], None):
            for row in self._rows(f"SELECT {moment} / {step} * {step} AS bar, {_sums(names)} {source} GROUP BY 1"):
                bars[row.pop("bar")].update(row)
        rows = [{"time": from_milliseconds(bar)} | {name: sums[name] for name in names} for bar, sums in bars.items()]
        return {"step": step // 1000, "bars": rows}

    def rank(self, ranking: Ranking, top: int) -> list[Row]:
        """Return the largest rows of each group. Operations get that many rows for each `kind` of deed."""
        groups, needed = self._groups, ranking.needs
        fields = tuple(dict.fromkeys((*groups, *ranking.fields)))
        columns = [_COLUMNS.get(field, field) for field in fields]
        lists_names = needed in ("credential", "operation")
        rows: Iterable[Row] = self._rows(
            f"""SELECT {", ".join(map("{} AS {}".format, columns, fields))}, {_sums(ranking.sums)}
            {self._joined(fields[0], _kinds_for(ranking))}
            WHERE ({" OR ".join(_COLUMNS.get(name, name) for name in ranking.sums)})
            AND {f"{needed} != ''" if needed else "true"} GROUP BY {", ".join(columns)}
            ORDER BY {", ".join((*groups, *(f"{name} DESC" for name in ranking.sums)))}
            LIMIT {-1 if groups or lists_names else top}"""
        )
        if needed and lists_names:
            rows = _for_each_name(rows, needed, ranking.sums)
            if needed == "operation":
                rows, groups = _as_deeds(rows), (*groups, "kind")
            rows = sorted(
                rows, key=lambda row: ([str(row[key]) for key in groups], [-row[key] for key in ranking.sums])
            )
        by_group = groupby(rows, lambda row: [row[key] for key in groups])
        return [row for _, members in by_group for row in islice(members, top)]

    def latest_refusal(self, ranking: Ranking, row: Row) -> int:
        """Return the newest record behind a row of refusals. A flood's counts do not say why, so they come last."""
        columns = ", ".join(_COLUMNS.get(field, field) for field in ranking.fields)
        totals = self._add_up(_IS_REFUSAL)
        newest = f"""(SELECT n FROM records INDEXED BY records_by_flow WHERE flow = {totals}.flow
            AND +kind = {totals}.kind AND (refused OR reported) AND {{}} ORDER BY n DESC LIMIT 1)"""
        found = self._database.execute(
            f"""SELECT coalesce(max({newest.format("attempt NOT NULL")}), max({newest.format("true")}))
            FROM flows INDEXED BY flows_by_place CROSS JOIN {totals} ON flow = flows.id
            CROSS JOIN kinds ON kinds.id = kind WHERE ({columns}) IS ({", ".join("?" * len(ranking.fields))})""",
            [row[field] for field in ranking.fields],
        )
        return int(found.fetchone()[0])

    def firsts(self, fields: Sequence[str], top: int) -> list[Row]:
        """Return, newest first, each combination of some fields that was reached in the period, and never before.

        A filter of agents narrows what counts as before. The other filters only choose what is shown.
        """
        is_wanted = " AND ".join(f"+{self._selection.is_chosen(table)}" for table in ("kind", "source"))
        same = " AND ".join(f"{field} IS this.{field}" for field in fields)
        same += " AND accepts_agent(agent)" * ("agent" in self._wanted.fields)
        candidates = self._database.execute(
            f"""SELECT DISTINCT first_n {self._joined("first_time", None)}
            WHERE {REACHED} AND first_time >= {self.start} AND first_time < {self.end}
            ORDER BY first_time DESC, first_n DESC"""
        )
        if_first = f"""SELECT {_COLUMNS["agent"]} AS agent, team, host, port, first_time AS first_seen
            FROM records JOIN flows this ON this.id = flow WHERE n = ? AND {is_wanted} AND NOT EXISTS (
                SELECT 1 FROM flows INDEXED BY {"flows_by_fields" if "agent" in fields else "flows_by_place"}
                WHERE {same} AND (first_time, first_n) < (this.first_time, this.first_n)
            )"""
        rows = (row for candidate in candidates for row in self._rows(if_first, candidate))
        return [row | {"first_seen": from_milliseconds(row["first_seen"])} for row in islice(rows, top)]

    def _joined(self, order: str, kinds: str | None) -> str:
        """Join the totals to their flows. To read every flow in order is quicker than to sort most of them."""
        totals = self._add_up(kinds)
        (has_most,) = self._database.execute(
            f"SELECT 4 * count(*) > (SELECT count(*) FROM flows) FROM {totals}"
        ).fetchone()
        joined = f"FROM {totals} CROSS JOIN flows ON flows.id = flow"
        if has_most and order in _INDEXES:
            joined = f"FROM flows INDEXED BY {_INDEXES[order]} CROSS JOIN {totals} ON flow = flows.id"
        return f"{joined} CROSS JOIN kinds ON kinds.id = kind" if kinds else joined

    def _add_up(self, kinds: str | None) -> str:
        """Return a table of each flow's counts. With a condition on kinds, it has a row for each such kind."""
        if kinds not in self._totals:
            table = self._totals[kinds] = next(temporary_names)
            key = "flow, kind, period"
            # Without the types, SQLite would scan the whole table for each flow that it is joined to.
            columns = f"flow INTEGER, kind INTEGER, period, {_COUNTS}"
            self._database.execute(f"CREATE TEMP TABLE {table} ({columns}, PRIMARY KEY ({key})) WITHOUT ROWID")
            for source, moment in self._sources(self._sum_steps, kinds):
                period = f"coalesce({self._period.format(moment)}, '')" if self._period else "''"
                self._database.execute(
                    f"""INSERT INTO {table} SELECT flow, {"kind" if kinds else EVERY_KIND}, {period}, {_COUNTS} {source}
                    ON CONFLICT ({key}) DO UPDATE SET {ADD_COUNTS}"""
                )
        return self._totals[kinds]

    def _sources(self, steps: Sequence[int], kinds: str | None) -> Iterator[tuple[str, str]]:
        """Yield the FROM and WHERE clauses of rows that together have the period's counts, and each row's time."""
        selection = self._selection
        of_kinds = f"kind IN (SELECT id FROM kinds WHERE {kinds})" if kinds else "true"
        counts = f"+{of_kinds} AND {COUNTS_FOR_SOMETHING}"
        level = f"{of_kinds} AND {selection.is_chosen('kind')}"
        if not kinds and "kind" not in selection.tests:
            level = f"kind = {EVERY_KIND}"
        for step, start, end in _pieces(self.start, self.end, () if "source" in selection.tests else steps):
            if step:
                within = f"step = {step} AND {level} AND start >= {start} AND start < {end}"
                yield f"FROM sums WHERE {within} AND +{selection.is_chosen('flow')}", "start"
            else:
                yield f"{self._records(start, end)} AND {counts}", "time"
        # Bytes that were recorded after the period may have moved in it.
        later = selection.matching(selection.run_between(self.end, ENDLESS, earliest_before=self.end))
        yield f"{later} AND time >= {self.end} AND time - delay < {self.end} AND {counts}", f"min(time, {self.end - 1})"

    def _records(self, start: int, end: int) -> str:
        return (
            f"{self._selection.matching(self._selection.run_between(start, end))} AND time >= {start} AND time < {end}"
        )

    def _rows(self, sql: str, values: Sequence[object] = ()) -> Iterator[Row]:
        found = self._database.execute(sql, values)
        names = [column[0] for column in found.description]
        return (dict(zip(names, row, strict=True)) for row in found)


def _sums(names: Iterable[str]) -> str:
    return ", ".join(f"sum({_COLUMNS.get(name, name)}) AS {name}" for name in names)


def _kinds_for(ranking: Ranking) -> str | None:
    """Return the condition on the kinds that a ranking must tell apart, if there are any."""
    if "operation" not in ranking.fields:
        return None
    return _IS_REFUSAL if "count" in ranking.sums else "operation NOT NULL"


def _for_each_name(rows: Iterable[Row], field: str, sums: Sequence[str]) -> Iterable[Row]:
    """Split the rows whose `field` lists several names, and add up those that are then alike."""
    merged: dict[tuple[object, ...], Row] = {}
    for row in rows:
        for name in row[field].split(", "):
            blank = row | {field: name} | dict.fromkeys(sums, 0)
            total = merged.setdefault(tuple(blank.values()), blank)
            total |= {key: total[key] + row[key] for key in sums}
    return merged.values()


def _as_deeds(rows: Iterable[Row]) -> Iterator[Row]:
    """Give each row of operations its `kind`. Reads of a package index, and the like, are left out."""
    for row in rows:
        kind, _, name = row["operation"].partition(":")
        if kind in ("mutation", "own_mutation"):
            yield {"kind": "pull_requests" if "PullRequest" in name else "mutations"} | row
        elif kind in _DEEDS and (kind != "package" or split_version(name)[1]):
            yield {"kind": _DEEDS[kind]} | row


def _pieces(start: int, end: int, steps: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Cut a period into whole steps, the longest first. What is left over at the edges has the step 0."""
    if start >= end:
        return
    if not steps:
        yield 0, start, end
        return
    step, *shorter = steps
    first, last = start + -start % step, end - end % step
    if first >= last:
        yield from _pieces(start, end, shorter)
    else:
        yield step, first, last
        yield from _pieces(start, first, shorter)
        yield from _pieces(last, end, shorter)
