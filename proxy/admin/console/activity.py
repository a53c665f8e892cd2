"""What has been decided lately, in memory of a fixed size however much a sandbox sends."""

import heapq
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter, itemgetter

from egressgate.proxy.audit.attempts import MOST_OPEN_TUNNELS, Step, step_of
from egressgate.proxy.audit.chain import Record
from egressgate.proxy.audit.feed import KEPT
from egressgate.proxy.common.units import format_time
from egressgate.proxy.policy.decision import Verdict
from egressgate.proxy.policy.destination import join_authority

BARS = 60
TICK = 5
LONGEST_SPAN = 3600
_REFUSED = frozenset((Verdict.DENY, Verdict.WOULD_DENY))
_SEARCHED = ("agent", "principal", "client", "container", "reason", "cause", "rule", "method", "path", "operation")


class Latest:
    """Each verdict has its own room, so that busy allowed traffic does not push out the refusals."""

    def __init__(self) -> None:
        self._records: dict[str, deque[Record]] = {verdict: deque(maxlen=KEPT) for verdict in Verdict}

    def add(self, record: Record) -> None:
        self._records[record["verdict"]].append(record)

    def find(self, verdicts: Iterable[Verdict], words: list[str], limit: int) -> list[Record]:
        """The newest first."""
        newest = heapq.merge(*(reversed(self._records[v]) for v in verdicts), key=itemgetter("seq"), reverse=True)
        return list(islice((record for record in newest if _mentions(record, words)), limit))


def _mentions(record: Record, words: list[str]) -> bool:
    fields = (join_authority(record["host"], record["port"]), *(record.get(field) or "" for field in _SEARCHED))
    text = " ".join(fields).lower()
    return all(word in text for word in words)


class Traffic:
    def __init__(self) -> None:
        self._ticks: deque[tuple[int, Counter[str]]] = deque(maxlen=LONGEST_SPAN // TICK)

    def add(self, verdict: str, count: int, now: float) -> Counter[str]:
        """Count attempts, and return the counts of the tick that they went to."""
        tick = int(now // TICK) * TICK
        if not self._ticks or self._ticks[-1][0] != tick:
            self._ticks.append((tick, Counter()))
        counts = self._ticks[-1][1]
        counts[verdict] += count
        return counts

    def bars(self, step: int, now: float) -> list[Record]:
        """Attempts by verdict in each of the last steps, the oldest first. `step` is a multiple of `TICK`."""
        last = int(now // step)
        bars: dict[int, Counter[str]] = {number: Counter() for number in range(last - BARS + 1, last + 1)}
        for tick, counts in self._ticks:
            if tick // step in bars:
                bars[tick // step].update(counts)
        return [
            {"time": format_time(number * step)} | {verdict.value: counts[verdict] for verdict in Verdict}
            for number, counts in bars.items()
        ]


@dataclass
class Tally:
    record: Record
    """The latest that says why. A flood's summaries do not."""
    count: int = 0
    last: str = ""


class Refusals:
    """Counts by destination and reason. When full it keeps the commonest and the newest, and forgets the rest."""

    def __init__(self) -> None:
        self._tallies: dict[tuple[object, ...], Tally] = {}

    def add(self, record: Record, count: int) -> Tally:
        key = (record["host"], record["port"], record["verdict"], record["reason"], record.get("operation"))
        tally = self._tallies.pop(key, Tally(record))
        self._tallies[key] = tally  # Last, as the newest.
        tally.count, tally.last = tally.count + count, record["time"]
        if "count" not in record:
            tally.record = record
        if len(self._tallies) > 2 * KEPT:
            newest = islice(reversed(self._tallies.values()), KEPT // 2)
            kept = set(map(id, (*self.top(KEPT // 2), *newest)))
            self._tallies = {key: tally for key, tally in self._tallies.items() if id(tally) in kept}
        return tally

    def top(self, limit: int) -> list[Tally]:
        return heapq.nlargest(limit, self._tallies.values(), key=attrgetter("count"))


class Activity:
    def __init__(self) -> None:
        self.latest, self.traffic, self.refusals = Latest(), Traffic(), Refusals()
        self._tunnels: OrderedDict[str, tuple[str, Counter[str], Tally | None]] = OrderedDict()
        """Where each open tunnel was counted, so that its first request can take its place."""

    def offer(self, record: Record, line: bytes) -> None:
        """A lookup counts only if it is refused. One that is answered is followed by its connection's decision."""
        event, verdict = record["event"], record.get("verdict", "")
        step = step_of(event, verdict, record.get("method")) if "id" in record else None
        if step and (tunnel := self._tunnels.pop(record["id"], None)) and step is Step.REQUEST:
            _take_back(*tunnel)
        if event == "decision" or (event == "dns" and verdict == Verdict.DENY):
            count = record.get("count", 1)
            self.latest.add(record)
            counts = self.traffic.add(verdict, count, time.time())
            tally = self.refusals.add(record, count) if record["host"] and verdict in _REFUSED else None
            if step is Step.TUNNEL:
                self._tunnels[record["id"]] = (verdict, counts, tally)
                if len(self._tunnels) > MOST_OPEN_TUNNELS:
                    self._tunnels.popitem(last=False)


def _take_back(verdict: str, counts: Counter[str], tally: Tally | None) -> None:
    counts[verdict] -= 1
    if tally:
        tally.count -= 1
