"""Stock mitmproxy's TLS options and certificates, applied to the standard library's contexts.

An option that cannot be applied is refused in script.py, so that none is silently ignored.
"""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mitmproxy.certs import CertStore
from mitmproxy.master import Master
from mitmproxy.net import tls as net_tls

from egressgate.proxy.addon.ca import leaf_from
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.http.tls import CIPHERS, Tls

_OPENSSL_CURVES = {"secp192r1": "prime192v1", "secp256r1": "prime256v1"}


def signing_certificate(master: Master) -> bytes:
    return _store_of(master).default_ca.to_pem()


class StockTls(Tls):
    def __init__(self, master: Master, origin_roots: Path, *, has_origin_ca: bool) -> None:
        """Raise `SetupError` if an option has a value that cannot be used."""
        super().__init__(lambda host: leaf_from(_store_of(master), host), origin_roots)
        self._options, self._has_origin_ca = master.options, has_origin_ca
        self._make_for_client("localhost")
        self._make_for_origin(self._certificate_to_show("localhost"))
        master.options.changed.connect(self._start_afresh)

    def _start_afresh(self, updated: set[str]) -> None:
        """Forget the contexts, since a script or mitmweb has changed an option."""
        super().__init__(self._leaf_for, self._origin_roots)

    def _make_for_client(self, host: str) -> ssl.SSLContext:
        return self._with_options(super()._make_for_client(host), "client")

    def _make_for_origin(self, certificate: Path | None) -> ssl.SSLContext:
        context = self._with_options(super()._make_for_origin(certificate), "server")
        if certificate:
            with _blaming("client_certs"):  # With no password at all, OpenSSL would ask at the terminal.
                context.load_cert_chain(certificate, password=self._options.cert_passphrase or "")
            context.post_handshake_auth = True
        return context

    def _trust(self, context: ssl.SSLContext) -> None:
        """As in mitmproxy, the user's roots replace certifi's. --origin-ca overrules the file, but not the folder."""
        file, folder = self._options.ssl_verify_upstream_trusted_ca, self._options.ssl_verify_upstream_trusted_confdir
        if self._has_origin_ca or not (file or folder):
            super()._trust(context)
        elif file:
            with _blaming("ssl_verify_upstream_trusted_ca"):
                context.load_verify_locations(Path(file).expanduser())
        if folder:
            with _blaming("ssl_verify_upstream_trusted_confdir"):
                context.load_verify_locations(capath=Path(folder).expanduser().resolve(strict=True))

    def _certificate_to_show(self, host: str) -> Path | None:
        if not self._options.client_certs:
            return None
        path = Path(self._options.client_certs).expanduser()
        return next((each for each in (path, path / f"{host}.pem") if each.is_file()), None)

    def _with_options(self, context: ssl.SSLContext, side: str) -> ssl.SSLContext:
        least, most = (net_tls.Version[getattr(self._options, f"tls_version_{side}_{end}")] for end in ("min", "max"))
        with _blaming(f"tls_version_{side}_min or _max"):
            context.minimum_version = ssl.TLSVersion(least.value or ssl.TLSVersion.MINIMUM_SUPPORTED)
            context.maximum_version = ssl.TLSVersion(most.value or ssl.TLSVersion.MAXIMUM_SUPPORTED)
        usual = f"@SECLEVEL=0:{CIPHERS}" if least in net_tls.INSECURE_TLS_MIN_VERSIONS else CIPHERS
        with _blaming(option := f"ciphers_{side}"):
            context.set_ciphers(getattr(self._options, option) or usual)
        if curve := getattr(self._options, option := f"tls_ecdh_curve_{side}"):
            with _blaming(option):
                context.set_ecdh_curve(_OPENSSL_CURVES.get(curve, curve))
        if key_log := net_tls.log_master_secret:
            with _blaming("SSLKEYLOGFILE"):
                key_log.filename.parent.mkdir(parents=True, exist_ok=True)
                context.keylog_filename = str(key_log.filename)
        return context


def _store_of(master: Master) -> CertStore:
    store: CertStore = master.addons.get("tlsconfig").certstore
    return store


@contextmanager
def _blaming(option: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot use {option}: {error}. Correct it, or remove it.") from None
