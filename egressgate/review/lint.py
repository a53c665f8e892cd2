"""What loads, but is probably not what its author wants."""

import re
from collections.abc import Iterable, Iterator
from enum import StrEnum, auto
from functools import cache
from itertools import filterfalse
from pathlib import Path

import publicsuffixlist
from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.policy.addresses import AddressKind, classify, is_public
from egressgate.proxy.policy.agents import may_overlap
from egressgate.proxy.policy.content_rules import OPEN_WEB, ModelRule
from egressgate.proxy.policy.decision import Reason
from egressgate.proxy.policy.destination import Malformed, parse_host
from egressgate.proxy.policy.diff.agent_kinds import spell
from egressgate.proxy.policy.examples import example_of
from egressgate.proxy.policy.load.problems import Problem, quoted
from egressgate.proxy.policy.operations import Operation, OperationKind
from egressgate.proxy.policy.packages import PackagesRule
from egressgate.proxy.policy.patterns import (
    Everything,
    NamePattern,
    Pattern,
    RangePattern,
    covers,
    overlap,
    parse_pattern,
)
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.rules import Rule, default_id
from egressgate.proxy.policy.stripping import Stripper
from egressgate.proxy.policy.terms import Mode
from egressgate.review.overlaps import LostHost, Overlaps, is_for_nobody, top_level_obstacle, whom_to_ask

_SOON = 14 * 86400
_WIDEST = {4: 16, 6: 48}
_WIDEST_PUBLIC = {4: 24, 6: 48}


class Risk(StrEnum):
    SHARED_STORAGE = auto()
    PASTE_SITE = auto()
    TUNNEL_SERVICE = auto()
    DNS_OVER_HTTPS = auto()


WHY = {
    Risk.SHARED_STORAGE: "is shared storage, where a sandbox can upload to anyone's account",
    Risk.PASTE_SITE: "takes pastes, files or webhooks from anyone, for anyone to read",
    Risk.TUNNEL_SERVICE: "is a tunnel service, which leads to anyone's machine",
    Risk.DNS_OVER_HTTPS: "is a public resolver, which carries a query's data to anyone's name server",
}
_HOSTS = {
    Risk.SHARED_STORAGE: """
        s3.amazonaws.com storage.googleapis.com storage.cloud.google.com firebasestorage.googleapis.com
        www.googleapis.com drive.google.com docs.google.com content.dropboxapi.com upload.box.com .mega.nz
        s3.wasabisys.com api.backblazeb2.com
    """,
    Risk.PASTE_SITE: """
        .pastebin.com .paste.ee .dpaste.com .dpaste.org .hastebin.com .rentry.co .termbin.com .0x0.st .transfer.sh
        .file.io .gofile.io .catbox.moe gist.github.com .webhook.site .requestbin.net .pipedream.net .ntfy.sh
        hooks.slack.com api.telegram.org discord.com .oastify.com .interact.sh
    """,
    Risk.TUNNEL_SERVICE: """
        .ngrok.io .ngrok.app .ngrok.dev .ngrok-free.app .ngrok-free.dev .ngrok-agent.com .trycloudflare.com
        .argotunnel.com .loca.lt .localtunnel.me .serveo.net .localhost.run .lhr.life .pinggy.io .pinggy.link
        .devtunnels.ms .bore.pub .nip.io .sslip.io
    """,
    Risk.DNS_OVER_HTTPS: """
        dns.google dns.google.com .cloudflare-dns.com one.one.one.one .quad9.net doh.opendns.com dns.nextdns.io
        dns.adguard-dns.com doh.cleanbrowsing.org dns.mullvad.net 1.1.1.1 1.0.0.1 8.8.8.8 8.8.4.4 9.9.9.9
        2606:4700:4700::1111 2001:4860:4860::8888
    """,
}
_REGIONAL_STORAGE = re.compile(r"s3[.-](dualstack\.)?[a-z0-9-]+\.amazonaws\.com|[a-z]{3}[0-9]\.digitaloceanspaces\.com")
# Each customer gets a name below these, and the Public Suffix List may not say so.
_RENTED = ("blob.core.windows.net", "r2.cloudflarestorage.com", "storage.googleapis.com", "backblazeb2.com")


