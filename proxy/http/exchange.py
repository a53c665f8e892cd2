"""One request and its response. `Exchange._forward` is the whole path, from top to bottom.

No byte of a request reaches an origin before the request is admitted and that byte has passed its filters. A peer is
read only as fast as what it sends goes on, so memory does not grow with a transfer.
"""

import asyncio
from collections.abc import Sequence

from h2.errors import ErrorCodes
from msgspec.structs import replace

from egressgate.proxy.common.limits import ConnectionLimits
from egressgate.proxy.content.errors import ContentTooLarge, Unreadable
from egressgate.proxy.gate import denials
from egressgate.proxy.gate.connection import Connection, Via
from egressgate.proxy.gate.denials import Denial
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.gate.permit import Attempt, State
from egressgate.proxy.gate.request_permit import RequestPermit
from egressgate.proxy.http.addons import Addons
from egressgate.proxy.http.filters.base import UNPACED, Filter
from egressgate.proxy.http.filters.chain import filters_for
from egressgate.proxy.http.http1.messages import BadMessage
from egressgate.proxy.http.http2.streams import STREAM_WINDOW
from egressgate.proxy.http.indexes import Indexes
from egressgate.proxy.http.messages import (
    NO_BODY,
    Body,
    ClientReset,
    Headers,
    HeadTooLarge,
    Message,
    OriginReset,
    Reply,
    Request,
    Reset,
    Response,
)
from egressgate.proxy.http.origins import Origins
from egressgate.proxy.http.peers import ClientPeer, NoOrigin, OriginPeer, Recipient
from egressgate.proxy.http.refusals import is_challenge, reply_to
from egressgate.proxy.policy.decision import Decision, Reason, Refused
from egressgate.proxy.policy.destination import Destination, Malformed, parse_destination

_PIECE = 2**18
_COPIES = 2
"""While a piece waits for its peer, it is in memory both plain and encrypted."""
_SAFE_TO_REPEAT = ("GET", "HEAD", "OPTIONS")
_CONTINUE = Response(100, Headers(), has_body=False, reason="Continue")


class Session:
    """What the exchanges of one client's connection have in common."""

    def __init__(
        self, gate: Gate, connection: Connection, origins: Origins, addons: Addons, indexes: Indexes, *, tls: bool
    ) -> None:
        self.gate, self.connection, self.origins, self.addons, self.indexes = gate, connection, origins, addons, indexes
        self._tunnel, self._tls = connection.tunnel.destination if connection.tunnel else None, tls

    def describe(self, request: Request) -> Attempt:
        """Return where a request wants to go, and everywhere that it names a host. Raise `Malformed`."""
        authorities, tunnel = request.headers.get_all("host"), self._tunnel
        if tunnel:
            destination, secure = tunnel, self._tls
            if other := str(request.url.destination) if request.url else request.authority:
                authorities.append(other)
        elif request.url:
            destination, secure = request.url.destination, request.url.scheme == "https"
        elif self.connection.via is not Via.DIRECT:  # Only such a client takes the proxy for its origin.
            raise Malformed("this is a proxy: send CONNECT host:port, or a request with a whole URL")
        elif authorities:
            destination, secure = Destination(parse_destination(authorities[0], 80).host, 80), False
        else:
            raise Malformed("the request has no Host header, and so names no destination")
        login = None if tunnel else request.headers.get("proxy-authorization")
        attempt = Attempt(destination, request.method, request.for_rules(), authorities, login, bool(tunnel), secure)
        return self.indexes.with_sender(self.connection, attempt)


