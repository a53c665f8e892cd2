"""The queue of requests that wait for a person. It holds descriptions of requests, never their bodies."""

import asyncio
import hashlib
import math
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum, auto

from msgspec.structs import replace

from egressgate.proxy.access.store.shared import ReplicaWaiters, SharedApproval, SharedStore
from egressgate.proxy.access.store.store import Grant, Store
from egressgate.proxy.access.store.tokens import Token
from egressgate.proxy.audit.chain import Record
from egressgate.proxy.common.text import printable
from egressgate.proxy.common.units import format_time
from egressgate.proxy.policy.decision import Decision, Reason
from egressgate.proxy.policy.destination import join_authority
from egressgate.proxy.policy.operations import Operation
from egressgate.proxy.policy.request_rules import HttpRequest

_MAX_PATH = 4096
_WAITERS_FOR_EACH_ENTRY = 10
"""An agent may have this many requests waiting, retries included, for each entry that it may have."""


class GrantScope(StrEnum):
    """What an approval that lasts for a time lets through."""

    REQUEST = auto()
    PATH = auto()
    DESTINATION = auto()


@dataclass(frozen=True)
class ApprovalKey:
    """What is asked. Two requests with the same key are retries of one."""

    subject: str
    target: str
    request: str
    path: str = field(default="", compare=False)
    """A hash of the request without its query and its tools' arguments. It is empty for a tunnel."""

    @classmethod
    def of(cls, token: Token | None, client: str, decision: Decision, request: HttpRequest | None) -> "ApprovalKey":
        # Anonymous clients are told apart by address, so that approving one approves no other.
        what = ascii((decision.rule, request and (request.method, request.target, request.overrides)))
        what += ascii(request.operations) if request and request.operations else ""
        # A standing approval of a tool covers only that tool, and one of its host covers no tool that asks.
        target = " ".join([decision.target, *sorted({ascii(each.name) for each in _asking(decision, request)})])
        target += "".join(f" taint:{taint.key}" for taint in decision.taints)  # No earlier approval saw the taint.
        path = _hash(_without_query(decision, request)) if request else ""
        return cls(token.agent if token else f"@{client}", target, _hash(what), path)

    @property
    def once(self) -> str:
        """Return the key of a grant that one request uses up."""
        return f"{self.subject} {self.target} {self.request}"

    def standing(self, scope: GrantScope) -> str:
        """Return the key of a grant that lasts for a time."""
        endings = {GrantScope.REQUEST: f" {self.request} repeated", GrantScope.PATH: f" {self.path} path"}
        return f"{self.subject} {self.target}{endings.get(scope, '')}"


@dataclass
class Pending:
    key: ApprovalKey
    about: Record
    expires: float
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    attempts: int = 0
    waiters: set[asyncio.Event] = field(default_factory=set)
    has_ended: bool = False
    refusal: Reason | None = None
    granting: str | None = None
    """The key of its grant, while that is being saved."""
    elsewhere: tuple[int, int] = (0, 0)
    """Attempts, and clients that wait, at other replicas."""
    timer: asyncio.TimerHandle | None = None

    @property
    def scopes(self) -> dict[GrantScope, str]:
        """Say in words what each kind of lasting approval would let through, so that none is wider than it looks."""
        about, where = self.about, join_authority(self.about["host"], self.about["port"])
        if "taints" in about:  # Each request could carry out something else, so each needs its own look.
            return {}
        if "method" not in about:
            return {GrantScope.DESTINATION: f"every connection to {where}"}
        if tools := ", ".join(dict.fromkeys(call["tool"] for call in about.get("arguments", ()))):
            scopes = {
                GrantScope.REQUEST: f"only this call of {tools}, with the same arguments",
                GrantScope.PATH: f"every call of {tools} at {where}{about['path']}",
                GrantScope.DESTINATION: f"every call of {tools} at {where}",
            }
        else:
            only = f"only {about['method']} {where}{about['path']}"
            operation = " and the same operation" if "operation" in about else ""
            scopes = {
                GrantScope.REQUEST: f"{only}, with the same query{operation}",
                GrantScope.PATH: f"{only}, with any query{operation}",
                GrantScope.DESTINATION: f"every request to {where} that would ask, with any method and path",
            }
        return {scope: words for scope, words in scopes.items() if self.key.path or scope is not GrantScope.PATH}

    @property
    def default_scope(self) -> GrantScope:
        """Return the scope that covers what the approver sees: a method and a path, or else a tunnel's destination."""
        if self.key.path:
            return GrantScope.PATH
        return GrantScope.REQUEST if "method" in self.about else GrantScope.DESTINATION

    def to_dict(self) -> Record:
        attempts, waiting = self.attempts + self.elsewhere[0], len(self.waiters) + self.elsewhere[1]
        state = {"attempts": attempts, "waiting": waiting, "expires": format_time(self.expires)}
        return {"id": self.id, **self.about, **state}


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _without_query(decision: Decision, request: HttpRequest) -> str:
    """Describe a request's method and path. A query that replaces the method, as `_method` does, makes it another."""
    operations = [replace(each, arguments="") for each in request.operations]
    return ascii((decision.rule, request.method, sorted(request.methods), request.path, request.overrides, operations))


