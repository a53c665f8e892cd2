"""One decision on live traffic, from the request to the record.

The order is the promise: judge the name, wait for approval, resolve once, vet, fetch the secret, taint, spend, record.
It is judged again after every wait. Nothing leaves before the step that allows it, and any refusal is recorded.

Under a content rule, the steps from the approval on wait until a filter has read the content, which is judged too.
"""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.access.approvals import ApprovalKey, Approvals, Pending
from egressgate.proxy.access.secrets.cache import KnownSecrets, SecretCache
from egressgate.proxy.access.secrets.fetching import SecretUnavailable
from egressgate.proxy.access.store.writer import StoreError
from egressgate.proxy.advisories.watched import Advisories
from egressgate.proxy.audit.chain import Record
from egressgate.proxy.gate import denials
from egressgate.proxy.gate.connection import Connection, who
from egressgate.proxy.gate.denials import Denial
from egressgate.proxy.gate.judge import Judge, needs_store
from egressgate.proxy.gate.ledger import Ledger
from egressgate.proxy.gate.local_addresses import LocalAddresses
from egressgate.proxy.gate.permit import Approval, Attempt, Permit, State, TunnelPermit
from egressgate.proxy.gate.recorder import Recorder
from egressgate.proxy.gate.revalidation import Revalidator
from egressgate.proxy.net.resolver import ResolveError, Resolver, advice_on
from egressgate.proxy.net.upstream import Upstream
from egressgate.proxy.policy.addresses import well_known_addresses
from egressgate.proxy.policy.aws_requests import Unsignable, signing_of
from egressgate.proxy.policy.decision import Decision, Reason, Verdict
from egressgate.proxy.policy.destination import format_address
from egressgate.proxy.policy.request_rules import HttpRequest
from egressgate.proxy.policy.rules import Rule
from egressgate.proxy.policy.stripping import stripper_for
from egressgate.proxy.policy.taints import Taint


class Services(Struct, frozen=True):
    """What an admission consults."""

    judge: Judge
    revalidator: Revalidator
    recorder: Recorder
    approvals: Approvals
    secrets: SecretCache
    resolver: Resolver
    local_addresses: LocalAddresses
    upstream: Upstream | None
    ledger: Ledger
    known_secrets: KnownSecrets
    advisories: Advisories


