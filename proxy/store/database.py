"""What the store asks of SQLite or Redis."""

from collections.abc import Callable
from typing import Protocol

from egressgate.proxy.common.errors import EgressError

type Name = tuple[str, str]
"""An entry's kind and its key."""

type Rows = dict[Name, str | None]
"""Entries as JSON. None stands for one that is deleted."""

type Hear = Callable[[Name, str | None], None]


class StoreError(EgressError):
    """The store cannot be read or written at the moment. The text is a whole sentence."""


class Database(Protocol):
    def load[T](self, kind: str, shape: type[T]) -> dict[str, T]:
        """Return every entry of a kind, as it was at the start."""

    async def save(self, rows: Rows, hear: Hear) -> None:
        """Save the rows, and tell `hear` what other replicas have changed. Raise `StoreError` if it is not certain."""

    def save_last(self, rows: Rows) -> None:
        """Save the rows without the event loop, in the last moment of the process."""
