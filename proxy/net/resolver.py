"""Names to addresses, without blocking. Only the gate asks, and only for names that it has allowed."""

import asyncio
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import aiodns
import pycares

from egressgate.proxy.common.errors import EgressError
from egressgate.proxy.common.paths import Stamp, stamp
from egressgate.proxy.net.endpoints import Endpoint
from egressgate.proxy.policy.destination import Address, Host, Malformed, parse_address, parse_host

_MAX_TTL = 300
_MAX_NAMES = 10_000
_LOOKUPS_PER_CHANNEL = 1000
_TRIES = 3


class HostsFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp: Stamp = None
        self._names: dict[Host, dict[Address, None]] = {}
        self.refresh()

    def get(self, name: str) -> tuple[Address, ...]:
        return tuple(self._names.get(name, ()))

    def refresh(self) -> None:
        """This blocks, and may run in a thread."""
        if (current := stamp(self._path)) == self._stamp:
            return
        try:
            text = self._path.read_text("utf-8-sig", errors="replace") if current else ""
        except OSError:
            return
        known: dict[Host, dict[Address, None]] = {}
        for line in text.split("\n"):  # `splitlines` would also end a comment at a form feed or U+2028.
            address, *names = line.partition("#")[0].split() or [""]
            for name in names:
                with suppress(Malformed):
                    parsed = parse_address(address)
                    known.setdefault(parse_host(name), {})[parsed] = None
        self._stamp, self._names = current, known


class ResolveError(EgressError):
    pass


def advice_on(name: str) -> str:
    """Say what to do about a name that did not resolve. In Kubernetes, even one with dots may rely on a search list."""
    short = "Write the whole name, in the client and in the rule: the proxy tries no search domain."
    return (
        short if "." not in name else f"Check the name, and the proxy's resolver. Is it short for a longer one? {short}"
    )


class Resolver:
    def __init__(self, servers: Sequence[Endpoint], hosts: HostsFile, timeout: float) -> None:
        self._hosts = hosts
        self._timeout = timeout
        # No search domains: they would turn the name that was judged into one that was not.
        # `lookups` must not be given: pycares frees that string before c-ares reads it, and at random no name resolves.
        self._new_channel = partial(
            aiodns.DNSResolver,
            [str(server) for server in servers],
            flags=pycares.ARES_FLAG_NOSEARCH,
            timeout=timeout / _TRIES,
            tries=_TRIES,
        )
        self._dns, self._lookups, self._made_at = self._new_channel(), 0, time.monotonic()
        self._retiring: set[asyncio.Task[None]] = set()
        self._cache: dict[str, tuple[float, tuple[Address, ...]]] = {}
        self._pending: dict[str, asyncio.Task[tuple[Address, ...] | str]] = {}

    def at_hand(self, name: str) -> tuple[Address, ...]:
        """Return a name's addresses if they need no lookup, and otherwise none."""
        if addresses := self._hosts.get(name):
            return addresses
        good_until, addresses = self._cache.get(name, (0, ()))
        return addresses if time.monotonic() < good_until else ()

    async def resolve(self, name: str) -> tuple[Address, ...]:
        """At least one address. Clients that ask for one name at the same time share one lookup."""
        if addresses := self.at_hand(name):
            return addresses
        if name not in self._pending:
            self._pending[name] = asyncio.create_task(self._look_up(name))
            self._pending[name].add_done_callback(lambda _: self._pending.pop(name))
        answer = await asyncio.shield(self._pending[name])
        if isinstance(answer, str):
            raise ResolveError(answer)
        return answer

    async def close(self) -> None:
        for task in self._retiring:
            task.cancel()
        await asyncio.gather(self._dns.close(), *self._retiring, return_exceptions=True)

    def _channel(self) -> aiodns.DNSResolver:
        """c-ares keeps every answer for up to an hour, however many, and pycares cannot turn that off."""
        if self._lookups >= _LOOKUPS_PER_CHANNEL or time.monotonic() > self._made_at + _MAX_TTL:
            old, self._dns, self._lookups, self._made_at = self._dns, self._new_channel(), 0, time.monotonic()
            self._retiring.add(task := asyncio.create_task(self._retire(old, list(self._pending.values()))))
            task.add_done_callback(self._retiring.discard)
        self._lookups += 1
        return self._dns

    async def _retire(self, channel: aiodns.DNSResolver, lookups: Sequence[asyncio.Task[object]]) -> None:
        try:
            await asyncio.wait(lookups)
        finally:
            await channel.close()

    async def _look_up(self, name: str) -> tuple[Address, ...] | str:
        """The addresses, or why there are none. Not an exception, because all who waited may have left."""
        try:
            async with asyncio.timeout(self._timeout):
                answer = await self._channel().getaddrinfo(name, type=socket.SOCK_STREAM)
        except TimeoutError:
            return "the resolver did not answer in time"
        except aiodns.error.DNSError as error:
            return str(error.args[-1])
        if not answer.nodes:
            return "it has no address"
        addresses = tuple(dict.fromkeys(parse_address(node.addr[0].decode()) for node in answer.nodes))
        ttl = min(_MAX_TTL, *(node.ttl for node in answer.nodes), *(alias.ttl for alias in answer.cnames))
        self._cache.pop(name, None)
        if len(self._cache) >= _MAX_NAMES:
            del self._cache[next(iter(self._cache))]
        self._cache[name] = (time.monotonic() + ttl, addresses)
        return addresses
