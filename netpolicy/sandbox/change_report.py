"""A sandbox's changes as programs get them, in a few words, and as a diff in which it can hide and fake nothing."""

import re
import stat
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from egressgate.netpolicy.sandbox.workspace import git
from egressgate.netpolicy.sandbox.workspace import record as records
from egressgate.netpolicy.sandbox.workspace.entry import FolderEntry
from egressgate.netpolicy.sandbox.workspace.filter import HoldReason
from egressgate.netpolicy.sandbox.workspace.git_moves import REWRITTEN
from egressgate.netpolicy.sandbox.workspace.history import History, short
from egressgate.netpolicy.sandbox.workspace.record import ChangeKind, ChangeRecord, ChangeState
from egressgate.netpolicy.sandbox.workspace.tree import Tree
from egressgate.proxy.common.text import plural, some_of
from egressgate.proxy.common.units import format_size
from egressgate.proxy.policy.terms import MARKER

GIT_KINDS = (ChangeKind.REPOSITORY, ChangeKind.REF, ChangeKind.HEAD)

_PLAIN_NAME = re.compile(r"[\w@%+=./-]+")
_LONGEST_NAME, _MOST_REFS, _MOST_MARKED = 100, 3, 10
_LARGEST_SEARCHED = 2**22
"""A model writes no more than this into one file."""

_LARGEST_SHOWN = 2**24
_CONTROLS = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_OPTIONS = ("--no-index", "--no-prefix", "--text", "--full-index", "--no-renames", "--no-ext-diff", "--no-color")
_NUMBERED = re.compile(r"\b([ab])/(\d+)")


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


def public(record: ChangeRecord, history: History, change: records.RecordedChange) -> Change:
    why = None if change.why == REWRITTEN else change.why or None
    return Change(
        folder=record.origin.folder,
        kind="folder" if change.is_of_a_folder else change.kind,
        path=change.path,
        ref=change.name if change.kind == ChangeKind.REF else change.after if change.kind == ChangeKind.HEAD else None,
        action=action_of(change),
        state=change.state,
        why=why or (HoldReason.REVIEW.value if change.state == ChangeState.WAITING else None),
        held=change.held or None,
        commits=change.commits,
        kept=_kept(record, history, change),
    )


def action_of(change: records.RecordedChange) -> str:
    if change.why == REWRITTEN:
        return REWRITTEN
    return "deleted" if not change.after else "changed" if change.before else "added"


def _kept(record: ChangeRecord, history: History, change: records.RecordedChange) -> str | None:
    if change.kind == ChangeKind.FILE:
        return str(record.slot_path(change)) if record.slot(change).status() else None
    has_commits = change.kind == ChangeKind.REF or (
        change.kind == ChangeKind.HEAD and not change.after.startswith("refs/")
    )
    was_offered = change.state == ChangeState.WAITING and change.why and change.after
    return history.waits_at(change) if has_commits and was_offered else None


def gained_a_marker(record: ChangeRecord, host: Tree) -> list[str]:
    """Return the files in which the sandbox's version has more markers of redacted secrets than the user's."""
    paths = set()
    for change in (
        *record.find(ChangeState.APPLIED, ChangeKind.FILE),
        *record.find(ChangeState.WAITING, ChangeKind.FILE),
    ):
        with suppress(OSError):
            versions = record.slot(change), host.find(change.path)
            new, old = versions if change.state == ChangeState.WAITING else reversed(versions)
            if (count := _markers_in(new)) and count > _markers_in(old):
                paths.add(change.path)
    return sorted(paths)


def _markers_in(entry: FolderEntry | None) -> int:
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
        case ChangeKind.REPOSITORY:
            how = "the removal of the" if change.action == "deleted" else "the new"
            return f"{how} repository {_brief(change.path or '.')}"
        case ChangeKind.HEAD:
            return f"a switch to {_brief(short(ref) if ref.startswith('refs/') else ref[:12])}{where}"
        case ChangeKind.REF:
            commits = f"{plural(change.commits, 'commit')} on " if change.commits else ""
            how = {"added": "the new ", "deleted": "the deletion of ", REWRITTEN: "the rewritten "}.get(
                change.action, ""
            )
            noun = "tag" if ref.startswith("refs/tags/") else "branch"
            return f"{commits}{how}{noun} {_brief(ref.split('/', 2)[-1])}{where}"
    return _brief(change.path)


def counts(changes: Sequence[Change]) -> str:
    """Return how many files were added, changed and deleted, and what was done to repositories."""
    files = Counter(each.action for each in changes if each.kind == ChangeKind.FILE)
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
    applied, waiting = in_state(ChangeState.APPLIED, changes), in_state(ChangeState.WAITING, changes)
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
    if unreviewed := [each for each in waiting if each.why == HoldReason.REVIEW]:
        yield f"waiting for review: {counts(unreviewed)}."
    stuck = [each for each in waiting if each.why != HoldReason.REVIEW]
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
    needs_a_name = any(each.held or each.why == HoldReason.CONFLICT for each in waiting)
    return f"egressgate changes apply {name}" + (" [--include PATH]" if needs_a_name else "")


def without_plain_folders(changes: Sequence[records.RecordedChange]) -> list[records.RecordedChange]:
    """Drop the changes to folders that go without saying, because something in them changed too."""
    parents = {each.path.rpartition("/")[0] for each in changes}
    return [each for each in changes if not (each.path in parents and each.is_of_a_folder)]


