"""A client's connection, its passage to an origin, the permits that it holds, and the set of all that are open."""

import asyncio
import itertools
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum, auto
from typing import NamedTuple, cast

from msgspec import Struct, field

from egressgate.proxy.audit.chain import Record
from egressgate.proxy.policy.agents import ANONYMOUS, matches
from egressgate.proxy.policy.decision import Decision, Reason, Verdict
from egressgate.proxy.policy.destination import Address, Destination
from egressgate.proxy.policy.request_rules import HttpRequest
from egressgate.proxy.policy.vetting import NetworkContext
from egressgate.proxy.store.budgets import Budget
from egressgate.proxy.store.tokens import Token

_ids = map(f"{secrets.token_hex(4)}-{{}}".format, itertools.count(1))


def client_address(peer: str) -> str:
    """A socket that takes both families gives IPv4 peers as IPv6."""
    return peer.removeprefix("::ffff:") if "." in peer else peer


def who(client: str, token: Token | None) -> Record:
    """The fields by which every record names its client."""
    if token is None:
        return {"client": client, "agent": ANONYMOUS, "principal": None}
    known = {"client": client, "agent": token.agent, "principal": token.principal, "token": token.id}
    return known | {"container": token.container} if token.container else known


class Via(StrEnum):
    """How a client came, if not as to an HTTP proxy."""

    SOCKS = auto()
    DIRECT = auto()
    LISTEN = auto()


class Request(Struct, frozen=True):
    """What a client asks for."""

    destination: Destination
    method: str | None = None
    call: HttpRequest | None = None
    """None for a tunnel."""
    authorities: Sequence[str] = ()
    """Every other place where the request names its host."""
    authorization: str | None = None
    in_tunnel: bool = False
    """Then the client is whoever opened the tunnel."""
    secure: bool = False
    """Whether it will travel over TLS that is verified for its host."""
    parallel: bool = False
    """True in HTTP/2, where a request leaves those before it running, and its refusal ends no other."""
    withdrawn: Callable[[], bool] = bool
    """Whether the client has given up this request, though perhaps not its connection."""

    @property
    def plain_http(self) -> bool:
        return self.call is not None and not (self.in_tunnel or self.secure)

    @property
    def path(self) -> str | None:
        return self.call.target if self.call else None


_UNDECIDED = Decision(verdict=Verdict.DENY, reason=Reason.INTERNAL_ERROR)


class Approval(NamedTuple):
    id: str
    until: float
    rule: str | None


class Permit(Struct, eq=False):
    """Leave for one tunnel, or for one request. Only the gate makes one."""

    passage: "Route"
    call: HttpRequest | None = None
    approval: Approval | None = None
    decision: Decision = _UNDECIDED
    deferred: bool = False
    """True of an inspected tunnel whose requests will decide. Nothing is resolved or dialled for it."""
    is_web: bool = True
    """The decision's protocol, which every tunnel asks for more than once."""
    secret: str | None = None
    upload: Budget | None = None

    def __repr__(self) -> str:
        return f"Permit({self.decision!r})"  # Without the secret.


class Route(Struct, eq=False):
    """The way to one destination, at the addresses that were vetted for it."""

    destination: Destination
    site: NetworkContext
    addresses: tuple[Address, ...] = ()
    upstream: str | None = None
    """The proxy that it leads through. Then a name is not resolved, and has no addresses."""
    latest: Permit = cast(Permit, None)
    """Set as soon as there is one, and only then does anyone but the gate see a passage."""
    permits: list[Permit] = field(default_factory=list)
    """Those in use. If one of them no longer holds, the connection is cut."""
    approval: Approval | None = None
    """That of a tunnel, which covers all that it carries, readable or not."""
    opened_at: float = field(default_factory=time.monotonic)
    address: str | None = None
    """The one that answered."""
    failure: Reason | None = None
    bytes_up: int = 0
    bytes_down: int = 0
    metered: tuple[int, int] = (0, 0)
    """How much of the two counts the metrics already have."""

    @property
    def decision(self) -> Decision:
        return self.latest.decision

    async def until_reported(self) -> None:
        """Until each of its upload budgets may be drawn on again."""
        while due := [permit.upload for permit in self.permits if permit.upload and permit.upload.must_report]:
            await due[0].reported()

    @property
    def deferred(self) -> bool:
        return self.latest.deferred


class Connection(Struct, eq=False):
    client: str
    task: asyncio.Task[object]
    id: str = field(default_factory=_ids.__next__)
    active_at: float = field(default_factory=time.monotonic)
    passage: Route | None = None
    """One at a time: a keep-alive client that turns to another host gives up the one before."""
    cut_for: Reason | None = None
    wind_down: Callable[[], None] | None = None
    """Set by a protocol that has natural pauses: ends the connection if it is in one."""

    via: Via | None = None
    token: Token | None = None
    gone: Callable[[], bool] = bool
    """Whether the client has closed its side, told without reading from it."""

    @property
    def agent(self) -> str:
        return self.token.agent if self.token else ANONYMOUS

    @property
    def who(self) -> Record:
        return who(self.client, self.token)

    def take(self, permit: Permit) -> Route:
        self.passage = passage = permit.passage
        passage.latest = permit
        passage.permits.append(permit)
        return passage

    def cut(self, reason: Reason) -> None:
        if self.cut_for is None:
            self.cut_for = reason
            self.task.cancel()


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
        """Or say why there is no room."""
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

    def discard(self, connection: Connection) -> None:
        self._forget_token(connection)
        if connection in self._open:
            self._open.remove(connection)
            if left := self._by_client.pop(connection.client) - 1:
                self._by_client[connection.client] = left

    def cut_idle(self, timeout: float) -> None:
        oldest = time.monotonic() - timeout
        for connection in self:
            if connection.active_at < oldest:
                connection.cut(Reason.IDLE_TIMEOUT)

    async def drain(self, timeout: float) -> None:
        """Let connections finish for `timeout` seconds, then cut the rest."""
        self.draining = True
        for connection in self:
            if connection.wind_down:
                connection.wind_down()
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
