"""A copy of the log on standard output. A collector that stops reading loses lines; it never stops the proxy."""

import os
import queue
import select
import threading
from collections.abc import Callable
from contextlib import suppress

from proxy.audit.chain import Record

_BACKLOG = 20_000
_FLUSH_WAIT = 2.0


class Mirror:
    def __init__(self, descriptor: int, on_drop: Callable[[], None]) -> None:
        self._descriptor = descriptor
        self._on_drop = on_drop
        self._lines: queue.Queue[bytes] = queue.Queue(_BACKLOG)
        self._thread = threading.Thread(target=self._copy, name="audit mirror", daemon=True)
        self._thread.start()

    def offer(self, record: Record, line: bytes) -> None:
        try:
            self._lines.put_nowait(line)
        except queue.Full:
            self._on_drop()

    def close(self) -> None:
        with suppress(queue.Full):
            self._lines.put(b"", timeout=_FLUSH_WAIT)
            self._thread.join(_FLUSH_WAIT)

    def _copy(self) -> None:
        while line := self._lines.get():
            try:
                while line:
                    select.select([], [self._descriptor], [])  # Whoever shares it may have made it non-blocking.
                    line = line[os.write(self._descriptor, line) :]
            except OSError:
                self._on_drop()