class Exchange:
    def __init__(self, session: Session, client: ClientPeer, request: Request) -> None:
        self._session, self._client, self._request = session, client, request
        self._as_sent = replace(request)
        self._permit: RequestPermit | None = None
        self._filters: Sequence[Filter] = ()
        self._origin: OriginPeer | None = None
        self._upload: asyncio.Task[None] | None = None
        self._task = asyncio.current_task()
        self._interruption: BaseException | None = None
        self._status: int | None = None
        self._is_answered = False
        self.refusal: Decision | None = None
        """What the client was told, if the proxy refused the request or could not deliver it."""

    async def serve(self) -> None:
        """Forward the request, or tell the client why not. However that ends, it is put on record."""
        outcome, reset = Reason.RESET, None
        self._client.on_reset = self._interrupt
        try:
            await self._forward()
            outcome = Reason.DONE
        except (Exception, asyncio.CancelledError) as error:
            assert self._task
            if self._session.connection.cut_for or self._task.cancelling() > (self._interruption is not None):
                outcome = self._session.connection.cut_for or Reason.RESET
                raise
            if self._interruption:
                self._task.uncancel()
            self._task = None
            outcome, reset = await self._give_up(self._interruption or error)
        finally:
            self._finish(outcome, reset)
            del reset  # Its traceback refers to this frame, which would keep the connection's buffers in memory.

    async def _forward(self) -> None:
        session, client, request = self._session, self._client, self._request
        permit = self._permit = await session.gate.admit_request(session.connection, session.describe(request))
        if client.is_multiplexed:
            await permit.account.take(STREAM_WINDOW)
        if request.has_body and request.headers.words("expect") == ["100-continue"]:
            request.body = self._invited(request.body)

        addons = session.addons.filter_for(permit, session.describe)
        filters = self._filters = filters_for(permit, request, session.indexes, addons)
        for each in filters:
            await each.request(request)

        assert permit.state is State.ALLOWED  # A connection that is open already needs no dial.
        if request.needs_origin:
            await _charge(permit, request.size)
            origin = await session.origins.send_head(permit, request, prefers_http2=client.is_multiplexed)
        else:
            origin = NoOrigin()
        self._origin = origin
        if request.has_body:
            self._start_upload(permit, origin)

        while True:
            response = await origin.read_response(permit)
            for each in reversed(filters):
                await each.response(response)
            client.send_head(response)
            if not response.is_interim:
                break
            await client.drain()
            await permit.account.pace()

        self._status = response.status
        if response.status == 101:
            request.body = client.switch(request)
            self._start_upload(permit, origin)
        await _send_body(permit, response, client)
        self._is_answered = True
        if self._upload and not self._upload.done():  # An origin may answer first, and still want the whole request.
            origin.when_gone(self._upload.cancel)
            await asyncio.wait([self._upload])

    # The request's body, which goes up while the response comes down.

    async def _invited(self, body: Body) -> Body:
        if self._origin is None:  # A filter wants the body before the origin sees the head.
            self._client.send_head(_CONTINUE)
        async for piece in body:
            yield piece

    def _start_upload(self, permit: RequestPermit, origin: OriginPeer) -> None:
        async def upload() -> None:
            try:
                await _send_body(permit, self._request, origin, is_upload=True)
            except Unreadable as error:
                self._interrupt(_refuse_unreadable(permit, "request", error))
            except Exception as error:
                self._interrupt(error)

        self._upload = asyncio.Task(upload(), loop=asyncio.get_running_loop(), eager_start=True)

    # Ending early.

    def _interrupt(self, cause: BaseException) -> None:
        """Make `serve` stop whatever it is waiting for, and deal with this."""

        def cancel() -> None:
            if self._task and not self._interruption:
                self._interruption = cause
                self._task.cancel()

        asyncio.get_running_loop().call_soon(cancel)  # The caller may be inside that very task.

    async def _give_up(self, error: BaseException) -> tuple[Reason, Reset | None]:
        """Tell the client what can still be told. Return the outcome, and the reset that the client is to get."""
        client, connection = self._client, self._session.connection
        self._stop_forwarding()
        if isinstance(error, ClientReset):
            return Reason.DONE if self._status == 101 else Reason.RESET, error
        if isinstance(error, OriginReset | BadMessage) and (reset := self._reset_for(error)):
            if connection.tunnel:
                connection.tunnel.failure = Reason.ORIGIN_ERROR
            return Reason.ORIGIN_ERROR, reset
        reply = error if isinstance(error, Reply) else self._reply_to(self._refusal_for(error).decision)
        if self._status:  # The origin's response has begun, and can only be cut short.
            return reply.reason, None if self._is_answered else Reset(ErrorCodes.INTERNAL_ERROR)
        self._status = reply.head.status
        await send_reply(client, reply)
        if self._permit and client.is_backed_up:  # A refusal may repeat much of its request.
            await self._permit.account.holding(_COPIES * len(reply.body), client.drain())
        return reply.reason, None

    def _reset_for(self, error: OriginReset | BadMessage) -> Reset | None:
        """Return how to pass on an origin's failure, or None if the client is better told of it in a response."""
        if isinstance(error, BadMessage):
            return Reset() if self._status else None
        if self._status or (error.code is not None if self._client.is_multiplexed else error.may_retry):
            return error
        if error.may_retry and self._as_sent.method in _SAFE_TO_REPEAT:  # This is how HTTP/2 invites a retry.
            return Reset(ErrorCodes.REFUSED_STREAM)
        return None

    def _refusal_for(self, error: BaseException) -> Refused:
        permit, gate = self._permit, self._session.gate
        if isinstance(error, Refused):
            return error
        if permit and isinstance(error, OriginReset):
            if tunnel := self._session.connection.tunnel:
                tunnel.failure = Reason.ORIGIN_ERROR
            return permit.fail(Reason.ORIGIN_ERROR, error.why)
        if permit and isinstance(error, Unreadable):
            return _refuse_unreadable(permit, "response" if self._origin else "request", error)
        is_the_clients = isinstance(error, Malformed | HeadTooLarge)
        why = denial_for(error, gate.limits) if is_the_clients else denials.crashed(error)
        return permit.refuse(why) if permit else gate.refuse(self._session.connection, why)

    def _reply_to(self, decision: Decision) -> Reply:
        """In HTTP/1 a refusal ends the connection, unless it asks for a token, which git sends on the same one."""
        request, tunnel = self._as_sent, self._session.connection.tunnel
        may_retry = is_challenge(decision) and request.url and not request.has_body and request.method != "HEAD"
        close = not (self._client.is_multiplexed or may_retry)
        if close and tunnel:
            tunnel.failure = decision.reason
        wording = next(filter(None, (each.wording(decision) for each in self._filters)), None)
        reply = reply_to(request, decision, close=close, wording=wording)
        reply.reason, self.refusal = decision.reason, decision
        return reply

    def _stop_forwarding(self) -> None:
        if self._upload:
            self._upload.cancel()
        if self._origin:
            self._origin.finish()

    def _finish(self, outcome: Reason, reset: Reset | None) -> None:
        if self._task:
            self._stop_forwarding()
        self._task = self._interruption = self._upload = None
        self._request.body = NO_BODY
        self._client.finish(reset)
        if permit := self._permit:
            if outcome is not Reason.DONE:
                for each in self._filters:
                    each.abandoned(outcome)
            permit.status = self._status
            permit.close(outcome)


