"""What the proxy asks about its history, and what it gets back. These cross to the indexer's process as JSON."""

from collections.abc import Iterable, Sequence
from enum import StrEnum, auto
from typing import BinaryIO

from msgspec import Struct

from egressgate.proxy.audit import spreadsheet
from egressgate.proxy.audit.chain import Line
from egressgate.proxy.audit.files import first_record, last_record
from egressgate.proxy.audit.filter import Filter
from egressgate.proxy.common.errors import EgressError

TIME_LIMIT = 5.0
"""How many seconds one query may take."""
_MAX_PAGE = 2**21


class Unanswered(EgressError):
    """A query cannot be answered just now. The message says why, and what to do."""


class Format(StrEnum):
    JSON = auto()
    CSV = auto()


class Search(Struct, frozen=True, tag=True):
    """Asks for the newest records that match."""

    wanted: Filter
    limit: int
    format: Format = Format.JSON
    after: int | None = None
    """With this, it asks for the oldest matches after this cursor instead. Only the index can answer that."""


class Summarise(Struct, frozen=True, tag=True):
    wanted: Filter
    top: int


type Query = Search | Summarise


class Answer(Struct):
    body: str = ""
    """A summary as JSON. Or records, oldest first: as rows of CSV, or as JSON with commas between them."""
    next: int | None = None
    """The cursor of the next page."""
    complete: bool = True
    """False if some of the log has not been looked at, because the index is still catching up."""
    first: str | None = None
    last: str | None = None
    """The times of the log's oldest and newest records."""
    oldest: int = 0
    newest: int = 0
    """The `seq` of each of those."""
    error: str | None = None

    def covering(self, files: Sequence[BinaryIO]) -> "Answer":
        """Add the span of the log that has these files."""
        first = next(filter(None, map(first_record, files)), None)
        last = next(filter(None, map(last_record, reversed(files))), None)
        if first and last:
            self.first, self.last = str(first.get("time")), str(last.get("time"))
            self.oldest, self.newest = first["seq"], last["seq"]
        return self


def page_of(search: Search, matches: Iterable[tuple[int, Line]]) -> Answer:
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
