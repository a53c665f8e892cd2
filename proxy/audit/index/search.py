"""Finding the records that a filter keeps: through the index, or in the log itself while there is none."""

import heapq
import itertools
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import islice, pairwise
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec.structs import replace

from egressgate.proxy.audit import spreadsheet
from egressgate.proxy.audit.chain import MAX_LINE, Line, Record, parse_record, to_milliseconds
from egressgate.proxy.audit.files import by_first_seq, open_all
from egressgate.proxy.audit.filter import RecordFilter
from egressgate.proxy.audit.index.queries import MOST_ROWS, TIME_LIMIT, Answer, Format, Latest, Search, Unanswered
from egressgate.proxy.audit.index.tables import DIMENSIONS, MINUTE, OUTCOMES, Stale
from egressgate.proxy.audit.reading import records_in
from egressgate.proxy.policy.destination import join_authority

ENDLESS = 2**62
_SHORT_RUN = 5000
"""Up to this many records are tested one by one, which is quicker than to test every flow and kind."""
_MEDIUM_RUN = 200_000
"""Up to this many records are read in order, which is quicker than to choose an index."""
_FEW_MATCHES = 400_000
"""Up to this many records are found through an index. For more, it is quicker to read the table in order."""
_REMEMBERED = 4096
"""How many of a field's values keep their verdict. A sandbox may choose any number of hosts."""
temporary_names = map("temporary_{}".format, itertools.count())

_MAX_PAGE = 2**21
_MOST_FOLDED = 10
"""An attempt is shown with this many of its first records, and as many of its last."""
_IS_OUTCOME = f"({' OR '.join(OUTCOMES)})"
_SEARCHED = (
    *("agent", "team", "principal", "client", "container"),
    *("reason", "cause", "rule", "method", "path", "operation"),
)


class Selection:
    """A filter as SQL. The filter itself tests each value, so that the index and the log agree on what it means.

    Only numbers are ever written into the SQL, never a user's text. A database serves one selection at a time.
    """

    def __init__(self, database: sqlite3.Connection, wanted: RecordFilter) -> None:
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
        self._chosen: dict[str, str] = {}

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
            name = self._chosen[table] = next(temporary_names)
            self._database.execute(f"CREATE TEMP TABLE {name} (id INTEGER PRIMARY KEY)")
            self._database.execute(f"INSERT INTO {name} SELECT id FROM {table}s NOT INDEXED WHERE {self.tests[table]}")
        return f"{table} IN {self._chosen[table]}"

    def _count(self, table: str, condition: str, most: int) -> int:
        matches = f"SELECT 1 FROM records INDEXED BY records_by_{table} WHERE {condition} LIMIT {most}"
        return int(self._database.execute(f"SELECT count(*) FROM ({matches})").fetchone()[0])


def _in_stages(run: range, *, backwards: bool) -> list[range]:
    """Split off a short and a medium run at the end where a search starts, since a page is often full by then."""
    order = -1 if backwards else 1
    return [run[::order][start:stop][::order] for start, stop in pairwise((0, _SHORT_RUN, _MEDIUM_RUN, None))]


