"""What loads, but is probably not what its author wants."""

from collections.abc import Iterator
from contextlib import suppress
from enum import StrEnum, auto
from itertools import filterfalse

from msgspec import Struct

from egressgate.proxy.policy import agents, request_rules
from egressgate.proxy.policy.addresses import AddressKind, classify
from egressgate.proxy.policy.content_rules import OPEN_WEB
from egressgate.proxy.policy.decision import Reason
from egressgate.proxy.policy.destination import Host
from egressgate.proxy.policy.examples import example_of
from egressgate.proxy.policy.load.problems import Problem, quoted
from egressgate.proxy.policy.operations import Operation, OperationKind
from egressgate.proxy.policy.patterns import NamePattern, Pattern, RangePattern, covers
from egressgate.proxy.policy.policy import Mode, Policy
from egressgate.proxy.policy.rules import Rule
from egressgate.proxy.policy.stripping import Stripper
from egressgate.proxy.review import samples
from egressgate.proxy.review.risks import WHY, Risk, rented_below, risks_of

_SOON = 14 * 86400
_WIDEST = {4: 16, 6: 48}
_WIDEST_PUBLIC = {4: 24, 6: 48}


class Code(StrEnum):
    RENTABLE_WILDCARD = auto()
    WIDE_RANGE = auto()
    DEAD_RULE = auto()
    MISSING_PURPOSE = auto()
    EXPIRES_SOON = auto()
    EXPIRED = auto()
    REPORT_MODE = auto()
    EMPTY_TEST = auto()
    UNKNOWN_ACCEPT = auto()
    UNUSED_KEEP = auto()
    AGENT_CASE = auto()
    CONTENT_BYPASS = auto()
    REPORTED_CONTENT = auto()
    OPEN_WEB = auto()


CODES: tuple[str, ...] = (*Code, *Risk)


class Finding(Struct, frozen=True):
    code: str
    problem: Problem


type Remarks = Iterator[tuple[str, str]]


def lint(policy: Policy, file: str, now: float) -> Iterator[Finding]:
    if policy.mode is Mode.REPORT:
        message = "Report mode lets through every name that no rule mentions. Remove `mode` to enforce."
        yield Finding(Code.REPORT_MODE, Problem(file, None, message))
    for rule in policy.allows:
        yield from _findings(rule, *_reach(policy, rule), *_death(policy, rule), *_upkeep(rule, now), *_spelling(rule))
        yield from _findings(rule, *_content(policy, rule))
    for rule in policy.denies:
        yield from _findings(rule, *_spelling(rule))
    for test in policy.tests:
        if policy.explain(test.target, now, agent=test.agent).reason is Reason.IDENTITY_REQUIRED:
            message = "this test is refused for want of an identity, whatever the rules say. Give it an `agent`."
            yield Finding(Code.EMPTY_TEST, Problem.at(test.source, message))


def _findings(rule: Rule, *remarks: tuple[str, str]) -> Iterator[Finding]:
    return (Finding(code, Problem.at(rule.source, message)) for code, message in remarks if code not in rule.accept)


def _reach(policy: Policy, rule: Rule) -> Remarks:
    host = rule.host
    if isinstance(host, NamePattern) and host.below and (suffix := rented_below(host.name)):
        yield Code.RENTABLE_WILDCARD, f"anyone can get a name under {suffix}, and {host} covers it. List exact hosts."
    risks = {risk: listed for risk, listed in risks_of(host) if not _denies_of(policy, rule, listed)}
    for risk, listed in risks.items():
        if not rule.requests:
            yield risk, f"{listed} {WHY[risk]}. Narrow the rule with `requests`, or deny that host."
    ranges = [(network, _WIDEST) for network in rule.resolves_to]
    if isinstance(host, RangePattern):
        ranges.append((host.network, _WIDEST_PUBLIC if classify(host.network[0]) is AddressKind.PUBLIC else _WIDEST))
    for network, widest in ranges:
        if network.prefixlen < widest[network.version]:
            yield (
                Code.WIDE_RANGE,
                f"{network} is wider than a /{widest[network.version]}. Name the part that is needed.",
            )


def _content(policy: Policy, rule: Rule) -> Remarks:
    if policy.mode is Mode.REPORT and (rule.content or rule.scan) and not rule.credential:
        yield Code.REPORTED_CONTENT, f"in report mode, what rule {rule.id} refuses in a request's content still passes."
    if not rule.content:
        return
    if rule.content.allows(Operation(OperationKind.HOSTED_TOOL, OPEN_WEB)):
        yield Code.OPEN_WEB, f"`hosted_tools` covers {OPEN_WEB}, so the provider may fetch any URL. List the tools."
    twins = (
        twin for _, host in _parts(rule.host) for tier in policy.rules_about(host)[0] if rule in tier for twin in tier
    )
    if twin := next((twin for twin in twins if _goes_round(twin, rule)), None):
        message = f"rule {twin.id} at {twin.source} also allows these requests, and does not read them"
        yield (
            Code.CONTENT_BYPASS,
            f"{message}, so another spelling of a path gets round `{rule.content.key}`. Narrow it.",
        )


