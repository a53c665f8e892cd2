"""What each record counts for. Everything that counts the log's traffic does so by these rules.

An attempt is one request, or one tunnel that carries no readable request. It may have several decisions: it waits, it
is allowed, and then a scan refuses it. Only the last is its outcome, so each attempt counts once.
"""

import codecs
import os
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, BinaryIO, NamedTuple

import msgspec
from msgspec import Meta, Struct

from egressgate.proxy.audit.files import open_all, read_lines
from egressgate.proxy.audit.filter import RecordFilter
from egressgate.proxy.common.text import escape_controls, plural
from egressgate.proxy.policy.decision import Reason, Verdict
from egressgate.proxy.policy.destination import Destination, Malformed, parse_host
from egressgate.proxy.policy.operations import Operation, parse_operation

PASSING = frozenset((Verdict.ALLOW, Verdict.WOULD_DENY))
MOST_OPEN = 50_000
"""How many unfinished attempts a reader remembers. One that it forgets keeps the outcome that it has so far."""
_USUAL_PORT = 443
_EVENTS_WITH_BYTES = ("close", "request", "progress")
_PROGRESS_DELAY = 61_000
_TUNNEL, _UNNUMBERED = 0, -1
_LATE_REFUSALS = frozenset(
    (Reason.SECRET_DETECTED, Reason.UPLOAD_LIMIT, Reason.CONTENT_UNREADABLE, Reason.BODY_TOO_LARGE, Reason.MALFORMED)
)
"""The reasons by which a `request` record of release 0.2.0 shows that its request was refused after all."""
_MOST = 2**53
_MOST_NAMED = 5
_STRIDE = 2**13

type Count = Annotated[int, Meta(ge=0, le=_MOST)]


class Counts(NamedTuple):
    """What a record adds to a sum."""

    passed: int = 0
    refused: int = 0
    reported: int = 0
    """The attempts among `passed` that only report mode let through."""
    waiting: int = 0
    bytes_up: int = 0
    bytes_down: int = 0
    tokens: int = 0


NOTHING = Counts()


class Entry(Struct, gc=False):
    """As much of a record as reviews and sums use, with checked types."""

    seq: Count
    event: str
    time: str
    id: str | None = None
    request_number: Count | None = None
    verdict: str = ""
    reason: str = ""
    cause: str = ""
    rule: str | None = None
    host: str = ""
    port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    agent: str | None = None
    principal: str | None = None
    team: str | None = None
    client: str | None = None
    credential: str | None = None
    method: str | None = None
    path: str | None = None
    operation: str | None = None
    repository: str | None = None
    secret_kind: str | None = None
    address: str | None = None
    unlisted: tuple[str, ...] = ()
    count: Count = 1
    refused: bool = False
    tokens: int = 0
    bytes_up: Count = 0
    bytes_down: Count = 0
    reported_up: Count = 0
    reported_down: Count = 0
    seconds: Annotated[float, Meta(ge=0, le=10**9)] = 0

    @property
    def is_decision(self) -> bool:
        """Whether it decides on an attempt. A refused DNS query does, since a client with no proxy tries no more."""
        return self.event == "decision" or (self.event == "dns" and self.verdict == "deny")

    @property
    def is_refusal(self) -> bool:
        """Whether the policy refused this attempt, or would have outside report mode."""
        return self.verdict in ("deny", "would_deny") and self.is_decision

    @property
    def is_traffic(self) -> bool:
        return self.event in ("decision", "dns", *_EVENTS_WITH_BYTES)

    @property
    def counts(self) -> Counts:
        """What it adds to a sum, unless a later record overrules it."""
        if self.event in _EVENTS_WITH_BYTES:
            up, down = self.bytes_up - self.reported_up, self.bytes_down - self.reported_down
            return Counts(0, 0, 0, 0, max(up, 0), max(down, 0), self.tokens if 0 < self.tokens <= _MOST else 0)
        if not self.is_decision:
            return NOTHING
        count, verdict = self.count, self.verdict
        passed, refused = count * (verdict in PASSING), count * (verdict == "deny")
        return Counts(passed, refused, count * (verdict == "would_deny"), count * (verdict == "ask"))

    @property
    def place_in_connection(self) -> int:
        """Which of its connection's attempts it is about. Releases before 0.3.0 did not number requests."""
        return self.request_number or (_TUNNEL if self.method in (None, "CONNECT") else _UNNUMBERED)

    @property
    def delay(self) -> int:
        """How many milliseconds before this record its new bytes may have moved.

        Bytes wait at most a minute for a `progress` record. Release 0.1.0 wrote none, so a closing record that follows
        no such record covers its whole connection.
        """
        if self.event == "progress":
            return _PROGRESS_DELAY
        lasted = round(self.seconds * 1000)
        return min(lasted, _PROGRESS_DELAY) if self.reported_up or self.reported_down else lasted

    @property
    def why(self) -> str:
        return self.cause or self.reason

    @property
    def operations(self) -> list[Operation]:
        """Return those that were recorded whole."""
        found = []
        for text in (self.operation or "").split(", "):
            with suppress(ValueError):
                found += [] if text.endswith("...") or "\\" in text else [parse_operation(text)]
        return found

    @property
    def destination(self) -> Destination | None:
        """A DNS query does not say for which port."""
        port = _USUAL_PORT if self.event == "dns" else self.port
        try:
            return Destination(parse_host(self.host), port) if port and self.reason != Reason.MALFORMED else None
        except Malformed:
            return None


