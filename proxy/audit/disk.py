"""The two threads that touch the log's disk, so that a slow or hung disk cannot stop the event loop."""

import errno
import os
import queue
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

HUNG_AFTER = 5
"""How many seconds a caller waits for the disk."""
_SYNC_EVERY = 0.25


class DiskThread:
    """Runs file operations in order, while its one caller waits. Every record takes this path, so it has no futures."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._unanswered = 0
        threading.Thread(target=self._work, name="the audit log's writer", daemon=True).start()

    def run[T](self, job: Callable[[], T], undo: Callable[[], object] = bool) -> T:
        """Return the job's result. If it takes too long, raise `TimeoutError`, and run `undo` as soon as it has ended.

        Until then, every further call fails at once.
        """
        while self._unanswered:
            if self._results.empty():
                raise _hung()
            self._results.get()
            self._unanswered -= 1
        self._jobs.put(job)
        try:
            result = self._results.get(timeout=HUNG_AFTER)
        except queue.Empty:
            self._jobs.put(undo)
            self._unanswered = 2
            raise _hung() from None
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
