"""Keeping a sandbox's private copy in step with the user's folder.

The *base* has the stamp that each entry had on each side when the two last agreed. What differs from it on the host is
copied in. What differs in the copy is collected into the record, and only the record is ever applied to the folder.
"""

import marshal
import sqlite3
import stat
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.workspace import files, storage
from egressgate.netpolicy.sandbox.workspace.filter import Filter, Reason
from egressgate.netpolicy.sandbox.workspace.git import Checkout, GitFailed, checkouts_around
from egressgate.netpolicy.sandbox.workspace.history import History
from egressgate.netpolicy.sandbox.workspace.mounts import Mode
from egressgate.netpolicy.sandbox.workspace.record import SUPERSEDED, UNKNOWN, Change, Kind, Record, State
from egressgate.netpolicy.sandbox.workspace.repositories import Pair, Repositories
from egressgate.netpolicy.sandbox.workspace.screen import Screen
from egressgate.netpolicy.sandbox.workspace.storage import Origin
from egressgate.netpolicy.sandbox.workspace.tree import (
    FOLDER_STAMP,
    NOTHING,
    UNSURE,
    Entry,
    Stamp,
    Tree,
    is_within,
    join,
    lineage,
    stamp_of,
)
from egressgate.netpolicy.sandbox.workspace.watcher import Watcher
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.text import escape_controls, plural
from egressgate.proxy.common.units import format_size
from egressgate.proxy.common.version import __version__

type Listing = dict[str, Stamp]

MAX_ENTRIES, MAX_BYTES, MAX_DEPTH = 1_000_000, 32 * 2**30, 200
HOST, COPY = 0, 1

_QUIET = 0.2
"""Seconds from the first change of a burst until it is looked at."""
_NO_LISTINGS: tuple[Listing, Listing] = ({}, {})
_FAULTS = (OSError, sqlite3.Error, GitFailed)


class Difference(NamedTuple):
    path: str
    host: Stamp | None
    copy: Stamp | None


