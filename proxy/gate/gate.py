"""The gate. Traffic leaves only on a socket from `dial`, which needs a passage from `admit`.

`admit` keeps this order: judge the name, resolve it once, vet every address, write the record.
Whatever fails on the way raises `Refused`, with the refusal already recorded.
"""

import asyncio
import os
import socket
import time
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from proxy.gate import complaints, dialer, names
from proxy.gate.complaints import Complaint
from proxy.gate.connection import Connection, Connections, Passage
from proxy.gate.crashes import report_crash
from proxy.gate.metrics import Metrics
from proxy.gate.recorder import Recorder
from proxy.gate.refusal import Refused
from proxy.gate.resolver import ResolveError, Resolver
from proxy.gate.surroundings import Surroundings
from proxy.policy.decision import Decision, Reason, Verdict
from proxy.policy.destination import Address, Destination
from proxy.policy.policy import Policy
from proxy.policy.rules import Protocol
from proxy.settings import Settings
from proxy.text import printable


class Request(Struct, frozen=True):
    """What a client asks for."""

    destination: Destination
    method: str | None = None
    path: str | None = None
    authorities: Sequence[str] = ()
    """Every other place where the request names its host."""


class Gate:
    def __init__(
        self, policy: Policy, settings: Settings, resolver: Resolver, recorder: Recorder, metrics: Metrics
    ) -> None:
        self.settings = settings
        self.connections = Connections(settings.max_client_connections, settings.max_connections)
        self.surroundings = Surroundings(resolver, settings.sandbox_subnet, settings.host_gateway)
        self._resolver = resolver
        self._recorder = recorder
        self._metrics = metrics
        metrics.open_connections.set_function(lambda: len(self.connections))
        self.enforce(policy)

    # A connection's life, in order.

    def enter(self, connection: Connection) -> None:
        if why := self.connections.why_no_room(connection.client):
            raise self.refuse(connection, Decision.refusal(Reason.TOO_MANY_CONNECTIONS, why))
        self.connections.add(connection)

    async def admit(self, connection: Connection, request: Request) -> Passage:
        """Decide on a tunnel, or on one HTTP request. Requests to one destination share one passage."""
        started = time.perf_counter()
        passage = connection.passage
        if passage and passage.destination != request.destination:
            self._close_passage(connection, Reason.DONE)
            passage = None
        try:
            decision = self._judge_name(connection, request)
            passage = passage or await self._resolve(connection, request, decision)
            # Judged again in full, because the policy may have been reloaded during the lookup.
            passage.decision = self._require(connection, request, self._judge(passage))
        except Refused:
            raise
        except Exception as error:
            raise self.crashed(connection, error, request.destination) from None
        finally:
            self._metrics.decision_seconds.observe(time.perf_counter() - started)
        if not self._recorder.allowed(connection, passage, request.method, request.path):
            raise self.refuse(connection, passage.decision.overruled(*complaints.UNRECORDED), request)
        connection.passage = passage
        return passage

    async def dial(self, passage: Passage) -> socket.socket:
        started = time.perf_counter()
        try:
            origin = await dialer.connect(passage.addresses, passage.destination.port, self.settings.connect_timeout)
        except TimeoutError:
            raise self.origin_failed(passage, Reason.CONNECT_TIMEOUT, "it did not answer in time") from None
        except OSError as error:
            why = os.strerror(error.errno).lower() if error.errno else "none of its addresses answered"
            raise self.origin_failed(passage, Reason.CONNECT_FAILED, why) from None
        finally:
            self._metrics.dial_seconds.observe(time.perf_counter() - started)
        try:
            passage.address = origin.getpeername()[0]
        except OSError:
            origin.close()
            raise self.origin_failed(passage, Reason.CONNECT_FAILED, "it closed the connection at once") from None
        return origin

    def confirm_sni(self, connection: Connection, passage: Passage, sni: str | None) -> None:
        if refusal := names.check_sni(passage.decision, passage.destination, sni):
            raise self.refuse(connection, refusal)

    def leave(self, connection: Connection) -> None:
        self.connections.discard(connection)
        self._close_passage(connection, connection.cut_for or Reason.DONE)

    # The ways to fail. Each returns the exception for its caller to raise.

    def refuse(self, connection: Connection, decision: Decision, request: Request | None = None) -> Refused:
        if connection.passage:
            connection.passage.failure = decision.reason
        method, path = (request.method, request.path) if request else (None, None)
        self._recorder.refused(connection, decision, method, path)
        return Refused(decision)

    def reject(self, connection: Connection, complaint: Complaint, destination: Destination | None = None) -> Refused:
        """Refuse the way a client speaks, in the name of `destination`, or else of its passage if it has one."""
        if connection.passage and destination is None:
            return self.refuse(connection, connection.passage.decision.overruled(*complaint))
        return self.refuse(connection, Decision.refusal(*complaint, destination))

    def crashed(self, connection: Connection, error: BaseException, destination: Destination | None = None) -> Refused:
        report_crash(error)
        return self.reject(connection, complaints.CRASHED, destination)

    def refuse_query(self, client: str, name: str | None, kind: str | None) -> None:
        """Record a sandbox's own DNS query. With no name, it was malformed."""
        reason = Reason.MALFORMED if name is None else Reason.DIRECT_DNS
        self._recorder.queried(client, Decision(verdict=Verdict.DENY, reason=reason, host=printable(name or "")), kind)

    def origin_failed(self, passage: Passage, reason: Reason, why: str) -> Refused:
        """The verdict stands; the passage's close record will carry the reason."""
        passage.failure = reason
        detail = f"The policy allows {passage.destination}, but {why}."
        return Refused(replace(passage.decision, reason=reason, detail=detail))

    # Keeping open connections true to the policy.

    def enforce(self, policy: Policy) -> None:
        """Put a policy in force, for the connections that are open too."""
        self.policy = policy
        self._recorder.policy_loaded(policy)
        self._cut_revoked()

    def tick(self) -> None:
        """Call once a second."""
        if time.time() >= self._next_expiry:
            self._cut_revoked()
        self.connections.cut_idle(self.settings.idle_timeout)
        self.meter()
        self._resolver.tick()
        self._recorder.tick()

    def meter(self) -> None:
        for connection in self.connections:
            if connection.passage:
                self._metrics.meter(connection.passage)

    def _cut_revoked(self) -> None:
        self._next_expiry = self.policy.next_expiry(time.time())
        for connection in self.connections:
            if passage := connection.passage:
                before, now = passage.decision, self._judge(passage)
                # A tunnel that is already open cannot start to be read.
                stricter = (now.inspect and not before.inspect) or (
                    now.protocol is Protocol.WEB and before.protocol is Protocol.TCP
                )
                if stricter or not now.passes:
                    connection.cut(Reason.REVOKED)

    # The steps of `admit`.

    def _judge_name(self, connection: Connection, request: Request) -> Decision:
        destination = request.destination
        decision = self._require(
            connection, request, self.policy.decide(destination, time.time(), (), self.surroundings.site)
        )
        for authority in request.authorities:
            if refusal := names.check_authority(decision, destination, authority):
                raise self.refuse(connection, refusal, request)
        if not self._recorder.recover():  # A DNS query is traffic too.
            raise self.refuse(connection, decision.overruled(*complaints.UNRECORDED), request)
        return decision

    async def _resolve(self, connection: Connection, request: Request, decision: Decision) -> Passage:
        host = request.destination.host
        try:
            addresses: tuple[Address, ...] = await self._resolver.resolve(host) if isinstance(host, str) else (host,)
            site = await self.surroundings.site_for(decision, addresses)
        except ResolveError as error:
            self._metrics.dns_failures.inc()
            detail = f"{host} did not resolve: {error}. Check the name, and the proxy's resolver."
            raise self.refuse(connection, decision.overruled(Reason.DNS_FAILED, detail), request) from None
        except asyncio.CancelledError:  # The query has left, so the name goes on record.
            detail = "The connection ended while its name was being resolved."
            self.refuse(connection, decision.overruled(connection.cut_for or Reason.RESET, detail), request)
            raise
        return Passage(request.destination, decision, addresses, site)

    def _judge(self, passage: Passage) -> Decision:
        return self.policy.decide(passage.destination, time.time(), passage.addresses, passage.site)

    def _require(self, connection: Connection, request: Request, decision: Decision) -> Decision:
        if not decision.passes:
            raise self.refuse(connection, decision, request)
        return decision

    def _close_passage(self, connection: Connection, reason: Reason) -> None:
        if passage := connection.passage:
            connection.passage = None
            self._recorder.closed(connection, passage, passage.failure or reason)
