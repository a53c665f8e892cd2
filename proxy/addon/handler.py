"""One client whose HTTP is read: this gives its session every event, and carries out every command.

If anything raises, the session gets no further event but the refusal, and the connection ends.
"""

import asyncio
import socket
import time
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from mitmproxy.master import Master
from mitmproxy.proxy import commands
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layers.tls import TlsClienthelloHook

from egressgate.proxy.addon.hooks import OtherAddons, has_http_hooks
from egressgate.proxy.addon.link import Link
from egressgate.proxy.addon.origins import HTTP1, HTTP2, OriginProtocols, Origins, explain_tls_failure
from egressgate.proxy.addon.requests import describe_request
from egressgate.proxy.addon.tls import TlsError, TlsLink
from egressgate.proxy.gate import denials
from egressgate.proxy.gate.connection import Connection, Request, Via
from egressgate.proxy.gate.interface import Gatekeeper
from egressgate.proxy.gate.permit import Permit
from egressgate.proxy.http import events
from egressgate.proxy.http.events import CLIENT, Event
from egressgate.proxy.http.exchange import Exchange
from egressgate.proxy.http.filters.chain import filters_for
from egressgate.proxy.http.filters.upstream import ThroughUpstream
from egressgate.proxy.http.http1.client import Http1Client
from egressgate.proxy.http.http2.client import Http2Client
from egressgate.proxy.http.messages import Ending, HeadTooLarge, RequestHead
from egressgate.proxy.http.session import Session
from egressgate.proxy.listeners.client import Client
from egressgate.proxy.net.stream import Stream
from egressgate.proxy.policy.decision import Decision, Reason
from egressgate.proxy.policy.destination import Malformed
from egressgate.proxy.policy.refused import Refused

_HTTP2_READ = 2**14
"""Frames are dear to parse, and a client chooses how many it packs into a read."""
_FAIR_SHARE = 0.01
"""Seconds of CPU. A client whose bytes take longer at one go is left unread for some times as long."""
_PENALTY = 4
_WORTH_TIMING = 1024
"""Fewer bytes than this cannot use up a share, and reading the CPU's clock is a system call."""
_LAST_SEND = 10