async def _send_body(permit: RequestPermit, message: Message, to: Recipient, *, is_upload: bool = False) -> None:
    body, message.body = message.body, NO_BODY  # A body refers to its message, and a cycle would keep what it holds.
    is_first = True
    async for data in body:
        for start in range(0, len(data), _PIECE):
            piece = data[start : start + _PIECE]
            if is_upload:
                await _charge(permit, len(piece))
            to.send(piece)
            if to.is_backed_up:
                await permit.account.holding(_COPIES * len(piece), to.drain())
            elif not is_first and len(piece) > UNPACED:
                await permit.account.pace()
            is_first = False
    if is_upload and message.trailers:
        await _charge(permit, Headers(message.trailers).size)
    to.end(message)


async def _charge(permit: RequestPermit, count: int) -> None:
    if permit.is_charged:
        await permit.wait_for_budget()
        permit.charge(count)
    permit.bytes_up += count


async def send_reply(client: ClientPeer, reply: Reply) -> None:
    client.send_head(reply.head)
    if reply.body:
        client.send(reply.body)
        if client.is_multiplexed:
            await client.drain()
    client.end(reply.head)


def denial_for(error: BaseException, limits: ConnectionLimits) -> Denial | Decision:
    """Return what to tell a client that has broken the protocol."""
    if isinstance(error, Malformed):
        return Decision.malformed(error) if error.host else denials.malformed(error)
    return denials.head_too_large(limits) if isinstance(error, HeadTooLarge) else denials.head_timeout(limits)


def _refuse_unreadable(permit: RequestPermit, what: str, error: Unreadable) -> Refused:
    reason = Reason.BODY_TOO_LARGE if isinstance(error, ContentTooLarge) else Reason.CONTENT_UNREADABLE
    return permit.refuse(Denial(reason, f"Rule {permit.decision.rule} must read this {what}, but {error}."))
