"""One client, served by mitmproxy's layers on our terms.

A layer that waits for a hook goes on only if the hook returns. If anything raises, the layers get no
further event, the client gets the refusal, and the connection ends.
"""

import asyncio
import logging
import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from inspect import isawaitable
from typing import Any

from mitmproxy import connection as mitm
from mitmproxy import flow, http
from mitmproxy.master import Master
from mitmproxy.proxy import commands, events, layers, server
from mitmproxy.proxy.context import Context

from egressgate.proxy.addon import streams
from egressgate.proxy.addon.enforcer import Enforcer
from egressgate.proxy.addon.heads import read_request
from egressgate.proxy.addon.internals.http2.router import Http2
from egressgate.proxy.addon.internals.origins import Origins
from egressgate.proxy.addon.internals.owner import LastWords, TurnDown
from egressgate.proxy.addon.internals.routing import Http1, Router
from egressgate.proxy.addon.internals.tls import ClientTls
from egressgate.proxy.gate import denials
from egressgate.proxy.gate.connection import Connection, Route, Via
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.gate.refusal import Refused
from egressgate.proxy.policy.decision import Decision, Reason
from egressgate.proxy.policy.destination import Malformed

_MOST_UNSENT = 2**22
_NO_RESPONSE = "it did not send a whole, valid HTTP response"


