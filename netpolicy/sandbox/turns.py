"""Sharing one sandbox among many callers. Each waits no longer than its deadline, on the monotonic clock."""

import math
import resource
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from egressgate.proxy.common.errors import SetupError

_MIN_CAPACITY = 8
_TASKS_PER_COMMAND, _DESCRIPTORS_PER_COMMAND = 8, 16


class NoTurn(SetupError):
    def __init__(self) -> None:
        super().__init__(
            "The command was not started: the sandbox was busy with others until its timeout. "
            "Run fewer at once, or give a longer timeout."
        )


def capacity_for(pids: int) -> int:
    """Return how many commands fit at once in a sandbox with this limit, and in this process's descriptors."""
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max(_MIN_CAPACITY, min(pids // _TASKS_PER_COMMAND, descriptors // _DESCRIPTORS_PER_COMMAND))


def seconds_until(deadline: float) -> float | None:
    return None if deadline == math.inf else max(0, deadline - time.monotonic())


class Turns:
    """A semaphore that is waited for until a deadline."""

    def __init__(self, count: int) -> None:
        self.count, self._free = count, threading.Semaphore(count)

    @contextmanager
    def taken(self, deadline: float = math.inf) -> Iterator[None]:
        if not self._free.acquire(timeout=seconds_until(deadline)):
            raise NoTurn
        try:
            yield
        finally:
            self._free.release()


class SharedCalls:
    """Calls a function on request, one call at a time. All who ask during one call share the next."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function
        self._lock, self._calling = threading.Lock(), threading.Lock()
        self._next: Future[object] | None = None

    def request(self) -> Future[object]:
        """Return the future of a call that has not begun yet."""
        with self._lock:
            self._next = self._next or in_a_thread(self._call, daemon=True)
            return self._next

    def _call(self) -> None:
        with self._calling:
            with self._lock:
                self._next = None
            self._function()


def in_a_thread[T](function: Callable[[], T], *, daemon: bool) -> Future[T]:
    future = Future[T]()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=daemon).start()
    return future
