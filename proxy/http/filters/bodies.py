"""What the filters that read bodies share: holding them within the limits, decoding them, and taking turns."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager

from egressgate.proxy.common.units import format_size
from egressgate.proxy.content.encodings import PIECE, Decoder, decoder_for
from egressgate.proxy.content.errors import TooLarge, Unreadable
from egressgate.proxy.content.event_stream import EventSplitter
from egressgate.proxy.http.filters.base import Wait
from egressgate.proxy.http.filters.permit import RequestPermit
from egressgate.proxy.http.messages import Headers, RequestHead, ResponseHead, ResponsePart
from egressgate.proxy.policy.decision import Reason

EVENT_STREAM = "text/event-stream"
_WORK_IN_A_TURN = 2**20
"""After as much work as scanning this many bytes takes, other clients get a turn."""


@contextmanager
def refusing_unreadable(permit: RequestPermit, what: str = "request") -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        reason = Reason.BODY_TOO_LARGE if isinstance(error, TooLarge) else Reason.CONTENT_UNREADABLE
        raise permit.refuse(reason, f"Rule {permit.decision.rule} must read this {what}, but {error}.") from None


def reserve(permit: RequestPermit, count: int) -> None:
    """Take memory from the pool that all clients share, or refuse."""
    if not permit.bodies.take(count):
        detail = "Too many large bodies are being held at once. Try again, or raise --max-held."
        raise permit.refuse(Reason.BODY_TOO_LARGE, detail, retry_after=1)


def check_size(permit: RequestPermit, size: int) -> None:
    if size > permit.bodies.limit:
        raise TooLarge(f"it is over {format_size(permit.bodies.limit)}. Make it smaller, or raise --max-body")


def decoder_of(permit: RequestPermit, head: RequestHead | ResponseHead) -> Decoder | None:
    if head.headers.words("transfer-encoding") not in ([], ["chunked"]):
        raise Unreadable("it has a Transfer-Encoding other than chunked")
    if decoder := decoder_for(head.headers.words("content-encoding")):
        reserve(permit, decoder.memory)
    return decoder


def media_type(headers: Headers) -> str:
    return (headers.get("content-type") or "").partition(";")[0].strip().lower()


def in_turn[T](permit: RequestPermit, read: Callable[[], T], *, is_quick: bool) -> Generator[Wait, None, T]:
    """Return what `read` does. Unless it is quick it runs in a thread, so that other clients are served meanwhile."""
    if is_quick:
        return read()
    outcome: list[T | Unreadable] = []

    async def work() -> None:
        try:
            outcome.append(await permit.bodies.run(read))
        except Unreadable as error:
            outcome.append(error)

    yield Wait(work)
    if isinstance(result := outcome.pop(), Unreadable):
        raise result
    return result


class Pace:
    """Pauses a filter whose work on one part is not bounded by the part's size, as when it decompresses."""

    __slots__ = ("_permit", "_work")

    def __init__(self, permit: RequestPermit) -> None:
        self._permit, self._work = permit, 0

    def after(self, work: int) -> tuple[Wait, ...]:
        self._work += work
        if self._work < _WORK_IN_A_TURN:
            return ()
        self._work = 0
        return (Wait(self._permit.bodies.pause),)


class HeldBody:
    """A body that is kept whole, decoded, within --max-body."""

    def __init__(self, permit: RequestPermit, head: RequestHead | ResponseHead, *, decodes: bool = True) -> None:
        check_size(permit, head.length or 0)
        self._permit, self._decoder, self._pace = permit, decoder_of(permit, head) if decodes else None, Pace(permit)
        self._data = bytearray()
        self._received = self._reserved = 0

    def add(self, data: bytes) -> Iterator[Wait]:
        self._received += len(data)
        for piece in self._decoder.feed(data) if self._decoder else (data,):
            check_size(self._permit, max(len(self._data) + len(piece), self._received))
            reserve(self._permit, len(piece))
            self._reserved += len(piece)
            self._data += piece
            yield from self._pace.after(PIECE if self._decoder else 0)

    def take(self) -> bytes:
        if self._decoder:
            self._decoder.finish()
        data, self._data = bytes(self._data), bytearray()
        return data

    def release(self) -> None:
        """Give back its memory, once the body has gone on."""
        self._permit.bodies.give_back(self._reserved)
        self._reserved = 0


class HeldEvents:
    """An event stream, of which only the event that is under way is kept."""

    def __init__(self, permit: RequestPermit) -> None:
        self._permit, self._splitter = permit, EventSplitter()

    def add(self, part: ResponsePart) -> list[bytes]:
        """Return the events that are now whole. At the end, return whatever is left as one."""
        rest = self._splitter.rest
        if not isinstance(part, bytes):
            return [bytes(rest)] if rest else []
        self._permit.bodies.give_back(len(rest))
        events = self._splitter.feed(part)
        check_size(self._permit, len(rest))
        reserve(self._permit, len(rest))
        return events
