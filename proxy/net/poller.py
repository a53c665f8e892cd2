"""Waiting for sockets, cheaply.

asyncio pays for each wait with two changes to the kernel's poll set and a timer. Here a socket stays in a set of our
own until it is in the way, and one timer serves every deadline. That set is one descriptor in asyncio's loop.
"""

import asyncio
import select
import socket
import time
from collections.abc import Callable
from typing import cast

_READ, _WRITE, _HANG_UP = select.POLLIN, select.POLLOUT, select.POLLRDHUP
_BATCH = 256
_TICK = 0.05

BareSocket = cast(type[socket.socket], socket.SocketType)
"""A socket without the Python layer, which adds `accept`, `dup` and `makefile`, and costs more than a system call."""

type Callback = Callable[[], object]


class Watch:
    """One socket. Set a callback to None to stop it. A callback may be called when there is nothing to do."""

    __slots__ = ("armed", "fd", "on_hang_up", "on_readable", "on_writable", "poller")

    def __init__(self, fd: int) -> None:
        self.fd, self.armed, self.poller = fd, 0, poller()
        self.on_readable: Callback | None = None
        self.on_writable: Callback | None = None
        self.on_hang_up: Callback | None = None

    def when_readable(self, callback: Callback) -> None:
        self.on_readable = callback
        if not self.armed & _READ:
            self.poller.arm(self, self.armed | _READ)

    def when_writable(self, callback: Callback) -> None:
        self.on_writable = callback
        if not self.armed & _WRITE:
            self.poller.arm(self, self.armed | _WRITE)

    def when_hung_up(self, callback: Callback | None) -> None:
        """Call back once when the peer closes its side, even with bytes unread."""
        self.on_hang_up = callback
        if self.on_hang_up and not self.armed & _HANG_UP:
            self.poller.arm(self, self.armed | _HANG_UP)

    def stop(self, *, closing: bool = False) -> None:
        """Call before the socket is closed or given to asyncio. A close needs no word to the kernel."""
        self.on_readable = self.on_writable = self.on_hang_up = None
        if self.armed:
            self.poller.forget(self) if closing else self.poller.arm(self, 0)

    def fire(self, events: int) -> None:
        """An error or a hang-up wakes both ways."""
        if events > _READ | _WRITE and (on_hang_up := self.on_hang_up):
            self.on_hang_up = None
            on_hang_up()
        if events != _WRITE and self.on_readable:
            self.on_readable()
            if events == _READ and not self.on_writable:
                return
        if events != _READ and self.on_writable:
            self.on_writable()
        wanted = (_READ if self.on_readable else 0) | (_WRITE if self.on_writable else 0)
        wanted |= _HANG_UP if self.on_hang_up else 0
        if self.armed != wanted:
            self.poller.arm(self, wanted)


class Signal(asyncio.Future[bool]):
    """True once it is given, or False at its deadline. Give it as a callback."""

    __slots__ = ()

    def __call__(self) -> None:
        if not self.done():
            self.set_result(True)


class Poller:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._deadlines: dict[Signal, float] = {}
        self._ticking = False
        self._deferred: list[Callback] = []
        self._epoll = select.epoll()
        self._watches: dict[int, Watch] = {}
        loop.add_reader(self._epoll.fileno(), self._dispatch)

    def at_end_of_turn(self, callback: Callback) -> None:
        """Call back before any task that yields after this goes on. Sends in a row cost less than sends apart."""
        if not self._deferred:
            self.loop.call_soon(self._run_deferred)
        self._deferred.append(callback)

    def _run_deferred(self) -> None:
        callbacks, self._deferred = self._deferred, []
        for callback in callbacks:
            callback()

    def signal(self, deadline: float | None = None) -> Signal:
        """`deadline` is on the monotonic clock."""
        signal = Signal(loop=self.loop)
        if deadline is not None:
            self._deadlines[signal] = deadline
            if not self._ticking:
                self._ticking = True
                self.loop.call_later(_TICK, self._tick)
        return signal

    def drop(self, signal: Signal) -> None:
        """Its deadline no longer matters. This only frees its memory sooner."""
        self._deadlines.pop(signal, None)

    def arm(self, watch: Watch, events: int) -> None:
        if not events:
            self._epoll.unregister(watch.fd)
            self.forget(watch)
        elif watch.armed:
            self._epoll.modify(watch.fd, events)
        else:
            self._epoll.register(watch.fd, events)
            self._watches[watch.fd] = watch
        watch.armed = events

    def forget(self, watch: Watch) -> None:
        watch.armed = 0
        del self._watches[watch.fd]

    def _dispatch(self) -> None:
        watch_of = self._watches.get
        for fd, events in self._epoll.poll(0, _BATCH):
            if watch := watch_of(fd):
                watch.fire(events)

    def _tick(self) -> None:
        now = time.monotonic()
        self._deadlines = {signal: deadline for signal, deadline in self._deadlines.items() if not signal.done()}
        for signal, deadline in self._deadlines.items():
            if deadline <= now:
                signal.set_result(False)
        self._ticking = bool(self._deadlines)
        if self._ticking:
            self.loop.call_later(_TICK, self._tick)


_current: Poller | None = None


def poller() -> Poller:
    """The running loop's."""
    global _current
    loop = asyncio.get_running_loop()
    if _current is None or _current.loop is not loop:
        _current = Poller(loop)
    return _current
