"""One client's connection: its exchanges, and the connections to origins that carry them.

No part of a request reaches an origin before the request is admitted and that part has passed its filters. A peer is
read only while what it sends has somewhere to go, so memory does not grow with a transfer.
"""

from collections.abc import Callable
from typing import Any

from h2.errors import ErrorCodes

from egressgate.proxy.http import events
from egressgate.proxy.http.events import CLIENT, Command, Event
from egressgate.proxy.http.exchange import Exchange, Pipeline
from egressgate.proxy.http.filters.base import Reply, Wait
from egressgate.proxy.http.messages import (
    END,
    End,
    Ending,
    Headers,
    HeadTooLarge,
    Part,
    RequestHead,
    Reset,
    ResponseHead,
)
from egressgate.proxy.http.pool import OriginPool
from egressgate.proxy.http.refusals import is_challenge, reply_to
from egressgate.proxy.http.side import ClientSide, Received, Side
from egressgate.proxy.policy.decision import Decision, Reason
from egressgate.proxy.policy.destination import Malformed
from egressgate.proxy.policy.refused import Refused

_MOST_EXCHANGES = 200
"""A request that is cancelled keeps its place until it has been judged, so cancelling makes no room for more."""
_SAFE_TO_REPEAT = ("GET", "HEAD", "OPTIONS")
_CONTINUE = ResponseHead(100, Headers(), has_body=False, reason="Continue")


