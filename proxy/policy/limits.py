"""A rule's `limits`: how many requests, uploaded bytes and model tokens each agent may use in a period."""

import re
from typing import Literal

from msgspec import Struct

from egressgate.proxy.common.units import format_size, parse_count, parse_duration, parse_size

type LimitKind = Literal["requests", "upload", "tokens"]

_PERIODS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800}


class Rate(Struct, frozen=True):
    amount: int
    seconds: float

    def describe(self, *, as_size: bool) -> str:
        period = next((name for name, seconds in _PERIODS.items() if seconds == self.seconds), f"{self.seconds:g} s")
        return f"{format_size(self.amount) if as_size else self.amount} per {period}"


class Limits(Struct, frozen=True):
    requests: Rate | None = None
    upload: Rate | None = None
    tokens: Rate | None = None

    def __str__(self) -> str:
        rates = (("requests", self.requests), ("upload", self.upload), ("tokens", self.tokens))
        return ", ".join(f"{what} {rate.describe(as_size=what == 'upload')}" for what, rate in rates if rate)


def parse_rate(text: str, *, as_size: bool) -> Rate:
    amount, slash, period = (part.strip().lower() for part in text.partition("/"))
    try:
        if not slash:
            raise ValueError(text)
        name = next((name for name in _PERIODS if period in (name, name + "s", name[0], name[:3])), None)
        seconds = _PERIODS[name] if name else parse_duration(period if re.search("[a-z]", period) else "")
        return Rate((parse_size if as_size else parse_count)(amount), seconds)
    except ValueError:
        example = "10MiB/hour" if as_size else "60/minute"
        raise ValueError(
            f"write an amount above zero and a period, such as {example} (or second, day, week, 10m)"
        ) from None
