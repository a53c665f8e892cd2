"""The process that watches the lists and compiles them, so that neither job holds the proxy's interpreter.

Half a list may be a valid one. So a list is read only once it has stayed the same for a moment, and the result counts
only if it is still the same afterwards.
"""

import time
from pathlib import Path

import msgspec

from egressgate.proxy.advisories.files import survey
from egressgate.proxy.advisories.lists import ListProblem, compile_list
from egressgate.proxy.advisories.watched import ListReport
from egressgate.proxy.common.child import Parent

_POLL = 0.25
_QUIET = 0.5
"""Seconds for which a list must stay the same."""
_RESTLESS = 10.0
_LEISURE = 20
"""A folder of many files is left alone for this many times the CPU that one look at it takes."""


class _Watch:
    def __init__(self, parent: Parent, path: str) -> None:
        self._parent, self._path = parent, path
        self._latest: int | None = None
        self._reported: int | None = None
        """The stamp of what was last reported."""
        self._changed_at = self._due = 0.0
        self._unsettled_since: float | None = None

    def poll(self) -> None:
        if time.monotonic() < self._due:
            return
        started = time.process_time()
        found = survey(Path(self._path))
        now = time.monotonic()
        if found.stamp != self._latest:
            self._latest, self._changed_at, self._reported = found.stamp, now, None
            self._unsettled_since = self._unsettled_since or now
            if now - self._unsettled_since > _RESTLESS:
                self._send(
                    ListReport(self._path, problem=ListProblem("keeps changing, so it may be only partly written"))
                )
        elif found.stamp == self._reported:
            self._due = now + _LEISURE * (time.process_time() - started)
        elif now - self._changed_at >= _QUIET:
            self._load(found.links)

    def _load(self, links: list[str]) -> None:
        result = compile_list(self._path)
        if survey(Path(self._path)).stamp != self._latest:
            return
        self._reported, self._unsettled_since = self._latest, None
        if isinstance(result, ListProblem):
            self._send(ListReport(self._path, problem=result))
            return
        self._parent.send(msgspec.json.encode(self._path))
        for bucket in result.buckets:
            self._parent.send(bucket)
        self._send(ListReport(self._path, result.summary, links))

    def _send(self, report: ListReport) -> None:
        self._parent.send(msgspec.json.encode(report))


def main() -> None:
    parent = Parent()
    watches: dict[tuple[str, int], _Watch] = {}
    while True:
        if message := parent.receive(_POLL):
            wanted = msgspec.json.decode(message, type=dict[str, int])
            watches = {key: watches.get(key) or _Watch(parent, key[0]) for key in wanted.items()}
        for watch in watches.values():
            watch.poll()


if __name__ == "__main__":
    main()
