"""One request and its response, and the filters that each passes through."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

from egressgate.proxy.http.filters.base import Filter, Later, Wait
from egressgate.proxy.http.messages import Part, RequestHead
from egressgate.proxy.http.side import OriginSide
from egressgate.proxy.policy.decision import Reason

type Step = Callable[[Any], Iterable[Part | Wait | Later]]

_NOT_PARTS = frozenset((Wait, Later))


class Pipeline:
    """One direction of an exchange. While it waits, parts queue up in order."""

    __slots__ = ("_queue", "_running", "steps", "timers", "waiting")

    def __init__(self, *, waiting: bool) -> None:
        self.steps: Sequence[Step] = ()
        self.waiting = waiting
        self.timers: list[tuple[Later, int]] = []
        """Those that have yet to be started, each with the step that comes after its filter."""
        self._queue: deque[Part | bytearray] = deque()
        self._running: Iterator[Part | Wait] | None = None

    def add(self, part: Part) -> None:
        if not (self.waiting and isinstance(part, bytes)):
            self._queue.append(part)
        elif self._queue and isinstance(last := self._queue[-1], bytearray):
            last += part  # Flow control limits how many bytes wait, but not in how many pieces.
        else:
            self._queue.append(bytearray(part))

    def call_back(self, later: Later, at: int) -> None:
        """Have `run` go on with what a timer's filter now gives. The pipeline must not be waiting."""
        self._running = self._each_through(_called(later), at)

    def run(self) -> Iterator[Part | Wait]:
        """Yield what comes out of the last filter, until the queue is empty or a filter has to wait."""
        while not self.waiting and (self._running or self._queue):
            if self._running is None:
                part = self._queue.popleft()
                self._running = self._through(bytes(part) if isinstance(part, bytearray) else part, 0)
            for result in self._running:
                if isinstance(result, Wait):
                    self.waiting = True
                    yield result
                    return
                yield result
            self._running = None

    def _through(self, part: Part, at: int) -> Iterator[Part | Wait]:
        for step in self.steps[at:]:
            results, at = step(part), at + 1
            if type(results) is not tuple or len(results) != 1 or type(only := results[0]) in _NOT_PARTS:
                return self._each_through(results, at)
            part = only  # type: ignore[assignment]  # Most filters turn one part into one, which needs no generator.
        return iter((part,))

    def _each_through(self, results: Iterable[Part | Wait | Later], at: int) -> Iterator[Part | Wait]:
        for result in results:
            if isinstance(result, Later):
                self.timers.append((result, at))
            else:
                yield from (result,) if isinstance(result, Wait) else self._through(result, at)


def _called(later: Later) -> Iterator[Part | Wait | Later]:
    """Put off the call until the pipeline runs, where a refusal is caught."""
    yield from later.then()


class Exchange:
    def __init__(self, number: int, head: RequestHead) -> None:
        self.number = number
        self.head = head
        """As the client sent it."""
        self.filters: Sequence[Filter] = ()
        self.upward = Pipeline(waiting=True)
        self.downward = Pipeline(waiting=False)
        self.is_judged = False
        self.place: Hashable = None
        self.origin: OriginSide | None = None
        self.outbox: list[Part] = []
        """What has passed the filters, while there is no connection to send it on."""
        self.request_ended = self.origin_ended = self.response_ended = False
        self.status: int | None = None
        """That of the final response, once its head has gone to the client."""
        self.outcome: Reason | None = None
        """Set when it is over."""

    def use(self, filters: Sequence[Filter]) -> None:
        """A request passes the filters in this order, and its response in the opposite one."""
        self.filters = filters
        self.upward.steps = [each.request for each in filters if type(each).request is not Filter.request]
        self.downward.steps = [each.response for each in filters[::-1] if type(each).response is not Filter.response]
