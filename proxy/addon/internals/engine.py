"""The hand-over from a listener to mitmproxy, and the mitmproxy that `serve` embeds for it."""

import socket
import time
from collections.abc import Iterable
from pathlib import Path

from mitmproxy import certs, http
from mitmproxy import connection as mitm
from mitmproxy.addons.proxyserver import Proxyserver
from mitmproxy.addons.tlsconfig import TlsConfig
from mitmproxy.master import Master
from mitmproxy.net import tls as net_tls
from mitmproxy.options import Options
from mitmproxy.proxy.context import Context

from egressgate.proxy.addon.ca import Authority
from egressgate.proxy.addon.internals.handler import Handler
from egressgate.proxy.gate.connection import Connection
from egressgate.proxy.gate.gate import Gate

__all__ = ["Engine", "Master", "embed", "signing_certificate"]

_DAY = 86400


class Engine:
    """A listener's `HandOver`. The master's addons supply the certificates, and see the flows that are allowed."""

    def __init__(self, master: Master, gate: Gate) -> None:
        self._master = master
        self._gate = gate
        self._options = _fixed_options()  # The layers never see a user's options.

    async def __call__(
        self,
        connection: Connection,
        client: socket.socket,
        received: bytes,
        *,
        origin: socket.socket | None = None,
        tls: bool = False,
    ) -> None:
        peer = mitm.Client(
            id=connection.id,
            peername=(connection.client, 0),
            sockname=client.getsockname(),
            timestamp_start=time.time(),
            state=mitm.ConnectionState.OPEN,
        )
        context = Context(peer, self._options)
        if passage := connection.passage:
            context.server.address = (str(passage.destination.host), passage.destination.port)
            context.server.sni = str(passage.destination.host)
        await Handler(self._master, self._gate, connection, context, tls=tls).run(client, received, origin)


def embed(authority: Authority, origin_roots: Path) -> Master:
    """A mitmproxy with one addon. It reads no configuration file, and listens nowhere."""
    net_tls.log_master_secret = None  # Or SSLKEYLOGFILE would have it write down every session's keys.
    options = _fixed_options()
    options.update(ssl_verify_upstream_trusted_ca=str(origin_roots))
    master = Master(options)
    master._legacy_log_events.uninstall()
    master.addons.add(_Certificates(authority))
    return master


def signing_certificate(master: Master) -> bytes:
    config: TlsConfig = master.addons.get("tlsconfig")
    return config.certstore.default_ca.to_pem()


def _fixed_options() -> Options:
    options = Options(mode=[], server=False, upstream_cert=False, http2=False, http3=False)
    Proxyserver().load(options)
    # An upgraded connection is passed on as bytes: the WebSocket layer would hold each message whole.
    options.update(connection_strategy="lazy", websocket=False, rawtcp=True)
    return options


class _Certificates(TlsConfig):
    """TLS as mitmproxy does it, with the deployment's CA and no way to choose another."""

    name = "tlsconfig"

    def __init__(self, authority: Authority) -> None:
        self._authority = authority
        self._renew()

    def configure(self, updated: Iterable[str]) -> None:
        """mitmproxy would load a CA here, from its own folder or from its source code."""

    def request(self, flow: http.HTTPFlow) -> None:
        """mitmproxy would answer one path itself here."""

    def get_cert(self, conn_context: Context) -> certs.CertStoreEntry:
        if time.time() >= self._renew_at:  # The store never notices that a certificate has expired.
            self._renew()
        return super().get_cert(conn_context)

    def _renew(self) -> None:
        self._renew_at = time.time() + _DAY
        ca = certs.Cert(self._authority.certificate)
        self.certstore = certs.CertStore(self._authority.key, ca, None, b"", certs.DHParams(b""))
