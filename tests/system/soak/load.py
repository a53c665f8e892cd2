"""Clients that go on throughout a fault: a well-behaved one on each route, and one that asks for what is refused."""

import itertools
import threading
from collections import Counter
from functools import partial

from tests.lab.waiting import PATIENCE, eventually
from tests.system.soak.scale import LONG
from tests.system.soak.world import ROUTES

_SIZES = (1, 700, 20_000, 300_000)
"""The relay copies the small ones and splices the large."""
_PAUSE = 0.005 if LONG else 0.02
_MOST_TURNS = 50_000


class Load:
    def __init__(self, world):
        self.done = Counter()
        self.failures = []
        """The failures that are acceptable while the whole process is under a fault."""
        self.breaches = []
        """The failures that are never acceptable."""
        self._world, self._stopped = world, threading.Event()
        self._jobs = {route: partial(self._transfer, route) for route in ROUTES} | {"refused": world.trespass}
        self._threads = [threading.Thread(target=self._repeat, args=job, daemon=True) for job in self._jobs.items()]
        self._addresses = itertools.count(256)
        self._sources = {}
        for thread in self._threads:
            thread.start()

    def keeps_working(self, turns=2):
        """Wait until every client has succeeded that many more times."""
        before = self.done.copy()
        eventually(lambda: self.breaches or all(self.done[name] >= before[name] + turns for name in self._jobs), 60)
        assert self.breaches == []

    def recovers(self):
        """Wait until every client works again after a fault. From then on, none may fail."""
        self.keeps_working()
        self.failures.clear()
        self.keeps_working()

    def close(self):
        self._stopped.set()
        for thread in self._threads:
            thread.join(PATIENCE)

    def _transfer(self, route, turn):
        """An address serves only a few connections, so that a missing audit record cannot hide among spare ones."""
        if turn % len(_SIZES) == 0:
            self._sources[route] = "127.1.{}.{}".format(*divmod(next(self._addresses) % 2**16, 256))
        self._world.transfer(route, self._sources[route], _SIZES[turn % len(_SIZES)])

    def _repeat(self, name, job):
        for turn in range(_MOST_TURNS):
            try:
                job(turn)
                self.done[name] += 1
            except (OSError, EOFError, AssertionError) as error:
                self.failures.append((name, repr(error)))
            except Exception as error:
                self.breaches.append((name, repr(error)))
            if self._stopped.wait(_PAUSE):
                return
