"""What the proxy asks about its history, and what it gets back. These cross to the indexer's process as JSON."""

from collections.abc import Sequence
from enum import StrEnum, auto
from typing import BinaryIO

from msgspec import Struct

from egressgate.proxy.audit.files import first_record, last_record
from egressgate.proxy.audit.filter import RecordFilter
from egressgate.proxy.common.errors import EgressError
from egressgate.proxy.policy.decision import Verdict

TIME_LIMIT = 5.0
"""How many seconds one query may take."""
MOST_ROWS = 1000


class Unanswered(EgressError):
    """A query cannot be answered just now. The message says why, and what to do."""


class Format(StrEnum):
    JSON = auto()
    CSV = auto()


class Search(Struct, frozen=True, tag=True):
    """Asks for the newest records that match."""

    wanted: RecordFilter
    limit: int
    format: Format = Format.JSON
    after: int | None = None
    """With this, it asks for the oldest matches after this cursor instead. Only the index can answer that."""
    folded: bool = False
    """With this, it asks for each attempt's outcome, with the attempt's `records`, and for what is not traffic."""

    @property
    def needs_no_index(self) -> bool:
        return self.after is None and not self.folded


class Latest(Struct, frozen=True, tag=True):
    """Asks for the newest attempts, folded, that hold some words. It looks at the last `MOST_ROWS` of each verdict."""

    wanted: RecordFilter
    limit: int
    verdicts: tuple[Verdict, ...]
    words: tuple[str, ...]


class Ranking(Struct, frozen=True):
    """One table of a summary: some sums for each combination of some fields, the largest first.

    A sum is one of `Counts`, or `count`, which is the attempts that were refused or would have been.
    """

    fields: tuple[str, ...]
    sums: tuple[str, ...]
    needs: str | None = None
    """A field without which a record is left out. If that lists several names, the record counts for each."""
    with_record: bool = False
    """Whether each row also has its latest refusal, as `record`."""


class Summarise(Struct, frozen=True, tag=True):
    wanted: RecordFilter
    top: int
    rankings: dict[str, Ranking] = {}
    timeline: tuple[str, ...] = ()
    """The sums that `totals` and each bar of `timeline` have."""
    step: int | None = None
    """How many milliseconds a bar lasts, if that is not to follow from the period."""
    with_new_destinations: bool = False


type Query = Search | Latest | Summarise

USE = ("passed", "refused", "bytes_up", "bytes_down")
AGENTS = Ranking(("agent", "team"), USE)
UPLOADERS = Ranking(("agent", "team", "principal", "host", "port", "rule"), ("bytes_up",))
OPERATIONS = Ranking(("operation", "repository", "host", "port"), ("passed", "tokens"), needs="operation")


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
