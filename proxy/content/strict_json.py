"""JSON that every parser reads alike.

Parsers differ on duplicate keys, on trailing data and on text that is not UTF-8. Go's also matches keys without regard
to case, so a key that is judged must have no second spelling beside it or in its place.
"""

from functools import cache
from typing import Any

import jiter

from egressgate.proxy.common.units import format_size
from egressgate.proxy.content.errors import ContentTooLarge, Unreadable

type JsonObject = dict[str, Any]

MAX_STRUCTURE = 2 * 2**20
"""How many bytes may lie outside strings. These become objects, which take far more time and memory than text does."""
_SLICE = 2**17
_OBJECT = 128


def load(data: bytes) -> Any:
    if len(data) > MAX_STRUCTURE:
        _check_structure(data)
    try:
        return jiter.from_json(data, allow_inf_nan=False, catch_duplicate_keys=True, cache_mode="none")
    except ValueError as error:
        if str(error).startswith("recursion limit"):
            raise ContentTooLarge("its JSON is nested more than 200 deep") from None
        raise Unreadable("it is not one JSON value in UTF-8, with no key repeated") from None


def weight(data: bytes) -> int:
    """Return about the most that some JSON can take in memory once it is loaded."""
    objects = sum(map(data.count, b",[{")) if len(data) <= MAX_STRUCTURE else MAX_STRUCTURE // 2
    return 2 * len(data) + _OBJECT * objects


def fold(key: str) -> str:
    """Return the key as the most lenient parser would match it."""
    return key.partition("\0")[0].upper().casefold()


def checked_object(value: object, what: str, judged: frozenset[str]) -> JsonObject:
    """Return a JSON object in which no other key could be taken for one of the `judged` keys."""
    if not isinstance(value, dict):
        raise Unreadable(f"{what} is not a JSON object")
    if (others := value.keys() - judged) and not _folded(judged).isdisjoint(map(fold, others)):
        raise Unreadable(f"a key in {what} is spelled in a way that only some parsers accept")
    return value


def checked_text(value: object, what: str, limit: int = 1024) -> str:
    if not (isinstance(value, str) and value and value.isprintable() and value == value.strip()):
        raise Unreadable(f"{what} is missing, or is not plain text")
    if len(value) > limit:
        raise ContentTooLarge(f"{what} is over {limit:,} characters")
    return value


@cache
def _folded(keys: frozenset[str]) -> frozenset[str]:
    return frozenset(map(fold, keys))


def _check_structure(data: bytes) -> None:
    """Measure what lies outside strings. It goes a slice at a time, so that other threads can run."""
    size, in_string, backslash = 0, False, b""
    for start in range(0, len(data), _SLICE):
        piece = (backslash + data[start : start + _SLICE]).replace(b"\\\\", b"").replace(b'\\"', b"")
        backslash = b"\\" * piece.endswith(b"\\")
        parts = piece.split(b'"')
        size += len(parts) + len(b"".join(parts[in_string::2]).translate(None, b" \t\r\n"))
        in_string ^= len(parts) % 2 == 0
        if size > MAX_STRUCTURE:
            raise ContentTooLarge(f"its JSON has over {format_size(MAX_STRUCTURE)} outside its strings")
