"""Which records a search wants. The admin API, the console and the commands all read their filters here."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any

from msgspec import Struct

from egressgate.proxy.audit.chain import Record, format_moment
from egressgate.proxy.common.text import is_like, printable
from egressgate.proxy.common.units import parse_duration
from egressgate.proxy.policy.agents import ANONYMOUS, matches, parse_agent_pattern
from egressgate.proxy.policy.decision import Reason, Verdict
from egressgate.proxy.policy.destination import Malformed, parse_address
from egressgate.proxy.policy.ecosystems import Ecosystem, parse_package_pattern, split_version, version_key
from egressgate.proxy.policy.patterns import Pattern, covers, parse_pattern

_MAX_VALUE = 1024
_PACKAGE = "package:"
_MONTH = re.compile(r"[0-9]{4}-[0-9]{2}")


class BadFilter(ValueError):
    def __init__(self, name: str, why: str) -> None:
        super().__init__(why)
        self.name = name


class RecordFilter(Struct, frozen=True):
    """A record is kept if it passes every field that is given. `parse_filter` makes one from a user's text."""

    agent: str | None = None
    """A pattern of agents, or `anonymous`."""
    reason: str | None = None
    verdict: str | None = None
    since: str = ""
    """The earliest time, in the log's own format, which sorts as text."""
    client: str | None = None
    until: str = ""
    """The first time that is too late."""
    principal: str | None = None
    team: str | None = None
    host: str | None = None
    """A pattern of hosts, as in a rule."""
    rule: str | None = None
    operation: str | None = None
    """A pattern in which * stands for anything. One of the record's operations must match it."""
    event: str | None = None
    reach: tuple[str, ...] | None = None
    """The patterns of the agents whose records the reader may see, or None if the reader may see everything."""
    before: int | None = None
    """For paging: only the records whose `seq` is lower than this."""

    def keeps(self, record: Record) -> bool:
        if self.before is not None and record["seq"] >= self.before:
            return False
        return self.spans(str(record.get("time", ""))) and self.selects(record.get)

    def spans(self, time: str) -> bool:
        return self.since <= time and not (self.until and self.until <= time)

    def selects(self, value_of: Callable[[str], object]) -> bool:
        """Test everything but the time. `value_of` gives the value of a record's field."""
        return all(self.accepts(field, value_of(field)) for field in _fields_of(self))

    @property
    def fields(self) -> tuple[str, ...]:
        """The fields of a record that this filter looks at, apart from the time."""
        return _fields_of(self)

    def accepts(self, field: str, value: object) -> bool:
        """Test the value of one of `fields`."""
        if not isinstance(value, str):
            return False
        wanted: str | None = getattr(self, field)
        if field == "agent":
            in_reach = self.reach is None or any(_is_agent(value, pattern) for pattern in self.reach)
            return in_reach and (wanted in (None, value) or _is_agent(value, str(wanted)))
        if field == "host":
            return _is_host(value, str(wanted))
        if field == "operation":
            return wanted == value or any(_is_operation(each, str(wanted)) for each in value.split(", "))
        return wanted == value


@lru_cache(maxsize=64)
def _fields_of(wanted: RecordFilter) -> tuple[str, ...]:
    given = [name for name in NAMES if name not in ("since", "until") and getattr(wanted, name) is not None]
    return (*given, "agent") if wanted.reach is not None and wanted.agent is None else tuple(given)


def _is_agent(name: str, pattern: str) -> bool:
    return name != ANONYMOUS and matches(name, pattern)


@lru_cache(maxsize=4096)
def _is_host(host: str, pattern: str) -> bool:
    try:
        return host == pattern or (host != "" and covers(_host_pattern(pattern), parse_pattern(host)))
    except Malformed:
        return pattern == "*"


@lru_cache(maxsize=64)
def _host_pattern(text: str) -> Pattern:
    return parse_pattern(text)


