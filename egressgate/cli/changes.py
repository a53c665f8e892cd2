"""`changes`: seeing what sandboxes did to this folder, and applying, discarding or undoing it."""

import json
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from egressgate.cli import options
from egressgate.netpolicy.sandbox.changes import Change, Changes, counts, describe
from egressgate.proxy.common.text import escape_controls
from egressgate.proxy.common.units import format_time

app = typer.Typer(help="What sandboxes changed in this folder.", no_args_is_help=True)

Name = Annotated[str | None, typer.Argument(metavar="[NAME]", help="The sandbox. Default: the latest.")]
Folder = Annotated[Path, typer.Option("--folder", metavar="DIR", help="The shared folder, if you are not in it.")]
_HERE = Path()


@app.command("list")
def list_(folder: Folder = _HERE, as_json: options.Json = False) -> None:
    """List the sandboxes of this folder that changed something, the latest first, and what waits."""
    every = Changes.list(folder)
    if as_json:
        print(json.dumps({"sandboxes": [_heading(changes) for changes in every]}, indent=2))
        return
    for changes in every:
        parts = (
            f"{state}: {text}" for state in ("applied", "waiting", "undone") if (text := counts(_in(changes, state)))
        )
        print(escape_controls(f"{changes.name}  {format_time(changes.started)}  {'; '.join(parts)}"))
    if not every:
        print("No sandbox has changed this folder.")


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
        print(
            json.dumps(
                _heading(changes) | {"changes": [msgspec.structs.asdict(each) for each in changes.entries()]}, indent=2
            )
        )
    else:
        print(changes.diff(stat=stat) or f"All that {changes.name} changed has been undone.\n", end="")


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
    if not _in(changes, "waiting"):
        print(f"Nothing of {changes.name} waits.")
        return
    changes.apply(only=only or (), include=include or ())
    print("\n".join(changes.summary()) or "The folder already had it all.")


@app.command()
def discard(name: Name = None, folder: Folder = _HERE) -> None:
    """Drop what waits. What was applied stays."""
    changes = Changes.find(name, folder)
    dropped = counts(_in(changes, "waiting"))
    changes.discard()
    print(escape_controls(f"Discarded: {dropped}." if dropped else f"Nothing of {changes.name} waits."))


@app.command()
def undo(name: Name = None, folder: Folder = _HERE) -> None:
    """Take back what was applied, but for what you have changed since."""
    changes = Changes.find(name, folder)
    earlier = _in(changes, "undone")
    staying = changes.undo()
    undone = counts(set(_in(changes, "undone")).difference(earlier))
    print(escape_controls(f"Undone: {undone}." if undone else f"Nothing of {changes.name} was undone."))
    for each in staying:
        earlier_version = f" Its earlier version is {each.kept}." * bool(each.kept)
        what = each.path if each.kind == "file" else describe(each)
        print(escape_controls(f"Left as it is: {what}, because {each.why}.{earlier_version}"))


def _in(changes: Changes, state: str) -> list[Change]:
    return [each for each in changes.entries() if each.state == state]


def _heading(changes: Changes) -> dict[str, object]:
    numbers = {state: len(_in(changes, state)) for state in ("applied", "waiting", "undone")}
    return {"name": changes.name, "started": format_time(changes.started), "folders": changes.folders, **numbers}
