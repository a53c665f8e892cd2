"""`audit report`."""

import csv
import sys
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from egressgate.cli.logs import given_logs, reading
from egressgate.cli.options import Json, OnlyAgent, OnlyReason, PolicyFile, Since, optional_policy, parsed, takes
from egressgate.cli.output import say, say_json, say_table
from egressgate.proxy.audit.tail import Filter, parse_since
from egressgate.proxy.common.text import escape_controls, plural
from egressgate.proxy.common.units import format_size
from egressgate.proxy.review import report as reporting
from egressgate.proxy.review.report import By, Report

_TITLES = {
    "agents": "Agents",
    "destinations": "Top destinations",
    "refusals": "Refusals",
    "uploads": "Uploads",
    "rules": "Top rules",
    "first_seen": "First seen",
    "unused_rules": "Unused rules",
}
_COLUMNS = (
    *("section", "period", "agent", "target", "host", "verdict", "reason", "count", "passed", "refused"),
    *("bytes_up", "bytes_down", "time", "rule", "source", "purpose"),
)


@takes(given_logs)
def report(
    logs: list[Path],
    agent: OnlyAgent = None,
    reason: OnlyReason = None,
    since: Since = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Only what came before this.")] = None,
    by: Annotated[list[By] | None, typer.Option(help="Group by agent, by a period, or by both.")] = None,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="Rows of each table, for each group.")] = 10,
    policy: PolicyFile = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print one CSV table, with a `section` column.")] = False,
    as_json: Json = False,
) -> None:
    """Sum up a log and its rotated files: destinations, refusals, uploads, new hosts and unused rules."""
    wanted = Filter(agent, reason, since=parsed("--since", parse_since, since) or "")
    current, end = optional_policy(policy), parsed("--until", parse_since, until)
    with reading(logs) as traffic:
        found = reporting.report(traffic, wanted, until=end, by=by or (), top=top, policy=current)
    if as_json:
        fields = msgspec.to_builtins(found)
        say_json({**fields.pop("sections"), **fields, "skipped": traffic.skipped, "skipped_at": traffic.skipped_at})
    else:
        _write_csv(found) if as_csv else _write_text(found)
    if found.approximate:
        print("There were too many different rows to keep all. Small sums may be missing or low.", file=sys.stderr)


def _write_text(found: Report) -> None:
    say(plural(found.records, "record"), f", from {found.first} to {found.last}." if found.records else ".")
    for name, rows in found.sections.items():
        say()
        say((_TITLES[name], "bold"))
        shown = [{key: _for_people(key, value) for key, value in row.items()} for row in rows]
        say_table(list(rows[0]) if rows else [name], shown, "None.")


def _for_people(key: str, value: str | int | None) -> str | None:
    if isinstance(value, int):
        return format_size(value) if key.startswith("bytes_") else f"{value:,}"
    return value


def _write_csv(found: Report) -> None:
    writer = csv.DictWriter(sys.stdout, _COLUMNS, lineterminator="\n")
    writer.writeheader()
    for name, rows in found.sections.items():
        writer.writerows({"section": name} | {key: _cell(value) for key, value in row.items()} for row in rows)


def _cell(value: str | int | None) -> str | int | None:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + escape_controls(value)
