"""The gate. Traffic leaves only on a socket from `dial`, which needs a permit that the gate has made.

Whatever fails on the way raises `Refused`, with the refusal already recorded.
"""

import socket
import time
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from egressgate.proxy.audit.chain import Record
from egressgate.proxy.common.limits import ConnectionLimits
from egressgate.proxy.common.text import printable
from egressgate.proxy.gate import denials
from egressgate.proxy.gate.admission import Admission, Services
from egressgate.proxy.gate.connection import Connection, Via, who
from egressgate.proxy.gate.denials import Denial
from egressgate.proxy.gate.judge import BadToken, identify
from egressgate.proxy.gate.permit import Attempt, Permit, ResolvedTarget, State, TunnelPermit
from egressgate.proxy.gate.request_permit import RequestPermit
from egressgate.proxy.net import dialer
from egressgate.proxy.net.endpoints import UpstreamError
from egressgate.proxy.policy.decision import Decision, Reason, Refused, Verdict
from egressgate.proxy.policy.destination import Destination, Malformed, parse_host
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.rules import Protocol


class Gate:
    def __init__(self, services: Services, limits: ConnectionLimits) -> None:
        self.services = services
        self.limits = limits
        self.store, self.recorder, self.metrics = services.judge.store, services.recorder, services.recorder.metrics
        self.revalidator, self.connections = services.revalidator, services.revalidator.connections
        self.metrics.open_connections.set_function(lambda: len(self.connections))
        self.metrics.pending_approvals.set_function(lambda: len(services.approvals))
        self.metrics.halts.set_function(lambda: len(self.store.halts))
        self.metrics.tainted_agents.set_function(lambda: len(self.store.taints.by_agent))
        self.store.taints.on_given = self.recorder.tainted
        self.metrics.held_bytes.set_function(lambda: services.ledger.held)
        self.metrics.store_ok.set_function(lambda: not self.store.failing)
        self.enforce(self.policy)
        services.secrets.warn_of_gaps(self.policy)

    @property
    def policy(self) -> Policy:
        return self.services.judge.policy

    @property
    def is_draining(self) -> bool:
        return self.connections.draining

    # A connection's life, in order.

    def enter(self, connection: Connection) -> None:
        """Count a new connection, or raise `Refused` if there is no room for it."""
        self.connections.identify(connection, self.store.tokens.bound_to(connection.client, time.time()))
        self._count(connection)

    def enter_for(self, asker: Connection, connection: Connection) -> None:
        """Do the same for a connection of the proxy's own, on which it acts for a client."""
        self._count(connection)
        self.connections.identify(connection, asker.token)

    def _count(self, connection: Connection) -> None:
        if why := self.connections.add(connection):
            raise self.refuse(connection, Decision.refusal(Reason.TOO_MANY_CONNECTIONS, why))

    async def admit_tunnel(self, connection: Connection, attempt: Attempt) -> TunnelPermit:
        """Decide on a tunnel, and put the decision on record. Raise `Refused` unless it may open."""
        return await self._admit(TunnelPermit, connection, attempt)

    async def admit_request(self, connection: Connection, attempt: Attempt) -> RequestPermit:
        """Do the same for a request. Under a content rule, the permit then awaits the content."""
        connection.requests_so_far += 1
        more = {"services": self.services, "connection": connection, "number": connection.requests_so_far}
        return await self._admit(RequestPermit, connection, attempt, **more)

    async def _admit[P: Permit](self, kind: type[P], connection: Connection, attempt: Attempt, /, **more: Any) -> P:
        services, started = self.services, time.perf_counter()
        try:
            if not (attempt.in_tunnel or connection.via is Via.LOOKUP):
                await self._identify(connection, attempt)
            tunnel = connection.tunnel
            route, approval = (tunnel.route, tunnel.approval) if tunnel else (self._new_route(attempt), None)
            decision = services.judge.decide(connection, route, attempt.http, approval, vet=True)
            client, via = connection.describe(), connection.via
            permit = kind(self.recorder, client, attempt, route, decision, approval, via, **more)
            admission = Admission(services, connection, permit)
            try:
                state = await admission.decide()
            finally:
                self.metrics.decision_seconds.observe(time.perf_counter() - started - admission.waited)
            await admission.enter(state)
        except Refused:
            raise
        except Exception as error:
            raise self.refuse(connection, denials.crashed(error), attempt.destination) from None
        return permit

    async def _identify(self, connection: Connection, attempt: Attempt) -> None:
        store, tunnel = self.store, connection.tunnel
        try:
            token, label = await identify(store, connection.client, attempt.authorization)
        except BadToken:
            connection.close_tunnel(Reason.DONE)
            self.connections.identify(connection, store.tokens.bound_to(connection.client, time.time()))
            denial = denials.STORE_UNREACHABLE if store.stale else denials.BAD_TOKEN
            raise self.refuse(connection, denial, attempt.destination, attempt) from None
        if tunnel and (tunnel.destination != attempt.destination or token is not connection.token):
            connection.close_tunnel(Reason.DONE)
        self.connections.identify(connection, token)
        connection.label = label
        if token:
            store.halts.note_address(token.agent, connection.client)

    def _new_route(self, attempt: Attempt) -> ResolvedTarget:
        destination, upstream = attempt.destination, self.services.upstream
        through = str(upstream.destination) if upstream and upstream.carries(destination.host) else None
        return ResolvedTarget(destination, self.services.local_addresses.context, through)

    async def dial(self, permit: Permit) -> socket.socket:
        """Connect along a permit's route. For plain HTTP through an upstream proxy, the socket is to that proxy."""
        assert permit.state is State.ALLOWED
        route, upstream, started = permit.route, self.services.upstream, time.perf_counter()
        try:
            if upstream and route.upstream:
                return await upstream.connect(None if permit.attempt.plain_http else route.destination)
            is_web = permit.attempt.http is not None or permit.decision.protocol is Protocol.WEB
            port, timeout = route.destination.port, self.limits.connect_timeout
            origin, route.address = await dialer.connect(route.addresses, port, timeout, we_speak_first=is_web)
        except UpstreamError as error:
            raise permit.fail(error.reason, str(error)) from None
        except OSError as error:
            reason = Reason.CONNECT_TIMEOUT if isinstance(error, TimeoutError) else Reason.CONNECT_FAILED
            raise permit.fail(reason, dialer.why_not(error)) from None
        finally:
            self.metrics.dial_seconds.observe(time.perf_counter() - started)
        return origin

    def leave(self, connection: Connection) -> None:
        """Close the connection's permits."""
        self.connections.discard(connection)
        connection.close_tunnel(connection.cut_for or Reason.DONE)

    def refuse(
        self,
        connection: Connection,
        why: Denial | Decision,
        destination: Destination | None = None,
        attempt: Attempt | None = None,
    ) -> Refused:
        """Record a refusal of what has no permit of its own, and return the exception to raise.

        It is in the name of `destination`, or else of the connection's tunnel if it has one.
        """
        if isinstance(why, Denial):
            tunnel = None if destination else connection.tunnel
            why = tunnel.decision.overruled(*why) if tunnel else Decision.refusal(*why, destination)
        more: Record = {"via": connection.via} if connection.via else {}
        if attempt:
            self.recorder.add_request(more, attempt.method, attempt.http.target if attempt.http else None)
        self.recorder.refused(connection.describe(), why, more)
        connection.note_refusal()
        return Refused(why)

    # The policy, and the clock.

    def enforce(self, policy: Policy) -> None:
        """Put a policy in force, for the connections that are open too."""
        scans = any(rule.scan for rule in policy.allows)
        self.recorder.conceal = self.services.known_secrets.conceal if scans else str
        self.recorder.conceal("")  # This compiles the shapes now, and not while a client waits.
        self.services.judge.policy = policy
        self.recorder.policy_loaded(policy)
        self.revalidator.revalidate_all()

    def tick(self) -> None:
        """Call once a second."""
        self.connections.cut_idle(self.limits.idle_timeout)
        now = time.monotonic()
        for connection in self.connections:
            for permit in connection.permits:
                permit.meter()
                permit.report_progress(now)
        self.recorder.tick()

    def meter(self) -> None:
        """Bring the metrics up to date with the bytes of open connections."""
        for connection in self.connections:
            for permit in connection.permits:
                permit.meter()


