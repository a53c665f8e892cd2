"""The gate. Traffic leaves only on a socket from `dial`, which needs a passage from `admit`.

Whatever fails on the way raises `Refused`, with the refusal already recorded.
"""

import math
import socket
import time
from collections.abc import Iterable
from typing import Literal

from msgspec.structs import replace

from egressgate.proxy.approvals.queue import Approvals
from egressgate.proxy.common.crashes import report_crash
from egressgate.proxy.gate import denials, names
from egressgate.proxy.gate.admission import Admission, needs_store
from egressgate.proxy.gate.connection import Connection, Connections, Permit, Request, Route
from egressgate.proxy.gate.denials import Denial
from egressgate.proxy.gate.local_addresses import LocalAddresses
from egressgate.proxy.gate.precedents import Precedents
from egressgate.proxy.gate.recorder import Recorder
from egressgate.proxy.gate.refusal import Refused
from egressgate.proxy.net import dialer
from egressgate.proxy.net.resolver import Resolver
from egressgate.proxy.net.upstream import Upstream, UpstreamError
from egressgate.proxy.policy.agents import NOBODY
from egressgate.proxy.policy.decision import Decision, Reason, Verdict
from egressgate.proxy.policy.destination import Destination
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.rules import Protocol
from egressgate.proxy.secrets.cache import SecretCache
from egressgate.proxy.server.settings import Settings
from egressgate.proxy.store.budgets import Budget
from egressgate.proxy.store.store import EVERYONE, Halt, Store
from egressgate.proxy.store.tokens import Token
from egressgate.proxy.telemetry.metrics import Metrics


