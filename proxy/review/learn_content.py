"""What `learn` says of content. A second rule cannot change a list, so these are notes on the rule to change."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

from egressgate.proxy.audit.attempts import Entry
from egressgate.proxy.common.text import plural
from egressgate.proxy.policy.decision import Reason
from egressgate.proxy.policy.ecosystems import Ecosystem, normalise, split_version
from egressgate.proxy.policy.packages import PACKAGE_REASONS, Package, PackagesRule
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.rules import Rule
from egressgate.proxy.policy.teams import Team
from egressgate.proxy.review.draft import Note
from egressgate.proxy.review.obstacles import beyond_team

_MOST_KEPT = 1000
_MOST_PACKAGES = 50_000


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
