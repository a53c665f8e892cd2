"""What a session is told, and what it asks for in return. Events are named for what happened; commands are orders."""

from collections.abc import Hashable, Sequence

from msgspec import Struct

from egressgate.proxy.http.exchange import Exchange, Pipeline
from egressgate.proxy.http.filters.base import Filter, Later, Wait
from egressgate.proxy.http.messages import Ending, HeadTooLarge
from egressgate.proxy.policy.decision import Decision
from egressgate.proxy.policy.destination import Malformed

CLIENT = 0
"""The client's number among the peers. Each connection to an origin gets another."""


class DataReceived(Struct):
    peer: int
    data: bytes


class PeerClosed(Struct):
    peer: int
    ending: Ending


class CongestionChanged(Struct):
    peer: int
    congested: bool


class Admitted(Struct):
    exchange: Exchange
    filters: Sequence[Filter]
    place: Hashable
    """Requests with equal places may share a connection to the origin."""


class Denied(Struct):
    """One request is refused, or cannot be delivered."""

    exchange: Exchange
    decision: Decision


class WaitEnded(Struct):
    exchange: Exchange
    pipeline: Pipeline


class TimerEnded(Struct):
    exchange: Exchange
    pipeline: Pipeline
    timer: tuple[Later, int]


class OriginOpened(Struct):
    peer: int
    is_http2: bool


class OriginUnreachable(Struct):
    peer: int
    decision: Decision


class Rejected(Struct):
    """The whole connection is refused."""

    decision: Decision


class DrainBegun(Struct):
    """The proxy is stopping."""


class Send(Struct):
    peer: int
    data: bytes


class SetReading(Struct):
    peer: int
    reading: bool


class Close(Struct):
    peer: int
    ending: Ending


class Admit(Struct):
    """Answer with `Admitted` or `Denied`, even if the exchange is over by then."""

    exchange: Exchange


class Await(Struct):
    """Answer with `WaitEnded` or `Denied`."""

    exchange: Exchange
    pipeline: Pipeline
    wait: Wait


class StartTimer(Struct):
    """Answer with this event, once its timer's seconds have passed."""

    ended: TimerEnded


class OpenOrigin(Struct):
    """Answer with `OriginOpened` or `OriginUnreachable`."""

    peer: int
    exchange: Exchange


class ReportOrigin(Struct):
    """The origin gave no response. Answer with `Denied`."""

    exchange: Exchange


class ReportClient(Struct):
    """The client broke the protocol. Answer with `Rejected`."""

    error: Malformed | HeadTooLarge


class Finish(Struct):
    """An exchange is over, however it ended."""

    exchange: Exchange


type Event = (
    DataReceived
    | PeerClosed
    | CongestionChanged
    | Admitted
    | Denied
    | WaitEnded
    | TimerEnded
    | OriginOpened
    | OriginUnreachable
    | Rejected
    | DrainBegun
)
type Command = (
    Send | SetReading | Close | Admit | Await | StartTimer | OpenOrigin | ReportOrigin | ReportClient | Finish
)
