"""Turning a flood of refusals into counts, so that one sandbox cannot fill the disk with them."""

from collections.abc import Iterator

from proxy.audit.chain import Record

_PER_SECOND = 20
_KEPT_APART = 20
"""Different refusals per client and second whose counts still name their destination."""
_FIELDS = ("verdict", "reason", "rule", "host", "port", "client", "agent", "principal")


class Flood:
    """Each client may have `burst` refusals recorded one by one, and earns some back every second."""

    def __init__(self, burst: int) -> None:
        self._burst = burst
        self._spent: dict[str, int] = {}
        self._counts: dict[str, dict[tuple[object, ...], Record]] = {}

    def absorbs(self, event: str, refusal: Record) -> bool:
        """Whether this refusal was counted, and so needs no record of its own."""
        client = refusal["client"]
        spent = self._spent.get(client, 0)
        if spent < self._burst:
            self._spent[client] = spent + 1
            return False
        counts = self._counts.setdefault(client, {})
        summary: Record = {"event": event} | {field: refusal.get(field) for field in _FIELDS}
        if tuple(summary.values()) not in counts and len(counts) >= _KEPT_APART:
            summary |= {"rule": None, "host": "", "port": None}
        counts.setdefault(tuple(summary.values()), summary | {"count": 0})["count"] += 1
        return True

    def tick(self) -> Iterator[Record]:
        """Call once a second: the counts since the last call."""
        self._spent = {client: spent - _PER_SECOND for client, spent in self._spent.items() if spent > _PER_SECOND}
        counts, self._counts = self._counts, {}
        for summaries in counts.values():
            yield from summaries.values()
