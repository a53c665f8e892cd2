"""Seeing what a sandbox has changed, and applying, discarding or undoing that."""

import os
import sqlite3
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import batched, groupby
from pathlib import Path
from typing import Self

from msgspec import Struct

from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.sandbox.settings import StrPath, listed
from egressgate.netpolicy.sandbox.workspace import files, git, storage, upkeep
from egressgate.netpolicy.sandbox.workspace import record as records
from egressgate.netpolicy.sandbox.workspace.filter import Filter, Reason
from egressgate.netpolicy.sandbox.workspace.git import Checkout
from egressgate.netpolicy.sandbox.workspace.governing_files import learn_protection
from egressgate.netpolicy.sandbox.workspace.history import REWRITTEN, History, short
from egressgate.netpolicy.sandbox.workspace.mounts import Mode, SharedFolder
from egressgate.netpolicy.sandbox.workspace.protection import Protection
from egressgate.netpolicy.sandbox.workspace.record import Kind, Record, State
from egressgate.netpolicy.sandbox.workspace.screen import Screen
from egressgate.netpolicy.sandbox.workspace.storage import Origin
from egressgate.netpolicy.sandbox.workspace.tree import Tree, is_within, stamp_of
from egressgate.proxy.common.errors import EgressError, SetupError
from egressgate.proxy.common.text import escape_controls, plural

_MAX_LISTED = 5
_GIT = (Kind.REPOSITORY, Kind.REF, Kind.HEAD)


class Change(Struct, frozen=True, kw_only=True):
    """One thing that a sandbox has changed. Its names are the sandbox's text, so escape them to show them."""

    folder: str
    kind: str
    """`file`, `folder`, `repository`, `ref`, or `head` for a switch of branch."""
    path: str
    """Where in the folder the file or the work tree is."""
    ref: str | None
    """The branch or the tag, or what a switch leads to."""
    action: str
    """`added`, `changed`, `deleted`, or for a branch `rewritten`."""
    state: str
    """`applied`, `waiting` or `undone`."""
    why: str | None
    """Why it waits, or why it was not undone."""
    held: str | None
    """The path to include, if it is held back."""
    commits: int
    kept: str | None
    """Where the version is that the folder does not have: a file, or the ref under which commits wait."""


