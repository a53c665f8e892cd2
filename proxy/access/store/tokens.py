"""Agents' tokens. Only a hash of each is kept, and a token is too random to be guessed from that."""

import hashlib
import secrets
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import cast

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.access.store.writer import StoreWriter, Table
from egressgate.proxy.common.paths import overlap

PREFIX = "egt_"
_REMEMBERED_AGENTS = 1000


class Token(Struct, kw_only=True, omit_defaults=True):
    id: str
    """The token's name in records and commands. It is not a secret."""
    agent: str
    principal: str
    expires: float
    rules: frozenset[str] | None = None
    container: str | None = None
    address: str | None = None
    instance: str | None = None
    """The proxy at which `address` is bound. At another proxy, that address may belong to someone else."""
    revoked: bool = False
    issuer: str | None = None
    """The platform whose token it was exchanged for."""
    only_hosts: frozenset[str] | None = None
    reads: tuple[str, ...] = ()
    """The host's folders that its sandbox is given. Each ends with a slash, and starts with a name for that host."""
    writes: tuple[str, ...] = ()
    """Those of them that it can change."""

    def holds(self, now: float) -> bool:
        return not self.revoked and now < self.expires


def new_secret(prefix: str) -> tuple[str, str]:
    """Return a new token, and the key under which it is stored."""
    secret = prefix + secrets.token_hex(24)
    return secret, key_of(secret)


def key_of(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


class Tokens:
    def __init__(self, writer: StoreWriter, instance: str | None) -> None:
        """If `instance` is None, no token is bound to an address."""
        self.table = Table(writer, "token", Token)
        self._instance = instance
        self._by_id = self.table.index(lambda _, token: token.id)
        self._by_agent = self.table.index(lambda _, token: token.agent)
        self._by_address = self.table.index(
            lambda _, token: token.address if instance and token.instance == instance else None
        )
        self._by_has_folders = self.table.index(lambda _, token: (bool(token.reads) and not token.revoked) or None)
        self._former_agents: deque[str] = deque(maxlen=_REMEMBERED_AGENTS)
        self.table.listeners.append(self._note_end)
        self.on_end: Callable[[Token], object] = lambda token: None
        """This is called with each token that is revoked or deleted."""
        self.on_renewal: Callable[[Token], object] = lambda token: None
        """This is called with the token that takes the place of one with the same id, and lasts longer."""

    def find(self, secret: str) -> Token | None:
        return self.table.get(key_of(secret))

    def bound_to(self, address: str, now: float) -> Token | None:
        """Return the token bound to an address. A revoked one counts, so that its sandbox does not become anonymous."""
        for token in self._by_address.find(address).values():
            if now < token.expires:
                return token
        return None

    def live(self, now: float) -> list[Token]:
        return [token for _, token in self.table.items() if now < token.expires]

    def agents(self) -> Collection[str]:
        """Return the agents that have a token, or lately had one."""
        return {*cast("Collection[str]", self._by_agent.labels()), *self._former_agents}

    def unbound_agents(self) -> Iterator[str]:
        """Yield the agent of each token that is not revoked, and is bound to no address."""
        return (token.agent for _, token in self.table.items() if not (token.address or token.revoked))

    def readers_of(self, agent: str, now: float) -> set[str]:
        """Return the agents whose running sandboxes are given a folder that one of this agent's can change."""
        written = [place for token in self._by_agent.find(agent).values() if token.holds(now) for place in token.writes]
        readers = self._by_has_folders.find(True).values() if written else ()
        return {token.agent for token in readers if token.holds(now) and overlap(written, token.reads)}

    def select(self, secret_or_id: str | None, agent: str | None, now: float) -> dict[str, Token]:
        """Return one token or all of an agent's, by their keys. Those that have expired are left out."""
        found = {**self._by_id.find(secret_or_id), **self._by_agent.find(agent)}
        if secret_or_id and (token := self.find(secret_or_id)):
            found[key_of(secret_or_id)] = token
        return {key: token for key, token in found.items() if now < token.expires}

    async def issue(self, key: str, token: Token) -> None:
        """Add a token. It takes its address from any earlier one."""
        token.instance = self._instance if token.address else None
        await self.table.open({**dict.fromkeys(self._by_address.find(token.address)), key: token})

    def revoke(self, key: str) -> None:
        if (token := self.table.get(key)) and not token.revoked:
            self.table.close(key, replace(token, revoked=True))

    async def release(self, keys: Iterable[str]) -> None:
        """Forget revoked tokens. That opens their addresses to whoever comes there next, as an anonymous client."""
        await self.table.open(dict.fromkeys(keys))

    async def sweep(self, now: float) -> None:
        await self.table.sweep(lambda token: now >= token.expires)

    def _note_end(self, key: str, old: Token | None, new: Token | None) -> None:
        """Mark the old object as revoked, since open connections still hold it. They take a renewal in its place."""
        if old and not new:
            self._former_agents.append(old.agent)
        if old and new and new.issuer and not (old.revoked or new.revoked):
            self.on_renewal(new)
        elif old and not old.revoked:
            old.revoked = True
            self.on_end(old)