def risks_of(pattern: Pattern) -> Iterator[tuple[Risk, Pattern]]:
    """Each listed host that the pattern reaches, as far as it reaches it."""
    if isinstance(pattern, NamePattern) and pattern.itself and _REGIONAL_STORAGE.fullmatch(pattern.name):
        yield Risk.SHARED_STORAGE, NamePattern(pattern.name, itself=True, below=False)
    for risk, listed in _listed().get(_family(pattern), ()):
        if overlap(pattern, listed):
            yield risk, pattern if covers(listed, pattern) else listed


def rented_below(name: str) -> str | None:
    """A domain at or below this name, under which anyone can get a name of their own."""
    return name if _suffix_list().is_public(f"any.{name}") else _rented_domains().get(name)


def owner_of(name: str) -> str:
    """The domain that someone registered."""
    return str(_suffix_list().privatesuffix(name) or name)


def _family(pattern: Pattern) -> str:
    return ".".join(pattern.name.split(".")[-2:]) if isinstance(pattern, NamePattern) else ""


@cache
def _listed() -> dict[str, list[tuple[Risk, Pattern]]]:
    families: dict[str, list[tuple[Risk, Pattern]]] = {}
    for risk, hosts in _HOSTS.items():
        for pattern in map(parse_pattern, hosts.split()):
            families.setdefault(_family(pattern), []).append((risk, pattern))
    return families


@cache
def _suffix_list() -> publicsuffixlist.PublicSuffixList:
    return publicsuffixlist.PublicSuffixList()


@cache
def _rented_domains() -> dict[str, str]:
    """For each suffix and each domain above one, the shortest such suffix."""
    lines = Path(publicsuffixlist.PSLFILE).read_text("utf-8").splitlines()
    found: dict[str, str] = {}
    for entry in sorted([*_RENTED, *(line for line in lines if line and line[0] not in "/!")], key=len):
        try:
            name = suffix = str(parse_host(entry.removeprefix("*.")))
        except Malformed:
            continue
        while name:
            found.setdefault(name, suffix)
            name = name.partition(".")[2]
    return found


class Code(StrEnum):
    RENTABLE_WILDCARD = auto()
    WIDE_RANGE = auto()
    DEAD_RULE = auto()
    LOST_HOST = auto()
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
    MISSING_INDEX = auto()
    MISSING_TAINT = auto()
    PUBLIC_MIRRORS = auto()
    PUBLIC_TUNNEL = auto()


CODES: tuple[str, ...] = (*Code, *Risk)


class LintWarning(Struct, frozen=True):
    code: str
    problem: Problem
    rule: Rule | None = None


type Remarks = Iterator[tuple[str, str]]


def lint(policy: Policy, file: str, now: float, team: str | None = None) -> Iterator[LintWarning]:
    """Yield the warnings. With `team`, yield only those about that team's entry and its file."""
    overlaps, entries = Overlaps(policy), set[Rule]()
    public = [rule for rule in policy.allows if rule.public]
    yield from _settings(policy, file, team)
    for rule in (rule for rule in policy.allows if team in (None, rule.team)):
        yield from _findings(rule, *_reach(overlaps, rule), *_death(overlaps, rule), *_content(policy, overlaps, rule))
        # An entry with `hosts` gives many rules, and most of what is wrong with one is wrong with all.
        if (entry := replace(rule, id="", host=Everything(), ports=None)) not in entries:
            entries.add(entry)
            yield from _findings(rule, *_upkeep(rule, now), *_spelling(rule), *_index(policy, rule))
            yield from _findings(rule, *_beside_the_public(policy, public, rule)) if public else ()
    for rule in (rule for rule in policy.denies if team in (None, rule.team)):
        yield from _findings(rule, *_spelling(rule), *_audience(rule))
    for loss in overlaps.losses():
        if team in (None, loss.wide.team):
            yield from _lost_host(loss)
    for test in (test for test in policy.tests if team in (None, test.team)):
        if policy.explain(test.target, now, agent=test.agent).reason is Reason.IDENTITY_REQUIRED:
            message = "this test is refused for want of an identity, whatever the rules say. Give it an `agent`."
            yield LintWarning(Code.EMPTY_TEST, Problem.at(test.source, message))


def _findings(rule: Rule, *remarks: tuple[str, str]) -> Iterator[LintWarning]:
    return (LintWarning(code, Problem.at(rule.source, text), rule) for code, text in remarks if code not in rule.accept)


