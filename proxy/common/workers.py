"""Threads for blocking work. Each kind of work has its own, so one that hangs delays no other."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from egressgate.proxy.common.errors import EgressError

_IDLE_SECONDS = 30


class Busy(EgressError):
    """Too much work of this kind is already waiting."""


class Workers:
    """A bounded thread pool. Unlike the standard library's, a thread that hangs does not keep the process alive."""

    def __init__(self, name: str, threads: int = 1, backlog: int = 0) -> None:
        """With one thread, jobs run in order. `backlog` is how many may wait beside those that run."""
        self.name = name
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._max_threads, self._max_jobs = threads, threads + backlog
        self._lock = threading.Lock()
        self._threads = self.unfinished = 0

    async def run[T](self, function: Callable[..., T], *arguments: object) -> T:
        """Call `function` in a thread. If this is cancelled, a call that has begun continues, and keeps its slot."""
        return await asyncio.wrap_future(self.submit(function, *arguments))

    def submit[T](self, function: Callable[..., T], *arguments: object) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self.unfinished >= self._max_jobs:
                raise Busy(f"Too much is waiting for {self.name}. Try again later.")
            if self._threads <= self.unfinished and self._threads < self._max_threads:
                threading.Thread(target=self._work, name=self.name, daemon=True).start()
                self._threads += 1
            self.unfinished += 1
            self._jobs.put((future, partial(function, *arguments)))
        return future

    def _work(self) -> None:
        while True:
            try:
                self._run_job(*self._jobs.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                with self._lock:
                    if self._jobs.empty():
                        self._threads -= 1
                        return

    def _run_job(self, future: Future[Any], job: Callable[[], Any]) -> None:
        """Run one job. Its slot is freed before its caller gets the result."""
        report: Callable[[], object] = bool
        if future.set_running_or_notify_cancel():
            try:
                report = partial(future.set_result, job())
            except Exception as error:
                report = partial(future.set_exception, error)
        with self._lock:
            self.unfinished -= 1
        report()
        del future, report  # An error refers to this frame. A cycle would keep all that the job was given.
