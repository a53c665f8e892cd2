"""`audit export`."""

import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import StrEnum, auto
from itertools import batched
from typing import Annotated

import msgspec
import typer

from egressgate.cli.logs import Search, given_search
from egressgate.cli.options import takes
from egressgate.proxy.audit.chain import Record
from egressgate.proxy.audit.reading import tail_records
from egressgate.proxy.common.text import plural

_RECORDS_IN_A_REQUEST = 100


class Format(StrEnum):
    OCSF = auto()
    OTLP = auto()


@takes(given_search)
def export(
    search: Search,
    format: Annotated[
        Format, typer.Option(help="On each line, an OCSF event, or an OTLP request in JSON that holds up to 100.")
    ] = Format.OCSF,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing records as they come.")] = False,
) -> None:
    """Print the records of one log or several for a SIEM, oldest first."""
    skipped = Counter[str]()
    found = tail_records(search.logs, search.wanted, None, follow=follow, on_foreign=lambda: skipped.update(["lines"]))
    records = (line.record for line in found)
    lines = _as_ocsf(records) if format is Format.OCSF else _as_otlp(records, 1 if follow else _RECORDS_IN_A_REQUEST)
    with suppress(KeyboardInterrupt):
        for line in lines:
            sys.stdout.buffer.write(line + b"\n")
            if follow:
                sys.stdout.buffer.flush()
    sys.stdout.buffer.flush()
    if skipped:
        print(f"Skipped {plural(skipped.total(), 'line')} with no record; `audit verify` says where.", file=sys.stderr)


def _as_ocsf(records: Iterable[Record]) -> Iterator[bytes]:
    from egressgate.proxy.export.ocsf import to_ocsf  # The other `audit` commands do not wait for these imports.

    return map(msgspec.json.encode, map(to_ocsf, records))


def _as_otlp(records: Iterable[Record], at_once: int) -> Iterator[bytes]:
    from egressgate.proxy.export.otel_variables import OtelVariables
    from egressgate.proxy.export.otlp import Encoder

    return map(Encoder(OtelVariables(os.environ).resource(), as_json=True).request, batched(records, at_once))
