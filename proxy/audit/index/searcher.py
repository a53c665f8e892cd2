"""The proxy's side of the index. All work that is done for each record is left to the indexer's process."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from pathlib import Path

import msgspec

from egressgate.proxy.audit.files import size_of
from egressgate.proxy.audit.index.queries import Answer, Latest, Query, Search, Unanswered
from egressgate.proxy.audit.index.search import scan
from egressgate.proxy.common.child import Child
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.workers import Busy, Workers

_SCAN_ALLOWANCE = 2**23
"""How many bytes of the log the proxy reads itself, in its whole life. That costs about as much as to start the
indexer, so a proxy that serves one short command never needs one."""
_LEAST_SCAN = 2**14
_WORTH_INDEXING = 2**20
_LOOK_EVERY = 30.0
_MOST_WAITING = 200
_LONGEST_WAIT = 20.0
_HUNG_AFTER = 20.0


class Searcher:
    def __init__(self, log: Path, folder: Path, write_counts_of: Callable[[str], None] = lambda client: None) -> None:
        """`folder` is where the index is kept. Nothing is started or written until it is needed.

        `write_counts_of` is called before a query about one client, so that the answer has the end of a flood too.
        """
        self._log, self._folder, self._write_counts_of = log, folder, write_counts_of
        paths = [str(log.absolute()), str(folder.absolute())]
        self._child = Child(
            "the indexer", "egressgate.proxy.audit.index", paths, on_message=self._hear, on_exit=self._hear
        )
        self._thread = Workers("the audit log's reader", backlog=_MOST_WAITING)
        self._allowance = _SCAN_ALLOWANCE
        self._waiting = 0
        self._turn, self._long_turn = asyncio.Lock(), asyncio.Lock()
        self._reply: asyncio.Future[bytes] | None = None
        self._exchanges: set[asyncio.Task[bytes]] = set()

    async def index_when_needed(self) -> None:
        """Start the indexer once the log is large, or if there is an index that must follow the log's retention."""
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            with suppress(Busy, OSError):
                if await self._thread.run(lambda: self._folder.exists() or size_of(self._log) > _WORTH_INDEXING):
                    return self._child.start()

    def stop(self) -> None:
        self._child.stop()

    async def ask(self, query: Query) -> Answer:
        """Answer a query, from every record that was written before this call. Raises `Busy` or `Unanswered`."""
        if query.wanted.client:
            self._write_counts_of(query.wanted.client)
        if isinstance(query, Search) and query.needs_no_index and self._allowance > 0:
            answer = await self._thread.run(self._scan_if_cheap, query)
            if answer:
                return answer
        is_short = isinstance(query, Latest) or (isinstance(query, Search) and query.after is None)
        self._allowance = 0
        self._child.start()
        async with self._place_in_line(is_short):
            await self._turn.acquire()
        # The indexer will answer even if the caller gives up, and that answer must not go to the next caller.
        exchange = asyncio.create_task(self._exchange(msgspec.json.encode(query)))
        self._exchanges.add(exchange)
        exchange.add_done_callback(self._exchanges.discard)
        if not (reply := await asyncio.shield(exchange)):
            raise Unanswered("The indexer stopped while it worked on this, and is starting again. Try again.")
        answer = msgspec.json.decode(reply, type=Answer)
        if answer.error:
            raise Unanswered(answer.error)
        return answer

    def _scan_if_cheap(self, search: Search) -> Answer | None:
        try:
            self._allowance -= max(size_of(self._log), _LEAST_SCAN)
            return scan(self._log, search) if self._allowance >= 0 else None
        except (SetupError, OSError) as error:
            raise Unanswered(str(error)) from None

    @asynccontextmanager
    async def _place_in_line(self, is_short: bool) -> AsyncIterator[None]:
        """Bound the wait for the indexer. Summaries and exports queue apart, so that they cannot crowd out searches."""
        busy = Busy("Too many searches of the audit log are waiting. Try again later.")
        if self._waiting >= (_MOST_WAITING if is_short else _MOST_WAITING // 2):
            raise busy
        self._waiting += 1
        try:
            async with asyncio.timeout(_LONGEST_WAIT), nullcontext() if is_short else self._long_turn:
                yield
        except TimeoutError:
            raise busy from None
        finally:
            self._waiting -= 1

    async def _exchange(self, message: bytes) -> bytes:
        """Send a query, and once more if the indexer dies on it. Then give up the turn, which the caller has taken."""
        try:
            async with asyncio.timeout(_HUNG_AFTER):
                return await self._send(message) or await self._send(message)
        except TimeoutError:
            self._child.restart()
            return b""
        finally:
            self._turn.release()

    async def _send(self, message: bytes) -> bytes:
        await self._child.send(message)
        self._reply = asyncio.get_running_loop().create_future()
        return await self._reply

    def _hear(self, reply: bytes = b"") -> None:
        """Take the indexer's answer. An empty one means that the indexer has ended."""
        if self._reply and not self._reply.done():
            self._reply.set_result(reply)
