"""Finding audit logs, choosing records and reading them, for the commands that do."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Annotated

import typer
from msgspec import Struct
from msgspec.structs import replace
from rich.console import Console
from rich.progress import Progress

from egressgate.cli.options import AuditLogFile, StateFolder, read_settings, takes
from egressgate.cli.teams import note
from egressgate.proxy.audit.attempts import Entries, Entry
from egressgate.proxy.audit.filter import BadFilter, RecordFilter, parse_filter
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.policy.decision import Reason, Verdict
from egressgate.proxy.policy.teams import Team
from egressgate.proxy.server.state_folder import is_trusted, open_state

Logs = Annotated[
    list[str] | None, typer.Argument(metavar="[LOG]...", help="Default: the log of the proxy that runs here.")
]


def _option(metavar: str, help: str) -> object:
    return typer.Option(metavar=metavar, help=help, rich_help_panel="Filters")


Since = Annotated[str | None, _option("TIME", "From this time on, such as 15m, 2027-03-31 or 2027-03-31T18:00Z.")]
Until = Annotated[str | None, _option("TIME", "Before this time.")]
Agent = Annotated[str | None, _option("PATTERN", "Of these agents, such as ci-7 or 'ci-*'.")]
TeamName = Annotated[str | None, _option("NAME", "Of this team's agents.")]


def given_filter(
    since: Since = None,
    until: Until = None,
    agent: Agent = None,
    principal: Annotated[str | None, _option("NAME", "Of the agents that act for this person.")] = None,
    team: TeamName = None,
    host: Annotated[str | None, _option("PATTERN", "About these hosts: a name, '*.name', .name or a range.")] = None,
    rule: Annotated[str | None, _option("ID", "Under this rule.")] = None,
    verdict: Annotated[Verdict | None, _option("VERDICT", "With this verdict: allow, deny, would_deny or ask.")] = None,
    reason: Annotated[Reason | None, _option("CODE", "With this reason.")] = None,
    operation: Annotated[str | None, _option("PATTERN", "With such an operation, such as 'push:*'.")] = None,
    event: Annotated[str | None, _option("NAME", "Of this kind, such as decision, close or halt.")] = None,
    client: Annotated[str | None, _option("ADDRESS", "From this address.")] = None,
) -> RecordFilter:
    """Make a filter of the options. A command gets them all with `@takes(given_filter)`."""
    try:
        return parse_filter(locals())
    except BadFilter as error:
        raise SetupError(f"Bad value for --{error.name}: {error}.") from None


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


class LogSearch(Struct, frozen=True):
    logs: list[Path]
    wanted: RecordFilter


@takes(given_filter)
def given_search(
    wanted: RecordFilter, logs: Logs = None, state_dir: StateFolder = None, audit_log: AuditLogFile = None
) -> LogSearch:
    return LogSearch(given_logs(logs, state_dir, audit_log), wanted)


@contextmanager
def reading(logs: Sequence[Path]) -> Iterator[Entries]:
    """Read the logs, with a progress bar on a terminal. Afterwards, say how many lines were skipped."""
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress:
        bar = progress.add_task("Reading the log")
        yield (entries := Entries(logs, lambda done, total: progress.update(bar, completed=done, total=total)))
    if entries.warning:
        print(entries.warning, file=sys.stderr)


@contextmanager
def attempts_in(
    logs: Sequence[Path], wanted: RecordFilter, teams: Sequence[Team], *, every_finding: bool = False
) -> Iterator[Iterator[Entry]]:
    """Read the wanted attempts. With `teams`, read only their agents', whichever team each was in at the time."""
    if teams:
        wanted = replace(wanted, reach=tuple(pattern for team in teams for pattern in team.agents))
    with reading(logs) as entries:
        attempts = entries.attempts(wanted, every_finding=every_finding)
        first = list(islice(attempts, 1))
        yield chain(first, attempts)
    if not first and wanted != RecordFilter():
        note("No recorded attempt matches those options. Case counts in the names of agents.")
