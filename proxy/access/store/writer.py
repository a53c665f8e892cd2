"""The one rule for changing the store, whichever database is behind it.

What closes access acts at once, and is then saved, however many tries that takes. What opens access acts only once it
is saved, and is never tried again. So traffic is never more open than what a restart would find.

Each entry is encoded apart from the others. One that cannot be is set aside, and holds up no other.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable, Mapping, Set
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import batched
from typing import Any, Protocol

import msgspec
from msgspec import Struct

from egressgate.proxy.common.errors import EgressError

type EntryId = tuple[str, str]
"""An entry's kind and its key."""

type Rows = dict[EntryId, str | None]
"""Entries as JSON text. None stands for a deleted entry."""

type OnChange = Callable[[EntryId, str | None], None]

logger = logging.getLogger(__name__)

_TIMEOUT = 4
"""The time limit of one save, in seconds. The databases' own shorter limits do not cover a hung disk or resolver."""
_PAUSE_WHILE_FAILING = 0.1
_MAX_ENTRY = 2**24
_SWEEP_BATCH = 500

type StoreChanges = dict[EntryId, object]
"""The new value of each entry, or None to delete it."""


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


class WriteConflict(EgressError):
    """An entry was changed by someone else while a change that opens access was being saved."""


class _PendingChanges(Struct, eq=False):
    """Changes that open access, and wait to be saved."""

    changes: StoreChanges
    rows: Rows
    refusal: EgressError | None = None
    was_sent: bool = False
    """Whether the database may have them."""


