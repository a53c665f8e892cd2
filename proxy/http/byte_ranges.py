"""The values of the Range and Content-Range headers."""

import re

from msgspec import Struct

_RANGE = re.compile(r"bytes=([0-9]{0,20})-([0-9]{0,20})", re.IGNORECASE)
_CONTENT_RANGE = re.compile(r"bytes[ =]([0-9]{1,20})-([0-9]{1,20})/(?:([0-9]{1,20})|\*)", re.IGNORECASE)
_NO_END = 2**62
"""Some clients write a huge number for "to the end", to which nothing can be added."""


class ContentRange(Struct, frozen=True):
    first: int
    last: int
    total: int | None

    @property
    def length(self) -> int:
        return self.last + 1 - self.first

    def __str__(self) -> str:
        return f"bytes {self.first}-{self.last}/{'*' if self.total is None else self.total}"


class Range(Struct, frozen=True):
    first: int
    """If this is negative, it counts from the end."""
    last: int | None = None

    def widened(self, margin: int) -> "Range":
        first = self.first - margin if self.first < 0 else max(self.first - margin, 0)
        return Range(first, None if self.last is None or self.last > _NO_END else self.last + margin)

    def within(self, given: ContentRange) -> ContentRange:
        """Return the bytes that are in both. If there are none, its length is not positive."""
        first = max(self.first + (given.last + 1 if given.total is None else given.total) * (self.first < 0), 0)
        last = given.last if self.last is None else min(self.last, given.last)
        return ContentRange(max(first, given.first), last, given.total)

    def __str__(self) -> str:
        return (
            f"bytes={self.first}" if self.first < 0 else f"bytes={self.first}-{'' if self.last is None else self.last}"
        )


def parse_range(value: str) -> Range | None:
    """Return None for anything but one valid range of bytes."""
    match = _RANGE.fullmatch(value)
    first, last = (int(digits) if digits else None for digits in match.groups()) if match else (None, None)
    if first is None:
        return Range(-last) if last else None
    return Range(first, last) if last is None or first <= last else None


def parse_content_range(value: str) -> ContentRange | None:
    if not (match := _CONTENT_RANGE.fullmatch(value)):
        return None
    found = ContentRange(int(match[1]), int(match[2]), int(match[3]) if match[3] else None)
    return found if found.length > 0 else None


def is_in_bytes(value: str | None) -> bool:
    """Return whether a Range or a Content-Range counts bytes. APIs also use these headers for pages of results."""
    return "bytes" in (value or "").lower()


def is_partial(content_range: str | None) -> bool:
    """Return whether a Content-Range counts bytes and leaves some out."""
    found = parse_content_range(content_range or "")
    return is_in_bytes(content_range) and not (found and found.length == found.total)
