"""Passing each new decision to the admin API's live readers."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from egressgate.proxy.audit.chain import Record

_BACKLOG = 1000


class Feed:
    def __init__(self, on_drop: Callable[[], None]) -> None:
        self._on_drop = on_drop
        self._subscribers: dict[asyncio.Queue[bytes], str] = {}

    def offer(self, record: Record, line: bytes) -> None:
        if self._subscribers and record["event"] == "decision":
            self._publish(line)

    @contextmanager
    def subscribe(self, reader: str) -> Iterator[asyncio.Queue[bytes]]:
        """Yield a queue of new lines, ended by an empty one. A reader that falls behind loses the oldest."""
        lines: asyncio.Queue[bytes] = asyncio.Queue(_BACKLOG)
        self._subscribers[lines] = reader
        try:
            yield lines
        finally:
            self._subscribers.pop(lines, None)

    def cut_off(self, reader: str) -> None:
        """End this reader's queues at once, without the lines that it has not taken yet."""
        for lines in [lines for lines, owner in self._subscribers.items() if owner == reader]:
            del self._subscribers[lines]
            while not lines.empty():
                lines.get_nowait()
            lines.put_nowait(b"")

    def close(self) -> None:
        self._publish(b"")

    def _publish(self, line: bytes) -> None:
        for lines in self._subscribers:
            if lines.full():
                lines.get_nowait()
                self._on_drop()
            lines.put_nowait(line)
