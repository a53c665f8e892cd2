"""One page of the policy's rules, with how much each was used since the proxy started."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from enum import StrEnum, auto
from typing import NamedTuple

from prometheus_client import CollectorRegistry

from egressgate.proxy.audit.chain import Record
from egressgate.proxy.common.units import format_time
from egressgate.proxy.policy.decision import Reason, Verdict
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.rules import Rule

_DECISIONS, _BYTES = "egress_decisions_total", "egress_bytes_total"
_USES = ("allowed", "refused", "bytes_up", "bytes_down")


class Order(StrEnum):
    MOST_USED = auto()
    LEAST_USED = auto()
    EXPIRY = auto()
    POLICY = auto()


class _Entry(NamedTuple):
    kind: str
    rule: Rule
    text: str
    """The text that a search looks in."""


class RuleBook:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._entries = [
            _Entry(kind, rule, _text(kind, rule))
            for kind, rules in (("allow", policy.allows), ("deny", policy.denies))
            for rule in rules
        ]

    def page(self, registry: CollectorRegistry, words: list[str], order: Order, limit: int, now: float) -> Record:
        found, use = self._entries, _read_use(registry)
        for word in words:
            found = [entry for entry in found if word in entry.text]

        def decisions(entry: _Entry) -> int:
            counts = use.get((entry.kind, entry.rule.id))
            return counts["allowed"] + counts["refused"] if counts else 0

        keys: dict[Order, Callable[[_Entry], float]] = {
            Order.MOST_USED: lambda entry: -decisions(entry),
            Order.LEAST_USED: decisions,
            Order.EXPIRY: lambda entry: entry.rule.expires.timestamp() if entry.rule.expires else math.inf,
            Order.POLICY: lambda entry: 0,
        }
        first = heapq.nsmallest(limit, found, key=keys[order])
        rules = [_describe(kind, rule, use[kind, rule.id], now) for kind, rule, _ in first]
        return {"rules": rules, "matching": len(found)}


def _text(kind: str, rule: Rule) -> str:
    agents = [pattern for patterns in rule.agents for pattern in patterns]
    return " ".join([kind, rule.id, str(rule.host), rule.purpose or "", str(rule.content or ""), *agents]).lower()


def _read_use(registry: CollectorRegistry) -> defaultdict[tuple[str, str], Counter[str]]:
    """Return the usage counts by kind and id, since an allow and a deny may share an id."""
    use: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for family in registry.restricted_registry([_DECISIONS, _BYTES]).collect():
        for sample in family.samples:
            labels = sample.labels
            if sample.name == _BYTES:
                use["allow", labels["rule"]][f"bytes_{labels['direction']}"] += int(sample.value)
            elif labels["verdict"] in (Verdict.ALLOW, Verdict.DENY):
                kind = "deny" if labels["reason"] == Reason.EXPLICIT_DENY else "allow"
                outcome = "allowed" if labels["verdict"] == Verdict.ALLOW else "refused"
                use[kind, labels["rule"]][outcome] += int(sample.value)
    return use


def _describe(kind: str, rule: Rule, use: Counter[str], now: float) -> Record:
    terms = {
        "requests": rule.written_requests,
        **({rule.content.key: True} if rule.content else {}),
        "scan": rule.scan,
        "credential": rule.credential,
        "approval": rule.approval,
        "limits": rule.limits,
        "inspect": rule.inspect,
    }
    return {
        "kind": kind,
        "id": rule.id,
        "host": str(rule.host),
        "ports": rule.ports,
        "purpose": rule.purpose,
        "agents": rule.agents,
        "terms": [name for name, value in terms.items() if value],
        "content": rule.content and str(rule.content),
        "source": rule.source,
        "expires": format_time(rule.expires.timestamp()) if rule.expires else None,
        "expired": rule.expired(now),
    } | {name: use[name] for name in _USES}
