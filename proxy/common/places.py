"""Folders as text that ends with a slash, so that one holds another exactly if it is the start of the other."""

from collections.abc import Collection, Iterable


def overlap(some: Iterable[str], others: Collection[str]) -> bool:
    return any(one.startswith(other) or other.startswith(one) for one in some for other in others)
