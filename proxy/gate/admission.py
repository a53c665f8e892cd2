"""One decision on live traffic, from the request to the record.

The order is the promise: identify, judge the name, wait for approval, resolve once, vet, fetch the secret, judge
again, spend, record. Nothing leaves before the step that allows it, and a refusal at any step is recorded.

Under a content rule, the steps from the approval on wait until a filter has read the content, which is judged too.
"""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from egressgate.proxy.approvals.queue import ApprovalKey, Approvals, Pending
from egressgate.proxy.audit.chain import Record
from egressgate.proxy.common.text import printable
from egressgate.proxy.gate import denials, names
from egressgate.proxy.gate.bodies import BodyPool
from egressgate.proxy.gate.connection import Connection, Connections, Request, who
from egressgate.proxy.gate.denials import Denial
from egressgate.proxy.gate.judge import Judge, needs_store
from egressgate.proxy.gate.local_addresses import LocalAddresses
from egressgate.proxy.gate.permit import Approval, Permit, Route
from egressgate.proxy.gate.recorder import Recorder
from egressgate.proxy.identity.authentication import BadToken, identify
from egressgate.proxy.net.resolver import ResolveError, Resolver, advice_on
from egressgate.proxy.net.upstream import Upstream
from egressgate.proxy.policy.addresses import well_known_addresses
from egressgate.proxy.policy.aws_requests import Unsignable, signing_of
from egressgate.proxy.policy.decision import Decision, Reason, Verdict
from egressgate.proxy.policy.operations import Operation
from egressgate.proxy.policy.refused import Refused
from egressgate.proxy.policy.request_rules import HttpRequest
from egressgate.proxy.secrets.cache import SecretCache
from egressgate.proxy.secrets.fetching import SecretUnavailable
from egressgate.proxy.secrets.known import KnownSecrets
from egressgate.proxy.store.database import StoreError


@dataclass(frozen=True, slots=True)
class Services:
    """What an admission consults."""

    judge: Judge
    recorder: Recorder
    approvals: Approvals
    secrets: SecretCache
    resolver: Resolver
    local_addresses: LocalAddresses
    upstream: Upstream | None
    bodies: BodyPool
    known_secrets: KnownSecrets