def admit_query(gate: Gate, client: str, name: str, kind: str, ports: Iterable[int]) -> bool:
    """Whether the client may reach this name on one of `ports`, or by a `listen` port."""
    token, now = gate.store.tokens.bound_to(client, time.time()), time.time()
    forwarded = (to.port for to in gate.policy.forwards.values() if to.host == name)
    places = [Destination(name, port) for port in (*ports, *forwarded)] if _is_name(name) else []
    asker = gate.services.judge.subject(token)
    decisions = [
        gate.services.judge.check_controls(client, token, to, now) or gate.policy.decide(to, now, asker=asker)
        for to in places
    ]
    best = min(decisions, key=lambda d: (d.verdict is Verdict.DENY, d.reason is Reason.DEFAULT_DENY), default=None)
    if best is None or best.verdict is Verdict.DENY:
        refuse_query(gate, client, name, kind, best)
        return False
    gate.recorder.queried(who(client, token), replace(best, port=None, detail=""), kind)
    return True


def refuse_query(gate: Gate, client: str, name: str | None, kind: str | None, cause: Decision | None = None) -> None:
    """With no name, it was malformed."""
    reason = Reason.MALFORMED if name is None else Reason.DIRECT_DNS
    decision = Decision(verdict=Verdict.DENY, reason=reason, host=printable(name or ""))
    fields = who(client, gate.store.tokens.bound_to(client, time.time()))
    if cause:
        decision = replace(decision, matched=cause.matched, detail=cause.detail, team_owner=cause.team_owner)
        fields["cause"] = cause.reason
    gate.recorder.queried(fields, decision, kind)


def _is_name(text: str) -> bool:
    try:
        return parse_host(text) == text
    except Malformed:
        return False
