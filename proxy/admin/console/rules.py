"""One page of the policy's rules, with how much each was used, as one caller may see it.

Use is counted by id, for all agents together. A caller sees a count only if it may read about every agent in it.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum, auto
from functools import lru_cache

from msgspec import Struct

from egressgate.proxy.audit.chain import Record
from egressgate.proxy.audit.index.queries import USE, Ranking
from egressgate.proxy.common.units import format_time
from egressgate.proxy.policy.agents import ANONYMOUS, Audience, covers, includes, may_overlap
from egressgate.proxy.policy.decision import Reason
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.rules import Rule

RULE_USE = Ranking(("rule", "reason"), USE, needs="rule")
_USES = ("allowed", "refused", "bytes_up", "bytes_down")
_MOST_HOSTS = 10
_REMEMBERED_VIEWPOINTS = 16


class Viewpoint(Struct, frozen=True):
    readable: tuple[str, ...] | None = None
    """The patterns of the caller's `read` scopes, or None if it may read everything."""
    team: tuple[str, ...] | None = None
    """The patterns of the team that the view is narrowed to, if there is one."""

    @property
    def audience(self) -> Audience:
        """Return the lists of patterns that an agent must match. There are none if the view is about every client."""
        return tuple(patterns for patterns in (self.readable, self.team) if patterns is not None)

    def has(self, agent: str | None) -> bool:
        return includes(self.audience, None if agent == ANONYMOUS else agent)

    def has_some(self, agents: Audience) -> bool:
        return self.readable != () and may_overlap(agents, self.audience)

    def may_read_all(self, agents: Audience) -> bool:
        """Return whether the caller may read about every one of these agents."""
        if (readable := self.readable) is None:
            return True
        return any(all(covers(readable, pattern) for pattern in patterns) for patterns in agents)

    def readable_part(self, agents: Audience) -> Audience:
        """Leave out the patterns that name only agents whom the caller may not read about."""
        if (readable := self.readable) is None:
            return agents
        return tuple(tuple(each for each in patterns if may_overlap(((each,),), (readable,))) for patterns in agents)


UNLIMITED = Viewpoint()


class Order(StrEnum):
    MOST_USED = auto()
    LEAST_USED = auto()
    EXPIRY = auto()
    POLICY = auto()


class _Entry(Struct, frozen=True):
    """A rule as it was written, and as one caller may see it. The policy holds it once for each of its hosts."""

    kind: str
    rule: Rule
    hosts: list[str]
    agents: Audience
    shares_id: bool
    shows_use: bool
    text: str
    """The text that a search looks in."""


class RuleBook:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._by_id: dict[tuple[str, str], dict[object, list[Rule]]] = defaultdict(dict)
        self._written: list[tuple[str, list[Rule]]] = []
        for kind, rules in (("allow", policy.allows), ("deny", policy.denies)):
            for rule in rules:
                same_entry = self._by_id[kind, rule.id].setdefault((rule.source, rule.ports, rule.agents), [])
                if not same_entry:
                    self._written.append((kind, same_entry))
                same_entry.append(rule)
        self._entries = lru_cache(_REMEMBERED_VIEWPOINTS)(self._select)

    def page(
        self, viewpoint: Viewpoint, rows: list[Record], words: Sequence[str], order: Order, limit: int, now: float
    ) -> Record:
        found, use = self._entries(viewpoint), _by_rule(rows)
        for word in words:
            found = [entry for entry in found if word in entry.text]

        def decisions(entry: _Entry) -> int:
            counts = use.get((entry.kind, entry.rule.id))
            return counts["allowed"] + counts["refused"] if counts else 0

        keys: dict[Order, Callable[[_Entry], float]] = {
            Order.MOST_USED: lambda entry: -decisions(entry) if entry.shows_use else math.inf,
            Order.LEAST_USED: lambda entry: decisions(entry) if entry.shows_use else math.inf,
            Order.EXPIRY: lambda entry: entry.rule.expires.timestamp() if entry.rule.expires else math.inf,
            Order.POLICY: lambda entry: 0,
        }
        first = heapq.nsmallest(limit, found, key=keys[order])
        rules = [_describe(entry, use[entry.kind, entry.rule.id], now) for entry in first]
        return {"rules": rules, "matching": len(found)}

    def _select(self, viewpoint: Viewpoint) -> list[_Entry]:
        """Return the rules that may apply to a selected agent."""
        readable_ids = {
            id
            for id, entries in self._by_id.items()
            if all(viewpoint.may_read_all(rules[0].agents) for rules in entries.values())
        }
        found = []
        for kind, rules in self._written:
            if viewpoint.has_some((rule := rules[0]).agents):
                hosts, agents = [str(each.host) for each in rules], viewpoint.readable_part(rule.agents)
                shows_use = (kind, rule.id) in readable_ids
                shares_id = shows_use and len(self._by_id[kind, rule.id]) > 1
                found.append(_Entry(kind, rule, hosts, agents, shares_id, shows_use, _text(kind, rule, hosts, agents)))
        return found


def _text(kind: str, rule: Rule, hosts: list[str], agents: Audience) -> str:
    patterns = [pattern for each in agents for pattern in each]
    about = (str(each) for each in (rule.purpose, rule.owner, rule.content, *rule.tolerated) if each)
    return " ".join([kind, rule.id, *hosts, *about, *patterns]).lower()


def _by_rule(rows: Iterable[Record]) -> defaultdict[tuple[str, str], Counter[str]]:
    """Return the rows of `RULE_USE` by kind and id, since an allow and a deny may share an id."""
    use: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for row in rows:
        kind = "deny" if row["reason"] == Reason.EXPLICIT_DENY else "allow"
        use[kind, row["rule"]].update(dict(zip(_USES, map(row.__getitem__, USE), strict=True)))
    return use


def _describe(entry: _Entry, use: Counter[str], now: float) -> Record:
    rule = entry.rule
    terms = {
        "requests": rule.written_requests,
        **({rule.content.key: True} if rule.content else {}),
        **{key: getattr(rule.content, key, None) for key in ("min_age", "advisories")},
        "public": rule.public,
        f"taint: {rule.taint}": rule.taint,
        f"tolerates: {', '.join(rule.tolerates)}": rule.tolerates,
        "scan": rule.scan,
        "credential": rule.credential,
        "approval": rule.approval,
        "limits": rule.limits,
        "inspect": rule.inspect,
    }
    return {
        "kind": entry.kind,
        "id": rule.id,
        "shares_id": entry.shares_id,
        "team": rule.team,
        "owner": rule.owner,
        "host": str(rule.host),
        "hosts": entry.hosts[:_MOST_HOSTS],
        "more_hosts": len(entry.hosts[_MOST_HOSTS:]),
        "ports": rule.ports,
        "purpose": rule.purpose,
        "agents": entry.agents,
        "terms": [name for name, value in terms.items() if value],
        "content": rule.content and str(rule.content),
        "source": rule.source,
        "expires": format_time(rule.expires.timestamp()) if rule.expires else None,
        "expired": rule.expired(now),
    } | {name: use[name] if entry.shows_use else None for name in _USES}