class Admission:
    """The steps that bring a permit, which has had its first judgement, to its next state. They raise `Refused`."""

    __slots__ = ("_connection", "_filtered_by", "_permit", "_services", "waited")

    def __init__(self, services: Services, connection: Connection, permit: Permit) -> None:
        self._services, self._connection, self._permit = services, connection, permit
        self._filtered_by: Rule | None = None
        """The rule by which a request got its filters, once it has them."""
        self.waited = 0.0
        """Seconds spent waiting for a person, or for a turn."""

    async def decide(self) -> State:
        """Take every step that can be taken now, and return the state that the permit is to `enter` at once."""
        permit, connection = self._permit, self._connection
        self._accept(permit.decision)
        try:
            if (connection.client, connection.agent) in self._services.recorder.shares.exceeded:
                await self._await_turn()
            self._check_names()
            self._check_attempt()
            if state := _awaited_by(permit):
                permit.decision = replace(permit.decision, verdict=Verdict.ALLOW, reason=Reason.ALLOWED, detail="")
            else:
                await self._settle()
                if permit.attempt.http and permit.decision.matched and permit.decision.matched.content:
                    raise permit.refuse(denials.RULE_CHANGED)
                self._check_budgets(spend=True)
        except asyncio.CancelledError:
            self._withdraw()
            raise
        permit.opened_at = time.monotonic()
        return state or State.ALLOWED

    async def resume(self, tokens: int) -> None:
        """Take the steps that a request has left, now that its content is known."""
        permit = self._permit
        permit.approval, self._filtered_by = None, permit.decision.matched
        self._judge()
        self._check_attempt()
        await self._settle()
        self._check_budgets(spend=True, tokens=tokens)
        await self.enter(State.ALLOWED)

    async def _settle(self) -> None:
        """Take the steps that may have to wait, until the rule that they were taken for is the one that holds."""
        permit, services = self._permit, self._services
        while True:
            rule = permit.decision.matched
            if permit.decision.verdict is Verdict.ASK:
                await self._await_approval()
            if rule and rule.limits:
                self._check_budgets()
            if services.local_addresses.bears_on(permit.decision) or not (
                permit.route.addresses or self._take_addresses()
            ):
                await self._resolve()
            if rule and permit.attempt.http and permit.decision.matched is rule:
                if rule.credential and not self._take_secrets(rule):
                    await self._fetch_secrets(rule)
                if rule.scan and not services.known_secrets.is_fresh:
                    await services.known_secrets.refresh()
                    self._judge()
            if rule and rule.limits:
                await self._await_budget()
            if permit.decision.matched is rule and permit.decision.passes:
                if not (rule and rule.taint and services.judge.lacks_taint(self._connection.agent, rule)):
                    return
                await self._take_taint(rule)
            permit.secrets = {}
            self._check_attempt()

    async def enter(self, state: State) -> None:
        """Put the allow on record. The permit is held first, so that a revocation during the wait finds it."""
        permit, connection, recorder = self._permit, self._connection, self._services.recorder
        tunnel = connection.tunnel
        self._hold(state)
        if state is State.AWAITING_CONTENT:  # Its record waits too.
            return
        try:
            if not await recorder.allowed(permit.client, permit.decision, self._describe_allow()):
                permit.state = State.DECIDING
                raise permit.refuse(denials.UNRECORDED)
        except Exception:  # What is not on record has no closing record either, and has spent nothing.
            permit.state = State.REFUSED
            permit.close(Reason.AUDIT_FAILED)
            connection.tunnel = tunnel
            if permit.tokens:
                permit.tokens.settle(0)
            raise
        except asyncio.CancelledError:  # Its caller may never get it, and so could not close it.
            if permit.attempt.http:
                permit.close(connection.cut_for or Reason.RESET)
            if permit.tokens:
                permit.tokens.settle(0)
            raise

    def _hold(self, state: State) -> None:
        permit, connection = self._permit, self._connection
        permit.state = state
        if isinstance(permit, TunnelPermit):
            connection.tunnel = permit
        else:
            connection.requests.add(permit)
            if connection.tunnel is None:  # Plain HTTP has no CONNECT, but its connection gets a `close` record too.
                shared = (permit.recorder, permit.client, Attempt(permit.destination), permit.route, permit.decision)
                connection.tunnel = TunnelPermit(*shared, None, permit.via, State.AWAITING_REQUEST)
                connection.tunnel.opened_at = permit.opened_at
        self._services.revalidator.watch(connection, permit, permit.decision)

    def _withdraw(self) -> None:
        if self._permit.state is State.DECIDING:
            self._permit.refuse(Denial(self._connection.cut_for or Reason.RESET, denials.WITHDRAWN.detail))

    # Judging.

    def _judge(self) -> None:
        permit, judge = self._permit, self._services.judge
        self._accept(judge.decide(self._connection, permit.route, permit.attempt.http, permit.approval, vet=True))

    def _accept(self, decision: Decision) -> None:
        permit = self._permit
        if self._services.judge.store.stale and needs_store(self._connection.token, decision):
            decision = decision.overruled(*denials.STORE_UNREACHABLE)
        if decision.verdict is Verdict.DENY:
            raise permit.refuse(decision)
        rule, earlier = decision.matched, self._filtered_by
        if earlier and rule is not earlier and not (rule and rule.handling == earlier.handling):
            raise permit.refuse(decision.overruled(*denials.RULE_CHANGED))
        permit.decision = decision

    def _check_names(self) -> None:
        permit, attempt = self._permit, self._permit.attempt
        for authority in attempt.authorities:
            if refusal := denials.check_authority(permit.decision, attempt.destination, authority):
                raise permit.refuse(refusal)

    def _check_attempt(self) -> None:
        permit = self._permit
        attempt, rule = permit.attempt, permit.decision.matched
        if attempt.http:
            if rule and rule.credential:
                if not attempt.secure:
                    raise permit.refuse(denials.UNSAFE_FOR_CREDENTIAL)
                if services := rule.signs_for:
                    self._check_signable(attempt.http, services)
            if permit.route.upstream and attempt.plain_http and attempt.http.asks_for_echo:
                raise permit.refuse(denials.TRACE_UPSTREAM)
        if not self._services.recorder.recover():  # A DNS query is traffic too.
            raise permit.refuse(denials.UNRECORDED)

    def _check_signable(self, request: HttpRequest, services: Sequence[str]) -> None:
        try:
            signing_of(request, services)
        except Unsignable as error:
            detail = f"Rule {self._permit.decision.rule} cannot sign this request: {error}."
            raise self._permit.refuse(Denial(Reason.UNSAFE_FOR_CREDENTIAL, detail)) from None

    def _check_budgets(self, *, spend: bool = False, tokens: int = 0) -> None:
        permit, judge = self._permit, self._services.judge
        decision = permit.decision
        if not (decision.matched and decision.matched.limits):
            return
        if judge.store.failing:
            raise permit.refuse(denials.STORE_FAILED)
        budgets = {kind: judge.budget(self._connection.agent, decision, kind) for kind in denials.LIMIT_REASONS}
        for kind, budget in budgets.items():
            if budget and not budget.left():
                raise permit.refuse(denials.over_budget(decision, kind, budget))
        # Of an inspected tunnel, it is the requests that count.
        if spend and (requests := budgets["requests"]) and (permit.attempt.http or not decision.inspect):
            requests.take(1)
        if tokens and (budget := budgets["tokens"]):
            permit.tokens = budget.reserve(tokens)

    # The steps that wait.

    async def _await_turn(self) -> None:
        """Slow a client that is past its share of the audit log."""
        connection, started = self._connection, time.perf_counter()
        client, has_left = (connection.client, connection.agent), connection.peer.has_left
        has_turn = await self._services.recorder.shares.take_turn(client, has_left)
        self.waited += time.perf_counter() - started
        if not has_turn:
            raise self._permit.refuse(denials.TOO_MANY_SLOWED)
        if has_left():
            raise self._permit.refuse(denials.WITHDRAWN)
        self._judge()

    async def _await_approval(self) -> None:
        """Return when the request is approved, or a reload has made approval needless."""
        approvals, connection, permit = self._services.approvals, self._connection, self._permit
        started, entry = time.perf_counter(), None
        await self._services.judge.store.catch_up()  # It may have been asked, or approved, at another replica.
        self._judge()
        while permit.decision.verdict is Verdict.ASK:
            # A client that has left must not use up an approval that its retry will need.
            if connection.peer.has_left():
                raise permit.refuse(denials.LEFT_UNANSWERED)
            if entry and entry.refusal:
                raise permit.refuse(denials.NOT_APPROVED[entry.refusal])
            asked = permit.decision
            key = ApprovalKey.of(connection.token, connection.client, asked, permit.attempt.http)
            try:
                grant = await approvals.use_grant(key)
            except StoreError:
                raise permit.refuse(denials.STORE_UNREACHABLE) from None
            if grant:
                permit.approval = Approval(*grant, asked.rule, asked.taints)
            else:
                entry = entry if entry and not entry.has_ended and entry.key == key else self._ask(key)
                await self._wait_for(entry)
            self._judge()
        self.waited += time.perf_counter() - started

    def _ask(self, key: ApprovalKey) -> Pending:
        connection, permit = self._connection, self._permit
        self._check_budgets()  # Nobody is asked about what could not pass anyway.
        entry = self._services.approvals.ask(
            key, who(connection.client, connection.token), permit.decision, permit.attempt.http
        )
        if entry is None:
            raise permit.refuse(denials.TOO_MANY_APPROVALS)
        permit.report(permit.decision, approval=entry.id)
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
        except asyncio.CancelledError:
            if not connection.cut_for:
                self._permit.refuse(denials.LEFT_UNANSWERED)
            raise
        finally:
            connection.waiters.remove(woken)
            connection.active_at = time.monotonic()
            if not connection.waiters:
                connection.peer.when_left(None)

    def _take_addresses(self) -> bool:
        """Return whether the name's addresses could be had without a wait. Then only they are left to judge."""
        permit, services = self._permit, self._services
        route, host = permit.route, permit.route.destination.host
        if route.upstream or not isinstance(host, str) or not (addresses := services.resolver.at_hand(host)):
            return False
        route.addresses, route.context = addresses, services.local_addresses.context
        self._accept(services.judge.vet(self._connection, route, permit.decision))
        return True

    async def _resolve(self) -> None:
        route, rule = self._permit.route, self._permit.decision.matched
        host, addresses = route.destination.host, route.addresses
        try:
            if not isinstance(host, str):
                addresses = (host,)
            elif route.upstream and not (rule and rule.public):  # A sandbox's own choice of name must prove public.
                addresses = well_known_addresses(host)
            elif not addresses:
                addresses = await self._services.resolver.resolve(host)
        except ResolveError as error:
            self._services.recorder.metrics.dns_failures.inc()
            detail = f"{host} did not resolve: {error}. {advice_on(str(host))}"
            raise self._permit.refuse(Denial(Reason.DNS_FAILED, detail)) from None
        context = await self._services.local_addresses.context_for(self._permit.decision, addresses)
        if route.addresses in ((), addresses):  # Of two requests that resolve at once, the first decides for both.
            route.addresses, route.context = addresses, context
        self._judge()

    def _take_secrets(self, rule: Rule) -> bool:
        """Return whether the rule's secrets could all be had without a wait."""
        cache, host, secrets = self._services.secrets, self._permit.route.destination.host, {}
        for credential in rule.credentials:
            if (secret := cache.at_hand(credential, host)) is None:
                return False
            secrets[credential.secret] = secret
        self._permit.secrets = secrets
        return True

    async def _fetch_secrets(self, rule: Rule) -> None:
        permit, secrets = self._permit, {}
        for credential in rule.credentials:
            try:
                secrets[credential.secret] = await self._services.secrets.secret(credential, permit.destination.host)
            except SecretUnavailable as error:
                detail = f"The secret {credential.secret} cannot be added: {error}. Tell the proxy's operator."
                raise permit.refuse(Denial(Reason.SECRET_UNAVAILABLE, detail)) from None
        permit.secrets = secrets
        self._judge()

    async def _take_taint(self, rule: Rule) -> None:
        """Return once the agent's taint is saved, and every connection that it forbids is cut at every replica."""
        assert rule.taint
        taint = Taint(rule.taint, rule.team, read=str(self._permit.destination), rule=rule.id)
        try:
            await self._services.judge.store.taint(self._connection.agent, taint)
        except StoreError:
            raise self._permit.refuse(denials.TAINT_UNSAVED) from None
        self._judge()

    async def _await_budget(self) -> None:
        """Wait until the other replicas have heard what was spent here, if they must."""
        judge, agent = self._services.judge, self._connection.agent
        while True:
            budgets = (judge.budget(agent, self._permit.decision, kind) for kind in ("requests", "tokens"))
            if (budget := next((each for each in budgets if each and each.must_report), None)) is None:
                return
            await budget.reported()
            self._judge()

    def _describe_allow(self) -> Record:
        permit, record = self._permit, {}
        route, rule, request = permit.route, permit.decision.matched, permit.attempt.http
        if route.addresses:
            record["address"] = route.address or format_address(route.addresses[0])
        if route.upstream:
            record["upstream"] = route.upstream
        if permit.approval:
            record["approval"] = permit.approval.id
        if permit.secrets and rule and request:
            adds = stripper_for(*rule.credentials).adds_secret
            if added := [each.secret for each in rule.credentials if adds(each, request.headers, request.target)]:
                record["credential"] = ", ".join(dict.fromkeys(added))
        return record | permit.describe()


def _awaited_by(permit: Permit) -> State | None:
    """Return the state of a permit whose decision must wait for a tunnel's requests, or for a request's content."""
    if (rule := permit.decision.matched) is None:
        return None
    if permit.attempt.http:
        return State.AWAITING_CONTENT if rule.content else None
    judges_each = rule.requests or rule.approval or permit.decision.taints
    return State.AWAITING_REQUEST if rule.inspect and judges_each else None
