"""Permission for one tunnel or one request. Only the gate makes one.

A permit owns its rule, its bytes, its budget and its closing record. Each byte is reported once: by a `progress`
record while the permit lasts, or else by its closing record.
"""

import time
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, Protocol

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.audit.chain import Record
from egressgate.proxy.content.secret_scan import Shapes
from egressgate.proxy.gate import denials
from egressgate.proxy.gate.bodies import BodyAllowance
from egressgate.proxy.gate.recorder import Recorder
from egressgate.proxy.policy.credentials import Secret
from egressgate.proxy.policy.decision import Decision, Reason
from egressgate.proxy.policy.destination import Address, Destination, format_address
from egressgate.proxy.policy.operations import Operation
from egressgate.proxy.policy.refused import Refused
from egressgate.proxy.policy.request_rules import HttpRequest
from egressgate.proxy.policy.scanning import SecretKind
from egressgate.proxy.policy.stripping import stripper_for
from egressgate.proxy.policy.vetting import NetworkContext
from egressgate.proxy.store.budgets import Budget, Reservation

_PROGRESS_SECONDS = 60
_NO_SECRETS: Mapping[str, Secret] = MappingProxyType({})


class Route(Struct, eq=False):
    """The way to one destination, at the addresses that were vetted for it. A tunnel's requests share it."""

    destination: Destination
    context: NetworkContext
    upstream: str | None = None
    """The proxy that it leads through. Then a name is not resolved, and has no addresses."""
    addresses: tuple[Address, ...] = ()
    address: str | None = None
    """The one that answered."""


class Approval(NamedTuple):
    id: str
    until: float
    rule: str | None


class Admitter(Protocol):
    """The admission that made a request's permit, for what can be decided only as the content passes."""

    async def resume(self, operations: Sequence[Operation], tokens: int) -> None: ...

    def would_allow(self, operation: Operation) -> bool: ...

    async def remember_ids(self, ids: Collection[str]) -> None: ...

    async def foreign_ids(self, ids: Collection[str]) -> set[str]: ...

    def report_secret(self, kind: SecretKind) -> None: ...

    async def refresh_secret_shapes(self) -> None: ...

    def refuse_content(self, decision: Decision) -> Refused: ...

    def secret_rejected(self, name: str) -> None: ...

    def allowance(self) -> BodyAllowance: ...

    @property
    def secret_shapes(self) -> Sequence[Shapes]: ...