class OpenAttempt[T](NamedTuple):
    first: T
    outcome: T
    verdict: str


class Attempts[T]:
    """Follows attempts through their records. `T` is how the reader refers to a record."""

    def __init__(self, settle: Callable[[T, bool], object]) -> None:
        """`settle` hears of each decision once, as soon as it is known whether that is an outcome."""
        self._settle = settle
        self.open = OrderedDict[tuple[str, int], OpenAttempt[T]]()

    def follow(self, entry: Entry, this: T) -> T | None:
        """Take in the next record, and return the first record of its attempt if it has one."""
        if entry.event == "decision" and entry.id:
            return self._decide(entry, (entry.id, entry.place_in_connection), this)
        if entry.is_decision:
            self._settle(this, True)
            return this if entry.id else None
        if not (entry.id and entry.event in _EVENTS_WITH_BYTES):
            return None
        key = entry.id, entry.place_in_connection
        if (attempt := self.open.get(key)) is None:
            return None
        if entry.event != "progress":  # If a flood turned its refusal into a count, only this record shows it.
            was_refused = entry.refused or (key[1] == _UNNUMBERED and entry.reason in _LATE_REFUSALS)
            self._settle(self.open.pop(key).outcome, attempt.verdict == "deny" or not was_refused)
        return attempt.first

    def finish(self) -> None:
        while self.open:
            self._forget_oldest()

    def _decide(self, entry: Entry, key: tuple[str, int], this: T) -> T:
        id, place = key
        if place != _TUNNEL and (tunnel := self.open.pop((id, _TUNNEL), None)):
            self._settle(tunnel.outcome, tunnel.verdict == "deny")
        first, will_close = this, entry.verdict != "deny"
        if earlier := self.open.pop(key, None):
            is_overruled = _overrules(entry, earlier.verdict)
            self._settle(earlier.outcome, not is_overruled)
            if is_overruled:
                first, will_close = earlier.first, will_close or earlier.verdict in PASSING
        if not will_close:
            self._settle(this, True)
            return first
        self.open[key] = OpenAttempt(first, this, entry.verdict)
        if len(self.open) > MOST_OPEN:
            self._forget_oldest()
        return first

    def _forget_oldest(self) -> None:
        self._settle(self.open.popitem(last=False)[1].outcome, True)


def _overrules(decision: Entry, verdict: str) -> bool:
    """Return whether a decision is about the same attempt as the one before it, which had this verdict."""
    if verdict not in PASSING:
        return verdict == "ask"
    if decision.place_in_connection == _TUNNEL:
        return decision.verdict == "deny"
    return bool(decision.request_number or decision.secret_kind)


class Entries:
    """The records of some logs, with their rotated files. A line that is no record is counted, and the rest read."""

    def __init__(self, logs: Sequence[Path], on_progress: Callable[[int, int], object] = lambda done, total: None):
        self._logs = logs
        self._on_progress = on_progress
        self.skipped = 0
        self.skipped_at: list[str] = []

    @property
    def warning(self) -> str | None:
        if not self.skipped:
            return None
        places = ", ".join(self.skipped_at) + ", ..." * (self.skipped > _MOST_NAMED)
        return escape_controls(f"Skipped {plural(self.skipped, 'torn or foreign line')}: {places}.")

    def __iter__(self) -> Iterator[Entry]:
        with ExitStack() as stack:
            opened = (file for log in self._logs for file in stack.enter_context(open_all(log)))
            files = {(status := os.fstat(file.fileno()))[1:3]: (file, status.st_size) for file in opened}
            done, total = 0, sum(size for _, size in files.values())
            for file, size in files.values():
                yield from self._read(file, done, total)
                done += size
                self._on_progress(done, total)

    def attempts(self, wanted: RecordFilter, *, every_finding: bool = False) -> Iterator[Entry]:
        """Yield the outcome of each wanted attempt that is not still waiting.

        In report mode one request may break several rules. `every_finding` yields the earlier ones too.
        """
        for entry in _outcomes(self, every_finding):
            is_answered = entry.count and entry.verdict != "ask"
            if is_answered and wanted.spans(entry.time) and wanted.selects(entry.__getattribute__):
                yield entry

    def _read(self, file: BinaryIO, before: int, total: int) -> Iterator[Entry]:
        decode = msgspec.json.Decoder(Entry).decode
        for number, line in enumerate(read_lines(file), start=1):
            try:
                yield decode(line.removeprefix(codecs.BOM_UTF8))
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                if line.strip():
                    self.skipped += 1
                    self.skipped_at += [f"{file.name}:{number}"] * (self.skipped <= _MOST_NAMED)
            if not number % _STRIDE:
                self._on_progress(before + file.tell(), total)


def _outcomes(entries: Iterable[Entry], every_finding: bool) -> Iterator[Entry]:
    def settle(entry: Entry, is_outcome: bool) -> None:
        if is_outcome or (every_finding and entry.verdict == "would_deny" and entry.operations):
            found.append(entry)

    found, attempts = deque[Entry](), Attempts(settle)
    for entry in entries:
        attempts.follow(entry, entry)
        while found:
            yield found.popleft()
    attempts.finish()
    yield from found
