"""Turning a flood of refusals, asks or DNS queries into counts, so that one sandbox cannot fill the disk with them."""

from collections.abc import Callable, Iterator

from egressgate.proxy.audit.chain import Record
from egressgate.proxy.audit.shares import Client
from egressgate.proxy.common.rates import RateLimit

_PER_SECOND = 20
_MAX_DESTINATIONS = 20
"""This many different destinations of one client and kind are counted separately at a time."""
_BURST_PAST_SHARE, _SECONDS_PAST_SHARE = 100, 60
"""A client that is past its share of the log has this allowance at most, and its counts are written this seldom."""
_FIELDS = ("verdict", "reason", "rule", "host", "port", "client", "agent", "principal")

type _Allowance = tuple[Client, str, str, str | None]


class LogLimiter:
    """Each client may have `burst` records of each kind written one by one, and earns some back every second.

    The kinds are kept apart so that ordinary lookups, or one refusal in a loop, cannot hide the details of another.
    """

    def __init__(self, burst: int, is_past_share: Callable[[Client], bool] = lambda client: False) -> None:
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

    def take_counts(self, of: Callable[[Client], bool]) -> Iterator[Record]:
        """Yield the counts of some clients, which then start again from nothing."""
        for allowance in [allowance for allowance in self._counts if of(allowance[0])]:
            yield from self._counts.pop(allowance).values()