class Permit(Struct, eq=False):
    recorder: Recorder
    client: Record
    """The fields by which records name the connection and whose it is."""
    route: Route
    decision: Decision
    request: HttpRequest | None = None
    """None for a tunnel."""
    tunnel: "Permit | None" = None
    """For a request, the permit of the connection that carries it."""
    approval: Approval | None = None
    via: str | None = None
    deferred: bool = False
    """True of a tunnel whose requests will decide, and of a request whose content will. Nothing is resolved, dialled or
    spent for it, and such a request is not on record yet."""
    admitter: Admitter | None = None
    tokens: Reservation | None = None
    """What has been reserved of a model's budget."""
    secrets: Mapping[str, Secret] = _NO_SECRETS
    upload: Budget | None = None
    failure: Reason | None = None
    """Why it will have ended, if that is known already."""
    notes: Record | None = None
    bytes_up: int = 0
    bytes_down: int = 0
    opened_at: float = 0.0
    _bodies: BodyAllowance | None = None
    _metered: tuple[int, int] = (0, 0)
    _reported: tuple[int, int] = (0, 0)
    _reported_at: float = 0.0

    def __repr__(self) -> str:
        return f"Permit({self.decision!r})"  # Without the secret.

    @property
    def destination(self) -> Destination:
        return self.route.destination

    # Its content. `http/filters/permit.py` describes these.

    @property
    def bodies(self) -> BodyAllowance:
        self._bodies = self._bodies or self._admission.allowance()
        return self._bodies

    @property
    def secret_shapes(self) -> Sequence[Shapes]:
        return self._admission.secret_shapes

    async def admit(self, operations: Sequence[Operation], tokens: int = 0) -> None:
        await self._admission.resume(operations, tokens)

    def would_allow(self, operation: Operation) -> bool:
        return self._admission.would_allow(operation)

    async def remember_ids(self, ids: Collection[str]) -> None:
        if self.admitter:  # Otherwise the client has left, and will never get them.
            await self.admitter.remember_ids(ids)

    async def foreign_ids(self, ids: Collection[str]) -> set[str]:
        return await self._admission.foreign_ids(ids)

    def report_secret(self, kind: SecretKind) -> None:
        self._admission.report_secret(kind)

    async def refresh_secret_shapes(self) -> None:
        await self._admission.refresh_secret_shapes()

    def report_redaction(self, kinds: Collection[SecretKind]) -> None:
        self.note("redacted", ", ".join(sorted(kinds)))
        for kind in kinds:
            self.recorder.metrics.secrets_redacted[kind, self.decision.rule or ""] += 1

    def secret_rejected(self, name: str) -> None:
        self._admission.secret_rejected(name)

    @property
    def _admission(self) -> Admitter:
        assert self.admitter
        return self.admitter

    # Its budget.

    def settle_tokens(self, used: int, *, is_estimate: bool = False) -> None:
        if self.tokens:
            reservation, self.tokens = self.tokens, None
            reservation.settle(used)
        self.note("tokens", used)
        if is_estimate:
            self.note("tokens_estimated", True)
        self.recorder.metrics.model_tokens[(self.decision.rule or "",)] += used

    @property
    def must_wait(self) -> bool:
        """Whether the other replicas must hear what was spent before more may be."""
        return self.upload is not None and self.upload.must_report

    async def wait_for_budget(self) -> None:
        while self.upload and self.upload.must_report:
            await self.upload.reported()

    def charge(self, count: int) -> None:
        """Call before bytes go to the origin. If this raises, they may not."""
        if self.upload and not self.upload.take(count):
            raise self._refuse(denials.over_budget(self.decision, "upload", self.upload))

    # The ways to fail. Each returns the exception for its caller to raise.

    def refuse(self, reason: Reason, detail: str, *, retry_after: int | None = None) -> Refused:
        return self._refuse(replace(self.decision.overruled(reason, detail), retry_after=retry_after))

    def fail(self, reason: Reason, why: str) -> Refused:
        """The verdict stands, and the closing record will say what went wrong."""
        self.failure = reason
        return Refused(
            replace(self.decision, reason=reason, detail=f"The policy allows {self.destination}, but {why}.")
        )

    def _refuse(self, decision: Decision) -> Refused:
        self.failure = decision.reason
        if self.deferred and self.admitter:  # This is then the request's only record.
            return self.admitter.refuse_content(decision)
        self.recorder.refused(self.client, decision, {"via": self.via} if self.via else None)
        return Refused(decision)

    # Its records.

    def describe(self) -> Record:
        """Return what the record of its admission says beside the decision."""
        route, record = self.route, {}
        if route.addresses:
            record["address"] = route.address or format_address(route.addresses[0])
        if route.upstream:
            record["upstream"] = route.upstream
        if self.approval:
            record["approval"] = self.approval.id
        if self.secrets and (rule := self.decision.matched) and (request := self.request):
            stripper = stripper_for(*rule.credentials)
            added = [
                each.secret for each in rule.credentials if stripper.adds_secret(each, request.headers, request.target)
            ]
            if added:
                record["credential"] = ", ".join(dict.fromkeys(added))
        return record

    def note(self, field: str, value: object) -> None:
        self.notes = (self.notes or {}) | {field: value}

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
        if (up or down) and now >= (self._reported_at or self.opened_at) + _PROGRESS_SECONDS:
            if not self.recorder.wants_progress(self.client, up + down):
                return
            self._reported, self._reported_at = (self.bytes_up, self.bytes_down), now
            self.recorder.write_soon("progress", {**self._subject(), "bytes_up": up, "bytes_down": down})

    def close(self, reason: Reason, status: int | None = None) -> None:
        """Write the closing record: `request` for a request, and `close` for a tunnel."""
        if self._bodies:
            self._bodies.close()
        if self.request and self.deferred:  # It was never allowed.
            if not self.failure:
                self.refuse(Reason.RESET if reason is Reason.DONE else reason, denials.WITHDRAWN.detail)
            self.admitter = None
            return
        self.admitter = None
        self.meter()
        record = self._subject()
        record["reason"] = reason = self.failure or reason
        if self.request:
            self.recorder.add_request(record, self.request.method, self.request.target)
            record["status"] = status
            if self.decision.operation:
                record["operation"] = self.recorder.conceal(self.decision.operation)
        else:
            self.recorder.metrics.closes[(reason,)] += 1
            record["address"] = self.route.address
        record["bytes_up"], record["bytes_down"] = self.bytes_up, self.bytes_down
        if self._reported != (0, 0):
            record["reported_up"], record["reported_down"] = self._reported
        record["seconds"] = int((time.monotonic() - self.opened_at) * 1000) / 1000
        self.recorder.write_soon("request" if self.request else "close", record | self.notes if self.notes else record)
        if self.tunnel:
            self.tunnel._include(self.bytes_up, self.bytes_down)

    def _include(self, up: int, down: int) -> None:
        """Add a request's bytes to the tunnel's total. They have been metered and reported under the request's rule."""
        self.bytes_up += up
        self.bytes_down += down
        self._metered = self._reported = (self.bytes_up, self.bytes_down)

    def _subject(self) -> Record:
        decision = self.decision
        return {**self.client, "rule": decision.rule, "host": decision.host, "port": decision.port}