def _asking(decision: Decision, request: HttpRequest | None) -> list[Operation]:
    content = decision.matched and decision.matched.content
    return [operation for operation in request.operations if content.asks(operation)] if content and request else []


def _describe(decision: Decision, request: HttpRequest) -> Record:
    """Give the whole path, and any header that may replace it or the method: the approver must not be misled."""
    overrides = sorted({name for name, _ in request.overrides})
    if not overrides and len(request.methods) > 1:
        overrides = ["a parameter in the query"]
    path = request.target if decision.taints else request.path  # The query is where private data would be.
    about: Record = {"method": request.method, "path": printable(path, _MAX_PATH)}
    if decision.operation:
        about["operation"] = decision.operation
    if tools := _asking(decision, request):
        about["arguments"] = [{"tool": printable(each.name, 1024), "json": each.arguments} for each in tools]
    return about | {"overrides": overrides} if overrides else about


class Approvals:
    def __init__(self, store: Store, timeout: float, most_per_agent: int) -> None:
        self._store = store
        self._timeout = timeout
        self._most_per_agent = most_per_agent
        self._pending: dict[ApprovalKey, Pending] = {}
        self._by_id: dict[str, Pending] = {}
        self._by_agent: dict[str, dict[ApprovalKey, Pending]] = {}
        self._waiting_by_agent: Counter[str] = Counter()
        self.listeners: list[Callable[[Pending, str], object]] = []
        """Each hears that an entry was `requested` here, or has `expired` here."""

    def __len__(self) -> int:
        return len(self._pending)

    def pending(self) -> list[Pending]:
        return list(self._pending.values())

    def find(self, id: str) -> Pending | None:
        return self._by_id.get(id)

    async def use_grant(self, key: ApprovalKey) -> tuple[str, float] | None:
        """Return the approval that covers this request, and until when. One that was given once is now used up."""
        now = time.time()
        for scope in GrantScope:
            if (grant := self._store.grants.get(key.standing(scope))) and now < grant.expires:
                return grant.approval, grant.expires
        if (grant := self._store.grants.get(key.once)) and now < grant.expires:
            return (grant.approval, math.inf) if await self._store.use_up(key.once, grant) else None
        return None

    def ask(self, key: ApprovalKey, who: Record, decision: Decision, request: HttpRequest | None) -> Pending | None:
        """Return the entry for this request, or None if its agent has too many entries or waiting requests."""
        if self._waiting_by_agent[who["agent"]] >= self._most_per_agent * _WAITERS_FOR_EACH_ENTRY:
            return None
        if (entry := self._pending.get(key)) is None:
            if len(self._by_agent.get(who["agent"], ())) >= self._most_per_agent:
                return None
            about: Record = {"host": decision.host, "port": decision.port}
            about |= {"rule": decision.rule, "purpose": decision.purpose}
            about |= _describe(decision, request) if request else {}
            if decision.taints:
                about["taints"] = [f"{taint.name}, because {taint.cause}" for taint in decision.taints]
            self._add(entry := Pending(key, about | who, time.time() + self._timeout))
            self._begin(entry)
        entry.attempts += 1
        return entry

    @contextmanager
    def waiting(self, entry: Pending, woken: asyncio.Event) -> Iterator[None]:
        """Count a request as waiting, and set `woken` when its entry ends."""
        agent = entry.about["agent"]
        entry.waiters.add(woken)
        self._waiting_by_agent[agent] += 1
        try:
            yield
        finally:
            entry.waiters.remove(woken)
            if left := self._waiting_by_agent.pop(agent) - 1:
                self._waiting_by_agent[agent] = left

    def grant_for(self, entry: Pending, seconds: float | None) -> Grant:
        return Grant(entry.id, time.time() + (seconds or self._timeout))

    async def approve(self, entry: Pending, grant: Grant, scope: GrantScope | None) -> None:
        """Approve until the grant expires, or with no scope once. A client that gave up may use that on a retry."""
        entry.granting = entry.key.standing(scope) if scope else entry.key.once
        try:
            await self._store.grants.open({entry.granting: grant})
        finally:
            entry.granting = None
        for other in list(self._by_agent.get(entry.about["agent"], {}).values()):
            if other is entry or (scope and other.key.standing(scope) == entry.key.standing(scope)):
                self._end(other, None)

    def deny(self, entry: Pending) -> None:
        if entry.granting:  # A denial wins over an approval that is still being saved.
            self._store.grants.close(entry.granting, None)
        self._end(entry, Reason.APPROVAL_DENIED)

    def _begin(self, entry: Pending) -> None:
        for listener in self.listeners:
            listener(entry, "requested")

    def _add(self, entry: Pending) -> None:
        self._pending[entry.key] = self._by_id[entry.id] = entry
        self._by_agent.setdefault(entry.about["agent"], {})[entry.key] = entry
        self._set_timer(entry)

    def _set_timer(self, entry: Pending) -> None:
        if entry.timer:
            entry.timer.cancel()
        entry.timer = asyncio.get_running_loop().call_later(entry.expires - time.time(), self._expire, entry)

    def _expire(self, entry: Pending) -> None:
        for listener in self.listeners if entry.attempts else ():  # Or it is for the replica that held it to record.
            listener(entry, "expired")
        self._end(entry, Reason.APPROVAL_TIMEOUT)

    def _end(self, entry: Pending, refusal: Reason | None) -> None:
        agent = entry.about["agent"]
        del self._pending[entry.key], self._by_agent[agent][entry.key]
        self._by_id.pop(entry.id, None)
        if not self._by_agent[agent]:
            del self._by_agent[agent]
        if entry.timer:
            entry.timer.cancel()
        entry.has_ended, entry.refusal = True, refusal
        for waiter in entry.waiters:
            waiter.set()


