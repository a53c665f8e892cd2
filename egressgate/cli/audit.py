"""`audit tail`, `export` and `verify`. The log may be anyone's file, so no field's type is assumed."""

import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum, auto
from itertools import batched
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from msgspec.structs import replace

from egressgate.cli.logs import LogSearch, given_logs, given_search
from egressgate.cli.options import AuditKeyFile, Json, read_settings, takes
from egressgate.cli.output import VERDICT_STYLES, say, say_json
from egressgate.cli.report import report
from egressgate.proxy.audit import spreadsheet
from egressgate.proxy.audit.chain import Line, Record, read_key
from egressgate.proxy.audit.filter import RecordFilter
from egressgate.proxy.audit.reading import tail_records
from egressgate.proxy.audit.verify import ChainReport, verify_log
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.text import plural
from egressgate.proxy.common.units import format_size
from egressgate.proxy.policy.destination import join_authority

type StyledText = tuple[str, str]

_RECORDS_IN_A_REQUEST = 100


def describe(record: Record) -> list[StyledText]:
    event = str(record["event"])
    label = str(record.get("verdict", event))
    when = str(record.get("time", "")).replace("T", " ")[:19]
    when += " UTC" * (when != "")
    parts = [(when, "dim"), (f"{label:<10}", VERDICT_STYLES.get(label, "dim"))]
    if event == "policy":
        parts += _policy(record)
    elif event == "team":
        action = str(record.get("action"))
        parts += [(action, "bold red" if action == "rejected" else ""), (str(record.get("team")), "")]
        parts.append((str(record.get("detail") or ""), ""))
    elif event == "firewall":
        action = str(record.get("action"))
        parts += [(action, "yellow" if action == "repaired" else "bold red"), (str(record.get("detail")), "")]
    elif event == "taint":
        about = (record.get(key) for key in ("agent", "taint", "folder", "detail"))
        parts += [(str(record.get("action")), "yellow"), *((str(each), "") for each in about if each)]
        parts.append((f"by {record['actor']}" if "actor" in record else "", "dim"))
    elif event in ("token", "halt", "approval", "secrets"):
        parts += _action(record)
    else:
        has_bytes = event in ("close", "request", "progress")
        parts += [(f"{_who(record):<15}", "dim"), (f"{_where(record):<32}", "dim" if has_bytes else "bold")]
        parts += _transfer(record) if has_bytes else _decision(record)
    spaced = [(f"{text}  ", style) for text, style in parts if text]
    return [*spaced[:-1], (spaced[-1][0].rstrip(), spaced[-1][1])]


def _who(record: Record) -> str:
    agent = record.get("agent")
    return str(record.get("client") or "-") if agent in (None, "anonymous") else str(agent)


def _where(record: Record) -> str:
    where = join_authority(str(record.get("host") or "-"), record.get("port")) + str(record.get("path") or "")
    if record["event"] == "dns":
        return f"DNS {record.get('type') or '-'} {where}"
    return where if record.get("method") in (None, "CONNECT") else f"{record['method']} {where}"


def _decision(record: Record) -> list[StyledText]:
    allowed = record.get("verdict") == "allow"
    parts = [] if record.get("reason") == "allowed" else [(str(record.get("reason")), "")]
    parts += [(str(record[key]), "") for key in ("operation", "secret_kind") if record.get(key)]
    if "cause" in record:
        parts.append((f"for {record['cause']}", ""))
    if "presented" in record:
        parts.append((f"named {record['presented'] or 'nothing'}", ""))
    if not allowed and record.get("address"):
        parts.append((f"at {record['address']}", ""))
    if "count" in record:
        parts.append((f"x{record['count']}", "bold"))
    if record.get("rule"):
        parts.append((f"rule {record['rule']}", "dim"))
    if record.get("credential"):
        parts.append((f"with secret {record['credential']}", "dim"))
    if record.get("owner"):
        parts.append((f"ask {record['owner']}", "dim"))
    if record.get("purpose"):
        parts.append((f"({record['purpose']})", "dim"))
    return parts


