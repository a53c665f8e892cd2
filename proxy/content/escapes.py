"""Undoing the escapes of URLs, JSON and HTML, however they are mixed or nested.

Nothing here knows a secret, so the work that a text takes says nothing about one.
"""

import re
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import cache
from html.entities import html5
from itertools import accumulate
from typing import NamedTuple

import hyperscan

PRINTABLE = bytes(range(0x20, 0x7F))
"""All that a secret may hold, and all that an escape is written in."""
OFTEN_ESCAPED = b' "\\<>&'
"""Ordinary text is full of escapes of these, and few secrets have any of them. A secret that has none is "plain"."""
LONGEST_ESCAPE = 16
"""The most bytes that a secret is expected to take for each of its characters."""

_NESTING = 3
_FORMS = rb"%%%02x %%u%04x \u%04x \x%02x &#x%x; &#x%03x; &#x%04x; &#%d; &#%03d; &#%04d;".split()
_CODES = {form % byte: bytes([byte]) for form in _FORMS for byte in PRINTABLE} | {
    b"&" + name.lower().encode(): text.encode()
    for name, text in html5.items()
    if name.endswith(";") and len(text) == 1 and text.encode() in PRINTABLE
}
_QUOTED = {b"\\%c" % byte: bytes([byte]) for byte in b"\\/\"'"}
_CODED_LINE_BREAKS = {b"%0d": b"", b"%0a": b""}
_LINE_BREAKS = dict.fromkeys((b"\r", b"\n", b"\\r", b"\\n"), b"")
_WRAPPED_LINE = rb"[\w+/-]{32}(?:[\r\n]|\\[rn])"
_COLOUR = rb"\[[\d;]{0,20}[mK]"
_SHOWN_OTHERWISE = re.compile(
    rb"(\x1b%s|\\\\*+(?:u001[bB]%s|u[0-9a-fA-F]{4}|[nrtbf/\"'])?|%%(?:25){0,2}[0-9a-fA-F]{2})" % (_COLOUR, _COLOUR)
)
_CONTROLS = {b"n": b"\n", b"r": b"\r", b"t": b"\t", b"b": b"\b", b"f": b"\f", b"": b"\\"}


class Reading(NamedTuple):
    text: bytes
    position: Callable[[int], int]
    """Turns an offset in this text into one in the text that it was read from."""


class Patterns:
    """Some regular expressions, which ignore letter case."""

    def __init__(self, *patterns: bytes) -> None:
        self._database = hyperscan.Database()
        self._database.compile(list(patterns), flags=[hyperscan.HS_FLAG_CASELESS] * len(patterns))

    def first_end(self, text: bytes | memoryview) -> int | None:
        ends: list[int] = []

        def stop(id: int, start: int, end: int, flags: int, context: object) -> bool:
            ends.append(end)
            return True

        try:
            self._database.scan(text, stop)  # type: ignore[type-var]
        except hyperscan.ScanTerminated:
            return ends[0]
        return None