class Gate:
    def __init__(
        self,
        policy: Policy,
        settings: Settings,
        *,
        resolver: Resolver,
        store: Store,
        vault: SecretCache,
        recorder: Recorder,
        metrics: Metrics,
        approvals: Approvals,
    ) -> None:
        self.settings = settings
        self.resolver = resolver
        self.store = store
        self.vault = vault
        self.recorder = recorder
        self.metrics = metrics
        self.connections = Connections(settings.max_client_connections, settings.max_connections)
        self.local_addresses = LocalAddresses(resolver, settings)
        self.upstream = Upstream.of(settings, resolver)
        self._precedents = Precedents(resolver)
        self.approvals = approvals
        metrics.open_connections.set_function(lambda: len(self.connections))
        metrics.pending_approvals.set_function(lambda: len(self.approvals))
        metrics.halts.set_function(lambda: len(store.halts))
        metrics.store_ok.set_function(lambda: not store.failing)
        store.tokens.on_end = lambda token: self._review(self.connections.with_token(token))
        store.halts.listeners.append(self._review_halted)
        self.enforce(policy)

    # A connection's life, in order.

    def enter(self, connection: Connection) -> None:
        self.connections.identify(connection, self.store.tokens.bound_to(connection.client, time.time()))
        if why := self.connections.add(connection):
            raise self.refuse(connection, Decision.refusal(Reason.TOO_MANY_CONNECTIONS, why))

    async def admit(self, connection: Connection, request: Request) -> Route:
        """Decide on a tunnel or a request, whose permit is then `latest`. Requests to one place share a passage."""
        started, bound = time.perf_counter(), connection.token
        if not self.store.stale and (precedent := self._precedents.find(connection, request, time.time())):
            self.connections.identify(connection, precedent.token)
            permit = precedent.repeat()
            passage = connection.take(permit)  # Before the wait, so that a review meanwhile finds it.
            self.metrics.decision_seconds.observe(time.perf_counter() - started)
            if await self.recorder.allowed_with_others(permit.decision, precedent.record | {"id": connection.id}):
                return passage
            connection.passage = None
            raise self.refuse(connection, permit.decision.overruled(*denials.UNRECORDED), request)
        admission = Admission(self, connection, request)
        try:
            permit = await admission.run()
        except Refused:
            raise
        except Exception as error:
            raise self.crashed(connection, error, request.destination) from None
        finally:
            self.metrics.decision_seconds.observe(time.perf_counter() - started - admission.waited)
        self.metrics.meter(permit.passage)  # Under the rule that held so far.
        self._keep_watch(connection, permit, permit.decision)
        self._precedents.keep(connection, request, bound, permit, admission.record, self._next_expiry)
        return connection.take(permit)

    def release(self, permit: Permit) -> None:
        """A request that ran beside others is over."""
        permit.passage.permits.remove(permit)

    def judge(self, connection: Connection, permit: Permit) -> Decision:
        """What holds for this permit at this moment, for a new one and for one in use alike."""
        token, now, passage = connection.token, time.time(), permit.passage
        if refusal := self.standing(token, passage.destination, now):
            return refusal
        addresses = () if permit.deferred else passage.addresses
        asker = token.subject if token else NOBODY
        decision = self.policy.decide(passage.destination, now, addresses, passage.site, asker=asker, call=permit.call)
        if self.store.lost and needs_store(token, decision):
            return decision.overruled(*denials.STORE_UNREACHABLE)
        approval = permit.approval
        if decision.verdict is Verdict.ASK and approval and approval.rule == decision.rule and now < approval.until:
            return replace(decision, verdict=Verdict.ALLOW, reason=Reason.APPROVED, detail="")
        return decision

    def standing(self, token: Token | None, destination: Destination, now: float) -> Decision | None:
        """The refusal that a client earns whatever the policy says."""
        if token and not token.holds(now):
            return Decision.refusal(*denials.BAD_TOKEN, destination)
        if self.store.is_halted(token.agent if token else None):
            return Decision.refusal(*denials.HALTED, destination)
        return None

    def budget(self, connection: Connection, decision: Decision, kind: Literal["requests", "upload"]) -> Budget | None:
        rule = decision.matched
        rate = rule and rule.limits and getattr(rule.limits, kind)
        return self.store.budgets.of(connection.agent, rule.id, kind, rate) if rule and rate else None

    def charge_upload(self, connection: Connection, permit: Permit, count: int) -> None:
        """Call before bytes go to the origin. If this raises, they may not."""
        if permit.upload and not permit.upload.take(count):
            raise self.refuse(connection, denials.over_budget(permit.decision, Reason.UPLOAD_LIMIT, permit.upload))

    async def dial(self, passage: Route, *, plain_http: bool = False) -> socket.socket:
        """With `plain_http` and an upstream proxy, the socket is to that proxy, which wants whole URLs."""
        started = time.perf_counter()
        try:
            if self.upstream and passage.upstream:
                return await self.upstream.connect(None if plain_http else passage.destination)
            port, is_web = passage.destination.port, passage.latest.is_web
            origin = await dialer.connect(passage.addresses, port, self.settings.connect_timeout, we_speak_first=is_web)
        except UpstreamError as error:
            raise self.origin_failed(passage, error.reason, str(error)) from None
        except OSError as error:
            reason = Reason.CONNECT_TIMEOUT if isinstance(error, TimeoutError) else Reason.CONNECT_FAILED
            raise self.origin_failed(passage, reason, dialer.why_not(error)) from None
        finally:
            self.metrics.dial_seconds.observe(time.perf_counter() - started)
        try:
            passage.address = origin.getpeername()[0]
        except OSError:
            origin.close()
            raise self.origin_failed(passage, Reason.CONNECT_FAILED, "it closed the connection at once") from None
        return origin

    def confirm_sni(self, connection: Connection, passage: Route, sni: str | None) -> None:
        if refusal := names.check_sni(passage.latest.decision, passage.destination, sni):
            raise self.refuse(connection, refusal)

    def leave(self, connection: Connection) -> None:
        self.connections.discard(connection)
        passage = connection.passage
        self.close_passage(connection, connection.cut_for or Reason.DONE)
        if passage and passage.latest.call is None and not connection.cut_for:
            del passage.latest, passage.permits[:]  # A cycle would keep every tunnel's memory from the next.

    def close_passage(self, connection: Connection, reason: Reason) -> None:
        if passage := connection.passage:
            connection.passage = None
            self.recorder.closed(connection, passage, passage.failure or reason)

    # The ways to fail. Each returns the exception for its caller to raise.

    def refuse(self, connection: Connection, decision: Decision, request: Request | None = None) -> Refused:
        if connection.passage and not (request and request.parallel):
            connection.passage.failure = decision.reason
        method, path = (request.method, request.path) if request else (None, None)
        self.recorder.refused(connection, decision, method, path)
        return Refused(decision)

    def reject(self, connection: Connection, denial: Denial, destination: Destination | None = None) -> Refused:
        """Refuse the way a client speaks, in the name of `destination`, or else of its passage if it has one."""
        if connection.passage and destination is None:
            return self.refuse(connection, connection.passage.decision.overruled(*denial))
        return self.refuse(connection, Decision.refusal(*denial, destination))

    def crashed(self, connection: Connection, error: BaseException, destination: Destination | None = None) -> Refused:
        report_crash(error)
        return self.reject(connection, denials.CRASHED, destination)

    def origin_failed(self, passage: Route, reason: Reason, why: str) -> Refused:
        """The verdict stands; the passage's close record will carry the reason."""
        passage.failure = reason
        detail = f"The policy allows {passage.destination}, but {why}."
        return Refused(replace(passage.decision, reason=reason, detail=detail))

    # Keeping open connections true to the policy, the tokens and the halts.

    def enforce(self, policy: Policy) -> None:
        """Put a policy in force, for the connections that are open too."""
        self.policy = policy
        self.recorder.policy_loaded(policy)
        self.vault.warn_of_gaps(policy)
        self.review()

    def review(self) -> None:
        """Cut every connection that would not be let in now. One that is being admitted is judged by that."""
        self._next_expiry = self.policy.next_expiry(time.time())
        self._review(self.connections)

    def _review_halted(self, pattern: str, old: Halt | None, new: Halt | None) -> None:
        if new:
            self._review(self.connections if pattern == EVERYONE else self.connections.of_agents(pattern))

    def _review(self, connections: Iterable[Connection]) -> None:
        self._precedents.forget()
        for connection in connections:
            for permit in connection.passage.permits if connection.passage else ():
                now = self.judge(connection, permit)
                if _still_holds(permit, now):
                    self._keep_watch(connection, permit, now)
                else:
                    connection.cut(now.reason if now.reason in (Reason.HALTED, Reason.STORE_FAILED) else Reason.REVOKED)

    def check_expiries(self) -> None:
        """Call several times a second."""
        if time.time() >= self._next_expiry:
            self.review()
        self.approvals.expire()

    def tick(self) -> None:
        """Call once a second."""
        self.connections.cut_idle(self.settings.idle_timeout)
        self.meter()
        self._precedents.forget()  # The hosts file may have changed, or the machine's own addresses.
        self.recorder.tick()

    def meter(self) -> None:
        for connection in self.connections:
            if connection.passage:
                self.metrics.meter(connection.passage)

    def _keep_watch(self, connection: Connection, permit: Permit, decision: Decision) -> None:
        permit.upload = self.budget(connection, decision, "upload")
        token_ends = connection.token.expires if connection.token else math.inf
        self._next_expiry = min(self._next_expiry, token_ends, permit.approval.until if permit.approval else math.inf)


def _still_holds(permit: Permit, now: Decision) -> bool:
    before = permit.decision
    # A tunnel that is already open cannot start to be read.
    if (now.inspect and not before.inspect) or (now.protocol is Protocol.WEB and before.protocol is Protocol.TCP):
        return False
    return now.passes or (permit.deferred and now.verdict is Verdict.ASK)