class Admission:
    __slots__ = ("_connection", "_filtered_as", "_permit", "_policy", "_request", "_services", "_vetted", "waited")

    def __init__(self, services: Services, connection: Connection, request: Request) -> None:
        self._services = services
        self._connection = connection
        self._request = request
        self._policy = services.judge.policy
        """The one by which it was last judged."""
        self._vetted: object = None
        """The addresses, and the network around them, that the last judgement saw."""
        self._filtered_as: object = None
        """The `handling` of the rule by which a deferred request got its filters."""
        self.waited = 0.0
        """Seconds spent waiting for a person, or for a turn."""

    async def decide(self, connections: Connections) -> Permit:
        """Take every step but the last, with no wait after the last judgement. Raise `Refused`."""
        connection, request = self._connection, self._request
        if not request.in_tunnel:
            await self._identify(connections)
        tunnel = connection.tunnel
        route, approval = (tunnel.route, tunnel.approval) if tunnel else (self._new_route(), None)
        decision = self._judge(route, approval)
        permit = self._permit = Permit(
            self._services.recorder,
            connection.describe(),
            route,
            decision,
            request.http,
            tunnel,
            approval,
            connection.via,
        )
        if (connection.client, connection.agent) in self._services.recorder.shares.exceeded:
            await self._await_turn()
            decision = permit.decision
        self._check_request()
        if _depends_on_what_follows(request, decision):
            permit.deferred, self._filtered_as = True, request.http and decision.matched and decision.matched.handling
            permit.decision = replace(decision, verdict=Verdict.ALLOW, reason=Reason.ALLOWED, detail="")
        else:
            await self._settle()
            if request.http and permit.decision.matched and permit.decision.matched.content:
                raise self._refuse(denials.RULE_CHANGED)
            self._check_budgets(spend=True)
        permit.opened_at = time.monotonic()
        return permit

    async def decide_on_content(self, operations: Sequence[Operation], tokens: int) -> None:
        """Take the steps that a deferred request has left, but for the last. Raise `Refused`."""
        permit = self._permit
        assert permit.request
        permit.request = replace(permit.request, operations=operations)
        self._request = replace(self._request, http=permit.request)
        permit.decision = self._judge(permit.route, None)
        self._check_request()
        await self._settle()
        self._check_budgets(spend=True, tokens=tokens)

    def refuse(self, decision: Decision) -> Refused:
        recorder, client = self._services.recorder, self._connection.describe()
        recorder.refused(client, decision, self._describe({}))
        if self._request.http:
            recorder.tallies.note_refusal(client, decision, self._request.http)
        return Refused(decision)

    async def record(self) -> None:
        """Put the allow on record, or raise `Refused`."""
        permit = self._permit
        if not await self._services.recorder.allowed(permit.client, permit.decision, self._describe(permit.describe())):
            raise self._refuse(denials.UNRECORDED)

    async def _settle(self) -> None:
        """Take the steps that wait. It is judged again after each, because a reload may have come meanwhile."""
        permit = self._permit
        try:
            while True:
                rule = permit.decision.matched
                if permit.decision.verdict is Verdict.ASK:
                    await self._await_approval()
                self._check_budgets()
                await self._resolve()
                self._judge_again()
                if rule and rule.credential:
                    await self._fetch_secret()
                if self._request.http and rule and rule.scan:
                    await self._services.known_secrets.refresh()
                    self._judge_again()
                if rule and rule.limits:
                    await self._await_budget()
                if self._request.withdrawn():
                    raise self._refuse(denials.WITHDRAWN)
                if permit.decision.matched is rule and permit.decision.passes:
                    return
                self._check_request()
        except asyncio.CancelledError:
            self._refuse(Denial(self._connection.cut_for or Reason.RESET, denials.WITHDRAWN.detail))
            raise

    async def _identify(self, connections: Connections) -> None:
        connection, request, store = self._connection, self._request, self._services.judge.store
        try:
            token, label = await identify(store, connection.client, request.authorization)
        except BadToken:
            connection.close_tunnel(Reason.DONE)
            connections.identify(connection, store.tokens.bound_to(connection.client, time.time()))
            denial = denials.STORE_UNREACHABLE if store.stale else denials.BAD_TOKEN
            raise self.refuse(Decision.refusal(*denial, request.destination)) from None
        if connection.tunnel and (
            connection.tunnel.destination != request.destination or token is not connection.token
        ):
            connection.close_tunnel(Reason.DONE)
        connections.identify(connection, token)
        connection.label = label
        if token:
            store.halts.note_address(token.agent, connection.client)

    def _new_route(self) -> Route:
        destination, upstream = self._request.destination, self._services.upstream
        through = str(upstream.destination) if upstream and upstream.carries(destination.host) else None
        return Route(destination, self._services.local_addresses.context, through)

    def _judge(self, route: Route, approval: Approval | None, earlier: Decision | None = None) -> Decision:
        judge, connection = self._services.judge, self._connection
        vetted, self._vetted = self._vetted, (route.addresses, route.context)
        decision = earlier and judge.confirm(connection, route, earlier, self._policy, vet=vetted != self._vetted)
        if decision is None:
            self._policy = judge.policy
            decision = judge.decide(connection, route, self._request.http, approval, vet=True)
            if judge.store.stale and needs_store(connection.token, decision):
                decision = decision.overruled(*denials.STORE_UNREACHABLE)
        if decision.verdict is Verdict.DENY:
            raise self.refuse(decision)
        if self._filtered_as and not (decision.matched and decision.matched.handling == self._filtered_as):
            raise self.refuse(decision.overruled(*denials.RULE_CHANGED))
        return decision

    def _judge_again(self) -> None:
        permit = self._permit
        permit.decision = self._judge(permit.route, permit.approval, permit.decision)

    def _check_request(self) -> None:
        request, decision = self._request, self._permit.decision
        for authority in request.authorities:
            if refusal := names.check_authority(decision, request.destination, authority):
                raise self.refuse(refusal)
        if request.http:
            if decision.matched and decision.matched.credential and not request.secure:
                raise self._refuse(denials.UNSAFE_FOR_CREDENTIAL)
            if decision.matched and (services := decision.matched.signs_for):
                self._check_signable(request.http, services)
            if request.plain_http and self._permit.route.upstream and request.http.asks_for_echo:
                raise self._refuse(denials.TRACE_UPSTREAM)
        if not self._services.recorder.recover():  # A DNS query is traffic too.
            raise self._refuse(denials.UNRECORDED)

    def _check_signable(self, request: HttpRequest, services: Sequence[str]) -> None:
        try:
            signing_of(request, services)
        except Unsignable as error:
            detail = f"Rule {self._permit.decision.rule} cannot sign this request: {error}."
            raise self._refuse(Denial(Reason.UNSAFE_FOR_CREDENTIAL, detail)) from None

    async def _await_turn(self) -> None:
        """Slow a client that is past its share of the audit log."""
        connection, started = self._connection, time.perf_counter()

        def has_left() -> bool:
            return bool(self._request.withdrawn()) or connection.peer.has_left()

        try:
            has_turn = await self._services.recorder.shares.take_turn((connection.client, connection.agent), has_left)
        except asyncio.CancelledError:
            self._refuse(Denial(connection.cut_for or Reason.RESET, denials.WITHDRAWN.detail))
            raise
        finally:
            self.waited += time.perf_counter() - started
        if not has_turn:
            raise self._refuse(denials.TOO_MANY_SLOWED)
        if has_left():
            raise self._refuse(denials.WITHDRAWN)
        self._judge_again()

    async def _await_approval(self) -> None:
        """Return when the request is approved, or a reload has made approval needless."""
        approvals, connection, permit = self._services.approvals, self._connection, self._permit
        started, entry = time.perf_counter(), None
        await self._services.judge.store.catch_up()  # It may have been asked, or approved, at another replica.
        self._judge_again()
        while permit.decision.verdict is Verdict.ASK:
            # A client that has left must not use up an approval that its retry will need.
            if connection.peer.has_left() or self._request.withdrawn():
                raise self._refuse(denials.LEFT_UNANSWERED)
            if entry and entry.refusal:
                raise self._refuse(denials.NOT_APPROVED[entry.refusal])
            key = ApprovalKey.of(connection.token, connection.client, permit.decision, permit.request)
            try:
                grant = await approvals.use_grant(key)
            except StoreError:
                raise self._refuse(denials.STORE_UNREACHABLE) from None
            if grant:
                permit.approval = Approval(*grant, permit.decision.rule)
            else:
                entry = entry if entry and not entry.has_ended and entry.key == key else self._ask(key)
                await self._wait_for(entry)
            self._judge_again()
        self.waited += time.perf_counter() - started

    def _ask(self, key: ApprovalKey) -> Pending:
        connection, permit = self._connection, self._permit
        self._check_budgets()  # Nobody is asked about what could not pass anyway.
        entry = self._services.approvals.ask(
            key, who(connection.client, connection.token), permit.decision, permit.request
        )
        if entry is None:
            raise self._refuse(denials.TOO_MANY_APPROVALS)
        self._services.recorder.refused(permit.client, permit.decision, self._describe({"approval": entry.id}))
        return entry

    async def _wait_for(self, entry: Pending) -> None:
        """Sleep until the entry ends, the client gives up, its token expires, or the connection is revalidated."""
        connection, woken = self._connection, asyncio.Event()
        connection.waiters.add(woken)
        connection.peer.when_left(connection.wake)
        try:
            with self._services.approvals.waiting(entry, woken), suppress(TimeoutError):
                await asyncio.wait_for(
                    woken.wait(), token.expires - time.time() if (token := connection.token) else None
                )
        finally:
            connection.waiters.remove(woken)
            connection.active_at = time.monotonic()
            if not connection.waiters:
                connection.peer.when_left(None)

    async def _resolve(self) -> None:
        route = self._permit.route
        host, addresses = route.destination.host, route.addresses
        try:
            if not isinstance(host, str):
                addresses = (host,)
            elif route.upstream:
                addresses = well_known_addresses(host)
            elif not addresses:
                addresses = await self._services.resolver.resolve(host)
        except ResolveError as error:
            self._services.recorder.metrics.dns_failures.inc()
            detail = f"{host} did not resolve: {error}. {advice_on(str(host))}"
            raise self._refuse(Denial(Reason.DNS_FAILED, detail)) from None
        context = await self._services.local_addresses.context_for(self._permit.decision, addresses)
        if route.addresses in ((), addresses):  # Of two requests that resolve at once, the first decides for both.
            route.addresses, route.context = addresses, context

    async def _fetch_secret(self) -> None:
        permit = self._permit
        rule, permit.secrets = permit.decision.matched, {}
        if not (permit.request and rule and rule.credential):
            return
        secrets = {}
        for credential in rule.credentials:
            try:
                secrets[credential.secret] = await self._services.secrets.secret(credential, permit.destination.host)
            except SecretUnavailable as error:
                detail = f"The secret {credential.secret} cannot be added: {error}. Tell the proxy's operator."
                raise self._refuse(Denial(Reason.SECRET_UNAVAILABLE, detail)) from None
        permit.secrets = secrets
        self._judge_again()

    async def _await_budget(self) -> None:
        """Wait until the other replicas have heard what was spent here, if they must."""
        judge, agent = self._services.judge, self._connection.agent
        while True:
            budgets = (judge.budget(agent, self._permit.decision, kind) for kind in ("requests", "tokens"))
            if (budget := next((each for each in budgets if each and each.must_report), None)) is None:
                return
            await budget.reported()
            self._judge_again()

    def _check_budgets(self, *, spend: bool = False, tokens: int = 0) -> None:
        decision, judge = self._permit.decision, self._services.judge
        if not (decision.matched and decision.matched.limits):
            return
        if judge.store.failing:
            raise self._refuse(denials.STORE_FAILED)
        budgets = {kind: judge.budget(self._connection.agent, decision, kind) for kind in denials.LIMIT_REASONS}
        for kind, budget in budgets.items():
            if budget and not budget.left():
                raise self.refuse(denials.over_budget(decision, kind, budget))
        # Of an inspected tunnel, it is the requests that count.
        if spend and (requests := budgets["requests"]) and (self._request.http or not decision.inspect):
            requests.take(1)
        if tokens and (budget := budgets["tokens"]):
            self._permit.tokens = budget.reserve(tokens)

    def _refuse(self, denial: Denial) -> Refused:
        return self.refuse(self._permit.decision.overruled(*denial))

    def _describe(self, record: Record) -> Record:
        request = self._request
        if self._connection.via:
            record["via"] = self._connection.via
        if request.http and request.http.operations and (repository := request.http.operations[0].repository):
            record["repository"] = self._services.recorder.conceal(printable(repository))
        return self._services.recorder.add_request(
            record, request.method, request.http.target if request.http else None
        )


def _depends_on_what_follows(request: Request, decision: Decision) -> bool:
    """Return whether the decision must wait for a tunnel's requests, or for a request's content."""
    if (rule := decision.matched) is None:
        return False
    return rule.content is not None if request.http else rule.inspect and bool(rule.requests or rule.approval)
