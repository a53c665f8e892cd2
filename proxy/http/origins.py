"""One client's connections to origins. No other client ever shares one.

Each socket comes from the gate, and is verified for the name that was judged. The first is the connection's own. An
HTTP/2 client needs one for each request under way if its origin speaks HTTP/1, and those come from the ledger.
"""

import asyncio
import socket
import ssl
from contextlib import suppress

from egressgate.proxy.gate.connection import Connection
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.gate.permit import ResolvedTarget
from egressgate.proxy.gate.request_permit import RequestPermit
from egressgate.proxy.http.addons import Addons
from egressgate.proxy.http.http1.connections import Http1Origin
from egressgate.proxy.http.http2.connections import Http2Origin
from egressgate.proxy.http.messages import Request
from egressgate.proxy.http.peers import OriginPeer
from egressgate.proxy.http.tls import HTTP1, HTTP2, Tls, explain_failure
from egressgate.proxy.net.stream import Stream
from egressgate.proxy.policy.decision import Reason, Refused
from egressgate.proxy.policy.destination import Destination

MOST_CONNECTIONS = 32
_MOST_REMEMBERED = 4096
_LOOK_AGAIN = 2
"""Seconds. This often, idle sockets go back to the ledger, and requests that wait ask it again."""
_LAST_SEND = 10


class OriginVersions(dict[Destination, bool]):
    """For each origin that prefers HTTP/2, whether it can speak HTTP/1 too."""

    def remember(self, destination: Destination, speaks_http1: bool) -> None:
        if len(self) >= _MOST_REMEMBERED:
            del self[next(iter(self))]
        self[destination] = speaks_http1


