"""One pass between a sandbox's copy and the user's folder.

What has changed in the copy is collected into the record, and only the record is ever applied to the folder. Then what
has changed in the folder is brought in. Nothing in the copy is replaced until the record has it.
"""

import errno
import stat
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property

from msgspec import Struct, field

from egressgate.netpolicy.sandbox.workspace import files
from egressgate.netpolicy.sandbox.workspace.base import COPY, HOST
from egressgate.netpolicy.sandbox.workspace.entry import (
    FOLDER_STAMP,
    NOTHING,
    SPECIAL_STAMP,
    EntryStamp,
    FolderEntry,
    Version,
    stamp_of,
)
from egressgate.netpolicy.sandbox.workspace.filter import ChangeFilter, HoldReason
from egressgate.netpolicy.sandbox.workspace.git import checkouts_around
from egressgate.netpolicy.sandbox.workspace.history import History
from egressgate.netpolicy.sandbox.workspace.mounts import may_be_a_credential
from egressgate.netpolicy.sandbox.workspace.record import UNKNOWN, ChangeKind, ChangeRecord, ChangeState, RecordedChange
from egressgate.netpolicy.sandbox.workspace.repositories import Repositories
from egressgate.netpolicy.sandbox.workspace.scanner import Difference, Phase, Scanner
from egressgate.netpolicy.sandbox.workspace.screen import Screen
from egressgate.netpolicy.sandbox.workspace.storage import ChangeSource
from egressgate.netpolicy.sandbox.workspace.trade import trade
from egressgate.netpolicy.sandbox.workspace.tree import is_within

_RACES = (errno.EEXIST, errno.ENOTEMPTY, errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES)
"""These mean only that one side is in the middle of something."""
_PASSING_MODES = 0o775
"""No set-id bit comes out, and no permission for others to write."""


class Backlog(Struct):
    """What one pass leaves for the next."""

    outgoing: set[str] = field(default_factory=set)
    """The paths that could not be collected."""
    incoming: set[str] = field(default_factory=set)
    """The paths that could not be brought in."""
    unapplied: set[str] = field(default_factory=set)
    """The paths that were collected, and have yet to be applied or given a reason to wait."""
    has_failed: bool = False
    """Whether something went wrong that may pass with time, such as a full disk."""
    has_hard_link: bool = False
    """Whether a file with several names has changed. inotify reports only the name that was used."""


