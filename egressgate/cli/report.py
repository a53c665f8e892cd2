"""`audit report`."""

import csv
import sqlite3
import sys
from collections.abc import Collection
from typing import Annotated

import typer

from egressgate.cli.logs import LogSearch, given_search, reading
from egressgate.cli.options import Json, PolicyFile, read_settings, takes
from egressgate.cli.output import say, say_json, say_table
from egressgate.proxy.audit.filter import RecordFilter
from egressgate.proxy.audit.index.queries import AGENTS, OPERATIONS, UPLOADERS, USE, Ranking
from egressgate.proxy.audit.index.summary import By, Row, Summary
from egressgate.proxy.audit.index.tables import temporary_index
from egressgate.proxy.audit.spreadsheet import cell
from egressgate.proxy.common.text import plural
from egressgate.proxy.common.units import format_size
from egressgate.proxy.policy.destination import join_authority
from egressgate.proxy.policy.policy import Policy

_TITLES = {
    "teams": "Teams",
    "agents": "Agents",
    "operations": "What they did",
    "destinations": "Top destinations",
    "refusals": "Refusals",
    "uploaders": "Top uploaders",
    "rules": "Top rules",
    "new_destinations": "Destinations that are new for an agent",
    "first_seen": "Hosts that are new for everyone",
    "unused_rules": "Unused rules",
}
_MOVED = ("passed", "bytes_up", "bytes_down")
_RANKINGS = {
    "teams": Ranking(("team",), USE, needs="team"),
    "agents": AGENTS,
    "operations": OPERATIONS,
    "destinations": Ranking(("host", "port"), _MOVED),
    "refusals": Ranking(("host", "port", "verdict", "reason"), ("count",)),
    "uploaders": UPLOADERS,
    "rules": Ranking(("rule",), _MOVED),
}
_COLUMNS = (
    *("section", "period", "agent", "target", "host", "verdict", "reason", "count", "passed", "refused"),
    *("bytes_up", "bytes_down", "time", "rule", "source", "purpose", "team", "principal"),
    *("kind", "operation", "repository", "tokens"),
)


@takes(given_search)
def report(
    search: LogSearch,
    by: Annotated[list[By] | None, typer.Option(help="Group by team, by agent or by a period. Repeatable.")] = None,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="Rows of each table, for each group.")] = 10,
    policy: PolicyFile = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print one CSV table, with a `section` column.")] = False,
    as_json: Json = False,
) -> None:
    """Sum up a log and its rotated files: destinations, refusals, uploaders, new destinations and unused rules."""
    settings = read_settings(policy=policy)
    current = settings.load_policy() if policy or settings.policy.exists() else None
    with reading(search.logs) as entries, temporary_index(entries) as index:
        extent, sections = sum_up(index, search.wanted, by or (), top, current)
    if as_json:
        say_json({**sections, **extent, "skipped": entries.skipped, "skipped_at": entries.skipped_at})
    elif as_csv:
        _write_csv(sections)
    else:
        _write_text(extent, sections)


def sum_up(
    index: sqlite3.Connection, wanted: RecordFilter, by: Collection[By], top: int, policy: Policy | None
) -> tuple[Row, dict[str, list[Row]]]:
    """Return how many records there are and when, and the report's sections."""
    summary = Summary(index, wanted, by)
    sections = {name: list(map(_with_target, summary.rank(ranking, top))) for name, ranking in _RANKINGS.items()}
    sections["first_seen"] = [
        {"host": row["host"], "time": row["first_seen"], "agent": row["agent"]}
        for row in summary.firsts(("host",), top)
    ]
    sections["new_destinations"] = [_with_target(row) for row in summary.firsts(("agent", "host", "port"), top)]
    for row in sections["new_destinations"]:
        row["time"] = row.pop("first_seen")
    extent = summary.extent()
    if policy:
        sections["unused_rules"] = _unused_rules(index, wanted, policy)
    return extent, sections


def _unused_rules(index: sqlite3.Connection, wanted: RecordFilter, policy: Policy) -> list[Row]:
    """List each id once, although several rules may share it. For a team, list only its own rules."""
    summary = Summary(index, RecordFilter(agent=wanted.agent, since=wanted.since, until=wanted.until))
    used = {row["rule"] for row in summary.rank(_RANKINGS["rules"], sys.maxsize)}
    unused = {rule.id: rule for rule in policy.allows if rule.id not in used and wanted.team in (None, rule.team)}
    return [{"rule": rule.id, "source": rule.source, "purpose": rule.purpose} for rule in unused.values()]


def _with_target(row: Row) -> Row:
    """Put the host and the port together."""
    if "host" in row:
        row["host"] = join_authority(row["host"], row.pop("port"))
    return {"target" if key == "host" else key: value for key, value in row.items()}


def _write_text(extent: Row, sections: dict[str, list[Row]]) -> None:
    span = f", from {extent['first']} to {extent['last']}." if extent["records"] else "."
    say(plural(extent["records"], "record"), span)
    for name, title in _TITLES.items():
        if (rows := sections.get(name)) is None or (name in ("teams", "operations") and not rows):
            continue
        say()
        say((title, "bold"))
        shown = [{key: _for_people(key, value) for key, value in row.items()} for row in rows]
        columns = [key for key in rows[0] if any(row[key] is not None for row in rows)] if rows else [name]
        say_table(columns, shown, "None.")


def _for_people(key: str, value: str | int | None) -> str | None:
    if isinstance(value, int):
        return format_size(value) if key.startswith("bytes_") else f"{value:,}"
    if key == "period" and value and not value.endswith("Z"):
        return f"{value} UTC"
    return value


def _write_csv(sections: dict[str, list[Row]]) -> None:
    writer = csv.DictWriter(sys.stdout, _COLUMNS, lineterminator="\n")
    writer.writeheader()
    for name, rows in sections.items():
        writer.writerows({"section": name} | {key: cell(value) for key, value in row.items()} for row in rows)