class Sync:
    """One folder and its copy. `start` comes first, and `finish` once the sandbox is dead. Any thread may `step`."""

    def __init__(self, origin: Origin, place: Path, screen: Screen, user: User | None) -> None:
        """`place` is the copy's. Root names the `user` who is to own it."""
        self.origin, self._place, self._screen = origin, place, screen
        self.warnings: list[str] = []
        self._stack = ExitStack()
        for name in ("files", "incoming"):
            (place / name).mkdir(exist_ok=True)
        self._host = self._stack.enter_context(Tree.of_user(Path(origin.folder)))
        self._copy = self._stack.enter_context(Tree(place / "files", user))
        self._private = self._stack.enter_context(Tree(place))
        self._watcher = self._stack.enter_context(closing(Watcher[tuple[bool, str]]()))
        self.repositories = Repositories(
            self._host, self._copy, origin.seen_at, screen.left_out, self._watch_git, self._warn
        )
        self._base: dict[str, tuple[Listing, Listing]] = {}
        self._links: set[str] = set()
        self._apart: set[str] = set()
        """The paths at which the copy has something that the folder did not take."""
        self._retry: set[str] = set()
        self._size = 0
        self._sides: Collection[int] = (HOST, COPY)
        self._needs_scan = self._is_unsaved = self._met_a_lock = False
        self._scan_took = 0.0
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None
        self._load()

    def close(self) -> None:
        self._stack.close()

    def start(self, progress: Callable[[str], None]) -> None:
        """Make the copy what the folder is now."""
        for path in (*self._apart, *self._screen.named):
            folder, _, name = path.rpartition("/")
            if folder in self._base:
                self._base[folder][HOST if name in self._base[folder][HOST] else COPY][name] = UNSURE
        self._apart = set(self._screen.harmless)
        self._unlock(shallow=True)
        differences, began = self._within_limits(self._compare("", None)), time.monotonic()
        self._scan_took, shown_at = time.monotonic() - began, time.monotonic()
        for done, difference in enumerate(differences):
            self._mirror(difference)
            if not done % 256 and time.monotonic() - shown_at > 2:
                progress(f"copying {self.origin.folder}: {done:,} of {len(differences):,} files")
                shown_at = time.monotonic()
        for difference in differences:
            if difference.host == FOLDER_STAMP != difference.copy and not difference.path.endswith(".git"):
                self._watch(COPY, difference.path)
        earlier, self.repositories.pairs = self.repositories.pairs, {}
        self.repositories.build(
            (folder for folder, listings in self._base.items() if ".git" in listings[HOST]), earlier
        )
        self._is_unsaved = bool(differences) or earlier != self.repositories.pairs or self._is_unsaved
        self._save()
        self._sides = {Mode.REVIEW: (COPY,), Mode.READ_ONLY: (HOST,)}.get(Mode(self.origin.mode), (HOST, COPY))
        self._describe()
        if COPY in self._sides:
            self.origin.write(self._place)

    def keep_in_step(self) -> None:
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def step(self) -> None:
        """Bring each side what the other has done. What fails is tried again by the next step."""
        with self._lock:
            if not self._stopping.is_set():
                self._try_a_pass(is_last=False)

    def finish(self) -> None:
        """Take the sandbox's last changes. If some cannot be taken, the copy is kept until they can."""
        self._stopping.set()
        self._watcher.interrupt()
        if self._thread:
            self._thread.join()
        with self._lock:
            is_whole = self._try_a_pass(is_last=True)
            if self._met_a_lock or self._retry_collecting:
                self._unlock(shallow=False)
                self._needs_scan = True
                is_whole = self._try_a_pass(is_last=True)
            if self.origin.mode != Mode.RW:  # Nothing that was not reviewed lasts into the next sandbox.
                for pair in self.repositories.pairs.values():
                    pair.head, self._is_unsaved = "", True
            if is_whole and not self._retry_collecting:
                with suppress(*_FAULTS):
                    self._save()
                    storage.note_size(self._place, self._size)
                    (self._place / "origin.json").unlink(missing_ok=True)
            else:
                self._warn(f"Some changes are still only in {self._copy.root}. `egressgate changes list` tries again.")

    def recover(self) -> bool:
        """Collect from the copy of a sandbox that ended without doing so, and return whether all of it was."""
        self._sides, self._needs_scan = (COPY,), True
        self._unlock(shallow=False)
        return self._try_a_pass(is_last=True) and not self._retry_collecting

    # The base.

    def _load(self) -> None:
        self._retry_collecting: set[str] = set()
        with suppress(OSError, EOFError, ValueError, TypeError):
            version, *saved = marshal.loads((self._place / "base").read_bytes())
            if version == __version__ or Origin.read(self._place):
                self._base, self._links, self._apart, self._size, pairs = saved
                self.repositories.pairs = {pair[0]: Pair(*pair) for pair in pairs}
        if (self._place / "start-afresh").exists():
            (self._place / "start-afresh").unlink()
            for pair in self.repositories.pairs.values():
                pair.head = ""

    def _save(self) -> None:
        if self._is_unsaved:
            pairs = [tuple(vars(pair).values()) for pair in self.repositories.pairs.values()]
            saved = (__version__, self._base, self._links, self._apart, self._size, pairs)
            storage.write_whole(self._place / "base", marshal.dumps(saved, 2))
            self._is_unsaved = False

    def _was(self, path: str, side: int) -> Stamp | None:
        folder, _, name = path.rpartition("/")
        return self._base.get(folder, _NO_LISTINGS)[side].get(name)

    def _note(self, path: str, side: int, stamp: Stamp | None) -> None:
        folder, _, name = path.rpartition("/")
        listings = self._base.get(folder) or self._base.setdefault(folder, ({}, {}))
        self._is_unsaved = True
        if stamp is not None:
            listings[side][name] = stamp
        elif listings[side].pop(name, None) is not None and not any(listings):
            del self._base[folder]

    # Finding differences.

    def _compare(self, top: str, names: Collection[str] | None) -> Iterator[Difference]:
        """Yield what differs from the base among some names of a folder, or all, and in everything below them."""
        pending = [(top, names, not any(step in self._screen.left_out for step in lineage(top)), True)]
        while pending:
            folder, names, on_host, in_copy = pending.pop()
            was = self._base.get(folder, _NO_LISTINGS)
            now = (
                self._look(HOST, folder, names) if on_host else {},
                self._look(COPY, folder, names) if in_copy else {},
            )
            host, copy = now
            everything = (host, copy) if names is None and now == was else (*now, *was)
            for name in (
                () if len(everything) == 2 else names or dict.fromkeys(name for each in everything for name in each)
            ):
                path = join(folder, name)
                if name in host and host[name] != was[HOST].get(name) and not self._admits(path):
                    del host[name]
                if (host.get(name), copy.get(name)) != (was[HOST].get(name), was[COPY].get(name)):
                    yield Difference(path, host.get(name), copy.get(name))
            inner = {name for listing in everything for name, stamp in listing.items() if stamp == FOLDER_STAMP}
            if inner and folder.count("/") >= MAX_DEPTH:
                self._warn(f"Folders that are more than {MAX_DEPTH} deep are not kept in step.")
                continue
            for name in (inner if names is None else inner.intersection(names)) - {".git"}:
                pending.append(
                    (join(folder, name), None, host.get(name) == FOLDER_STAMP, copy.get(name) == FOLDER_STAMP)
                )

    def _look(self, side: int, folder: str, names: Collection[str] | None) -> Listing:
        tree, was = self._copy if side == COPY else self._host, self._base.get(folder, _NO_LISTINGS)[side]
        try:
            if side in self._sides and names is None:
                self._watch(side, folder)
                listing = tree.listing(folder)
                is_shown = (
                    side == COPY
                    or not tree.has_folder(folder)
                    or self._screen.visit(folder, tree.folder(folder), listing)
                )
                return listing if is_shown else {}
            if side in self._sides and names is not None:
                stamps = {name: stamp_of(tree.status(join(folder, name))) for name in names}
                return {name: stamp for name, stamp in stamps.items() if stamp is not None}
        except PermissionError:
            self._met_a_lock |= side == COPY
            if side == HOST:
                self._screen.left_out[folder] = Screen.UNREADABLE
        return dict(was) if names is None else {name: was[name] for name in names if name in was}

    def _admits(self, path: str) -> bool:
        if (status := self._host.status(path)) is None or path.rpartition("/")[2] == ".git":
            return status is not None
        if stat.S_ISLNK(status.st_mode):
            self._links.add(path)
        self._last_size = status.st_size
        return self._screen.admits(path, status)

    def _watch(self, side: int, folder: str) -> None:
        is_wanted = self.origin.mode != (Mode.REVIEW if side == HOST else Mode.READ_ONLY)
        with suppress(OSError):
            if is_wanted:
                self._watcher.watch((self._copy if side == COPY else self._host).folder(folder), (False, folder))

    def _watch_git(self, descriptor: int, path: str) -> None:
        self._watcher.watch(descriptor, (True, path))

    def _within_limits(self, differences: Iterator[Difference]) -> list[Difference]:
        """Return the differences, or refuse a folder that is too large before any of it is copied."""
        found, counts, sizes = [], Counter[str](), Counter[str]()
        entries, size, self._last_size = sum(len(listings[HOST]) for listings in self._base.values()), 0, 0
        for difference in differences:
            found.append(difference)
            if difference.host is not None and self._was(difference.path, HOST) is None:
                part = difference.path.partition("/")[0]
                counts[part] += 1
                sizes[part] += self._last_size
                entries, size = entries + 1, size + self._last_size
                if entries > MAX_ENTRIES or size > MAX_BYTES:
                    biggest = (counts if entries > MAX_ENTRIES else sizes).most_common(3)
                    parts = ", ".join(
                        f"{name} ({plural(counts[name], 'file')}, {format_size(sizes[name])})" for name, _ in biggest
                    )
                    raise SetupError(
                        escape_controls(
                            f"{self.origin.folder} is too large to copy: it has over {MAX_ENTRIES:,} files or "
                            f"{format_size(MAX_BYTES)}. Its biggest parts so far are {parts}. Leave those out with "
                            "--hide PATH, and give the sandbox any that it needs with --mount DIR:TARGET:direct."
                        )
                    )
        self._size += size
        return found

    # Starting.

    def _mirror(self, difference: Difference) -> None:
        path, host, copy = difference
        if path.rpartition("/")[2] == ".git":
            if host is None:
                self._copy.remove(path)
        elif not host == copy == FOLDER_STAMP:
            try:
                host, copy = self._replace(path, host, copy)
            except (PermissionError, FileExistsError):  # A sandbox has left a locked folder, or a pipe.
                self._unlock(shallow=False) if not self._met_a_lock else None
                self._met_a_lock = True
                host, copy = self._replace(path, host, UNSURE, may_skip=True)
        self._note(path, HOST, host)
        self._note(path, COPY, copy)

    def _replace(
        self, path: str, host: Stamp | None, copy: Stamp | None, *, may_skip: bool = False
    ) -> tuple[Stamp | None, Stamp | None]:
        if copy is not None:
            self._copy.remove(path)
        if host is None:
            return None, None
        target = self._copy.entry(path, make=True)
        try:
            return self._host.entry(path).copy_to(target, self._copy.owner), stamp_of(target.status())
        except PermissionError:
            if not may_skip:
                raise
            self._screen.left_out[path] = Screen.UNREADABLE
        except (FileNotFoundError, NotADirectoryError):
            pass
        return None, None

    def _unlock(self, *, shallow: bool) -> None:
        """Take back the rights that the sandbox has taken from the copy's owner. It is not running."""
        self._copy.root.chmod(0o755)
        self._private.entry("files").give_to(self._copy.owner)
        if not shallow:
            self._private.entry("files").unlock()
            self._met_a_lock = False

    def _describe(self) -> None:
        self.origin.governing, self.origin.left_out = sorted(self._screen.governing), sorted(self._screen.left_out)

    # A pass.

    def _follow(self) -> None:
        """Make a pass after each burst of changes, and a scan now and then. Both leave most of the time free."""
        scanned = saved = time.monotonic()
        took = 0.0
        while True:
            interval = max(60, 200 * self._scan_took) if self._watcher.is_working else max(1, 30 * self._scan_took)
            self._watcher.wait(scanned + interval - time.monotonic())
            if self._stopping.wait(max(_QUIET, min(took, 2))):
                return
            began = time.monotonic()
            if began >= scanned + interval:
                self._needs_scan, scanned = True, began
            self.step()
            took = time.monotonic() - began
            if began >= saved + max(10, 20 * self._scan_took):
                with self._lock, suppress(*_FAULTS):
                    self._save()
                saved = began

    def _try_a_pass(self, *, is_last: bool) -> bool:
        try:
            with ExitStack() as stack:
                self._pass(stack, is_last)
        except _FAULTS as error:
            self._needs_scan = True
            self._warn(f"{self.origin.folder} could not be kept in step: {getattr(error, 'strerror', None) or error}.")
            return False
        return True

    def _pass(self, stack: ExitStack, is_last: bool) -> None:
        opened: list[Record] = []

        def record() -> Record:
            if not opened:
                self._describe()
                opened.append(stack.enter_context(Record.open(self.origin)))
                stack.enter_context(opened[0].trading(self._host))
                if lock := storage.take(opened[0].place):
                    self._stack.enter_context(lock)
            return opened[0]

        differences = self._differences(is_last)
        has_record = (Record.place_of(self.origin) / "origin.json").exists()
        trees = self.repositories.take_dirty()
        outgoing = [each for each in differences if each.copy != self._was(each.path, COPY)]
        moved: set[str] = set()
        if COPY in self._sides:
            notes = self.repositories.collect(trees, record)
            collected = self._collect(outgoing, record)
            if opened or (has_record and (trees or is_last)):
                record().commit()
            for note in notes:
                note()
            for path, stamp in collected.items():
                self._note(path, COPY, stamp)
            self._apart |= collected.keys()
            self._is_unsaved |= bool(opened)
            if opened:
                moved = self._apply(record(), collected.keys(), trees, is_last)
        if HOST in self._sides and not is_last:
            incoming = [each for each in differences if each.host != self._was(each.path, HOST)]
            waiting = (
                record().find(State.WAITING, Kind.REF, Kind.HEAD)
                if opened or (has_record and (trees or incoming))
                else []
            )
            self.repositories.bring_in(trees, waiting, moved)
            paused = History(record(), self._host).paused() if waiting else set()
            self._bring_in(incoming, paused, opened[0] if opened else None)
        if opened and is_last:
            History(record(), self._host).tidy()
            record().finish()

    def _differences(self, is_last: bool) -> list[Difference]:
        self._host.forget()
        self._copy.forget()
        changed: dict[str, set[str]] = defaultdict(set)
        for _ in range(2):
            for event in self._watcher.changes():
                if event is None:
                    self._needs_scan = True
                elif event[0][0]:
                    self.repositories.dirty.add(event[0][1])
                else:
                    changed[event[0][1]].add(event[1])
            if not is_last:
                self.repositories.wait_for_locks()
        for path in (*self._retry, *self._retry_collecting):
            changed[path.rpartition("/")[0]].add(path.rpartition("/")[2])
        self._retry, self._retry_collecting = set(), set()
        if changed and COPY in self._sides:
            self._needs_scan |= self._screen.learn_again(
                join(folder, name) for folder, names in changed.items() for name in names
            )
        began, found = time.monotonic(), {}
        for folder, names in {"": None}.items() if self._needs_scan else changed.items():
            for difference in self._compare(folder, names):
                found[difference.path] = difference
                if len(found) > 2 * MAX_ENTRIES:
                    raise OSError(f"more than {2 * MAX_ENTRIES:,} files have changed")
        if self._needs_scan:
            self._needs_scan, self._scan_took = False, time.monotonic() - began
            self.repositories.dirty |= self.repositories.pairs.keys()
        for path in [path for path in found if path.rpartition("/")[2] == ".git"]:
            _, host, copy = found.pop(path)
            self.repositories.dirty.add(path.rpartition("/")[0])
            self._note(path, HOST, host)
            self._note(path, COPY, copy)
        return sorted(found.values())

    def _collect(self, outgoing: Sequence[Difference], record: Callable[[], Record]) -> dict[str, Stamp | None]:
        """Put the sandbox's versions in the record, and return the stamp of each that is there now."""
        collected: dict[str, Stamp | None] = {}
        for path, _, copy in outgoing:
            change = Change(Kind.FILE, path, "", NOTHING, NOTHING)
            slot = record().slot(change)
            try:
                stamp = None if copy is None else self._copy.entry(path).copy_to(slot, self._host.owner, mask=0o775)
                change.before, change.after = self._before(record(), change), slot.version()
            except OSError as error:
                slot.remove()
                self._retry_collecting.add(path)
                if not isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError):
                    self._warn(f"{path} could not be taken from the sandbox: {error.strerror}.")
            else:
                record().propose(change)
                collected[path] = stamp
        return collected

    def _before(self, record: Record, change: Change) -> str:
        """Return the version in the folder that the sandbox's change was made to, if the folder still has it."""
        with suppress(OSError):
            version, applied = self._host.version(change.path), record.latest(State.APPLIED, change)
            if stamp_of(self._host.status(change.path)) == self._was(change.path, HOST) or (
                applied and applied.after == version
            ):
                return version
        return NOTHING if self._was(change.path, HOST) is None else UNKNOWN

    def _apply(self, record: Record, fresh: Collection[str], trees: Sequence[str], is_last: bool) -> set[str]:
        """Apply what has been collected, or under review only label it. Return the work trees whose HEAD moved."""
        history, applies = History(record, self._host), HOST in self._sides and not self._host.has_moved
        if self._host.has_moved:
            self._warn(f"{self.origin.folder} has been moved, so the sandbox's changes wait until it is back.")
        waiting = record.find(State.WAITING, Kind.REPOSITORY, Kind.REF, Kind.HEAD)
        due = [
            each
            for each in waiting
            if (is_last or each.path in trees)
            and not each.held
            and (is_last or not self.repositories.is_busy(each.path))
        ]
        if applies and due:
            history.apply(due, self._filter(), asked=False)
            history.tidy()
            self.repositories.find_checkouts(trees)
        changes = [
            each
            for each in record.find(State.WAITING, Kind.FILE)
            if each.name != SUPERSEDED and (each.path in fresh or is_last or (trees and each.why == Reason.SWITCH))
        ]
        if changes and applies:
            for path, stamp in files.apply(record, self._host, self._filter(), changes, history.paused()).items():
                self._note(path, HOST, stamp)
                self._apart.discard(path)
        elif changes:
            files.label(record, self._filter(), changes)
        return {each.path for each in due if each.state == State.APPLIED}

    def _filter(self) -> Filter:
        checkouts: list[Checkout] = [*self.repositories.checkouts.values(), *checkouts_around(self._host.root)]
        return Filter(self.origin, self._host, self._links, checkouts)

    def _bring_in(self, incoming: Sequence[Difference], paused: Collection[str], record: Record | None) -> None:
        slot = self._private.entry("incoming/file")
        removals = [each for each in reversed(incoming) if each.copy == FOLDER_STAMP]
        for path, host, _ in (*(each for each in incoming if each.copy != FOLDER_STAMP), *removals):
            if host == self._was(path, HOST) or stamp_of(self._host.status(path)) == self._was(path, HOST) is not None:
                continue
            if (
                path in paused
                or path in self._retry_collecting
                or any(is_within(path, each) for each in self.repositories.on_hold)
            ):
                self._retry.add(path)
                continue
            try:
                self._take_in(path, host, slot)
            except OSError as error:
                self._retry.add(path)
                if not isinstance(error, FileExistsError | FileNotFoundError | NotADirectoryError | PermissionError):
                    self._warn(f"{path} could not be brought into the sandbox: {error.strerror}.")
            else:
                self._apart.discard(path)
                if record:
                    record.supersede(path)
            finally:
                slot.remove()

    def _take_in(self, path: str, host: Stamp | None, slot: Entry) -> None:
        entry = self._copy.entry(path, make=True) if host is not None else self._copy.find(path)
        seen = entry.status() if entry else None
        if stamp_of(seen) == FOLDER_STAMP == host or entry is None:
            copy = stamp_of(seen)
        elif stamp_of(seen) != self._was(path, COPY):
            raise FileExistsError
        elif (
            host is None and entry.is_full_folder()
        ):  # The sandbox has put something in it, so the folder is its own now.
            copy = None
            self._retry.add(path)
        else:
            host = host if host is None else self._host.entry(path).copy_to(slot, self._copy.owner)
            copy = entry.trade(slot, seen)
        self._note(path, HOST, host)
        self._note(path, COPY, copy)

    def _warn(self, text: str) -> None:
        if len(self.warnings) < 20 and escape_controls(text) not in self.warnings:
            self.warnings.append(escape_controls(text))
