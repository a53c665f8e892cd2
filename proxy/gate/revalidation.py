"""Keeping open connections true to the policy, the tokens, the halts and the taints."""

import math
import time
from collections.abc import Iterable

from egressgate.proxy.access.store.tokens import Token
from egressgate.proxy.gate.connection import Connection, Connections
from egressgate.proxy.gate.judge import Judge
from egressgate.proxy.gate.permit import Permit, State
from egressgate.proxy.policy.decision import Decision, Reason, Verdict
from egressgate.proxy.policy.restrictions import EVERYONE, Halted
from egressgate.proxy.policy.rules import Protocol

_OWN_REASONS = (Reason.HALTED, Reason.TAINTED, Reason.STORE_FAILED, Reason.IDENTITY_REQUIRED, Reason.TEAM_NOT_LOADED)
"""A connection that is cut for any other reason has lost its rule, token or approval, and is closed as `revoked`."""


class Revalidator:
    def __init__(self, judge: Judge, connections: Connections) -> None:
        self._judge = judge
        self.connections = connections
        self._next_expiry = math.inf
        judge.store.tokens.on_end = lambda token: self._revalidate(connections.with_token(token))
        judge.store.tokens.on_renewal = self._renewed
        judge.store.bars.listeners.append(lambda agent, old, new: self._revalidate(connections.of_agents(agent)))
        judge.store.taints.on_change = lambda agent: self._revalidate(
            [*connections.of_agents(agent), *connections.anonymous()]
        )
        judge.store.halts.on_begin(self._halted)
        judge.store.halts.on_halted_address = lambda address: self._revalidate(connections.anonymous(address))

    def watch(self, connection: Connection, permit: Permit, decision: Decision) -> None:
        """Give a permit the budget that holds now, and note when its token or its approval will expire."""
        has_limits = decision.matched and decision.matched.limits
        permit.upload = self._judge.budget(connection.agent, decision, "upload") if has_limits else None
        store = self._judge.store
        permit.has_lease = store.has_lease if store.shared and self._judge.policy.gives_taints else None
        permit.is_charged = bool(permit.upload or permit.has_lease)
        if permit.approval:
            self._next_expiry = min(self._next_expiry, permit.approval.until)
        if connection.token and connection.token.expires < self._next_expiry:
            self._next_expiry = connection.token.expires

    def check_expiries(self) -> None:
        """Call several times a second."""
        if time.time() >= self._next_expiry:
            self.revalidate_all()

    def revalidate_all(self) -> None:
        self._next_expiry = self._judge.policy.next_expiry(time.time())
        self._revalidate(self.connections)

    def _renewed(self, token: Token) -> None:
        for connection in self.connections.with_token(token):
            self.connections.identify(connection, token)
        self._next_expiry = min(self._next_expiry, token.expires)

    def _halted(self, halted: Halted) -> None:
        if halted.agent == EVERYONE:
            self._revalidate(self.connections)
            return
        halts, own = self._judge.store.halts, self.connections.of_agents(halted.agent)
        for connection in own:  # It may have been open for longer than a sighting lasts.
            halts.note_address(connection.agent, connection.client)
        self._revalidate([*own, *(each for each in self.connections.anonymous() if halts.halted_at(each.client))])

    def _revalidate(self, connections: Iterable[Connection]) -> None:
        """Cut each connection that would not be let in now. One that is being admitted is judged by its admission."""
        for connection in connections:
            connection.wake()
            for permit in connection.permits:
                now = self._judge.decide(
                    connection, permit.route, permit.attempt.http, permit.approval, vet=permit.state is State.ALLOWED
                )
                # What is read from here on must taint too, even if the rule is new or a person has cleared the taint.
                rule = now.matched if permit.state is State.ALLOWED else None
                if _still_holds(permit, now) and not (rule and self._judge.lacks_taint(connection.agent, rule)):
                    self.watch(connection, permit, now)
                else:
                    connection.cut(now.reason if now.reason in _OWN_REASONS else Reason.REVOKED)


def _still_holds(permit: Permit, now: Decision) -> bool:
    if permit.state is not State.ALLOWED:
        return now.verdict is not Verdict.DENY
    before = permit.decision
    if permit.attempt.http and (rule := now.matched) and (rule.content or rule.scan):
        return now.passes and before.matched is not None and before.matched.handling == rule.handling
    # A tunnel that is already open cannot start to be read.
    if (now.inspect and not before.inspect) or (now.protocol is Protocol.WEB and before.protocol is Protocol.TCP):
        return False
    return now.passes