class SharedApprovals(Approvals):
    def __init__(self, store: SharedStore, timeout: float, most_per_agent: int) -> None:
        super().__init__(store, timeout, most_per_agent)
        self._asked, self._waiting, self._replica = store.asked, store.waiting, store.replica
        self._asked.listeners.append(lambda key, old, new: self._adopt(new) if new else None)
        store.before_trade = self._publish
        for _, asked in self._asked.items():
            self._adopt(asked)

    def pending(self) -> list[Pending]:
        entries = {entry.id: entry for entry in super().pending()}
        for entry in entries.values():
            entry.elsewhere = (0, 0)
        for key, there in self._waiting.items() if entries else ():
            if (known := entries.get(there.id)) and not key.endswith(self._replica):
                known.elsewhere = (known.elsewhere[0] + there.attempts, known.elsewhere[1] + there.waiting)
        return super().pending()

    def _publish(self) -> None:
        """Tell the others who waits here."""
        for entry in self._pending.values():
            key, here = (
                f"{entry.id} {self._replica}",
                ReplicaWaiters(entry.id, entry.attempts, len(entry.waiters), entry.expires),
            )
            if entry.attempts and self._waiting.get(key) != here:
                self._waiting.close(key, here)

    def _begin(self, entry: Pending) -> None:
        super()._begin(entry)
        self._asked.close(entry.key.once, _shared(entry))

    def _end(self, entry: Pending, refusal: Reason | None) -> None:
        super()._end(entry, refusal)
        if refusal is not Reason.APPROVAL_TIMEOUT:  # Each replica has a clock of its own for that.
            self._asked.close(entry.key.once, replace(_shared(entry), about={}, answered=True, refusal=refusal))

    def _adopt(self, asked: SharedApproval) -> None:
        key = ApprovalKey(*asked.question, asked.path)
        entry = self._pending.get(key)
        if asked.answered:
            if entry:
                super()._end(entry, Reason(asked.refusal) if asked.refusal else None)
        elif entry:  # Two replicas asked at once, and the later one's entry stands for both.
            self._by_id[asked.id] = self._by_id.pop(entry.id)
            entry.id, entry.expires = asked.id, asked.expires
            self._set_timer(entry)
        elif time.time() < asked.expires:
            self._add(Pending(key, asked.about, asked.expires, asked.id))


def _shared(entry: Pending) -> SharedApproval:
    key = entry.key
    return SharedApproval(entry.id, (key.subject, key.target, key.request), entry.about, entry.expires, path=key.path)
