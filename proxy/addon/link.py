"""A connection to one peer, as the HTTP layer's handler sees it, with or without TLS."""

from collections.abc import Callable

from egressgate.proxy.http import events
from egressgate.proxy.http.events import Event
from egressgate.proxy.http.messages import Ending
from egressgate.proxy.net.stream import Stream


class Link:
    """Turns what happens on a socket into events. This one is for plain HTTP."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._peer = 0
        self._tell: Callable[[Event], None] | None = None
        self._is_congested = False

    def start(self, peer: int, tell: Callable[[Event], None]) -> None:
        self._peer, self._tell = peer, tell
        self.stream.start(self)

    def send(self, data: bytes) -> None:
        self.stream.send(data)
        if self.stream.unsent and not self._is_congested:
            self._is_congested = True
            self._emit(events.CongestionChanged(self._peer, True))

    def say_goodbye(self) -> None:
        """Mark the end of the stream as intended, where the protocol has a way to."""

    def stop(self) -> None:
        """Give no more events."""
        self._tell = None

    def close(self, *, reset: bool = False) -> None:
        self.stop()
        self.stream.close(reset=reset)

    def data_received(self, data: bytes) -> None:
        self._emit(events.DataReceived(self._peer, data))

    def ended(self, *, reset: bool) -> None:
        self._emit(events.PeerClosed(self._peer, Ending.RESET if reset else Ending.CLEAN))

    def write_failed(self) -> None:
        if self._peer == events.CLIENT:  # An origin may have answered early, so that one is read to its end.
            self._emit(events.PeerClosed(self._peer, Ending.RESET))

    def drained(self) -> None:
        self._is_congested = False
        self._emit(events.CongestionChanged(self._peer, False))

    def _emit(self, event: Event) -> None:
        if self._tell:
            self._tell(event)
