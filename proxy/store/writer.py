"""The one rule for changing the store, whichever database is behind it.

What closes access acts at once, and is then saved, however many tries that takes. What opens access acts only once it
is saved, and is never tried again. So traffic is never more open than what a restart would find.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec

from egressgate.proxy.common.errors import EgressError
from egressgate.proxy.store.database import Database, EntryId, Rows, StoreError

logger = logging.getLogger(__name__)

_TIMEOUT = 4
"""The time limit of one save, in seconds. The databases' own shorter limits do not cover a hung disk or resolver."""
_PAUSE_WHILE_FAILING = 0.1

type Changes = dict[EntryId, object]
"""The new value of each entry, or None to delete it."""


class WriteConflict(EgressError):
    """An entry was changed by someone else while a change that opens access was being saved."""


class Entries(Protocol):
    """The entries of one kind, in memory."""

    @property
    def shape(self) -> type[Any]: ...

    def get(self, key: str) -> object: ...

    def apply(self, key: str, value: Any) -> None: ...


@dataclass(eq=False)
class _PendingChanges:
    """Changes that open access, and wait to be saved."""

    changes: Changes
    refusal: EgressError | None = None


class Writer:
    """Saves run one after another, and all who wait share the next one."""

    def __init__(
        self, database: Database, around_save: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> None:
        self.database = database
        self.tables: dict[str, Entries] = {}
        self.failure: str | None = None
        """Why the last save failed, if it did."""
        self.saved_at = time.monotonic()
        self._around_save = around_save
        self._unsaved: Changes = {}
        self._in_flight: Changes = {}
        self._pending: set[_PendingChanges] = set()
        self._save_lock = asyncio.Lock()
        self._next_save: asyncio.Task[str | None] | None = None

    def close(self, name: EntryId, value: object) -> None:
        """Put a change in force now, and leave it for the next save. It must not open any access."""
        self._unsaved[name] = value
        self._apply(name, value)

    async def open(self, changes: Changes) -> None:
        """Save the changes, and then put them in force. If this raises, none of them is."""
        if self.failure:
            raise StoreError(self.failure)
        self._pending.add(pending := _PendingChanges(changes))
        try:
            await self.save()
        finally:
            if pending.refusal:
                self._pending.discard(pending)
        if pending.refusal:
            raise pending.refusal

    async def save(self) -> None:
        """Return once all that is in force has been saved, and what other replicas saved before is in force."""
        if self._next_save is None:
            self._next_save = asyncio.create_task(self._save_in_turn())
        if failure := await asyncio.shield(self._next_save):
            raise StoreError(failure)

    def save_last(self) -> None:
        """Save what is left, in the last moment of the process. A save that is under way may not have succeeded."""
        for pending in list(self._pending):
            pending.refusal = StoreError("The proxy is stopping.")
            self._finish(pending)
        try:
            self.database.save_last(_encoded(self._in_flight | self._unsaved))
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
        sent = [pending for pending in self._pending if not pending.refusal]
        wanted = {name: value for pending in sent for name, value in pending.changes.items()}
        self._in_flight, self._unsaved = self._unsaved, {}
        try:
            await self._send(_encoded(self._in_flight | wanted))
        except BaseException as error:
            self._unsaved = self._in_flight | self._unsaved
            for pending in self._pending:
                pending.refusal = StoreError(str(error))
            raise
        finally:
            self._in_flight = {}
            for pending in sent:
                self._finish(pending)

    async def _send(self, rows: Rows) -> None:
        try:
            await asyncio.wait_for(self.database.save(rows, self._apply_remote), _TIMEOUT)
        except (StoreError, TimeoutError) as error:
            failure = str(error) or "The store does not answer."
            if not self.failure:
                logger.error("%s What needs the store is refused until it works again.", failure)
            self.failure = failure
            raise StoreError(failure) from None
        if self.failure:
            logger.warning("The store answers again.")
        self.failure, self.saved_at = None, time.monotonic()

    def _apply_remote(self, name: EntryId, text: str | None) -> None:
        """Apply another replica's change, unless one of our own is about to replace it."""
        if name[0] in self.tables and name not in self._unsaved:
            try:
                value = text and msgspec.json.decode(text, type=self.tables[name[0]].shape)
            except msgspec.DecodeError as error:
                raise StoreError(f"The store holds a {name[0]} that cannot be read ({error}).") from None
            self._apply(name, value)

    def _finish(self, pending: _PendingChanges) -> None:
        """Put pending changes in force.

        If they were refused, overwrite them, since the database may have them anyway.
        """
        self._pending.discard(pending)
        for (kind, key), value in pending.changes.items():
            if pending.refusal:
                self._unsaved[kind, key] = self.tables[kind].get(key)
            else:
                self._apply((kind, key), value)

    def _apply(self, name: EntryId, value: object) -> None:
        for pending in self._pending:
            if name in pending.changes:
                pending.refusal = WriteConflict("Someone else changed the same thing at the same moment.")
        self.tables[name[0]].apply(name[1], value)


def _encoded(changes: Changes) -> Rows:
    return {name: None if value is None else msgspec.json.encode(value).decode() for name, value in changes.items()}
