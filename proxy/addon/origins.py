"""Opening one client's connections to origins. Each socket comes from the gate, and is verified for the judged name."""

import asyncio
import socket
import time

from mitmproxy import connection as mitm
from mitmproxy.master import Master
from mitmproxy.proxy import commands
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layers.tls import TlsStartServerHook
from OpenSSL.crypto import X509StoreFlags

from egressgate.proxy.addon.link import Link
from egressgate.proxy.addon.tls import TlsError, TlsLink
from egressgate.proxy.common.text import printable
from egressgate.proxy.gate.connection import Request
from egressgate.proxy.gate.interface import Gatekeeper
from egressgate.proxy.gate.permit import Permit
from egressgate.proxy.net.stream import Stream
from egressgate.proxy.policy.decision import Reason
from egressgate.proxy.policy.destination import Destination

HTTP1, HTTP2 = b"http/1.1", b"h2"
_MOST_REMEMBERED = 4096
_UNTRUSTED = ("unable to get", "self-signed", "self signed", "unable to verify")


class OriginProtocols(dict[Destination, bool]):
    """For each origin that prefers HTTP/2, whether it can speak HTTP/1 too."""

    def remember(self, destination: Destination, speaks_http1: bool) -> None:
        if len(self) >= _MOST_REMEMBERED:
            del self[next(iter(self))]
        self[destination] = speaks_http1


class Origins:
    def __init__(self, master: Master, gate: Gatekeeper, context: Context, protocols: OriginProtocols) -> None:
        self._master = master
        self._gate = gate
        self._context = context
        self._protocols = protocols
        self.dialled: socket.socket | None = None
        """A socket that was dialled at CONNECT, and has not been used."""

    async def open(self, permit: Permit, request: Request, *, versions: tuple[bytes, ...]) -> tuple[Link, bool]:
        """Return a link, and whether it speaks HTTP/2. It speaks the first of `versions` that the origin can."""
        if not request.secure:
            return Link(await self._dial(permit, request)), False
        destination = permit.destination
        if versions == (HTTP1, HTTP2) and self._protocols.get(destination):
            if link := await self._try_http1(permit, request):
                return link, False
            self._protocols.remember(destination, False)
        link = await self._secure(permit, request, versions)
        if link.conn.alpn == HTTP2 and versions[0] == HTTP1 and destination not in self._protocols:
            # An origin picks by its own preference. Only asking again shows whether it also has the client's.
            link.close()
            self._protocols.remember(destination, True)
            return await self.open(permit, request, versions=versions)
        return link, link.conn.alpn == HTTP2

    async def _try_http1(self, permit: Permit, request: Request) -> TlsLink | None:
        try:
            link = await self._handshake(permit, request, (HTTP1,))
        except TlsError:
            return None
        if link.conn.alpn == HTTP1:
            return link
        link.close()
        return None

    async def _secure(self, permit: Permit, request: Request, versions: tuple[bytes, ...]) -> TlsLink:
        try:
            return await self._handshake(permit, request, versions)
        except TlsError as error:
            raise permit.fail(Reason.ORIGIN_ERROR, explain_tls_failure(str(error))) from None

    async def _handshake(self, permit: Permit, request: Request, versions: tuple[bytes, ...]) -> TlsLink:
        host, port = str(permit.destination.host), permit.destination.port
        stream, context = await self._dial(permit, request), self._context.fork()
        # With `sni` set, the origin's certificate is checked against the name that was judged.
        context.server = mitm.Server(address=(host, port), sni=host, alpn_offers=versions, timestamp_start=time.time())
        context.server.state, context.server.peername = mitm.ConnectionState.OPEN, (permit.route.address or "", port)
        link = TlsLink(stream, context, context.server)
        try:
            async with asyncio.timeout(self._gate.limits.connect_timeout):
                await link.handshake(self._run_hook)
        except BaseException as error:
            link.close()
            if isinstance(error, TimeoutError):
                raise permit.fail(Reason.CONNECT_TIMEOUT, "it did not finish the TLS handshake in time") from None
            raise
        return link

    async def _dial(self, permit: Permit, request: Request) -> Stream:
        dialled, self.dialled = self.dialled, None
        if dialled and _is_still_open(dialled):
            return Stream(dialled)
        if dialled:
            dialled.close()
        return Stream(await self._gate.dial(permit, plain_http=request.plain_http))

    async def _run_hook(self, hook: commands.StartHook) -> None:
        await self._master.addons.handle_lifecycle(hook)
        if isinstance(hook, TlsStartServerHook) and hook.data.ssl_conn:
            store = hook.data.ssl_conn.get_context().get_cert_store()
            assert store
            store.set_flags(X509StoreFlags.PARTIAL_CHAIN)  # As in curl, an intermediate may be what is trusted.


def explain_tls_failure(error: str) -> str:
    if "certificate required" in error:
        return "it demands a client certificate, which cannot be given while the rule inspects"
    why = f"TLS with it failed ({printable(error)})"
    if "handshake failure" in error:
        return f"{why}. It may demand a client certificate, which cannot be given while the rule inspects"
    return f"{why}. If it has a private CA, give --origin-ca" if any(sign in error for sign in _UNTRUSTED) else why


def _is_still_open(origin: socket.socket) -> bool:
    """Return whether an origin that was dialled at CONNECT is still waiting, silently, for its first request."""
    try:
        origin.recv(1, socket.MSG_PEEK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
