"""The corporate proxy. What is not one of its exceptions goes through it or nowhere.

It is given names, since many such networks resolve none. So the addresses behind them are its to guard.
"""

import asyncio
import re
import socket
import ssl
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import certifi

from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.net import dialer
from egressgate.proxy.net.endpoints import UpstreamError, UpstreamUrl
from egressgate.proxy.net.resolver import ResolveError, Resolver
from egressgate.proxy.net.tls_bridge import bridge
from egressgate.proxy.policy.decision import Reason
from egressgate.proxy.policy.destination import Destination, Host
from egressgate.proxy.policy.patterns import Pattern
from egressgate.proxy.policy.rules import Rule, RuleIndex

_MAX_HEAD = 2**14
_STATUS = re.compile(rb"HTTP/1\.[01] ([0-9]{3})\b")


class Upstream:
    def __init__(
        self, url: UpstreamUrl, cas: Sequence[Path], exceptions: Sequence[Pattern], resolver: Resolver, timeout: float
    ) -> None:
        self.destination = url.destination
        self.authorization = url.authorization
        self.cas = cas
        self._resolver = resolver
        self._timeout = timeout
        self.tls = _trusting(cas) if url.tls else None
        self._exceptions = RuleIndex(Rule(id="", host=pattern, ports=None) for pattern in exceptions)

    def carries(self, host: Host) -> bool:
        return not self._exceptions.tiers(host)

    async def connect(self, tunnel_to: Destination | None) -> socket.socket:
        """A tunnel; or without one, a connection for plain HTTP, which few proxies let CONNECT carry."""
        try:
            with ExitStack() as on_failure:
                async with asyncio.timeout(self._timeout):
                    sock = await self._dial()
                    if self.tls:
                        sock = await bridge(sock, self.tls, str(self.destination.host))
                    on_failure.callback(sock.close)
                    if tunnel_to:
                        await self._ask_for_tunnel(sock, tunnel_to)
                on_failure.pop_all()
                return sock
        except ResolveError as error:
            why = f"did not resolve: {error}"
        except ssl.SSLCertVerificationError as error:
            why = f"is not trusted ({error.verify_message}). If it has a private CA, give --upstream-ca"
        except ssl.SSLError:
            why = "does not speak TLS. Try http:// in --upstream"
        except OSError as error:
            why = f"could not be reached: {dialer.why_not(error)}"
        raise UpstreamError(Reason.UPSTREAM_UNREACHABLE, why)

    async def _dial(self) -> socket.socket:
        host = self.destination.host
        addresses = await self._resolver.resolve(host) if isinstance(host, str) else (host,)
        sock, _ = await dialer.connect(addresses, self.destination.port, self._timeout)
        return sock

    async def _ask_for_tunnel(self, sock: socket.socket, to: Destination) -> None:
        loop, head = asyncio.get_running_loop(), bytearray()
        login = f"Proxy-Authorization: {self.authorization}\r\n" if self.authorization else ""
        await loop.sock_sendall(sock, f"CONNECT {to} HTTP/1.1\r\nHost: {to}\r\n{login}\r\n".encode())
        # Byte by byte, because what follows the head is the origin's.
        while not head.endswith((b"\n\r\n", b"\n\n")) and b"HTTP/1.".startswith(head[:7]):
            if len(head) >= _MAX_HEAD or not (byte := await loop.sock_recv(sock, 1)):
                head.clear()
                break
            head += byte
        if not (status := _STATUS.match(head)):
            raise UpstreamError(Reason.UPSTREAM_UNREACHABLE, "did not answer CONNECT in HTTP")
        if not status[1].startswith(b"2"):
            raise UpstreamError.of_status(int(status[1]))


def _trusting(cas: Sequence[Path]) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # The default context would obey SSLKEYLOGFILE.
    for path in cas or (certifi.where(),):
        try:
            context.load_verify_locations(path)
        except ssl.SSLError:
            raise SetupError(f"--upstream-ca {path} holds no certificate. It must be in PEM form.") from None
        except OSError as error:
            raise SetupError(f"Cannot read --upstream-ca {path}: {error.strerror}.") from None
    return context
