"""The two threads that touch the log's disk, so that a slow or hung disk cannot stop the event loop."""

import errno
import os
import select
import threading
import weakref
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

HUNG_AFTER = 5
"""How many seconds a caller waits for the disk."""
_SYNC_EVERY = 0.25


class _Channel[T]:
    """A queue from one thread to another.

    `queue.SimpleQueue` wakes the other thread while it still holds the GIL, which triples the switches between them.
    """

    def __init__(self) -> None:
        self._items: deque[T] = deque()
        self._output, self._input = os.pipe()
        self._poll = select.poll()
        self._poll.register(self._output, select.POLLIN)
        for end in (self._output, self._input):
            weakref.finalize(self, os.close, end).atexit = False

    def put(self, item: T) -> None:
        self._items.append(item)
        os.write(self._input, b".")

    def has_item(self, within: float) -> bool:
        return bool(self._items or self._poll.poll(within * 1000))

    def get(self) -> T:
        os.read(self._output, 1)
        return self._items.popleft()


class DiskThread:
    """Runs file operations in order, while its one caller waits. Every record takes this path, so it has no futures."""

    def __init__(self) -> None:
        self._jobs: _Channel[Callable[[], object] | None] = _Channel()
        self._results: _Channel[Any] = _Channel()
        self._unanswered = 0
        threading.Thread(target=self._work, name="the audit log's writer", daemon=True).start()

    def run[T](self, job: Callable[[], T], undo: Callable[[], object] = bool) -> T:
        """Return the job's result. If it takes too long, raise `TimeoutError`, and run `undo` as soon as it has ended.

        Until then, every further call fails at once.
        """
        while self._unanswered:
            if not self._results.has_item(within=0):
                raise _hung()
            self._results.get()
            self._unanswered -= 1
        self._jobs.put(job)
        if not self._results.has_item(within=HUNG_AFTER):
            self._jobs.put(undo)
            self._unanswered = 2
            raise _hung()
        result = self._results.get()
        if isinstance(result, Exception):
            raise result
        return cast("T", result)

    def close(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        for job in iter(self._jobs.get, None):
            try:
                self._results.put(job())
            except Exception as error:
                self._results.put(error)


class Syncer:
    """Syncs files and folders soon after they change. Nothing waits for it, except `close`."""

    def __init__(self) -> None:
        self._changed: set[Path] = set()
        self._woken, self._closing = threading.Event(), threading.Event()
        self.failure: OSError | None = None
        """Why the last sync failed, until one succeeds."""
        self._thread = threading.Thread(target=self._work, name="the audit log's syncer", daemon=True)
        self._thread.start()

    def soon(self, *paths: Path) -> None:
        self._changed.update(paths)
        if not self._woken.is_set():
            self._woken.set()

    def close(self) -> None:
        self._closing.set()
        self._woken.set()
        self._thread.join(HUNG_AFTER)

    def _work(self) -> None:
        while not self._closing.is_set():
            self._woken.wait()
            self._woken.clear()
            self._sync_changed()
            self._closing.wait(_SYNC_EVERY)
        self._sync_changed()

    def _sync_changed(self) -> None:
        failure = None
        for path in [self._changed.pop() for _ in range(len(self._changed))]:
            try:
                sync(path)
            except OSError as error:
                self.soon(path)
                if error.errno not in (errno.EMFILE, errno.ENFILE):  # That says nothing about the disk.
                    failure = error
        self.failure = failure


def sync(path: Path) -> None:
    """Return once a file's content, or a folder's names, would survive a loss of power."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (FileNotFoundError, PermissionError):  # It has been deleted, or is a folder that may only be written to.
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):  # With any other, the file system cannot sync.
            raise
    finally:
        os.close(descriptor)


def _hung() -> TimeoutError:
    return TimeoutError(errno.ETIMEDOUT, f"its disk has not answered for {HUNG_AFTER} s")
