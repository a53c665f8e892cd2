"""What a change to a policy opens and closes. Both policies are asked, so it cannot disagree with the proxy."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.policy.agents import AudienceIndex
from egressgate.proxy.policy.decision import Decision, Reason
from egressgate.proxy.policy.destination import Destination, Host
from egressgate.proxy.policy.diff.agent_kinds import AffectedAgents, AgentKind, AgentsLabel, Kinds, agent_kinds, spell
from egressgate.proxy.policy.diff.probes import Probe, Probes, ProbeSet
from egressgate.proxy.policy.diff.samples import TooIntricate
from egressgate.proxy.policy.diff.verdict_changes import (
    EVERYWHERE,
    Direction,
    VerdictChange,
    team_changes,
    verdict_changes,
)
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.rules import Rule

_UNDECIDED = VerdictChange(
    Direction.WIDER, "undecided", "has too many overlapping patterns to compare, so review it by hand"
)
_ASKS_WHEN_TAINTED = VerdictChange(Direction.WIDER, "when_tainted", "what a taint closes can be approved")
_DENIES_WHEN_TAINTED = VerdictChange(Direction.NARROWER, "when_tainted", "what a taint closes is refused at once")
_OWN_BUDGET = VerdictChange(Direction.WIDER, "limits", "has a budget of its own, where it shared one")


class Example(Struct, frozen=True):
    """A question, with the answer of each policy."""

    probe: Probe
    before: Decision
    after: Decision

    @property
    def lets_through(self) -> bool:
        """Return whether either policy does. Such an example says more than one that both refuse."""
        return bool(self.before.verdict.openness or self.after.verdict.openness)


class PolicyChange(Struct, kw_only=True):
    shift: VerdictChange
    example: Example | None = None
    """None if it is a change to a setting or a team's entry that decides nothing by itself."""
    rule: Rule | None = None
    """The rule to look at."""
    source: str | None = None
    """Where that rule or the team's entry is written."""
    agents: dict[AgentsLabel, list[AgentsLabel]] = {}
    """The agents that it affects, each label with its exceptions."""
    teams: list[str] = []
    """The teams that those labels lie within."""

    @property
    def opens(self) -> bool:
        """Return whether it widens access, or has the proxy listen on a new port."""
        rule = self.example and self.example.after.matched
        return self.shift.direction is Direction.WIDER or bool(self.shift.kind == "listen" and rule and rule.listen)

    def to_dict(self) -> dict[str, object]:
        example = self.example
        return {
            **self.shift._asdict(),
            "rule": self.rule and self.rule.id,
            "source": self.source,
            "example": example and example.probe.arguments,
            "before": example and example.before.to_dict(),
            "after": example and example.after.to_dict(),
            "agents": [*map(spell, self.agents)],
            "except": {spell(label): [*map(spell, others)] for label, others in self.agents.items() if others},
            "teams": self.teams,
        }


type _Found = Iterator[tuple[VerdictChange, Example]]


def diff(old: Policy, new: Policy, now: float, team: str | None = None) -> list[PolicyChange]:
    """Return each kind of change to each rule once, with the plainest example. Widenings come first.

    With `team`, return only the changes for the agents that are in that team in either policy.
    """
    return sorted(_Comparison(old, new, now, team).changes(), key=lambda c: list(Direction).index(c.shift.direction))


