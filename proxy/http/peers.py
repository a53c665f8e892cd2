"""What an exchange asks of the code that speaks one version of HTTP."""

from collections.abc import Callable
from typing import Protocol

from egressgate.proxy.http.messages import Body, Headers, Message, Request, Reset, Response


class Meter(Protocol):
    bytes_down: int


class Recipient(Protocol):
    """It raises `BadMessage` for a body that is longer or shorter than its head says."""

    def send(self, data: bytes) -> None:
        """Send a piece of the body, now or later."""

    def end(self, message: Message) -> None: ...

    @property
    def is_backed_up(self) -> bool:
        """Whether some of what it was sent still waits here."""

    async def drain(self) -> None: ...


class ClientPeer(Recipient, Protocol):
    """A request's body raises `Malformed` or `HeadTooLarge` for what the client may not send, or `ClientReset`."""

    is_multiplexed: bool
    on_reset: Callable[[Reset], None] | None
    """Called if it gives up, whatever the exchange is doing then."""

    def send_head(self, response: Response) -> None: ...

    def switch(self, request: Request) -> Body:
        """Return what it sends after a 101."""

    def finish(self, reset: Reset | None) -> None:
        """The exchange is over. Whatever of it has not been sent or received by now never will be."""


class OriginPeer(Recipient, Protocol):
    """It reports every failure by raising `OriginReset`."""

    async def read_response(self, meter: Meter) -> Response:
        """Return the next response, which may be interim. Its bytes are added to `meter` as they come."""

    def when_gone(self, callback: Callable[[], object]) -> None:
        """Call back once it takes no more of the request."""

    def finish(self) -> None:
        """The exchange is over, whole or not."""


class NoOrigin:
    """The `OriginPeer` of a request that a filter answers, and that has no body."""

    is_backed_up = False

    async def read_response(self, meter: Meter) -> Response:
        return Response(200, Headers(), 0, has_body=False, reason="OK")

    def send(self, data: bytes) -> None: ...

    def end(self, message: Message) -> None: ...

    async def drain(self) -> None: ...

    def when_gone(self, callback: Callable[[], object]) -> None: ...

    def finish(self) -> None: ...
