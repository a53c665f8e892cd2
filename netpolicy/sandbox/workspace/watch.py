"""Stopping a sandbox when the host replaces, moves or removes a path that is mounted over.

The kernel then takes the mount away, so the sandbox can write, or read, whatever is at that path now. A write in place
keeps the mount, and stops nothing.
"""

import difflib
import os
import select
import stat
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import islice
from pathlib import Path

from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.workspace import files
from egressgate.netpolicy.sandbox.workspace.inotify import Change, Event, Inotify
from egressgate.netpolicy.sandbox.workspace.placeholders import is_placeholder
from egressgate.proxy.common.text import escape_controls

_POLL = 0.1
_HISTORY = 20_000
_MAX_DIFF_LINES = 20
_MAX_KEPT = 2**24
_ARRIVED = int(Change.CREATE | Change.MOVED_TO)
_DISPLACED = int(Change.MOVED_TO | Change.MOVED_FROM | Change.DELETE)


@contextmanager
def watching(
    paths: Collection[Path], frozen: Collection[Path], owner: User, stop: Callable[[str], None], warnings: list[str]
) -> Iterator[None]:
    """Watch the paths until the block ends. `frozen` are those among them whose content matters."""
    if not paths:
        yield
        return
    with ExitStack() as stack:
        watch = _Watch(paths, frozen, owner, stack)
        ended, end = os.pipe()
        stack.callback(os.close, ended)
        stack.callback(os.close, end)
        thread = threading.Thread(target=lambda: warnings.extend(watch.run(ended, stop)), daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(os.write, end, b".")
        yield


class _Original:
    """A frozen file's content as the host last saved it.

    It is kept in memory because the kernel takes the mount away a moment before a new file gets the name. In that
    moment the sandbox can write the old file.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        status = os.fstat(descriptor)
        self.mode, self._links = stat.S_IMODE(status.st_mode) & 0o777, status.st_nlink
        self.content: bytes | None = None
        """It is None if the file is too large to keep."""
        self.refresh()

    def refresh(self) -> None:
        """Read the file again, unless it has lost its name. That happens before its mount goes."""
        size = os.fstat(self._descriptor).st_size
        content = os.pread(self._descriptor, size, 0) if size <= _MAX_KEPT else None
        if os.fstat(self._descriptor).st_nlink >= self._links:
            self.content = content


class _Watch:
    def __init__(self, paths: Collection[Path], frozen: Collection[Path], owner: User, stack: ExitStack) -> None:
        self._owner = owner
        self._inotify = Inotify.of({path.parent for path in paths})
        if self._inotify:
            stack.enter_context(closing(self._inotify))
        self._inodes = {str(path): files.inode_at(path) for path in paths}
        self._events: deque[Event] = deque(maxlen=_HISTORY)
        self._displaced: dict[str, None] = {}
        self._frozen = set(frozen)
        self._placeholders = set(filter(is_placeholder, frozen))
        self._originals: dict[str, _Original] = {}
        for path in self._frozen - self._placeholders:
            with suppress(OSError):
                if stat.S_ISREG(path.lstat().st_mode):
                    stack.callback(os.close, descriptor := files.open_entry(path))
                    self._originals[str(path)] = _Original(descriptor)

    def run(self, ended: int, stop: Callable[[str], None]) -> list[str]:
        """Watch until `ended` can be read or a path is displaced. Return what the user should know."""
        waiting = select.poll()
        waiting.register(ended, select.POLLIN)
        if self._inotify:
            waiting.register(self._inotify, select.POLLIN)
        has_ended = False
        while not self._displaced and not has_ended:
            has_ended = ended in dict(waiting.poll(_POLL * 1000))
            self._look()
        if not self._displaced:
            return []
        if not has_ended:
            stop(
                f"The sandbox was stopped because {escape_controls(next(iter(self._displaced)))} was replaced, moved "
                "or removed on the host, which ends its protection. Saving a file in place does not."
            )
        for _ in range(_HISTORY):  # The sandbox is dead, so every file that it had open has been reported as closed.
            if not self._look():
                break
        reviews = (self._review(path) for path in map(Path, self._displaced) if path in self._frozen)
        return [review for review in reviews if review]

    def _look(self) -> bool:
        """Note which paths have been displaced, and return whether the kernel had anything to report."""
        events = list(self._inotify.read()) if self._inotify else []
        self._events += events
        for saved in self._originals.keys() & {event.path for event in events if event.change & Change.CLOSE_WRITE}:
            self._originals[saved].refresh()
        reported = [event.path for event in events if event.change & _DISPLACED and event.path in self._inodes]
        changed = [path for path, inode in self._inodes.items() if files.inode_at(Path(path)) != inode]
        self._displaced |= dict.fromkeys([*reported, *sorted(changed)])
        return bool(events)

    def _review(self, path: Path) -> str | None:
        """Keep what is at a frozen path now only if nothing shows that the sandbox wrote it."""
        name = escape_controls(str(path))
        if files.inode_at(path) in (None, self._inodes[str(path)]):
            return None
        try:
            if path in self._placeholders:
                return f"The sandbox may have made {name}, so it was renamed to {_set_aside(path)}."
            original = self._originals.get(str(path))
            if original is None or original.content is None:
                return f"The sandbox could write {name} for a moment. Check what is in it."
            if not was_saved_once(str(path), self._events):  # With no inotify there are no events to show that.
                aside = _set_aside(path)
                files.create(path, original.content, self._owner, original.mode)
                return (
                    f"The sandbox may have written the new {name}, so the version before it is back in place. "
                    f"The new one is {aside}: read it, and move it back if all of it is yours."
                )
            diff = _diff(original.content, files.read_or_empty(path))
            return f"The sandbox could write {name} for a moment. Check that this change is all yours: {diff}"
        except OSError as error:
            return f"The sandbox could write {name} for a moment, and it could not be checked: {error.strerror}."


def was_saved_once(path: str, events: Sequence[Event]) -> bool:
    """Return whether the events show one new file at the path, written once, under that name or an earlier one."""
    if len(events) == _HISTORY or any(event.change & Change.OVERFLOW for event in events):
        return False
    history = list(events)
    start = next((at for at, event in enumerate(history) if event.path == path and event.change & _DISPLACED), 0)
    own = [event for event in history[start:] if event.path == path]
    if len(arrivals := [event for event in own if event.change & _ARRIVED]) != 1:
        return False
    earlier = []
    if arrivals[0].change & Change.MOVED_TO:
        halves = (event for event in history if event.change & Change.MOVED_FROM and event.cookie == arrivals[0].cookie)
        names = {event.path for event in halves}
        earlier = [event for event in history if event.path in names]
        if sum(bool(event.change & _ARRIVED) for event in earlier) > 1:
            return False
        if any(event.change & (Change.MODIFY | Change.CLOSE_WRITE) for event in own):
            return False
    writes = [event.change for event in (*earlier, *own) if event.change & (Change.MODIFY | Change.CLOSE_WRITE)]
    return writes[1:].count(Change.CLOSE_WRITE) <= 1  # A file may be made and closed before it is written.


def _set_aside(path: Path) -> str:
    return escape_controls(files.set_aside(path).name)


def _diff(before: bytes, after: bytes) -> str:
    old, new = (text[: 2**18].decode(errors="replace").splitlines() for text in (before, after))
    changes = [line for line in islice(difflib.unified_diff(old, new, n=0), 2, None) if not line.startswith("@@")]
    shown = [f"[{escape_controls(line[:200])}]" for line in changes[:_MAX_DIFF_LINES]]
    return " ".join([*shown, *["and more"] * (len(changes) > _MAX_DIFF_LINES)]) or "none is visible."