def _settings(policy: Policy, file: str, only: str | None) -> Iterator[LintWarning]:
    report = "lets through every name that no rule mentions"
    if policy.mode is Mode.REPORT and not only:
        yield LintWarning(Code.REPORT_MODE, Problem(file, None, f"Report mode {report}. Remove `mode` to enforce."))
    for team in (team for team in policy.teams.values() if only in (None, team.name)):
        if team.mode is Mode.REPORT and (only or policy.mode is not Mode.REPORT):
            message = f"team {team.name} is in report mode, which {report}. To end that, give it `mode: enforce`."
            yield LintWarning(Code.REPORT_MODE, Problem.at(team.source, message))
        yield from (LintWarning(code, Problem.at(team.source, message)) for code, message in _case([team.agents]))


def _reach(overlaps: Overlaps, rule: Rule) -> Remarks:
    host = rule.host
    if isinstance(host, NamePattern) and host.below and (suffix := rented_below(host.name)):
        yield Code.RENTABLE_WILDCARD, f"anyone can get a name under {suffix}, and {host} covers it. List exact hosts."
    risks = {risk: listed for risk, listed in risks_of(host) if not (rule.public or overlaps.denies_of(rule, listed))}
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


def _content(policy: Policy, overlaps: Overlaps, rule: Rule) -> Remarks:
    mode = policy.teams[rule.team].mode if rule.team else policy.mode
    if mode is Mode.REPORT and (rule.content or rule.scan) and not rule.credential:
        yield Code.REPORTED_CONTENT, f"in report mode, what rule {rule.id} refuses in a request's content still passes."
    if not rule.content:
        return
    if rule.content.allows(Operation(OperationKind.HOSTED_TOOL, OPEN_WEB)):
        yield Code.OPEN_WEB, f"`hosted_tools` covers {OPEN_WEB}, so the provider may fetch any URL. List the tools."
    if twin := next((twin for twin in overlaps.twins(rule) if _goes_round(twin, rule)), None):
        message = f"rule {twin.id} at {twin.source} also allows these requests, and does not read them"
        way = "a download can get" if isinstance(rule.content, PackagesRule) else "another spelling of a path gets"
        yield Code.CONTENT_BYPASS, f"{message}, so {way} round `{rule.content.key}`. Narrow it."


def _beside_the_public(policy: Policy, public: list[Rule], rule: Rule) -> Remarks:
    if rule.public:
        if not rule.inspect:
            problem = "a tunnel to any name can reach a denied site that shares a CDN with it (domain fronting)"
            yield Code.PUBLIC_TUNNEL, f"{problem}, and can upload anything. Give this rule `requests`."
        return
    if (web := next((each for each in public if may_overlap(each.agents, rule.agents)), None)) is None:
        return
    if isinstance(rule.content, PackagesRule):
        problem = f"the public rule {web.id} lets the same agents download from any other mirror, unchecked"
        yield Code.PUBLIC_MIRRORS, f"{problem}. Give that rule other `agents`, or deny the mirrors that you know."
    if not rule.taint and (sign := _sign_of_privacy(policy, rule)):
        problem = f"rule {rule.id} {sign}, and what an agent reads there can leave by the public rule {web.id}"
        yield Code.MISSING_TAINT, f"{problem}. Give it `taint: private`."


def _sign_of_privacy(policy: Policy, rule: Rule) -> str | None:
    """A model's provider has a key, but holds nothing that its agent has not sent."""
    destination, agent = rule.only_destination, rule.team and policy.teams[rule.team].example_agent
    if destination and any(isinstance(each.content, ModelRule) for each in policy.governing(destination, agent)):
        return None
    networks = [rule.host.network] if isinstance(rule.host, RangePattern) else rule.resolves_to
    if rule.host_gateway or not all(map(is_public, networks)):
        return "reaches a private address"
    return "adds a credential" if rule.credential else None


def _goes_round(twin: Rule, rule: Rule) -> bool:
    if twin.content or twin.approval or not any(map(twin.fits, rule.ports or ())):
        return False
    if isinstance(rule.content, PackagesRule):  # One exact path is taken to be meant.
        reads = (each for each in twin.requests if not each.methods or "GET" in each.methods)
        return not twin.requests or any("*" in each.path for each in reads)
    posts = (example_of(each.path) for each in rule.requests if not each.methods or "POST" in each.methods)
    paths = [tuple(path.split("/")[1:]) for path in posts]
    return not twin.requests or any(pattern.covers("POST", path) for pattern in twin.requests for path in paths)