class IndexedRecords:
    """Finds records through the index, and reads them from the log's files."""

    def __init__(self, database: sqlite3.Connection, files: Mapping[int, BinaryIO]) -> None:
        self._database, self._files = database, files
        self._is_kept = f"+file IN ({', '.join(map(str, files))})"

    def search(self, search: Search) -> Answer:
        wanted = search.wanted
        condition = f"({_IS_OUTCOME} OR NOT is_traffic)" if search.folded and not wanted.event else "true"
        found = self._find(wanted, condition, search.limit + 1, search.after)
        read = self._folded if search.folded else self.read
        return _page_of(search, ((n, read(n, wanted)) for n in found))

    def latest(self, query: Latest) -> Answer:
        wanted, most = query.wanted, MOST_ROWS if query.words else query.limit
        by_verdict = [self._find(replace(wanted, verdict=verdict), _IS_OUTCOME, most) for verdict in query.verdicts]
        newest = heapq.merge(*by_verdict, reverse=True)
        found = (n for n in newest if _has_words(self.read(n, wanted).record, query.words))
        return Answer(b",".join(self._folded(n, wanted).text for n in islice(found, query.limit)).decode())

    def read(self, n: int, wanted: RecordFilter) -> Line:
        time, file, offset = self._database.execute(
            "SELECT time, file, offset FROM records WHERE n = ?", (n,)
        ).fetchone()
        if file not in self._files:
            raise Unanswered("Rotation deleted records while they were read. Try again.")
        self._files[file].seek(offset)
        text = self._files[file].readline(MAX_LINE)
        record = parse_record(text)
        # A damaged index must never show a reader another agent's record.
        if not record or to_milliseconds(record.get("time", "")) != time or not wanted.selects(record.get):
            raise Stale(f"record {n} is not as it was when it was indexed")
        return Line.of(record, text)

    def _find(self, wanted: RecordFilter, condition: str, most: int, after: int | None = None) -> list[int]:
        """Return the newest matches, or else the oldest ones after a cursor."""
        selection, backwards = Selection(self._database, wanted), after is None
        run = selection.run_between(selection.since, selection.until)
        run = range(max(run.start, (after or 0) + 1), min(run.stop, wanted.before or ENDLESS))
        found: list[int] = []
        for stage in _in_stages(run, backwards=backwards):
            if stage and len(found) < most:
                matches = self._database.execute(
                    f"""SELECT n {selection.matching(stage)} AND time >= ? AND time < ? AND {condition}
                    AND {self._is_kept} ORDER BY n {"DESC" if backwards else "ASC"} LIMIT ?""",
                    (selection.since, selection.until, most - len(found)),
                )
                found += (n for (n,) in matches)
        return found

    def _folded(self, n: int, wanted: RecordFilter) -> Line:
        """Return a record with a field added, `records`, which has those of its attempt."""
        record = self.read(n, wanted).record
        related = self._database.execute(
            f"""WITH this AS (SELECT coalesce(attempt, n) AS first FROM records WHERE n = ?)
            SELECT n FROM this, records WHERE attempt = first AND attempt != n AND {self._is_kept}
            UNION SELECT n FROM this, records WHERE n = first AND {self._is_kept} ORDER BY n""",
            (n,),
        ).fetchall()
        del related[_MOST_FOLDED:-_MOST_FOLDED]
        records = [self.read(each, RecordFilter()).record for (each,) in related]
        folded = record | {"records": [each for each in records if each.get("agent") == record.get("agent")]}
        return Line(folded, msgspec.json.encode(folded))


def scan(log: Path, search: Search) -> Answer:
    """Answer a search without the index. If time runs out, the answer is incomplete, and says where to go on."""
    wanted, deadline = search.wanted, time.monotonic() + TIME_LIMIT
    stopped_at: int | None = None

    def matches() -> Iterator[tuple[int, Line]]:
        nonlocal stopped_at
        earlier = [file for first_seq, file in by_first_seq(files).items() if first_seq < (wanted.before or ENDLESS)]
        for line in records_in(earlier, wanted.since, backwards=True):
            if wanted.keeps(line.record):
                yield line.record["seq"], line
            if time.monotonic() > deadline:
                stopped_at = min(line.record["seq"], wanted.before or ENDLESS)
                return

    with open_all(log) as files:
        answer = _page_of(search, matches())
        if stopped_at is not None:
            answer.next, answer.complete = stopped_at, False
        return answer.covering(files)


def _page_of(search: Search, matches: Iterable[tuple[int, Line]]) -> Answer:
    """Fill one page from matches with their cursors, which come in the order of the search."""
    answer, size, last = Answer(), 0, 0
    lines: list[Line] = []
    for cursor, line in matches:
        if len(lines) == search.limit or size > _MAX_PAGE:
            answer.next = last
            break
        lines.append(line)
        size, last = size + len(line.text), cursor
    if search.after is None:
        lines.reverse()
    if search.format is Format.CSV:
        answer.body = spreadsheet.rows(line.record for line in lines)
    else:
        answer.body = b",".join(line.text for line in lines).decode()
    return answer


def _has_words(record: Record, words: Sequence[str]) -> bool:
    place = join_authority(str(record.get("host")), record.get("port"))
    text = " ".join([place, *(str(record.get(name) or "") for name in _SEARCHED)]).lower()
    return all(word in text for word in words)
