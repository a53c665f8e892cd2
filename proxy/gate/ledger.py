"""The one count of what clients make the proxy hold and do: bytes in memory, sockets to origins, and time on the CPU.

Each request has an *account*, in its client's *share* of the ledger. A request may take bytes whenever the other
requests are within the limits, both of its share and of the whole. Otherwise it waits, which slows its sender.

So the total stays within --max-held and what one request holds. Nor can requests all be waiting for each other: the
one that took bytes last may always take more, since the others have not grown since.
"""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Any
from weakref import WeakValueDictionary

from egressgate.proxy.common.limits import ConnectionLimits
from egressgate.proxy.common.workers import Workers

_SHARES = 4
_FOR_ANY_REQUEST, _FOR_ANY_CLIENT = 2**15, 2**20
"""A request may always hold this much, and so may a client. Only what is beyond it is charged to the next level."""
_CROWD = 256
_TURN = 0.002
"""Seconds. A client that has had this long goes on only after the others have been served."""
_LONG_JOB, _PENALTY = 0.01, 4
"""After a thread has worked this many seconds for a client, the client's next job waits for some times as long."""
_LONGEST_REST = 0.03
"""A client rests for as long as a long step took. Another's request takes several turns, and would meet one in each."""
_SWITCH_INTERVAL = 0.0005


class Ledger:
    def __init__(self, max_body: int, max_held: int, limits: ConnectionLimits) -> None:
        self.held = self.charged = self.sockets = 0
        self.max_body, self.max_held, self.max_sockets = max_body, max_held, limits.max_connections // _SHARES
        self.share_bytes, self.share_sockets = max_held // _SHARES, limits.max_client_connections // _SHARES
        self.workers = Workers("reading bodies", threads=2, backlog=2**20)
        self.waiting: dict[asyncio.Future[None], tuple[Account, int]] = {}
        """In the order in which they came, each with the bytes that it wants."""
        self._shares: WeakValueDictionary[Hashable, Share] = WeakValueDictionary()
        self._will_serve = False

    def share_of(self, client: Hashable) -> "Share":
        if (share := self._shares.get(client)) is None:
            share = self._shares[client] = Share(self)
        return share

    def serve_waiting_soon(self) -> None:
        """It is done once, however many requests end in this turn of the loop."""
        if self.waiting and not self._will_serve:
            self._will_serve = True
            asyncio.get_running_loop().call_soon(self._serve_waiting)

    def _serve_waiting(self) -> None:
        self._will_serve = False
        for granted, (account, count) in self.waiting.items():
            if not granted.done() and account.try_to_take(count):
                granted.set_result(None)