def _index(policy: Policy, rule: Rule) -> Remarks:
    if isinstance(content := rule.content, PackagesRule):
        index, agent = content.index_url.destination, rule.team and policy.teams[rule.team].example_agent
        if not any(
            each.content and each.content.protocol == content.protocol for each in policy.governing(index, agent)
        ):
            problem = f"no `packages` rule with this `index` governs {index}, so its pages are not filtered or not read"
            yield Code.MISSING_INDEX, f"{problem}. Add that host and port to `hosts`, or correct `index`."


def _death(overlaps: Overlaps, rule: Rule) -> Remarks:
    ends = (rule.host.network[0], rule.host.network[-1]) if isinstance(rule.host, RangePattern) else ()
    if remarks := list(_audience(rule)):
        yield from remarks
    elif obstacle := top_level_obstacle(overlaps, rule):
        yield Code.DEAD_RULE, obstacle
    elif denies := overlaps.denies_of(rule, rule.host):
        yield Code.DEAD_RULE, f"the deny at {denies[0].source} refuses all that this rule allows. Remove one of them."
    elif ends and all(classify(end) is AddressKind.METADATA for end in ends):
        yield Code.DEAD_RULE, "link-local and metadata addresses are never dialled. Remove this rule."
    elif twins := overlaps.twins_before(rule):
        message = f"rule {twins[0].id} at {twins[0].source} comes first and fits all that this one does"
        yield Code.DEAD_RULE, f"{message}, so only a token narrowed to this one uses it. Move it up, or remove it."


def _audience(rule: Rule) -> Remarks:
    if is_for_nobody(rule):
        within = f"in team {rule.team}" if rule.team else "among those that its include is for"
        yield Code.DEAD_RULE, f"none of this rule's `agents` is {within}, so it is for nobody. Correct them."


def _lost_host(loss: LostHost) -> Iterator[LintWarning]:
    """Warn at the rule that takes the host, or at the team's rule if the top level takes it. Either may accept it."""
    wide, taker, target = loss.wide, loss.governing[0], default_id(loss.host, (loss.port,))
    who = f"agents such as {loss.agents.name} ({spell(loss.agents.label)})" if loss.agents.patterns else "other agents"
    if any(Code.LOST_HOST in rule.accept for rule in (wide, *loss.governing)):
        return
    if wide.team != taker.team:
        cause = f"the top-level rule {taker.id} at {taker.source} governs it and is not for them"
        message = f"{who} cannot reach {target} by this rule, because {cause}. {whom_to_ask(taker)} to add them."
        yield from _findings(wide, (Code.LOST_HOST, message))
    else:
        cause = f"this rule is more specific than rule {wide.id} at {wide.source}, and is not for them"
        fix = "Add them to its `agents`" + ("." if wide.team else ", or give each group its own file under `teams`.")
        yield from _findings(taker, (Code.LOST_HOST, f"{who} lose {target}, because {cause}. {fix}"))


def _upkeep(rule: Rule, now: float) -> Remarks:
    if not rule.purpose:
        yield Code.MISSING_PURPOSE, f"rule {rule.id} does not say why it exists. Give it a `purpose`."
    if rule.expired(now):
        yield Code.EXPIRED, f"rule {rule.id} ended at {rule.expires:%Y-%m-%d %H:%M} UTC. Remove it, or extend it."
    elif rule.expired(now + _SOON):
        yield Code.EXPIRES_SOON, f"rule {rule.id} ends at {rule.expires:%Y-%m-%d %H:%M} UTC. Extend it, or let it go."


def _case(audience: Iterable[tuple[str, ...]]) -> Remarks:
    for patterns in audience:
        for pattern in patterns:
            if pattern.lower() not in patterns:
                problem = f"case counts in `agents`, so {quoted(pattern)} does not cover {quoted(pattern.lower())}"
                yield Code.AGENT_CASE, f"{problem}. Write it as the agents' names are written, or list both."


def _spelling(rule: Rule) -> Remarks:
    yield from _case(rule.agents[1:] if rule.team else rule.agents)
    for credential in rule.credentials:
        for name in filterfalse(Stripper(*rule.credentials).would_remove, credential.keep):
            yield Code.UNUSED_KEEP, f"`keep` names {quoted(name)}, which is never removed. Check its spelling."
    for code in sorted(set(rule.accept) - set(CODES)):
        yield Code.UNKNOWN_ACCEPT, f"`accept` names no warning {quoted(code)}. The codes are {', '.join(CODES)}."