class StoreWriter:
    """Saves run one after another, and all who wait share the next one."""

    def __init__(
        self, database: Database, around_save: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> None:
        self.database = database
        self.tables: dict[str, Table[Any]] = {}
        self.failure: str | None = None
        """Why the last save failed, if it did."""
        self.saved_at = time.monotonic()
        self.set_aside: set[EntryId] = set()
        """The entries that are in force with a value that no save can hold."""
        self._controls: set[EntryId] = set()
        """The unsaved entries that an admin or an approval changed."""
        self._has_unconfirmed = False
        self._around_save = around_save
        self._unsaved: StoreChanges = {}
        self._in_flight: StoreChanges = {}
        self._pending: set[_PendingChanges] = set()
        self._save_lock = asyncio.Lock()
        self._next_save: asyncio.Task[str | None] | None = None

    @property
    def is_behind(self) -> bool:
        """Return whether the database may lack a control that is in force."""
        return bool(self._controls) or self._has_unconfirmed

    def close(self, name: EntryId, value: object, *, is_control: bool) -> None:
        """Put a change in force now, and leave it for the next save. It must not open any access."""
        self._unsaved[name] = value
        if is_control:
            self._controls.add(name)
        self._apply(name, value)

    def owed(self) -> frozenset[EntryId]:
        """Return the controls that wait for the next save."""
        return frozenset(self._controls & self._unsaved.keys())

    async def open(self, changes: StoreChanges) -> None:
        """Save the changes, and then put them in force. If this raises, none of them is."""
        if self.failure:
            raise StoreError(self.failure)
        rows = {name: self._encode(name, value) for name, value in changes.items()}
        self._pending.add(pending := _PendingChanges(changes, rows))
        try:
            with suppress(StoreError):  # Its own outcome counts, and not that of the save as a whole.
                await self.save()
        finally:
            if pending.refusal:
                self._pending.discard(pending)
        if pending.refusal:
            raise pending.refusal

    async def save(self, owed: Set[EntryId] = frozenset()) -> None:
        """Return once all that is in force has been saved, and what other replicas saved before is in force.

        An entry that is set aside is an error only if it is among those `owed`.
        """
        if self._next_save is None:
            self._next_save = asyncio.create_task(self._save_in_turn())
        if failure := await asyncio.shield(self._next_save):
            raise StoreError(failure)
        if owed & self.set_aside:
            raise StoreError("The store cannot hold it. See the proxy's log.")

    def save_last(self) -> None:
        """Save what is left, in the last moment of the process. A save that is under way may not have succeeded."""
        for pending in list(self._pending):
            pending.refusal = StoreError("The proxy is stopping.")
            self._finish(pending)
        try:
            self.database.save_last(self._encode_each(self._in_flight | self._unsaved))
        except StoreError as error:
            logger.error("The last changes to the store are lost. %s", error)

    async def _save_in_turn(self) -> str | None:
        async with self._save_lock:
            # This always yields, since mitmproxy's loop starts a task before `create_task` has returned it.
            await asyncio.sleep(_PAUSE_WHILE_FAILING if self.failure else 0)
            self._next_save = None
            try:
                with self._around_save():
                    await self._save()
            except StoreError as error:
                return str(error)
            return None

    async def _save(self) -> None:
        batch = list(self._pending)
        try:
            if self.database.completes_saves and (rows := _rows_of(batch)):
                await self._ask(self.database.prepare(rows))
            await self._commit([pending for pending in batch if not pending.refusal])
        except BaseException as error:
            for pending in self._pending:
                if pending.was_sent and self.database.completes_saves:
                    # Other replicas may already act on it, so it is too late to say that it was not done.
                    self._has_unconfirmed = True
                else:
                    pending.refusal = StoreError(str(error))
            raise
        finally:
            for pending in batch:
                self._finish(pending)
        if self.failure:
            logger.warning("The store answers again.")
        self.failure, self.saved_at, self._has_unconfirmed = None, time.monotonic(), False

    async def _commit(self, openings: list[_PendingChanges]) -> None:
        self._in_flight, self._unsaved = self._unsaved, {}
        for pending in openings:
            pending.was_sent = True
        try:
            await self._ask(self.database.save(self._encode_each(self._in_flight) | _rows_of(openings), self._receive))
        except BaseException:
            self._unsaved = self._in_flight | self._unsaved
            raise
        finally:
            self._in_flight = {}
        self._controls &= self._unsaved.keys()

    async def _ask(self, call: Awaitable[None]) -> None:
        try:
            await asyncio.wait_for(call, _TIMEOUT)
        except (StoreError, TimeoutError) as error:
            failure = str(error) or "The store does not answer."
            if not self.failure:
                logger.error("%s What needs the store is refused until it works again.", failure)
            self.failure = failure
            raise StoreError(failure) from None

    def _encode_each(self, changes: StoreChanges) -> Rows:
        rows: Rows = {}
        for name, value in changes.items():
            try:
                rows[name] = self._encode(name, value)
                self.set_aside.discard(name)
            except StoreError as error:
                if name not in self.set_aside:
                    logger.error("%s It is in force until a restart. Please report this.", error)
                self.set_aside.add(name)
        return rows

    def _encode(self, name: EntryId, value: object) -> str | None:
        """Return an entry's text. Raise `StoreError` unless the databases can hold it, and a restart can read it."""
        kind, key = name
        try:
            text = msgspec.json.encode(value)
            if len(key.encode()) + len(text) > _MAX_ENTRY:
                raise ValueError("it is too large")
            if value is None:
                return None
            msgspec.json.decode(text, type=self.tables[kind].shape)
            return text.decode()
        except (ValueError, TypeError, RecursionError) as error:
            raise StoreError(f"The store cannot hold this {kind} ({error}).") from None

    def _receive(self, name: EntryId, text: str | None) -> None:
        """Apply another replica's change, unless one of our own is about to replace it."""
        if name[0] in self.tables and name not in self._unsaved:
            try:
                value = text and self.tables[name[0]].decode(text)
            except msgspec.DecodeError as error:
                raise StoreError(f"The store holds a {name[0]} that cannot be read ({error}).") from None
            self._apply(name, value)

    def _finish(self, pending: _PendingChanges) -> None:
        """Put pending changes in force.

        If they were refused after they were sent, overwrite them, since the database may have them anyway.
        """
        self._pending.discard(pending)
        for (kind, key), value in pending.changes.items():
            if not pending.refusal:
                self.set_aside.discard((kind, key))
                self._apply((kind, key), value)
            elif pending.was_sent:
                self._unsaved[kind, key] = self.tables[kind].get(key)

    def _apply(self, name: EntryId, value: object) -> None:
        for pending in self._pending:
            if name in pending.changes:
                pending.refusal = WriteConflict("Someone else changed the same thing at the same moment.")
        self.tables[name[0]].apply(name[1], value)


def _rows_of(openings: Iterable[_PendingChanges]) -> Rows:
    return {name: text for pending in openings if not pending.refusal for name, text in pending.rows.items()}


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