class Changes:
    """What one sandbox has changed in the folders that it could write. Each use looks at how that stands now."""

    def __init__(self, origins: Sequence[Origin], name: str | None = None) -> None:
        self._origins = origins
        self.name = name or origins[0].name
        self.started = origins[0].started
        self.folders = [origin.folder for origin in origins]

    def __repr__(self) -> str:
        return f"Changes({self.name!r})"

    @classmethod
    def list(cls, folder: StrPath = ".") -> "Sequence[Self]":
        """Return the changes of each sandbox that wrote this folder or was started in it, the latest first."""
        here = Path(os.path.realpath(folder))
        upkeep.recover(storage.home("copies").iterdir())
        every = sorted(upkeep.origins(), key=lambda origin: (origin.id, origin.folder))
        groups = [[*group] for _, group in groupby(every, lambda origin: origin.id)]
        found: dict[str, Self] = {}
        for group in sorted(groups, key=lambda group: -group[0].started):
            if any(here.is_relative_to(each.folder) or str(here) == each.started_in for each in group):
                name = group[0].id if group[0].name in found else group[0].name
                if (changes := cls(group, name)).entries():
                    found[name] = changes
        return [*found.values()]

    @classmethod
    def find(cls, name: str | None = None, folder: StrPath = ".") -> Self:
        """Return the changes of the sandbox of this name, or else of the latest that changed anything."""
        for changes in cls.list(folder):
            if name in (None, changes.name, changes._origins[0].id):
                return changes
        which = f"named {escape_controls(name)} " if name else ""
        raise SetupError(f"No sandbox {which}has changed {os.path.realpath(folder)}. See `egressgate changes list`.")

    @classmethod
    def of(cls, sandbox_id: str) -> Self | None:
        changes = cls(origins) if (origins := upkeep.origins(f"{sandbox_id}-*")) else None
        return changes if changes and changes.entries() else None

    def entries(self) -> Sequence[Change]:
        """Return each change, in the order of the paths."""
        found = []
        for record, host in self._records():
            history, every = History(record, host), [each for state in State for each in record.find(state)]
            parents = {each.path.rpartition("/")[0] for each in every}
            shown = (each for each in every if not (each.is_of_a_folder and each.path in parents))
            found += [_public(record, history, each) for each in sorted(shown, key=lambda each: each.path)]
        return found

    def summary(self) -> Sequence[str]:
        """Return a few lines on what was applied and what waits, escaped for a terminal."""
        return [escape_controls(line) for line in _summary(self.name, self.entries())]

    def diff(self, *, stat: bool = False) -> str:
        """Return what was applied and what waits, as a diff that is escaped for a terminal."""
        lines = [line for record, host in self._records() for line in _diff(record, host, stat, len(self.folders) > 1)]
        return "".join("\t".join(map(escape_controls, line.split("\t"))) + "\n" for line in lines)

    def apply(self, *, only: StrPath | Sequence[StrPath] = (), include: StrPath | Sequence[StrPath] = ()) -> None:
        """Apply what waits, or `only` some paths. What is held back or in conflict must be named in `include`."""
        waiting = [each for each in self.entries() if each.state == State.WAITING]
        chosen, included = _located(only, waiting), _located(include, waiting)
        for record, host in self._records():
            history, folder = History(record, host), record.origin.folder
            paths = [*chosen.get(folder, ()), *included.get(folder, ())] if chosen else [""]
            with record.trading(host):
                if not chosen:
                    history.apply(record.find(State.WAITING, *_GIT), _filter(record, host, included), asked=True)
                    history.tidy()
                due = [
                    each
                    for each in record.find(State.WAITING, Kind.FILE)
                    if any(_leads_to(each, path) for path in paths)
                ]
                files.apply(record, host, _filter(record, host, included), due, history.paused())
            record.finish()

    def discard(self) -> None:
        """Drop what waits."""
        for record, host in self._records():
            with record.trading(host):
                for change in record.find(State.WAITING):
                    record.drop(change)
            History(record, host).tidy()
            _start_afresh(record)

    def undo(self) -> Sequence[Change]:
        """Take back what was applied, and return what stays because the user has changed it since."""
        for record, host in self._records():
            History(record, host).require_idle()
        staying = []
        for record, host in self._records():
            history = History(record, host)
            with record.trading(host):
                staying += [_public(record, history, each) for each in (*history.undo(), *files.undo(record, host))]
            _start_afresh(record)
        return staying

    def _records(self) -> Iterator[tuple[Record, Tree]]:
        for origin in self._origins:
            if (current := Origin.read(Record.place_of(origin))) and Path(origin.folder).is_dir():
                with (
                    _explained(origin.folder),
                    Record.open(current) as record,
                    Tree.of_user(Path(origin.folder)) as host,
                ):
                    with record.trading(host):
                        pass
                    yield record, host


@contextmanager
def _explained(folder: str) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise SetupError(escape_controls(f"Cannot use the record of changes to {folder}: {error}.")) from None


def _start_afresh(record: Record) -> None:
    """Keep the next sandbox from going on with what this one left staged or stashed."""
    record.finish()
    for place in storage.copies_of(record.origin.folder):
        (place / "start-afresh").touch()


def _filter(record: Record, host: Tree, included: dict[str, list[str]]) -> Filter:
    """Return the filter for the folder as it is now. More may govern sandboxes than did when this one ran."""
    protection, origin = Protection(), record.origin
    with suppress(EgressError):
        protection = learn_protection(None, Deployment.find(), origin.name)
    screen = Screen(SharedFolder(host.root, "", Mode.REVIEW), protection, Protection)
    found = screen.scan()
    origin.governing = sorted({*origin.governing, *screen.governing})
    checkouts = [checkout for tree in found.trees if (checkout := Checkout.at(host.root / tree, host.root))]
    return Filter(
        origin, host, found.links, [*checkouts, *git.checkouts_around(host.root)], included.get(origin.folder, ())
    )


