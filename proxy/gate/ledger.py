"""The one count of what clients make the proxy hold and do: bytes in memory, sockets to origins, and time on the CPU.

Each request has an *account*, in its client's *share* of the ledger. A request that finds no room waits, which slows
its sender. So that those who wait cannot all be waiting for each other, one account at a time may overdraw a share, and
one the whole. The total therefore stays within --max-held and what one request can hold.
"""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Hashable
from weakref import WeakValueDictionary

from egressgate.proxy.common.limits import ConnectionLimits
from egressgate.proxy.common.workers import Workers

_SHARES = 4
_FOR_ANY_CLIENT, _FOR_ANY_REQUEST = 2**20, 2**15
"""A client may hold this much when others have taken all the rest, and a request when its client's others have."""
_TURN = 0.002
"""Seconds. A client that has had this long goes on only after the others have been served."""
_LONG_JOB, _PENALTY = 0.01, 4
"""After a thread has worked this many seconds for a client, the client's next job waits for some times as long."""
_SWITCH_INTERVAL = 0.0005


class _Pool:
    def __init__(self, most_bytes: int, most_sockets: int) -> None:
        self.held = self.sockets = 0
        self.most_bytes, self.most_sockets = most_bytes, most_sockets
        self.overdrawn_by: Account | None = None

    def admits(self, account: "Account | None", count: int) -> bool:
        return self.held + count <= self.most_bytes or (account is not None and self.overdrawn_by in (None, account))

    def change(self, account: "Account | None", count: int) -> None:
        self.held += count
        if self.held <= self.most_bytes or (account is self.overdrawn_by and not (account and account.held)):
            self.overdrawn_by = None
        elif count > 0 and self.overdrawn_by is None and account and account.held > _FOR_ANY_REQUEST:
            self.overdrawn_by = account


class Ledger(_Pool):
    def __init__(self, max_body: int, max_held: int, limits: ConnectionLimits) -> None:
        super().__init__(max_held, limits.max_connections // _SHARES)
        self.max_body = max_body
        self._share_size = max(max_held // _SHARES, max_body), limits.max_client_connections // _SHARES
        self._shares: WeakValueDictionary[Hashable, Share] = WeakValueDictionary()
        self.workers = Workers("reading bodies", threads=2, backlog=2**20)
        self.waiting: dict[asyncio.Future[None], Callable[[], bool]] = {}
        """In the order in which they came, each with what tries to take its bytes."""

    def share_of(self, client: Hashable) -> "Share":
        if (share := self._shares.get(client)) is None:
            share = self._shares[client] = Share(self, *self._share_size)
        return share

    def serve_waiting(self) -> None:
        for future, try_to_take in self.waiting.items():
            if not future.done() and try_to_take():
                future.set_result(None)


class Share(_Pool):
    """One client's part of the ledger."""

    def __init__(self, ledger: Ledger, most_bytes: int, most_sockets: int) -> None:
        super().__init__(most_bytes, most_sockets)
        self.ledger = ledger
        self._turn_ends = 0.0
        self._next_turn, self._thread = asyncio.Lock(), asyncio.Lock()

    @property
    def is_crowded(self) -> bool:
        """Whether a new request would have to wait."""
        return bool(self.ledger.waiting) and not self.has_room(None, _FOR_ANY_REQUEST)

    def has_room(self, account: "Account | None", count: int) -> bool:
        return self.held + count <= _FOR_ANY_CLIENT or (
            self.admits(account, count) and self.ledger.admits(account, count)
        )

    def change(self, account: "Account | None", count: int) -> None:
        super().change(account, count)
        self.ledger.change(account if count < 0 or self.held > _FOR_ANY_CLIENT else None, count)
        if count < 0 and self.ledger.waiting:
            self.ledger.serve_waiting()

    def take_spare(self, count: int) -> bool:
        """Take bytes that a connection can do without, if they are to be had now."""
        if is_granted := self.has_room(None, 2 * count):
            self.change(None, count)
        return is_granted

    def give_back(self, count: int) -> None:
        self.change(None, -count)

    def take_socket(self) -> bool:
        """Take a socket to an origin, beyond the one that each connection may have, if one is to be had now."""
        if is_granted := self.sockets < self.most_sockets and self.ledger.sockets < self.ledger.most_sockets:
            self.sockets += 1
            self.ledger.sockets += 1
        return is_granted

    def give_back_socket(self) -> None:
        self.sockets -= 1
        self.ledger.sockets -= 1

    async def pace(self) -> None:
        """Call before each step of work that a client can cause any amount of."""
        if self._turn_ends and time.perf_counter() > self._turn_ends:
            async with self._next_turn:
                await asyncio.sleep(0)
        if not self._turn_ends:
            self._turn_ends = time.perf_counter() + _TURN
            asyncio.get_running_loop().call_soon(self._end_turn)

    async def run[T](self, function: Callable[[], T]) -> T:
        """Call a function in a thread. A client has one at a time, and keeps it even if it stops waiting."""
        # After each system call, the event loop waits this long for a busy thread to let go of the interpreter.
        sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCH_INTERVAL))
        loop, spent = asyncio.get_running_loop(), 0.0

        def timed() -> T:
            nonlocal spent
            started = time.thread_time()
            try:
                return function()
            finally:
                spent = time.thread_time() - started

        def release(job: asyncio.Future[T]) -> None:
            job.exception()  # Nobody may be left to ask for it.
            loop.call_later(spent * _PENALTY if spent > _LONG_JOB else 0, self._thread.release)

        await self._thread.acquire()
        job = asyncio.wrap_future(self.ledger.workers.submit(timed))
        job.add_done_callback(release)
        return await asyncio.shield(job)

    def _end_turn(self) -> None:
        self._turn_ends = 0.0


class Account:
    """What one request holds. All of it goes back when the request ends."""

    __slots__ = ("_is_closed", "_share", "held", "limit", "pace")

    def __init__(self, share: Share) -> None:
        self._share, self.pace = share, share.pace
        self.limit = share.ledger.max_body
        """The largest body that may be held."""
        self.held = 0
        self._is_closed = False

    async def take(self, count: int) -> None:
        """Wait until this many more bytes may be held."""
        if not self.try_to_take(count):
            granted, waiting = asyncio.get_running_loop().create_future(), self._share.ledger.waiting
            waiting[granted] = lambda: self.try_to_take(count)
            try:
                await granted
            finally:
                del waiting[granted]

    def try_to_take(self, count: int) -> bool:
        if is_granted := self.held + count <= _FOR_ANY_REQUEST or self._share.has_room(self, count):
            self._change(count)
        return is_granted

    def give_back(self, count: int) -> None:
        self._change(-min(count, self.held))

    async def adjust(self, before: int, now: int) -> int:
        """Follow something that grows and shrinks, and return its size now."""
        if now > before:
            await self.take(now - before)
        elif now < before:
            self.give_back(before - now)
        return now

    async def holding(self, count: int, until: Awaitable[None]) -> None:
        """Count bytes that are in memory already, for as long as they wait for a peer."""
        self._change(count)
        try:
            await until
        finally:
            self.give_back(count)

    async def run[T](self, function: Callable[[], T], *, is_quick: bool) -> T:
        """Return what a function does. Unless it is quick it runs in a thread, so that others are served meanwhile."""
        if not is_quick:
            return await self._share.run(function)
        await self.pace()
        return function()

    def close(self) -> None:
        self.give_back(self.held)
        self._is_closed = True

    def _change(self, count: int) -> None:
        if count and not self._is_closed:
            self.held += count
            self._share.change(self, count)
