"""The gate. Traffic leaves only on a socket from `dial`, which needs a passage from `admit`.

Whatever fails on the way raises `Refused`, with the refusal already recorded.
"""

import math
import os
import socket
import time
from typing import Literal

from msgspec.structs import replace

from proxy.gate import complaints, dialer, names
from proxy.gate.admission import Admission
from proxy.gate.approvals import Approvals
from proxy.gate.complaints import Complaint
from proxy.gate.connection import Connection, Connections, Passage, Request, who
from proxy.gate.crashes import report_crash
from proxy.gate.metrics import Metrics
from proxy.gate.recorder import Recorder
from proxy.gate.refusal import Refused
from proxy.gate.resolver import Resolver
from proxy.gate.surroundings import Surroundings
from proxy.gate.vault import Vault
from proxy.policy.agents import NOBODY
from proxy.policy.decision import Decision, Reason, Verdict
from proxy.policy.destination import Destination
from proxy.policy.policy import Policy
from proxy.policy.rules import Protocol
from proxy.settings import Settings
from proxy.store.budgets import Budget
from proxy.store.store import Store
from proxy.text import printable


class Gate:
    def __init__(
        self,
        policy: Policy,
        settings: Settings,
        *,
        resolver: Resolver,
        store: Store,
        vault: Vault,
        recorder: Recorder,
        metrics: Metrics,
    ) -> None:
        self.settings = settings
        self.resolver = resolver
        self.store = store
        self.vault = vault
        self.recorder = recorder
        self.metrics = metrics
        self.connections = Connections(settings.max_client_connections, settings.max_connections)
        self.surroundings = Surroundings(resolver, settings.sandbox_subnet, settings.host_gateway)
        self.approvals = Approvals(store, recorder, settings.approval_timeout, settings.max_approvals)
        metrics.open_connections.set_function(lambda: len(self.connections))
        metrics.pending_approvals.set_function(lambda: len(self.approvals.pending()))
        metrics.halts.set_function(lambda: len(store.halts.items()))
        self.enforce(policy)

    # A connection's life, in order.

    def enter(self, connection: Connection) -> None:
        connection.token = self.store.tokens.bound_to(connection.client, time.time())
        if why := self.connections.why_no_room(connection.client):
            raise self.refuse(connection, Decision.refusal(Reason.TOO_MANY_CONNECTIONS, why))
        self.connections.add(connection)

    async def admit(self, connection: Connection, request: Request) -> Passage:
        """Decide on a tunnel, or on one HTTP request. One agent's requests to one destination share a passage."""
        started, admission = time.perf_counter(), Admission(self, connection, request)
        connection.admitting = True
        try:
            connection.passage = passage = await admission.run()
        except Refused:
            raise
        except Exception as error:
            raise self.crashed(connection, error, request.destination) from None
        finally:
            connection.admitting = False
            self.metrics.decision_seconds.observe(time.perf_counter() - started - admission.waited)
        self._keep_watch(connection, passage, passage.decision)
        return passage

    def judge(self, connection: Connection, passage: Passage) -> Decision:
        """What holds for this passage at this moment, for a new one and for an open one alike."""
        token, now, destination = connection.token, time.time(), passage.destination
        if token and not token.holds(now):
            return Decision.refusal(*complaints.BAD_TOKEN, destination)
        if self.store.is_halted(token.agent if token else None):
            return Decision.refusal(*complaints.HALTED, destination)
        asker = token.asker if token else NOBODY
        decision = self.policy.decide(destination, now, passage.addresses, passage.site, asker=asker, call=passage.call)
        approved = passage.approval and passage.approved_rule == decision.rule and now < passage.approved_until
        if decision.verdict is Verdict.ASK and approved:
            return replace(decision, verdict=Verdict.ALLOW, reason=Reason.APPROVED, detail="")
        return decision

    def budget(self, connection: Connection, decision: Decision, kind: Literal["requests", "upload"]) -> Budget | None:
        rule = decision.matched
        rate = rule and rule.limits and getattr(rule.limits, kind)
        return self.store.budgets.of(connection.agent, rule.id, kind, rate) if rule and rate else None

    def charge_upload(self, connection: Connection, passage: Passage, count: int) -> None:
        """Call before bytes go to the origin. If this raises, they may not."""
        if passage.upload and not passage.upload.take(count):
            raise self.refuse(connection, complaints.over_budget(passage.decision, Reason.UPLOAD_LIMIT, passage.upload))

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
            self.metrics.dial_seconds.observe(time.perf_counter() - started)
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
        self.close_passage(connection, connection.cut_for or Reason.DONE)

    def close_passage(self, connection: Connection, reason: Reason) -> None:
        if passage := connection.passage:
            connection.passage = None
            self.recorder.closed(connection, passage, passage.failure or reason)

    # The ways to fail. Each returns the exception for its caller to raise.

    def refuse(self, connection: Connection, decision: Decision, request: Request | None = None) -> Refused:
        if connection.passage:
            connection.passage.failure = decision.reason
        method, path = (request.method, request.path) if request else (None, None)
        self.recorder.refused(connection, decision, method, path)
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
        decision = Decision(verdict=Verdict.DENY, reason=reason, host=printable(name or ""))
        self.recorder.queried(who(client, self.store.tokens.bound_to(client, time.time())), decision, kind)

    def origin_failed(self, passage: Passage, reason: Reason, why: str) -> Refused:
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
        for connection in self.connections:
            if (passage := connection.passage) and not connection.admitting:
                now = self.judge(connection, passage)
                if _still_holds(passage, now):
                    self._keep_watch(connection, passage, now)
                else:
                    connection.cut(Reason.HALTED if now.reason is Reason.HALTED else Reason.REVOKED)

    def check_expiries(self) -> None:
        """Call several times a second."""
        if time.time() >= self._next_expiry:
            self.review()
        self.approvals.expire()

    def tick(self) -> None:
        """Call once a second."""
        self.connections.cut_idle(self.settings.idle_timeout)
        self.meter()
        self.resolver.tick()
        self.recorder.tick()

    def meter(self) -> None:
        for connection in self.connections:
            if connection.passage:
                self.metrics.meter(connection.passage)

    def _keep_watch(self, connection: Connection, passage: Passage, decision: Decision) -> None:
        passage.upload = self.budget(connection, decision, "upload")
        token_ends = connection.token.expires if connection.token else math.inf
        self._next_expiry = min(self._next_expiry, token_ends, passage.approved_until if passage.approval else math.inf)


def _still_holds(passage: Passage, now: Decision) -> bool:
    before = passage.decision
    # A tunnel that is already open cannot start to be read.
    if (now.inspect and not before.inspect) or (now.protocol is Protocol.WEB and before.protocol is Protocol.TCP):
        return False
    return now.passes or (passage.deferred and now.verdict is Verdict.ASK)