def _located(names: StrPath | Sequence[StrPath], waiting: Sequence[Change]) -> dict[str, list[str]]:
    """Return, by folder, the paths that these names mean. A name starts from here, or else from a folder's top."""
    found: dict[str, list[str]] = {}
    for name in listed(names):
        readings = ((start, each) for start in (".", None) for each in waiting)
        for start, each in readings:
            place = Path(os.path.normpath(Path(os.path.realpath(start or each.folder), name)))
            path = "/".join(place.relative_to(each.folder).parts) if place.is_relative_to(each.folder) else None
            if path is not None and (is_within(each.path, path) or (each.held and is_within(path, each.held))):
                found.setdefault(each.folder, []).append(path)
                break
        else:
            raise SetupError(
                f"Nothing waits at {escape_controls(name)}. `egressgate changes show --stat` lists what does."
            )
    return found


def _leads_to(change: records.Change, path: str) -> bool:
    return is_within(change.path, path) or (change.is_of_a_folder and is_within(path, change.path))


def _public(record: Record, history: History, change: records.Change) -> Change:
    is_file, is_waiting = change.kind == Kind.FILE, change.state == State.WAITING
    action = "deleted" if not change.after else "added" if not change.before else "changed"
    kept = str(record.slot_path(change)) if is_file and record.slot(change).status() else None
    is_parked = is_waiting and change.why and change.after and change.kind in (Kind.REF, Kind.HEAD)
    return Change(
        folder=record.origin.folder,
        kind="folder" if change.is_of_a_folder else change.kind,
        path=change.path,
        ref={Kind.REF: change.name, Kind.HEAD: change.after}.get(Kind(change.kind)),
        action=REWRITTEN if change.why == REWRITTEN else action,
        state=change.state,
        why=None if change.why == REWRITTEN else change.why or (Reason.REVIEW.value if is_waiting else None),
        held=change.held or None,
        commits=change.commits,
        kept=history.waits_at(change) if is_parked and (change.kind == Kind.REF or "/" not in change.after) else kept,
    )


def describe(change: Change) -> str:
    """Return a change to a repository in a few words."""
    name, where = short(change.ref or "")[:60], f" in {change.path}" * bool(change.path)
    if change.kind == Kind.REPOSITORY:
        return f"the {'removal of the' if change.action == 'deleted' else 'new'} repository {change.path or '.'}"
    if change.kind == Kind.HEAD:
        return f"a switch to {name if '/' in (change.ref or '') else name[:12]}{where}"
    commits = f"{plural(change.commits, 'commit')} on " * bool(change.commits)
    how = {"added": "the new ", "deleted": "the deletion of ", REWRITTEN: "the rewritten "}.get(change.action, "")
    return f"{commits}{how}{'tag' if name.startswith('tags/') else 'branch'} {name.removeprefix('tags/')}{where}"


def counts(changes: Iterable[Change]) -> str:
    """Return how many files were added, changed and deleted, and what was done to repositories."""
    changes = [*changes]
    files = Counter(each.action for each in changes if each.kind == Kind.FILE)
    parts = [f"{plural(files[action], 'file')} {action}" for action in ("added", "changed", "deleted") if files[action]]
    folders = sum(each.kind == "folder" for each in changes)
    others = [describe(each) for each in changes if each.kind in _GIT]
    return ", ".join([*parts, *_few(others)]) or (plural(folders, "empty folder") if folders else "")


def _few(items: Sequence[str]) -> list[str]:
    return [*items[:_MAX_LISTED], *[f"and {len(items) - _MAX_LISTED:,} more"] * (len(items) > _MAX_LISTED)]


