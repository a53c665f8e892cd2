"""A sandbox's changes as programs get them, and in a few words for a person. The sandbox chose every name in them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from msgspec import Struct

from egressgate.netpolicy.sandbox.workspace import record as records
from egressgate.netpolicy.sandbox.workspace.filter import Reason
from egressgate.netpolicy.sandbox.workspace.git_moves import REWRITTEN
from egressgate.netpolicy.sandbox.workspace.history import History, short
from egressgate.netpolicy.sandbox.workspace.mounts import some_of
from egressgate.netpolicy.sandbox.workspace.record import Kind, Record, State
from egressgate.netpolicy.sandbox.workspace.tree import Entry, Tree
from egressgate.proxy.common.text import plural
from egressgate.proxy.policy.scanning import MARKER

GIT_KINDS = (Kind.REPOSITORY, Kind.REF, Kind.HEAD)

_PLAIN_NAME = re.compile(r"[\w@%+=./-]+")
_LONGEST_NAME, _MOST_REFS, _MOST_MARKED = 100, 3, 10
_LARGEST_SEARCHED = 2**22
"""A model writes no more than this into one file."""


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


def public(record: Record, history: History, change: records.Change) -> Change:
    why = None if change.why == REWRITTEN else change.why or None
    return Change(
        folder=record.origin.folder,
        kind="folder" if change.is_of_a_folder else change.kind,
        path=change.path,
        ref=change.name if change.kind == Kind.REF else change.after if change.kind == Kind.HEAD else None,
        action=action_of(change),
        state=change.state,
        why=why or (Reason.REVIEW.value if change.state == State.WAITING else None),
        held=change.held or None,
        commits=change.commits,
        kept=_kept(record, history, change),
    )


def action_of(change: records.Change) -> str:
    if change.why == REWRITTEN:
        return REWRITTEN
    return "deleted" if not change.after else "changed" if change.before else "added"


def _kept(record: Record, history: History, change: records.Change) -> str | None:
    if change.kind == Kind.FILE:
        return str(record.slot_path(change)) if record.slot(change).status() else None
    has_commits = change.kind == Kind.REF or (change.kind == Kind.HEAD and not change.after.startswith("refs/"))
    was_offered = change.state == State.WAITING and change.why and change.after
    return history.waits_at(change) if has_commits and was_offered else None


def gained_a_marker(record: Record, host: Tree) -> list[str]:
    """Return the files in which the sandbox's version has more markers of redacted secrets than the user's."""
    paths = set()
    for change in (*record.find(State.APPLIED, Kind.FILE), *record.find(State.WAITING, Kind.FILE)):
        with suppress(OSError):
            versions = record.slot(change), host.find(change.path)
            new, old = versions if change.state == State.WAITING else reversed(versions)
            if (count := _markers_in(new)) and count > _markers_in(old):
                paths.add(change.path)
    return sorted(paths)


def _markers_in(entry: Entry | None) -> int:
    return entry.read(_LARGEST_SEARCHED).count(MARKER) if entry else 0


def quoted(name: str) -> str:
    """Return a name as it is if it is plain, and otherwise in quotes, so that it cannot pass for our own words."""
    return name if _PLAIN_NAME.fullmatch(name) else repr(name)


def _brief(name: str) -> str:
    half = _LONGEST_NAME // 2
    return quoted(name if len(name) <= _LONGEST_NAME else f"{name[:half]}...{name[-half:]}")


def describe(change: Change) -> str:
    """Return what a change is to, in a few words."""
    ref, where = change.ref or "", f" in {_brief(change.path)}" if change.path else ""
    match change.kind:
        case Kind.REPOSITORY:
            how = "the removal of the" if change.action == "deleted" else "the new"
            return f"{how} repository {_brief(change.path or '.')}"
        case Kind.HEAD:
            return f"a switch to {_brief(short(ref) if ref.startswith('refs/') else ref[:12])}{where}"
        case Kind.REF:
            commits = f"{plural(change.commits, 'commit')} on " if change.commits else ""
            how = {"added": "the new ", "deleted": "the deletion of ", REWRITTEN: "the rewritten "}.get(
                change.action, ""
            )
            noun = "tag" if ref.startswith("refs/tags/") else "branch"
            return f"{commits}{how}{noun} {_brief(ref.split('/', 2)[-1])}{where}"
    return _brief(change.path)


def counts(changes: Sequence[Change]) -> str:
    """Return how many files were added, changed and deleted, and what was done to repositories."""
    files = Counter(each.action for each in changes if each.kind == Kind.FILE)
    parts = [f"{plural(files[action], 'file')} {action}" for action in ("added", "changed", "deleted") if files[action]]
    if in_git := some_of(describe(each) for each in changes if each.kind in GIT_KINDS):
        parts.append(in_git)
    return ", ".join(parts) or (plural(len(changes), "empty folder") if changes else "")


def in_state(state: str, changes: Iterable[Change]) -> list[Change]:
    return [each for each in changes if each.state == state]


def summary(name: str, changes: Sequence[Change], marked: Sequence[str]) -> Iterator[str]:
    """Yield a few lines on what was applied and what waits, and then the commands that act on that.

    `marked` has the files that gained the marker of `scan: redact`.
    """
    applied, waiting = in_state(State.APPLIED, changes), in_state(State.WAITING, changes)
    if applied:
        yield f"applied: {counts(applied)}."
    yield from what_waits(waiting)
    for path in marked[:_MOST_MARKED]:
        yield f"check {_brief(path)}: it gained the marker of a redacted secret, which may have replaced the real one."
    if rest := len(marked[_MOST_MARKED:]):
        yield f"check {plural(rest, 'more file')} for {MARKER.decode()}."
    if applied or waiting:
        yield f"  egressgate changes show {name}"
    if waiting:
        yield f"  {apply_command(name, waiting)}"
    if applied:
        yield f"  egressgate changes undo {name}"


def what_waits(waiting: Sequence[Change]) -> Iterator[str]:
    if unreviewed := [each for each in waiting if each.why == Reason.REVIEW]:
        yield f"waiting for review: {counts(unreviewed)}."
    stuck = [each for each in waiting if each.why != Reason.REVIEW]
    if held := sorted({(each.held, each.why) for each in stuck if each.held}):
        yield f"held back: {some_of(f'{_brief(path)} ({why})' for path, why in held)}."
    if files := [each for each in stuck if not each.held and each.kind not in GIT_KINDS]:
        yield f"waiting: {some_of(f'{describe(each)} ({each.why})' for each in files)}."
    in_git = [each for each in stuck if each.kind in GIT_KINDS]
    for each in in_git[:_MOST_REFS]:
        why = f"it has {_brief(each.held)}" if each.held else each.why
        yield f"waiting: {describe(each)}, because {why}." + (f" See {_brief(each.kept)}." if each.kept else "")
    if rest := len(in_git[_MOST_REFS:]):
        yield f"waiting: {plural(rest, 'more change')} to repositories."


def apply_command(name: str, waiting: Iterable[Change]) -> str:
    needs_a_name = any(each.held or each.why == Reason.CONFLICT for each in waiting)
    return f"egressgate changes apply {name}" + (" [--include PATH]" if needs_a_name else "")
