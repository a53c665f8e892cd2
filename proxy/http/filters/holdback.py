"""When the tail that a filter holds back is let go, though the rest of a secret might still follow.

The choice rests on the clock and on counts of bytes, and never on what the secrets are.
"""

from collections import deque
from collections.abc import Iterator
from typing import Protocol

from egressgate.proxy.http.filters.base import Later

_TICK = 0.02
_SHORT_WAIT, _LONG_WAIT = 2, 25
"""In ticks."""
_BURST = 2**13
"""After more bytes than this, a pause may be only the network's, and a sandbox could aim it at a secret."""


class Tail(Protocol):
    """Offsets count from the start of the body."""

    received: int

    @property
    def settled(self) -> int:
        """No secret that is still to be found begins before this offset."""

    @property
    def is_holding(self) -> bool: ...

    def release(self, until: int) -> bytes: ...


class ReleaseTimer:
    """No byte waits much more than half a second. In a conversation, a pause of some 50 ms releases all of them."""

    __slots__ = ("_is_set", "_marks", "_may_converse", "_tail")

    def __init__(self, tail: Tail, *, may_converse: bool) -> None:
        self._tail, self._may_converse = tail, may_converse
        self._marks = deque([0], _LONG_WAIT + 1)
        """How much had been received at each of the last ticks."""
        self._is_set = False

    def set(self) -> tuple[Later, ...]:
        """Return what a filter yields after each piece."""
        if self._is_set or not self._tail.is_holding:
            return ()
        self._is_set = True
        return (Later(_TICK, self._tick),)

    def _tick(self) -> Iterator[bytes | Later]:
        tail, marks = self._tail, self._marks
        marks.append(tail.received)
        until = marks[0]
        if self._may_converse and len(marks) > _SHORT_WAIT and tail.received - marks[0] < _BURST:
            waited = marks[-1 - _SHORT_WAIT]
            until = waited if waited == tail.received else max(until, min(waited, tail.settled))
        if tail.is_holding and (data := tail.release(until)):
            yield data
        self._is_set = False
        yield from self.set()