def _summary(name: str, changes: Sequence[Change]) -> Iterator[str]:
    waiting = [each for each in changes if each.state == State.WAITING]
    if applied := counts(each for each in changes if each.state == State.APPLIED):
        yield f"applied: {applied}."
    if unreviewed := counts(each for each in waiting if each.why == Reason.REVIEW):
        yield f"waiting for review: {unreviewed}."
    held = sorted({f"{each.held} ({each.why})" for each in waiting if each.held})
    if held:
        yield f"held back: {', '.join(_few(held))}."
    rest = [each for each in waiting if each.why != Reason.REVIEW]
    lines = [f"{each.path} ({each.why})" for each in rest if not each.held and each.kind not in _GIT]
    if lines:
        yield f"waiting: {', '.join(_few(lines))}."
    for each in [each for each in rest if each.kind in _GIT][:_MAX_LISTED]:
        why = f"it has {each.held}" if each.held else each.why
        yield f"waiting: {describe(each)}, because {why}.{f' See {each.kept}.' * bool(each.kept)}"
    if applied or waiting:
        include = " [--include PATH]" * bool(held or lines)
        commands = [f"show {name}", *[f"apply {name}{include}"] * bool(waiting), *[f"undo {name}"] * bool(applied)]
        yield from (f"  egressgate changes {command}" for command in commands)


def _diff(record: Record, host: Tree, stat: bool, names_folder: bool) -> Iterator[str]:
    history, where = History(record, host), f" in {record.origin.folder}" * names_folder
    parts: dict[str, list[records.Change]] = {f"Applied{where}": record.find(State.APPLIED)}
    for change in sorted(record.find(State.WAITING), key=lambda each: (each.why != Reason.REVIEW, each.why)):
        why = f": {change.why}" * bool(change.why and change.why != Reason.REVIEW)
        parts.setdefault(f"{'Held back' if change.held else 'Waiting'}{where}{why}", []).append(change)
    for heading, changes in parts.items():
        lines = []
        for change in (each for each in changes if each.kind != Kind.FILE):
            public = _public(record, history, change)
            notes = f", which has {change.held}" * bool(change.held) + f" ({public.kept})" * bool(public.kept)
            lines += [f"# {describe(public)}{notes}", *(f"#   {line}" for line in history.commits_of(change))]
        entries = [each for each in changes if each.kind == Kind.FILE and not each.is_of_a_folder]
        lines += _file_diff(record, host, entries, stat) if entries else []
        yield from [f"# {heading}", *lines] if lines else ()


def _file_diff(record: Record, host: Tree, changes: Sequence[records.Change], stat: bool) -> list[str]:
    """Return git's diff of two scratch folders, which have the versions before and after."""
    with tempfile.TemporaryDirectory(dir=record.place) as scratch, Tree(Path(scratch)) as sides:
        for side in "ab":
            sides.folder(side, make=True)
        for change in changes:
            folder, slot = ("a", "b") if change.state == State.WAITING else ("b", "a")
            for side, entry in ((slot, record.slot(change)), (folder, host.find(change.path))):
                with suppress(OSError):
                    if entry and stamp_of(entry.status()):
                        entry.copy_to(sides.entry(f"{side}/{change.path}", make=True), None)
        form = ("--numstat", "-z") if stat else ("--no-prefix",)
        words = ("diff", "--no-index", "--no-ext-diff", "--no-textconv", "--no-color", "--no-renames", *form, "a", "b")
        text = git.run(None, *words, statuses=(0, 1), cwd=Path(scratch), GIT_WORK_TREE="")
    if not stat:
        return text.split("\n")[:-1]
    lines = []
    for numbers, old, new in batched(text.split("\0")[:-1], 3):
        more, fewer = numbers.split()
        action = "added" if old == os.devnull else "deleted" if new == os.devnull else "changed"
        path = (old if new == os.devnull else new).partition("/")[2]
        lines.append(f"{action:8} {path}  {'binary' if more == '-' else f'+{more} -{fewer}'}")
    return lines
