"""`audit tail` and `audit verify`."""

import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from egressgate.cli.logs import given_logs
from egressgate.cli.options import (
    AuditKeyFile,
    Json,
    OnlyAgent,
    OnlyReason,
    Since,
    parsed,
    read_settings,
    takes,
)
from egressgate.cli.output import say, say_json
from egressgate.cli.records import describe
from egressgate.cli.report import report
from egressgate.proxy.audit.chain import read_key
from egressgate.proxy.audit.tail import Filter, parse_since, tail_together
from egressgate.proxy.audit.verify import Report, verify_log
from egressgate.proxy.common.text import plural
from egressgate.proxy.policy.decision import Verdict

app = typer.Typer(help="Read and check the audit log.", no_args_is_help=True)
app.command()(report)

_DEFAULT_LINES = 20


@app.command()
@takes(given_logs)
def tail(
    logs: list[Path],
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing records as they come.")] = False,
    lines: Annotated[
        int | None,
        typer.Option("--lines", "-n", min=0, metavar="N", help="How many. Default: 20, or all --since."),
    ] = None,
    agent: OnlyAgent = None,
    reason: OnlyReason = None,
    verdict: Annotated[Verdict | None, typer.Option(help="Only decisions with this verdict.")] = None,
    since: Since = None,
    as_json: Json = False,
) -> None:
    """Show the latest records of one log or several, oldest first."""
    wanted = Filter(agent, reason, verdict, parsed("--since", parse_since, since) or "")
    count = _DEFAULT_LINES if lines is None and not since else lines
    skipped = Counter[str]()
    with suppress(KeyboardInterrupt):
        for record in tail_together(logs, wanted, count, follow=follow, on_foreign=lambda: skipped.update(["lines"])):
            say_json(record) if as_json else say(*describe(record))
    if skipped:
        print(
            f"Skipped {plural(skipped.total(), 'line')} with no record; `audit verify` says where.",
            file=sys.stderr,
        )


@app.command()
@takes(given_logs)
def verify(
    logs: list[Path],
    audit_key_file: AuditKeyFile = None,
    partial: Annotated[bool, typer.Option("--partial", help="The records may start in mid-chain.")] = False,
    instance: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this replica's chain, in a file that holds several.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check the chain of each log and its rotated files, and name the first edited, missing or reordered record."""
    key = read_key(read_settings(audit_key_file=audit_key_file).audit_key_file)
    results = {log: verify_log(log, key, partial=partial, instance=instance) for log in logs}
    for log, result in results.items():
        if as_json:
            say_json({"ok": result.fault is None, **msgspec.to_builtins(result), "log": str(log)})
        else:
            _describe(result, f"{log}: " * (len(logs) > 1))
    raise typer.Exit(any(result.fault for result in results.values()))


def _describe(result: Report, label: str) -> None:
    if fault := result.fault:
        say(("BROKEN ", "bold red"), f"{fault.file}:{fault.line}: {fault.message}.")
        return
    span = f", {result.first_seq} to {result.last_seq}," if result.records else ""
    say(("OK ", "green"), f"{label}{plural(result.records, 'record')}{span} in {plural(result.files, 'file')}.")
    if result.last_seal:
        say(("The last seal is ", "dim"), result.last_seal)
    if result.unfinished:
        say(("The last line is unfinished: it is being written, or a crash cut it short.", "yellow"))
