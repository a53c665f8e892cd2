"""The policy and its decision. A deny always wins, the most specific allow applies, and the rest is refused.

The top-level allows decide first. Only a destination that none of them governs goes to the agent's team.
"""

import hashlib
import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial

from msgspec.structs import asdict, replace

from egressgate.proxy.common.text import plural, printable
from egressgate.proxy.policy import agents
from egressgate.proxy.policy.addresses import address_forms
from egressgate.proxy.policy.agents import NOBODY, Subject
from egressgate.proxy.policy.choice import choose, judge_operations
from egressgate.proxy.policy.content_rules import GitRule, ModelRule
from egressgate.proxy.policy.decision import MUST_ASK, SEND_A_TOKEN, Decision, Reason, Verdict
from egressgate.proxy.policy.destination import (
    Address,
    Destination,
    Host,
    parse_address,
    parse_target,
)
from egressgate.proxy.policy.examples import Expectation, Failure, FindAdvisory, Question
from egressgate.proxy.policy.operations import Operation, OperationKind, summarise
from egressgate.proxy.policy.packages import PackagesRule, judge_packages
from egressgate.proxy.policy.patterns import NamePattern
from egressgate.proxy.policy.request_rules import HttpRequest
from egressgate.proxy.policy.restrictions import is_among
from egressgate.proxy.policy.rule_set import DIGEST_ENCODER, RuleSet
from egressgate.proxy.policy.rules import Rule
from egressgate.proxy.policy.suggestion import USE_HTTPS, how_to_allow
from egressgate.proxy.policy.taints import Taint, why_closed
from egressgate.proxy.policy.teams import Team
from egressgate.proxy.policy.terms import Mode
from egressgate.proxy.policy.vetting import OFFLINE, NetworkContext, vet

_TAINT_NEEDS_IDENTITY = "A rule with `taint` needs every client to have a token. Remove `identity: optional`."
_NOT_ITS_HOST = "This token is only for some hosts, and this is not one. Issue one with that --only-host."
_NOT_ITS_TOOL = "This token is only for some hosts, and that hosted tool could reach others."
_REMEMBERED_AGENTS = 16384
_NOT_IN_DIGEST = {"file": "", "source": "", "allows": (), "denies": (), "tests": (), "problems": ()}


class _View:
    """The rules that can concern one agent: the top-level ones, and then its team's. No other team's ever do."""

    __slots__ = ("_sets", "agent", "allows", "denies", "public", "team")

    def __init__(self, agent: str | None, allows: RuleSet, denies: RuleSet, team: Team | None) -> None:
        self.agent, self.team = agent, team
        self._sets = [rules for rules in (allows, team and team.allows) if rules]
        self.allows = [rules.by_host for rules in self._sets]
        self.public = [index.public for index in self.allows if index.public]
        self.denies = [rules.by_host for rules in (denies, team and team.denies) if rules]

    def governing(self, host: Host, port: int) -> list[Rule]:
        for index in self.allows:
            if rules := index.governing(host, port):
                return rules
        for tier in self.tiers(host) if self.public else ():
            if rules := [rule for rule in tier if rule.fits(port)]:
                return rules
        return []

    def tiers(self, host: Host) -> list[list[Rule]]:
        """A name that any allow covers, on whatever port and for whichever agents, is never left to a public rule."""
        named = [tier for index in self.allows for tier in index.tiers(host)]
        return self.public if isinstance(host, str) and not named else named

    def tolerant(self) -> Iterator[Rule]:
        return (rule for rules in self._sets for rule in rules.tolerant if rule.is_for(self.agent))

    def untolerated(self, rule: Rule | None, taints: Iterable[Taint]) -> tuple[Taint, ...]:
        """Whatever a team's rule says, it tolerates only what the team gave itself, or was granted."""
        tolerated, team = rule.tolerated if rule else (), self.team if rule and rule.team else None
        return tuple(
            taint
            for taint in taints
            if taint.name not in tolerated or (team and taint.team != team.name and taint.name not in team.tolerates)
        )

    def deny_of(self, forms: Sequence[Host], port: int) -> Rule | None:
        for index in self.denies:
            for form in forms:
                for tier in index.tiers(form):
                    for rule in tier:
                        if rule.fits(port) and rule.is_for(self.agent):
                            return rule
        return None

    def vet(self, decision: Decision, to: Destination, addresses: Sequence[Address], site: NetworkContext) -> Decision:
        for address in addresses if self.denies else ():
            if deny := self.deny_of(address_forms(address), to.port):
                return _denied(to, deny, address)
        return vet(decision, addresses, to.port, site)

    def mentions(self, host: Host) -> bool:
        return bool(self.tiers(host)) or any(index.tiers(host) for index in self.denies)


