"""Which recorded traffic two policies would treat differently."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.audit.attempts import Entry
from egressgate.proxy.policy.agents import ANONYMOUS
from egressgate.proxy.policy.decision import Decision
from egressgate.proxy.policy.destination import Destination, Malformed, parse_address
from egressgate.proxy.policy.diff.probes import Probe
from egressgate.proxy.policy.diff.verdict_changes import Direction, verdict_changes
from egressgate.proxy.policy.examples import requests_for
from egressgate.proxy.policy.operations import Operation, OperationKind
from egressgate.proxy.policy.packages import package_of, package_operation
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.request_rules import HttpRequest
from egressgate.proxy.policy.rules import Rule

_MAY_BREAK = "may be refused: its `requests` change, and the log does not have the path (--audit-paths)"


class Effect(Struct, frozen=True):
    direction: Direction
    target: str
    summary: str


class Replay(Struct):
    attempts: int
    effects: dict[Effect, Counter[str]]
    """With the attempts of each agent."""

    def to_dict(self) -> dict[str, object]:
        rows = [
            {"direction": each.direction, "target": each.target, "summary": each.summary}
            | {"count": agents.total(), "agents": dict(agents.most_common())}
            for each, agents in self.effects.items()
        ]
        return {"attempts": self.attempts, "changes": rows}


def replay(old: Policy, new: Policy, now: float, attempts: Iterable[Entry]) -> Replay:
    """As if each attempt were made now, and its name resolved as it did then."""

    @lru_cache(maxsize=2**14)
    def effects_on(
        to: Destination, agent: str, method: str | None, call: HttpRequest | None, at: str | None
    ) -> list[Effect]:
        try:
            probe = Probe(to, None if agent == ANONYMOUS else agent, call, address=parse_address(at) if at else None)
        except Malformed:
            return []
        before, after = probe.evaluate(old, now), probe.evaluate(new, now)
        if not (before.verdict.openness or after.verdict.openness):
            return []
        found = [Effect(s.direction, str(to), s.summary) for s in verdict_changes(before, after) if s.kind != "listed"]
        # In a tunnel that was inspected, each request has a record of its own.
        is_blind = call is None and not (method in (None, "CONNECT") and before.inspect)
        if is_blind and before.passes and after.passes and _requests(after) not in (set(), _requests(before)):
            found.append(Effect(Direction.NARROWER, str(to), _MAY_BREAK))
        return found

    result = Replay(0, {})
    for entry in attempts:
        if destination := entry.destination:
            result.attempts += entry.count
            agent = entry.agent or ANONYMOUS
            policies = (old, new) if entry.operation else ()
            calls = _calls(entry, [rule for policy in policies for rule in policy.governing(destination, agent)])
            effects = (effects_on(destination, agent, entry.method, call, entry.address) for call in calls)
            for effect in dict.fromkeys(itertools.chain(*effects)):
                result.effects.setdefault(effect, Counter())[agent] += entry.count
    result.effects = dict(sorted(result.effects.items(), key=lambda item: -item[1].total()))
    return result


def _calls(entry: Entry, rules: Sequence[Rule]) -> list[HttpRequest | None]:
    """Return the request once for each of its operations. Its path is made up if the log does not have it."""
    if entry.operation and (operations := entry.operations):
        path = f"/{entry.repository}" if entry.repository else entry.path or "/"
        operations = [_as_old(each) if each.kind is OperationKind.PACKAGE else each for each in operations]
        return [requests_for(each, "/" if each.kind is OperationKind.FETCH else path, rules)[0] for each in operations]
    return [HttpRequest(entry.method, entry.path) if entry.method and entry.path else None]


def _as_old(operation: Operation) -> Operation:
    """The log has no package's date, so each is taken to be old enough."""
    return package_operation(replace(package_of(operation), published=-math.inf))


def _requests(decision: Decision) -> set[object]:
    return set(decision.matched.requests if decision.matched else ())
