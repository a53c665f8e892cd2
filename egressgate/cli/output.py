"""Printing. Text from a policy or a sandbox is never read as markup, and never reaches the terminal raw."""

import json
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING

from egressgate.proxy.common.text import escape_controls

if TYPE_CHECKING:
    from rich.console import Console

VERDICT_STYLES = {"allow": "green", "deny": "bold red", "would_deny": "yellow", "ask": "cyan"}


@cache
def _terminal() -> "Console | None":
    """Return rich's console, or None for a pipe or a file unless a variable asks for colour. rich is slow to import."""
    if not (sys.stdout and sys.stdout.isatty()) and not os.environ.keys() & {"FORCE_COLOR", "TTY_COMPATIBLE"}:
        return None
    from rich.console import Console

    console = Console(soft_wrap=True, highlight=False)
    return console if console.is_terminal else None


def say(*parts: str | tuple[str, str]) -> None:
    """Print one line from plain parts and (text, style) parts."""
    styled = [
        (escape_controls(part), "") if isinstance(part, str) else (escape_controls(part[0]), part[1]) for part in parts
    ]
    if terminal := _terminal():
        from rich.text import Text

        terminal.print(Text.assemble(*styled))
    else:
        print("".join(text for text, _ in styled), flush=True)


def say_table(columns: Sequence[str], rows: Sequence[Mapping[str, object]], if_empty: str) -> None:
    cells = [
        [column.upper() for column in columns],
        *([escape_controls(str(row.get(column) or "-")) for column in columns] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells if rows else [[if_empty]]:
        say("  ".join(map(str.ljust, line, widths)).rstrip())


def say_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)-7s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("egressgate").setLevel(logging.INFO)
