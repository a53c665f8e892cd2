"""One decision on live traffic, from the request to the record.

The order is the promise: identify, judge the name, wait for approval, resolve once, vet, fetch the secret, judge
again, spend, record. Nothing leaves before the step that allows it, and a refusal at any step is recorded.
"""

import asyncio
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from egressgate.proxy.approvals.queue import ApprovalKey, Pending
from egressgate.proxy.audit.chain import Record
from egressgate.proxy.gate import denials, names
from egressgate.proxy.gate.connection import Approval, Connection, Permit, Request, Route
from egressgate.proxy.gate.refusal import Refused
from egressgate.proxy.identity.authentication import BadToken, identify
from egressgate.proxy.net.resolver import ResolveError, advice_on
from egressgate.proxy.policy.decision import Decision, Reason, Verdict
from egressgate.proxy.policy.rules import Protocol
from egressgate.proxy.secrets.cache import SecretUnavailable
from egressgate.proxy.store.database import StoreError
from egressgate.proxy.store.tokens import Token

if TYPE_CHECKING:
    from egressgate.proxy.gate.gate import Gate

_LOOK_AGAIN = 0.25
_ECHOING_METHODS = ("TRACE", "TRACK")


class Admission:
    def __init__(self, gate: "Gate", connection: Connection, request: Request) -> None:
        self._gate = gate
        self._connection = connection
        self._request = request
        self.waited = 0.0
        """Seconds spent waiting for a person."""
        self.record: Record = {}

    async def run(self) -> Permit:
        gate, connection, request = self._gate, self._connection, self._request
        await self._identify()
        passage = connection.passage or self._new_passage()
        if not request.parallel:
            passage.permits.clear()
        permit = Permit(passage, request.call, passage.approval)
        self._judge(permit)
        self._check_request(permit)

        # Which rule holds, or whether anyone approves, shows only in the requests. Until then nothing is resolved.
        permit.deferred = request.call is None and permit.decision.inspect and _depends_on_requests(permit.decision)
        if permit.deferred:
            permit.decision = replace(permit.decision, verdict=Verdict.ALLOW, reason=Reason.ALLOWED, detail="")
        else:
            await self._settle(permit)
            self._check_budgets(permit.decision, spend=True)
        permit.is_web = permit.decision.protocol is Protocol.WEB
        self.record = gate.recorder.describe(connection, permit, request.method, request.path)
        if not gate.recorder.allowed(permit.decision, self.record):
            raise self._refuse(permit.decision.overruled(*denials.UNRECORDED))
        return permit

    async def _settle(self, permit: Permit) -> None:
        """The steps that wait. It is judged again after each, because a reload may have come meanwhile."""
        try:
            while True:
                rule = permit.decision.matched
                if permit.decision.verdict is Verdict.ASK:
                    await self._await_approval(permit)
                self._check_budgets(permit.decision)
                await self._resolve(permit)
                self._judge(permit)
                await self._fetch_secret(permit)
                await self._await_report(permit)
                if permit.decision.matched == rule and permit.decision.passes:
                    return
                self._check_request(permit)
        except asyncio.CancelledError:
            detail = "The connection ended before the decision was complete."
            self._refuse(permit.decision.overruled(self._connection.cut_for or Reason.RESET, detail))
            raise

    def _new_passage(self) -> Route:
        destination, upstream = self._request.destination, self._gate.upstream
        through = str(upstream.destination) if upstream and upstream.carries(destination.host) else None
        return Route(destination, self._gate.local_addresses.site, upstream=through)

    async def _identify(self) -> None:
        connection, request = self._connection, self._request
        token = connection.token
        try:
            if not request.in_tunnel:
                token = await identify(self._gate.store, connection.client, request.authorization)
        except BadToken:
            self._gate.close_passage(connection, Reason.DONE)
            self._gate.connections.identify(
                connection, self._gate.store.tokens.bound_to(connection.client, time.time())
            )
            denial = denials.STORE_UNREACHABLE if self._gate.store.stale else denials.BAD_TOKEN
            raise self._refuse(Decision.refusal(*denial, request.destination)) from None
        if (passage := connection.passage) and (
            passage.destination != request.destination or token is not connection.token
        ):
            self._gate.close_passage(connection, Reason.DONE)
        self._gate.connections.identify(connection, token)

    def _judge(self, permit: Permit) -> None:
        permit.decision = self._gate.judge(self._connection, permit)
        if permit.decision.verdict is Verdict.DENY:
            raise self._refuse(permit.decision)
        if self._gate.store.stale and needs_store(self._connection.token, permit.decision):
            raise self._refuse(permit.decision.overruled(*denials.STORE_UNREACHABLE))

    def _check_request(self, permit: Permit) -> None:
        request, decision = self._request, permit.decision
        for authority in request.authorities:
            if refusal := names.check_authority(decision, request.destination, authority):
                raise self._refuse(refusal)
        echoes = (request.method or "").upper() in _ECHOING_METHODS
        wants_secret = request.call and decision.matched and decision.matched.credential
        if wants_secret and (not request.secure or echoes):
            raise self._refuse(decision.overruled(*denials.UNSAFE_FOR_CREDENTIAL))
        if permit.passage.upstream and request.plain_http and echoes:
            raise self._refuse(decision.overruled(*denials.TRACE_UPSTREAM))
        if not self._gate.recorder.recover():  # A DNS query is traffic too.
            raise self._refuse(decision.overruled(*denials.UNRECORDED))

    async def _await_approval(self, permit: Permit) -> None:
        """Returns when the request is approved, or a reload has made approval needless."""
        approvals, connection, started = self._gate.approvals, self._connection, time.perf_counter()
        entry: Pending | None = None
        await self._gate.store.catch_up()  # It may have been asked, or approved, at another replica.
        while permit.decision.verdict is Verdict.ASK:
            # A client that has left must not use up an approval that its retry will need.
            if connection.gone() or self._request.withdrawn():
                raise self._refuse(permit.decision.overruled(Reason.RESET, "The client left before an answer came."))
            if entry and entry.refusal:
                raise self._refuse(permit.decision.overruled(*denials.NOT_APPROVED[entry.refusal]))
            question = ApprovalKey.of(connection, permit.decision, permit.call)
            try:
                grant = await approvals.use_grant(question)
            except StoreError:
                raise self._refuse(permit.decision.overruled(*denials.STORE_UNREACHABLE)) from None
            if grant:
                permit.approval = Approval(*grant, permit.decision.rule)
                if permit.call is None:
                    permit.passage.approval = permit.approval
            else:
                if entry is None or entry.ended.is_set() or entry.question != question:
                    entry = self._ask(question, permit)
                await self._wait_for(entry)
            self._judge(permit)
        self.waited += time.perf_counter() - started

    def _ask(self, question: ApprovalKey, permit: Permit) -> Pending:
        self._check_budgets(permit.decision)  # Nobody is asked about what could not pass anyway.
        if (entry := self._gate.approvals.ask(question, self._connection, permit.decision, permit.call)) is None:
            raise self._refuse(permit.decision.overruled(*denials.TOO_MANY_APPROVALS))
        self._gate.recorder.refused(
            self._connection, permit.decision, self._request.method, self._request.path, approval=entry.id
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

    async def _resolve(self, permit: Permit) -> None:
        passage = permit.passage
        host, addresses = passage.destination.host, passage.addresses
        try:
            if not isinstance(host, str):
                addresses = (host,)
            elif not addresses and not passage.upstream:
                addresses = await self._gate.resolver.resolve(host)
        except ResolveError as error:
            self._gate.metrics.dns_failures.inc()
            detail = f"{host} did not resolve: {error}. {advice_on(str(host))}"
            raise self._refuse(permit.decision.overruled(Reason.DNS_FAILED, detail)) from None
        site = await self._gate.local_addresses.site_for(permit.decision, addresses)
        if passage.addresses in ((), addresses):  # Of two requests that resolve at once, the first decides for both.
            passage.addresses, passage.site = addresses, site

    async def _fetch_secret(self, permit: Permit) -> None:
        rule, permit.secret = permit.decision.matched, None
        if permit.call and rule and rule.credential:
            try:
                permit.secret = await self._gate.vault.secret(rule.credential.secret, self._request.destination.host)
            except SecretUnavailable as error:
                detail = f"The secret {rule.credential.secret} cannot be added: {error}. Tell the proxy's operator."
                raise self._refuse(permit.decision.overruled(Reason.SECRET_UNAVAILABLE, detail)) from None
            self._judge(permit)  # That was a wait too.

    async def _await_report(self, permit: Permit) -> None:
        while (budget := self._gate.budget(self._connection, permit.decision, "requests")) and budget.must_report:
            await budget.reported()
            self._judge(permit)

    def _check_budgets(self, decision: Decision, *, spend: bool = False) -> None:
        if not (decision.matched and decision.matched.limits):
            return
        if self._gate.store.failing:
            raise self._refuse(decision.overruled(*denials.STORE_FAILED))
        requests, upload = (self._gate.budget(self._connection, decision, kind) for kind in ("requests", "upload"))
        for reason, budget in ((Reason.REQUEST_LIMIT, requests), (Reason.UPLOAD_LIMIT, upload)):
            if budget and not budget.left():
                raise self._refuse(denials.over_budget(decision, reason, budget))
        if spend and requests and not (self._request.call is None and decision.inspect):  # Then each request counts.
            requests.take(1)

    def _refuse(self, decision: Decision) -> Refused:
        return self._gate.refuse(self._connection, decision, self._request)


def needs_store(token: Token | None, decision: Decision) -> bool:
    """Whether what is not refused anyway rests on a token, an approval or a budget."""
    has_limits = decision.matched is not None and decision.matched.limits is not None
    return decision.verdict is not Verdict.DENY and (token is not None or decision.verdict is Verdict.ASK or has_limits)


def _depends_on_requests(decision: Decision) -> bool:
    return decision.matched is not None and (bool(decision.matched.requests) or decision.matched.approval)
