"""Drafting rules from what was refused, or would have been. Sandboxes chose it, so a person has the last word."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

from msgspec import Struct, field

from egressgate.proxy.audit.attempts import Entry
from egressgate.proxy.common.text import plural, some_of
from egressgate.proxy.policy.agents import ANONYMOUS, Subject, parse_agent
from egressgate.proxy.policy.decision import Decision, Reason, Verdict
from egressgate.proxy.policy.destination import Address, Host, Malformed, parse_address
from egressgate.proxy.policy.ecosystems import Ecosystem, normalise, split_version
from egressgate.proxy.policy.packages import PACKAGE_REASONS, Package, PackagesRule
from egressgate.proxy.policy.patterns import Everything, NamePattern, Pattern, parse_network, parse_pattern
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.rules import Rule, RuleIndex
from egressgate.proxy.policy.suggestion import rule_change
from egressgate.proxy.policy.teams import Team
from egressgate.review.draft import Draft, DraftRule, Note, ports_key
from egressgate.review.lint import WHY, owner_of, rented_below, risks_of
from egressgate.review.overlaps import beyond_team

_MOST_KEPT = 1000
_MOST_PACKAGES = 50_000

_MOST_HOSTS = 50_000
_MOST_AGENTS_SHOWN = 5
_LONGEST_LABEL = 40
_MOST_OF_ONE_OWNER = 20
_RISKY_PORTS = {25: "mail", 53: "DNS", 853: "DNS", 1080: "a proxy", 3128: "a proxy", 9050: "a proxy"}
_NOT_FOR_A_NEW_RULE = {
    Reason.EXPLICIT_DENY: "a deny forbids it, and wins over any allow",
    Reason.METADATA_ADDRESS: "it is a metadata address, which no rule can allow. Find out who asked, and why",
    Reason.FORBIDDEN_ADDRESS: "it leads to an address that no rule can allow",
    Reason.EXPIRED: "its rule has expired. Extend that, if it is still needed",
    Reason.WRONG_AGENT: "its rule is for other agents. Widen that rule's `agents`, if these need it",
    Reason.REQUEST_NOT_ALLOWED: "its rule does not allow the request. Widen that rule's `requests`, if it is needed",
    Reason.PRIVATE_ADDRESS: "it resolves to a non-public address. Name that in `resolves_to`, if it is expected",
}
_UNLISTED = (Reason.DEFAULT_DENY, Reason.APPROVAL_REQUIRED)


class RefusedContent:
    def __init__(self, policy: Policy, now: float, team: Team | None = None) -> None:
        self._policy, self._now, self._team = policy, now, team
        self._rules = {rule.id: rule for rule in policy.allows if rule.content or rule.scan}
        self._counts: Counter[tuple[str, str]] = Counter()

    def passes_over(self, entry: Entry) -> bool:
        """Count the attempt if it is about content, and return whether it is not."""
        if entry.reason == Reason.WEBSOCKET_DECLINED:  # Its client went on over plain HTTP, and needs no rule.
            return False
        if entry.reason not in (Reason.CONTENT_NOT_ALLOWED, Reason.SECRET_DETECTED):
            return True
        for key in self._still_refused(entry):
            if key in self._counts or len(self._counts) < _MOST_KEPT:
                self._counts[key] += entry.count
        return False

    def notes(self) -> list[Note]:
        return [Note(f"{what} ({plural(n, 'attempt')})", why) for (what, why), n in self._counts.most_common()]

    def _still_refused(self, entry: Entry) -> Iterator[tuple[str, str]]:
        if (rule := self._rules.get(entry.rule or "")) is None or (destination := entry.destination) is None:
            return
        if entry.secret_kind:
            if rule.scan and entry.secret_kind not in rule.scan.exempt:
                why = f"rule {rule.id} at {rule.source} found it. Find out who sent it, and why"
                yield f"a {entry.secret_kind} for {destination}", why
            return
        for operation in entry.operations if rule.content else ():
            target = f"https://{destination}/{entry.repository or ''}"
            today = self._policy.explain(target, self._now, agent=entry.agent, operation=operation.spelling)
            if today.reason is Reason.CONTENT_NOT_ALLOWED and (by := today.matched) and by.content:
                why = f"rule {by.id} at {by.source} refuses it. {by.content.advice(operation)}"
                beyond = beyond_team(self._team, [by])
                yield f"{operation} on {destination}", why.removesuffix(".") + beyond if beyond else why


class AskedPackages:
    """Drafts `names` for each `packages` rule: to add what it refused, or to narrow one that allows every name."""

    def __init__(self, policy: Policy, team: Team | None = None) -> None:
        self._team = team
        entries: dict[object, Rule] = {}
        rules = (rule for rule in policy.allows if isinstance(rule.content, PackagesRule))
        self._rules = {rule.id: entries.setdefault((rule.source, rule.content), rule) for rule in rules}
        """By id. All the hosts of one entry lead to the rule of its first."""
        self._asked: Counter[tuple[str, str, str]] = Counter()
        self._unheard = 0

    def passes_over(self, entry: Entry) -> bool:
        """Count the attempt if it names a package, and return whether anything else may be said of it."""
        if entry.operation and entry.rule in self._rules:
            for operation in entry.operations:
                key = (entry.rule, operation.name, entry.reason)
                if key in self._asked or len(self._asked) < _MOST_PACKAGES:
                    self._asked[key] += entry.count
                else:
                    self._unheard += entry.count
        return entry.reason not in PACKAGE_REASONS

    def notes(self) -> Iterator[Note]:
        by_rule = defaultdict[Rule, list[tuple[Package, str, int]]](list)
        for (id, text, reason), count in self._asked.most_common():
            rule = self._rules[id]
            assert isinstance(rule.content, PackagesRule)
            name, version = split_version(text)
            with suppress(ValueError):  # What is no name could be a wildcard.
                by_rule[rule].append((Package(normalise(rule.content.ecosystem, name), version), reason, count))
        for rule, asked in by_rule.items():
            yield from self._on_rule(rule, asked)
        if self._unheard:
            why = f"left out, as only {_MOST_PACKAGES:,} packages are kept. Try --agent or --since"
            yield Note(plural(self._unheard, "attempt"), why)

    def _on_rule(self, rule: Rule, asked: list[tuple[Package, str, int]]) -> Iterator[Note]:
        content, place, beyond = rule.content, f"rule {rule.id} at {rule.source}", beyond_team(self._team, [rule])
        assert isinstance(content, PackagesRule)
        is_open, wanted = "*" in content.names, list[Package]()
        malicious = {package.name for package, reason, _ in asked if reason == Reason.PACKAGE_MALICIOUS}
        for package, reason, count in asked:
            what = f"package:{package} ({plural(count, 'attempt')})"
            if reason == Reason.PACKAGE_MALICIOUS:
                yield Note(what, f"an advisory of {place} lists it. Find out who asked for it, and why")
            elif content.denied.has(package.name, package.version):
                if reason == Reason.PACKAGE_NOT_ALLOWED:
                    yield Note(what, f"{place} has it in `deny`")
            elif reason == Reason.PACKAGE_TOO_NEW and content.judge(package, 0):
                why = "it was too new, or had no date. If it cannot wait, add it to `min_age_except`"
                yield Note(what, f"under {place}, {why}{beyond}")
                wanted.append(package)
            elif package.name not in malicious:
                wanted.append(package)
        new = {each.name for each in wanted if is_open or not content.allowed.has(each.name, each.version)}
        if content.ecosystem is Ecosystem.GO and (tried := new & _only_tried(wanted, content.names)):
            new -= tried
            why = "go tries each prefix of a path, and a name covers all below it. List it only if go.sum has it"
            yield from (Note(f"{name}, under {place}", why) for name in sorted(tried))
        if new and is_open:
            why = f"{place} allows every name. To allow only these, give it under `packages`{beyond}"
            yield Note(f"{plural(len(new), 'package')} asked for", why, names=sorted(new))
        elif new:
            why = f"{place} does not list {', '.join(sorted(new))}. With them, its list is this{beyond}"
            yield Note(f"{plural(len(new), 'package')} not in `names`", why, names=sorted({*content.names, *new}))


def _only_tried(asked: list[Package], listed: Iterable[str]) -> set[str]:
    """Return the paths that go may only have tried on its way to a longer one, asking for each at one version."""
    tried = {
        Package(each.name.rsplit("/", cut)[0], version)
        for each in (*asked, *(Package(*split_version(pattern)) for pattern in listed))
        for cut in range(1, each.name.count("/") + 1)
        for version in (None, each.version)
    }
    return {each.name for each in tried} - {each.name for each in asked if each not in tried}


class _Need(Struct):
    agents: Counter[str] = field(default_factory=Counter)
    ports: set[int] = field(default_factory=set)
    addresses: set[str] = field(default_factory=set)
    rules: dict[str, Rule] = field(default_factory=dict)
    """The rules that govern it, by id."""
    port_is_guessed: bool = True
    only_http: bool = True

    def add(self, other: "_Need") -> None:
        self.agents += other.agents
        self.ports |= other.ports
        self.port_is_guessed &= other.port_is_guessed
        self.only_http &= other.only_http

    def __str__(self) -> str:
        names = some_of((name for name, _ in self.agents.most_common()), _MOST_AGENTS_SHOWN)
        guess = "; seen only in DNS, so the port is a guess" * self.port_is_guessed
        return f"{plural(self.agents.total(), 'attempt')} by {names}{guess}"


def learn(
    attempts: Iterable[Entry],
    policy: Policy,
    now: float,
    *,
    wildcards: int | None = None,
    per_agent: bool = False,
    team: Team | None = None,
) -> Draft:
    """With `wildcards`, that many names below one domain, on the same ports, become one rule.

    With `team`, the rules are for that team's file, and the attempts should be those of its agents.
    """
    place = f"add it under `allow` in {team.file}" if team else "`include` this file"
    draft = Draft(f"Drafted from refused traffic. Read each rule, give it a `purpose`, and {place}.")
    content, of_teams = RefusedContent(policy, now, team), RuleIndex(r for r in policy.allows if r.team and not team)
    packages = AskedPackages(policy, team)
    needs, unheard = _gather(filter(content.passes_over, filter(packages.passes_over, attempts)), policy, now)
    draft.asides += (*content.notes(), *packages.notes())
    owners = Counter(owner_of(host) for host, _ in needs if isinstance(host, str))
    safe: dict[Pattern, _Need] = {}
    for (host, reason), need in sorted(needs.items(), key=lambda item: -item[1].agents.total()):
        pattern = parse_pattern(str(host))
        rule = _rule(pattern, need, per_agent)
        if reason == Reason.PRIVATE_ADDRESS:
            draft.asides += _on_private_addresses(host, need, rule, team)
        elif reason in _NOT_FOR_A_NEW_RULE:
            why = _NOT_FOR_A_NEW_RULE[Reason(reason)] + beyond_team(team, need.rules.values())
            draft.asides.append(Note(f"{host} ({need})", why))
        elif doubts := [*_doubts(pattern, need, Counter() if wildcards else owners), *_overruled(of_teams, host, need)]:
            draft.asides.append(Note(f"{host} ({need})", doubts[0], rule))
        else:
            safe[pattern] = need
    for pattern, need in (_with_wildcards(safe, wildcards) if wildcards else safe).items():
        draft.allow.append(DraftRule(_rule(pattern, need, per_agent), str(need)))
    draft.asides += [] if team else _on_teams(policy, safe.values())
    if unheard:
        why = f"left out, as only {_MOST_HOSTS:,} hosts are kept or a flood was recorded as counts"
        draft.asides.append(Note(plural(unheard, "attempt"), f"{why}. Try --agent or --since"))
    return draft


def _overruled(of_teams: RuleIndex, host: Host, need: _Need) -> Iterator[str]:
    for rule in (rule for port in sorted(need.ports) for rule in of_teams.governing(host, port)):
        yield f"a top-level rule would take it from team {rule.team}, whose rule at {rule.source} decides on it today"


def _on_teams(policy: Policy, needs: Iterable[_Need]) -> list[Note]:
    counts = Counter[str]()
    for agent, count in (each for need in needs for each in need.agents.items()):
        if team := policy.team_of(agent):
            counts[team.name] += count
    why = "the rules above are for the top level, where they apply beyond the team. For its own file, use --team"
    return [Note(f"{plural(count, 'attempt')} by team {name}", f"{why} {name}") for name, count in counts.most_common()]


def _on_private_addresses(host: Host, need: _Need, new_rule: dict[str, object], team: Team | None) -> list[Note]:
    """Offer a new rule only for the ports that have none. Elsewhere it would clash with a rule, or bypass it."""
    what, addresses = f"{host} ({need})", sorted(need.addresses)
    grant = _grant_needed(team, addresses if isinstance(host, str) else [str(host)])
    notes = [
        Note(what, advice + (beyond_team(team, [rule]) or grant))
        for rule in need.rules.values()
        if (advice := rule_change(rule, addresses))
    ]
    if ports := sorted(port for port in need.ports if not any(rule.fits(port) for rule in need.rules.values())):
        offered = {key: value for key, value in new_rule.items() if key not in ("port", "ports")} | ports_key(ports)
        if isinstance(host, str):
            why = _NOT_FOR_A_NEW_RULE[Reason.PRIVATE_ADDRESS]
            notes.append(Note(what, why + grant, offered | {"resolves_to": addresses}))
        else:
            notes.append(Note(what, f"it is a non-public address, which needs a rule of its own{grant}", offered))
    return notes


def _grant_needed(team: Team | None, addresses: Iterable[str]) -> str:
    networks = tuple(map(parse_network, addresses))
    advice = team and team.missing_grant(Rule(id="", host=Everything(), ports=None, resolves_to=networks))
    return f". But {advice.removesuffix('.')}" if advice else ""


def _gather(attempts: Iterable[Entry], policy: Policy, now: float) -> tuple[dict[tuple[Host, str], _Need], int]:
    needs: dict[tuple[Host, str], _Need] = {}
    unheard = 0
    for entry in attempts:
        unlisted = entry.why in (*_UNLISTED, Reason.APPROVED) and entry.rule is None
        if not (unlisted or entry.why in _NOT_FOR_A_NEW_RULE):
            continue
        destination, agent = entry.destination, _agent_of(entry)
        addresses = _addresses_of(entry)
        subject = Subject(None if agent == ANONYMOUS else agent)
        today = destination and policy.decide(destination, now, addresses, asker=subject)
        reason = today and _still_refused(entry, today)
        if destination is None or (reason and len(needs) >= _MOST_HOSTS and (destination.host, reason) not in needs):
            unheard += entry.count
        elif reason:
            need = needs.setdefault((destination.host, reason), _Need())
            need.agents[agent] += entry.count
            if entry.event == "decision" and need.port_is_guessed:
                need.ports, need.port_is_guessed = set(), False
            if entry.event == "decision" or need.port_is_guessed:
                need.ports.add(destination.port)
            need.only_http &= entry.method not in (None, "CONNECT")
            need.addresses.update(map(str, addresses))
            if today and today.matched:
                need.rules[today.matched.id] = today.matched
    return needs, unheard


def _agent_of(entry: Entry) -> str:
    try:
        return parse_agent(entry.agent or "")
    except ValueError:
        return ANONYMOUS


def _addresses_of(entry: Entry) -> list[Address]:
    with suppress(Malformed):
        return [parse_address(text) for text in entry.unlisted or (entry.address,) if text]
    return []


def _still_refused(entry: Entry, decision: Decision) -> str | None:
    """Why, given today's decision. What the policy would now let through needs no rule."""
    if decision.matched and decision.verdict is not Verdict.DENY:
        return entry.why if entry.why == Reason.REQUEST_NOT_ALLOWED and decision.matched.requests else None
    if decision.reason in _NOT_FOR_A_NEW_RULE:
        return decision.reason
    return entry.why if entry.why in _NOT_FOR_A_NEW_RULE else Reason.DEFAULT_DENY


