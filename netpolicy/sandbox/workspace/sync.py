"""Keeping a sandbox's private copy in step with the user's folder: when to look, and what to do when a pass fails."""

import itertools
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from msgspec.structs import astuple

from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.workspace import storage
from egressgate.netpolicy.sandbox.workspace.base import COPY, HOST, Base
from egressgate.netpolicy.sandbox.workspace.git_copy import Pair
from egressgate.netpolicy.sandbox.workspace.mirror import MAX_ENTRIES, mirror
from egressgate.netpolicy.sandbox.workspace.mounts import ShareMode
from egressgate.netpolicy.sandbox.workspace.passes import Backlog, Pass
from egressgate.netpolicy.sandbox.workspace.record import ChangeRecord
from egressgate.netpolicy.sandbox.workspace.repositories import Repositories
from egressgate.netpolicy.sandbox.workspace.scanner import Difference, Phase, Scanner
from egressgate.netpolicy.sandbox.workspace.screen import Screen
from egressgate.netpolicy.sandbox.workspace.storage import ChangeSource
from egressgate.netpolicy.sandbox.workspace.tree import Tree, join
from egressgate.proxy.common.git import GitFailed
from egressgate.proxy.common.text import escape_controls

MAX_CHANGES = 2 * MAX_ENTRIES
"""The most that one pass takes on, which bounds its memory."""

_SIDES = {ShareMode.RW: (HOST, COPY), ShareMode.REVIEW: (COPY,), ShareMode.READ_ONLY: (HOST,)}
"""The sides whose changes are followed."""
_QUIET = 0.2
"""Seconds from the first change of a burst until it is looked at."""
_MAX_WARNINGS = 20


