"""The memory and the time that reading bodies may take. No client can use up either for the others."""

import asyncio
import sys
import time
from collections import Counter
from collections.abc import Callable, Hashable
from weakref import WeakValueDictionary

from egressgate.proxy.common.workers import Workers

_ALWAYS_GRANTED = 2**20
"""A client may hold this much even when the others have taken all the rest."""
_SHARES = 4
_FAIR_SHARE = 0.01
"""Seconds. After a body that took longer to read, its client's next waits for some times as long."""
_PENALTY = 4
_SWITCH_INTERVAL = 0.0005


class BodyPool:
    def __init__(self, max_body: int, max_held: int) -> None:
        self.max_body = max_body
        self.held = 0
        self._max_held, self._share = max_held, max(max_held // _SHARES, max_body)
        self._by_client: Counter[Hashable] = Counter()
        self._turns: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        self._workers = Workers("reading bodies", threads=2, backlog=2**20)

    def take(self, client: Hashable, count: int) -> bool:
        own = self._by_client[client] + count
        if own > _ALWAYS_GRANTED and (own > self._share or self.held + count > self._max_held):
            return False
        self._by_client[client], self.held = own, self.held + count
        return True

    def give_back(self, client: Hashable, count: int) -> None:
        self.held -= count
        if left := self._by_client.pop(client, 0) - count:
            self._by_client[client] = left

    async def run[T](self, client: Hashable, function: Callable[[], T]) -> T:
        """Call a function in a thread. A client has one turn at a time, which lasts even if it stops waiting."""
        # After each system call, the event loop waits this long for a busy thread to let go of the interpreter.
        sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCH_INTERVAL))
        turn, loop, spent = self._turns.setdefault(client, asyncio.Lock()), asyncio.get_running_loop(), 0.0

        def timed() -> T:
            nonlocal spent
            started = time.thread_time()
            try:
                return function()
            finally:
                spent = time.thread_time() - started

        def end_turn(job: asyncio.Future[T]) -> None:
            job.exception()  # Nobody may be left to ask for it.
            loop.call_later(spent * _PENALTY if spent > _FAIR_SHARE else 0, turn.release)

        await turn.acquire()
        job = asyncio.wrap_future(self._workers.submit(timed))
        job.add_done_callback(end_turn)
        return await asyncio.shield(job)


class BodyAllowance:
    """One request's part of the pool. All of it goes back when the request ends."""

    __slots__ = ("_client", "_held", "_is_busy", "_is_closed", "_pool", "limit")

    def __init__(self, pool: BodyPool, client: Hashable) -> None:
        self.limit = pool.max_body
        self._pool, self._client = pool, client
        self._held = 0
        self._is_busy = self._is_closed = False

    def take(self, count: int) -> bool:
        if is_granted := not self._is_closed and self._pool.take(self._client, count):
            self._held += count
        return is_granted

    def give_back(self, count: int) -> None:
        if count := min(count, self._held):
            self._held -= count
            self._pool.give_back(self._client, count)

    def close(self) -> None:
        self._is_closed = True
        if not self._is_busy:  # A body that waits for a thread is still in memory.
            self.give_back(self._held)

    async def run[T](self, function: Callable[[], T]) -> T:
        self._is_busy = True
        try:
            return await self._pool.run(self._client, function)
        finally:
            self._is_busy = False
            if self._is_closed:
                self.close()

    async def pause(self) -> None:
        await asyncio.sleep(0)