class Unescaper:
    """Any thread may call `readings`, as one does that compiles secrets. Only one may call the rest."""

    def __init__(self, *, is_plain: bool, joins_lines: bool) -> None:
        """`is_plain` is true of all that is sought. `joins_lines` undoes the wrapping of base64 and hex too."""
        codes = _CODES | _CODED_LINE_BREAKS if joins_lines else _CODES
        self._codes = Patterns(*_signs_of(codes, is_plain))
        self._signs = Patterns(*_signs_of(codes | _QUOTED, is_plain), *[_WRAPPED_LINE] * joins_lines)
        self._is_plain, self._joins_lines = is_plain, joins_lines
        self._meanings = codes | _QUOTED | (_LINE_BREAKS if joins_lines else {})
        self._lengths = [len(escape) for escape in self._meanings]
        self._escapes, self._thread = hyperscan.Database(), threading.local()
        ids, flags = list(range(len(self._meanings))), [hyperscan.HS_FLAG_CASELESS] * len(self._meanings)
        self._escapes.compile(list(self._meanings), ids=ids, flags=flags, literal=True)

    def next_sign(self, text: bytes, start: int) -> int | None:
        """Return the end of the first thing after `start` that may be an escape within a secret."""
        end = self._signs.first_end(memoryview(text)[start:] if start else text)
        return None if end is None else start + end

    def rough_reading(self, text: bytes) -> bytes | None:
        """Return a text that holds every secret that the readings hold, if there is a quick way to."""
        if not self._is_plain or self._codes.first_end(text):
            return None
        if not self._joins_lines:
            return text.replace(b"\\", b"")
        unbroken = text.replace(b"\\n", b"").replace(b"\\r", b"") if b"\\" in text else text
        return unbroken.replace(b"\\", b"").replace(b"\r", b"").replace(b"\n", b"")

    def readings(self, text: bytes) -> Iterator[Reading]:
        """Yield the text with each kind of escape undone, and then with all of them, layer by layer.

        One kind alone matters when a stray `%` or backslash, which that kind leaves as it is, looks like an escape.
        """
        parts = self._split(text)
        meanings = self._meanings_in(parts)
        kinds = {escape[:1] for escape in meanings}
        for kind in kinds & {b"%", b"\\", b"&"} if len(kinds) > 1 else ():
            yield _read(parts, {each: meanings[each] if each[:1] == kind else each for each in meanings}, int)
        reading = Reading(text, int)
        for _ in range(_NESTING):
            if meanings:
                reading = _read(parts, meanings, reading.position)
                yield reading
                meanings = self._meanings_in(parts := self._split(reading.text))

    def _split(self, text: bytes) -> list[bytes]:
        """Cut a text so that every second part is an escape."""
        parts: list[bytes] = []
        at = 0

        def cut(id: int, start: int, end: int, flags: int, context: object) -> None:
            nonlocal at
            start = end - self._lengths[id]
            if start >= at:
                parts.extend((text[at:start], text[start:end]))
                at = end

        if not hasattr(self._thread, "scratch"):
            self._thread.scratch = hyperscan.Scratch(self._escapes)
        self._escapes.scan(text, cut, scratch=self._thread.scratch)
        return [*parts, text[at:]]

    def _meanings_in(self, parts: list[bytes]) -> dict[bytes, bytes]:
        return {escape: self._meanings[escape.lower()] for escape in set(parts[1::2])}


unescaper = cache(Unescaper)


def as_shown(text: bytes) -> Reading:
    """Return a text as a person would be shown it, without colours, and with JSON's and URLs' escapes undone."""
    parts = _SHOWN_OTHERWISE.split(text)
    return _read(parts, {escape: _shown(escape) for escape in set(parts[1::2])}, int)


def _shown(escape: bytes) -> bytes:
    if b"[" in escape:
        return b" "
    if escape.startswith(b"%"):
        return bytes([int(escape[-2:], 16)])
    code = escape.lstrip(b"\\")
    return chr(int(code[1:], 16)).encode(errors="replace") if code.startswith(b"u") else _CONTROLS.get(code, code)


def _signs_of(escapes: dict[bytes, bytes], is_plain: bool) -> list[bytes]:
    """Return patterns of which one is inside any secret that has these escapes. An `&` may be escaped in turn."""
    rare = [each for each, meaning in escapes.items() if not (is_plain and _is_common(each, meaning))]
    return [re.escape(each.removeprefix(b"&")) for each in rare]


def _is_common(escape: bytes, meaning: bytes) -> bool:
    """The code for a backslash is not, and may be all that shows of an escape within an escape."""
    return meaning != b"" and meaning in OFTEN_ESCAPED and (meaning != b"\\" or escape in _QUOTED)


def _read(parts: list[bytes], meanings: dict[bytes, bytes], outer: Callable[[int], int]) -> Reading:
    read = parts.copy()
    read[1::2] = map(meanings.__getitem__, parts[1::2])
    offsets: list[list[int]] = []

    def position(offset: int) -> int:
        if not offsets:  # They are needed only when a secret has been found.
            offsets.extend([0, *accumulate(map(len, each))] for each in (read, parts))
        at = bisect_right(offsets[0], offset) - 1
        return outer(offsets[1][at] + offset - offsets[0][at])

    return Reading(b"".join(read), position)
