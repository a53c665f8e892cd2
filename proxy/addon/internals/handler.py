"""One client, served by mitmproxy's layers on our terms.

A layer that waits for a hook goes on only if the hook returns. If anything raises, the layers get no
further event, the client gets the refusal, and the connection ends.
"""

import asyncio
import logging
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from inspect import isawaitable
from typing import Any

from mitmproxy import connection as mitm
from mitmproxy import flow, http
from mitmproxy.master import Master
from mitmproxy.proxy import commands, events, layers, server
from mitmproxy.proxy.context import Context

from proxy.addon import streams
from proxy.addon.enforcer import Enforcer
from proxy.addon.internals.layers import Http, LastWords
from proxy.gate import complaints
from proxy.gate.connection import Connection, Passage
from proxy.gate.gate import Gate
from proxy.gate.refusal import Refused, http_response
from proxy.policy.decision import Decision, Reason
from proxy.policy.destination import Malformed

_MOST_UNSENT = 2**20
_MAX_RESPONSE_HEAD = 2**20


class Handler(server.ConnectionHandler):
    def __init__(self, master: Master, gate: Gate, connection: Connection, context: Context, *, tls: bool) -> None:
        super().__init__(context)
        self._master = master
        self._gate = gate
        self._connection = connection
        self._enforcer = Enforcer(gate, connection)
        self._over: asyncio.Future[Decision | None] = asyncio.get_running_loop().create_future()
        self._progress = asyncio.Event()
        self._hooks: set[asyncio.Task[Any]] = set()
        self._origins: dict[mitm.Connection, tuple[Passage, streams.Writer]] = {}
        self._dialled: socket.socket | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._served = False

        outer, inner = (layers.ServerTLSLayer(context), layers.ClientTLSLayer(context)) if tls else (None, None)
        in_tunnel = connection.passage is not None
        self.layer = self._http = Http(context, self, in_tunnel=in_tunnel, max_head=gate.settings.max_head)
        if outer and inner:
            self.layer, outer.child_layer, inner.child_layer = outer, inner, self._http

    async def run(self, client: socket.socket, received: bytes, origin: socket.socket | None) -> None:
        reader = streams.Reader(self._clients_turn, self._client_spoke)
        reader.feed_data(received)
        self._to_client = await streams.attach(client.dup(), reader)
        self._dialled = origin
        self._connection.wind_down = self._wind_down
        self.transports[self.client] = io = server.ConnectionIO(None, reader, self._to_client)
        try:
            await self.server_event(events.Start())
            io.handler = asyncio.Task(self.handle_connection(self.client))  # Never eager: it needs `io.handler`.
            io.handler.add_done_callback(self._task_done)
            if refusal := await asyncio.shield(self._over):
                await super().server_event(LastWords(http_response(refusal)))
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
        if self._served and self._http.client_side.between_requests and not self._deadline:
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
            self._end(lambda: self._gate.reject(self._connection, complaints.malformed(error)))

    def head_too_large(self) -> None:
        self._end(lambda: self._gate.reject(self._connection, complaints.head_too_large(self._gate.settings)))

    def origin_broke(self) -> None:
        self._end(lambda: self._origin_failed(Reason.ORIGIN_ERROR, "it did not send a whole, valid HTTP response"))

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
            if self._enforcer.challenging:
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
        """The only way upstream: to the passage's vetted addresses, and only if that is where mitmproxy wants to go."""
        await asyncio.sleep(0)  # Under an eager task factory the caller has yet to register this task.
        origin = command.connection
        try:
            passage = self._connection.passage
            if (
                passage is None
                or passage.deferred
                or origin.address != (str(passage.destination.host), passage.destination.port)
            ):
                raise self._gate.reject(self._connection, complaints.REROUTED)
            await self._connect(origin, passage)
            await self.server_event(events.OpenConnectionCompleted(command, None))
            await self.handle_connection(origin)
        except Exception as error:
            self._fail(error)
        finally:
            if entry := self._origins.pop(origin, None):
                entry[1].transport.abort()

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

    async def _connect(self, origin: mitm.Server, passage: Passage) -> None:
        dialled, self._dialled = self._dialled, None
        origin.timestamp_start = time.time()
        sock = dialled if dialled and _still_open(dialled) else await self._gate.dial(passage)

        def count_down(count: int) -> None:
            passage.bytes_down += count
            self._connection.active_at = time.monotonic()

        def permit_up(count: int) -> bool:
            try:
                if not self._over.done():
                    self._gate.charge_upload(self._connection, passage, count)
                    passage.bytes_up += count
            except Refused as refused:
                self._fail(refused)
            return not self._over.done()

        reader = streams.Reader(lambda: self._origins_turn(origin), count_down)
        writer = await streams.attach(sock, reader)
        writer.permit = permit_up
        self._origins[origin] = (passage, writer)
        origin.state, origin.peername = (
            mitm.ConnectionState.OPEN,
            (passage.address or "", passage.destination.port),
        )
        self.transports[origin] = server.ConnectionIO(asyncio.current_task(), reader, writer)

    def _close_stale_origins(self) -> None:
        """Keep a client that hops from host to host, or outlives many origin connections, from piling them up."""
        for origin in list(self._http.connections):
            if origin not in self.transports:
                self._http.forget(origin)
            elif origin in self._origins and self._origins[origin][0] is not self._connection.passage:
                self.close_connection(origin)

    # Back-pressure: each side is read only when what it says has somewhere to go.

    async def _clients_turn(self) -> None:
        await self._until(lambda: not (self._hooks or self._http.backed_up))
        for _, writer in list(self._origins.values()):
            with suppress(OSError):  # The origin's own reader will find out.
                await writer.drain()
        if self._to_client.transport.get_write_buffer_size() > _MOST_UNSENT:  # TLS itself can be made to answer.
            await self._to_client.drain()

    async def _origins_turn(self, origin: mitm.Server) -> None:
        if self._http.unparsed_from(origin) > _MAX_RESPONSE_HEAD:
            self.origin_broke()
        await self._until(lambda: not self._hooks)
        try:
            await self._to_client.drain()
        except OSError:
            self._connection.cut(Reason.RESET)

    async def _until(self, ready: Callable[[], bool]) -> None:
        while self._over.done() or not ready():
            self._progress.clear()
            await self._progress.wait()

    def _client_spoke(self, count: int) -> None:
        self._connection.active_at = time.monotonic()
        if not self._deadline and (not self._served or self._http.client_side.between_requests):
            complaint = complaints.head_timeout(self._gate.settings)
            self._set_deadline(self._gate.settings.head_timeout, lambda: self._gate.reject(self._connection, complaint))


def _still_open(origin: socket.socket) -> bool:
    """Whether an origin that was dialled at CONNECT is still waiting, silently, for its first request."""
    try:
        origin.recv(1, socket.MSG_PEEK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
