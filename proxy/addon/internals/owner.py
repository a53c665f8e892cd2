"""What passes between the layers and the handler that runs them."""

from dataclasses import dataclass
from typing import Protocol

from mitmproxy.http import HTTPFlow
from mitmproxy.proxy import events

from egressgate.proxy.policy.decision import Decision
from egressgate.proxy.policy.destination import Malformed


class Owner(Protocol):
    @property
    def draining(self) -> bool: ...

    def head_received(self) -> None: ...

    # These end the connection.

    def head_malformed(self, error: Malformed) -> None: ...
    def head_too_large(self) -> None: ...
    def origin_broke(self, why: str = ...) -> None: ...

    # These concern one HTTP/2 request.

    def origin_fault(self) -> Decision: ...
    def request_over(self, flow: HTTPFlow) -> None: ...
    def charge(self, flow: HTTPFlow, count: int) -> Decision | None:
        """The refusal, if this many bytes may not go to the origin."""


@dataclass
class LastWords(events.Event):
    """Give this refusal to whichever requests still wait for an answer."""

    decision: Decision


@dataclass
class TurnDown(events.Event):
    """Give this refusal to one HTTP/2 request. The others go on."""

    flow: HTTPFlow
    decision: Decision
