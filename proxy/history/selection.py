"""A filter as SQL. The filter itself tests each value, so that the index and the log agree on what it means."""

import sqlite3
from functools import lru_cache, partial
from itertools import pairwise

from egressgate.proxy.audit.filter import Filter
from egressgate.proxy.audit.times import to_milliseconds
from egressgate.proxy.history.schema import DIMENSIONS, MINUTE

ENDLESS = 2**62
_SHORT_RUN = 5000
"""Up to this many records are tested one by one, which is quicker than to test every flow and kind."""
_MEDIUM_RUN = 200_000
"""Up to this many records are read in order, which is quicker than to choose an index."""
_FEW_MATCHES = 400_000
"""Up to this many records are found through an index. For more, it is quicker to read the table in order."""
_REMEMBERED = 4096
"""How many of a field's values keep their verdict. A sandbox may choose any number of hosts."""


class Selection:
    """The records that one query is about. Only numbers are ever written into its SQL, never a user's text."""

    def __init__(self, database: sqlite3.Connection, wanted: Filter) -> None:
        self._database = database
        self.since = to_milliseconds(wanted.since) if wanted.since else -ENDLESS
        self.until = to_milliseconds(wanted.until) if wanted.until else ENDLESS
        for field in wanted.fields:
            database.create_function(f"accepts_{field}", 1, lru_cache(_REMEMBERED)(partial(wanted.accepts, field)))
        self.tests = {
            table: " AND ".join(f"accepts_{field}({field})" for field in tested)
            for table, fields in DIMENSIONS.items()
            if (tested := [field for field in wanted.fields if field in fields])
        }
        """For each dimension that the filter looks at, the condition on its table."""
        self._chosen: set[str] = set()

    def run_between(self, since: int, until: int, earliest_before: int = ENDLESS) -> range:
        """Return a run of records that holds all of those between two times, and perhaps others."""
        first, last = self._database.execute(
            "SELECT min(first_n), max(last_n) FROM minutes WHERE start > ? AND start < ? AND earliest < ?",
            (since - MINUTE, until, earliest_before),
        ).fetchone()
        return range(0) if first is None else range(first, last + 1)

    def matching(self, run: range) -> str:
        """Return the FROM and WHERE clauses for the records of a run that pass every test but that of the time."""
        within = f"n >= {run.start} AND n < {run.stop}"
        if len(run) <= _SHORT_RUN:
            tests = [f"(SELECT {test} FROM {table}s WHERE id = {table})" for table, test in self.tests.items()]
            return f"FROM records NOT INDEXED WHERE {' AND '.join((within, *tests))}"
        chosen = {table: self.is_chosen(table) for table in self.tests}
        how, fewest = "NOT INDEXED", _FEW_MATCHES
        for table, test in chosen.items() if len(run) > _MEDIUM_RUN else ():
            if (count := self._count(table, f"{within} AND {test}", fewest)) < fewest:
                how, fewest = f"INDEXED BY records_by_{table}", count
        return f"FROM records {how} WHERE {' AND '.join((within, *chosen.values()))}"

    def is_chosen(self, table: str) -> str:
        """Return the condition that a row's `flow`, `kind` or `source` passes the filter."""
        if table not in self.tests:
            return "true"
        if table not in self._chosen:
            self._database.execute(f"CREATE TEMP TABLE chosen_{table}s (id INTEGER PRIMARY KEY)")
            self._database.execute(
                f"INSERT INTO chosen_{table}s SELECT id FROM {table}s NOT INDEXED WHERE {self.tests[table]}"
            )
            self._chosen.add(table)
        return f"{table} IN chosen_{table}s"

    def _count(self, table: str, condition: str, most: int) -> int:
        matches = f"SELECT 1 FROM records INDEXED BY records_by_{table} WHERE {condition} LIMIT {most}"
        return int(self._database.execute(f"SELECT count(*) FROM ({matches})").fetchone()[0])


def in_stages(run: range, *, backwards: bool) -> list[range]:
    """Split off a short and a medium run at the end where a search starts, since a page is often full by then."""
    order = -1 if backwards else 1
    return [run[::order][start:stop][::order] for start, stop in pairwise((0, _SHORT_RUN, _MEDIUM_RUN, None))]
