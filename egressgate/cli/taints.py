"""`taint`: seeing which agents and folders are tainted, and clearing them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated

import typer

from egressgate.cli import options
from egressgate.cli.options import Json, parsed, takes
from egressgate.cli.output import say, say_json, say_table
from egressgate.netpolicy.admin_client import AdminClient
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.sandbox import kept_taints
from egressgate.netpolicy.sandbox.backends.own_proxy import a_proxy, has_had_own_proxy
from egressgate.netpolicy.sandbox.homes import Home
from egressgate.netpolicy.sandbox.kept_taints import Mark, place_of
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.paths import overlap
from egressgate.proxy.common.units import format_time
from egressgate.proxy.policy.agents import matches
from egressgate.proxy.policy.taints import parse_taint_name

app = typer.Typer(help="Agents that have read something private.", no_args_is_help=True)


@app.command("list")
@takes(options.proxy)
def list_taints(deployment: Deployment, as_json: Json = False) -> None:
    """Show each tainted agent, and each of your folders and homes that would taint a sandbox."""
    with _api(deployment) as api:
        taints = api.get("taints")["taints"]
    folders = [_describe(mark) for mark in kept_taints.load_marks() if not mark.waits_for]
    if as_json:
        return say_json({"taints": taints, "folders": folders})
    say_table(("agent", "name", "team", "since", "cause"), taints, "No agent is tainted.")
    if folders:
        print()
        say_table(("folder", "name", "agent", "since"), folders, "")
    return None


@app.command()
@takes(options.proxy)
def clear(
    deployment: Deployment,
    agent: Annotated[
        str | None, typer.Option(metavar="NAME", help="An agent or a pattern, with the folders that it tainted.")
    ] = None,
    folder: Annotated[Path | None, typer.Option(metavar="DIR", help="This folder, whoever tainted it.")] = None,
    home: Annotated[str | None, typer.Option(metavar="NAME", help="This lasting home, whoever tainted it.")] = None,
    taint: Annotated[str | None, typer.Option(metavar="NAME", help="Only this taint.")] = None,
) -> None:
    """Open again what a taint has closed. First make sure that nothing private is left. Exit 1 if there is none."""
    places = [place_of(each) for each in (folder, home and Home(home).folder) if each]
    if not (agent or places):
        raise SetupError("Name what to clear, with --agent, --folder or --home. `egressgate taint list` shows them.")
    name = parsed("--taint", parse_taint_name, taint)
    with _api(deployment, places) as api:
        marks = [
            mark
            for mark in kept_taints.load_marks()
            if name in (None, mark.taint.name) and (overlap([mark.place], places) or matches(mark.agent, agent or ""))
        ]
        kept = [{"agent": mark.agent, "taint": mark.taint.name, "folder": mark.place} for mark in marks]
        cleared = api.call("POST", "taints/clear", {"agent": agent, "taint": name, "kept": kept})["cleared"]
    kept_taints.clear_marks(marks)
    lines = [f"Cleared {each['name']} from the agent {each['agent']}." for each in cleared]
    lines += (f"Cleared {mark.taint.name} from {mark.place}" for mark in marks)
    for line in dict.fromkeys(lines) or ["There is no such taint. `egressgate taint list` shows those that there are."]:
        say(line)
    raise typer.Exit(not lines)


@contextmanager
def _api(deployment: Deployment, places: list[str] | None = None) -> Iterator[AdminClient]:
    """Taints outlast a proxy that ends with its sandboxes, so such a proxy is started for this."""
    with a_proxy(deployment) if has_had_own_proxy(deployment) else nullcontext(deployment) as running:
        kept_taints.settle_abandoned(running.admin, places or ())
        yield running.admin


def _describe(mark: Mark) -> dict[str, str]:
    return {"folder": mark.place, "name": mark.taint.name, "agent": mark.agent, "since": format_time(mark.taint.since)}
