"""The rules about one host, indexed by agent, so that a review of many agents' rules does not compare each pair."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from msgspec.structs import replace

from egressgate.proxy.policy.agents import Audience, AudienceIndex
from egressgate.proxy.policy.destination import Host
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.rule_set import RuleSet
from egressgate.proxy.policy.rules import Rule
from egressgate.proxy.policy.teams import Team

_MANY = 32


def without_prose(rule: Rule) -> Rule:
    """Return the rule without what is written only for people."""
    return replace(rule, purpose=None, owner=None, message=None, accept=(), source="")


class RuleList:
    """Rules in the order in which they are tried."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules

    def for_agent(self, agent: str | None) -> list[Rule]:
        return [self.rules[at] for at in self._index.including(agent)] if self.rules else []

    def meeting(self, audience: Audience) -> list[Rule]:
        """Return the rules that may share an agent with this audience."""
        return [self.rules[at] for at in self._index.meeting(audience)] if self.rules else []

    def place_of(self, rule: Rule) -> int | None:
        return self._places.get(id(rule))

    @cached_property
    def by_port(self) -> dict[int, list[Rule]]:
        """The rules that name each port."""
        found: dict[int, list[Rule]] = {}
        for rule in self.rules:
            for port in rule.ports or ():
                found.setdefault(port, []).append(rule)
        return found

    @cached_property
    def _index(self) -> AudienceIndex:
        return AudienceIndex(rule.agents for rule in self.rules)

    @cached_property
    def _places(self) -> dict[int, int]:
        return {id(rule): at for at, rule in enumerate(self.rules)}


class HostRules:
    """What the top level and one team say about a host. A tier is a group of equally specific allows."""

    def __init__(self, policy: Policy, team: Team | None, tiers: list[RuleList], denies: RuleList) -> None:
        self.policy, self.team, self.tiers, self.denies = policy, team, tiers, denies

    def excerpt(self, agent: str | None, ports: Iterable[int]) -> Policy:
        """Return a policy that answers this agent, about this host and these ports, just as the whole one does.

        Of the other agents' rules, only the first for each port has a say: it keeps wider rules from being tried.
        """
        policy, lists = self.policy, (*self.tiers, self.denies)
        if sum(len(each.rules) for each in lists) < _MANY:
            return policy

        def needed(rules: RuleList) -> list[Rule]:
            firsts = [*rules.rules[:1], *(rules.by_port[port][0] for port in ports if port in rules.by_port)]
            by_place = {rules.place_of(rule) or 0: rule for rule in (*firsts, *rules.for_agent(agent))}
            return [by_place[at] for at in sorted(by_place)]

        def of(team: str | None, rules: Iterable[Rule]) -> RuleSet:
            return RuleSet(rule for rule in rules if rule.team == team)

        allows, denies = [rule for tier in self.tiers for rule in needed(tier)], needed(self.denies)
        teams = [self.team] if self.team else []
        return Policy(
            of(None, allows),
            of(None, denies),
            policy.mode,
            asks_by_default=policy.asks_by_default,
            asks_when_tainted=policy.asks_when_tainted,
            requires_identity=policy.requires_identity,
            teams=[replace(team, allows=of(team.name, allows), denies=of(team.name, denies)) for team in teams],
        )


class Lookup:
    """Finds a policy's rules about a host, and keeps each index that it builds."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._lists: dict[tuple[int, ...], RuleList] = {}
        self._found: dict[tuple[Host, str | None], HostRules] = {}

    def about(self, host: Host, team: str | None) -> HostRules:
        if (found := self._found.get((host, team))) is None:
            entry = self.policy.teams[team] if team else None
            tiers, denies = self.policy.rules_about(host, entry.example_agent if entry else None)
            found = HostRules(self.policy, entry, [*map(self._listed, tiers)], self._listed(denies))
            self._found[host, team] = found
        return found

    def _listed(self, rules: Sequence[Rule]) -> RuleList:
        return self._lists.setdefault(tuple(map(id, rules)), RuleList(rules))
