"""Applying a sandbox's changes to the files of the user's folder, and undoing them. The user wins every conflict."""

import stat
from collections.abc import Callable, Iterable, Sequence, Set

from egressgate.netpolicy.sandbox.workspace.filter import EXCUSED, MAX_VOUCHED, Filter, Hold, Reason
from egressgate.netpolicy.sandbox.workspace.record import Change, Kind, Record, State
from egressgate.netpolicy.sandbox.workspace.tree import FOLDER, NOTHING, UNSURE, Stamp, Tree, Version, lineage, stamp_of


def label(record: Record, check: Filter, changes: Sequence[Change], paused: Set[str] = frozenset()) -> list[Change]:
    """Note on each change why it is held back, if it is, and return those that pass."""
    check.expect(change.path for change in record.find(State.WAITING, Kind.FILE) if change.after)
    passing = []
    for change in changes:
        hold = _judge(record, check, change)
        if not hold and change.path in paused and not check.includes(change.path, Hold(change.path, Reason.SWITCH)):
            hold = Hold("", Reason.SWITCH)
        change.held, change.why = hold or ("", Reason.REVIEW)
        record.save(change)
        passing += [] if hold else [change]
    return passing


def apply(
    record: Record, host: Tree, check: Filter, changes: Sequence[Change], paused: Set[str]
) -> dict[str, Stamp | None]:
    """Apply what passes the filter. Return the stamp of each path at which the folder now has the sandbox's version."""
    passing, stamps = label(record, check, changes, paused), {}
    on_the_way = {step for change in passing for step in lineage(change.path)}
    passing += [each for each in changes if each.is_of_a_folder and each.held and each.path in on_the_way]
    for change in _in_order(passing, emptied=lambda change: change.before == FOLDER):
        is_forced = check.includes(change.path, Hold("", Reason.CONFLICT))
        try:
            stamps[change.path] = _trade(record, host, change, None if is_forced else change.before, change.after)
        except OSError as error:
            if change.is_of_a_folder and not change.after:  # It holds something that stays, so it stays too.
                record.drop(change)
            else:
                is_in_the_way = isinstance(error, FileExistsError | NotADirectoryError | FileNotFoundError)
                change.why = Reason.CONFLICT if is_in_the_way else f"could not be written: {error.strerror}"
                record.save(change)
        else:
            change.why = ""
            record.note_applied(change)
    return stamps


def undo(record: Record, host: Tree) -> list[Change]:
    """Put back what the sandbox replaced, and return the changes that stay because the user has changed them since."""
    staying = []
    applied = record.find(State.APPLIED, Kind.FILE)[::-1]
    for change in _in_order(applied, emptied=lambda change: change.after == FOLDER):
        before = change.before
        try:
            _trade(record, host, change, change.after, before)
        except OSError as error:
            is_in_the_way = isinstance(error, FileExistsError | NotADirectoryError | FileNotFoundError)
            change.why = "you have changed it since" if is_in_the_way else f"it could not be written: {error.strerror}"
            staying += [] if change.is_of_a_folder else [change]
        else:
            change.before, change.state = before, State.UNDONE
            record.save(change)
    return staying


def _judge(record: Record, check: Filter, change: Change) -> Hold | None:
    slot = record.slot(change)
    mode = status.st_mode if (status := slot.status()) else 0
    link = slot.link() if stat.S_ISLNK(mode) else None
    hold = check.judge(change.path, is_folder=change.after == FOLDER, link=link)
    if not hold or hold.reason not in EXCUSED or change.is_of_a_folder or stat.S_ISDIR(mode):
        return hold
    if link is not None:  # What a link that runs code leads to may be the sandbox's, even if the link is the user's.
        content = link.encode(errors="surrogateescape")
        return None if hold.reason is Reason.LINK and check.is_users_own(change.path, mode, content) else hold
    if status and status.st_size > MAX_VOUCHED:
        return hold
    return (
        None
        if check.is_users_own(change.path, mode, record.slot_path(change).read_bytes() if status else None)
        else hold
    )


def _in_order(changes: Iterable[Change], emptied: Callable[[Change], bool]) -> list[Change]:
    """Put each folder that is to go after what is in it, and each that is to come before."""
    changes = sorted(changes, key=lambda change: change.path)
    return [*(each for each in changes if not emptied(each)), *(each for each in reversed(changes) if emptied(each))]


def _trade(record: Record, host: Tree, change: Change, expected: Version | None, wanted: Version) -> Stamp | None:
    """Trade a path for a change's slot, and leave in `before` what the slot then holds.

    Raise `FileExistsError` if the path has neither version. With none `expected`, any will do.
    """
    entry = host.entry(change.path, make=True) if wanted else host.find(change.path)
    seen = entry.status() if entry else None
    found = entry.version() if entry else NOTHING
    if entry is None or found == wanted:
        if wanted == FOLDER and expected == NOTHING:  # It has been made for what is in it.
            record.slot(change).remove()
        else:
            change.before = wanted  # There is nothing to undo.
        return stamp_of(seen)
    if expected is not None and found != expected:
        raise FileExistsError
    slot = record.slot(change)
    stamp = entry.trade(slot, seen)
    change.before = slot.version() if stamp == UNSURE else found
    return stamp
