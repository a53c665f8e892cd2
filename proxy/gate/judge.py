"""Who a client is, and what holds for it at this moment, for a new permit and for one in use."""

import base64
import re
import time
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from egressgate.proxy.access.store.budgets import Budget
from egressgate.proxy.access.store.store import Store
from egressgate.proxy.access.store.tokens import Token
from egressgate.proxy.gate import denials
from egressgate.proxy.gate.connection import Connection
from egressgate.proxy.gate.permit import Approval, ResolvedTarget
from egressgate.proxy.policy.agents import NOBODY, Subject, matches
from egressgate.proxy.policy.choice import fetched_hosts
from egressgate.proxy.policy.decision import SEND_A_TOKEN, Decision, Reason, Verdict
from egressgate.proxy.policy.destination import Address, Destination
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.request_rules import HttpRequest
from egressgate.proxy.policy.rules import Rule
from egressgate.proxy.policy.taints import Taint
from egressgate.proxy.policy.terms import LimitKind

_LABEL = re.compile(r"[A-Za-z0-9]{1,16}")

_MAY_BE_HALTED = denials.Denial(
    Reason.IDENTITY_REQUIRED,
    f"An agent that has used this address is halted, so clients here must say who they are. {SEND_A_TOKEN}",
)

_MAY_BE_TAINTED = denials.Denial(
    Reason.IDENTITY_REQUIRED,
    f"A tainted agent could be at this address, so clients here must say who they are. {SEND_A_TOKEN}",
)


class BadToken(Exception):
    """A token that does not hold is never the same as none."""


async def identify(store: Store, client: str, authorization: str | None) -> tuple[Token | None, str | None]:
    """Return the client's token, and the label that it put after it, as in TOKEN.LABEL.

    The token may have been revoked, which is the caller's to check, now and for as long as it is in use.
    A label only tells apart the records of one token's commands.
    """
    if authorization is None:
        return store.tokens.bound_to(client, time.time()), None
    scheme, _, value = authorization.strip().partition(" ")
    agent, secret = None, value.strip()
    if scheme.lower() == "basic":
        try:
            agent, _, secret = base64.b64decode(secret, validate=True).decode("ascii").partition(":")
        except ValueError:
            raise BadToken from None
    elif scheme.lower() != "bearer":
        raise BadToken
    secret, dot, label = secret.partition(".")
    if dot and not _LABEL.fullmatch(label):
        raise BadToken
    if store.tokens.find(secret) is None and not store.stale:
        await store.catch_up()  # Another replica may have issued it a moment ago.
    if (token := store.tokens.find(secret)) is None or agent not in (None, token.agent):
        raise BadToken
    return token, label or None


class Judge:
    def __init__(self, policy: Policy, store: Store, agents_by_issuer: Mapping[str, Sequence[str]]) -> None:
        self.policy = policy
        self.store = store
        self.agents_by_issuer = agents_by_issuer

    def decide(
        self,
        connection: Connection,
        route: ResolvedTarget,
        request: HttpRequest | None,
        approval: Approval | None,
        *,
        vet: bool,
    ) -> Decision:
        """With `vet`, the route's addresses are judged too."""
        now, token = time.time(), connection.token
        subject, addresses = self.subject(token) if token else NOBODY, route.addresses if vet else ()
        if refusal := self.check_controls(connection.client, token, route.destination, now, addresses):
            return refusal
        decision = self.policy.decide(route.destination, now, addresses, route.context, asker=subject, call=request)
        if request and request.operations and self.store.halts:
            halts, fetched = self.store.halts, [*fetched_hosts(request.operations)]
            if halts.stops_any(subject.agent, fetched):
                return decision.overruled(*denials.HOST_HALTED)
            if token is None and any(halts.stops_any(each, fetched) for each in halts.halted_at(connection.client)):
                return decision.overruled(*_MAY_BE_HALTED)
        is_cut_off = self.store.lost or (self.policy.gives_taints and not self.store.has_lease())
        if is_cut_off and needs_store(token, decision):
            return decision.overruled(*denials.STORE_UNREACHABLE)
        if approval and decision.verdict is Verdict.ASK and approval.covers(decision, now):
            return replace(decision, verdict=Verdict.ALLOW, reason=Reason.APPROVED, detail="")
        return decision

    def subject(self, token: Token | None) -> Subject:
        if token is None:
            return NOBODY
        return Subject(token.agent, token.rules, token.only_hosts, self.store.taints.by_agent.get(token.agent, ()))

    def lacks_taint(self, agent: str, rule: Rule) -> bool:
        """Return whether the rule has a taint that is not yet confirmed for the agent, who so may not read by it."""
        return bool(rule.taint) and (agent, Taint(str(rule.taint), rule.team).key) not in self.store.taints.confirmed

    def vet(self, connection: Connection, route: ResolvedTarget, decision: Decision) -> Decision:
        """Judge the addresses that a route has been given, if there has been no wait since `decision`."""
        token, destination, addresses = connection.token, route.destination, route.addresses
        agent = token.agent if token else None
        refusal = self.check_controls(connection.client, token, destination, time.time(), addresses)
        return refusal or self.policy.vet(decision, destination, addresses, route.context, agent)

    def check_controls(
        self, client: str, token: Token | None, destination: Destination, now: float, addresses: Sequence[Address] = ()
    ) -> Decision | None:
        """Return the refusal that a revocation, a halt or a hidden taint causes, whatever the policy says."""
        agent, halts = token.agent if token else None, self.store.halts
        if token and (not token.holds(now) or (token.issuer and self._is_withdrawn(token.issuer, token.agent))):
            return Decision.refusal(*denials.BAD_TOKEN, destination)
        if token is None and self.store.taints.by_agent and self.store.taints.may_hide_at(client):
            return Decision.refusal(*_MAY_BE_TAINTED, destination)
        if not halts:
            return None
        if halts.stops_agent(agent):
            return Decision.refusal(*denials.HALTED, destination)
        if halts.stops_host(agent, destination.host, destination.port, addresses):
            return Decision.refusal(*denials.HOST_HALTED, destination)
        for halted in () if token else halts.halted_at(client):
            if halts.stops_agent(halted) or halts.stops_host(halted, destination.host, destination.port, addresses):
                return Decision.refusal(*_MAY_BE_HALTED, destination)
        return None

    def budget(self, agent: str, decision: Decision, kind: LimitKind) -> Budget | None:
        rule = decision.matched
        rate = rule and rule.limits and getattr(rule.limits, kind)
        return self.store.budgets.of(agent, rule.id, kind, rate) if rule and rate else None

    def _is_withdrawn(self, issuer: str, agent: str) -> bool:
        """Return whether an exchanged token's agent is barred, or has lost its entry in the list of issuers."""
        patterns = self.agents_by_issuer.get(issuer, ())
        return self.store.is_barred(agent) or not any(matches(agent, pattern) for pattern in patterns)


def needs_store(token: Token | None, decision: Decision) -> bool:
    """Return whether what is not refused anyway rests on a token, an approval or a budget."""
    has_limits = decision.matched is not None and decision.matched.limits is not None
    return decision.verdict is not Verdict.DENY and (token is not None or decision.verdict is Verdict.ASK or has_limits)