class Origins:
    def __init__(
        self,
        gate: Gate,
        tls: Tls,
        versions: OriginVersions,
        connection: Connection,
        addons: Addons,
        dialled: socket.socket | None,
    ) -> None:
        """`dialled` is a socket that was dialled at CONNECT."""
        self._gate, self._tls, self._versions, self._connection, self._addons = gate, tls, versions, connection, addons
        self._dialled = dialled
        self._share = gate.services.ledger.share_of((connection.client, connection.agent))
        self._open: list[Http1Origin | Http2Origin] = []
        self._closing: set[asyncio.Task[None]] = set()
        self._waiting: list[asyncio.Future[Refused | None]] = []
        self._route: ResolvedTarget | None = None
        self._is_secure = False
        self._opening = self._borrowed = 0
        self._speaks_http1 = False
        self._timer: asyncio.TimerHandle | None = None

    async def send_head(self, permit: RequestPermit, request: Request, *, prefers_http2: bool) -> OriginPeer:
        """Begin a request on a connection that takes it: one that is open, a new one, or the next that comes free."""
        if permit.route is not self._route or permit.attempt.secure != self._is_secure:
            self._route, self._is_secure = permit.route, permit.attempt.secure  # A plain client can turn elsewhere.
            while self._open:
                self._close(self._open[0])
        while True:
            for origin in self._open:
                if origin.takes(request):
                    return origin.begin(request)
            if self._make_room(request):
                versions = (HTTP1,) if request.is_websocket else (HTTP2, HTTP1) if prefers_http2 else (HTTP1, HTTP2)
                return (await self._connect(permit, versions)).begin(request)
            self._waiting.append(change := asyncio.get_running_loop().create_future())
            self._look_again_later()
            if failure := await change:
                permit.failure = failure.decision.reason
                raise Refused(failure.decision)

    async def close(self) -> None:
        is_cut = bool(self._connection.cut_for)
        if self._timer:
            self._timer.cancel()
        if self._dialled:
            self._dialled.close()
        closed, self._open = self._open, []
        for origin in closed:
            origin.stream.close(reset=is_cut)
        self._give_back_sockets()
        try:
            if self._closing and not is_cut:
                await asyncio.wait(self._closing)
        finally:
            for task in self._closing:
                task.cancel()

    # Keeping them.

    def _make_room(self, request: Request) -> bool:
        """Return whether to open another. Until an origin has chosen HTTP/1, one connection may well serve all."""
        self._close_spent()
        is_promised = self._opening or any(isinstance(each, Http2Origin) and not each.is_leaving for each in self._open)
        if is_promised and not (self._speaks_http1 or request.is_websocket):
            return False
        count = len(self._open) + self._opening
        if count > self._borrowed:
            if count < MOST_CONNECTIONS and self._share.take_socket():
                self._borrowed += 1
                self._look_again_later()
            elif idle := next((each for each in self._open if each.is_idle), None):
                self._close(idle)  # It does not take this request, so it makes way for one that will.
            else:
                return False
        return True

    def _changed(self, failure: Refused | None = None) -> None:
        self._close_spent()
        if self._borrowed:
            self._give_back_sockets()
        while self._waiting:
            if not (change := self._waiting.pop(0)).done():
                change.set_result(failure)

    def _close_spent(self) -> None:
        for origin in self._open:
            if origin.is_spent:
                self._close(origin)
                return self._close_spent()
        return None

    def _close(self, origin: Http1Origin | Http2Origin) -> None:
        self._open.remove(origin)
        origin.stream.stop_reading()
        origin.say_goodbye()
        if origin.stream.unsent and len(self._closing) < 2 and not self._connection.cut_for:
            self._closing.add(task := asyncio.create_task(_close_when_sent(origin.stream)))
            task.add_done_callback(self._closing.discard)
        else:
            origin.stream.close(reset=bool(self._connection.cut_for))

    def _give_back_sockets(self) -> None:
        while self._borrowed and self._borrowed >= len(self._open) + self._opening:
            self._borrowed -= 1
            self._share.give_back_socket()

    def _look_again_later(self) -> None:
        self._timer = self._timer or asyncio.get_running_loop().call_later(_LOOK_AGAIN, self._look_again)

    def _look_again(self) -> None:
        self._timer = None
        for origin in [each for each in self._open[1:] if each.is_idle]:
            self._close(origin)
        self._changed()
        if self._borrowed:
            self._look_again_later()

    # Opening one.

    async def _connect(self, permit: RequestPermit, versions: tuple[str, ...]) -> Http1Origin | Http2Origin:
        self._opening += 1
        try:
            stream = await (self._negotiate(permit, versions) if permit.attempt.secure else self._dial(permit))
        except BaseException as error:
            self._opening -= 1
            # With no other connection to hope for, those that wait would only fail in the same way, one by one.
            self._changed(error if isinstance(error, Refused) and not (self._open or self._opening) else None)
            raise
        self._opening, self._speaks_http1 = self._opening - 1, _version_of(stream) != HTTP2
        changed = self._changed
        origin = Http1Origin(stream, changed) if self._speaks_http1 else Http2Origin(stream, self._share, changed)
        self._open.append(origin)
        if self._waiting:
            asyncio.get_running_loop().call_soon(changed)
        return origin

    async def _negotiate(self, permit: RequestPermit, versions: tuple[str, ...]) -> Stream:
        """Return a stream that speaks the first of `versions` that the origin can."""
        destination = permit.destination
        if versions == (HTTP1, HTTP2) and self._versions.get(destination):
            with suppress(ssl.SSLError):
                if _version_of(stream := await self._handshake(permit, (HTTP1,))) == HTTP1:
                    return stream
                stream.close()
            self._versions.remember(destination, False)
        try:
            stream = await self._handshake(permit, versions)
        except ssl.SSLError as error:
            raise permit.fail(Reason.ORIGIN_ERROR, explain_failure(error)) from None
        if _version_of(stream) == HTTP2 and versions[0] == HTTP1 and destination not in self._versions:
            # An origin picks by its own preference. Only asking again shows whether it also has the client's.
            stream.close()
            self._versions.remember(destination, True)
            return await self._negotiate(permit, versions)
        return stream

    async def _handshake(self, permit: RequestPermit, versions: tuple[str, ...]) -> Stream:
        stream, host = await self._dial(permit), str(permit.destination.host)
        try:
            async with asyncio.timeout(self._gate.limits.connect_timeout):
                tls = await stream.start_tls(await self._tls.origin_context(host, versions), host)
            await self._addons.origin_handshake(permit, tls)
        except BaseException as error:
            stream.close()
            if isinstance(error, TimeoutError):
                raise permit.fail(Reason.CONNECT_TIMEOUT, "it did not finish the TLS handshake in time") from None
            if isinstance(error, ssl.SSLError):
                await self._addons.origin_handshake(permit, error)
            raise
        return stream

    async def _dial(self, permit: RequestPermit) -> Stream:
        dialled, self._dialled = self._dialled, None
        if dialled and _is_still_open(dialled):
            return Stream(dialled, self._connection)
        if dialled:
            dialled.close()
        return Stream(await self._gate.dial(permit), self._connection)


def _version_of(stream: Stream) -> str | None:
    return stream.tls.selected_alpn_protocol() if stream.tls else None


def _is_still_open(origin: socket.socket) -> bool:
    """Return whether an origin that was dialled at CONNECT is still waiting, silently, for its first request."""
    try:
        origin.recv(1, socket.MSG_PEEK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


async def _close_when_sent(stream: Stream) -> None:
    """Give an origin a moment to take the last bytes, such as those of a WebSocket."""
    try:
        with suppress(TimeoutError):
            await asyncio.wait_for(stream.drain(), _LAST_SEND)
    finally:
        stream.close()
