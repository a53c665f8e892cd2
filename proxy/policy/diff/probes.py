"""The questions that are enough to tell two policies apart.

A question is left out only if the rules that could answer it are the same in both.
"""

import itertools
import shlex
from datetime import UTC, datetime

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.policy.addresses import address_forms
from egressgate.proxy.policy.agents import Subject, may_overlap
from egressgate.proxy.policy.content_rules import GitRule, ModelRule
from egressgate.proxy.policy.decision import Decision
from egressgate.proxy.policy.destination import Address, Destination, Host
from egressgate.proxy.policy.diff import samples
from egressgate.proxy.policy.diff.agent_kinds import AgentKind, agent_kinds, patterns_in
from egressgate.proxy.policy.diff.host_rules import HostRules, Lookup, RuleList, without_prose
from egressgate.proxy.policy.ecosystems import Ecosystem, split_version
from egressgate.proxy.policy.examples import carrying, example_of, may_carry
from egressgate.proxy.policy.model_endpoints import readable_requests
from egressgate.proxy.policy.operations import Operation, OperationKind
from egressgate.proxy.policy.package_routes import registry_of
from egressgate.proxy.policy.packages import PackagesRule
from egressgate.proxy.policy.patterns import NamePattern, RangePattern
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.request_rules import HttpRequest
from egressgate.proxy.policy.rules import Rule, RuleIndex
from egressgate.proxy.policy.terms import Mode

_MOST_FOR_A_HOST = 200_000
_LONGEST_NAME = 253
_DOWNLOADS = {
    Ecosystem.PYPI: "files/any-1.0.0.tar.gz",
    Ecosystem.NPM: "any/-/any-1.0.0.tgz",
    Ecosystem.CARGO: "any/1.0.0/download",
    Ecosystem.GO: "any.example/any/@v/v1.0.0.zip",
}


class Probe(Struct, frozen=True):
    destination: Destination
    agent: str | None = None
    call: HttpRequest | None = None
    later: float | None = None
    """A Unix time, if it is not asked now."""
    address: Address | None = None

    def evaluate(self, policy: Policy, now: float, narrowed_to: Rule | None = None) -> Decision:
        asker = Subject(self.agent, frozenset([narrowed_to.id]) if narrowed_to else None)
        addresses = () if self.address is None else (self.address,)
        return policy.decide(self.destination, self.later or now, addresses, asker=asker, call=self.call)

    @property
    def arguments(self) -> list[str]:
        """Of `egressgate explain`."""
        flags = {
            "--method": self.call and self.call.method,
            "--operation": self.call and self.call.operations and self.call.operations[0].spelling,
            "--agent": self.agent,
            "--address": self.address and str(self.address),
            "--at": self.later and datetime.fromtimestamp(self.later, UTC).isoformat().replace("+00:00", "Z"),
        }
        target = f"https://{self.destination}{self.call.target}" if self.call else str(self.destination)
        words = [word for flag, value in flags.items() if value for word in (flag, str(value))]
        return [*words, "--", target] if target.startswith("-") else [target, *words]

    def __str__(self) -> str:
        return shlex.join(["egressgate", "explain", *self.arguments])


class ProbeSet(Struct, frozen=True):
    """The questions for one kind of agent about one host, and the two policies to put them to."""

    old: Policy
    new: Policy
    probes: list[Probe]


