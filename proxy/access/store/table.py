"""The entries of one kind, in memory. They change only through the writer."""

import asyncio
import logging
from collections.abc import Callable, Collection, Hashable, Mapping
from itertools import batched

import msgspec

from egressgate.proxy.access.store.writer import StoreChanges, StoreWriter

logger = logging.getLogger(__name__)

_SWEEP_BATCH = 500


class LabelIndex[T]:
    """An index of a table's entries by a label. An entry for which `label` returns None is left out."""

    def __init__(self, label: Callable[[str, T], Hashable]) -> None:
        self._label = label
        self._groups: dict[Hashable, dict[str, T]] = {}

    def find(self, label: Hashable) -> Mapping[str, T]:
        return self._groups.get(label, {})

    def labels(self) -> Collection[Hashable]:
        return self._groups.keys()

    def update(self, key: str, old: T | None, new: T | None) -> None:
        if old is not None and (label := self._label(key, old)) is not None:
            del self._groups[label][key]
            if not self._groups[label]:
                del self._groups[label]
        if new is not None and (label := self._label(key, new)) is not None:
            self._groups.setdefault(label, {})[key] = new


class Table[T]:
    def __init__(
        self,
        writer: StoreWriter,
        kind: str,
        shape: type[T],
        *,
        routine: bool = False,
        stand_in: Callable[[], T] | None = None,
    ) -> None:
        """The entries of a `routine` table are written by traffic, and are not the controls that an admin sets.

        One of those that cannot be read stops nothing: it is left out, or `stand_in` takes its place.
        """
        self.shape = shape
        self.listeners: list[Callable[[str, T | None, T | None], object]] = []
        """Each is called with the key, the old value and the new value of every change, made here or at another
        replica.
        """
        self._writer = writer
        self._kind = kind
        self._routine, self._stand_in = routine, stand_in
        loaded = writer.database.load(kind, self.decode)
        self._entries: dict[str, T] = {key: value for key, value in loaded.items() if value is not None}
        writer.tables[kind] = self

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: str) -> T | None:
        return self._entries.get(key)

    def items(self) -> list[tuple[str, T]]:
        return list(self._entries.items())

    def index(self, label: Callable[[str, T], Hashable]) -> LabelIndex[T]:
        index = LabelIndex(label)
        for key, value in self._entries.items():
            index.update(key, None, value)
        self.listeners.append(index.update)
        return index

    def close(self, key: str, value: T | None) -> None:
        """Make a change that opens no access. It is in force at once. None deletes."""
        self._writer.close((self._kind, key), value, is_control=not self._routine)

    async def open(self, values: Mapping[str, T | None]) -> None:
        """Make changes that open access. They are in force once they are saved, and not at all if this raises."""
        changes: StoreChanges = {(self._kind, key): value for key, value in values.items()}
        await self._writer.open(changes)

    async def sweep(self, is_expired: Callable[[T], bool]) -> None:
        """Delete the expired entries, a batch at a time, so that traffic flows meanwhile."""
        for keys in batched(list(self._entries), _SWEEP_BATCH):
            for key in keys:
                if (value := self._entries.get(key)) is not None and is_expired(value):
                    self._writer.close((self._kind, key), None, is_control=False)
            await asyncio.sleep(0)

    def decode(self, text: str) -> T | None:
        try:
            return msgspec.json.decode(text, type=self.shape)
        except (ValueError, RecursionError) as error:
            if not self._routine:
                raise msgspec.DecodeError(str(error)) from None
            logger.error("The store holds a %s that cannot be read (%s).", self._kind, error)
            return self._stand_in() if self._stand_in else None

    def apply(self, key: str, value: T | None) -> None:
        """Change an entry in memory, and tell the listeners. Only the writer calls this."""
        old = self._entries.pop(key, None)
        if value is not None:
            self._entries[key] = value
        for listener in self.listeners:
            listener(key, old, value)
