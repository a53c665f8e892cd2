"""`backup` and `restore`: copying the state folder while the proxy runs, and putting such a copy back."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from egressgate.cli import options
from egressgate.cli.output import say
from egressgate.proxy.common.state import StateDir
from egressgate.proxy.common.text import plural
from egressgate.proxy.server import backup as restoring
from egressgate.proxy.server.backup import back_up
from egressgate.proxy.server.state_folder import open_state, open_trusted_state


def backup(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new folder.")], state_dir: options.StateFolder = None
) -> None:
    """Copy the state folder, with its store and its audit log, while the proxy runs or not."""
    state = open_state(options.read_settings(state_dir=state_dir))
    back_up(state, folder)
    say(("OK ", "green"), f"{folder} holds keys, so keep it private.")
    say(f"To restore it, stop the proxy and run: egressgate restore {shlex.quote(str(folder))}")
    if running := state.runtime_info():
        if running.audit_log:
            say(("Not in it: ", "yellow"), f"the audit log, which is at {running.audit_log}.")
        if running.shared_store:
            say(("Not in it: ", "yellow"), "tokens, halts, approvals and budgets, which are in Redis.")


def restore(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder that `backup` made.")],
    state_dir: options.StateFolder = None,
    audit_log: options.AuditLogFile = None,
) -> None:
    """Restore a backup, and carry over the revocations and halts that were made since. Stop the proxy first."""
    settings = options.read_settings(state_dir=state_dir, audit_log=audit_log)
    state = open_trusted_state(settings)
    last_run = state.runtime_info()
    log = settings.audit_log or (Path(last_run.audit_log) if last_run and last_run.audit_log else None)
    done = restoring.restore(StateDir(folder), state, log)
    say(("OK ", "green"), f"Restored {folder} to {state.path}.")
    _describe_store(done)
    if done.files:
        say(f"Put back: {', '.join(done.files)}.")
    if done.kept_keys:
        names = ", ".join(done.kept_keys)
        say(f"Kept, because they were replaced after the backup: {names}. For an old one, copy it from {folder}.")
    if done.log_continues:
        say("The audit log goes on, with every record since the backup.")
    if done.replaced:
        say(f"The files that were replaced are in {done.replaced}. Delete it once you no longer need them.")


def _describe_store(done: restoring.Restored) -> None:
    if not (carried := done.carried):
        say("The backup has no store, so none was restored. What replicas keep in Redis is not touched.")
        return
    if what := ", ".join(plural(count, noun) for noun, count in sorted(carried.counts.items())):
        say(f"Carried over: {what}.")
    elif done.had_later_store:
        say("Nothing has closed access since the backup.")
    if not done.had_later_store:
        found = "only what the audit log holds" if done.could_read_log else "with no audit log either, nothing"
        say(
            ("Check: ", "yellow"),
            f"the store that the backup was made from is lost or damaged, so {found} was carried over from it. "
            "Repeat any revocation or halt that is missing.",
        )
    for halted in carried.halts_back:
        say(("Halted again: ", "yellow"), f"{halted}, as in the backup. To end it: {halted.lift_command}")