class Probes:
    """Chooses the hosts, agents and requests on which two policies could differ. With `team`, only for its agents."""

    def __init__(self, old: Policy, new: Policy, now: float, team: str | None = None) -> None:
        self._now, self._team = now, team
        effects: dict[Rule, int] = {}
        self._sides = _Side(old, effects), _Side(new, effects)
        self._rules = [rule for policy in (old, new) for rule in (*policy.allows, *policy.denies)]
        ranges = (rule.host.network for rule in self._rules if isinstance(rule.host, RangePattern))
        self.addresses = samples.Addresses({*ranges, *(net for rule in self._rules for net in rule.resolves_to)})
        self._same_settings = _settings(old) == _settings(new)
        self._patterns: dict[str, set[str]] = {}
        for each in (*old.teams.values(), *new.teams.values()):
            self._patterns.setdefault(each.name, set()).update(each.agents)
        self._changed = {name for name in self._patterns if _entry(old, name) != _entry(new, name)}
        self._related = {name: {name} for name in self._patterns}
        """For each team, the teams that have any of its agents in either policy."""
        for name, other in itertools.permutations(self._changed, 2):
            if may_overlap((tuple(self._patterns[name]),), (tuple(self._patterns[other]),)):
                self._related[name].add(other)

    def is_unchanged(self, rule: Rule) -> bool:
        """Return whether the old policy has this rule of the new one."""
        old, new = self._sides
        return old.every_meaning.issuperset(new.meanings_of([rule]))

    def hosts(self) -> dict[Host, set[str | None]]:
        """Return one host of each kind, with the teams whose rules tell it apart. None stands for the top level."""
        named = [(rule.host, rule.team) for rule in self._rules if isinstance(rule.host, NamePattern)]
        names: dict[str, set[str | None]] = {}
        for pattern, team in named:
            names.setdefault(pattern.name, set()).add(team)
        hosts = dict[Host, set[str | None]](names.items())
        for name, team in ((pattern.name, team) for pattern, team in named if pattern.below):
            stem = "any" if len(name) < _LONGEST_NAME - 10 else "x"
            label = samples.unused(stem, lambda label: f"{label}.{name}" in names)  # noqa: B023
            hosts.setdefault(f"{label}.{name}", set()).add(team)
        endings = {name.rpartition(".")[2] for name in names if name.count(".") < 1 or name.startswith("unlisted.")}
        unlisted = "unlisted." + samples.unused("example", endings.__contains__)
        return hosts | {host: {None} for host in (unlisted, *self.addresses)}

    def agents(self, host: Host, authors: set[str | None]) -> list[AgentKind]:
        """Return the kinds of agent for which this host could differ. Raise `TooIntricate`.

        A team that has no rule about the host, and no mode of its own, is like no team, so its agents are no kind.
        """
        old, new = views = [side.by_team(host) for side in self._sides]
        teams = {name for view in views for name in view if name and (None in authors or name in authors)}
        for side, view in zip(self._sides, views, strict=True):
            if None in authors and isinstance(host, str) and None not in view:
                teams |= side.with_own_mode
        same_top = self._same_settings and self._mean_the_same(old.get(None), new.get(None))
        if same_top:
            teams = {t for t in teams if t in self._changed or not self._mean_the_same(old.get(t), new.get(t))}
        for_everyone = None in authors and not same_top
        if not (teams or for_everyone):
            return []
        related = {other for name in (*teams, *filter(None, [self._team])) for other in self._related[name]}
        patterns = patterns_in(
            rule.agents for view in views for name in (None, *related) for rule in view.get(name, ())
        )
        kinds = list(agent_kinds(patterns.union(*(self._patterns[name] for name in related))))
        if not for_everyone:
            kinds = self._in_teams(kinds, teams)
        return self._in_teams(kinds, {self._team}) if self._team else kinds

    def about(self, host: Host, agent: str | None) -> ProbeSet | None:
        """Return the questions, the plainest first, or None if nothing differs for the agent. Raise `TooIntricate`."""
        old, new = views = [side.view(host, agent) for side in self._sides]
        ports, probes = _ports([*old.own, *new.own], [tier for view in views for tier in view.rules.tiers]), []
        for port in ports:
            (were, before), (are, after) = old.on(port), new.on(port)
            if before != after:
                probes += self._questions(Destination(host, port), agent, [*were, *are])
        return ProbeSet(old.rules.excerpt(agent, ports), new.rules.excerpt(agent, ports), probes) if probes else None

    def _questions(self, destination: Destination, agent: str | None, rules: list[Rule]) -> list[Probe]:
        patterns = [pattern for rule in rules for pattern in rule.requests]
        # A rule's own `requests` may allow git's without naming them.
        patterns += [
            each for rule in rules if isinstance(rule.content, GitRule) for each in rule.content.own_requests()
        ]
        patterns += readable_requests(
            each for rule in rules if isinstance(rule.content, ModelRule) for each in rule.written_requests
        )
        ends = {rule.expires.timestamp() for rule in rules if rule.expires and not rule.expired(self._now)}
        times: list[float | None] = [None, *sorted(ends)]
        calls: list[HttpRequest | None] = [*samples.calls_for(patterns)] if patterns else [None]
        calls += _with_operations(calls, rules) if patterns else ()
        calls += _for_each_registry(rules)
        calls[:0] = _for_packages(calls, rules)
        if any(rule.ignore_case for rule in rules):
            calls += [_in_other_case(call) for call in calls if call]
        if len(times) * len(calls) > _MOST_FOR_A_HOST:
            raise samples.TooIntricate
        return [Probe(destination, agent, call, later) for later, call in itertools.product(times, calls)]

    def _in_teams(self, kinds: list[AgentKind], teams: set[str]) -> list[AgentKind]:
        patterns = {pattern for name in teams for pattern in self._patterns[name]}
        return [kind for kind in kinds if not patterns.isdisjoint(kind.patterns)]

    def _mean_the_same(self, were: list[Rule] | None, are: list[Rule] | None) -> bool:
        old, new = self._sides
        return old.meanings_of(were or []) == new.meanings_of(are or [])


