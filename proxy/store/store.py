"""The store as a whole."""

from pathlib import Path

from msgspec import Struct

from proxy.policy.agents import matches
from proxy.store.budgets import Budgets
from proxy.store.database import Database, Table
from proxy.store.tokens import Tokens

EVERYONE = "*"


class Halt(Struct, frozen=True):
    actor: str
    since: float


class Grant(Struct, frozen=True):
    """An approval: of one request, or of a destination until it expires."""

    approval: str
    expires: float


class Admin(Struct, frozen=True):
    name: str
    scopes: tuple[str, ...]


class Store:
    def __init__(self, path: Path, instance: str) -> None:
        self.database = Database(path)
        self.tokens = Tokens(self.database, instance)
        self.budgets = Budgets(self.database)
        self.halts = Table(self.database, "halt", Halt)
        """By agent pattern."""
        self.grants = Table(self.database, "grant", Grant)
        self.admins = Table(self.database, "admin", Admin)
        """By the hash of their token."""

    def is_halted(self, agent: str | None) -> bool:
        return any(pattern == EVERYONE or matches(agent, pattern) for pattern, _ in self.halts.items())

    def prune(self, now: float) -> None:
        self.tokens.prune(now)
        self.budgets.prune(now)
        for key, grant in self.grants.items():
            if now >= grant.expires:
                self.grants.remove(key)
