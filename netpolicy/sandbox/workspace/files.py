"""Applying a sandbox's changes to the files of the user's folder, and undoing them. The user wins every conflict."""

import errno
import os
import stat
from collections.abc import Callable, Iterable, Sequence, Set

from egressgate.netpolicy.sandbox.workspace.entry import FOLDER, NOTHING, UNSURE, EntryStamp, Version, stamp_of
from egressgate.netpolicy.sandbox.workspace.filter import EXCUSED, MAX_VOUCHED, ChangeFilter, Hold, HoldReason
from egressgate.netpolicy.sandbox.workspace.record import ChangeKind, ChangeRecord, ChangeState, RecordedChange
from egressgate.netpolicy.sandbox.workspace.trade import trade
from egressgate.netpolicy.sandbox.workspace.tree import Tree, lineage

UNWRITTEN = "could not be written"

_IN_THE_WAY = (errno.EEXIST, errno.ENOTEMPTY, errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


def label(record: ChangeRecord, check: ChangeFilter, changes: Sequence[RecordedChange]) -> None:
    """Note on each change why it waits."""
    for change in _passing(record, check, changes, frozenset()):
        if change.why != HoldReason.REVIEW:
            record.wait(change, HoldReason.REVIEW)


def apply(
    record: ChangeRecord, host: Tree, check: ChangeFilter, changes: Sequence[RecordedChange], paused: Set[str]
) -> dict[str, EntryStamp | None]:
    """Apply what passes the filter. Return the stamp of each path at which the folder now has the sandbox's version."""
    passing, stamps = _passing(record, check, changes, paused), {}
    for change in _in_order(passing, is_emptied=lambda change: change.before == FOLDER):
        expected = None if check.includes(change.path, Hold("", HoldReason.CONFLICT)) else change.before
        try:
            stamps[change.path], change.before = _trade(record, host, change, expected, change.after)
        except OSError as error:
            if error.errno not in _IN_THE_WAY:
                record.wait(change, f"{UNWRITTEN}: {error.strerror}")
            elif change.is_of_a_folder and not change.after:  # It holds something that stays, so it stays too.
                record.drop(change)
            else:
                record.wait(change, HoldReason.CONFLICT)
        else:
            change.why = ""
            record.note_applied(change)
    return stamps


def undo(record: ChangeRecord, host: Tree) -> list[RecordedChange]:
    """Put back what the sandbox replaced, and return the changes that stay because the user has changed them since."""
    staying = []
    applied = record.find(ChangeState.APPLIED, ChangeKind.FILE)[::-1]
    for change in _in_order(applied, is_emptied=lambda change: change.after == FOLDER):
        try:
            _trade(record, host, change, change.after, change.before)
        except OSError as error:
            is_changed = error.errno in _IN_THE_WAY
            change.why = "you have changed it since" if is_changed else f"it {UNWRITTEN}: {error.strerror}"
            if not change.is_of_a_folder:
                staying.append(change)
        else:
            change.state = ChangeState.UNDONE
            record.save(change)
    return staying


def _passing(
    record: ChangeRecord, check: ChangeFilter, changes: Sequence[RecordedChange], paused: Set[str]
) -> list[RecordedChange]:
    """Return the changes that pass the filter, and note on the others why they wait."""
    check.expect(change.path for change in changes if change.after)
    passing, held_folders = [], []
    for change in changes:
        hold = _judge(record, check, change)
        if not hold and change.path in paused and not check.includes(change.path, Hold(change.path, HoldReason.SWITCH)):
            hold = Hold("", HoldReason.SWITCH)
        if hold is None:
            passing.append(change)
            continue
        record.wait(change, hold.reason, hold.path)
        if change.is_of_a_folder and hold.path:
            held_folders.append(change)
    # A folder that is held back comes or goes with whatever passes in it.
    on_the_way = {step for change in passing for step in lineage(change.path)} if held_folders else set()
    return passing + [change for change in held_folders if change.path in on_the_way]


def _judge(record: ChangeRecord, check: ChangeFilter, change: RecordedChange) -> Hold | None:
    slot = record.slot(change)
    link = slot.link() if change.is_a_link else None
    hold = check.judge(change.path, is_folder=change.after == FOLDER, link=link)
    if not hold or hold.reason not in EXCUSED or change.is_of_a_folder or change.after == FOLDER:
        return hold
    status = slot.status()
    if status is None:
        is_users = check.is_users_own(change.path, 0, None)
    elif link is not None:  # What a link that runs code leads to may be the sandbox's, even if the link is the user's.
        is_users = hold.reason is HoldReason.LINK and check.is_users_own(change.path, stat.S_IFLNK, os.fsencode(link))
    else:
        is_small = status.st_size <= MAX_VOUCHED
        is_users = is_small and check.is_users_own(change.path, status.st_mode, record.slot_path(change).read_bytes())
    return None if is_users else hold


def _in_order(changes: Iterable[RecordedChange], is_emptied: Callable[[RecordedChange], bool]) -> list[RecordedChange]:
    """Put each folder that is to go after what is in it, and each that is to come before."""
    changes = sorted(changes, key=lambda change: change.path)
    return [each for each in changes if not is_emptied(each)] + [each for each in changes[::-1] if is_emptied(each)]


def _trade(
    record: ChangeRecord, host: Tree, change: RecordedChange, expected: Version | None, wanted: Version
) -> tuple[EntryStamp | None, Version]:
    """Trade a path for a change's slot. Return the path's stamp, and the version that was replaced.

    Raise `FileExistsError` if the path has neither version. With none `expected`, any will do.
    """
    slot = record.slot(change)
    may_be_missing = bool(wanted) and expected in (None, NOTHING)
    entry = host.entry(change.path, make=True) if may_be_missing else host.find(change.path)
    seen = entry.settled_status() if entry else None
    found = entry.version() if entry and seen else NOTHING
    if found == wanted == FOLDER and expected == NOTHING:  # It has been made for what is in it.
        slot.remove()
        return stamp_of(seen), NOTHING
    if found == wanted:
        return stamp_of(seen), found
    if entry is None or expected not in (None, found):
        raise FileExistsError(errno.EEXIST, "The user has changed it")
    stamp = trade(entry, slot, seen, syncs=True)
    return stamp, slot.version() if stamp == UNSURE else found
