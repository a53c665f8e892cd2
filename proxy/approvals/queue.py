"""The queue of requests that wait for a person. It holds descriptions of requests, never their bytes."""

import asyncio
import hashlib
import math
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from egressgate.proxy.audit.chain import Record
from egressgate.proxy.common.text import printable
from egressgate.proxy.common.units import format_time
from egressgate.proxy.gate.connection import Connection
from egressgate.proxy.gate.recorder import Recorder
from egressgate.proxy.policy.decision import Decision, Reason
from egressgate.proxy.policy.request_rules import HttpRequest
from egressgate.proxy.store.store import Grant, Store

_MAX_PATH = 4096


@dataclass(frozen=True)
class ApprovalKey:
    """What is asked. Two requests with the same question are retries of one."""

    asker: str
    target: str
    request: str

    @classmethod
    def of(cls, connection: Connection, decision: Decision, call: HttpRequest | None) -> "ApprovalKey":
        # Anonymous clients are told apart by address, so that approving one approves no other.
        asker = connection.token.agent if connection.token else f"@{connection.client}"
        what = ascii((decision.rule, call and (call.method, call.target, call.overrides)))
        return cls(asker, decision.target, hashlib.sha256(what.encode()).hexdigest())

    @property
    def once(self) -> str:
        return f"{self.standing} {self.request}"

    @property
    def standing(self) -> str:
        return f"{self.asker} {self.target}"


@dataclass
class Pending:
    question: ApprovalKey
    about: Record
    expires: float
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    attempts: int = 0
    waiting: int = 0
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    refusal: Reason | None = None
    granting: str | None = None
    """The key of its grant, while that is being saved."""
    elsewhere: tuple[int, int] = (0, 0)
    """Attempts, and clients that wait, at other replicas."""

    def to_dict(self) -> Record:
        attempts, waiting = self.attempts + self.elsewhere[0], self.waiting + self.elsewhere[1]
        state = {"attempts": attempts, "waiting": waiting, "expires": format_time(self.expires)}
        return {"id": self.id, **self.about, **state}


def _describe(call: HttpRequest) -> Record:
    """The whole path, and any header that may replace it or the method: the approver must not be misled."""
    overrides = sorted({name for name, _ in call.overrides})
    return {"method": call.method, "path": printable(call.path, _MAX_PATH)} | (
        {"overrides": overrides} if overrides else {}
    )


class Approvals:
    def __init__(self, store: Store, recorder: Recorder, timeout: float, most_per_agent: int) -> None:
        self._store = store
        self._recorder = recorder
        self._timeout = timeout
        self._most_per_agent = most_per_agent
        self._pending: dict[ApprovalKey, Pending] = {}
        self._by_id: dict[str, Pending] = {}
        self._by_agent: dict[str, dict[ApprovalKey, Pending]] = {}
        self.on_new: Callable[[Pending], None] | None = None

    def __len__(self) -> int:
        return len(self._pending)

    def pending(self) -> list[Pending]:
        return list(self._pending.values())

    def find(self, id: str) -> Pending | None:
        return self._by_id.get(id)

    async def use_grant(self, question: ApprovalKey) -> tuple[str, float] | None:
        """The approval that covers this question, and until when. One that was given once is now used up."""
        now = time.time()
        if (grant := self._store.grants.get(question.standing)) and now < grant.expires:
            return grant.approval, grant.expires
        if (grant := self._store.grants.get(question.once)) and now < grant.expires:
            return (grant.approval, math.inf) if await self._store.use_up(question.once, grant) else None
        return None

    def ask(
        self, question: ApprovalKey, connection: Connection, decision: Decision, call: HttpRequest | None
    ) -> Pending | None:
        """The entry for this question. None if its agent has too many already."""
        if (entry := self._pending.get(question)) is None:
            if len(self._by_agent.get(connection.agent, ())) >= self._most_per_agent:
                return None
            about = {"host": decision.host, "port": decision.port, "rule": decision.rule, "purpose": decision.purpose}
            about |= _describe(call) if call else {}
            self._add(entry := Pending(question, about | connection.who, time.time() + self._timeout))
            self._begin(entry)
        entry.attempts += 1
        return entry

    def grant_for(self, entry: Pending, seconds: float | None) -> Grant:
        return Grant(entry.id, time.time() + (seconds or self._timeout))

    async def approve(self, entry: Pending, grant: Grant, *, standing: bool) -> None:
        """Approve once, which a client that has given up may still use on its retry; or until the grant expires."""
        question = entry.question
        entry.granting = question.standing if standing else question.once
        try:
            await self._store.grants.open({entry.granting: grant})
        finally:
            entry.granting = None
        for other in list(self._by_agent.get(entry.about["agent"], {}).values()):
            if other is entry or (standing and other.question.standing == question.standing):
                self._end(other, None)

    def deny(self, entry: Pending) -> None:
        if entry.granting:  # A denial wins over an approval that is still being saved.
            self._store.grants.close(entry.granting, None)
        self._end(entry, Reason.APPROVAL_DENIED)

    def describe(self, entry: Pending, action: str) -> Record:
        """Return the record of something that happens to an entry."""
        return {"action": action, "approval": entry.id, **self._recorder.without_unwanted_path(entry.about)}

    def expire(self) -> None:
        for entry in self.pending():
            if time.time() >= entry.expires:
                if entry.attempts:  # Or it is for the replica that held it to record.
                    self._recorder.write("approval", self.describe(entry, "expired"))
                self._end(entry, Reason.APPROVAL_TIMEOUT)

    def _begin(self, entry: Pending) -> None:
        self._recorder.write("approval", self.describe(entry, "requested"))
        if self.on_new:
            self.on_new(entry)

    def _add(self, entry: Pending) -> None:
        self._pending[entry.question] = self._by_id[entry.id] = entry
        self._by_agent.setdefault(entry.about["agent"], {})[entry.question] = entry

    def _end(self, entry: Pending, refusal: Reason | None) -> None:
        agent = entry.about["agent"]
        del self._pending[entry.question], self._by_agent[agent][entry.question]
        self._by_id.pop(entry.id, None)
        if not self._by_agent[agent]:
            del self._by_agent[agent]
        entry.refusal = refusal
        entry.ended.set()
