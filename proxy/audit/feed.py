"""The latest decisions in memory, for the admin API."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from egressgate.proxy.audit.chain import Record

KEPT = 1000


class Feed:
    def __init__(self, on_drop: Callable[[], None]) -> None:
        self._on_drop = on_drop
        self._recent: deque[bytes] = deque(maxlen=KEPT)
        self._subscribers: dict[asyncio.Queue[bytes], str] = {}

    def offer(self, record: Record, line: bytes) -> None:
        if record["event"] == "decision":
            self._recent.append(line)
            if self._subscribers:
                self._publish(line)

    def recent(self, count: int) -> list[bytes]:
        return list(self._recent)[-count:]

    @contextmanager
    def subscribe(self, reader: str) -> Iterator[asyncio.Queue[bytes]]:
        """Yield a queue of new lines, ended by an empty one. A reader that falls behind loses the oldest."""
        lines: asyncio.Queue[bytes] = asyncio.Queue(KEPT)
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
