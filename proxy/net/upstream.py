"""The corporate proxy. What is not one of its exceptions goes through it or nowhere.

It is given names, since many such networks resolve none. So the addresses behind them are its to guard.
"""

import asyncio
import re
import select
import socket
import ssl
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import certifi

from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.net import dialer
from egressgate.proxy.net.endpoints import UpstreamError, UpstreamUrl
from egressgate.proxy.net.resolver import ResolveError, Resolver
from egressgate.proxy.net.stream import Stream
from egressgate.proxy.policy.decision import Reason
from egressgate.proxy.policy.destination import Destination, Host
from egressgate.proxy.policy.patterns import Pattern
from egressgate.proxy.policy.rules import Rule, RuleIndex

_MAX_HEAD = 2**14
_STATUS = re.compile(rb"HTTP/1\.[01] ([0-9]{3})\b")

_LOOK_AGAIN = 1.0
_running: set[asyncio.Task[None]] = set()


class Upstream:
    def __init__(
        self, url: UpstreamUrl, cas: Sequence[Path], exceptions: Sequence[Pattern], resolver: Resolver, timeout: float
    ) -> None:
        self.destination = url.destination
        self.authorization = url.authorization
        self.cas = cas
        self._resolver = resolver
        self._timeout = timeout
        self.tls = _upstream_context(cas) if url.tls else None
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


def trusting(roots: Sequence[str | Path]) -> ssl.SSLContext:
    """Return a client's context that trusts the CAs in these files. With none, it trusts the system's."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # The default context would obey SSLKEYLOGFILE.
    for path in roots:
        context.load_verify_locations(path)
    if not roots:
        context.load_default_certs()
    return context


def _upstream_context(cas: Sequence[Path]) -> ssl.SSLContext:
    names = " or ".join(map(str, cas))
    try:
        return trusting(cas or [certifi.where()])
    except ssl.SSLError:
        raise SetupError(f"--upstream-ca {names} holds no certificate. It must be in PEM form.") from None
    except OSError as error:
        raise SetupError(f"Cannot read --upstream-ca {names}: {error.strerror}.") from None


async def bridge(remote: socket.socket, context: ssl.SSLContext, name: str) -> socket.socket:
    """Shake hands on `remote`. It closes if that fails, and otherwise soon after the socket that this returns."""
    far = Stream(remote, owner := _Unwatched())
    try:
        await far.start_tls(context, name)
        theirs, ours = socket.socketpair()
    except BaseException:
        far.close()
        raise
    theirs.setblocking(False)
    ours.setblocking(False)
    _running.add(task := asyncio.create_task(_carry(Stream(ours, owner), far)))
    task.add_done_callback(_running.discard)
    return theirs


class _Unwatched:
    """Whoever has the plain socket keeps the idle limit."""

    active_at = 0.0


async def _carry(near: Stream, far: Stream) -> None:
    async def up() -> None:
        await _copy(near, far)
        far.say_goodbye()
        await far.drain()
        with suppress(OSError):
            near.socket.shutdown(socket.SHUT_RD)

    async def down() -> None:
        await _copy(far, near)
        with suppress(OSError):
            near.socket.shutdown(socket.SHUT_WR)

    pumps = [asyncio.create_task(up()), asyncio.create_task(down())]
    hang_up, abandoned = select.poll(), False
    hang_up.register(near.socket, 0)
    try:
        # Once the other end is closed, what it wrote has one more round in which to go out.
        while (await asyncio.wait(pumps, timeout=_LOOK_AGAIN))[1] and not abandoned:
            abandoned = bool(hang_up.poll(0))
    finally:
        for pump in pumps:
            pump.cancel()
        near.close()
        far.close()


async def _copy(source: Stream, to: Stream) -> None:
    while not to.is_deaf and (source.unread or not source.ending):
        if source.unread:
            to.flush(source.take())
            await to.drain()
        else:
            await source.more().wait()
