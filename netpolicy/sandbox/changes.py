"""Seeing what a sandbox has changed, and applying, discarding or undoing that."""

import logging
import os
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.sandbox import change_report, kept_taints
from egressgate.netpolicy.sandbox.change_report import (
    GIT_KINDS,
    Change,
    gained_a_marker,
    in_state,
    public,
    quoted,
    summary,
)
from egressgate.netpolicy.sandbox.settings import StrPath, listed
from egressgate.netpolicy.sandbox.workspace import files, git, storage, upkeep
from egressgate.netpolicy.sandbox.workspace.filter import ChangeFilter
from egressgate.netpolicy.sandbox.workspace.git import Checkout
from egressgate.netpolicy.sandbox.workspace.governing_files import learn_protection
from egressgate.netpolicy.sandbox.workspace.history import History
from egressgate.netpolicy.sandbox.workspace.mounts import SharedFolder, ShareMode
from egressgate.netpolicy.sandbox.workspace.record import ChangeKind, ChangeRecord, ChangeState
from egressgate.netpolicy.sandbox.workspace.screen import Protection, Screen
from egressgate.netpolicy.sandbox.workspace.storage import ChangeSource
from egressgate.netpolicy.sandbox.workspace.tree import Tree, lineage
from egressgate.proxy.common.errors import EgressError, escaped_error
from egressgate.proxy.common.text import escape_controls

_DISCARDED = "discarded"
"""A file in a record. It keeps an emptied record the latest, so a second `discard` drops no other sandbox's work."""


class Changes:
    """What one sandbox has changed in the folders that it could write. Each use looks at how that stands now."""

    def __init__(self, origins: Sequence[ChangeSource], name: str | None = None) -> None:
        self._origins = origins
        self.name = name or origins[0].name
        self.started = origins[0].started
        self.folders = [origin.folder for origin in origins]

    def __repr__(self) -> str:
        return f"Changes({self.name!r})"

    @classmethod
    def list(cls, folder: StrPath = ".") -> "Sequence[Self]":
        """Return the changes of each sandbox that wrote this folder or was started in it, the latest first."""
        return [changes for changes in cls._recorded(folder) if changes._has_any()]

    @classmethod
    def find(cls, name: str | None = None, folder: StrPath = ".") -> Self:
        """Return the changes of the sandbox of this name, or else of the latest that changed anything."""
        for changes in cls._recorded(folder):
            if name in (None, changes.name, changes._origins[0].id):
                return changes
        here = os.path.realpath(folder)
        if name is None:
            raise escaped_error(f"No sandbox has changed {here}. For another folder, add --folder DIR.")
        elsewhere = [each.folder for each in upkeep.origins() if name in (each.name, each.id)]
        elsewhere = [each for each in elsewhere if not Path(here).is_relative_to(each)]
        fix = f"Add --folder {quoted(elsewhere[0])}" if elsewhere else "See `egressgate changes list`"
        raise escaped_error(f"No sandbox named {name} has changed {here}. {fix}.")

    @classmethod
    def of(cls, sandbox_id: str) -> Self | None:
        origins = sorted(upkeep.origins(f"{sandbox_id}-*"), key=lambda origin: origin.started)
        return cls(origins) if origins and cls(origins)._has_any() else None

    @classmethod
    def _recorded(cls, folder: StrPath) -> Iterator[Self]:
        """Yield a folder's sandboxes, the latest first. One whose name a later one has taken goes by its id."""
        here = Path(os.path.realpath(folder))
        upkeep.recover(storage.home("copies").iterdir(), _warn)
        by_sandbox, taken = defaultdict(list), set()
        for origin in sorted(upkeep.origins(), key=lambda origin: origin.started):
            by_sandbox[origin.id].append(origin)
        for origins in reversed(by_sandbox.values()):
            if any(here.is_relative_to(each.folder) or str(here) == each.started_in for each in origins):
                changes = cls(origins, origins[0].id if origins[0].name in taken else None)
                if any((ChangeRecord.place_of(each) / _DISCARDED).exists() for each in origins) or changes._has_any():
                    taken.add(changes.name)
                    yield changes

    def entries(self) -> Sequence[Change]:
        """Return each change, in the order of the paths."""
        return [change for found in self._in_each_folder(_entries) for change in found]

    def summary(self) -> Sequence[str]:
        """Return a few lines on what was applied and what waits, escaped for a terminal."""
        marked = [path for paths in self._in_each_folder(gained_a_marker) for path in paths]
        return [escape_controls(line) for line in summary(self.name, self.entries(), marked)]

    def diff(self, *, stat: bool = False) -> str:
        """Return what was applied and what waits, as a diff that is escaped for a terminal."""

        def of_folder(record: ChangeRecord, host: Tree) -> list[str]:
            lines = [*change_report.diff(record, host, only_counts=stat)]
            return [f"# In {quoted(record.origin.folder)}", *lines] if lines and len(self.folders) > 1 else lines

        return "".join(f"{_escaped(line)}\n" for lines in self._in_each_folder(of_folder) for line in lines)

    def apply(
        self, *, only: StrPath | Sequence[StrPath] = (), include: StrPath | Sequence[StrPath] = ()
    ) -> Sequence[Change]:
        """Apply what waits, or `only` some paths, and return what still waits.

        What is held back or in conflict must be named in `include`.
        """
        waiting = in_state(ChangeState.WAITING, self.entries())
        chosen, included = _located(only, waiting), _located(include, waiting)
        is_partial = bool(chosen)

        def in_folder(record: ChangeRecord, host: Tree) -> None:
            folder = record.origin.folder
            kept_taints.receive(record.origin.id, folder)
            with record.trading(host):
                if not is_partial:
                    _apply_commits(record, host, included[folder])
                _apply_files(record, host, chosen[folder] | included[folder] if is_partial else {""}, included[folder])
            record.finish()

        self._in_each_folder(in_folder)
        return in_state(ChangeState.WAITING, self.entries())

    def discard(self) -> None:
        """Drop what waits."""
        self._in_each_folder(_discard)

    def undo(self) -> Sequence[Change]:
        """Take back what was applied, and return what stays because the user has changed it since."""
        self._in_each_folder(lambda record, host: History(record, host).require_idle())
        return [change for staying in self._in_each_folder(_undo) for change in staying]

    def _has_any(self) -> bool:
        return any(self._in_each_folder(lambda record, _: any(map(record.find, ChangeState))))

    def _in_each_folder[T](self, action: Callable[[ChangeRecord, Tree], T]) -> Sequence[T]:
        """Act on each record, with its folder. A folder that has been moved is left out until it is back."""
        results = []
        for origin in self._origins:
            if (current := ChangeSource.read(ChangeRecord.place_of(origin))) and Path(origin.folder).is_dir():
                with _opened(current) as (record, host):
                    results.append(action(record, host))
        return results


