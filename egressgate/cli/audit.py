"""The `audit` commands. `tail` and `verify` are here, and the others have files of their own."""

import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from msgspec.structs import replace

from egressgate.cli.export import export
from egressgate.cli.logs import Search, given_logs, given_search
from egressgate.cli.options import AuditKeyFile, Json, read_settings, takes
from egressgate.cli.output import say, say_json
from egressgate.cli.records import describe
from egressgate.cli.report import report
from egressgate.proxy.audit import spreadsheet
from egressgate.proxy.audit.chain import Line, read_key
from egressgate.proxy.audit.reading import tail_records
from egressgate.proxy.audit.verify import Report, verify_log
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.text import plural

app = typer.Typer(help="Search, sum up, export and check the audit log.", no_args_is_help=True)
app.command()(report)
app.command()(export)

_DEFAULT_LINES = 20


@app.command()
@takes(given_search)
def tail(
    search: Search,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing records as they come.")] = False,
    lines: Annotated[
        int | None,
        typer.Option("--lines", "-n", min=0, metavar="N", help="How many. Default: 20, or all --since."),
    ] = None,
    cursor: Annotated[
        int | None,
        typer.Option(min=1, metavar="SEQ", help="The page before the record with this `seq`, in one log."),
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
    as_json: Json = False,
) -> None:
    """Search one log or several, and show the latest records that match, oldest first."""
    logs, wanted = search.logs, replace(search.wanted, before=cursor)
    if cursor and (follow or len(logs) > 1):
        raise SetupError("--cursor pages back through one log. Leave out --follow, or page through several by --until.")
    if as_csv and as_json:
        raise SetupError("Give --csv or --json, but not both.")
    count = _DEFAULT_LINES if lines is None and not wanted.since else lines
    skipped, shown, oldest = Counter[str](), 0, None
    with suppress(KeyboardInterrupt):
        for line in tail_records(logs, wanted, count, follow=follow, on_foreign=lambda: skipped.update(["lines"])):
            if as_csv:
                print(spreadsheet.HEADER * (not shown) + spreadsheet.rows([line.record]), end="", flush=True)
            else:
                _print_exactly(line) if as_json else say(*describe(line.record))
            shown, oldest = shown + 1, oldest or line.record["seq"]
    if as_csv and not shown:
        print(spreadsheet.HEADER, end="")
    if not shown and count != 0 and not follow:
        print("No record matches.", file=sys.stderr)
    if shown == count and (oldest or 0) > 1 and len(logs) == 1 and not follow and sys.stderr.isatty():
        print(f"For older records, add --cursor {oldest}.", file=sys.stderr)
    if skipped:
        print(
            f"Skipped {plural(skipped.total(), 'line')} with no record; `audit verify` says where.",
            file=sys.stderr,
        )


def _print_exactly(line: Line) -> None:
    """Print a record's own bytes, which its seal covers. A terminal gets escapes for whatever it might obey."""
    if sys.stdout.isatty() and not line.text.decode().isprintable():
        say_json(line.record)
    else:
        sys.stdout.buffer.write(line.text + b"\n")
        sys.stdout.buffer.flush()


@app.command()
@takes(given_logs)
def verify(
    logs: list[Path],
    audit_key_file: AuditKeyFile = None,
    partial: Annotated[bool, typer.Option("--partial", help="The records may start in mid-chain.")] = False,
    gaps: Annotated[
        bool, typer.Option("--gaps", help="Records may be left out anywhere, as in the output of a search.")
    ] = False,
    instance: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this replica's chain, in a file that holds several.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check the chain of each log and its rotated files, and name the first edited, missing or reordered record."""
    key = read_key(read_settings(audit_key_file=audit_key_file).audit_key_file)
    results = {log: verify_log(log, key, partial=partial, gaps=gaps, instance=instance) for log in logs}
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
    if result.left_out:
        say((f"That leaves out {plural(result.left_out, 'record')} in between.", "yellow"))
    if result.last_seal:
        say(("The last seal is ", "dim"), result.last_seal)
    if result.unfinished:
        say(("The last line is unfinished: it is being written, or a crash cut it short.", "yellow"))