def _action(record: Record) -> list[StyledText]:
    subject = " for ".join(str(record[key]) for key in ("name", "agent", "principal") if record.get(key))
    what = _where(record) if record.get("host") else ""
    notes = {
        "": record.get("approval") or record.get("token"),
        "until ": record.get("until") or record.get("expires"),
        "by ": record.get("actor"),
    }
    return [
        (str(record.get("action")), "cyan"),
        (subject, ""),
        (what, "bold"),
        *((f"{label}{value}", "dim") for label, value in notes.items() if value),
    ]


def _transfer(record: Record) -> list[StyledText]:
    up, down = (size if isinstance(size, int) else 0 for size in (record.get("bytes_up"), record.get("bytes_down")))
    moved = f"{format_size(up)} up, {format_size(down)} down"
    rule = (f"rule {record['rule']}" if record.get("rule") else "", "dim")
    if record["event"] == "progress":
        return [(f"another {moved}", "dim"), rule]
    reason = "" if record.get("reason") == "done" else str(record.get("reason"))
    parts = [(reason, "yellow"), (f"{moved}, {record.get('seconds')} s", "dim")]
    if record["event"] == "close":
        return parts
    removed = f"without its upgrade to {record['upgrade_removed']}" if record.get("upgrade_removed") else ""
    redacted = f"redacted {record['redacted']}" if record.get("redacted") else ""
    return [(str(record.get("status") or "no response"), ""), (removed, "yellow"), (redacted, "yellow"), *parts, rule]


def _policy(record: Record) -> list[StyledText]:
    if record.get("action") == "rejected":
        return [("rejected", "bold red"), (str(record.get("detail")), "")]
    rules = f"{record.get('allows')} allow, {record.get('denies')} deny, mode {record.get('mode')}"
    return [(f"{record.get('action')} {record.get('policy')}", ""), (rules, "dim")]


class ExportFormat(StrEnum):
    OCSF = auto()
    OTLP = auto()


@takes(given_search)
def export(
    search: LogSearch,
    format: Annotated[
        ExportFormat, typer.Option(help="On each line, an OCSF event, or an OTLP request in JSON that holds up to 100.")
    ] = ExportFormat.OCSF,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing records as they come.")] = False,
) -> None:
    """Print the records of one log or several for a SIEM, oldest first."""
    with _reading(search.logs, search.wanted, None, follow=follow) as found:
        records, at_once = (line.record for line in found), 1 if follow else _RECORDS_IN_A_REQUEST
        for line in _as_ocsf(records) if format is ExportFormat.OCSF else _as_otlp(records, at_once):
            sys.stdout.buffer.write(line + b"\n")
            if follow:
                sys.stdout.buffer.flush()
    sys.stdout.buffer.flush()


@contextmanager
def _reading(logs: list[Path], wanted: RecordFilter, count: int | None, *, follow: bool) -> Iterator[Iterator[Line]]:
    """Yield the lines that match. An interrupt ends the block quietly. Then say how many held no record."""
    skipped = Counter[str]()
    with suppress(KeyboardInterrupt):
        yield tail_records(logs, wanted, count, follow=follow, on_foreign=lambda: skipped.update(["lines"]))
    if skipped:
        print(f"Skipped {plural(skipped.total(), 'line')} with no record; `audit verify` says where.", file=sys.stderr)


def _as_ocsf(records: Iterable[Record]) -> Iterator[bytes]:
    from egressgate.proxy.audit.export.ocsf import to_ocsf  # The other `audit` commands do not wait for these imports.

    return map(msgspec.json.encode, map(to_ocsf, records))


def _as_otlp(records: Iterable[Record], at_once: int) -> Iterator[bytes]:
    from egressgate.proxy.audit.export.options import OtelVariables
    from egressgate.proxy.audit.export.otlp import Encoder

    return map(Encoder(OtelVariables(os.environ).resource(), as_json=True).request, batched(records, at_once))


app = typer.Typer(help="Search, sum up, export and check the audit log.", no_args_is_help=True)
app.command()(report)
app.command()(export)

_DEFAULT_LINES = 20


@app.command()
@takes(given_search)
def tail(
    search: LogSearch,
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
    shown, oldest = 0, None
    with _reading(logs, wanted, count, follow=follow) as found:
        for line in found:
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


def _describe(result: ChainReport, label: str) -> None:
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
