"""Collecting allows, and finding those that cannot stand beside each other."""

from collections.abc import Iterable, Iterator

from msgspec.structs import astuple, replace

from egressgate.proxy.policy.agents import may_overlap
from egressgate.proxy.policy.load.problems import Problem, quoted
from egressgate.proxy.policy.packages import PackagesRule
from egressgate.proxy.policy.rules import Rule, default_id


class Allows:
    """The allows of the top level, or of one team. A rule that is written twice is kept once."""

    def __init__(self) -> None:
        self._by_key: dict[object, Rule] = {}
        self._first_by_id: dict[str, Rule] = {}
        self._limited_by_id: dict[str, dict[object, list[Rule]]] = {}
        self._listening: dict[int, Rule] = {}

    def __iter__(self) -> Iterator[Rule]:
        return iter(self._by_key.values())

    def extend(self, rules: Iterable[Rule]) -> list[Problem]:
        return [Problem.at(rule.source, clash) for rule in rules if (clash := self._add(rule))]

    def _add(self, rule: Rule) -> str | None:
        """Return how the rule clashes with an earlier one, if it does."""
        other = self._listening.setdefault(rule.listen, rule) if rule.listen else rule
        if other is not rule and other.only_destination != rule.only_destination:
            return f"the rule at {other.source} also listens on port {rule.listen}. Choose another."
        first = self._first_by_id.setdefault(rule.id, rule)
        if twin := self._by_key.get(key := rule.key):
            other = twin if replace(twin, source=rule.source) != rule else rule
        else:
            other = self._with_other_periods(rule) if first is rule or _may_share_id(first, rule) else first
        if other is not rule:
            return (
                f"a different rule at {other.source} also has the id {quoted(rule.id)}. "
                "Merge the two, or give one an `id` of its own."
            )
        self._by_key.setdefault(key, rule)
        return None

    def _with_other_periods(self, rule: Rule) -> Rule:
        """Return an earlier rule that would count in this one's budget over another period, or else the rule itself.

        What an agent has spent is kept under the rule's id, so the shorter period would erase the longer one's count.
        """
        if rule.limits is None:
            return rule
        periods = tuple(rate and rate.seconds for rate in astuple(rule.limits))
        by_periods = self._limited_by_id.setdefault(rule.id, {})
        by_periods.setdefault(periods, []).append(rule)
        others = (other for theirs, rules in by_periods.items() if theirs != periods for other in rules)
        return next((other for other in others if may_overlap(other.agents, rule.agents)), rule)


def _may_share_id(one: Rule, other: Rule) -> bool:
    """Return whether two rules come from one entry, or were given no id and so differ in their agents."""
    if one.source == other.source and isinstance(one.content, PackagesRule):  # Only its index may have the credential.
        one = replace(one, credential=other.credential, more_credentials=other.more_credentials)
    if replace(one, host=other.host, ports=other.ports, agents=other.agents) == other:
        return True
    return all(rule.id == default_id(rule.host, rule.ports) for rule in (one, other))


def cancellation(unrestricted: Rule, restricted: Rule) -> Problem:
    return Problem.at(
        unrestricted.source,
        f"this rule has no restrictions, so it cancels those of rule {restricted.id} at {restricted.source}. "
        'Remove it, or give the two different `agents`. If it is meant, say so with requests: ["* /**"].',
    )
