"""One decision on live traffic, from the request to the record.

The order is the promise: identify, judge the name, wait for approval, resolve once, vet, fetch the secret, judge
again, spend, record. Nothing leaves before the step that allows it, and a refusal at any step is recorded.
"""

import asyncio
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from proxy.gate import complaints, names
from proxy.gate.approvals import Pending, Question
from proxy.gate.connection import Connection, Passage, Request
from proxy.gate.identity import BadToken, identify
from proxy.gate.refusal import Refused
from proxy.gate.resolver import ResolveError
from proxy.gate.vault import SecretUnavailable
from proxy.policy.decision import Decision, Reason, Verdict

if TYPE_CHECKING:
    from proxy.gate.gate import Gate

_LOOK_AGAIN = 0.25
_ECHOING_METHODS = ("TRACE", "TRACK")


class Admission:
    def __init__(self, gate: "Gate", connection: Connection, request: Request) -> None:
        self._gate = gate
        self._connection = connection
        self._request = request
        self.waited = 0.0
        """Seconds spent waiting for a person."""

    async def run(self) -> Passage:
        gate, connection, request = self._gate, self._connection, self._request
        self._identify()
        passage = connection.passage or Passage(request.destination, gate.surroundings.site)
        gate.metrics.meter(passage)  # Under the rule that held so far.
        passage.call, passage.secret = request.call, None
        if not passage.tunnel_approved:
            passage.approval = None
        passage.decision = self._judge(passage)
        self._check_request(passage.decision)

        # Which rule holds, or whether anyone approves, shows only in the requests. Until then nothing is resolved.
        passage.deferred = request.call is None and passage.decision.inspect and _depends_on_requests(passage.decision)
        try:
            while not passage.deferred:
                rule = passage.decision.matched
                if passage.decision.verdict is Verdict.ASK:
                    await self._await_approval(passage)
                self._check_budgets(passage.decision)
                await self._resolve(passage)
                # Judged again after every wait, because a reload may have come meanwhile.
                passage.decision = self._judge(passage)
                await self._fetch_secret(passage)
                if passage.decision.matched == rule and passage.decision.passes:
                    break
                self._check_request(passage.decision)
        except asyncio.CancelledError:
            detail = "The connection ended before the decision was complete."
            self._refuse(passage.decision.overruled(connection.cut_for or Reason.RESET, detail))
            raise

        if passage.deferred:
            passage.decision = replace(passage.decision, verdict=Verdict.ALLOW, reason=Reason.ALLOWED, detail="")
        else:
            self._check_budgets(passage.decision, spend=True)
        if not gate.recorder.allowed(connection, passage, request.method, request.path):
            raise self._refuse(passage.decision.overruled(*complaints.UNRECORDED))
        return passage

    def _identify(self) -> None:
        connection, request = self._connection, self._request
        token = connection.token
        try:
            if not request.in_tunnel:
                token = identify(self._gate.store.tokens, connection.client, request.authorization)
        except BadToken:
            self._gate.close_passage(connection, Reason.DONE)
            connection.token = self._gate.store.tokens.bound_to(connection.client, time.time())
            raise self._refuse(Decision.refusal(*complaints.BAD_TOKEN, request.destination)) from None
        if (passage := connection.passage) and (
            passage.destination != request.destination or token is not connection.token
        ):
            self._gate.close_passage(connection, Reason.DONE)
        connection.token = token

    def _judge(self, passage: Passage) -> Decision:
        decision = self._gate.judge(self._connection, passage)
        if decision.verdict is Verdict.DENY:
            raise self._refuse(decision)
        return decision

    def _check_request(self, decision: Decision) -> None:
        request = self._request
        for authority in request.authorities:
            if refusal := names.check_authority(decision, request.destination, authority):
                raise self._refuse(refusal)
        wants_secret = request.call and decision.matched and decision.matched.credential
        if wants_secret and (not request.secure or (request.method or "").upper() in _ECHOING_METHODS):
            raise self._refuse(decision.overruled(*complaints.UNSAFE_FOR_CREDENTIAL))
        if not self._gate.recorder.recover():  # A DNS query is traffic too.
            raise self._refuse(decision.overruled(*complaints.UNRECORDED))

    async def _await_approval(self, passage: Passage) -> None:
        """Returns when the request is approved, or a reload has made approval needless."""
        approvals, connection, started = self._gate.approvals, self._connection, time.perf_counter()
        entry: Pending | None = None
        while passage.decision.verdict is Verdict.ASK:
            if connection.gone():  # It must not use up an approval that its retry will need.
                raise self._refuse(passage.decision.overruled(Reason.RESET, "The client left before an answer came."))
            if entry and entry.refusal:
                raise self._refuse(passage.decision.overruled(*complaints.NOT_APPROVED[entry.refusal]))
            question = Question.of(connection, passage.decision, passage.call)
            if grant := approvals.use_grant(question):
                passage.approval, passage.approved_until = grant
                passage.approved_rule, passage.tunnel_approved = passage.decision.rule, passage.call is None
            else:
                if entry is None or entry.ended.is_set() or entry.question != question:
                    entry = self._ask(question, passage)
                await self._wait_for(entry)
            passage.decision = self._judge(passage)
        self.waited += time.perf_counter() - started

    def _ask(self, question: Question, passage: Passage) -> Pending:
        self._check_budgets(passage.decision)  # Nobody is asked about what could not pass anyway.
        if (entry := self._gate.approvals.ask(question, self._connection, passage.decision, passage.call)) is None:
            raise self._refuse(passage.decision.overruled(*complaints.TOO_MANY_APPROVALS))
        self._gate.recorder.refused(
            self._connection, passage.decision, self._request.method, self._request.path, approval=entry.id
        )
        return entry

    async def _wait_for(self, entry: Pending) -> None:
        entry.waiting += 1
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(entry.ended.wait(), _LOOK_AGAIN)
        finally:
            entry.waiting -= 1
        self._connection.active_at = time.monotonic()

    async def _resolve(self, passage: Passage) -> None:
        host = passage.destination.host
        try:
            if not passage.addresses:
                passage.addresses = await self._gate.resolver.resolve(host) if isinstance(host, str) else (host,)
        except ResolveError as error:
            self._gate.metrics.dns_failures.inc()
            detail = f"{host} did not resolve: {error}. Check the name, and the proxy's resolver."
            raise self._refuse(passage.decision.overruled(Reason.DNS_FAILED, detail)) from None
        passage.site = await self._gate.surroundings.site_for(passage.decision, passage.addresses)

    async def _fetch_secret(self, passage: Passage) -> None:
        rule, passage.secret = passage.decision.matched, None
        if passage.call and rule and rule.credential:
            try:
                passage.secret = await self._gate.vault.secret(rule.credential.secret, passage.destination.host)
            except SecretUnavailable as error:
                detail = f"The secret {rule.credential.secret} cannot be added: {error}. Tell the proxy's operator."
                raise self._refuse(passage.decision.overruled(Reason.SECRET_UNAVAILABLE, detail)) from None
            passage.decision = self._judge(passage)  # That was a wait too.

    def _check_budgets(self, decision: Decision, *, spend: bool = False) -> None:
        if not (decision.matched and decision.matched.limits):
            return
        if self._gate.store.database.failing:
            raise self._refuse(decision.overruled(*complaints.STORE_FAILED))
        requests, upload = (self._gate.budget(self._connection, decision, kind) for kind in ("requests", "upload"))
        for reason, budget in ((Reason.REQUEST_LIMIT, requests), (Reason.UPLOAD_LIMIT, upload)):
            if budget and not budget.left():
                raise self._refuse(complaints.over_budget(decision, reason, budget))
        if spend and requests and not (self._request.call is None and decision.inspect):  # Then each request counts.
            requests.take(1)

    def _refuse(self, decision: Decision) -> Refused:
        return self._gate.refuse(self._connection, decision, self._request)


def _depends_on_requests(decision: Decision) -> bool:
    return decision.matched is not None and (bool(decision.matched.requests) or decision.matched.approval)
