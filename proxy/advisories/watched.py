"""Keeping a running proxy's lists equal to the files on disk.

No reload of the policy waits for a list, since it may be an emergency deny. A rule whose list has never been loaded
lets nothing pass. Once one has been, it stays in force until a whole new one takes its place.

What a user accepts of a policy has only the paths of its lists. So while a sandbox runs under an accepted policy, a new
list is added to the one in force, and no pull can take a record away.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path

import msgspec
from msgspec import Struct

from egressgate.proxy.advisories.lists import CompiledList, ListProblem, Lists, lists_of, merged, paths_of
from egressgate.proxy.common.child import Child
from egressgate.proxy.common.workers import Workers
from egressgate.proxy.policy.packages import PackagesRule
from egressgate.proxy.policy.rules import Rule

logger = logging.getLogger(__name__)

_TIMEOUT = 60
"""Seconds for which a request waits for the first load of a list."""
_POLL = 0.25
"""Seconds. It is less than a list takes to be read again."""


class ListReport(Struct):
    """The child's word on one list. Unless it has a problem, it follows the path, and then each bucket of the table."""

    path: str
    summary: str = ""
    links: list[str] = []
    problem: ListProblem | None = None


class Advisories(Lists):
    def __init__(self, policy: Path) -> None:
        super().__init__(policy)
        self._child = Child(
            "the lists of advisories", "egressgate.proxy.advisories", on_message=self._receive, on_exit=self._on_exit
        )
        self._wanted: dict[str, int] = {}
        """Each list has a serial number. The child reads a list again when that changes."""
        self._serials = count(1)
        self._must_send = asyncio.Event()
        self._first_loads: dict[str, asyncio.Event] = {}
        self._buckets: list[bytes] = []
        self._earlier: CompiledList | None = None
        """The table to which the one that is arriving is added."""
        self._only_grows = self._has_merged = False
        self._links: dict[str, list[str]] = {}
        self.paths: list[str] = []
        """The lists, and the links in them. Any thread may read this."""
        self.listeners: list[Callable[[ListReport], None]] = []

    def use(self, rules: Iterable[Rule]) -> None:
        """Watch the lists of these rules, and forget the others."""
        wanted = {path: self._wanted.get(path) or next(self._serials) for path in lists_of(rules, self._policy)}
        for path in wanted.keys() - self._wanted.keys():
            self._first_loads[path] = asyncio.Event()
        for path in self._wanted.keys() - wanted.keys():
            self._end_waits(path)
            for kept in (self._tables, self._problems, self._links):
                kept.pop(path, None)
        self._ask(wanted)

    def reload(self) -> None:
        """Read every list again, changed or not."""
        self._ask(dict.fromkeys(self._wanted, next(self._serials)))

    async def wait_for(self, rule: PackagesRule) -> None:
        """Wait while a list of the rule is loaded for the first time. Raise `ListUnavailable` if one is not loaded."""
        for path in paths_of(rule.advisories, self._policy):
            if first_load := self._first_loads.get(path):
                with suppress(TimeoutError):
                    await asyncio.wait_for(first_load.wait(), _TIMEOUT)
            self._table(path)

    async def run(self) -> None:
        """Keep the child told of what to watch. A proxy that has no lists never starts it."""
        try:
            while True:
                await self._must_send.wait()
                self._must_send.clear()
                self._child.start()
                await self._child.send(msgspec.json.encode(self._wanted))
        finally:
            self._child.stop()

    async def keep_records_while(self, is_needed: Callable[[], bool]) -> None:
        """Let no list lose a record for as long as this is true. It may block."""
        thread = Workers("the lists of advisories")
        while True:
            self._only_grows = bool(self._wanted) and await thread.run(is_needed)
            if self._has_merged and not self._only_grows:
                self._has_merged = False
                self.reload()
            await asyncio.sleep(_POLL)

    def _ask(self, wanted: dict[str, int]) -> None:
        if wanted != self._wanted:
            self._wanted = wanted
            self._note_paths()
            self._must_send.set()

    def _receive(self, message: bytes) -> None:
        if message.startswith(b"{"):
            self._accept(msgspec.json.decode(message, type=ListReport))
            self._buckets, self._earlier = [], None
        elif message.startswith(b'"'):
            self._earlier = self._tables.get(msgspec.json.decode(message, type=str)) if self._only_grows else None
            self._has_merged |= self._earlier is not None
        elif self._earlier:
            self._buckets.append(merged(self._earlier.buckets[len(self._buckets)], message))
        else:
            self._buckets.append(message)

    def _accept(self, report: ListReport) -> None:
        path, problem = report.path, report.problem
        if path not in self._wanted or (problem and problem == self._problems.get(path)):
            return
        self.put(path, problem or CompiledList(self._buckets, report.summary))
        self._end_waits(path)
        if not problem:
            self._links[path] = report.links
            self._note_paths()
            logger.info("Loaded the advisories in %s: %s.", path, report.summary)
        elif path in self._tables:
            logger.error("ADVISORIES NOT RELOADED. The last good list stays in force.\n%s", problem.describe(path))
        else:
            logger.error("ADVISORIES NOT LOADED. Their rules refuse every package.\n%s", problem.describe(path))
        for listener in self.listeners:
            listener(report)

    def _on_exit(self) -> None:
        self._buckets = []
        for path in self._wanted:
            self._accept(
                ListReport(path, problem=ListProblem("is not being read, since the process that does so has ended"))
            )
        self._must_send.set()

    def _end_waits(self, path: str) -> None:
        if first_load := self._first_loads.pop(path, None):
            first_load.set()

    def _note_paths(self) -> None:
        self.paths = [*self._wanted, *(link for links in self._links.values() for link in links)]
