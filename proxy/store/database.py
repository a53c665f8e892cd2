"""The interface that the store needs from SQLite or Redis."""

from collections.abc import Callable
from typing import Protocol

from egressgate.proxy.common.errors import EgressError

type EntryId = tuple[str, str]
"""An entry's kind and its key."""

type Rows = dict[EntryId, str | None]
"""Entries as JSON text. None stands for a deleted entry."""

type OnChange = Callable[[EntryId, str | None], None]


class StoreError(EgressError):
    """The store cannot be read or written at the moment. The text is a whole sentence."""


class Database(Protocol):
    completes_saves: bool
    """Whether a save that follows `prepare`, and then fails, is completed by the next one that succeeds."""

    def load[T](self, kind: str, decode: Callable[[str], T]) -> dict[str, T]:
        """Return every entry of a kind, as it was at the start."""

    async def prepare(self, rows: Rows) -> None:
        """Write rows where nothing acts on them, so that it does not matter if the answer is lost."""

    async def save(self, rows: Rows, on_change: OnChange) -> None:
        """Save the rows, and pass other replicas' changes to `on_change`.

        Raise `StoreError` if the save is in doubt.
        """

    def save_last(self, rows: Rows) -> None:
        """Save the rows without the event loop, in the last moment of the process."""
