"""Sizes, durations, counts and times."""

import math

from egressgate.proxy.common.units import format_size, format_time, parse_count, parse_duration, parse_size, parse_time
from egressgate.proxy.policy.destination import decode
from tests.fuzz.target import taken, target


@target("512KiB", "1.5 mb", "30s", "250ms", "7", words="GiB kb ms h d . 0 999999999")
def quantity(data):
    parsers = (parse_size, parse_duration, parse_count)
    size, duration, count = (taken(parse, decode(data), refusal=ValueError) for parse in parsers)
    assert all(value is None or 0 < value < math.inf for value in (size, duration, count))
    if count:
        assert size == duration == count
    if size and size < 2**60:
        assert math.isclose(parse_size(format_size(size)), size, rel_tol=0.06)
    return size or duration


@target(
    "2027-03-31",
    "2027-03-31T18:00Z",
    "2027-03-31 18:00:00.5+02:00",
    words="0001-01-01 9999-12-31 T23:59:59.999999 -23:59 +23:59 W01",
)
def moment(data):
    if (parsed := taken(parse_time, decode(data), refusal=ValueError)) is None:
        return False
    shown = format_time(parsed)
    assert format_time(parse_time(shown)) == shown
    assert abs(parse_time(shown) - parsed) <= 1 or shown.startswith(("0001-01-0", "9999-12-31"))
    return True