class Handler:
    def __init__(
        self,
        master: Master,
        gate: Gatekeeper,
        connection: Connection,
        context: Context,
        protocols: OriginProtocols,
        upstream_login: str | None,
    ) -> None:
        self._master, self._gate, self._connection, self._context = master, gate, connection, context
        self._upstream_login = upstream_login
        self._origins = Origins(master, gate, context, protocols)
        self._tunnel = connection.tunnel.destination if connection.tunnel else None
        self._has_hooks = has_http_hooks(master)
        self._loop = asyncio.get_running_loop()
        self._links: dict[int, Link] = {}
        self._admitted: dict[Exchange, tuple[Permit, Request]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._closing: set[asyncio.Task[None]] = set()
        self._events: deque[Event] = deque()
        self._is_dispatching = False
        self._ending: asyncio.Future[Ending] = self._loop.create_future()
        self._head_deadline: asyncio.TimerHandle | None = None
        self._penalty: asyncio.TimerHandle | None = None

    async def run(self, client: Client, origin: socket.socket | None, *, tls: bool) -> None:
        self._origins.dialled, self._tls, client.refusal_format = origin, tls, None
        stream, limits = Stream(client.socket, client.watch), self._gate.limits
        link = TlsLink(stream, self._context, self._context.client) if tls else Link(stream)
        try:
            if isinstance(link, TlsLink) and not await self._accept_tls(link, client.take()):
                return
            if self._context.client.alpn == HTTP2:
                self._session, stream.read_size = Session(Http2Client(limits.max_head)), _HTTP2_READ
            else:
                self._session = Session(Http1Client(limits.max_head, may_half_close=not tls))
            client.is_cut = await self._serve(link, client.take()) is Ending.RESET
        finally:
            link.stop()
            stream.detach()
            await self._close_origins()

    async def _serve(self, link: Link, received: bytes) -> Ending:
        self._links[CLIENT], self._connection.on_drain = link, partial(self._tell, events.DrainBegun())
        try:
            link.start(CLIENT, self._client_spoke)
            self._client_spoke(events.DataReceived(CLIENT, received))
            if self._gate.is_draining:
                self._tell(events.DrainBegun())
            ending = await asyncio.shield(self._ending)
        finally:
            self._close_session()
        if ending is Ending.CLEAN:
            link.say_goodbye()
        await link.stream.finish()
        return ending

    def _close_session(self) -> None:
        connection, refusal = self._connection, self._session.refusal
        self._ending.cancel()
        connection.on_drain = None
        for timer in filter(None, (self._head_deadline, self._penalty)):
            timer.cancel()
        if refusal and connection.tunnel:
            connection.tunnel.failure = refusal.reason
        for exchange in self._session.close(connection.cut_for or Reason.RESET):
            self._finish(events.Finish(exchange))

    async def _close_origins(self) -> None:
        self._links.pop(CLIENT, None)
        for link in self._links.values():
            link.close(reset=bool(self._connection.cut_for))
        if self._origins.dialled:
            self._origins.dialled.close()
        for task in self._tasks:
            task.cancel()
        try:
            if self._closing and not self._connection.cut_for:
                await asyncio.wait(self._closing)
        finally:
            for task in self._closing:
                task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    # The client's TLS.

    async def _accept_tls(self, link: TlsLink, hello: bytes) -> bool:
        assert self._tunnel
        self._context.server.address = (str(self._tunnel.host), self._tunnel.port)
        try:
            async with asyncio.timeout(self._gate.limits.head_timeout):
                await link.handshake(self._run_tls_hook, hello)
        except TimeoutError:
            raise self._gate.reject(self._connection, denials.head_timeout(self._gate.limits)) from None
        except TlsError:
            assert self._connection.tunnel
            self._connection.tunnel.failure = Reason.CA_NOT_TRUSTED
            return False
        return True

    async def _run_tls_hook(self, hook: commands.StartHook) -> None:
        """Other addons have no say after us on whether the connection is read. The listener has checked the name."""
        await self._master.addons.handle_lifecycle(hook)
        if isinstance(hook, TlsClienthelloHook):
            assert self._tunnel
            hook.data.ignore_connection = hook.data.establish_server_tls_first = False
            offers, client = hook.data.client_hello.alpn_protocols, self._context.client
            # What the origin speaks is not known yet. HTTP/2 is for a client that will have nothing else, as gRPC's.
            client.alpn = HTTP2 if HTTP2 in offers and HTTP1 not in offers else HTTP1
            client.sni = str(self._tunnel.host)

    # Events.

    def _client_spoke(self, event: Event) -> None:
        if not isinstance(event, events.DataReceived) or len(event.data) < _WORTH_TIMING:
            self._tell(event)
            return
        started = time.thread_time()
        self._tell(event)
        if (spent := time.thread_time() - started) > _FAIR_SHARE and not (self._penalty or self._ending.done()):
            self._links[CLIENT].stream.set_reading(False)
            self._penalty = self._loop.call_later(spent * _PENALTY, self._end_penalty)

    def _end_penalty(self) -> None:
        self._penalty = None
        self._links[CLIENT].stream.set_reading(self._session.client.reading)

    def _tell(self, event: Event) -> None:
        """Events are taken one at a time, though carrying out a command may cause the next."""
        self._events.append(event)
        if self._is_dispatching:
            return
        self._is_dispatching, self._connection.active_at = True, time.monotonic()
        try:
            while self._events and not (self._ending.done() or self._connection.cut_for):
                for command in self._session.handle(self._events.popleft()):
                    _COMMANDS[type(command)](self, command)
            if self._head_deadline or self._session.client.awaits_head:
                self._time_the_head()
        except (Exception, asyncio.CancelledError) as error:
            self._crash(error)
        finally:
            self._events.clear()
            self._is_dispatching = False

    def _crash(self, error: BaseException) -> None:
        """Tell the client if the session still can, and end the connection whether or not."""
        if not self._ending.done():
            self._ending.set_result(Ending.RAGGED)
            refusal = self._gate.crashed(self._connection, error).decision
            with suppress(Exception):
                for command in self._session.handle(events.Rejected(refusal)):
                    if isinstance(command, events.Finish) or (
                        isinstance(command, events.Send) and command.peer == CLIENT
                    ):
                        _COMMANDS[type(command)](self, command)

    def _time_the_head(self) -> None:
        if self._ending.done():
            return
        if not self._head_deadline:
            self._head_deadline = self._loop.call_later(self._gate.limits.head_timeout, self._head_is_late)
        elif not self._session.client.awaits_head:
            self._head_deadline.cancel()
            self._head_deadline = None

    def _head_is_late(self) -> None:
        self._tell(
            events.Rejected(self._gate.reject(self._connection, denials.head_timeout(self._gate.limits)).decision)
        )

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.Task(self._guarded(work), loop=self._loop, eager_start=True)
        if not task.done():
            self._tasks.add(task)

    async def _guarded(self, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
        except (Exception, asyncio.CancelledError) as error:  # Once the connection is ending, this does nothing.
            self._crash(error)
        finally:
            self._tasks.discard(asyncio.current_task())

    # Commands.

    def _send(self, command: events.Send) -> None:
        self._links[command.peer].send(command.data)

    def _set_reading(self, command: events.SetReading) -> None:
        self._links[command.peer].stream.set_reading(command.reading and not (command.peer == CLIENT and self._penalty))

    def _close(self, command: events.Close) -> None:
        if command.peer == CLIENT:
            if not self._ending.done():
                self._ending.set_result(command.ending)
        elif not (
            task := asyncio.Task(_close_politely(self._links.pop(command.peer)), eager_start=True, loop=self._loop)
        ).done():
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)

    def _admit(self, command: events.Admit) -> None:
        exchange = command.exchange
        try:
            request = self._describe(exchange.head, lambda: exchange.outcome)
        except Malformed as error:
            self._report_client(events.ReportClient(error))
        else:
            self._start(self._ask_the_gate(exchange, request))

    async def _ask_the_gate(self, exchange: Exchange, request: Request) -> None:
        try:
            permit = await self._gate.admit(self._connection, request)
        except Refused as refused:
            return self._tell(events.Denied(exchange, refused.decision))
        self._admitted[exchange] = (permit, request)
        if exchange.outcome:
            self._finish(events.Finish(exchange))
        hooks = None
        if self._has_hooks:
            hooks = OtherAddons(self._master, self._context.client, permit, request, partial(self._recheck, permit))
        is_for_upstream = permit.route.upstream and request.plain_http
        last_hop = ThroughUpstream(permit, self._upstream_login) if is_for_upstream else None
        filters = filters_for(
            permit, secure=request.secure, has_body=exchange.head.has_body, first=hooks, last_hop=last_hop
        )
        return self._tell(events.Admitted(exchange, filters, (permit.route, request.secure)))

    def _describe(self, head: RequestHead, withdrawn: Callable[[], object] = bool) -> Request:
        direct = self._connection.via is Via.DIRECT
        return describe_request(head, self._tunnel, tls=self._tls, direct=direct, withdrawn=withdrawn)

    def _recheck(self, permit: Permit, head: RequestHead) -> None:
        self._gate.reconsider(self._connection, permit, self._describe(head))

    def _await(self, command: events.Await) -> None:
        async def wait() -> None:
            try:
                await command.wait.until()
            except Refused as refused:
                return self._tell(events.Denied(command.exchange, refused.decision))
            return self._tell(events.WaitEnded(command.exchange, command.pipeline))

        self._start(wait())

    def _start_timer(self, command: events.StartTimer) -> None:
        async def wait() -> None:
            later, _ = command.ended.timer
            await asyncio.sleep(later.seconds)
            self._tell(command.ended)

        self._start(wait())

    def _open_origin(self, command: events.OpenOrigin) -> None:
        versions = (HTTP2, HTTP1) if self._session.client.is_multiplexed else (HTTP1, HTTP2)
        permit, request = self._admitted[command.exchange]

        async def connect() -> None:
            try:
                offers = (HTTP1,) if command.exchange.head.is_websocket else versions
                link, is_http2 = await self._origins.open(permit, request, versions=offers)
            except Refused as refused:
                return self._tell(events.OriginUnreachable(command.peer, refused.decision))
            self._links[command.peer] = link
            self._tell(events.OriginOpened(command.peer, is_http2))
            return link.start(command.peer, self._tell) if command.peer in self._links else None

        self._start(connect())

    def _report_origin(self, command: events.ReportOrigin) -> None:
        errors = [link.error for link in self._links.values() if isinstance(link, TlsLink) and link.error]
        why = explain_tls_failure(errors[0]) if errors else "it did not send a whole, valid HTTP response"
        permit, _ = self._admitted[command.exchange]
        self._tell(events.Denied(command.exchange, permit.fail(Reason.ORIGIN_ERROR, why).decision))

    def _report_client(self, command: events.ReportClient) -> None:
        gate, error = self._gate, command.error
        if isinstance(error, HeadTooLarge):
            refused = gate.reject(self._connection, denials.head_too_large(gate.limits))
        elif error.host:
            refused = gate.refuse(self._connection, Decision.malformed(error))
        else:
            refused = gate.reject(self._connection, denials.malformed(error))
        self._tell(events.Rejected(refused.decision))

    def _finish(self, command: events.Finish) -> None:
        exchange, connection = command.exchange, self._connection
        if (admitted := self._admitted.pop(exchange, None)) is None:
            return connection.wake()  # It may be waiting for an approval that it no longer wants.
        assert exchange.outcome
        if exchange.outcome is not Reason.DONE:
            if exchange.outcome is Reason.ORIGIN_ERROR and connection.tunnel:
                connection.tunnel.failure = exchange.outcome
            for each in exchange.filters:
                each.abandoned(exchange.outcome)
        connection.close_request(admitted[0], exchange.outcome, exchange.status)
        return connection.wake() if admitted[0].deferred else None


async def _close_politely(link: Link) -> None:
    """Give an origin a moment to take the last bytes, such as those of a WebSocket."""
    link.stop()
    link.say_goodbye()
    try:
        if link.stream.unsent:
            with suppress(TimeoutError):
                await asyncio.wait_for(link.stream.finish(), _LAST_SEND)
    finally:
        link.close()


_COMMANDS: dict[type, Callable[[Handler, Any], None]] = {
    events.Send: Handler._send,
    events.SetReading: Handler._set_reading,
    events.Close: Handler._close,
    events.Admit: Handler._admit,
    events.Await: Handler._await,
    events.StartTimer: Handler._start_timer,
    events.OpenOrigin: Handler._open_origin,
    events.ReportOrigin: Handler._report_origin,
    events.ReportClient: Handler._report_client,
    events.Finish: Handler._finish,
}
