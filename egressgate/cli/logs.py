"""Finding and reading audit logs, for the commands that do."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NamedTuple

import typer
from rich.console import Console
from rich.progress import Progress

from egressgate.cli.filters import given_filter
from egressgate.cli.options import AuditLogFile, StateFolder, read_settings, takes
from egressgate.proxy.audit.attempts import Entries
from egressgate.proxy.audit.filter import Filter
from egressgate.proxy.server.state_folder import is_trusted, open_state

Logs = Annotated[
    list[str] | None, typer.Argument(metavar="[LOG]...", help="Default: the log of the proxy that runs here.")
]


def locate(log: str | None, state_dir: str | None) -> Path:
    settings = read_settings(audit_log=log, state_dir=state_dir)
    if log:
        return settings.audit_path
    running = open_state(settings).runtime_info()
    if running and running.audit_log and is_trusted(settings):
        return Path(running.audit_log)
    return settings.audit_path


def given_logs(logs: Logs = None, state_dir: StateFolder = None, audit_log: AuditLogFile = None) -> list[Path]:
    return [locate(log, state_dir) for log in logs] if logs else [locate(audit_log, state_dir)]


class Search(NamedTuple):
    logs: list[Path]
    wanted: Filter


@takes(given_filter)
def given_search(
    wanted: Filter, logs: Logs = None, state_dir: StateFolder = None, audit_log: AuditLogFile = None
) -> Search:
    return Search(given_logs(logs, state_dir, audit_log), wanted)


@contextmanager
def reading(logs: Sequence[Path]) -> Iterator[Entries]:
    """Read the logs, with a progress bar on a terminal. Afterwards, say how many lines were skipped."""
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress:
        bar = progress.add_task("Reading the log")
        yield (entries := Entries(logs, lambda done, total: progress.update(bar, completed=done, total=total)))
    if entries.warning:
        print(entries.warning, file=sys.stderr)
