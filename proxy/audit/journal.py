"""Getting records into the log, in order. Those that it does not take wait in memory until it does.

A write costs far more than its bytes, so the records of one turn of the event loop share one. Under load, those that
nothing waits for also wait a moment, to share the write of the next decisions.
"""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from msgspec import Struct, field

from egressgate.proxy.audit.chain import Record
from egressgate.proxy.audit.log import AuditLog, timestamp
from egressgate.proxy.audit.shares import ClientKey
from egressgate.proxy.common.rates import RateLimit
from egressgate.proxy.common.text import plural
from egressgate.proxy.policy.decision import Decision, Reason, Verdict
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.telemetry.metrics import Metrics

logger = logging.getLogger(__name__)

_MOST_AT_ONCE = 64
_BUSY, _LINGER = 4, 0.003
"""After a write of this many records, another is likely to come within this many seconds."""
_MOST_HELD, _MOST_REFUSALS_HELD = 50_000, 10_000
"""How many records wait for the log. Refusals and DNS queries are cheap to cause, so they may not fill the queue."""

_PER_SECOND = 20
_MAX_DESTINATIONS = 20
"""This many different destinations of one client and kind are counted separately at a time."""
_BURST_PAST_SHARE, _SECONDS_PAST_SHARE = 100, 60
"""A client that is past its share of the log has this allowance at most, and its counts are written this seldom."""
_FIELDS = ("verdict", "reason", "rule", "host", "port", "client", "agent", "principal")

type _Allowance = tuple[ClientKey, str, str, str | None]


class PendingWrite(Struct):
    entries: list[tuple[str, Record]] = field(default_factory=list)
    written: bool = False
    is_due: bool = False
    """Whether it will be written in the loop's next turn."""
    timer: asyncio.TimerHandle | None = None


class Journal:
    def __init__(self, log: AuditLog, metrics: Metrics) -> None:
        self._log = log
        self.metrics = metrics
        self._policy: Policy | None = None
        self._is_busy = False
        self._batch = PendingWrite()
        self.failing = False
        self._held: deque[tuple[str, Record]] = deque()
        self._lost: Counter[str] = Counter()
        """Records, by event, that were neither written nor held."""
        self._gap_since: str | None = None
        """The start of a failure that the log does not tell of yet."""
        metrics.audit_disk.measure = log.disk_usage

    @property
    def path(self) -> Path:
        return self._log.path

    def team_of(self, record: Record) -> str | None:
        """Return the name of the team that a record's agent is in."""
        team = self._policy.team_of(record.get("agent")) if self._policy and self._policy.teams else None
        return team.name if team else None

    def write(self, event: str, record: Record) -> None:
        """Record something that has happened: now, or else once the log takes records again."""
        self._add(event, record)
        self.flush()

    def write_next(self, event: str, record: Record) -> PendingWrite:
        """Do as `write` does, by the loop's next turn, before any task that yields after this call goes on."""
        if not self._batch.is_due:
            self._batch.is_due = True
            asyncio.get_running_loop().call_soon(self.flush)
        return self._add(event, record)

    def write_soon(self, event: str, record: Record) -> None:
        """Do as `write` does, within a few milliseconds."""
        if not self._is_busy:
            self.write_next(event, record)
            return
        if not self._batch.entries:
            self._batch.timer = asyncio.get_running_loop().call_later(_LINGER, self.flush)
        self._add(event, record)

    def write_ahead(self, event: str, record: Record) -> bool:
        """Record something that may happen only once it is on record. If this returns False, it is never written."""
        self.flush()
        return self._extend([(event, self._complete(record))])

    def flush(self) -> None:
        if not (batch := self._batch).entries:
            return
        if batch.timer:
            batch.timer.cancel()
        self._batch, self._is_busy = PendingWrite(), len(batch.entries) >= _BUSY
        batch.written = self._extend(batch.entries)
        if not batch.written:
            for event, record in batch.entries:
                self._hold(event, record)

    def recover(self) -> bool:
        """Return whether the log takes records. After a failure, it first gets a note of the gap, and what waited."""
        while self.failing:
            held = list(islice(self._held, _MOST_AT_ONCE))
            try:
                self._log.extend([*self._describe_gap(), *held])
            except OSError:
                return False
            self._gap_since = None
            self._lost.clear()
            for _ in held:
                self._held.popleft()
            if not self._held:
                self.failing = False
                logger.warning("The audit log takes records again, so traffic flows again.")
        return True

    def close(self) -> None:
        """Write and sync the last records."""
        self.flush()
        if not self.recover():
            count = plural(len(self._held) + self._lost.total(), "record")
            logger.error("%s still cannot be written, so it will lack its last %s.", self.path, count)
        self._log.sync_last()

    def _add(self, event: str, record: Record) -> PendingWrite:
        batch = self._batch
        batch.entries.append((event, self._complete(record)))
        if len(batch.entries) >= _MOST_AT_ONCE:
            self.flush()
        return batch

    def _complete(self, record: Record) -> Record:
        """Add the fields that tell how things stood when the record was made."""
        if (policy := self._policy) and policy.teams:
            self._with_team(record)
        record["policy"] = policy.digest if policy else ""
        return record

    def _with_team(self, record: Record) -> Record:
        if team := self.team_of(record):
            record["team"] = team
        return record

    def _extend(self, entries: list[tuple[str, Record]]) -> bool:
        try:
            if self.recover():
                self._log.extend(entries)
                return True
        except OSError as error:
            self.failing, self._gap_since = True, timestamp()
            logger.error("Cannot write %s: %s. All new traffic is refused until it can.", self.path, error.strerror)
        self.metrics.audit_failures.inc(len(entries))
        return False

    def _hold(self, event: str, record: Record) -> None:
        if event == "decision" and record["verdict"] in (Verdict.ALLOW, Verdict.WOULD_DENY):
            return  # An allow that is not written turns into a refusal.
        is_cheap = event in ("decision", "dns")
        is_for_the_gap = event == "decision" and record["reason"] == Reason.AUDIT_FAILED
        if is_for_the_gap or len(self._held) >= (_MOST_REFUSALS_HELD if is_cheap else _MOST_HELD):
            self._lost[event] += record.get("count", 1)
            self._gap_since = self._gap_since or timestamp()
        else:
            self._held.append((event, {"time": timestamp(), **record}))

    def _describe_gap(self) -> list[tuple[str, Record]]:
        if not self._gap_since:
            return []
        gap = Decision(verdict=Verdict.DENY, reason=Reason.AUDIT_FAILED).to_dict()
        return [("decision", {**gap, "time": self._gap_since, "count": self._lost["decision"], "lost": {**self._lost}})]