def diff(record: ChangeRecord, host: Tree, *, only_counts: bool) -> Iterator[str]:
    """Yield the lines of what was applied, and then of what waits. The caller escapes their control characters.

    Git compares the files under numbers, so it sees no name and no `.gitattributes` of the sandbox's. Only our headings
    start with `#`, since every line of a file starts with a sign or a space, and every odd name is in quotes.
    """
    history, sections = History(record, host), defaultdict(list)
    for change in without_plain_folders([*record.find(ChangeState.APPLIED), *record.find(ChangeState.WAITING)]):
        sections[_heading(host, change)].append(change)
    shown = set()
    for (_, heading), changes in sorted(sections.items()):
        yield f"# {heading}"
        changes.sort(key=lambda each: each.path)
        for change in (each for each in changes if each.kind != ChangeKind.FILE):
            yield from _repository_lines(record, history, change)
        files = [each for each in changes if each.kind == ChangeKind.FILE]
        for change, patch in zip(files, _patches(record, host, files), strict=True):
            yield from [_counted(change, patch)] if only_counts else patch
            shown.add("\n".join(patch))
    # A commit may be on another branch, or the sandbox may have put its files back afterwards.
    for change in record.find(ChangeState.WAITING, ChangeKind.REF, ChangeKind.HEAD):
        if parts := [part for part in _by_file(history.patch_of(change)) if part not in shown]:
            yield f"# Also in the commits that wait: {describe(public(record, history, change))}"
            for part in parts:
                yield from part.split("\n")[: 1 if only_counts else None]
            shown.update(parts)


def _by_file(patches: str) -> list[str]:
    return [part.removesuffix("\n") for part in re.split(r"^(?=diff --git )", patches, flags=re.MULTILINE)[1:]]


def _heading(host: Tree, change: records.RecordedChange) -> tuple[int, str]:
    """Return the rank and the title of a change's section."""
    if change.state == ChangeState.WAITING:
        if change.why in ("", HoldReason.REVIEW):
            return 3, "Waiting for review"
        return (5, f"Held back: {change.why}") if change.held else (4, f"Waiting: {change.why}")
    with suppress(OSError):
        if change.kind != ChangeKind.FILE or host.version(change.path) == change.after:
            return 1, "Applied"
    return 2, "Applied, and changed again since: the later changes are shown too"


def _repository_lines(record: ChangeRecord, history: History, change: records.RecordedChange) -> Iterator[str]:
    shown = public(record, history, change)
    held = f", which has {quoted(shown.held)}" if shown.held else ""
    kept = f" (at {quoted(shown.kept)})" if shown.kept else ""
    yield f"{describe(shown)}{held}{kept}"
    yield from (f"    {commit}" for commit in history.commits_of(change))


def _counted(change: records.RecordedChange, patch: Sequence[str]) -> str:
    """Return a file's line in the short form of the diff."""
    lines = patch[next((at for at, line in enumerate(patch) if line.startswith("@@")), len(patch)) :]
    more, fewer = (sum(line.startswith(sign) for line in lines) for sign in "+-")
    note = f"+{more} -{fewer}" if patch[0].startswith("diff --git") else patch[-1]
    return f"{action_of(change):8} {quoted(change.path)}  {note}"


def _patches(record: ChangeRecord, host: Tree, changes: Sequence[records.RecordedChange]) -> list[list[str]]:
    """Return the lines of each change's patch. One that has none gets a line that says why."""
    notes: dict[int, str] = {}
    with tempfile.TemporaryDirectory(dir=record.place) as scratch, Tree(Path(scratch)) as sides:
        for side in "ab":
            sides.folder(side, make=True)
        for number, change in enumerate(changes):
            try:
                if note := _lay_out(record, host, change, sides, number):
                    notes[number] = note
            except OSError as error:
                notes[number] = f"cannot be read: {error.strerror}"
        text = git.run(None, "diff", *_OPTIONS, "a", "b", statuses=(0, 1), cwd=Path(scratch), GIT_WORK_TREE="")
    patches: list[list[str]] = [[] for _ in changes]
    for part in _by_file(text):
        header, mark, lines = part.partition("\n@@")
        number = int(_NUMBERED.findall(header)[0][1])
        patches[number] += f"{_named(header, changes[number].path)}{mark}{lines}".split("\n")
    for number, change in enumerate(changes):
        if number in notes or not patches[number]:
            note = notes.get(number, "the same as in your folder")
            patches[number] = [f"{action_of(change)} {quoted(change.path)}", f"({note})"]
    return patches


def _named(header: str, path: str) -> str:
    header = "diff --git a/0 b/0\n" + header.partition("\n")[2]  # For a file that one side lacks, git repeats a name.
    return _NUMBERED.sub(lambda found: quoted(f"{found[1]}/{path}"), header)


def _lay_out(record: ChangeRecord, host: Tree, change: records.RecordedChange, sides: Tree, number: int) -> str | None:
    """Copy the versions before and after to `a/NUMBER` and `b/NUMBER`, or return why they cannot be compared."""
    if change.is_of_a_folder:
        return "a folder"
    pair = host.find(change.path), record.slot(change)
    for side, entry in zip("ab" if change.state == ChangeState.WAITING else "ba", pair, strict=True):
        if not (entry and (status := entry.status())) or stat.S_ISDIR(status.st_mode):
            continue
        if status.st_size > _LARGEST_SHOWN:
            return f"too large to show, at {format_size(status.st_size)}"
        if _is_binary(entry):
            return "binary, so not shown"
        entry.copy_to(sides.entry(f"{side}/{number}"), None)
    return None


def _is_binary(entry: FolderEntry) -> bool:
    """For git one NUL is enough, so a comment with one would hide a whole script."""
    start = entry.read(8000)
    return len(_CONTROLS.findall(start)) > max(len(start) // 20, 2)
