"""Trading an entry that someone else may be writing for a private one, its *slot*, so that neither is lost.

The two are swapped in one step, and what came out is looked at afterwards: a look before the step could miss a save.
"""

import ctypes
import errno
import os
import stat
from contextlib import suppress

from egressgate.netpolicy.sandbox.workspace.entry import UNSURE, EntryStamp, FolderEntry, Version, owner_of, stamp_of

type TradeStatus = os.stat_result | None

_NOREPLACE, _EXCHANGE = 1, 2
_libc = ctypes.CDLL(None, use_errno=True)


def trade(entry: FolderEntry, slot: FolderEntry, seen: TradeStatus, *, syncs: bool = False) -> EntryStamp | None:
    """Swap the two, of which either may be missing, and return the stamp of what is now at `entry`.

    Raise `FileExistsError` if the entry is no longer as it was `seen`, or is a folder that holds anything.
    `syncs` keeps a loss of power from leaving an empty file in place of either version.
    """
    if seen and stat.S_ISDIR(seen.st_mode) and entry.is_full_folder():
        raise FileExistsError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), entry.name)
    if syncs and seen:
        slot.sync()
    try:
        return _swap(entry, slot, seen)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
    # They are on two file systems. Each gets a copy of the other's first, so that a full disk changes nothing.
    beside, kept = _stand_ins(entry, slot)
    try:
        _copy(entry, kept)
        _copy(slot, beside)
        if syncs and seen:
            kept.sync()
            beside.sync()
        stamp = _swap(entry, beside, seen)
    except OSError:
        kept.remove()
        beside.remove()
        raise
    if stamp == UNSURE:
        kept.remove()
        _copy(beside, kept)
    _complete(slot, beside, kept)
    return stamp


def mend(entry: FolderEntry, slot: FolderEntry, offered: Version) -> None:
    """Finish or take back a trade that a crash may have cut short. The slot held the version `offered` before it."""
    beside, kept = _stand_ins(entry, slot)
    for other in (slot, beside):
        _mend_renames(entry, other)
    if kept.status() or beside.status():
        displaced = beside.version()
        if displaced != offered and (entry.version() == offered or (displaced and displaced == kept.version())):
            kept.remove()
            _copy(beside, kept)
            _complete(slot, beside, kept)
        kept.remove()
        beside.remove()


def _stand_ins(entry: FolderEntry, slot: FolderEntry) -> tuple[FolderEntry, FolderEntry]:
    return FolderEntry(entry.folder, f".egressgate-{slot.name}"), FolderEntry(slot.folder, f"{slot.name}.kept")


def _copy(source: FolderEntry, target: FolderEntry) -> None:
    if status := source.status():
        source.copy_to(target, owner_of(status), mask=0o7777, durable=True)


def _complete(slot: FolderEntry, beside: FolderEntry, kept: FolderEntry) -> None:
    slot.remove()
    kept.move_to(slot)
    beside.remove()


def _swap(entry: FolderEntry, slot: FolderEntry, seen: TradeStatus) -> EntryStamp | None:
    brought = slot.status()
    _exchange(entry, slot, seen, brought)
    displaced = slot.status()
    if _is_same(displaced, seen) and not (displaced and stat.S_ISDIR(displaced.st_mode) and slot.is_full_folder()):
        status = entry.status()
        return stamp_of(status) if _is_same(status, brought) else UNSURE
    try:  # A save came first, so it goes back.
        _exchange(entry, slot, brought, displaced)
        is_back = _is_same(slot.status(), brought)
        if not is_back:  # Yet another has come since. The latest stays, and the slot keeps the one before.
            _exchange(entry, slot, displaced, brought)
    except OSError:
        return UNSURE
    if is_back:
        raise FileExistsError(errno.EEXIST, "It was changed meanwhile", entry.name)
    return UNSURE


def _is_same(now: TradeStatus, then: TradeStatus) -> bool:
    """Return whether an entry is unchanged but for its ctime, which a rename changes. A folder's times do not count."""
    if now is None or then is None:
        return now is then
    if (now.st_dev, now.st_ino, now.st_mode) != (then.st_dev, then.st_ino, then.st_mode):
        return False
    return stat.S_ISDIR(now.st_mode) or (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns)


def _exchange(entry: FolderEntry, slot: FolderEntry, in_entry: TradeStatus, in_slot: TradeStatus) -> None:
    """Swap two entries, of which either may be missing. Raise if one that was thought missing is there."""
    if in_entry and in_slot:
        if not _renameat2(entry, slot, _EXCHANGE):
            _exchange_by_renames(entry, slot)
    elif in_entry and not _renameat2(entry, slot, _NOREPLACE):
        entry.move_to(slot)
    elif in_slot:
        _place(slot, entry)


def _exchange_by_renames(entry: FolderEntry, slot: FolderEntry) -> None:
    """Swap on a file system such as NFS, where the entry must be missing for a moment."""
    entry.move_to(_aside(slot))
    try:
        with suppress(FileExistsError):
            _place(slot, entry)
    finally:
        _mend_renames(entry, slot)


def _mend_renames(entry: FolderEntry, slot: FolderEntry) -> None:
    aside = _aside(slot)
    if _is_same(slot.status(), entry.status()):  # It was linked, and not yet unlinked.
        slot.remove()
    if not aside.status():
        return
    if slot.status() and not entry.status():
        _place(aside, entry)
    elif _is_same(aside.status(), entry.status()):
        aside.remove()
    else:  # If the user has saved in the gap, that stays, and the slot keeps what they had before.
        slot.remove()
        aside.move_to(slot)


def _aside(slot: FolderEntry) -> FolderEntry:
    return FolderEntry(slot.folder, f"{slot.name}.aside")


def _place(source: FolderEntry, target: FolderEntry) -> None:
    """Rename, but never over a file."""
    if _renameat2(source, target, _NOREPLACE):
        return
    try:
        os.link(source.name, target.name, src_dir_fd=source.folder, dst_dir_fd=target.folder, follow_symlinks=False)
    except PermissionError:  # It is a folder, or the file system has no hard links either.
        if target.status():
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target.name) from None
        source.move_to(target)
    else:
        source.remove()


def _renameat2(source: FolderEntry, target: FolderEntry, how: int) -> bool:
    """Return False if the file system has only the plain rename."""
    if not _libc.renameat2(source.folder, os.fsencode(source.name), target.folder, os.fsencode(target.name), how):
        return True
    code = ctypes.get_errno()
    if code != errno.EINVAL:
        raise OSError(code, os.strerror(code), source.name)
    return False
