"""What rules do to each other: which can never decide, and which take a host from the agents of another."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from msgspec import Struct

from egressgate.proxy.policy import request_rules
from egressgate.proxy.policy.destination import Host
from egressgate.proxy.policy.diff import samples
from egressgate.proxy.policy.diff.agent_kinds import AgentKind, agent_kinds, patterns_in
from egressgate.proxy.policy.diff.host_rules import Lookup, RuleList
from egressgate.proxy.policy.packages import PackagesRule
from egressgate.proxy.policy.patterns import NamePattern, Pattern, RangePattern, covers, only_host
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.rules import Rule, RuleIndex, default_id
from egressgate.proxy.policy.teams import Team


class Part(Struct, frozen=True):
    """A pattern's name and what is below it are decided apart, so each is a part of it."""

    pattern: Pattern
    example: Host


class LostHost(Struct, frozen=True):
    """Some agents of a wide rule are refused a host, because the rules that govern it are all for other agents."""

    wide: Rule
    governing: Sequence[Rule]
    host: Pattern
    port: int
    agents: AgentKind


class Overlaps:
    """Answers questions about one policy. A team's rule is compared with the top level and with its own team's."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._lookup = policy, Lookup(policy)

    def denies_of(self, rule: Rule, host: Pattern) -> list[Rule]:
        """Return the denies that between them refuse this host wherever the rule would allow it, or else none."""
        return _of_every_part(_covering(self._denies(rule, part), rule) for part in _parts(host))

    def twins(self, rule: Rule) -> Iterator[Rule]:
        """Yield the equally specific allows that may be for one of the rule's agents."""
        for part in _parts(rule.host):
            yield from self._tier_of(rule, part).meeting(rule.agents)

    def twins_before(self, rule: Rule) -> list[Rule]:
        """Return the equally specific allows that come first and between them fit all that it does, or else none."""

        def before(tier: RuleList) -> list[Rule]:
            twins = tier.meeting(rule.agents) if tier.place_of(rule) else []
            earlier = (twin for twin in twins if (tier.place_of(twin) or 0) < (tier.place_of(rule) or 0))
            return _covering([twin for twin in earlier if _outlives(twin, rule) and not _yields(twin, rule)], rule)

        return _of_every_part(before(self._tier_of(rule, part)) for part in _parts(rule.host))

    def top_level_over(self, rule: Rule) -> dict[int, list[Rule]]:
        """Return each port on which the top level governs all of a team rule's hosts, with the allows that do."""

        def governing(part: Part, port: int) -> list[Rule]:
            return next((tier.by_port[port] for tier in self._tiers(part, None) if port in tier.by_port), [])

        ports = rule.ports if rule.team and rule.ports else ()
        found = {port: _of_every_part(governing(part, port) for part in _parts(rule.host)) for port in ports}
        return {port: rules for port, rules in found.items() if rules}

    def losses(self) -> Iterator[LostHost]:
        """Yield one loss for each host that is taken from the top level's agents, and one for each team's."""
        allows = self._policy.allows
        of_teams = RuleIndex(rule for rule in allows if rule.team)
        limited = ((part, rule.team) for rule in allows if rule.agents[bool(rule.team) :] for part in _parts(rule.host))
        for part, team in dict.fromkeys(limited):
            others = () if team else (rule.team for tier in of_teams.tiers(part.example) for rule in tier)
            for loser in dict.fromkeys((team, *others)):
                with suppress(samples.TooIntricate):
                    if loss := next(self._losses(part, team, loser), None):
                        yield loss

    def _losses(self, part: Part, taker: str | None, loser: str | None) -> Iterator[LostHost]:
        tiers = self._tiers(part, loser)
        for port in sorted({port for tier in tiers for port in tier.by_port}):
            narrow, *wider = (tier for tier in tiers if port in tier.by_port)
            if not wider or (narrow.rules[0].team, wider[0].rules[0].team) != (taker, loser):
                continue
            governing, denies = narrow.by_port[port], self._lookup.about(part.example, loser).denies
            if part not in _parts(governing[0].host):  # A wider rule governs this port, and gets its own turn.
                continue
            for kind in agent_kinds(patterns_in(r.agents for r in (*governing, *wider[0].rules, *denies.rules))):
                deciding = (*narrow.for_agent(kind.name), *denies.for_agent(kind.name))
                if not any(rule.fits(port) and covers(rule.host, part.pattern) for rule in deciding):
                    for wide in wider[0].for_agent(kind.name):
                        # A rule that is governed on all of its hosts is dead, and is reported as that.
                        if wide.fits(port) and port not in self.top_level_over(wide):
                            yield LostHost(wide, governing, part.pattern, port, kind)

    def _tiers(self, part: Part, team: str | None) -> list[RuleList]:
        tiers = self._lookup.about(part.example, team).tiers
        return [tier for tier in tiers if covers(tier.rules[0].host, part.pattern)]

    def _tier_of(self, rule: Rule, part: Part) -> RuleList:
        tiers = self._lookup.about(part.example, rule.team).tiers
        return next(tier for tier in tiers if tier.place_of(rule) is not None)

    def _denies(self, rule: Rule, part: Part) -> list[Rule]:
        denies = self._lookup.about(part.example, rule.team).denies.meeting(rule.agents)
        return [deny for deny in denies if covers(deny.host, part.pattern)]


