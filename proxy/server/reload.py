"""Keeping what is in force equal to the files on disk. A reload is all or nothing."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from egressgate.proxy.common.crashes import report_crash
from egressgate.proxy.common.errors import EgressError
from egressgate.proxy.common.workers import Workers
from egressgate.proxy.server.watched_files import Unsettled, WatchedFiles

logger = logging.getLogger(__name__)

_POLL = 0.1


class Reloader[T]:
    """Loads the policy or the secrets file in a thread of its own, so that no other slow work delays a deny."""

    def __init__(self, name: str, load: Callable[[WatchedFiles], T], max_size: int) -> None:
        """Load for the first time, which raises if it fails."""
        self._name = name
        self._load = load
        self._files = WatchedFiles(max_size)
        self._thread = Workers(f"the reload of the {name}")
        self._asked = asyncio.Event()
        self._rejection: str | None = None
        self._restless: list[Path] = []
        self.current = self._files.load(load, at_once=True)
        self._in_force = self._files.paths

    @property
    def paths(self) -> set[Path]:
        """The files of what is in force, and those that the next reload would read."""
        return {*self._in_force, *self._files.paths}

    @property
    def problem(self) -> str | None:
        """Why the files on disk are not in force, while they are not."""
        return self._rejection or (_keeps_changing(self._restless) if self._restless else None)

    def ask(self) -> None:
        """Reload now, changed or not."""
        self._asked.set()

    async def run(self, apply: Callable[[T], None], on_rejected: Callable[[str], None]) -> None:
        """`apply` puts a new version in force, or raises `EgressError` having changed nothing."""
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._asked.wait(), _POLL)
            asked = self._asked.is_set()
            self._asked.clear()
            try:
                if await self._thread.run(self._files.poll) or asked:
                    loaded = await self._thread.run(partial(self._files.load, self._load, at_once=asked))
                    apply(loaded)
                    self.current, self._in_force, self._rejection = loaded, self._files.paths, None
            except Unsettled:
                pass
            except EgressError as error:
                self._reject(str(error), on_rejected)
            except Exception as error:  # The next reload may be an emergency deny.
                report_crash(error)
                self._reject(f"the loader failed with {type(error).__name__}", on_rejected)
            self._note_restless()

    def _reject(self, problem: str, on_rejected: Callable[[str], None]) -> None:
        self._rejection = problem
        logger.error("%s NOT RELOADED. The last good one stays in force.\n%s", self._name.upper(), problem)
        on_rejected(problem)

    def _note_restless(self) -> None:
        before, self._restless = self._restless, self._files.restless()
        if new := [path for path in self._restless if path not in before]:
            logger.error("%s", _keeps_changing(new))


def _keeps_changing(paths: list[Path]) -> str:
    return (
        f"{', '.join(map(str, paths))} keeps changing, so an earlier version of it is in force. "
        "Have whatever writes it pause for half a second."
    )
