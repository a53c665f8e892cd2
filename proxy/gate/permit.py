"""Permission for one tunnel or one request. Only the gate makes one.

A permit owns its rule, its bytes, its budget and its closing record. Each byte is reported once: by a `progress`
record while the permit lasts, or else by its closing record.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from types import MappingProxyType

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.access.store.budgets import Budget, Reservation
from egressgate.proxy.audit.chain import Record
from egressgate.proxy.gate import denials
from egressgate.proxy.gate.denials import Denial
from egressgate.proxy.gate.recorder import Recorder
from egressgate.proxy.policy.decision import Decision, Reason, Refused
from egressgate.proxy.policy.destination import Address, Destination
from egressgate.proxy.policy.request_rules import HttpRequest
from egressgate.proxy.policy.taints import Taint
from egressgate.proxy.policy.terms import Secret
from egressgate.proxy.policy.vetting import NetworkContext

_PROGRESS_SECONDS = 60
_NO_SECRETS: Mapping[str, Secret] = MappingProxyType({})


class Attempt(Struct, frozen=True):
    """What a client asks for."""

    destination: Destination
    method: str | None = None
    http: HttpRequest | None = None
    """None for a tunnel."""
    authorities: Sequence[str] = ()
    """Every other place where the request names its host."""
    authorization: str | None = None
    in_tunnel: bool = False
    """Then the client is whoever opened the tunnel."""
    secure: bool = False
    """Whether it will travel over TLS that is verified for its host."""

    @property
    def plain_http(self) -> bool:
        return self.http is not None and not (self.in_tunnel or self.secure)


class ResolvedTarget(Struct, eq=False):
    """The way to one destination, at the addresses that were vetted for it. A tunnel's requests share it."""

    destination: Destination
    context: NetworkContext
    upstream: str | None = None
    """The proxy that it leads through. Then a name is not resolved, and has no addresses."""
    addresses: tuple[Address, ...] = ()
    address: str | None = None
    """The one that answered."""


class Approval(Struct, frozen=True):
    id: str
    until: float
    rule: str | None
    taints: tuple[Taint, ...] = ()
    """Those that its approver was shown."""

    def covers(self, decision: Decision, now: float) -> bool:
        return self.rule == decision.rule and now < self.until and set(decision.taints) <= set(self.taints)


class State(Enum):
    DECIDING = auto()
    """Its admission is under way, and judges it again after every wait."""
    AWAITING_REQUEST = auto()
    """A tunnel whose requests will decide. Nothing is resolved, dialled or spent for it."""
    AWAITING_CONTENT = auto()
    """A request whose content will decide. Nothing is resolved, dialled, spent or recorded for it yet."""
    ALLOWED = auto()
    REFUSED = auto()
    """It was never allowed, so its refusal is its only record."""


