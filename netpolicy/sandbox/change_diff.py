"""A sandbox's changes as a diff, in which it can neither hide a change nor write a line of its own.

Git compares the files under numbers, so it sees no name and no `.gitattributes` of the sandbox's. Only our headings
start with `#`, since every line of a file starts with a sign or a space, and every odd name is in quotes.
"""

import re
import stat
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from egressgate.netpolicy.sandbox.change_summary import action_of, describe, public, quoted
from egressgate.netpolicy.sandbox.workspace import git
from egressgate.netpolicy.sandbox.workspace.filter import Reason
from egressgate.netpolicy.sandbox.workspace.history import History
from egressgate.netpolicy.sandbox.workspace.record import Change, Kind, Record, State
from egressgate.netpolicy.sandbox.workspace.tree import Entry, Tree
from egressgate.proxy.common.units import format_size

_LARGEST_SHOWN = 2**24
_CONTROLS = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_OPTIONS = ("--no-index", "--no-prefix", "--text", "--full-index", "--no-renames", "--no-ext-diff", "--no-color")
_NUMBERED = re.compile(r"\b([ab])/(\d+)")


def without_plain_folders(changes: Sequence[Change]) -> list[Change]:
    """Drop the changes to folders that go without saying, because something in them changed too."""
    parents = {each.path.rpartition("/")[0] for each in changes}
    return [each for each in changes if not (each.path in parents and each.is_of_a_folder)]


def diff(record: Record, host: Tree, *, only_counts: bool) -> Iterator[str]:
    """Yield the lines of what was applied, and then of what waits. The caller escapes their control characters."""
    history, sections = History(record, host), defaultdict(list)
    for change in without_plain_folders([*record.find(State.APPLIED), *record.find(State.WAITING)]):
        sections[_heading(host, change)].append(change)
    shown = set()
    for (_, heading), changes in sorted(sections.items()):
        yield f"# {heading}"
        changes.sort(key=lambda each: each.path)
        for change in (each for each in changes if each.kind != Kind.FILE):
            yield from _repository_lines(record, history, change)
        files = [each for each in changes if each.kind == Kind.FILE]
        for change, patch in zip(files, _patches(record, host, files), strict=True):
            yield from [_counted(change, patch)] if only_counts else patch
            shown.add("\n".join(patch))
    # A commit may be on another branch, or the sandbox may have put its files back afterwards.
    for change in record.find(State.WAITING, Kind.REF, Kind.HEAD):
        if parts := [part for part in _by_file(history.patch_of(change)) if part not in shown]:
            yield f"# Also in the commits that wait: {describe(public(record, history, change))}"
            for part in parts:
                yield from part.split("\n")[: 1 if only_counts else None]
            shown.update(parts)


def _by_file(patches: str) -> list[str]:
    return [part.removesuffix("\n") for part in re.split(r"^(?=diff --git )", patches, flags=re.MULTILINE)[1:]]


def _heading(host: Tree, change: Change) -> tuple[int, str]:
    """Return the rank and the title of a change's section."""
    if change.state == State.WAITING:
        if change.why in ("", Reason.REVIEW):
            return 3, "Waiting for review"
        return (5, f"Held back: {change.why}") if change.held else (4, f"Waiting: {change.why}")
    with suppress(OSError):
        if change.kind != Kind.FILE or host.version(change.path) == change.after:
            return 1, "Applied"
    return 2, "Applied, and changed again since: the later changes are shown too"


def _repository_lines(record: Record, history: History, change: Change) -> Iterator[str]:
    shown = public(record, history, change)
    held = f", which has {quoted(shown.held)}" if shown.held else ""
    kept = f" (at {quoted(shown.kept)})" if shown.kept else ""
    yield f"{describe(shown)}{held}{kept}"
    yield from (f"    {commit}" for commit in history.commits_of(change))


def _counted(change: Change, patch: Sequence[str]) -> str:
    """Return a file's line in the short form of the diff."""
    lines = patch[next((at for at, line in enumerate(patch) if line.startswith("@@")), len(patch)) :]
    more, fewer = (sum(line.startswith(sign) for line in lines) for sign in "+-")
    note = f"+{more} -{fewer}" if patch[0].startswith("diff --git") else patch[-1]
    return f"{action_of(change):8} {quoted(change.path)}  {note}"


def _patches(record: Record, host: Tree, changes: Sequence[Change]) -> list[list[str]]:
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


def _lay_out(record: Record, host: Tree, change: Change, sides: Tree, number: int) -> str | None:
    """Copy the versions before and after to `a/NUMBER` and `b/NUMBER`, or return why they cannot be compared."""
    if change.is_of_a_folder:
        return "a folder"
    pair = host.find(change.path), record.slot(change)
    for side, entry in zip("ab" if change.state == State.WAITING else "ba", pair, strict=True):
        if not (entry and (status := entry.status())) or stat.S_ISDIR(status.st_mode):
            continue
        if status.st_size > _LARGEST_SHOWN:
            return f"too large to show, at {format_size(status.st_size)}"
        if _is_binary(entry):
            return "binary, so not shown"
        entry.copy_to(sides.entry(f"{side}/{number}"), None)
    return None


def _is_binary(entry: Entry) -> bool:
    """For git one NUL is enough, so a comment with one would hide a whole script."""
    start = entry.read(8000)
    return len(_CONTROLS.findall(start)) > max(len(start) // 20, 2)