class _Comparison:
    def __init__(self, old: Policy, new: Policy, now: float, team: str | None) -> None:
        self._old, self._new, self._now, self._team = old, new, now, team
        self._probes = Probes(old, new, now, team)
        self._known_taints = {name for rule in old.allows for name in rule.tolerated}
        self._found: dict[object, PolicyChange] = {}
        self._affected: defaultdict[object, AffectedAgents] = defaultdict(AffectedAgents)
        self._successors: defaultdict[str, dict[Rule, tuple[Example, AgentKind]]] = defaultdict(dict)
        """For the id of each old rule with limits, the new rules that take over from it."""

    def changes(self) -> Iterator[PolicyChange]:
        self._compare_teams()
        if self._old.asks_when_tainted != self._new.asks_when_tainted:
            yield PolicyChange(shift=_ASKS_WHEN_TAINTED if self._new.asks_when_tainted else _DENIES_WHEN_TAINTED)
        for host, authors in self._probes.hosts().items():
            try:
                if kinds := self._probes.agents(host, authors):
                    self._compare_host(host, kinds)
            except TooIntricate:
                probe = Probe(Destination(host, 443))
                self._keep(_UNDECIDED, self._ask(ProbeSet(self._old, self._new, []), probe))
        self._compare_budgets()
        for key, change in self._found.items():
            labels = self._affected[key].labels
            yield replace(change, agents=labels, teams=sorted({*self._teams_of(labels)}))

    def _compare_teams(self) -> None:
        teams = [*self._old.teams.values(), *self._new.teams.values()]
        kinds, affected = list[AgentKind](), defaultdict[object, set[AgentKind]](set)
        try:
            kinds += agent_kinds(frozenset(pattern for team in teams for pattern in team.agents))
        except TooIntricate:
            self._found[_UNDECIDED] = PolicyChange(shift=_UNDECIDED, source=teams[-1].source)
        for kind in kinds:
            was, now = self._old.team_of(kind.name), self._new.team_of(kind.name)
            if (team := now or was) and self._team in (None, was and was.name, team.name):
                for shift in team_changes(was, now):
                    self._found.setdefault(shift, PolicyChange(shift=shift, source=team.source))
                    affected[shift].add(kind)
        self._note_agents(affected, kinds)

    def _compare_host(self, host: Host, kinds: list[AgentKind]) -> None:
        affected = defaultdict[object, set[AgentKind]](set)
        for kind in kinds:
            if probe_set := self._probes.about(host, kind.name):
                for probe in probe_set.probes:
                    for shift, example in self._at(probe_set, probe, kind):
                        affected[self._keep(shift, example)].add(kind)
        self._note_agents(affected, kinds)

    def _compare_budgets(self) -> None:
        """Note each budget that becomes two. An agent has one budget for each id, however many rules share that id."""
        by_id = defaultdict[str, list[Rule]](list)
        for rule in self._new.allows:
            by_id[rule.id].append(rule)
        for old, successors in self._successors.items():
            overlapping = [*successors, *by_id[old]]
            index = AudienceIndex(rule.agents for rule in overlapping)
            for successor, (example, kind) in successors.items():
                if successor.id != old and any(
                    overlapping[at].id != successor.id for at in index.meeting(successor.agents)
                ):
                    self._note_agents({self._keep(_OWN_BUDGET, example): {kind}}, [kind])

    def _keep(self, shift: VerdictChange, example: Example) -> object:
        """Keep a change, unless one like it has an example that is as good. Return what such changes have in common."""
        rule, rules = self._rule_of(shift, example), (example.before.matched, example.after.matched)
        key: object = (
            shift if rule is None else (shift[:2], id(rule)) if shift.kind == "deny" else (shift, *map(id, rules))
        )
        earlier = self._found.get(key)
        if not (earlier and earlier.example) or example.lets_through > earlier.example.lets_through:
            self._found[key] = PolicyChange(
                shift=shift, example=example, rule=rule, source=rule.source if rule else None
            )
        return key

    def _rule_of(self, shift: VerdictChange, example: Example) -> Rule | None:
        before, after = example.before.matched, example.after.matched
        if shift.kind in EVERYWHERE:
            return None
        if shift.kind == "deny" and shift.direction is Direction.WIDER:
            return before
        # When an agent's own rule is removed, its refusal names another agent's rule, which is not what changed.
        is_bystander = after and example.after.reason is Reason.WRONG_AGENT and self._probes.is_unchanged(after)
        return before if before and (is_bystander or not after) else after

    def _note_agents(self, affected: dict[object, set[AgentKind]], kinds: list[AgentKind]) -> None:
        every = Kinds(kinds)
        for key, some in affected.items():
            self._affected[key].add(some, every)

    def _teams_of(self, labels: Iterable[AgentsLabel]) -> Iterator[str]:
        for pattern in (pattern for label in labels for pattern in label):
            # A pattern that a team covers matches as a name would, since only a wildcard can match its wildcards.
            teams = (policy.team_of(pattern) for policy in (self._old, self._new))
            yield from (team.name for team in teams if team)

    def _ask(self, probe_set: ProbeSet, probe: Probe, old: Rule | None = None, new: Rule | None = None) -> Example:
        """`old` and `new` are what the agent's token is narrowed to, under each policy."""
        return Example(
            probe, probe.evaluate(probe_set.old, self._now, old), probe.evaluate(probe_set.new, self._now, new)
        )

    def _at(self, probe_set: ProbeSet, probe: Probe, kind: AgentKind) -> _Found:
        example = self._ask(probe_set, probe)
        before, after = example.before, example.after
        yield from self._between(probe_set, example)
        if before.verdict.openness and after.verdict.openness:
            if before.matched and before.matched.limits and after.matched and after.matched.limits:
                self._successors[before.matched.id].setdefault(after.matched, (example, kind))
            yield from self._for_narrowed_tokens(probe_set, probe, after)

    def _between(
        self, probe_set: ProbeSet, example: Example, old: Rule | None = None, new: Rule | None = None
    ) -> _Found:
        before, after = example.before, example.after
        yield from ((shift, example) for shift in verdict_changes(before, after, self._known_taints))
        if before.verdict.openness and after.verdict.openness:
            were, are = (set(answer.matched.resolves_to if answer.matched else ()) for answer in (before, after))
            for network in sorted(were ^ are, key=str):
                for address in self._probes.addresses.within(network):
                    there = self._ask(probe_set, replace(example.probe, address=address), old, new)
                    shifts = verdict_changes(there.before, there.after)
                    yield from ((shift, there) for shift in shifts if shift.kind == "addresses")

    def _for_narrowed_tokens(self, probe_set: ProbeSet, probe: Probe, after: Decision) -> _Found:
        """Yield the widenings of rules that never come first. Such a rule still serves a token narrowed to it."""
        for rule in probe_set.new.governing(probe.destination, probe.agent):
            if rule is after.matched:
                continue
            answer = probe.evaluate(probe_set.new, self._now, rule)
            if answer.matched is not rule or not answer.verdict.openness:  # Another rule may share its id.
                continue
            widenings = []
            for former in (None, *probe_set.old.governing(probe.destination, probe.agent)):
                found = self._between(probe_set, self._ask(probe_set, probe, former, rule), former, rule)
                widenings.append([pair for pair in found if pair[0].direction is Direction.WIDER])
            for shift, example in widenings[0] if all(widenings) else ():
                yield shift._replace(summary=f"{shift.summary}, for a token that is narrowed to it"), example
