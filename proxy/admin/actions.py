"""What every admin action goes through.

One that opens access counts only once it is on record and in the store. One that closes access acts first, whatever
then fails. The store's writer keeps that rule; this puts it on record and into HTTP.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Iterable
from itertools import batched

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.routing import Route

from egressgate.proxy.access.store.store import Store
from egressgate.proxy.access.store.writer import StoreError, WriteConflict
from egressgate.proxy.admin import auth
from egressgate.proxy.audit.chain import Record
from egressgate.proxy.audit.index.queries import MOST_ROWS
from egressgate.proxy.common.units import format_size, parse_count
from egressgate.proxy.gate.recorder import Recorder

_RECORDED_AT_ONCE = 256
_MAX_BODY = 2**20


class UrgentRoute(Route):
    """A route that does not wait to hear from the store first, because it closes access or has no need of the store."""


async def read_body[T](request: Request, shape: type[T]) -> T:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > _MAX_BODY:
            raise HTTPException(413, f"The request's body is over {format_size(_MAX_BODY)}. Make it smaller.")
    auth.caller(request)  # The token may have been removed while the body came.
    try:
        return msgspec.json.decode(body or b"{}", type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise HTTPException(400, f"Bad request body: {error}.") from None


def checked[T](name: str, parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise HTTPException(400, f"Bad `{name}`: {error}.") from None


def read_limit(request: Request) -> int:
    return min(checked("limit", parse_count, request.query_params.get("limit", "100")), MOST_ROWS)


class Actions:
    def __init__(self, store: Store, recorder: Recorder) -> None:
        self._store = store
        self._recorder = recorder
        self._under_way: set[Hashable] = set()

    async def open(self, event: str, record: Record, what: Hashable, do: Callable[[], Awaitable[None]]) -> None:
        """Record an action that opens access, and then do it. `what` names the thing that two may not open at once."""
        if failure := self._store.writer.failure:
            raise HTTPException(503, f"{failure} This was not done.")
        if what in self._under_way:
            raise HTTPException(409, "Someone else is doing the same at this moment. This was not done.")
        if not self._recorder.write_ahead(event, record):
            raise HTTPException(503, "The audit log cannot be written, so this was not done.")
        self._under_way.add(what)
        try:
            await do()
        except (StoreError, WriteConflict) as error:
            self._recorder.write(event, record | {"action": "undone"})
            raise HTTPException(
                409 if isinstance(error, WriteConflict) else 503, f"{error} This was not done."
            ) from None
        finally:
            self._under_way.remove(what)

    async def close(self, event: str, records: Iterable[Record]) -> None:
        """Record and save an action that closes access, which the caller has just put in force."""
        owed = self._store.writer.owed()
        await self.record(event, records)
        try:
            await self._store.writer.save(owed)
        except StoreError as error:
            where = "at this replica only" if self._store.shared else "but would not yet survive a restart"
            raise HTTPException(503, f"This is in force, {where}. {error}") from None

    async def record(self, event: str, records: Iterable[Record]) -> None:
        """Write many records without holding up traffic."""
        for some in batched(records, _RECORDED_AT_ONCE):
            for record in some:
                self._recorder.write_next(event, record)
            await asyncio.sleep(0)
