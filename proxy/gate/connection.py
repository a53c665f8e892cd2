"""A client's connection with the permits that it holds, and the set of all that are open."""

import asyncio
import itertools
import secrets
import time
from collections.abc import Callable, Iterator
from enum import StrEnum, auto
from typing import Protocol

from msgspec import Struct, field

from egressgate.proxy.access.store.tokens import Token
from egressgate.proxy.audit.chain import Record
from egressgate.proxy.gate.permit import Permit, TunnelPermit
from egressgate.proxy.policy.agents import ANONYMOUS, matches
from egressgate.proxy.policy.decision import Reason

_ids = map(f"{secrets.token_hex(4)}-{{}}".format, itertools.count(1))


def client_address(peer: str) -> str:
    """A socket that takes both families gives IPv4 peers as IPv6."""
    return peer.removeprefix("::ffff:") if "." in peer else peer


def who(client: str, token: Token | None) -> Record:
    """Return the fields by which every record names its client."""
    if token is None:
        return {"client": client, "agent": ANONYMOUS, "principal": None}
    known = {"client": client, "agent": token.agent, "principal": token.principal, "token": token.id}
    return known | {"container": token.container} if token.container else known


class Via(StrEnum):
    """How a client came, if not as to an HTTP proxy."""

    SOCKS = auto()
    DIRECT = auto()
    LISTEN = auto()
    LOOKUP = auto()
    """It did not: the proxy itself asks, in the client's name."""


class Peer(Protocol):
    """The client's socket, as far as the gate needs it."""

    def has_left(self) -> bool:
        """Return whether the client has closed its side, without reading from it."""

    def when_left(self, callback: Callable[[], object] | None) -> None: ...


class Connection(Struct, eq=False):
    client: str
    task: asyncio.Task[object]
    peer: Peer
    id: str = field(default_factory=_ids.__next__)
    active_at: float = field(default_factory=time.monotonic)
    via: Via | None = None
    token: Token | None = None
    label: str | None = None
    tunnel: TunnelPermit | None = None
    requests: set[Permit] = field(default_factory=set)
    waiters: set[asyncio.Event] = field(default_factory=set)
    """One for each of its requests that waits for approval."""
    subtasks: set[asyncio.Task[None]] = field(default_factory=set)
    """Those that serve its HTTP/2 streams. A cut stops them at once, since each may be about to send."""
    requests_so_far: int = 0
    cut_for: Reason | None = None
    on_drain: Callable[[], None] | None = None
    """Set by a protocol that has natural pauses, so that the connection ends at the next."""

    @property
    def agent(self) -> str:
        return self.token.agent if self.token else ANONYMOUS

    @property
    def permits(self) -> list[Permit]:
        """Those in use. If one of them no longer holds, the connection is cut."""
        return [*self.requests, self.tunnel] if self.tunnel else []

    def describe(self) -> Record:
        record = who(self.client, self.token)
        record["id"] = self.id
        if self.label:
            record["label"] = self.label
        return record

    def note_refusal(self) -> None:
        """Have the tunnel's closing record say that something in it was refused."""
        if self.tunnel:
            self.tunnel.was_refused = True

    def close_tunnel(self, reason: Reason) -> None:
        if self.tunnel:
            for request in list(self.requests):
                request.close(reason)
            tunnel, self.tunnel = self.tunnel, None
            tunnel.close(reason)

    def wake(self) -> None:
        """Have its requests that wait for approval look again at how things stand."""
        for waiter in self.waiters:
            waiter.set()

    def cut(self, reason: Reason) -> None:
        if self.cut_for is None:
            self.cut_for = reason
            for task in (self.task, *self.subtasks):
                task.cancel()


class Connections:
    def __init__(self, per_client: int, in_all: int) -> None:
        self._per_client = per_client
        self._in_all = in_all
        self._open: set[Connection] = set()
        self._by_client: dict[str, int] = {}
        self._by_token: dict[str, set[Connection]] = {}
        self.draining = False
        self.leaving = False
        """True from the word to stop, which may come some time before the drain."""

    def __len__(self) -> int:
        return len(self._open)

    def __iter__(self) -> Iterator[Connection]:
        return iter(tuple(self._open))

    def add(self, connection: Connection) -> str | None:
        """Add a connection, or return why there is no room for it."""
        count = self._by_client.get(connection.client, 0)
        if count >= self._per_client:
            return f"This client has {self._per_client} connections. Close some, or raise --max-client-connections."
        if len(self._open) >= self._in_all:
            return f"The proxy has {self._in_all} connections open. Try again later, or raise --max-connections."
        self._open.add(connection)
        self._by_client[connection.client] = count + 1
        return None

    def identify(self, connection: Connection, token: Token | None) -> None:
        """Set an open connection's token."""
        if token is not connection.token:
            self._forget_token(connection)
            connection.token = token
            if token:
                self._by_token.setdefault(token.id, set()).add(connection)

    def with_token(self, token: Token) -> list[Connection]:
        return list(self._by_token.get(token.id, ()))

    def of_agents(self, pattern: str) -> list[Connection]:
        groups = (group for group in self._by_token.values() if matches(next(iter(group)).agent, pattern))
        return [connection for group in groups for connection in group]

    def anonymous(self, client: str | None = None) -> list[Connection]:
        """Return the connections that have no token, from one client address or from all."""
        return [each for each in self._open if each.token is None and client in (None, each.client)]

    def discard(self, connection: Connection) -> None:
        self._forget_token(connection)
        if connection in self._open:
            self._open.remove(connection)
            if left := self._by_client.pop(connection.client) - 1:
                self._by_client[connection.client] = left

    def cut_idle(self, timeout: float) -> None:
        oldest = time.monotonic() - timeout
        for connection in self:
            if connection.active_at < oldest and not connection.waiters:
                connection.cut(Reason.IDLE_TIMEOUT)

    async def drain(self, timeout: float) -> None:
        """Let connections finish for `timeout` seconds, then cut the rest."""
        self.draining = True
        for connection in self:
            if connection.on_drain:
                connection.on_drain()
        if self._open and timeout:
            await asyncio.wait([connection.task for connection in self], timeout=timeout)
        for connection in self:
            connection.cut(Reason.SHUTDOWN)
        if self._open:
            await asyncio.wait([connection.task for connection in self])

    def _forget_token(self, connection: Connection) -> None:
        if connection.token and (group := self._by_token.get(connection.token.id)):
            group.discard(connection)
            if not group:
                del self._by_token[connection.token.id]
