"""What all clients whose HTTP is read have in common: mitmproxy's master, and what is known of their origins."""

import socket
import time

from mitmproxy import connection as mitm
from mitmproxy.addons.tlsconfig import TlsConfig
from mitmproxy.master import Master
from mitmproxy.options import Options
from mitmproxy.proxy.context import Context

from egressgate.proxy.addon.handler import Handler
from egressgate.proxy.addon.origins import OriginProtocols
from egressgate.proxy.gate.connection import Connection
from egressgate.proxy.gate.interface import Gatekeeper
from egressgate.proxy.listeners.client import Client

__all__ = ["Engine", "Master", "signing_certificate"]


class Engine:
    """A listener's `HttpServer`. The master's addons supply the certificates, and see the requests that are allowed."""

    def __init__(self, master: Master, gate: Gatekeeper, upstream_login: str | None) -> None:
        self._master = master
        self._gate = gate
        self._upstream_login = upstream_login
        self._protocols = OriginProtocols()
        self._options = Options()  # The layers never see a user's options.

    async def __call__(
        self, connection: Connection, client: Client, *, origin: socket.socket | None = None, tls: bool = False
    ) -> None:
        peer = mitm.Client(
            id=connection.id,
            peername=(connection.client, 0),
            sockname=client.socket.getsockname(),
            timestamp_start=time.time(),
            state=mitm.ConnectionState.OPEN,
        )
        context = Context(peer, self._options)
        handler = Handler(self._master, self._gate, connection, context, self._protocols, self._upstream_login)
        await handler.run(client, origin, tls=tls)


def signing_certificate(master: Master) -> bytes:
    config: TlsConfig = master.addons.get("tlsconfig")
    return config.certstore.default_ca.to_pem()