class Share:
    """One client's part of the ledger."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.charged = self.sockets = self.waiters = 0
        self._turn_ends = self._rest_ends = 0.0
        self._next_turn, self._thread = asyncio.Lock(), asyncio.Lock()

    # Memory.

    @property
    def is_crowded(self) -> bool:
        """Whether so many of its requests wait that it should start no more."""
        return self.waiters >= _CROWD

    def is_within_limits(self, change: int) -> bool:
        """Return whether the share and the whole would be, after a change."""
        ledger = self.ledger
        return self.charged + change <= ledger.share_bytes and ledger.charged + change <= ledger.max_held

    def charge(self, count: int) -> None:
        self.ledger.charged += _change_beyond(_FOR_ANY_CLIENT, self.charged, count)
        self.charged += count
        if count < 0:
            self.ledger.serve_waiting_soon()

    def take_spare(self, count: int) -> bool:
        """Take bytes that a connection can do without, if they are to be had now."""
        if is_granted := self.charged + 2 * count <= _FOR_ANY_CLIENT or self.is_within_limits(2 * count):
            self.ledger.held += count
            self.charge(count)
        return is_granted

    def give_back(self, count: int) -> None:
        self.ledger.held -= count
        self.charge(-count)

    # Sockets.

    def take_socket(self) -> bool:
        """Take a socket to an origin, beyond the one that each connection may have, if one is to be had now."""
        ledger = self.ledger
        if is_granted := self.sockets < ledger.share_sockets and ledger.sockets < ledger.max_sockets:
            self.sockets += 1
            ledger.sockets += 1
        return is_granted

    def give_back_socket(self) -> None:
        self.sockets -= 1
        self.ledger.sockets -= 1

    # Time.

    async def pace(self) -> None:
        """Call before each step of work that a client can cause any amount of."""
        if self._must_wait(now := time.perf_counter()):
            if 0 < self._turn_ends < now - _LONG_JOB:
                self._rest_ends = now + min(now - self._turn_ends, _LONGEST_REST)
            async with self._next_turn:
                while self._must_wait(now := time.perf_counter()):
                    await asyncio.sleep(self._rest_ends - now)
        if not self._turn_ends:
            self._turn_ends = now + _TURN
            asyncio.get_running_loop().call_soon(self._end_turn)

    async def start_job[T](self, function: Callable[[], T]) -> asyncio.Future[T]:
        """Have a function called in a thread. A client has one job at a time, even if it leaves and comes back."""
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

        def rest(job: asyncio.Future[T]) -> None:
            job.exception()  # Nobody may be left to ask for it.
            loop.call_later(spent * _PENALTY if spent > _LONG_JOB else 0, self._free_thread)

        await self._thread.acquire()
        job = asyncio.wrap_future(self.ledger.workers.submit(timed))
        job.add_done_callback(rest)
        return job

    def _must_wait(self, now: float) -> bool:
        return 0 < self._turn_ends < now or now < self._rest_ends

    def _end_turn(self) -> None:
        self._turn_ends = 0.0

    def _free_thread(self) -> None:
        """The timer that calls this keeps the share alive meanwhile."""
        self._thread.release()


class Account:
    """What one request holds. All of it goes back when the request ends."""

    __slots__ = ("_is_closed", "_job", "_share", "held", "limit", "pace")

    def __init__(self, share: Share) -> None:
        self._share, self.pace = share, share.pace
        self.limit = share.ledger.max_body
        """The largest body that may be held."""
        self.held = 0
        self._is_closed = False
        self._job: asyncio.Future[Any] | None = None

    async def take(self, count: int) -> None:
        """Wait until this many more bytes may be held."""
        if not self.try_to_take(count):
            share, granted = self._share, asyncio.get_running_loop().create_future()
            share.ledger.waiting[granted] = self, count
            share.waiters += 1
            try:
                await granted
            finally:
                del share.ledger.waiting[granted]
                share.waiters -= 1

    def try_to_take(self, count: int) -> bool:
        share = self._share
        if is_granted := (
            self.held + count <= _FOR_ANY_REQUEST
            or share.charged + count <= _FOR_ANY_CLIENT
            or share.is_within_limits(min(_FOR_ANY_REQUEST - self.held, 0))
        ):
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
        if is_quick:
            await self.pace()
            return function()
        self._job = job = await self._share.start_job(function)
        try:
            return await asyncio.shield(job)
        finally:
            self._job = None if job.done() else job
            del job  # Its error refers to this frame.

    def close(self) -> None:
        """A thread cannot be stopped, so what it is reading stays in the account until it has finished."""
        if self._job and not self._job.done():
            self._job.add_done_callback(lambda _: self.close())
        else:
            self.give_back(self.held)
            self._is_closed = True

    def _change(self, count: int) -> None:
        if not self._is_closed:
            before, self.held = self.held, self.held + count
            self._share.ledger.held += count
            if before > _FOR_ANY_REQUEST or self.held > _FOR_ANY_REQUEST:
                self._share.charge(_change_beyond(_FOR_ANY_REQUEST, before, count))


def _change_beyond(allowance: int, before: int, change: int) -> int:
    return max(before + change, allowance) - max(before, allowance)
