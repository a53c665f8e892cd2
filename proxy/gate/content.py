"""What the gate decides about one request as its content passes. `http/filters/permit.py` describes each method."""

from collections.abc import Collection, Sequence
from functools import partial
from itertools import filterfalse

from msgspec.structs import replace

from egressgate.proxy.content.secret_scan import Shapes
from egressgate.proxy.gate.admission import Admission, Services
from egressgate.proxy.gate.bodies import BodyAllowance
from egressgate.proxy.gate.connection import Connection
from egressgate.proxy.gate.permit import Permit
from egressgate.proxy.gate.revalidation import Revalidator
from egressgate.proxy.policy.agents import NOBODY
from egressgate.proxy.policy.decision import Decision, Reason, Verdict
from egressgate.proxy.policy.operations import Operation
from egressgate.proxy.policy.refused import Refused
from egressgate.proxy.policy.scanning import SecretKind

_NOT_REDACTED = " where it cannot be overwritten, as in the URL, a header, an attachment or a model's signed reasoning"


class ContentChecks:
    __slots__ = ("_admission", "_connection", "_permit", "_revalidator", "_services")

    def __init__(
        self, services: Services, revalidator: Revalidator, admission: Admission, connection: Connection, permit: Permit
    ) -> None:
        self._services, self._revalidator, self._admission = services, revalidator, admission
        self._connection, self._permit = connection, permit

    @property
    def secret_shapes(self) -> Sequence[Shapes]:
        return self._services.known_secrets.shapes

    async def refresh_secret_shapes(self) -> None:
        await self._services.known_secrets.refresh()

    def allowance(self) -> BodyAllowance:
        return BodyAllowance(self._services.bodies, (self._connection.client, self._connection.agent))

    async def resume(self, operations: Sequence[Operation], tokens: int) -> None:
        permit = self._permit
        assert permit.deferred
        permit.failure = Reason.RESET  # Whatever stops it from here on, the admission puts on record.
        await self._admission.decide_on_content(operations, tokens)
        permit.deferred, permit.failure = False, None
        self._revalidator.watch(self._connection, permit, permit.decision)
        try:
            await self._admission.record()
        except Refused as refused:  # What is not on record has no closing record either.
            permit.deferred, permit.failure = True, refused.decision.reason
            permit.settle_tokens(0)
            raise
        self._services.recorder.metrics.count_operations(permit.decision, operations)

    def would_allow(self, operation: Operation) -> bool:
        permit = self._permit
        assert permit.request
        request = replace(permit.request, operations=(operation,))
        decision = self._services.judge.decide(self._connection, permit.route, request, None, vet=False)
        return decision.verdict is not Verdict.DENY

    async def remember_ids(self, ids: Collection[str]) -> None:
        store = self._services.judge.store
        store.given_ids.add(self._connection.agent, str(self._permit.destination), ids)
        await store.catch_up()  # The client's next request may go to another replica.

    async def foreign_ids(self, ids: Collection[str]) -> set[str]:
        store = self._services.judge.store
        was_given = partial(store.given_ids.use, self._connection.agent, str(self._permit.destination))
        if unknown := set(filterfalse(was_given, ids)):
            await store.catch_up()
        return set(filterfalse(was_given, unknown))

    def secret_rejected(self, name: str) -> None:
        self._services.secrets.rejected(name, self._permit.secrets[name])

    def refuse_content(self, decision: Decision) -> Refused:
        return self._admission.refuse(decision)

    def report_secret(self, kind: SecretKind) -> None:
        permit, token = self._permit, self._connection.token
        is_ours = kind is SecretKind.PROXY_SECRET
        fix = "Take it out." if is_ours else f"Take it out, or add {kind} to the rule's `scan_except`."
        rule = permit.decision.matched
        where = _NOT_REDACTED if rule and rule.scan and rule.scan.redacts else ""
        detail = f"Rule {permit.decision.rule} scans for secrets, and this request holds a {kind}{where}. {fix}"
        decision = replace(permit.decision.overruled(Reason.SECRET_DETECTED, detail), secret_kind=kind)
        reports = not is_ours and self._services.judge.policy.reports(decision, token.subject if token else NOBODY)
        self._services.recorder.metrics.secrets_detected[kind, decision.rule or ""] += 1
        refused = self._admission.refuse(replace(decision, verdict=Verdict.WOULD_DENY) if reports else decision)
        if not reports:
            permit.failure = decision.reason
            raise refused
