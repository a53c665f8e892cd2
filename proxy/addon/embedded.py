"""The mitmproxy that `serve` embeds. It has one addon, reads no configuration file, and listens nowhere."""

import time
from collections.abc import Iterable
from pathlib import Path

from mitmproxy import certs
from mitmproxy.addons.proxyserver import Proxyserver
from mitmproxy.addons.tlsconfig import TlsConfig
from mitmproxy.master import Master
from mitmproxy.net import tls as net_tls
from mitmproxy.options import Options
from mitmproxy.proxy.context import Context

from egressgate.proxy.addon.ca import Authority

_DAY = 86400


def embed(authority: Authority, origin_roots: Path) -> Master:
    net_tls.log_master_secret = None  # Or SSLKEYLOGFILE would have it write down every session's keys.
    options = Options(mode=[], server=False, upstream_cert=False, http3=False)
    Proxyserver().load(options)
    options.update(ssl_verify_upstream_trusted_ca=str(origin_roots))
    master = Master(options)
    master._legacy_log_events.uninstall()
    master.addons.add(_Certificates(authority))
    return master


class _Certificates(TlsConfig):
    """TLS as mitmproxy does it, with the deployment's CA and no way to choose another."""

    name = "tlsconfig"

    def __init__(self, authority: Authority) -> None:
        self._authority = authority
        self._renew()

    def configure(self, updated: Iterable[str]) -> None:
        """mitmproxy would load a CA here, from its own folder or from its source code."""

    def get_cert(self, conn_context: Context) -> certs.CertStoreEntry:
        if time.time() >= self._renew_at:  # The store never notices that a certificate has expired.
            self._renew()
        return super().get_cert(conn_context)

    def _renew(self) -> None:
        self._renew_at = time.time() + _DAY
        ca = certs.Cert(self._authority.certificate)
        self.certstore = certs.CertStore(self._authority.key, ca, None, b"", certs.DHParams(b""))