class _View:
    """What one policy says to one agent about one host."""

    def __init__(self, rules: HostRules, host: Host, agent: str | None, effects: dict[int, int]) -> None:
        self.rules, self._effects = rules, effects
        self._tiers = [(tier.by_port, tier.for_agent(agent)) for tier in rules.tiers]
        self._denies = rules.denies.for_agent(agent)
        self._is_turned_away = rules.policy.requires_identity and agent is None
        # Other agents' rules count too: they keep report mode from applying.
        is_unlisted = isinstance(host, str) and not (rules.tiers or rules.denies.rules)
        self._default = is_unlisted and (rules.team or rules.policy).mode is Mode.REPORT, rules.policy.asks_by_default
        self.own = [*(rule for _, own in self._tiers for rule in own), *self._denies]
        """The allows and denies that are for this agent."""

    def on(self, port: int) -> tuple[list[Rule], object]:
        """Return the agent's allows that govern a port, and a signature of the policy's answers there.

        Two policies have the same signature only if they answer alike.
        """
        refusals = self._is_turned_away, [self._effects[id(rule)] for rule in self._denies if rule.fits(port)]
        for governed, own in self._tiers:
            if port in governed:  # Even if only by other agents' rules, which keep wider ones from being tried.
                allows = [rule for rule in own if rule.fits(port)]
                return allows, (refusals, [(self._effects[id(rule)], self._mode_of(rule)) for rule in allows])
        return [], (refusals, self._default)

    def _mode_of(self, rule: Rule) -> Mode | None:
        """Return the mode in which the rule judges content, if it judges any."""
        return (self.rules.team if rule.team and self.rules.team else self.rules.policy).mode if rule.content else None


