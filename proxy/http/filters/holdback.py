"""When the tail that a filter holds back is let go, though the rest of a secret might still follow.

The choice rests on the clock and on counts of bytes, and never on what the secrets are.
"""

from collections import deque
from typing import Protocol

from egressgate.proxy.http.messages import Message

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

    __slots__ = ("_marks", "_may_converse", "_message", "_tail", "_wants_ticks")

    def __init__(self, tail: Tail, message: Message, *, may_converse: bool) -> None:
        self._tail, self._message, self._may_converse = tail, message, may_converse
        self._marks: deque[int] | None = None
        """How much had been received at each of the last ticks."""
        self._wants_ticks = False

    def follow(self) -> None:
        """Call after each piece, so that the body ticks for as long as something is held."""
        is_holding = self._tail.is_holding
        self._message.tick_wanters += is_holding - self._wants_ticks
        self._wants_ticks = is_holding

    def tick(self) -> bytes:
        """Return what may go on now."""
        tail, marks = self._tail, self._marks or deque([0], _LONG_WAIT + 1)
        marks.append(tail.received)
        self._marks, until = marks, marks[0]
        if self._may_converse and len(marks) > _SHORT_WAIT and tail.received - marks[0] < _BURST:
            waited = marks[-1 - _SHORT_WAIT]
            until = waited if waited == tail.received else max(until, min(waited, tail.settled))
        return tail.release(until) if tail.is_holding else b""