class Permit(Struct, eq=False):
    recorder: Recorder
    client: Record
    """The fields by which records name the connection and whose it is."""
    attempt: Attempt
    route: ResolvedTarget
    decision: Decision
    approval: Approval | None = None
    via: str | None = None
    state: State = State.DECIDING
    secrets: Mapping[str, Secret] = _NO_SECRETS
    """The secrets of the rule's `credential`, by name."""
    tokens: Reservation | None = None
    """What has been reserved of a model's budget."""
    upload: Budget | None = None
    has_lease: Callable[[], bool] | None = None
    """Set if another replica could taint the agent at any moment."""
    is_charged: bool = False
    """Whether either of those two is set, so that `charge` must be called."""
    failure: Reason | None = None
    """Why it will have ended, if that is known already."""
    was_refused: bool = False
    bytes_up: int = 0
    bytes_down: int = 0
    opened_at: float = 0.0
    _metered: tuple[int, int] = (0, 0)
    _reported: tuple[int, int] = (0, 0)
    _reported_at: float = 0.0

    def __repr__(self) -> str:
        return f"Permit({self.decision!r})"  # Without the secret.

    @property
    def destination(self) -> Destination:
        return self.route.destination

    # The ways to fail. Each returns the exception for its caller to raise.

    def refuse(self, why: Denial | Decision) -> Refused:
        """Put a refusal on record, whether or not this was allowed before."""
        decision = self.decision.overruled(*why) if isinstance(why, Denial) else why
        self.report(decision)
        self.failure, self.was_refused = decision.reason, True
        if self.state in (State.DECIDING, State.AWAITING_CONTENT):
            self.state = State.REFUSED
        return Refused(decision)

    def fail(self, reason: Reason, why: str) -> Refused:
        """It cannot be delivered. The verdict stands, and the closing record will say what went wrong."""
        self.failure = reason
        return Refused(
            replace(self.decision, reason=reason, detail=f"The policy allows {self.destination}, but {why}.")
        )

    # What it sends.

    @property
    def must_wait(self) -> bool:
        """Whether the other replicas must hear what was spent before more may be."""
        return self.upload is not None and self.upload.must_report

    async def wait_for_budget(self) -> None:
        while self.upload and self.upload.must_report:
            await self.upload.reported()

    def charge(self, count: int) -> None:
        """Call before bytes go to the origin. If this raises, they may not."""
        if self.has_lease and not self.has_lease():  # No timer would do, since this process may have been paused.
            raise self.refuse(denials.STORE_UNREACHABLE)
        if self.upload and not self.upload.take(count):
            raise self.refuse(denials.over_budget(self.decision, "upload", self.upload))

    # Its records.

    def describe(self) -> Record:
        """Return what the record of a decision says of the attempt."""
        raise NotImplementedError

    def report(self, decision: Decision, **more: object) -> None:
        """Record a decision other than an allow."""
        self.recorder.refused(self.client, decision, self.describe() | more)

    def meter(self) -> None:
        """Add the bytes that have moved since the last call to the metrics."""
        up, down = self._metered
        if (up, down) != (totals := (self.bytes_up, self.bytes_down)):
            team = self.recorder.team_of(self.client)
            self.recorder.metrics.count_bytes(self.decision.rule, totals[0] - up, totals[1] - down, team)
            self._metered = totals

    def report_progress(self, now: float) -> None:
        """Write a `progress` record if one is due. `now` is on the monotonic clock."""
        up, down = self.bytes_up - self._reported[0], self.bytes_down - self._reported[1]
        is_due = (up or down) and now >= (self._reported_at or self.opened_at) + _PROGRESS_SECONDS
        if is_due and self.recorder.wants_progress(self.client, up + down):
            self._reported, self._reported_at = (self.bytes_up, self.bytes_down), now
            self.recorder.write_soon("progress", {**self._subject(), "bytes_up": up, "bytes_down": down})

    def close(self, reason: Reason) -> None:
        """Write the closing record."""
        raise NotImplementedError

    def _subject(self) -> Record:
        decision = self.decision
        return {**self.client, "rule": decision.rule, "host": decision.host, "port": decision.port}

    def _add_totals(self, record: Record) -> Record:
        self.meter()
        record["bytes_up"], record["bytes_down"] = self.bytes_up, self.bytes_down
        if self._reported != (0, 0):
            record["reported_up"], record["reported_down"] = self._reported
        if self.was_refused:
            record["refused"] = True
        record["seconds"] = int((time.monotonic() - self.opened_at) * 1000) / 1000
        return record


class TunnelPermit(Permit, eq=False):
    """A plain HTTP client has one too, for the host of its latest request."""

    def describe(self) -> Record:
        record: Record = {"via": self.via} if self.via else {}
        if self.attempt.method:
            record["method"] = self.attempt.method
        return record

    def refuse(self, why: Denial | Decision) -> Refused:
        if self.state is State.ALLOWED:  # It is what passes in the tunnel that is refused, and not the CONNECT.
            self.attempt = Attempt(self.destination)
        return super().refuse(why)

    def include(self, request: Permit) -> None:
        """Add a request's bytes to the total. They have been metered and reported under the request's own rule."""
        self.bytes_up += request.bytes_up
        self.bytes_down += request.bytes_down
        self._metered = self._reported = (self.bytes_up, self.bytes_down)

    def close(self, reason: Reason) -> None:
        if self.state is not State.REFUSED:
            record = self._subject()
            record["reason"], record["address"] = self.failure or reason, self.route.address
            self.recorder.metrics.closes[(record["reason"],)] += 1
            self.recorder.write_soon("close", self._add_totals(record))