class _Side:
    """One of the two policies."""

    def __init__(self, policy: Policy, effects: dict[Rule, int]) -> None:
        """`effects` numbers the rules of both policies. Two get one number if they do the same wherever both apply."""
        self._lookup = Lookup(policy)
        self._allows, self._denies = RuleIndex(policy.allows), RuleIndex(policy.denies)
        self.with_own_mode = {name for name, team in policy.teams.items() if team.mode is not policy.mode}
        self._effects: dict[int, int] = {}
        for sign, rules in ((1, policy.allows), (-1, policy.denies)):
            for rule in rules:
                budget = rule.id if rule.limits else ""
                effect = replace(without_prose(rule), id=budget, ports=None, agents=())
                self._effects[id(rule)] = sign * effects.setdefault(effect, len(effects) + 1)
        self.every_meaning = set(self.meanings_of([*policy.allows, *policy.denies]))

    def meanings_of(self, rules: list[Rule]) -> list[object]:
        return [(self._effects[id(rule)], rule.ports, rule.agents) for rule in rules]

    def by_team(self, host: Host) -> dict[str | None, list[Rule]]:
        """Return the rules about a host of each team that has any."""
        forms = (host,) if isinstance(host, str) else address_forms(host)
        found: dict[str | None, list[Rule]] = {}
        public = [self._allows.public] if isinstance(host, str) else []
        for tier in itertools.chain(self._allows.tiers(host), public, *map(self._denies.tiers, forms)):
            for rule in tier:
                found.setdefault(rule.team, []).append(rule)
        return found

    def view(self, host: Host, agent: str | None) -> _View:
        team = self._lookup.policy.team_of(agent)
        return _View(self._lookup.about(host, team.name if team else None), host, agent, self._effects)


def _ports(own: list[Rule], tiers: list[RuleList]) -> list[int]:
    """Return the ports of an agent's own rules, and of the rest one for each set of tiers that govern a port."""
    named = {443, 80, *(port for rule in own for port in rule.ports or ())}
    kinds: dict[tuple[bool, ...], int] = {}
    for port in sorted({port for tier in tiers for port in tier.by_port} - named):
        kinds.setdefault(tuple([port in tier.by_port for tier in tiers]), port)
    free = (port for port in range(65535, 0, -1) if port not in named and not any(port in t.by_port for t in tiers))
    return [443, *sorted({*named, *kinds.values()} - {443, 80}), 80, *itertools.islice(free, 1)]


def _with_operations(calls: list[HttpRequest | None], rules: list[Rule]) -> list[HttpRequest]:
    """Return each kind of operation in each kind of request that could carry it to a content rule."""
    contents = [rule.content for rule in rules if rule.content]
    operations = samples.operations_for(contents)
    carriers = [call for call in calls if call and call.method == "POST"] if operations else []
    if len(carriers) * len(operations) > _MOST_FOR_A_HOST:
        raise samples.TooIntricate
    ids = [each for each in operations if each.kind is OperationKind.STORED_ID]  # A path can name one too.
    reads = [carrying(call, each) for call in calls if call and call.method != "POST" for each in ids]
    return [carrying(call, each) for call in carriers for each in operations if may_carry(call, each)] + reads


def _for_each_registry(rules: list[Rule]) -> list[HttpRequest]:
    """Return a download of each ecosystem in each folder that tells one of a mirror's registries from another."""
    registries = {(each.ecosystem, each.index) for rule in rules if isinstance(each := rule.content, PackagesRule)}
    if len(registries) < 2:
        return []
    roots = [registry_of(*each).root for each in registries]
    folders = sorted({root[: at + 1] for root in roots for at, letter in enumerate(root) if letter == "/"})
    files = sorted({_DOWNLOADS[ecosystem] for ecosystem, _ in registries})
    return [HttpRequest("GET", folder + file) for folder in reversed(folders) for file in files]


def _for_packages(calls: list[HttpRequest | None], rules: list[Rule]) -> list[HttpRequest]:
    """Return each kind of read with a package that a rule lists, and with one that every `packages` rule refuses.

    The first is an example that `explain` can repeat. The second shows whether the rule is enforced or only reports.
    """
    listed = [example_of(rule.content.names[0]) for rule in rules if isinstance(rule.content, PackagesRule)]
    operations = [Operation(OperationKind.PACKAGE, split_version(name)[0]) for name in (*listed[:1], "*") if listed]
    return [carrying(call, each) for each in operations for call in calls if call and call.method == "GET"]


def _in_other_case(call: HttpRequest) -> HttpRequest:
    return replace(call, target=call.target.swapcase())


def _settings(policy: Policy) -> object:
    return policy.mode, policy.asks_by_default, policy.requires_identity


def _entry(policy: Policy, name: str) -> object:
    return (team := policy.teams.get(name)) and (team.agents, team.mode)