def _goes_round(twin: Rule, rule: Rule) -> bool:
    if twin.content or twin.approval or not any(map(twin.fits, rule.ports or ())):
        return False
    posts = (example_of(each.path) for each in rule.requests if not each.methods or "POST" in each.methods)
    paths = [tuple(path.split("/")[1:]) for path in posts]
    is_covered = any(pattern.covers("POST", path) for pattern in twin.requests for path in paths)
    return is_covered and agents.may_overlap(twin.agents, rule.agents)


def _death(policy: Policy, rule: Rule) -> Remarks:
    ends = (rule.host.network[0], rule.host.network[-1]) if isinstance(rule.host, RangePattern) else ()
    if denies := _denies_of(policy, rule, rule.host):
        yield Code.DEAD_RULE, f"the deny at {denies[0].source} refuses all that this rule allows. Remove one of them."
    elif ends and all(classify(end) is AddressKind.METADATA for end in ends):
        yield Code.DEAD_RULE, "link-local and metadata addresses are never dialled. Remove this rule."
    elif twins := _twins_before(policy, rule):
        message = f"rule {twins[0].id} at {twins[0].source} comes first and fits all that this one does"
        yield Code.DEAD_RULE, f"{message}, so only a token narrowed to this one uses it. Move it up, or remove it."


def _upkeep(rule: Rule, now: float) -> Remarks:
    if not rule.purpose:
        yield Code.MISSING_PURPOSE, f"rule {rule.id} does not say why it exists. Give it a `purpose`."
    if rule.expired(now):
        yield Code.EXPIRED, f"rule {rule.id} ended at {rule.expires:%Y-%m-%d %H:%M} UTC. Remove it, or extend it."
    elif rule.expired(now + _SOON):
        yield Code.EXPIRES_SOON, f"rule {rule.id} ends at {rule.expires:%Y-%m-%d %H:%M} UTC. Extend it, or let it go."


def _spelling(rule: Rule) -> Remarks:
    for patterns in rule.agents:
        for pattern in patterns:
            if pattern.lower() not in patterns:
                problem = f"case counts in `agents`, so {quoted(pattern)} does not cover {quoted(pattern.lower())}"
                yield Code.AGENT_CASE, f"{problem}. Write it as the agents' names are written, or list both."
    for credential in rule.credentials:
        for name in filterfalse(Stripper(*rule.credentials).would_remove, credential.keep):
            yield Code.UNUSED_KEEP, f"`keep` names {quoted(name)}, which is never removed. Check its spelling."
    for code in sorted(set(rule.accept) - set(CODES)):
        yield Code.UNKNOWN_ACCEPT, f"`accept` names no warning {quoted(code)}. The codes are {', '.join(CODES)}."


def _denies_of(policy: Policy, rule: Rule, host: Pattern) -> list[Rule]:
    """The denies that between them refuse this host wherever the rule would allow it; or none."""
    found = []
    for part, example in _parts(host):
        denies = [deny for deny in policy.rules_about(example)[1] if covers(deny.host, part)]
        if not _between_them(denies, rule):
            return []
        found += denies
    return found


def _twins_before(policy: Policy, rule: Rule) -> list[Rule]:
    found = []
    for _, example in _parts(rule.host):
        tier = next((tier for tier in policy.rules_about(example)[0] if rule in tier), [rule])
        earlier = [twin for twin in tier[: tier.index(rule)] if _outlives(twin, rule)]
        if not _between_them(earlier, rule):
            return []
        found += earlier
    return found


def _outlives(twin: Rule, rule: Rule) -> bool:
    return twin.expires is None or (rule.expires is not None and twin.expires >= rule.expires)


def _between_them(others: list[Rule], rule: Rule) -> bool:
    """Whether each port, agent and request that fits the rule fits one of the others."""
    with suppress(samples.TooIntricate):
        every = [rule, *others]
        requests = samples.calls_for(p for each in every for p in each.requests) if others else []
        return bool(others) and all(
            any(_fits(other, port, agent, call) for other in others)
            for port in rule.ports or ()
            for agent in samples.agents_for(each.agents for each in every)
            for call in requests
            if _fits(rule, port, agent, call)
        )
    return False


def _fits(rule: Rule, port: int, agent: str | None, call: request_rules.HttpRequest) -> bool:
    with suppress(request_rules.Ambiguous):
        is_for_it = rule.fits(port) and agents.includes(rule.agents, agent)
        return is_for_it and (not rule.requests or request_rules.allows(rule.requests, call.readings()))
    return False


def _parts(host: Pattern) -> Iterator[tuple[Pattern, Host]]:
    """A pattern's name and what is below it are decided apart. Each comes with a host that it matches."""
    if isinstance(host, RangePattern):
        yield host, host.network[0]
    elif isinstance(host, NamePattern):
        if host.itself:
            yield NamePattern(host.name, itself=True, below=False), host.name
        if host.below:
            yield NamePattern(host.name, itself=False, below=True), f"*.{host.name}"