class Sync:
    """One folder and its copy. `start` comes first, and `finish` once the sandbox is dead. Any thread may `step`."""

    def __init__(self, origin: ChangeSource, place: Path, screen: Screen, user: User | None) -> None:
        """`place` is the copy's. Root names the `user` who is to own it."""
        self.origin, self._place, self._screen = origin, place, screen
        self.warnings: list[str] = []
        self._sides: Collection[int] = _SIDES[ShareMode(origin.mode)]
        self._backlog = Backlog()
        self._needs_scan = self._was_written = False
        self._scan_took = 0.0
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None
        with ExitStack() as stack:
            self._private = stack.enter_context(Tree(place))
            self._prepare(user)
            self._host = stack.enter_context(Tree.of_user(Path(origin.folder)))
            self._copy = stack.enter_context(Tree(place / "files", user))
            self._scanner = Scanner(self._host, self._copy, Base(place / "base"), screen, self._warn)
            stack.enter_context(closing(self._scanner.watcher))
            self._stack = stack.pop_all()
        self._scanner.base.load(of_any_release=(place / "origin.json").exists())
        self.repositories = Repositories(
            self._host, self._copy, origin.seen_at, screen.left_out, self._scanner.watch_git, self._warn
        )
        self.repositories.pairs = {pair[0]: Pair(*pair) for pair in self._scanner.base.pairs}

    def close(self) -> None:
        self._stack.close()

    def start(self, progress: Callable[[str], None]) -> None:
        """Make the copy what the folder is now."""
        self._scanner.watched = {HOST}.intersection(self._sides)
        self._scanner.sealed_at = storage.unseal(self._place)
        if self._private.status("start-afresh"):
            self._private.remove("start-afresh")
            self._forget_work_under_way()
        began, is_reused = time.monotonic(), bool(self._copy.listing(""))
        try:
            self._mirror(progress)
        except (OSError, GitFailed):
            if not is_reused:
                raise
            for name in self._copy.listing(""):  # Whatever an earlier sandbox has left must not stop this one.
                self._copy.remove(name)
            self.repositories.pairs = {}
            self._mirror(progress)
        self._scan_took = min(time.monotonic() - began, self._scanner.base.count() / 100_000)
        self._save()
        self._scanner.phase = Phase.RUNNING
        self.origin.governing, self.origin.left_out = sorted(self._screen.governing), sorted(self._screen.left_out)
        if COPY in self._sides:
            self._scanner.watch_the_copy()
            self.origin.write(self._place)  # Until this is gone, the copy may hold changes that nothing else has.

    def keep_in_step(self) -> None:
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def step(self) -> None:
        """Bring each side what the other has done. What fails is tried again by the next step."""
        with self._lock:
            if self._stopping.is_set():
                return
            self._try_a_pass()
            if self._backlog.has_hard_link:
                self._needs_scan = True
                self._try_a_pass()

    def finish(self) -> None:
        """Take the sandbox's last changes. If some cannot be taken, the copy is kept until they can."""
        self._stopping.set()
        self._scanner.watcher.interrupt()
        if self._thread:
            self._thread.join()
        with self._lock:
            if not self._take_the_last():
                return
            if self.origin.mode != ShareMode.RW:  # Nothing that was not reviewed lasts into the next sandbox.
                self._forget_work_under_way()
            try:
                self._save()
                storage.note_size(self._place, self._scanner.base.size)
                self._private.remove("origin.json")
                storage.seal(self._place)
            except OSError as error:
                self._warn(f"The copy of {self.origin.folder} cannot be kept for the next sandbox: {error.strerror}.")

    def recover(self) -> bool:
        """Collect from the copy of a sandbox that ended without doing so, and return whether all of it was."""
        self._sides, self._needs_scan = (COPY,), True
        return self._take_the_last()

    def _prepare(self, user: User | None) -> None:
        top = self._private.entry("files")
        status = top.status()
        if user and status and (status.st_uid, status.st_gid) != user:  # The last sandbox ran as someone else.
            top.remove()
        self._copy_root.mkdir(exist_ok=True)
        self._copy_root.chmod(0o755)
        top.give_to(user)
        self._private.remove("incoming")

    @property
    def _copy_root(self) -> Path:
        return self._place / "files"

    def _mirror(self, progress: Callable[[str], None]) -> None:
        try:
            mirror(self._scanner, progress)
        finally:
            self._scanner.sealed_at = 0
        earlier, self.repositories.pairs = self.repositories.pairs, {}
        self.repositories.build(self._scanner.base.work_trees(), earlier)

    def _forget_work_under_way(self) -> None:
        for pair in self.repositories.pairs.values():
            pair.head = ""

    def _save(self) -> None:
        self._scanner.base.save([astuple(pair) for pair in self.repositories.pairs.values()])

    def _follow(self) -> None:
        """Make a pass after each burst of changes, and a scan now and then. Both leave most of the time free."""
        watcher, scanned, took = self._scanner.watcher, time.monotonic(), 0.0
        while True:
            scan_at = scanned + (max(60, 200 * self._scan_took) if watcher.is_working else max(1, 30 * self._scan_took))
            retry_at = time.monotonic() + max(2, 10 * took) if self._backlog.has_failed else scan_at
            watcher.wait(min(scan_at, retry_at) - time.monotonic())
            if self._stopping.wait(max(_QUIET, min(took, 2))):
                return
            with self._lock:
                began, is_a_scan = time.monotonic(), time.monotonic() >= scan_at
                self._needs_scan |= is_a_scan
                self._try_a_pass()
                took = time.monotonic() - began
            if is_a_scan:
                scanned = time.monotonic()

    def _take_the_last(self) -> bool:
        self._scanner.phase = Phase.ENDED
        is_whole = self._try_a_pass()
        if not is_whole:
            self._needs_scan = True
            is_whole = self._try_a_pass(unlock=True)
        if not is_whole:
            self._warn(
                f"Some changes of {self.origin.name} are still only in {self._copy.root}. "
                "`egressgate changes list` tries again.",
                always=True,
            )
        return is_whole

    def _try_a_pass(self, *, unlock: bool = False) -> bool:
        """Return whether the record has all that the sandbox has changed."""
        began, scans = time.monotonic(), self._needs_scan
        try:
            if unlock:
                self._copy.unlock()
            differences = self._differences()
            if differences or self.repositories.dirty or self._backlog.unapplied or self._scanner.phase is Phase.ENDED:
                one_pass = Pass(self.origin, self._scanner, self.repositories, self._backlog, self._sides)
                one_pass.run(differences, self._private.entry("incoming"))
                self._save()
                if lock := storage.take(ChangeRecord.place_of(self.origin)):  # It must not expire while it is in use.
                    self._stack.enter_context(lock)
        except Exception as error:  # Whatever a sandbox has brought about, the next pass must still be made.
            self._needs_scan = self._backlog.has_failed = True
            why = getattr(error, "strerror", None) or str(error) or type(error).__name__
            self._warn(f"{self.origin.folder} could not be kept in step: {why}.")
            return False
        if scans and not differences:  # This is what a scan costs while nothing happens, with its look at git.
            self._scan_took = time.monotonic() - began
        return not self._backlog.outgoing

    def _differences(self) -> list[Difference]:
        self._host.forget()
        self._copy.forget()
        if self._scanner.phase is Phase.ENDED:
            self._copy_root.chmod(0o755)
        changed = {*self._reported(), *self._backlog.incoming, *self._backlog.outgoing}
        if self._scanner.phase is Phase.RUNNING and self.repositories.dirty:
            self.repositories.wait_for_locks()
            changed.update(self._reported())
        self._backlog = Backlog(unapplied=self._backlog.unapplied)
        if changed and COPY in self._sides:
            self._needs_scan |= self._screen.learn_again(changed)
        if self._needs_scan:
            return self._scan()
        found = self._scanner.look_at(changed, self._sides)
        if self._scanner.phase is Phase.ENDED and self._was_written and COPY in self._sides:
            found = itertools.chain(found, self._scanner.scan((COPY,)))  # inotify misses a write through a hard link.
        return _in_order(found)

    def _scan(self) -> list[Difference]:
        began = time.monotonic()
        found = _in_order(self._scanner.scan(self._sides))
        self._needs_scan, self._was_written, self._scan_took = False, True, time.monotonic() - began
        self.repositories.dirty |= self.repositories.pairs.keys()
        return found

    def _reported(self) -> Iterator[str]:
        """Yield the paths that inotify has reported, and note what else it has."""
        for event in self._scanner.watcher.changes():
            self._was_written = True
            if event is None:
                self._needs_scan = True
                continue
            (is_git, folder), name = event
            if is_git:
                self.repositories.dirty.add(folder)
            else:
                yield join(folder, name)

    def _warn(self, text: str, *, always: bool = False) -> None:
        text = escape_controls(text)
        if text not in self.warnings and (always or len(self.warnings) < _MAX_WARNINGS):
            self.warnings.append(text)


def _in_order(differences: Iterator[Difference]) -> list[Difference]:
    found = {each.path: each for each in itertools.islice(differences, MAX_CHANGES + 1)}
    if next(differences, None) or len(found) > MAX_CHANGES:
        raise OSError(f"more than {MAX_CHANGES:,} files have changed")
    return [found[path] for path in sorted(found)]
