"""Making a copy what the user's folder is, before a sandbox starts, or refusing a folder that is too large."""

import heapq
import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress

from egressgate.netpolicy.sandbox.workspace.base import COPY, HOST
from egressgate.netpolicy.sandbox.workspace.entry import (
    ABSENT,
    CLOCK_TICK,
    FOLDER_STAMP,
    SIZE_MASK,
    EntryStamp,
    stamp_of,
)
from egressgate.netpolicy.sandbox.workspace.scanner import Difference, Scanner
from egressgate.netpolicy.sandbox.workspace.screen import Screen
from egressgate.netpolicy.sandbox.workspace.tree import Tree, join
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.text import escape_controls, plural
from egressgate.proxy.common.units import format_size

MAX_ENTRIES, MAX_BYTES = 1_000_000, 32 * 2**30
PROGRESS_EVERY = 2
"""Seconds. A start that takes less shows none."""


def mirror(scanner: Scanner, progress: Callable[[str], None]) -> None:
    base, root = scanner.base, scanner.host.root
    for path in (*base.apart, *scanner.screen.named):
        base.distrust(path)
    base.apart.clear()
    show = _now_and_then(progress)
    differences = _within_limits(scanner, show)
    if differences:  # From now on, any write to a file gives it another stamp than the scan saw.
        time.sleep(CLOCK_TICK)
    for done, difference in enumerate(differences):
        stamps: tuple[EntryStamp | None, EntryStamp | None] = None, None
        try:
            stamps = _replace(difference, scanner)
        except PermissionError:
            scanner.screen.left_out[difference.path] = Screen.UNREADABLE
        except OSError as error:
            if error.errno not in ABSENT:  # Otherwise the user has just changed it, which the first pass will see.
                raise
        base.agree(difference.path, *stamps)
        if not done % 64:
            show(f"copying {root}: {done:,} of {len(differences):,} files")
    for path in scanner.screen.harmless:  # The next sandbox has these only if it is given them too.
        base.set_apart(path)


def _replace(difference: Difference, scanner: Scanner) -> tuple[EntryStamp | None, EntryStamp | None]:
    """Give the copy what the folder has at a path, and return the two stamps."""
    path, on_host, in_copy = difference
    if on_host == in_copy == FOLDER_STAMP or (on_host is not None and difference.is_git):
        return on_host, in_copy
    if in_copy is not None:
        scanner.copy.remove(path)
    if on_host is None:
        return None, None
    source, target = scanner.host.entry(path), scanner.copy.entry(path)
    if on_host == FOLDER_STAMP or path in scanner.base.links:
        return source.copy_to(target, scanner.copy.owner), stamp_of(target.status())
    return on_host, stamp_of(source.copy_file_to(target, scanner.copy.owner))


def _now_and_then(progress: Callable[[str], None]) -> Callable[[str], None]:
    due = time.monotonic() + PROGRESS_EVERY

    def show(text: str) -> None:
        nonlocal due
        if time.monotonic() >= due:
            progress(escape_controls(text))
            due = time.monotonic() + PROGRESS_EVERY

    return show


def _within_limits(scanner: Scanner, show: Callable[[str], None]) -> list[Difference]:
    """Return the differences, or refuse a folder that is too large before any of it is copied."""
    base, found, added, removed, size = scanner.base, [], 0, 0, scanner.base.size
    for difference in scanner.scan((HOST, COPY)):
        found.append(difference)
        before = base.stamp(difference.path, HOST)
        added += before is None and difference.host is not None
        removed += before is not None and difference.host is None
        size += ((difference.host or 0) & SIZE_MASK) - ((before or 0) & SIZE_MASK)
        if added > MAX_ENTRIES:
            break
        if not len(found) % 1024:
            show(f"reading {scanner.host.root}: {len(found):,} files so far")
    left_out = {*scanner.screen.left_out, *scanner.screen.named}
    if added > MAX_ENTRIES or base.count() + added - removed > MAX_ENTRIES:
        counts, unfinished = _weigh_parts(scanner.host, left_out, lambda _: 1)
        raise _too_large(scanner.host, counts, unfinished, MAX_ENTRIES, lambda count: plural(count, "file"))
    if size > MAX_BYTES:  # The holes in sparse files are not copied, so they do not count.
        sizes, unfinished = _weigh_parts(scanner.host, left_out, _room_taken)
        if sizes.total() > MAX_BYTES:
            raise _too_large(scanner.host, sizes, unfinished, MAX_BYTES, format_size)
    return found


def _room_taken(entry: os.DirEntry[str]) -> int:
    status = entry.stat(follow_symlinks=False)
    return min(status.st_size, 512 * status.st_blocks)


def _weigh_parts(
    host: Tree, left_out: Collection[str], weigh: Callable[[os.DirEntry[str]], int]
) -> tuple[Counter[str], set[str]]:
    """Return the weight of each entry at the top of a folder, and those that are too large to be weighed to the end.

    The part that has had the least attention is always read next, so only the biggest are left unfinished.
    """
    weights, seen = Counter[str](), 0

    def read(folder: str) -> Iterator[tuple[str, bool]]:
        with suppress(OSError), os.scandir(host.folder(folder)) as entries:
            for entry in entries:
                path = join(folder, entry.name)
                if path not in left_out:
                    weights[path.partition("/")[0]] += weigh(entry)
                    yield path, entry.is_dir(follow_symlinks=False)

    parts = sorted((0, path, [path]) for path, is_folder in read("") if is_folder)
    while parts and seen < 4 * MAX_ENTRIES:
        count, part, pending = heapq.heappop(parts)
        entries = list(read(pending.pop()))
        pending += [path for path, is_folder in entries if is_folder]
        seen += len(entries)
        if pending:
            heapq.heappush(parts, (count + len(entries), part, pending))
    return weights, {part for _, part, _ in parts}


def _too_large(
    host: Tree, weights: Counter[str], unfinished: Collection[str], limit: int, unit: Callable[[int], str]
) -> SetupError:
    parts = ", ".join(
        f"{part} ({'over ' if part in unfinished else ''}{unit(weight)})" for part, weight in weights.most_common(3)
    )
    return SetupError(
        escape_controls(
            f"{host.root} is too large to copy: it has over {unit(limit)}. Its biggest parts are {parts}. Leave those "
            "out with --hide PATH, and give the sandbox any that it needs with --mount DIR:TARGET:direct."
        )
    )