def is_for_nobody(rule: Rule) -> bool:
    """Return whether no agent matches each list of a rule's patterns, as when a team's rule names another's agents."""
    with suppress(samples.TooIntricate):
        return len(rule.agents) > 1 and not any(rule.is_for(k.name) for k in agent_kinds(patterns_in([rule.agents])))
    return False


def _of_every_part(answers: Iterable[list[Rule]]) -> list[Rule]:
    found = []
    for rules in answers:
        if not rules:
            return []
        found += rules
    return found


def _outlives(twin: Rule, rule: Rule) -> bool:
    return twin.expires is None or (rule.expires is not None and twin.expires >= rule.expires)


def _yields(twin: Rule, rule: Rule) -> bool:
    """Return whether two `packages` rules are told apart by their requests, whichever comes first."""
    one, other = twin.content, rule.content
    if not (isinstance(one, PackagesRule) and isinstance(other, PackagesRule)):
        return False
    is_home = only_host(rule.host) == other.index_url.destination.host
    return one.ecosystem != other.ecosystem or (is_home and one.index != other.index)


def _covering(others: list[Rule], rule: Rule) -> list[Rule]:
    """Return the others if each port, agent and request that fits the rule fits one of them, and else none."""
    if not (others := [other for other in others if any(map(other.fits, rule.ports or ()))]):
        return []
    with suppress(samples.TooIntricate):
        every = [rule, *others]
        requests = samples.calls_for(pattern for each in every for pattern in each.requests)
        if all(
            any(_fits(other, port, kind.name, request) for other in others)
            for port in rule.ports or ()
            for kind in agent_kinds(patterns_in(each.agents for each in every))
            for request in requests
            if _fits(rule, port, kind.name, request)
        ):
            return others
    return []


def _fits(rule: Rule, port: int, agent: str | None, request: request_rules.HttpRequest) -> bool:
    with suppress(request_rules.Ambiguous):
        is_for_it = rule.fits(port) and rule.is_for(agent)
        return is_for_it and rule.lists(request)
    return False


def _parts(host: Pattern) -> Iterator[Part]:
    if isinstance(host, RangePattern):
        yield Part(host, host.network[0])
    elif isinstance(host, NamePattern):
        if host.itself:
            yield Part(NamePattern(host.name, itself=True, below=False), host.name)
        if host.below:
            yield Part(NamePattern(host.name, itself=False, below=True), f"*.{host.name}")


def top_level_obstacle(overlaps: Overlaps, rule: Rule) -> str | None:
    """Say which top-level rule keeps a team's allow from deciding, on all of its ports or on some, if one does."""
    denies = overlaps.denies_of(rule, rule.host) if rule.team else []
    if deny := next((deny for deny in denies if not deny.team), None):
        what = f"the top-level deny {deny.id} at {deny.source} forbids {default_id(rule.host, rule.ports)}"
        return f"{what}, and a team's rule cannot lift a deny. {whom_to_ask(deny)} to narrow it."
    if governed := overlaps.top_level_over(rule):
        first = next(iter(governed.values()))[0]
        what = f"the top-level rule {first.id} at {first.source} governs {default_id(rule.host, tuple(governed))}"
        return f"{what}, so a team's rule never decides there. {whom_to_ask(first)} for any change."
    return None


def whom_to_ask(top_level: Rule) -> str:
    return f"Ask {top_level.owner or 'whoever keeps the top-level policy'}"


def beyond_team(team: Team | None, rules: Iterable[Rule]) -> str:
    """Return what to add to a team's advice about changing these rules, if one of them is a top-level rule."""
    if not (team and (rule := next((rule for rule in rules if not rule.team), None))):
        return ""
    return f". Rule {rule.id} at {rule.source} is a top-level one, which no team can override. {whom_to_ask(rule)}"
