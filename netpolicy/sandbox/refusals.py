"""What a sandbox was refused, and the rule that would allow it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

from egressgate.proxy.policy.destination import join_authority
from egressgate.proxy.policy.suggestion import explanation, suggestion


class Refusal(Struct, frozen=True):
    host: str
    port: int | None
    reason: str
    count: int
    suggestion: str | None
    """An entry for `allow`, if one would help."""
    detail: str

    @property
    def target(self) -> str:
        return join_authority(self.host, self.port)


def summarise(records: Iterable[Mapping[str, Any]]) -> list[Refusal]:
    """Return one refusal for each destination and reason, in the order in which they first occurred."""
    first: dict[tuple[str, int | None, str], Mapping[str, Any]] = {}
    counts: Counter[tuple[str, int | None, str]] = Counter()
    for record in records:
        key = (record["host"], record["port"], record["reason"])
        first.setdefault(key, record)
        counts[key] += record.get("count", 1)
    return [Refusal(*key, counts[key], suggestion(record), explanation(record)) for key, record in first.items()]
