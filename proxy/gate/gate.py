"""The gate. Traffic leaves only on a socket from `dial`, which needs a permit from `admit`.

Whatever fails on the way raises `Refused`, with the refusal already recorded. `interface.py` describes each method.
"""

import socket
import time

from egressgate.proxy.common.crashes import report_crash
from egressgate.proxy.common.limits import ConnectionLimits
from egressgate.proxy.gate import denials, names
from egressgate.proxy.gate.admission import Admission, Services
from egressgate.proxy.gate.connection import Connection, Connections, Request
from egressgate.proxy.gate.content import ContentChecks
from egressgate.proxy.gate.denials import Denial
from egressgate.proxy.gate.permit import Permit
from egressgate.proxy.gate.revalidation import Revalidator
from egressgate.proxy.net import dialer
from egressgate.proxy.net.endpoints import UpstreamError
from egressgate.proxy.policy.decision import Decision, Reason, Verdict
from egressgate.proxy.policy.destination import Destination
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.refused import Refused
from egressgate.proxy.policy.rules import Protocol


class Gate:
    def __init__(self, services: Services, limits: ConnectionLimits) -> None:
        self.services = services
        self.limits = limits
        self.store, self.recorder, self.metrics = services.judge.store, services.recorder, services.recorder.metrics
        self.connections = Connections(limits.max_client_connections, limits.max_connections)
        self.revalidator = Revalidator(services.judge, self.connections)
        self.metrics.open_connections.set_function(lambda: len(self.connections))
        self.metrics.pending_approvals.set_function(lambda: len(services.approvals))
        self.metrics.halts.set_function(lambda: len(self.store.halts))
        self.metrics.held_bytes.set_function(lambda: services.bodies.held)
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
        self.connections.identify(connection, self.store.tokens.bound_to(connection.client, time.time()))
        if why := self.connections.add(connection):
            raise self.refuse(connection, Decision.refusal(Reason.TOO_MANY_CONNECTIONS, why))

    async def admit(self, connection: Connection, request: Request) -> Permit:
        started, admission = time.perf_counter(), Admission(self.services, connection, request)
        try:
            try:
                permit = await admission.decide(self.connections)
            finally:
                self.metrics.decision_seconds.observe(time.perf_counter() - started - admission.waited)
            tunnel_before = connection.tunnel
            self._hold(connection, permit)  # Before the wait for the record, so that a revocation meanwhile finds it.
            if request.http:
                permit.admitter = ContentChecks(self.services, self.revalidator, admission, connection, permit)
                if permit.deferred:
                    return permit
            try:
                await admission.record()
            except Exception:  # What is not on record has no closing record either.
                connection.requests.discard(permit)
                connection.tunnel = tunnel_before
                raise
        except Refused:
            raise
        except Exception as error:
            raise self.crashed(connection, error, request.destination) from None
        return permit

    def reconsider(self, connection: Connection, permit: Permit, request: Request) -> None:
        decision = self.services.judge.decide(connection, permit.route, request.http, permit.approval, vet=True)
        is_same_place = request.destination == permit.destination and not any(
            names.check_authority(decision, permit.destination, authority) for authority in request.authorities
        )
        was, now = permit.request, request.http
        assert was
        assert now
        needs_same_request = permit.approval or permit.deferred or now.asks_for_echo
        is_same_request = (was.method, was.target, was.overrides) == (now.method, now.target, now.overrides)
        may_pass = decision.verdict is not Verdict.DENY if permit.deferred else decision.passes
        holds = may_pass and decision.matched == permit.decision.matched
        if not (is_same_place and holds and (is_same_request or not needs_same_request)):
            raise permit.refuse(*denials.WIDENED)

    async def dial(self, permit: Permit, *, plain_http: bool = False) -> socket.socket:
        route, upstream, started = permit.route, self.services.upstream, time.perf_counter()
        try:
            if upstream and route.upstream:
                return await upstream.connect(None if plain_http else route.destination)
            is_web = permit.request is not None or permit.decision.protocol is Protocol.WEB
            timeout = self.limits.connect_timeout
            origin = await dialer.connect(route.addresses, route.destination.port, timeout, we_speak_first=is_web)
        except UpstreamError as error:
            raise permit.fail(error.reason, str(error)) from None
        except OSError as error:
            reason = Reason.CONNECT_TIMEOUT if isinstance(error, TimeoutError) else Reason.CONNECT_FAILED
            raise permit.fail(reason, dialer.why_not(error)) from None
        finally:
            self.metrics.dial_seconds.observe(time.perf_counter() - started)
        try:
            route.address = origin.getpeername()[0]
        except OSError:
            origin.close()
            raise permit.fail(Reason.CONNECT_FAILED, "it closed the connection at once") from None
        return origin

    def leave(self, connection: Connection) -> None:
        self.connections.discard(connection)
        connection.close_tunnel(connection.cut_for or Reason.DONE)

    def _hold(self, connection: Connection, permit: Permit) -> None:
        if permit.request is None:
            connection.tunnel = permit
        else:
            if connection.tunnel is None:  # Plain HTTP has no CONNECT, but its connection gets a `close` record too.
                own = Permit(self.recorder, permit.client, permit.route, permit.decision, opened_at=permit.opened_at)
                own.deferred, connection.tunnel = True, own
            permit.tunnel = connection.tunnel
            connection.requests.add(permit)
        self.revalidator.watch(connection, permit, permit.decision)

    # Refusing a whole connection.

    def refuse(self, connection: Connection, decision: Decision) -> Refused:
        if connection.tunnel:
            connection.tunnel.failure = decision.reason
        self.recorder.refused(connection.describe(), decision, {"via": connection.via} if connection.via else None)
        return Refused(decision)

    def reject(self, connection: Connection, denial: Denial, destination: Destination | None = None) -> Refused:
        if connection.tunnel and destination is None:
            return self.refuse(connection, connection.tunnel.decision.overruled(*denial))
        return self.refuse(connection, Decision.refusal(*denial, destination))

    def crashed(self, connection: Connection, error: BaseException, destination: Destination | None = None) -> Refused:
        report_crash(error)
        return self.reject(connection, denials.CRASHED, destination)

    # What the server does to it.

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