class Pass:
    def __init__(
        self,
        origin: ChangeSource,
        scanner: Scanner,
        repositories: Repositories,
        backlog: Backlog,
        sides: Collection[int],
    ) -> None:
        """`sides` are those whose changes go to the other. The copy's only wait if the folder's do not come in."""
        self._origin, self._scanner, self._repositories = origin, scanner, repositories
        self._backlog, self._sides = backlog, sides
        self._host, self._copy, self._base = scanner.host, scanner.copy, scanner.base
        self._is_last = scanner.phase is Phase.ENDED
        self._stack = ExitStack()
        self._has_record = False
        self._unlike: set[str] = set()
        """The files that have a mode in the copy which does not come out."""

    def run(self, differences: Sequence[Difference], spare: FolderEntry) -> None:
        """Act on the differences, which are in the order of their paths. `spare` is a private name beside the copy."""
        for difference in differences:
            if difference.is_git:
                self._note_git(difference)
        outgoing = [each for each in differences if each.copy != self._base.stamp(each.path, COPY)]
        trees, moved, applied = self._repositories.take_dirty(), set[str](), set[str]()
        self._has_record = (ChangeRecord.place_of(self._origin) / "origin.json").exists()
        with self._stack:
            if COPY in self._sides:
                self._collect(outgoing, trees)
            if self._has_record and (trees or self._backlog.unapplied or self._is_last):
                moved = self._apply_commits(trees)
                applied = self._apply_files(trees)
            if self._has_record and self._is_last:
                History(self._record, self._host).tidy()
                self._record.finish()
            elif HOST in self._sides and not self._is_last:
                incoming = [
                    each
                    for each in differences
                    if each.host != self._base.stamp(each.path, HOST) and each.path not in applied
                ]
                self._bring_in(incoming, trees, moved, spare)

    @cached_property
    def _record(self) -> ChangeRecord:
        """The record, which is opened, and made, only by a pass that needs it."""
        screen = self._scanner.screen
        self._origin.governing, self._origin.left_out = sorted(screen.governing), sorted(screen.left_out)
        record = self._stack.enter_context(ChangeRecord.open(self._origin))
        self._stack.enter_context(record.trading(self._host))
        self._has_record = True
        return record

    def _note_git(self, difference: Difference) -> None:
        """Leave a `.git` to the repositories, since it never passes as files."""
        self._repositories.dirty.add(difference.path.rpartition("/")[0])
        self._base.agree(*difference)
        if difference.host is None:
            self._base.set_apart(difference.path)

    def _agree(self, path: str, host: EntryStamp | None, copy: EntryStamp | None) -> None:
        self._base.agree(path, host, copy)
        if copy == SPECIAL_STAMP or path in self._unlike or may_be_a_credential(path):
            self._base.set_apart(path)  # The next sandbox must not simply inherit it.

    def _report(self, error: OSError, what: str) -> None:
        if error.errno not in _RACES or self._is_last:
            self._backlog.has_failed = True
            self._scanner.warn(f"{what}: {error.strerror}.")

    # Out of the copy.

    def _collect(self, outgoing: Sequence[Difference], trees: Sequence[str]) -> None:
        notes = self._repositories.collect(trees, lambda: self._record)
        for difference in outgoing if self._is_last else ():
            if entry := self._copy.find(difference.path):
                entry.unlock()
        collected = {}
        for path, _, stamp in outgoing:
            change = RecordedChange(ChangeKind.FILE, path, "", NOTHING, NOTHING)
            slot = self._record.slot(change)
            try:
                collected[path] = self._take_out(change, slot, stamp)
            except OSError as error:
                slot.remove()
                self._backlog.outgoing.add(path)
                self._report(error, f"{path} could not be taken from the sandbox")
            else:
                self._record.propose(change)
        if self._has_record and (outgoing or trees):
            self._record.commit()
        for note in notes:
            note()
        for path, stamp in collected.items():
            self._base.note(path, COPY, stamp)
            self._base.set_apart(path)
        self._backlog.unapplied |= collected.keys()

    def _take_out(self, change: RecordedChange, slot: FolderEntry, stamp: EntryStamp | None) -> EntryStamp | None:
        """Put the sandbox's version in a change's slot, and return the stamp of what was read."""
        if stamp not in (None, SPECIAL_STAMP):
            entry = self._copy.entry(change.path)
            stamp = entry.copy_to(slot, self._host.owner, mask=_PASSING_MODES)
            status = entry.status()
            if status and stat.S_ISREG(status.st_mode):
                self._backlog.has_hard_link |= status.st_nlink > 1
                if stat.S_IMODE(status.st_mode) & ~_PASSING_MODES:
                    self._unlike.add(change.path)
            change.after = slot.version()
        change.before = self._before(change)
        return stamp

    def _before(self, change: RecordedChange) -> Version:
        """Return the version in the folder that the sandbox's change was made to, if the folder still has it."""
        was = self._base.stamp(change.path, HOST)
        with suppress(OSError):
            version = self._host.version(change.path)
            if version == change.after or stamp_of(self._host.status(change.path)) == was:
                return version
            applied = self._record.latest(ChangeState.APPLIED, change)
            if applied and applied.after == version and HOST not in self._sides:
                return version
        return NOTHING if was is None else UNKNOWN

    # Into the folder.

    @cached_property
    def _may_apply(self) -> bool:
        if HOST in self._sides and self._host.has_moved:
            self._backlog.has_failed = True
            self._scanner.warn(f"{self._origin.folder} has been moved or deleted, so the sandbox's changes wait.")
            return False
        return HOST in self._sides

    def _filter(self) -> ChangeFilter:
        checkouts = [*self._repositories.checkouts.values(), *checkouts_around(self._host.root)]
        return ChangeFilter(self._origin, self._host, self._base.links, checkouts)

    def _apply_commits(self, trees: Sequence[str]) -> set[str]:
        """Apply the changes to repositories that are due, and return the work trees whose HEAD may have moved."""
        due = [
            each
            for each in self._record.find(ChangeState.WAITING, ChangeKind.REPOSITORY, ChangeKind.REF, ChangeKind.HEAD)
            if self._is_last or (each.path in trees and not self._repositories.is_busy(each.path))
        ]
        if due and self._may_apply:
            history = History(self._record, self._host)
            history.apply(due, self._filter(), asked=False)
            history.tidy()
            self._repositories.find_checkouts(trees)
        return {each.path for each in due if each.state == ChangeState.APPLIED}

    def _apply_files(self, trees: Sequence[str]) -> set[str]:
        """Apply the changes to files that are due, or under review only label them. Return the paths applied."""
        record, unapplied, stamps = self._record, self._backlog.unapplied, {}
        if trees:
            unapplied |= record.waiting_because(HoldReason.SWITCH)
        due = record.current(None if self._is_last else unapplied)
        if due and self._may_apply:
            stamps = files.apply(record, self._host, self._filter(), due, History(record, self._host).paused())
        elif due:
            files.label(record, self._filter(), due)
        for path, stamp in stamps.items():
            self._agree(path, stamp, self._base.stamp(path, COPY))
        self._base.links.update(each.path for each in due if each.is_a_link and each.path in stamps)
        failed = [each for each in due if each.why.startswith(files.UNWRITTEN) or each.why == HoldReason.REVIEW]
        self._backlog.unapplied = {each.path for each in failed} if HOST in self._sides else set()
        self._backlog.has_failed |= bool(self._backlog.unapplied)
        return set(stamps)

    # Into the copy.

    def _bring_in(
        self, incoming: Sequence[Difference], trees: Sequence[str], moved: set[str], spare: FolderEntry
    ) -> None:
        has_news = self._has_record and bool(trees or incoming)
        waiting = self._record.find(ChangeState.WAITING, ChangeKind.REF, ChangeKind.HEAD) if has_news else []
        self._repositories.bring_in(trees, waiting, moved)
        paused = History(self._record, self._host).paused() if waiting else set()
        due = []
        for difference in incoming:
            path = difference.path
            if path in paused or any(is_within(path, tree) for tree in self._repositories.on_hold):
                self._backlog.incoming.add(path)
            else:
                due.append(difference)
        if has_news:
            self._record.supersede((each.path for each in due if each.path in self._base.apart), self._host)
        for path, stamp, _ in _folders_last(due):
            try:
                self._take_in(path, stamp, spare)
            except OSError as error:
                self._backlog.incoming.add(path)
                self._report(error, f"{path} could not be brought into the sandbox")
            finally:
                spare.remove()

    def _take_in(self, path: str, stamp: EntryStamp | None, spare: FolderEntry) -> None:
        entry = self._copy.find(path) if stamp is None else self._copy.entry(path, make=True)
        seen = entry.status() if entry else None
        if entry is None or stamp_of(seen) == stamp == FOLDER_STAMP:
            self._agree(path, stamp, stamp_of(seen))
        elif stamp_of(seen) != self._base.stamp(path, COPY):
            raise FileExistsError(errno.EEXIST, "The sandbox has changed it")
        elif stamp is None and entry.is_full_folder():  # The sandbox has put something in it, so it is the sandbox's.
            self._base.agree(path, None, None)
            self._backlog.outgoing.add(path)
        else:
            try:
                stamp = None if stamp is None else self._host.entry(path).copy_to(spare, self._copy.owner)
            except PermissionError:
                self._scanner.screen.left_out[path], stamp = Screen.UNREADABLE, None
            self._agree(path, stamp, trade(entry, spare, seen))


def _folders_last(differences: Sequence[Difference]) -> Iterable[Difference]:
    """Put each folder that may have to go after what is in it."""
    yield from (each for each in differences if each.copy != FOLDER_STAMP)
    yield from (each for each in reversed(differences) if each.copy == FOLDER_STAMP)
