"""`changes`: seeing what sandboxes did to this folder, and applying, discarding or undoing it."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from egressgate.cli import options
from egressgate.cli.output import say, say_json
from egressgate.netpolicy.sandbox.change_report import Change, apply_command, counts, describe, in_state, what_waits
from egressgate.netpolicy.sandbox.changes import Changes
from egressgate.netpolicy.sandbox.workspace.record import ChangeState
from egressgate.proxy.common.units import format_time

app = typer.Typer(help="What sandboxes changed in this folder.", no_args_is_help=True)

Name = Annotated[str | None, typer.Argument(metavar="[NAME]", help="The sandbox. Default: the latest.")]
Folder = Annotated[Path, typer.Option("--folder", metavar="DIR", help="The shared folder, if you are not in it.")]
_HERE = Path()
_STATES = (ChangeState.APPLIED, ChangeState.WAITING, ChangeState.UNDONE)
_MOST_LISTED = 20


@app.command("list")
def list_(folder: Folder = _HERE, as_json: options.Json = False) -> None:
    """List the sandboxes of this folder that changed something, the latest first, and what waits."""
    every = Changes.list(folder)
    if as_json:
        say_json({"sandboxes": [_heading(changes, changes.entries()) for changes in every]})
        return
    for changes in every:
        say((changes.name, "bold"), f", started {format_time(changes.started)}")
        entries = changes.entries()
        for state in _STATES:
            if text := counts(in_state(state, entries)):
                say(f"  {state}: {text}")
    if not every:
        say("No sandbox has changed this folder.")


@app.command()
def show(
    name: Name = None,
    stat: Annotated[bool, typer.Option("--stat", help="List the files, and not their lines.")] = False,
    folder: Folder = _HERE,
    as_json: options.Json = False,
) -> None:
    """Show what a sandbox changed, as a diff: first what was applied, and then what waits."""
    changes = Changes.find(name, folder)
    if as_json:
        entries = changes.entries()
        say_json(_heading(changes, entries) | {"changes": [msgspec.structs.asdict(each) for each in entries]})
    else:
        print(changes.diff(stat=stat) or f"All that {changes.name} changed has been undone or discarded.\n", end="")


@app.command()
def apply(
    name: Name = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="Apply no other files, and no commits.")
    ] = None,
    include: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="Apply this too, though it is held back or in conflict.")
    ] = None,
    folder: Folder = _HERE,
) -> None:
    """Apply what waits. What it replaces is kept for `undo`."""
    changes = Changes.find(name, folder)
    if not (waiting := in_state(ChangeState.WAITING, changes.entries())):
        say(f"Nothing of {changes.name} waits.")
        return
    staying = changes.apply(only=only or (), include=include or ())
    applied = counts(_less(waiting, staying))
    say(f"Applied: {applied}." if applied else "Nothing was applied.")
    for line in what_waits(staying):
        say(line[0].upper(), line[1:])
    if staying:
        say(f"  {apply_command(changes.name, staying)}")


@app.command()
def discard(name: Name = None, folder: Folder = _HERE) -> None:
    """Drop what waits. What was applied stays."""
    changes = Changes.find(name, folder)
    dropped = counts(in_state(ChangeState.WAITING, changes.entries()))
    changes.discard()
    say(f"Discarded: {dropped}." if dropped else f"Nothing of {changes.name} waits.")


@app.command()
def undo(name: Name = None, folder: Folder = _HERE) -> None:
    """Take back what was applied, but for what you have changed since."""
    changes = Changes.find(name, folder)
    applied = in_state(ChangeState.APPLIED, changes.entries())
    staying = changes.undo()
    undone = counts(_less(applied, in_state(ChangeState.APPLIED, changes.entries())))
    say(f"Undone: {undone}." if undone else f"Nothing of {changes.name} was undone.")
    for each in staying[:_MOST_LISTED]:
        earlier = f" Its earlier version is {each.kept}" if each.kept else ""
        say(f"Left as it is: {describe(each)}, because {each.why}.{earlier}")
    if rest := len(staying[_MOST_LISTED:]):
        say(f"And {rest:,} more. `egressgate changes show {changes.name} --json` lists them all.")


def _less(before: Sequence[Change], after: Sequence[Change]) -> list[Change]:
    """Return the changes that have gone from a list. Those that stay may have got another reason meanwhile."""
    staying, gone = Counter((each.folder, each.path, each.ref) for each in after), []
    for each in before:
        staying[each.folder, each.path, each.ref] -= 1
        if staying[each.folder, each.path, each.ref] < 0:
            gone.append(each)
    return gone


def _heading(changes: Changes, entries: Sequence[Change]) -> dict[str, object]:
    numbers = {state.value: len(in_state(state, entries)) for state in _STATES}
    return {"name": changes.name, "started": format_time(changes.started), "folders": changes.folders, **numbers}
