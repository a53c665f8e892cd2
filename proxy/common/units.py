"""Sizes and durations as people write them."""

import re
from datetime import UTC, datetime

_QUANTITY = re.compile(r"\s*([0-9]{1,15}(?:\.[0-9]{1,9})?)\s*([a-z]*)\s*", re.IGNORECASE)
_BYTES = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_EARLIEST = datetime(1, 1, 2, tzinfo=UTC).timestamp()
_LATEST = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC).timestamp()


def parse_size(text: str) -> int:
    match = _QUANTITY.fullmatch(text)
    if not match or (size := int(float(match[1]) * _BYTES.get(match[2].lower(), 0))) < 1:
        raise ValueError(f"{text!r} is not a size: write one above zero, such as 512KiB or 100MiB")
    return size


def parse_duration(text: str) -> float:
    match = _QUANTITY.fullmatch(text)
    if not match or (seconds := float(match[1]) * _SECONDS.get(match[2].lower(), 0)) <= 0:
        raise ValueError(f"{text!r} is not a duration: write one above zero, such as 30s, 15m or 2h")
    return seconds


def parse_count(text: str) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,15}\s*", text) or int(text) < 1:
        raise ValueError(f"{text!r} is not a count: write a whole number above zero")
    return int(text)


def parse_time(text: str) -> float:
    """Return an ISO 8601 date or time as a Unix time. A time with no zone is UTC."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a time: write 2027-03-31 or 2027-03-31T18:00Z") from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def format_size(size: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.1f}".removesuffix(".0") + f" {unit}"
    return f"{size:.0f} B"


def format_duration(seconds: float) -> str:
    """Format a duration in the largest unit that it fills exactly, as `parse_duration` reads it."""
    unit = next((unit for unit in "dhm" if seconds and seconds % _SECONDS[unit] == 0), "s")
    return f"{seconds / _SECONDS[unit]:.15g}{unit}"


def format_time(moment: float) -> str:
    """Format a Unix time in UTC. A time outside the calendar's range is shown as the nearest one inside it."""
    return datetime.fromtimestamp(min(max(moment, _EARLIEST), _LATEST), UTC).isoformat()[:19] + "Z"


def parse_switch(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0", "yes", "no"):
        raise ValueError(f"{text!r} is neither true nor false")
    return text.lower() in ("true", "1", "yes")
