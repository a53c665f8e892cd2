"""Who went where, from audit logs of any length, in bounded memory."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from datetime import date, timedelta
from enum import StrEnum, auto
from functools import lru_cache

from msgspec import Struct

from egressgate.proxy.audit.attempts import PASSING
from egressgate.proxy.audit.tail import Filter
from egressgate.proxy.policy.destination import join_authority
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.review.traffic import Entry

_MOST_ROWS = 50_000

type Row = dict[str, str | int | None]
type Key = tuple[str | int | None, ...]


class By(StrEnum):
    AGENT = auto()
    HOUR = auto()
    DAY = auto()
    WEEK = auto()
    MONTH = auto()


class Report(Struct):
    records: int
    first: str | None
    last: str | None
    approximate: bool
    """Whether there were too many different rows to keep, so that the least were forgotten along the way."""
    sections: dict[str, list[Row]]


class _Tally:
    """Sums by key. When it is full it keeps the larger half, so that a flood of names cannot hide a large sum."""

    def __init__(self, keys: tuple[str, ...], sums: tuple[str, ...]) -> None:
        self._keys, self._sums = keys, sums
        self._rows: dict[Key, list[int]] = {}
        self.overflowed = False

    def row(self, key: Key) -> list[int]:
        if (row := self._rows.get(key)) is None:
            if len(self._rows) >= _MOST_ROWS:
                self._rows = dict(heapq.nlargest(_MOST_ROWS // 2, self._rows.items(), key=lambda item: item[1]))
                self.overflowed = True
            row = self._rows[key] = [0] * len(self._sums)
        return row

    def top(self, count: int, groups: tuple[str, ...]) -> list[Row]:
        """Of each group. A key starts with the values of `groups`."""
        by_group: defaultdict[Key, list[tuple[Key, list[int]]]] = defaultdict(list)
        for item in self._rows.items():
            by_group[item[0][: len(groups)]].append(item)
        return [
            dict(zip((*groups, *self._keys, *self._sums), (*key, *sums), strict=True))
            for group in sorted(by_group, key=str)
            for key, sums in heapq.nlargest(count, by_group[group], key=lambda item: item[1])
        ]


def report(
    entries: Iterable[Entry], wanted: Filter, *, until: str | None, by: Collection[By], top: int, policy: Policy | None
) -> Report:
    periods = [unit for unit in By if unit in by and unit is not By.AGENT][:1]
    groups = ("period",) * len(periods) + ("agent",) * (By.AGENT in by)
    period_of, by_agent = _PERIODS[periods[0]] if periods else None, By.AGENT in by
    agents = _Tally(() if by_agent else ("agent",), ("passed", "refused", "bytes_up", "bytes_down"))
    destinations = _Tally(("host", "port"), ("passed", "bytes_up", "bytes_down"))
    refusals = _Tally(("host", "port", "verdict", "reason"), ("count",))
    uploads = _Tally(("host", "port", *(() if by_agent else ("agent",))), ("bytes_up",))
    rules = _Tally(("rule",), ("passed", "bytes_up", "bytes_down"))
    first_seen: dict[str, tuple[str, str | None]] = {}
    used: set[str | None] = set()
    records, first, last, lost_hosts = 0, "~", "", False

    for entry in entries:
        if wanted.agent not in (None, entry.agent) or (until and entry.time >= until):
            continue
        passed = entry.is_attempt and entry.verdict in PASSING
        if passed and ((seen := first_seen.get(entry.host)) is None or entry.time < seen[0]):
            if seen or len(first_seen) < _MOST_ROWS:
                first_seen[entry.host] = (entry.time, entry.agent)
            else:
                lost_hosts = True
        if entry.time < wanted.since:
            continue
        if passed or entry.event == "progress":
            used.add(entry.rule)
        if wanted.reason not in (None, entry.reason):
            continue
        records, first, last = records + 1, min(first, entry.time), max(last, entry.time)
        if not ((moved := entry.new_bytes) or entry.is_attempt):
            continue
        group: Key = ((period_of(entry.time),) if period_of else ()) + ((entry.agent,) if by_agent else ())
        who: Key = () if by_agent else (entry.agent,)
        of_agent, place = agents.row(group + who), (*group, entry.host, entry.port)
        if passed or moved:
            up, down = moved or (0, 0)
            for row in (of_agent, destinations.row(place), rules.row((*group, entry.rule))):
                row[0] += entry.count * passed
                row[-2] += up
                row[-1] += down
            if up:
                uploads.row(place + who)[0] += up
        if entry.verdict in ("deny", "would_deny"):
            of_agent[1] += entry.count * (not passed)
            refusals.row((*place, entry.verdict, entry.why))[0] += entry.count

    tallies = {"agents": agents, "destinations": destinations, "refusals": refusals, "uploads": uploads, "rules": rules}
    sections = {name: [_with_target(row) for row in tally.top(top, groups)] for name, tally in tallies.items()}
    newest = heapq.nlargest(top, first_seen.items(), key=lambda item: item[1][0])
    sections["first_seen"] = [
        {"host": host, "time": time, "agent": agent} for host, (time, agent) in newest if time >= wanted.since
    ]
    if policy:
        unused = (rule for rule in policy.allows if rule.id not in used)
        sections["unused_rules"] = [{"rule": r.id, "source": r.source, "purpose": r.purpose} for r in unused]
    approximate = lost_hosts or any(tally.overflowed for tally in tallies.values())
    return Report(records, first if records else None, last or None, approximate, sections)


def _with_target(row: Row) -> Row:
    port = row.pop("port", None)
    return {
        "target" if key == "host" else key: join_authority(str(value), port) if key == "host" else value
        for key, value in row.items()
    }


@lru_cache(maxsize=1024)
def _monday_of(day: str) -> str:
    try:
        return str(date.fromisoformat(day) - timedelta(days=date.fromisoformat(day).weekday()))
    except ValueError:
        return day


_PERIODS: dict[By, Callable[[str], str]] = {
    By.HOUR: lambda time: f"{time[:13]}:00Z",
    By.DAY: lambda time: time[:10],
    By.WEEK: lambda time: _monday_of(time[:10]),
    By.MONTH: lambda time: time[:7],
}
