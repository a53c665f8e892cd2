"""What has been decided lately, in memory of a fixed size however much a sandbox sends."""

import heapq
import time
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import groupby, islice
from operator import attrgetter, itemgetter

from egressgate.proxy.admin.console.selection import EVERYONE, Selection
from egressgate.proxy.audit.attempts import MOST_OPEN_TUNNELS, Step, step_of
from egressgate.proxy.audit.chain import Record
from egressgate.proxy.audit.feed import KEPT
from egressgate.proxy.common.units import format_time
from egressgate.proxy.policy.decision import Verdict
from egressgate.proxy.policy.destination import join_authority

BARS = 60
TICK = 5
LONGEST_SPAN = 3600
KEPT_FOR_A_TEAM = 100
MOST_AGENT_COUNTS = 100_000
_REFUSED = frozenset((Verdict.DENY, Verdict.WOULD_DENY))
_SEARCHED = (
    *("agent", "team", "principal", "client", "container"),
    *("reason", "cause", "rule", "method", "path", "operation"),
)


class Latest:
    """Each verdict has its own room, and so has each team, so that busy traffic does not push out the rest."""

    def __init__(self) -> None:
        self._records: dict[str, deque[Record]] = {verdict: deque(maxlen=KEPT) for verdict in Verdict}
        self._of_teams: dict[tuple[str, str], deque[Record]] = defaultdict(lambda: deque(maxlen=KEPT_FOR_A_TEAM))

    def add(self, record: Record) -> None:
        self._records[record["verdict"]].append(record)
        if team := record.get("team"):
            self._of_teams[team, record["verdict"]].append(record)

    def find(
        self,
        verdicts: Iterable[Verdict],
        words: list[str],
        limit: int,
        selection: Selection = EVERYONE,
        teams: Iterable[str] = (),
    ) -> list[Record]:
        """Return the newest matches first. The rooms of `teams` are searched as well as the common ones."""
        verdicts, is_selected = list(verdicts), cache(selection.has)
        rooms = [self._records[verdict] for verdict in verdicts]
        rooms += [room for team in teams for verdict in verdicts if (room := self._of_teams.get((team, verdict)))]
        newest = heapq.merge(*map(reversed, rooms), key=itemgetter("seq"), reverse=True)
        once_each = (next(copies) for _, copies in groupby(newest, key=id))
        return list(islice((each for each in once_each if is_selected(each.get("agent")) and _has(each, words)), limit))


def _has(record: Record, words: list[str]) -> bool:
    fields = (join_authority(record["host"], record["port"]), *(record.get(name) or "" for name in _SEARCHED))
    text = " ".join(fields).lower()
    return all(word in text for word in words)


@dataclass
class Tick:
    """The attempts of a few seconds, by verdict."""

    start: int
    counts: dict[str, int] = field(default_factory=dict)
    by_agent: dict[tuple[str | None, str], int] = field(default_factory=dict)


