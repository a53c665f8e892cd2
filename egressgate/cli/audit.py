"""`audit tail` and `audit verify`."""

import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from egressgate.cli.options import AuditKeyFile, AuditLogFile, Json, StateFolder, parsed, read_settings
from egressgate.cli.output import say, say_json
from egressgate.cli.records import describe
from proxy.audit.chain import read_key
from proxy.audit.tail import Filter, parse_since
from proxy.audit.tail import tail as tail_log
from proxy.audit.verify import verify_log
from proxy.policy.decision import Reason, Verdict
from proxy.state import StateDir
from proxy.text import plural

app = typer.Typer(help="Read and check the audit log.", no_args_is_help=True)

_DEFAULT_LINES = 20

Log = Annotated[str | None, typer.Argument(metavar="[LOG]", help="Default: the log of the proxy that runs here.")]


@app.command()
def tail(
    log: Log = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing records as they come.")] = False,
    lines: Annotated[
        int | None,
        typer.Option("--lines", "-n", min=0, metavar="N", help="How many. Default: 20, or all --since."),
    ] = None,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Only this agent's records.")] = None,
    reason: Annotated[Reason | None, typer.Option(metavar="CODE", help="Only records with this reason.")] = None,
    verdict: Annotated[Verdict | None, typer.Option(help="Only decisions with this verdict.")] = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help="Such as 15m, 2h or 2027-03-31.")] = None,
    as_json: Json = False,
    state_dir: StateFolder = None,
    audit_log: AuditLogFile = None,
) -> None:
    """Show the latest records, oldest first."""
    wanted = Filter(agent, reason, verdict, parsed("--since", parse_since, since) or "")
    count = _DEFAULT_LINES if lines is None and not since else lines
    path, skipped = _locate(log or audit_log, state_dir), Counter[str]()
    with suppress(KeyboardInterrupt):
        for record in tail_log(path, wanted, count, follow=follow, on_foreign=lambda: skipped.update(["lines"])):
            say_json(record) if as_json else say(*describe(record))
    if skipped:
        print(
            f"Skipped {plural(skipped.total(), 'line')} with no record; `audit verify` says where.",
            file=sys.stderr,
        )


@app.command()
def verify(
    log: Log = None,
    audit_key_file: AuditKeyFile = None,
    partial: Annotated[bool, typer.Option("--partial", help="The records may start in mid-chain.")] = False,
    as_json: Json = False,
    state_dir: StateFolder = None,
    audit_log: AuditLogFile = None,
) -> None:
    """Check the chain of a log and its rotated files, and name the first edited, missing or reordered record."""
    key = read_key(read_settings(audit_key_file=audit_key_file).audit_key_file)
    report = verify_log(_locate(log or audit_log, state_dir), key, partial=partial)
    if as_json:
        say_json({"ok": report.fault is None, **msgspec.to_builtins(report)})
    elif fault := report.fault:
        say(("BROKEN ", "bold red"), f"{fault.file}:{fault.line}: {fault.message}.")
    else:
        span = f", {report.first_seq} to {report.last_seq}," if report.records else ""
        say(("OK ", "green"), f"{plural(report.records, 'record')}{span} in {plural(report.files, 'file')}.")
        if report.last_seal:
            say(("The last seal is ", "dim"), report.last_seal)
        if report.unfinished:
            say(("The last line is unfinished: it is being written, or a crash cut it short.", "yellow"))
    raise typer.Exit(0 if report.fault is None else 1)


def _locate(log: str | None, state_dir: str | None) -> Path:
    settings = read_settings(audit_log=log, state_dir=state_dir)
    if not log and (running := StateDir(settings.state_dir).whereabouts()) and running.audit_log:
        return Path(running.audit_log)
    return settings.audit_path
