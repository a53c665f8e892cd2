"""TLS on one connection, by one of mitmproxy's TLS layers. A small layer under it hands the plain text to us."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from mitmproxy import connection as mitm
from mitmproxy.proxy import commands, layers
from mitmproxy.proxy import events as mitm_events
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layer import CommandGenerator, Layer
from OpenSSL import SSL

from egressgate.proxy.addon.link import Link
from egressgate.proxy.http import events
from egressgate.proxy.http.events import Event
from egressgate.proxy.http.messages import Ending
from egressgate.proxy.net.stream import Stream

type RunHook = Callable[[commands.StartHook], Awaitable[None]]

_ERROR_PREFIX = "TLS Error: "
_CIPHERTEXT = 2**19


class TlsError(Exception):
    """The handshake failed. The text is mitmproxy's or OpenSSL's."""


class _Decrypted(commands.Command):
    def __init__(self, data: bytes | None) -> None:
        self.data = data
        """None when the peer has sent close_notify."""


class _PlainText(Layer):
    def _handle_event(self, event: mitm_events.Event) -> CommandGenerator[None]:
        if isinstance(event, mitm_events.DataReceived):
            yield _Decrypted(event.data)
        elif isinstance(event, mitm_events.ConnectionClosed):
            yield _Decrypted(None)


class TlsLink(Link):
    def __init__(self, stream: Stream, context: Context, conn: mitm.Connection) -> None:
        """`conn` is the context's client or its server."""
        super().__init__(stream)
        self.conn = conn
        self.error = ""
        """What OpenSSL said, if the connection failed after its handshake."""
        context = context.fork()
        child = _PlainText(context)
        self._layer = layers.ClientTLSLayer(context) if conn is context.client else layers.ServerTLSLayer(context)
        self._layer.child_layer = child
        self._hooks: list[commands.StartHook] = []
        self._arrival: asyncio.Future[None] | None = None
        self._early: list[bytes | Ending] = []
        """What came before there was anyone to tell."""
        self._has_ended = False

    async def handshake(self, run_hook: RunHook, received: bytes = b"") -> None:
        """Raise `TlsError` if it fails. Only a handshake calls hooks."""
        self._drive(mitm_events.Start())
        self.stream.start(self)
        if received:
            self.data_received(received)
        while self._hooks or not (self.conn.tls_established or self.conn.error or self._has_ended):
            if self._hooks:
                self.stream.set_reading(False)
                await run_hook(hook := self._hooks.pop())
                self._drive(mitm_events.HookCompleted(hook))
            else:
                self.stream.set_reading(True)
                self._arrival = asyncio.get_running_loop().create_future()
                await self._arrival
        self._arrival = None
        self.stream.set_reading(False)
        if not self.conn.tls_established:
            raise TlsError(self.conn.error or "connection closed")

    def start(self, peer: int, tell: Callable[[Event], None]) -> None:
        super().start(peer, tell)
        early, self._early = self._early, []
        for news in early:
            self._report(news)

    def send(self, data: bytes) -> None:
        self._carry_out(self._layer.send_data(data))

    def say_goodbye(self) -> None:
        """mitmproxy never sends close_notify, but only that shows that a body which runs to the end is whole."""
        with suppress(SSL.Error):
            self._layer.tls.shutdown()
            self.stream.send(self._layer.tls.bio_read(_CIPHERTEXT))

    def stop(self) -> None:
        super().stop()
        self._layer.context.layers.clear()  # A cycle would keep OpenSSL's buffers until the next collection.

    def data_received(self, data: bytes) -> None:
        if self._tell:  # After the handshake no hook can pause the layer, so nothing needs to queue in it.
            self._carry_out(self._layer.receive_data(data))
        else:
            self._drive(mitm_events.DataReceived(self.conn, data))

    def ended(self, *, reset: bool) -> None:
        if self.conn.tls_established:
            self._report(Ending.RESET if reset else Ending.RAGGED)
        else:
            self._has_ended = True
            self._drive(mitm_events.ConnectionClosed(self.conn))

    def _drive(self, event: mitm_events.Event) -> None:
        self._carry_out(self._layer.handle_event(event))

    def _carry_out(self, asked: CommandGenerator[None]) -> None:
        """Let the layer finish with an event before acting on any of it, since acting may give it the next."""
        output: list[bytes] = []
        news: list[bytes | Ending] = []
        failed = False
        for command in asked:
            if isinstance(command, commands.SendData):
                output.append(command.data)
            elif isinstance(command, _Decrypted):
                news.append(Ending.CLEAN if command.data is None else command.data)
            elif isinstance(command, commands.StartHook):
                self._hooks.append(command)
            elif isinstance(command, commands.CloseConnection):
                self._has_ended = True
            elif isinstance(command, commands.Log) and command.message.startswith(_ERROR_PREFIX):
                failed, self.error = True, command.message.removeprefix(_ERROR_PREFIX)
        if output:
            super().send(b"".join(output))
        for item in [*news, Ending.RESET] if failed else news:
            self._report(item)
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def _report(self, news: bytes | Ending) -> None:
        if self._tell is None:
            self._early.append(news)
        elif isinstance(news, bytes):
            self._tell(events.DataReceived(self._peer, news))
        elif not self._has_ended:
            self._has_ended = True
            self._tell(events.PeerClosed(self._peer, news))
