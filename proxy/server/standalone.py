"""The addon alone, under stock mitmproxy: the same server as `serve`, on mitmproxy's port and with its CA."""

import asyncio
import os
import signal
import socket
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from egressgate.proxy.addon import script
from egressgate.proxy.addon.hooks import OtherAddons
from egressgate.proxy.addon.script import Master, Script
from egressgate.proxy.addon.tls import StockTls, signing_certificate
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.output import never_blocking
from egressgate.proxy.net.endpoints import Endpoint
from egressgate.proxy.server.server import HostingProxy, Server
from egressgate.proxy.server.settings import SPECS, Settings, variable
from egressgate.proxy.telemetry.drops import Dropped


class Standalone(Script):
    def __init__(self) -> None:
        ours = {name: spec for name, spec in SPECS.items() if name != "listen"}
        super().__init__(
            {name: (os.environ.get(variable(name)) or spec.default or "", spec.help) for name, spec in ours.items()}
        )
        self._server: Server | None = None
        self._started = asyncio.Event()
        script.take_over_clients(self._serve)

    def start(self, master: Master, given: Mapping[str, str]) -> Callable[[], Awaitable[None]]:
        # mitmproxy fills in each option's default, and a state folder that nobody named must not count as trusted.
        settings = Settings.read({name: text for name, text in given.items() if text != SPECS[name].default})
        if settings.ca_key_file:
            raise SetupError(
                "egress_ca_key_file cannot be used: mitmproxy signs with the CA in its confdir. Remove it."
            )
        make_tls = partial(StockTls, master, has_origin_ca=bool(settings.origin_ca))
        host = HostingProxy(signing_certificate(master), make_tls, partial(OtherAddons, master))
        server = Server(settings, host)
        output = never_blocking(1, server.gate.metrics.drops.counter(Dropped.LOG_LINE))
        self.adapt(output)
        server.start([Endpoint(*address) for address in script.listening()])
        asyncio.get_running_loop().add_signal_handler(
            signal.SIGTERM, self._terminate, server, master, settings.drain_timeout
        )
        self._server = server
        self._started.set()
        return server.close

    def abandon(self) -> None:
        if self._server:
            self._server.finish()

    async def _serve(self, sock: socket.socket, peer: str, received: bytes, id: str) -> None:
        await self._started.wait()
        assert self._server
        if self._server.gate.is_draining:
            sock.close()
        else:
            await self._server.acceptor.serve(sock, peer, received, id)

    def _terminate(self, server: Server, master: Master, timeout: float) -> None:
        if server.gate.connections.leaving:
            master.shutdown()
        else:
            self._draining = asyncio.create_task(server.drain(timeout))
            self._draining.add_done_callback(lambda _: master.shutdown())