class Traffic:
    """Counts for the last hour. If there are too many counts by agent, the oldest of those are forgotten."""

    def __init__(self) -> None:
        self._ticks: deque[Tick] = deque(maxlen=LONGEST_SPAN // TICK)
        self.by_agent_from = 0
        """The time before which the counts by agent have been forgotten."""

    def add(self, verdict: str, agent: str | None, count: int, now: float) -> Tick:
        """Count attempts, and return the tick that they went to."""
        start = int(now // TICK) * TICK
        if not self._ticks or self._ticks[-1].start != start:
            self._make_room()
            self._ticks.append(Tick(start))
        tick = self._ticks[-1]
        tick.counts[verdict] = tick.counts.get(verdict, 0) + count
        tick.by_agent[agent, verdict] = tick.by_agent.get((agent, verdict), 0) + count
        return tick

    def bars(self, step: int, now: float, selection: Selection = EVERYONE) -> list[Record]:
        """Return the attempts by verdict in each of the last steps, oldest first. `step` is a multiple of `TICK`.

        This may run in a thread while attempts are added, so it reads copies.
        """
        last, is_selected = int(now // step), cache(selection.has)
        bars: dict[int, Counter[str]] = {number: Counter() for number in range(last - BARS + 1, last + 1)}
        for tick in self._ticks.copy():
            if (bar := bars.get(tick.start // step)) is None:
                continue
            if selection == EVERYONE:
                bar.update(tick.counts.copy())
                continue
            for (agent, verdict), count in tick.by_agent.copy().items():
                if is_selected(agent):
                    bar[verdict] += count
        return [
            {"time": format_time(number * step)} | {verdict.value: counts[verdict] for verdict in Verdict}
            for number, counts in bars.items()
        ]

    def _make_room(self) -> None:
        excess = sum(len(tick.by_agent) for tick in self._ticks) - MOST_AGENT_COUNTS
        for tick in self._ticks:
            if excess <= 0:
                break
            excess -= len(tick.by_agent)
            tick.by_agent.clear()
            self.by_agent_from = tick.start + TICK


@dataclass
class Tally:
    record: Record
    """The latest that says why. A flood's summaries do not."""
    count: int = 0
    last: str = ""


class Refusals:
    """Counts by destination, reason and one more field. When full it keeps the commonest and the newest."""

    def __init__(self, apart_by: str) -> None:
        self._apart_by = apart_by
        self._tallies: dict[tuple[object, ...], Tally] = {}

    def add(self, record: Record, count: int) -> Tally:
        key = _key(record, self._apart_by)
        tally = self._tallies.pop(key, Tally(record))
        self._tallies[key] = tally  # Last, as the newest.
        tally.count, tally.last = tally.count + count, record["time"]
        if "count" not in record:
            tally.record = record
        if len(self._tallies) > 2 * KEPT:
            newest = islice(reversed(self._tallies.values()), KEPT // 2)
            kept = set(map(id, (*_commonest(self._tallies.values(), KEPT // 2), *newest)))
            self._tallies = {key: tally for key, tally in self._tallies.items() if id(tally) in kept}
        return tally

    def top(self, limit: int, selection: Selection = EVERYONE) -> list[Tally]:
        """Return the commonest refusals of the selected agents, with those of one team added up."""
        sums: dict[tuple[object, ...], Tally] = {}
        is_selected = cache(selection.has)
        for tally in self._tallies.values():
            if is_selected(tally.record.get("agent")):
                earlier = sums.get(key := _key(tally.record, "team"))
                sums[key] = replace(tally, count=tally.count + earlier.count) if earlier else tally
        return _commonest(sums.values(), limit)


def _key(record: Record, apart_by: str) -> tuple[object, ...]:
    return *map(record.get, ("host", "port", "verdict", "reason", "operation")), record.get(apart_by)


def _commonest(tallies: Iterable[Tally], limit: int) -> list[Tally]:
    return heapq.nlargest(limit, tallies, key=attrgetter("count"))


class Activity:
    def __init__(self) -> None:
        self.instance: str | None = None
        """The name that this proxy has in its records."""
        self.latest, self.traffic = Latest(), Traffic()
        self.refusals = Refusals(apart_by="team")
        self.refusals_by_agent = Refusals(apart_by="agent")
        """For a caller who may read about only some agents. It fills up sooner, so the others do not depend on it."""
        self._tunnels: OrderedDict[str, tuple[str, str | None, Tick, list[Tally]]] = OrderedDict()
        """Where each open tunnel was counted, so that its first request can take its place."""

    def offer(self, record: Record, line: bytes) -> None:
        """A lookup counts only if it is refused. One that is answered is followed by its connection's decision."""
        self.instance = record.get("instance")
        if (event := record["event"]) not in ("decision", "dns", "close"):
            return
        verdict = record.get("verdict", "")
        step = step_of(event, verdict, record.get("method")) if "id" in record else None
        if step and (tunnel := self._tunnels.pop(record["id"], None)) and step is Step.REQUEST:
            _take_back(*tunnel)
        if event == "decision" or (event == "dns" and verdict == Verdict.DENY):
            count, agent = record.get("count", 1), record.get("agent")
            self.latest.add(record)
            tick = self.traffic.add(verdict, agent, count, time.time())
            tallies = []
            if record["host"] and verdict in _REFUSED:
                tallies = [each.add(record, count) for each in (self.refusals, self.refusals_by_agent)]
            if step is Step.TUNNEL:
                self._tunnels[record["id"]] = (verdict, agent, tick, tallies)
                if len(self._tunnels) > MOST_OPEN_TUNNELS:
                    self._tunnels.popitem(last=False)


def _take_back(verdict: str, agent: str | None, tick: Tick, tallies: list[Tally]) -> None:
    tick.counts[verdict] -= 1
    if (agent, verdict) in tick.by_agent:
        tick.by_agent[agent, verdict] -= 1
    for tally in tallies:
        tally.count -= 1