def _doubts(pattern: Pattern, need: _Need, owners: Counter[str]) -> Iterator[str]:
    for risk, _ in risks_of(pattern):
        yield f"it {WHY[risk]}"
    if not isinstance(pattern, NamePattern):
        yield "it is a bare address, which says nothing of who is there"
        return
    labels = pattern.name.split(".")
    if max(map(len, labels)) >= _LONGEST_LABEL or owners[owner_of(pattern.name)] > _MOST_OF_ONE_OWNER:
        yield "it is very long, or one of very many, so the name itself may be carrying data out"
    if any(label.startswith("xn--") for label in labels):
        yield "it is an international name, which may be made to look like another"
    for port in sorted(need.ports & _RISKY_PORTS.keys()):
        yield f"port {port} is for {_RISKY_PORTS[port]}, which forwards to anyone"


def _with_wildcards(needs: dict[Pattern, _Need], least: int) -> dict[Pattern, _Need]:
    families: defaultdict[tuple[str, frozenset[int]], list[Pattern]] = defaultdict(list)
    for pattern, need in needs.items():
        families[str(pattern).partition(".")[2], frozenset(need.ports)].append(pattern)
    merged = dict(needs)
    for (parent, _), members in families.items():
        wildcard = NamePattern(parent, itself=False, below=True)
        is_safe = "." in parent and not rented_below(parent) and not any(risks_of(wildcard))
        if len(members) >= least and is_safe and wildcard not in merged:
            merged[wildcard] = _Need()
            for member in members:
                merged[wildcard].add(merged.pop(member))
    return merged


def _rule(pattern: Pattern, need: _Need, per_agent: bool) -> dict[str, object]:
    rule = {"host": str(pattern), **ports_key(sorted(need.ports))}
    if need.only_http and not need.ports <= {80, 443}:
        rule["protocol"] = "web"
    if per_agent and ANONYMOUS not in need.agents:
        rule["agents"] = sorted(need.agents)
    return rule
