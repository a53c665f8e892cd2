"""`backup`: a copy of the state folder that is safe to make while the proxy runs."""

from pathlib import Path
from typing import Annotated

import typer

from egressgate.cli import options
from egressgate.cli.output import say
from egressgate.proxy.server.backup import back_up
from egressgate.proxy.server.state_folder import open_state


def backup(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new folder.")], state_dir: options.StateFolder = None
) -> None:
    """Copy the state folder, with its store and its audit log, while the proxy runs or not."""
    state = open_state(options.read_settings(state_dir=state_dir))
    back_up(state, folder)
    say(("OK ", "green"), f"{folder} holds keys, so keep it private.")
    say(f"To restore it, stop the proxy and put it in the place of {state.path}.")
    if running := state.runtime_info():
        if running.audit_log:
            say(("Not in it: ", "yellow"), f"the audit log, which is at {running.audit_log}.")
        if running.shared_store:
            say(("Not in it: ", "yellow"), "tokens, halts, approvals and budgets, which are in Redis.")