class LogLimiter:
    """Each client may have `burst` records of each kind written one by one, and earns some back every second.

    The kinds are kept apart so that ordinary lookups, or one refusal in a loop, cannot hide the details of another.
    """

    def __init__(self, burst: int, is_past_share: Callable[[ClientKey], bool] = lambda client: False) -> None:
        self._is_past_share = is_past_share
        self._seconds = 0
        # These clocks count the records that have been earned back.
        self._usual = RateLimit(burst, 1, lambda: self._seconds * _PER_SECOND)
        self._past_share = RateLimit(_BURST_PAST_SHARE, 1, lambda: self._seconds // _SECONDS_PAST_SHARE * _PER_SECOND)
        self._counts: dict[_Allowance, dict[tuple[object, ...], Record]] = {}

    def absorbs(self, event: str, record: Record) -> bool:
        """Return whether this record was counted, and so need not be written."""
        why = record.get("cause" if event == "dns" else "reason")
        client = record["client"], record.get("agent")
        allowance = (client, event, record["verdict"], why)
        if (not self._is_past_share(client) or self._past_share.allows(allowance)) and self._usual.allows(allowance):
            return False
        counts = self._counts.setdefault(allowance, {})
        summary: Record = {"event": event} | {field: record.get(field) for field in _FIELDS}
        summary |= {field: record[field] for field in ("cause", "label", "team", "quiet") if field in record}
        if tuple(summary.values()) not in counts and len(counts) >= _MAX_DESTINATIONS:
            summary |= {"rule": None, "host": "", "port": None}
            summary.pop("label", None)
        counts.setdefault(tuple(summary.values()), summary | {"count": 0})["count"] += 1
        return True

    def tick(self) -> Iterator[Record]:
        """Yield the counts that are due, and give back some of each allowance. Call it once a second."""
        self._seconds += 1
        return self.take_counts(
            lambda client: not (self._is_past_share(client) and self._seconds % _SECONDS_PAST_SHARE)
        )

    def take_counts(self, of: Callable[[ClientKey], bool]) -> Iterator[Record]:
        """Yield the counts of some clients, which then start again from nothing."""
        for allowance in [allowance for allowance in self._counts if of(allowance[0])]:
            yield from self._counts.pop(allowance).values()