@contextmanager
def _opened(origin: ChangeSource) -> Iterator[tuple[ChangeRecord, Tree]]:
    try:
        with ChangeRecord.open(origin) as record, Tree.of_user(Path(origin.folder)) as host:
            with record.trading(host):
                pass  # This makes up for a trade that a crash cut short.
            yield record, host
    except (OSError, sqlite3.Error) as error:
        raise escaped_error(f"Cannot use the record of changes to {origin.folder}: {error}.") from None


def _entries(record: ChangeRecord, host: Tree) -> list[Change]:
    history = History(record, host)
    every = change_report.without_plain_folders([each for state in ChangeState for each in record.find(state)])
    return [public(record, history, each) for each in sorted(every, key=lambda each: each.path)]


def _discard(record: ChangeRecord, host: Tree) -> None:
    (record.place / _DISCARDED).touch()
    with record.trading(host):
        for change in record.find(ChangeState.WAITING):
            record.drop(change)
    History(record, host).tidy()
    _start_afresh(record)


def _undo(record: ChangeRecord, host: Tree) -> list[Change]:
    history = History(record, host)
    with record.trading(host):
        staying = [public(record, history, each) for each in (*history.undo(), *files.undo(record, host))]
    _start_afresh(record)
    return staying


def _warn(text: str) -> None:
    logging.getLogger("egressgate").warning(escape_controls(text))


def _escaped(line: str) -> str:
    return line if line.isprintable() else "\t".join(map(escape_controls, line.split("\t")))


def _start_afresh(record: ChangeRecord) -> None:
    """Keep the next sandbox from going on with what this one left staged or stashed."""
    record.finish()
    for place in storage.copies_of(record.origin.folder):
        (place / "start-afresh").touch()


def _apply_commits(record: ChangeRecord, host: Tree, included: set[str]) -> None:
    if waiting := record.find(ChangeState.WAITING, *GIT_KINDS):
        history = History(record, host)
        history.apply(waiting, _filter(record, host, included), asked=True)
        history.tidy()


def _apply_files(record: ChangeRecord, host: Tree, paths: set[str], included: set[str]) -> None:
    """Apply what waits at or below some paths, with the folders that lead there."""
    on_the_way = {step for path in paths for step in lineage(path)}
    due = [
        each
        for each in record.find(ChangeState.WAITING, ChangeKind.FILE)
        if not paths.isdisjoint(("", *lineage(each.path))) or (each.path in on_the_way and each.is_of_a_folder)
    ]
    if due:
        files.apply(record, host, _filter(record, host, included), due, History(record, host).paused())


def _filter(record: ChangeRecord, host: Tree, included: set[str]) -> ChangeFilter:
    """Return the filter for the folder as it is now. More may govern sandboxes than did when this one ran."""
    protection, origin = Protection(), record.origin
    with suppress(EgressError):
        protection = learn_protection(None, Deployment.find(), origin.name)
    screen = Screen(SharedFolder(host.root, "", ShareMode.REVIEW), protection, Protection)
    found = screen.scan()
    origin.governing = sorted({*origin.governing, *screen.governing})
    checkouts = [checkout for tree in found.trees if (checkout := Checkout.at(host.root / tree, host.root))]
    return ChangeFilter(origin, host, found.links, [*checkouts, *git.checkouts_around(host.root)], sorted(included))


def _located(names: StrPath | Sequence[StrPath], waiting: Sequence[Change]) -> defaultdict[str, set[str]]:
    """Return, by folder, the paths that these names mean. A name starts from here, or else from a folder's top."""
    found: defaultdict[str, set[str]] = defaultdict(set)
    if not (wanted := listed(names)):
        return found
    places: defaultdict[str, set[str]] = defaultdict(set)
    for change in waiting:
        places[change.folder] |= {"", *lineage(change.path), *lineage(change.held or "")}
    for name in wanted:
        readings = (Path(os.path.normpath(Path(start, name))) for start in (os.path.realpath("."), *places))
        meanings = (
            (folder, path)
            for reading in readings
            for folder, paths in places.items()
            if reading.is_relative_to(folder) and (path := "/".join(reading.relative_to(folder).parts)) in paths
        )
        if not name or not (meaning := next(meanings, None)):
            raise escaped_error(f"Nothing waits at {quoted(name)}. `egressgate changes show --stat` lists what does.")
        found[meaning[0]].add(meaning[1])
    return found
