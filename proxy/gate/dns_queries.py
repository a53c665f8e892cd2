"""Deciding on a sandbox's own DNS query. An answer only sends it to the proxy, where it is judged in full."""

import time
from collections.abc import Iterable

from msgspec.structs import replace

from egressgate.proxy.common.text import printable
from egressgate.proxy.gate.connection import who
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.policy.decision import Decision, Reason, Verdict
from egressgate.proxy.policy.destination import Destination, Malformed, parse_host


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
