"""Text that a sandbox chose stays text: it cannot break a line, a header or a terminal."""

import codecs
from collections.abc import Iterable
from fnmatch import fnmatchcase

_escape = codecs.getencoder("unicode_escape")
"""The codec is looked up at import, because that opens a file, and later there may be no descriptor left."""


def printable(text: str, limit: int = 255) -> str:
    """Return `text` as printable ASCII, with backslash escapes for the rest, cut to about `limit` characters."""
    shown = _escape(text[:limit])[0].decode("ascii")
    return shown if len(text) <= limit and len(shown) <= limit else shown[:limit] + "..."


def escape_controls(text: str) -> str:
    """Return `text` with only its unprintable characters escaped, for prose that may be in any language."""
    return "".join(char if char.isprintable() else printable(char) for char in text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some_of(items: Iterable[str], most: int = 5, separator: str = ", ") -> str:
    """Return a list for a message, which stays short however many items there are."""
    every = list(items)
    first, rest = separator.join(every[:most]), len(every[most:])
    return f"{first} and {rest:,} more" if rest else first


def is_like(text: str, pattern: str) -> bool:
    """Return whether a text fits a pattern in which only `*` is special."""
    return fnmatchcase(text, pattern.replace("[", "[[]").replace("?", "[?]"))
