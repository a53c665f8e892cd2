"""What a session asks of the code that speaks one version of HTTP to one peer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from egressgate.proxy.http.messages import Ending, Part, RequestHead, Reset

type Received = Iterator[tuple[int, Part | Reset]]
"""Parts, each with the number of its exchange. That is the client's stream id in HTTP/2."""


class Side(ABC):
    congested = False
    """Whether its connection has more to send than the peer is taking."""
    reading = True
    ending: Ending | None = None
    """Set when its connection is to be closed, once all of its output has been sent."""

    @abstractmethod
    def receive(self, data: bytes) -> Received: ...

    @abstractmethod
    def receive_end(self, ending: Ending) -> Received:
        """The peer will send no more."""

    @abstractmethod
    def send(self, number: int, part: Part) -> None: ...

    @abstractmethod
    def finish(self, number: int, reset: Reset | None = None) -> None:
        """The exchange is over. Whatever of it has not been sent or received by now never will be."""

    def advance(self) -> None:  # noqa: B027
        """Write what had to wait, as far as the peer now takes it."""

    @abstractmethod
    def is_backed_up(self, number: int) -> bool:
        """Return whether more bytes of this exchange would only wait here."""

    @abstractmethod
    def regulate(self, is_blocked: Callable[[int], bool]) -> bool:
        """Let the peer send more for the exchanges that are not blocked. Return whether to go on reading from it."""

    @abstractmethod
    def take_output(self) -> bytes: ...


class ClientSide(Side):
    """It raises `Malformed` or `HeadTooLarge` for what the client may not send."""

    is_multiplexed: bool
    has_unread = False
    """Whether bytes that came earlier can be read now, by receiving none."""

    @property
    @abstractmethod
    def awaits_head(self) -> bool:
        """Whether the client owes the rest of a head, or its first, and so is held to a deadline."""

    @abstractmethod
    def unreadable_requests(self) -> list[int]:
        """Return the numbers under which to answer what never became an exchange."""

    @abstractmethod
    def close_when_idle(self) -> None:
        """Take no new requests, and end once those under way have been answered."""


class OriginSide(Side):
    """It reports every failure as a `Reset` of the exchanges that it concerns."""

    @property
    @abstractmethod
    def is_idle(self) -> bool:
        """Whether it carries no exchange."""

    @abstractmethod
    def takes(self, head: RequestHead) -> bool:
        """Return whether this request can be sent on it now."""