class Handler(server.ConnectionHandler):
    def __init__(self, master: Master, gate: Gate, connection: Connection, context: Context, *, tls: bool) -> None:
        super().__init__(context)
        self._master = master
        self._gate = gate
        self._connection = connection
        self._enforcer = Enforcer(gate, connection, self._speak)
        self._over: asyncio.Future[Decision | None] = asyncio.get_running_loop().create_future()
        self._progress = asyncio.Event()
        self._hooks: set[asyncio.Task[Any]] = set()
        self._deadline: asyncio.TimerHandle | None = None
        self._served = False

        outer = layers.ServerTLSLayer(context) if tls else None
        self._tls = ClientTls(context) if tls else None
        direct = connection.via is Via.DIRECT and connection.passage is None
        read_head = partial(read_request, in_tunnel=connection.passage is not None, direct=direct)
        self._http: Router[Any] = Http1(context, self, read_head, gate.settings.max_head)
        self.layer = self._http
        if outer and self._tls:
            self.layer, outer.child_layer, self._tls.child_layer = outer, self._tls, self._http

    def _speak(self, offers: list[bytes]) -> bytes:
        """HTTP/2 for a client that will have nothing else, as gRPC's. What the origin speaks is not yet known."""
        if self._tls and Http2.alpn in offers and Http1.alpn not in offers:
            self._http = self._tls.child_layer = Http2(self._tls.context, self, self._gate.settings.max_head)
        return self._http.alpn

    async def run(self, client: socket.socket, received: bytes, origin: socket.socket | None) -> None:
        reader = streams.Reader(self._clients_turn, self._client_spoke)
        reader.feed_data(received)
        self._to_client = await streams.attach(socket.socket(fileno=os.dup(client.fileno())), reader)
        self._origins = Origins(self._gate, self._connection, origin)
        self._connection.wind_down = self._wind_down
        self.transports[self.client] = io = server.ConnectionIO(None, reader, self._to_client)
        try:
            await self.server_event(events.Start())
            io.handler = asyncio.Task(self.handle_connection(self.client))  # Never eager: it needs `io.handler`.
            io.handler.add_done_callback(self._task_done)
            if refusal := await asyncio.shield(self._over):
                await super().server_event(LastWords(refusal))
            await self._stop_tasks()
            self._to_client.close()
            with suppress(OSError):
                await self._to_client.wait_closed()
        finally:
            self._to_client.transport.abort()
            await self._stop_tasks()

    # Ending.

    def _end(self, refuse: Callable[[], Refused] | None = None) -> None:
        if not self._over.done():
            refusal = None
            try:
                refusal = refuse().decision if refuse else None
            finally:
                self._over.set_result(refusal)

    def _fail(self, error: BaseException) -> None:
        self._end(lambda: error if isinstance(error, Refused) else self._gate.crashed(self._connection, error))

    def _task_done(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self._fail(error)
        self._end()

    async def _stop_tasks(self) -> None:
        self._end()
        self._clear_deadline()
        tasks = {*self._hooks, *(io.handler for io in self.transports.values() if io.handler)}
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks)

    def _wind_down(self) -> None:
        if self._served and self._http.idle and not self._deadline:
            self._end()

    def _set_deadline(self, seconds: float, refuse: Callable[[], Refused]) -> None:
        self._clear_deadline()
        self._deadline = asyncio.get_running_loop().call_later(seconds, self._end, refuse)

    def _clear_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None

    def _origin_failed(self, reason: Reason, why: str) -> Refused:
        assert self._connection.passage
        return self._gate.origin_failed(self._connection.passage, reason, why)

    # What the layers report.

    @property
    def draining(self) -> bool:
        return self._gate.connections.draining

    def head_received(self) -> None:
        self._served = True
        self._clear_deadline()

    def head_malformed(self, error: Malformed) -> None:
        if error.host:
            self._end(lambda: self._gate.refuse(self._connection, Decision.malformed(error)))
        else:
            self._end(lambda: self._gate.reject(self._connection, denials.malformed(error)))

    def head_too_large(self) -> None:
        self._end(lambda: self._gate.reject(self._connection, denials.head_too_large(self._gate.settings)))

    def origin_broke(self, why: str = _NO_RESPONSE) -> None:
        self._end(lambda: self._origin_failed(Reason.ORIGIN_ERROR, why))

    def origin_fault(self) -> Decision:
        return self._origin_failed(Reason.ORIGIN_ERROR, _NO_RESPONSE).decision

    def request_over(self, flow: http.HTTPFlow) -> None:
        if allowed := self._enforcer.allowed.pop(flow, None):
            self._gate.release(allowed.permit)

    def charge(self, flow: http.HTTPFlow, count: int) -> Decision | None:
        try:
            self._gate.charge_upload(self._connection, self._enforcer.allowed[flow].permit, count)
        except Refused as refused:
            return refused.decision
        return None

    # mitmproxy's entry points.

    async def server_event(self, event: events.Event) -> None:
        if not self._over.done():
            await super().server_event(event)
            self._progress.set()

    async def hook_task(self, hook: commands.StartHook) -> None:
        task = asyncio.current_task()
        assert task
        self._hooks.add(task)
        try:
            if not self._over.done():
                await self.handle_hook(hook)
        except Refused as refused:
            if isinstance(hook, layers.http.HttpRequestHeadersHook) and hook.flow.request.is_http2:
                await self.server_event(TurnDown(hook.flow, refused.decision))
            else:
                self._fail(refused)
        except (Exception, asyncio.CancelledError) as error:
            self._fail(error)
        finally:
            self._hooks.discard(task)
        await self.server_event(events.HookCompleted(hook))

    async def handle_hook(self, hook: commands.StartHook) -> None:
        """Other addons see a flow only once it is allowed, and have no say after us on TLS."""
        (data,) = hook.args()
        if isinstance(data, flow.Flow):
            await self._call_enforcer(hook)
            if isinstance(data, http.HTTPFlow) and data not in self._enforcer.allowed:
                return
        await self._master.addons.handle_lifecycle(hook)
        if isinstance(data, flow.Flow):
            await data.wait_for_resume()
        else:
            await self._call_enforcer(hook)
        match hook:
            case layers.http.HttpRequestHeadersHook(flow=http.HTTPFlow(request=request, response=response)):
                request.stream = request.stream and response is None  # mitmproxy cannot do both.
                self._close_stale_origins()
            case layers.tls.TlsStartServerHook():
                why = "it did not finish the TLS handshake in time"
                self._set_deadline(
                    self._gate.settings.connect_timeout,
                    lambda: self._origin_failed(Reason.CONNECT_TIMEOUT, why),
                )
            case layers.tls.TlsEstablishedServerHook():
                self._clear_deadline()
            case layers.tls.TlsFailedClientHook() if self._connection.passage:
                self._connection.passage.failure = Reason.CA_NOT_TRUSTED

    async def open_connection(self, command: commands.OpenConnection) -> None:
        """The only way to an origin."""
        await asyncio.sleep(0)  # Under an eager task factory the caller has yet to register this task.
        origin = command.connection
        try:
            reader, writer = await self._origins.connect(origin, partial(self._origins_turn, origin), self._may_send)
            self.transports[origin] = server.ConnectionIO(asyncio.current_task(), reader, writer)
            await self.server_event(events.OpenConnectionCompleted(command, None))
            await self.handle_connection(origin)
        except Exception as error:
            self._fail(error)
        finally:
            self._origins.close(origin)

    async def drain_writers(self) -> None:
        """mitmproxy makes each reader wait for every writer, which deadlocks when both ends stream at once."""

    def log(self, message: str, level: int = logging.INFO, exc_info: object = None) -> None:
        """mitmproxy's messages quote requests, so none is kept. One with a traceback means that a layer crashed."""
        if exc_info and (error := sys.exception()):
            self._fail(error)

    async def _call_enforcer(self, hook: commands.StartHook) -> None:
        if (method := getattr(self._enforcer, hook.name, None)) and isawaitable(result := method(*hook.args())):
            await result

    # Origins.

    def _may_send(self, passage: Route, count: int) -> bool:
        try:
            if not self._over.done() and isinstance(self._http, Http1):  # In HTTP/2 each request pays for itself.
                self._gate.charge_upload(self._connection, passage.latest, count)
        except Refused as refused:
            self._fail(refused)
        return not self._over.done()

    def _close_stale_origins(self) -> None:
        """Keep a client that hops from host to host, or outlives many origin connections, from piling them up."""
        for origin in self._http.connections.keys() - self.transports.keys():
            self._http.forget(origin)
        for origin in self._origins.left_behind():
            if origin in self.transports:
                self.close_connection(origin)

    # Back-pressure: each side is read only when what it says has somewhere to go.

    async def _clients_turn(self) -> None:
        await self._until(lambda: self._http.wants_more_from(self.client) and (self._served or not self._hooks))
        await self._origins.drain()
        if passage := self._connection.passage:
            await passage.until_reported()
        await self._unless_deaf(self._to_client)

    async def _origins_turn(self, origin: mitm.Server) -> None:
        await self._until(lambda: self._http.wants_more_from(origin))
        try:
            await self._to_client.drain()
        except OSError:
            if self.client.state is not mitm.ConnectionState.CLOSED:  # Or it was we who closed it.
                self._connection.cut(Reason.RESET)
        if isinstance(writer := self.transports[origin].writer, streams.Writer):
            await self._unless_deaf(writer)

    async def _unless_deaf(self, writer: streams.Writer) -> None:
        """TLS and HTTP/2 can be made to answer, and a peer that never reads would have those answers pile up."""
        if writer.transport.get_write_buffer_size() > _MOST_UNSENT:
            await writer.drain()

    async def _until(self, ready: Callable[[], bool]) -> None:
        while self._over.done() or not ready():
            self._progress.clear()
            await self._progress.wait()

    def _client_spoke(self, count: int) -> None:
        self._connection.active_at = time.monotonic()
        if not self._deadline and (not self._served or self._http.awaits_head):
            denial = denials.head_timeout(self._gate.settings)
            self._set_deadline(self._gate.settings.head_timeout, lambda: self._gate.reject(self._connection, denial))