class Policy:
    """A loaded `egress.yaml` with its includes and its teams. It never changes; a reload makes another."""

    def __init__(
        self,
        allows: Iterable[Rule],
        denies: Iterable[Rule],
        mode: Mode = Mode.ENFORCE,
        *,
        asks_by_default: bool = False,
        asks_when_tainted: bool = False,
        requires_identity: bool | None = None,
        tests: Iterable[Expectation] = (),
        teams: Iterable[Team] = (),
    ) -> None:
        """`allows`, `denies` and `tests` are the top-level ones. The attributes of those names add the teams'.

        If `requires_identity` is None, a token is required wherever an agent could escape a deny or a taint without.
        """
        self._allows, self._denies = RuleSet.of(allows), RuleSet.of(denies)
        self.top_level_tests = tuple(tests)
        self.teams = {team.name: team for team in teams}
        self.mode = mode
        self.asks_by_default = asks_by_default
        self.asks_when_tainted = asks_when_tainted
        self.gives_taints = any(rule.taint for rules in self._allow_sets for rule in rules.tolerant)
        self._written_identity = requires_identity
        self._identity_implied_by = self._what_implies_identity() if requires_identity is None else None
        self.requires_identity = bool(requires_identity or self._identity_implied_by)
        self._views: dict[str | None, _View] = {}
        for rules in (*self._allow_sets, *self._deny_sets):
            _ = rules.by_host  # No client should wait for this.

    def __str__(self) -> str:
        rules = f"{plural(len(self.allows), 'allow rule')}, {plural(len(self.denies), 'deny rule')}"
        teams = f", {plural(len(self.teams), 'team')}" if self.teams else ""
        identity = f", identity required by {self._identity_implied_by}" if self._identity_implied_by else ""
        return f"{rules}{teams}{identity}, mode {self.mode}, digest {self.digest}"

    @cached_property
    def allows(self) -> tuple[Rule, ...]:
        return tuple(itertools.chain(*self._allow_sets))

    @cached_property
    def denies(self) -> tuple[Rule, ...]:
        return tuple(itertools.chain(*self._deny_sets))

    @cached_property
    def tests(self) -> tuple[Expectation, ...]:
        return tuple(itertools.chain(self.top_level_tests, *(team.tests for team in self.teams.values())))

    @cached_property
    def digest(self) -> str:
        """A hash of the policy's meaning. Comments, layout and spelling do not change it."""
        return self._digest()

    @cached_property
    def forwards(self) -> dict[int, Destination]:
        """The destination of each `listen` port."""
        return {rule.listen: to for rule in self._allows if rule.listen and (to := rule.only_destination)}

    @property
    def identity(self) -> str:
        return "required" if self.requires_identity else "optional"

    def prepared(self) -> "Policy":
        """Derive now what would otherwise be derived on first use, while traffic waits."""
        self._allows.prepare()
        _ = self.allows, self.denies, self.digest, self.forwards
        return self

    def to_dict(self) -> dict[str, str | int]:
        rules = {"allows": len(self.allows), "denies": len(self.denies)}
        return {"digest": self.digest, "mode": self.mode, "identity": self.identity, **rules}

    def with_teams(self, teams: Iterable[Team]) -> "Policy":
        """Return a policy with the same top-level rules, and these teams."""
        return Policy(
            self._allows,
            self._denies,
            self.mode,
            asks_by_default=self.asks_by_default,
            asks_when_tainted=self.asks_when_tainted,
            requires_identity=self._written_identity,
            tests=self.top_level_tests,
            teams=teams,
        )

    def team(self, name: str) -> Team:
        """Return the team of this name, or raise a `ValueError` that lists those there are."""
        if name not in self.teams:
            known = f"its teams are {', '.join(self.teams)}" if self.teams else "it has no `teams`"
            raise ValueError(f"the policy has no team named {printable(name)}: {known}")
        return self.teams[name]

    def team_of(self, agent: str | None) -> Team | None:
        return self._view(agent).team

    def taints_for(self, agent: str | None) -> list[Taint]:
        """Return each taint that an agent can get by using a rule."""
        given = (Taint(rule.taint, rule.team) for rule in self._view(agent).tolerant() if rule.taint)
        return list(dict.fromkeys(given))

    def untolerated(self, rule: Rule, subject: Subject) -> tuple[Taint, ...]:
        return self._view(subject.agent).untolerated(rule, subject.taints)

    def subject(self, agent: str | None, taints: Iterable[str] = ()) -> Subject:
        """Return whom a question is about. A taint that only the agent's team gives is taken to be that team's."""
        names = [taints] if isinstance(taints, str) else list(taints)
        givers = {taint.name: taint for taint in reversed(self.taints_for(agent))} if names else {}
        held = tuple(givers.get(name, Taint(name)) for name in names)
        return Subject(None if agent == agents.ANONYMOUS else agent, taints=held)

    def decide(
        self,
        destination: Destination,
        now: float,
        addresses: Sequence[Address] = (),
        site: NetworkContext = OFFLINE,
        *,
        asker: Subject = NOBODY,
        call: HttpRequest | None = None,
    ) -> Decision:
        """Judge a destination at the Unix time `now`, and the addresses that its name resolved to, if given.

        `site` is what the proxy knows of its own network, `asker` is the client, and `call` is the HTTP request.
        Without a request this is a tunnel, which a rule with `requests` lets in so that each request can be judged.
        """
        host, port, agent = destination.host, destination.port, asker.agent
        if self.requires_identity and agent is None:
            return Decision.refusal(Reason.IDENTITY_REQUIRED, self._why_identity(), destination)
        view = self._view(agent)
        if not isinstance(host, str):
            addresses = (host,)
        elif view.denies and (deny := view.deny_of((host,), port)):
            return _denied(destination, deny)
        if asker.hosts is not None and not is_among(destination, asker.hosts):
            return Decision.refusal(Reason.OUT_OF_SCOPE, _NOT_ITS_HOST, destination)
        rules = view.governing(host, port)
        decision = choose(rules, destination, now, asker, call) if rules else self._by_default(destination, asker)
        if asker.taints and decision.verdict is not Verdict.DENY and view.untolerated(decision.matched, asker.taints):
            tolerant = [rule for rule in rules if not view.untolerated(rule, asker.taints)]
            other = choose(tolerant, destination, now, asker, call) if tolerant else None
            decision = other if other and other.verdict is not Verdict.DENY else self._closed_by_taints(decision, asker)
        if view.team:
            decision = view.team.overrule(decision, destination)
            if not self.requires_identity and decision.matched and decision.matched.taint:
                return decision.overruled(Reason.TEAM_NOT_LOADED, _TAINT_NEEDS_IDENTITY)
        if call and call.operations and decision.verdict is not Verdict.DENY:
            decision = self._judge_content(decision, call.operations, now, asker)
        return view.vet(decision, destination, addresses, site) if addresses else decision

    def vet(
        self,
        decision: Decision,
        destination: Destination,
        addresses: Sequence[Address],
        site: NetworkContext,
        agent: str | None,
    ) -> Decision:
        """Take the last step of `decide`, for a name that was judged without its addresses."""
        return self._view(agent).vet(decision, destination, addresses, site)

    def reports(self, decision: Decision, subject: Subject) -> bool:
        """Return whether content that the rule refuses is only reported. No secret of the proxy's is lent to it."""
        rule, team = decision.matched, self.team_of(subject.agent)
        mode = team.mode if team and rule and rule.team else self.mode
        is_narrowed = subject.rules is not None or subject.hosts is not None or subject.taints
        return mode is Mode.REPORT and not is_narrowed and not (rule and rule.credential)

    def explain(
        self,
        target: str,
        now: float,
        addresses: Iterable[str] = (),
        site: NetworkContext = OFFLINE,
        *,
        agent: str | None = None,
        method: str | None = None,
        operation: str | None = None,
        taints: Iterable[str] = (),
        find_advisory: FindAdvisory | None = None,
    ) -> Decision:
        """Decide on a URL or `host:port` as a person gives it. Raises `Malformed` for `addresses` or `operation`.

        An `operation`, such as push:refs/heads/main, is judged at the URL's path. With no path, the answer is the most
        open one of all the paths that the host's rules allow. A package is taken to be old enough unless its operation
        gives an age, and to be in no advisory unless `find_advisory` finds one.
        """
        resolved, subject = [parse_address(address) for address in addresses], self.subject(agent, taints)
        question = Question(target, method, operation, now, find_advisory)
        return question.answer(
            governing=partial(self.governing, agent=subject.agent),
            decide=lambda to, call: self.decide(to, now, asker=subject, call=call),
            decide_and_vet=lambda to, call: self.decide(to, now, resolved, site, asker=subject, call=call),
        )

    def failures(self, now: float, tests: Iterable[Expectation] | None = None) -> Iterator[Failure]:
        """Run these tests, or else all of the policy's own, and yield those that fail."""
        for test in self.tests if tests is None else tests:
            decision = self.explain(
                test.target,
                now,
                test.addresses,
                agent=test.agent,
                method=test.method,
                operation=test.operation,
                taints=test.taints,
            )
            if decision.verdict.openness != test.verdict.openness:
                yield Failure(test, decision)

    def rules_about(self, host: Host, agent: str | None = None) -> tuple[list[list[Rule]], list[Rule]]:
        """Return the allows that match a host, in groups in the order in which they are tried, and the denies that do.

        These are the top-level rules, and those of the agent's team.
        """
        forms, view = (host,) if isinstance(host, str) else address_forms(host), self._view(agent)
        denies = [rule for index in view.denies for form in forms for tier in index.tiers(form) for rule in tier]
        return view.tiers(host), denies

    def governing(self, destination: Destination, agent: str | None = None) -> list[Rule]:
        """Return the allows that decide on a destination. The agent's team has a say only if no top-level one does."""
        return self._view(agent).governing(destination.host, destination.port)

    def next_expiry(self, now: float) -> float:
        later = (rules.expiries[bisect_right(rules.expiries, now) :] for rules in self._allow_sets)
        return min((moments[0] for moments in later if moments), default=float("inf"))

    @property
    def _allow_sets(self) -> list[RuleSet]:
        return [self._allows, *(team.allows for team in self.teams.values())]

    @property
    def _deny_sets(self) -> list[RuleSet]:
        return [self._denies, *(team.denies for team in self.teams.values())]

    def _what_implies_identity(self) -> str | None:
        if self.teams:
            return "`teams`"
        if self.gives_taints:
            return "a rule with `taint`"
        return "a deny with `agents`" if any(rule.agents for rule in self._denies) else None

    def _why_identity(self) -> str:
        if self._identity_implied_by is None:
            return f"This proxy needs an identity. {SEND_A_TOKEN}"
        cause = f"its policy has {self._identity_implied_by}"
        cause += "" if self.gives_taints else " and does not say `identity: optional`"
        return f"This proxy needs an identity, because {cause}. {SEND_A_TOKEN}"

    def _view(self, agent: str | None) -> _View:
        if (view := self._views.get(agent)) is None:
            if len(self._views) >= _REMEMBERED_AGENTS:
                self._views = {}
            team = next((team for team in self.teams.values() if team.has(agent)), None)
            view = self._views[agent] = _View(agent, self._allows, self._denies, team)
        return view

    def _closed_by_taints(self, decision: Decision, subject: Subject) -> Decision:
        """Overrule what would pass but for the agent's taints. If its rule tolerates them, the content is at fault."""
        view = self._view(subject.agent)
        taints = view.untolerated(decision.matched, subject.taints) or subject.taints
        still_open = (rule for rule in view.tolerant() if not view.untolerated(rule, subject.taints))
        detail = why_closed(subject.agent, taints, (str(rule.host) for rule in still_open))
        verdict, detail = (Verdict.ASK, f"{detail} {MUST_ASK}") if self.asks_when_tainted else (Verdict.DENY, detail)
        return replace(decision, verdict=verdict, reason=Reason.TAINTED, detail=detail, taints=taints)

    def _judge_content(self, head: Decision, operations: Sequence[Operation], now: float, subject: Subject) -> Decision:
        content, reports = head.matched and head.matched.content, self.reports(head, subject)
        if isinstance(content, PackagesRule):
            return judge_packages(head, operations, now, reports=reports)
        reaches = partial(self._provider_may_fetch, now=now, subject=subject)
        decision = judge_operations(head, operations, reaches, reports=reports)
        if not isinstance(content, ModelRule) or not (subject.taints or subject.hosts is not None):
            return decision
        if decision.verdict is not Verdict.DENY:
            if (tool := next(filter(content.reaches_out, operations), None)) is None:
                return decision
            decision = replace(decision, operation=summarise([tool]))
            if subject.hosts is not None:
                return decision.overruled(Reason.OUT_OF_SCOPE, _NOT_ITS_TOOL)
        elif not subject.taints or not self._judge_content(head, operations, now, replace(subject, taints=())).passes:
            return decision
        return self._closed_by_taints(decision, subject)

    def _provider_may_fetch(self, operation: Operation, now: float, subject: Subject) -> bool:
        """Return whether the agent could itself fetch all that a provider would for this URL or domain."""

        def is_open(destination: Destination, request: HttpRequest | None) -> bool:
            decision = self.decide(destination, now, asker=subject, call=request)
            rule = decision.matched
            # Nobody sees the provider's request, so a rule that would have to read it, or to taint, allows nothing.
            return decision.passes and not (rule and (rule.content or rule.taint or (rule.requests and not request)))

        if operation.kind is OperationKind.URL:
            return is_open(parse_target(operation.name), HttpRequest("GET", operation.path))
        names = itertools.chain([operation.name], self._names_below(operation.name))
        return all(is_open(Destination(host, 443), None) for name in names for host in (name, f"*.{name}"))

    def _names_below(self, domain: str) -> Iterator[str]:
        """Yield the names below a domain that a rule mentions. Any other is judged as an unlisted name below one is."""
        names, ending = self._names_backwards, f".{domain}"[::-1]
        for at in range(bisect_left(names, ending), bisect_left(names, f"{ending}~")):
            yield names[at][::-1]

    @cached_property
    def _names_backwards(self) -> list[str]:
        hosts = (rule.host for rule in (*self.allows, *self.denies))
        return sorted({host.name[::-1] for host in hosts if isinstance(host, NamePattern)})

    def _by_default(self, destination: Destination, subject: Subject) -> Decision:
        view, host = self._view(subject.agent), destination.host
        team, mode = view.team, view.team.mode if view.team else self.mode
        refusal = Decision.refusal(Reason.DEFAULT_DENY, _why_no_rule(view, destination), destination)
        if team:
            refusal = replace(refusal, team_owner=team.owner)
        if subject.rules is not None:  # A token that is narrowed to some rules gets nothing by default.
            return replace(refusal, detail=f"{refusal.detail} This token would also need that rule: see --rule.")
        if mode is Mode.REPORT and isinstance(host, str) and not view.mentions(host):
            return replace(refusal, verdict=Verdict.WOULD_DENY)
        if self.asks_by_default:
            return replace(refusal, verdict=Verdict.ASK, reason=Reason.APPROVAL_REQUIRED, detail=MUST_ASK)
        return refusal

    def _digest(self) -> str:
        """Only a written `identity: required` counts, so that a file keeps the digest that earlier releases gave it."""
        digest = hashlib.sha256(
            self.mode.encode() + b" ask" * self.asks_by_default + b" identity" * bool(self._written_identity)
        )
        digest.update(b" ask when tainted" * self.asks_when_tainted)
        for sets in (self._allow_sets, self._deny_sets):
            digest.update(b"\n")
            for rules in sets:
                digest.update(rules.meaning)
        for team in self.teams.values():
            entry = asdict(team) | _NOT_IN_DIGEST
            del entry["is_suspended"], entry["unbound_secrets"]
            for newer in ("advisories", "tolerates"):
                if not entry[newer]:
                    del entry[newer]
            digest.update(DIGEST_ENCODER.encode(entry) + b" suspended" * team.is_suspended)
        return digest.hexdigest()[:16]


def _why_no_rule(view: _View, destination: Destination) -> str:
    rules = [rule for tier in view.tiers(destination.host) for rule in tier]
    if destination.port == 22 and any(isinstance(rule.content, GitRule) for rule in rules):
        return USE_HTTPS
    fix = how_to_allow(str(destination.host), destination.port, view.team.name if view.team else None)
    if rules:
        return f"Rule {rules[0].id} allows this host, but not on port {destination.port}. {fix}"
    for index in view.allows:
        if rule := index.wildcard_under(destination.host):
            return f"Rule {rule.id} covers the names below {destination.host}, but not that name itself. {fix}"
    return f"No rule allows it. {fix}"


def _denied(destination: Destination, deny: Rule, address: Address | None = None) -> Decision:
    what = "it" if address is None else f"the address {address}"
    detail = f"Rule {deny.id} under `deny_explicit` forbids {what}, and a deny wins over every allow."
    refusal = Decision.refusal(Reason.EXPLICIT_DENY, detail, destination)
    return replace(refusal, matched=deny, address=None if address is None else str(address))
