"""The standard library's TLS contexts: one for each inspected host, with its leaf certificate, and one for origins."""

import os
import ssl
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct

from egressgate.proxy.common.text import printable
from egressgate.proxy.common.workers import Workers

HTTP1, HTTP2 = "http/1.1", "h2"
MOST_CONTEXTS = 512
_MOST_SESSIONS = 64
_DAY = 86400
CIPHERS = "HIGH:!aNULL:!eNULL:!PSK:!SRP"
"""Python's own choice leaves out suites that curl accepts, and that some old servers need."""
_UNTRUSTED = ("unable to get", "self-signed", "self signed", "unable to verify")
_NO_CLIENT_CERTIFICATE = "a client certificate, which cannot be given while the rule inspects"


class Leaf(Struct, frozen=True):
    """A host's certificate with its chain, and its key, in PEM form."""

    chain: bytes
    key: bytes


class Tls:
    def __init__(self, leaf_for: Callable[[str], Leaf], origin_roots: Path) -> None:
        self._leaf_for, self._origin_roots = leaf_for, origin_roots
        self._for_clients, self._for_origins = _Contexts(self._make_for_client), _Contexts(self._make_for_origin)

    async def client_context(self, host: str) -> ssl.SSLContext:
        return await self._for_clients.get(host)

    async def origin_context(self, host: str, versions: Sequence[str]) -> ssl.SSLContext:
        """Use it at once: origins share one, and a connection takes its offer of versions when it is made."""
        context = await self._for_origins.get(self._certificate_to_show(host))
        context.set_alpn_protocols(versions)
        return context

    def _make_for_client(self, host: str) -> ssl.SSLContext:
        context, leaf = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), self._leaf_for(host)
        with _as_file(leaf.chain) as chain, _as_file(leaf.key) as key:
            context.load_cert_chain(chain, key)
        # What the origin speaks is not known yet. HTTP/2 is for a client that will have nothing else, as gRPC's.
        context.set_alpn_protocols((HTTP1, HTTP2))
        context.set_ciphers(CIPHERS)
        context.num_tickets = 0
        context.options |= ssl.OP_NO_TICKET | ssl.OP_NO_RENEGOTIATION
        return context

    def _make_for_origin(self, certificate: Path | None) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # The default context would obey SSLKEYLOGFILE.
        self._trust(context)
        context.set_ciphers(CIPHERS)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # As in curl, an intermediate may be what is trusted.
        context.hostname_checks_common_name = False
        return context

    def _trust(self, context: ssl.SSLContext) -> None:
        context.load_verify_locations(self._origin_roots)

    def _certificate_to_show(self, host: str) -> Path | None:
        """Return the file of a client certificate for this origin. Only stock mitmproxy's options name any."""
        return None


class _Contexts[K]:
    """The newest contexts. A thread makes them, since a burst of new hosts would otherwise hold up every client.

    Each is made again every day, so that none is kept until its certificate expires. So is one that has gathered
    many sessions: OpenSSL keeps up to 20 MiB of TLS 1.2's in each context, and Python cannot turn that off.
    """

    def __init__(self, make: Callable[[K], ssl.SSLContext]) -> None:
        self._make = make
        self._made: dict[tuple[K, float], ssl.SSLContext] = {}
        self._thread = Workers("TLS contexts", backlog=sys.maxsize)  # A connection waits for one at a time.

    async def get(self, name: K) -> ssl.SSLContext:
        key = (name, time.time() // _DAY)
        return self._usable(key) or await self._thread.run(self._keep, key)

    def _usable(self, key: tuple[K, float]) -> ssl.SSLContext | None:
        context = self._made.get(key)
        return context if context and context.session_stats()["number"] < _MOST_SESSIONS else None

    def _keep(self, key: tuple[K, float]) -> ssl.SSLContext:
        if not self._usable(key):
            self._made.pop(key, None)
            if len(self._made) >= MOST_CONTEXTS:
                del self._made[next(iter(self._made))]
            self._made[key] = self._make(key[0])
        return self._made[key]


def explain_failure(error: ssl.SSLError) -> str:
    """Say why TLS with an origin failed."""
    if isinstance(error, ssl.SSLCertVerificationError):
        text = f"Certificate verify failed: {error.verify_message.rstrip('.')}"
    else:
        text = (getattr(error, "reason", None) or "connection closed").replace("_", " ").lower()
    if "certificate required" in text:
        return f"it demands {_NO_CLIENT_CERTIFICATE}"
    why = f"TLS with it failed ({printable(text)})"
    if "handshake failure" in text:
        return f"{why}. It may demand {_NO_CLIENT_CERTIFICATE}"
    return f"{why}. If it has a private CA, give --origin-ca" if any(sign in text for sign in _UNTRUSTED) else why


@contextmanager
def _as_file(data: bytes) -> Iterator[str]:
    """The library reads keys only from files, and this one is never on a disk. A pipe holds 64 KiB."""
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    with os.fdopen(read_end, "rb"):
        with os.fdopen(write_end, "wb") as pipe:
            pipe.write(data)
        yield f"/dev/fd/{read_end}"