def _is_operation(text: str, pattern: str) -> bool:
    if is_like(text, pattern):
        return True
    if not (text.startswith(_PACKAGE) and pattern.startswith(_PACKAGE)):
        return False
    name, version = split_version(text.removeprefix(_PACKAGE))
    spellings, wanted = _package_pattern(pattern)
    return any(is_like(name, spelling) and _is_version(each, version, wanted) for each, spelling in spellings)


@lru_cache(maxsize=64)
def _package_pattern(pattern: str) -> tuple[list[tuple[Ecosystem, str]], str | None]:
    """Return the name as each ecosystem's records would have it, since they do not say which they are of."""
    name, version = split_version(pattern.removeprefix(_PACKAGE).strip().replace("==", "@"))
    spellings = []
    for ecosystem in Ecosystem:
        with suppress(ValueError):
            spellings.append((ecosystem, parse_package_pattern(ecosystem, name)))
    return spellings, version


def _is_version(ecosystem: Ecosystem, version: str | None, wanted: str | None) -> bool:
    if version is None or wanted is None:
        return version == wanted
    if (key := version_key(ecosystem, wanted)) is None:
        return is_like(version, wanted)
    return key in (version_key(ecosystem, each) for each in (version, version.partition("+")[0]))  # 2.0+cpu is a 2.0.


def parse_moment(text: str) -> str:
    """Convert a duration before now, a date or a time to the log's time format. A time with no zone is UTC."""
    try:
        try:
            moment = datetime.fromisoformat(_as_iso(text))
        except ValueError:
            moment = datetime.now(UTC) - timedelta(seconds=parse_duration(text))
        moment = moment.astimezone(UTC) if moment.tzinfo else moment
    except (ValueError, OverflowError):
        examples = "15m, 2h, 2027-03-31, 2027-03-31T18:00Z or '2027-03-31 20:00:00 +02:00'"
        raise ValueError(f"{printable(text, 60)!r} is not a time: write {examples}") from None
    return format_moment(moment)


def _as_iso(text: str) -> str:
    """Undo what the console and the commands do to a time: they put a space before the zone, or show only a month."""
    joined = " ".join(text.split()).replace(" UTC", "Z").replace(" +", "+").replace(" -", "-")
    joined = joined.removesuffix("Z")  # A date may be followed by "UTC" too, and that is the default.
    return f"{joined}-01" if _MONTH.fullmatch(joined) else joined


def _agent(text: str) -> str:
    return text if text == ANONYMOUS else parse_agent_pattern(text)


def _host(text: str) -> str:
    try:
        return str(parse_pattern(text))
    except Malformed as error:
        raise ValueError(f"{error}. Write a host with no port, such as a.example, *.example or 10.0.0.0/8") from None


def _one_of(choices: type[Verdict] | type[Reason]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"write one of {', '.join(choices)}")
        return text

    return parse


_PARSERS: dict[str, Callable[[str], str]] = {
    "since": parse_moment,
    "until": parse_moment,
    "agent": _agent,
    "principal": str,
    "team": str,
    "host": _host,
    "rule": str,
    "verdict": _one_of(Verdict),
    "reason": _one_of(Reason),
    "operation": str,
    "event": str,
    "client": lambda text: str(parse_address(text)),
}
NAMES = tuple(_PARSERS)


def parse_filter(given: Mapping[str, str | None], reach: tuple[str, ...] | None = None) -> RecordFilter:
    """Read filters by their `NAMES`. None means that one was not given. Raise `BadFilter` for a wrong one."""
    values: dict[str, Any] = {}
    for name, text in given.items():
        if text is None:
            continue
        try:
            if not 0 < len(text) <= _MAX_VALUE:
                raise ValueError(f"give a value of up to {_MAX_VALUE} characters, or leave the filter out")
            values[name] = _PARSERS[name](text)
        except ValueError as error:
            raise BadFilter(name, str(error)) from None
    wanted = RecordFilter(reach=reach, **values)
    if wanted.until and wanted.until <= wanted.since:
        raise BadFilter("until", f"{wanted.until} is not after the start, {wanted.since}. Give an earlier `since`")
    return wanted