class Session:
    def __init__(self, client: ClientSide) -> None:
        self.client = client
        self.refusal: Decision | None = None
        """The refusal with which the connection ends, if it does."""
        self._exchanges: dict[int, Exchange] = {}
        self._stalled: list[Exchange] = []
        """Those whose response goes on once the client has taken what it has been sent."""
        self._timed: dict[Pipeline, Exchange] = {}
        """The pipelines that have timers to start."""
        self._pool = OriginPool()
        self._commands: list[Command] = []

    def handle(self, event: Event) -> list[Command]:
        _HANDLERS[type(event)](self, event)
        if self._stalled:
            self.client.advance()
            stalled, self._stalled = self._stalled, []
            for exchange in (each for each in stalled if not each.outcome):
                self._wait_ended(events.WaitEnded(exchange, exchange.downward))
        while self.client.has_unread:
            self._from_client(self.client.receive(b""))
        if self._pool.waiting:
            self._commands += self._pool.open_more()
        origins = list(self._pool.sides.items())
        for _, origin in origins:
            origin.advance()
        self.client.advance()
        self._settle(CLIENT, self.client, self._is_blocked_upward)
        for peer, origin in origins:
            self._settle(peer, origin, self._is_blocked_downward)
        if self._timed:
            self._start_timers()
        commands, self._commands = self._commands, []
        return commands

    def close(self, reason: Reason) -> list[Exchange]:
        """End every exchange, since the client's connection is ending. Return them."""
        exchanges = [exchange for exchange in self._exchanges.values() if not exchange.outcome]
        for exchange in exchanges:
            exchange.outcome = reason
        return exchanges

    # Events.

    def _data_received(self, event: events.DataReceived) -> None:
        if event.peer == CLIENT:
            self._from_client(self.client.receive(event.data))
        elif origin := self._pool.sides.get(event.peer):
            self._from_origin(origin.receive(event.data))

    def _peer_closed(self, event: events.PeerClosed) -> None:
        if event.peer == CLIENT:
            self._from_client(self.client.receive_end(event.ending))
        elif origin := self._pool.sides.get(event.peer):
            self._from_origin(origin.receive_end(event.ending))

    def _congestion_changed(self, event: events.CongestionChanged) -> None:
        if side := self.client if event.peer == CLIENT else self._pool.sides.get(event.peer):
            side.congested = event.congested

    def _admitted(self, event: events.Admitted) -> None:
        exchange = event.exchange
        exchange.is_judged, exchange.place = True, event.place
        if exchange.outcome:
            return self._forget(exchange)
        exchange.use(event.filters)
        return self._resume(exchange, exchange.upward)

    def _denied(self, event: events.Denied) -> None:
        event.exchange.is_judged = True
        self._refuse(event.exchange, event.decision)

    def _wait_ended(self, event: events.WaitEnded) -> None:
        if event.pipeline is event.exchange.downward and self.client.is_backed_up(event.exchange.number):
            self._stalled.append(event.exchange)  # A filter that decompresses has more to give than was read.
        else:
            self._resume(event.exchange, event.pipeline)

    def _timer_ended(self, event: events.TimerEnded) -> None:
        if self._is_blocked(event.exchange, event.pipeline):
            event.pipeline.timers.append(event.timer)
            self._timed[event.pipeline] = event.exchange
        else:
            event.pipeline.call_back(*event.timer)
            self._run(event.exchange, event.pipeline)

    def _origin_opened(self, event: events.OriginOpened) -> None:
        self._pool.opened(event.peer, is_http2=event.is_http2)

    def _origin_unreachable(self, event: events.OriginUnreachable) -> None:
        for exchange in self._pool.failed(event.peer):
            self._refuse(exchange, event.decision)

    def _rejected(self, event: events.Rejected) -> None:
        self.refusal = event.decision
        self.client.close_when_idle()
        for number in self.client.unreadable_requests():
            self._send_reply(number, reply_to(None, event.decision, close=True))
        for exchange in list(self._exchanges.values()):
            self._refuse(exchange, event.decision, close=True)
        self.client.ending = self.client.ending or Ending.CLEAN

    def _drain_begun(self, event: events.DrainBegun) -> None:
        self.client.close_when_idle()

    # What the peers say.

    def _from_client(self, received: Received) -> None:
        try:
            for number, part in received:
                if isinstance(part, RequestHead):
                    self._begin(number, part)
                elif (exchange := self._exchanges.get(number)) is None or exchange.outcome:
                    continue
                elif isinstance(part, Reset):
                    self._finish(exchange, Reason.DONE if exchange.status == 101 else Reason.RESET, part)
                else:
                    exchange.upward.add(part)
                    self._run(exchange, exchange.upward)
        except (Malformed, HeadTooLarge) as error:
            self._commands.append(events.ReportClient(error))

    def _begin(self, number: int, head: RequestHead) -> None:
        if len(self._exchanges) >= _MOST_EXCHANGES:
            self.client.finish(number, Reset(ErrorCodes.REFUSED_STREAM))
            return
        exchange = self._exchanges[number] = Exchange(number, head)
        exchange.upward.add(head)
        self._commands.append(events.Admit(exchange))

    def _from_origin(self, received: Received) -> None:
        for number, part in received:
            if (exchange := self._exchanges.get(number)) is None or exchange.outcome:
                continue
            if isinstance(part, Reset):
                self._origin_failed(exchange, part)
            else:
                exchange.origin_ended = isinstance(part, End)
                exchange.downward.add(part)
                self._run(exchange, exchange.downward)

    def _origin_failed(self, exchange: Exchange, reset: Reset) -> None:
        if exchange.origin_ended:  # A whole response stays whole. The origin only wants no more of the request.
            exchange.request_ended = True
            self._finish_if_complete(exchange)
        elif exchange.status or (reset.code is not None if self.client.is_multiplexed else reset.may_retry):
            self._finish(exchange, Reason.ORIGIN_ERROR, reset)
        elif reset.may_retry and exchange.head.method in _SAFE_TO_REPEAT:  # This is how HTTP/2 invites a retry.
            self._finish(exchange, Reason.ORIGIN_ERROR, Reset(ErrorCodes.REFUSED_STREAM))
        else:
            self._commands.append(events.ReportOrigin(exchange))

    # Through the filters.

    def _resume(self, exchange: Exchange, pipeline: Pipeline) -> None:
        pipeline.waiting = False
        self._run(exchange, pipeline)
        is_held = not (exchange.origin or exchange.outbox or exchange.outcome or exchange.upward.waiting)
        if is_held and exchange.head.headers.words("expect") == ["100-continue"]:
            self.client.send(exchange.number, _CONTINUE)  # A filter wants the body before the origin sees the head.

    def _run(self, exchange: Exchange, pipeline: Pipeline) -> None:
        deliver = self._to_origin if pipeline is exchange.upward else self._to_client
        try:
            for result in () if exchange.outcome else pipeline.run():
                if isinstance(result, Wait):
                    self._commands.append(events.Await(exchange, pipeline, result))
                else:
                    deliver(exchange, result)
        except Refused as refused:
            self._refuse(exchange, refused.decision)
        except Reply as reply:
            self._answer(exchange, reply, reply.reason)
        else:
            if pipeline.timers:
                self._timed[pipeline] = exchange
            self._finish_if_complete(exchange)

    def _to_origin(self, exchange: Exchange, part: Part) -> None:
        if exchange.origin:
            exchange.origin.send(exchange.number, part)
        else:
            exchange.outbox.append(part)
            if isinstance(part, RequestHead):
                self._pool.assign(exchange)
        if isinstance(part, End):
            exchange.request_ended = True

    def _to_client(self, exchange: Exchange, part: Part) -> None:
        self.client.send(exchange.number, part)
        if isinstance(part, ResponseHead) and not part.is_interim:
            exchange.status = part.status
        elif isinstance(part, End):
            exchange.response_ended = True

    # Ending.

    def _refuse(self, exchange: Exchange, decision: Decision, *, close: bool = False) -> None:
        """In HTTP/1 a refusal ends the connection, unless it asks for a token, which git sends on the same one."""
        if exchange.outcome:
            return self._forget(exchange)
        head = exchange.head
        may_retry = is_challenge(decision) and head.url is not None and not head.has_body and head.method != "HEAD"
        if close := close or not (self.client.is_multiplexed or may_retry):
            self.refusal = decision
        wording = next(filter(None, (each.wording(decision) for each in exchange.filters)), None)
        return self._answer(exchange, reply_to(head, decision, close=close, wording=wording), decision.reason)

    def _answer(self, exchange: Exchange, reply: Reply, outcome: Reason) -> None:
        """Give a response of our own. If the origin's has begun, that can only be cut short."""
        if exchange.status:
            return self._finish(
                exchange, outcome, None if exchange.response_ended else Reset(ErrorCodes.INTERNAL_ERROR)
            )
        exchange.status = reply.head.status
        self._send_reply(exchange.number, reply)
        return self._finish(exchange, outcome)

    def _send_reply(self, number: int, reply: Reply) -> None:
        for part in (reply.head, reply.body, END):
            self.client.send(number, part)

    def _finish_if_complete(self, exchange: Exchange) -> None:
        if exchange.request_ended and exchange.response_ended and not exchange.outcome:
            self._finish(exchange, Reason.DONE)

    def _finish(self, exchange: Exchange, outcome: Reason, reset: Reset | None = None) -> None:
        exchange.outcome = outcome
        self.client.finish(exchange.number, reset)
        self._pool.release(exchange)
        self._commands.append(events.Finish(exchange))
        self._forget(exchange)

    def _forget(self, exchange: Exchange) -> None:
        if exchange.is_judged:
            self._exchanges.pop(exchange.number, None)

    # After each event.

    def _settle(self, peer: int, side: Side, is_blocked: Callable[[int], bool]) -> None:
        reading = side.regulate(is_blocked)
        if output := side.take_output():
            self._commands.append(events.Send(peer, output))
        if side.ending:
            self._pool.sides.pop(peer, None)
            self._commands.append(events.Close(peer, side.ending))
        elif reading != side.reading:
            side.reading = reading
            self._commands.append(events.SetReading(peer, reading))

    def _start_timers(self) -> None:
        for pipeline, exchange in list(self._timed.items()):
            if exchange.outcome or (exchange.request_ended and pipeline is exchange.upward):
                del self._timed[pipeline]
            elif not self._is_blocked(exchange, pipeline):
                del self._timed[pipeline]
                timers, pipeline.timers = pipeline.timers, []
                self._commands += [events.StartTimer(events.TimerEnded(exchange, pipeline, each)) for each in timers]

    def _is_blocked(self, exchange: Exchange, pipeline: Pipeline) -> bool:
        return (self._is_blocked_upward if pipeline is exchange.upward else self._is_blocked_downward)(exchange.number)

    def _is_blocked_upward(self, number: int) -> bool:
        if (exchange := self._exchanges.get(number)) is None:
            return False
        origin = exchange.origin
        return exchange.upward.waiting or bool(exchange.outbox) or (origin is not None and origin.is_backed_up(number))

    def _is_blocked_downward(self, number: int) -> bool:
        exchange = self._exchanges.get(number)
        return exchange is not None and (exchange.downward.waiting or self.client.is_backed_up(number))


_HANDLERS: dict[type, Callable[[Session, Any], None]] = {
    events.DataReceived: Session._data_received,
    events.PeerClosed: Session._peer_closed,
    events.CongestionChanged: Session._congestion_changed,
    events.Admitted: Session._admitted,
    events.Denied: Session._denied,
    events.WaitEnded: Session._wait_ended,
    events.TimerEnded: Session._timer_ended,
    events.OriginOpened: Session._origin_opened,
    events.OriginUnreachable: Session._origin_unreachable,
    events.Rejected: Session._rejected,
    events.DrainBegun: Session._drain_begun,
}
