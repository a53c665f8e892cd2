"""Serving a client whose HTTP can be read: its TLS, and then an exchange for each of its requests."""

import asyncio
import socket
import ssl
from collections.abc import Callable

from h2.errors import ErrorCodes

from egressgate.proxy.gate import denials
from egressgate.proxy.gate.connection import Connection
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.http.addons import Addons
from egressgate.proxy.http.exchange import Exchange, Session, denial_for, send_reply
from egressgate.proxy.http.http1.connections import Http1Client
from egressgate.proxy.http.http2.connections import ClientStream, Http2Client
from egressgate.proxy.http.lookups import Lookups
from egressgate.proxy.http.messages import HeadTooLarge, Request
from egressgate.proxy.http.origins import Origins, OriginVersions
from egressgate.proxy.http.refusals import reply_to
from egressgate.proxy.http.tls import HTTP2, Tls
from egressgate.proxy.net.stream import Ending, Stream
from egressgate.proxy.policy.decision import Decision, Reason
from egressgate.proxy.policy.destination import Malformed

_MOST_WAITING = 16
"""When the ledger is full, this many streams may wait for room. A client is told to send any others again."""
_NO_ADDONS = Addons()

type AddonsFor = Callable[[Connection, socket.socket], Addons]


class HttpServer:
    def __init__(self, gate: Gate, tls: Tls, addons_for: AddonsFor | None = None) -> None:
        self._gate, self._tls, self._addons_for = gate, tls, addons_for
        self._versions = versions = OriginVersions()
        self._indexes = Lookups(gate, lambda own: Origins(gate, tls, versions, own, _NO_ADDONS, None)).indexes

    async def serve(
        self, connection: Connection, stream: Stream, dialled: socket.socket | None, *, tls: bool
    ) -> Ending:
        """Return how the connection is to end. The caller closes the client's socket, and this closes the origins'.

        If the connection has a tunnel the client is inside it. If not, the client speaks to a proxy.
        """
        addons = self._addons_for(connection, stream.socket) if self._addons_for else _NO_ADDONS
        origins = Origins(self._gate, self._tls, self._versions, connection, addons, dialled)
        session = Session(self._gate, connection, origins, addons, self._indexes, tls=tls)
        try:
            if tls and not await self._accept_tls(connection, stream, addons):
                return Ending.TRUNCATED
            is_http2 = stream.tls and stream.tls.selected_alpn_protocol() == HTTP2
            ending = await (self._serve_http2 if is_http2 else self._serve_http1)(session, stream)
            stream.stop_reading()
            stream.say_goodbye() if ending is Ending.CLEAN else stream.flush()
            await stream.drain()
            return ending
        finally:
            connection.on_drain = None
            await origins.close()

    async def _accept_tls(self, connection: Connection, stream: Stream, addons: Addons) -> bool:
        """The listener has checked the name in the ClientHello."""
        tunnel = connection.tunnel
        assert tunnel
        await addons.client_hello(tunnel.destination, stream.unread)
        try:
            async with asyncio.timeout(self._gate.limits.head_timeout):
                tls = await stream.start_tls(await self._tls.client_context(str(tunnel.destination.host)))
        except TimeoutError:
            raise self._gate.refuse(connection, denials.head_timeout(self._gate.limits)) from None
        except ssl.SSLError as error:
            tunnel.failure = Reason.CA_NOT_TRUSTED
            await addons.client_handshake(error)
            return False
        await addons.client_handshake(tls)
        return True

    async def _serve_http1(self, session: Session, stream: Stream) -> Ending:
        client = Http1Client(stream, self._gate.limits)
        self._follow_drain(session.connection, client.close_when_idle)
        while not client.ending:
            try:
                request = await client.read_request()
            except Exception as error:
                await send_reply(client, reply_to(None, self._refuse(session.connection, error), close=True))
                return Ending.CLEAN
            if request is None or client.has_left:
                return Ending.CLEAN
            await Exchange(session, client, request).serve()
            if stream.unsent:
                await stream.drain()
            elif stream.unread:  # A client can send thousands at once, and a challenge involves no wait.
                await asyncio.sleep(0)
        return client.ending

    async def _serve_http2(self, session: Session, stream: Stream) -> Ending:
        connection, loop = session.connection, asyncio.get_running_loop()
        share = self._gate.services.ledger.share_of((connection.client, connection.agent))
        client, tasks = Http2Client(stream, share, self._gate.limits), connection.subtasks
        self._follow_drain(connection, client.close_when_idle)
        try:
            while arrived := await client.read_requests():
                for each, request in arrived:
                    if len(tasks) >= _MOST_WAITING and share.is_crowded:
                        each.close(ErrorCodes.REFUSED_STREAM)
                    else:
                        tasks.add(task := loop.create_task(self._serve_stream(session, each, request)))
                        task.add_done_callback(tasks.discard)
        except Exception as error:
            self._refuse(connection, error)
        finally:
            for task in tasks:
                task.cancel()
            if tasks:
                await asyncio.wait(tasks)
            for each in list(client.streams.values()):
                each.close(ErrorCodes.CANCEL)
        client.say_goodbye()
        return Ending.CLEAN

    async def _serve_stream(self, session: Session, client: ClientStream, request: Request | Malformed) -> None:
        if isinstance(request, Malformed):
            refused = self._gate.refuse(session.connection, denial_for(request, self._gate.limits))
            await send_reply(client, reply_to(None, refused.decision, close=False))
            client.finish(None)
        elif client.is_reset:
            client.finish(None)
        else:
            await Exchange(session, client, request).serve()

    def _follow_drain(self, connection: Connection, close_when_idle: Callable[[], None]) -> None:
        connection.on_drain = close_when_idle
        if self._gate.is_draining:
            close_when_idle()

    def _refuse(self, connection: Connection, error: Exception) -> Decision:
        """Refuse a whole connection, on which the next request could not be read."""
        is_the_clients = isinstance(error, Malformed | HeadTooLarge | TimeoutError)
        why = denial_for(error, self._gate.limits) if is_the_clients else denials.crashed(error)
        decision = self._gate.refuse(connection, why).decision
        if connection.tunnel:
            connection.tunnel.failure = decision.reason
        return decision
