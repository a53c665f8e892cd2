"""Translating the entries of another tool's file into our rules."""

import re
from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.text import escape_controls
from egressgate.proxy.policy.destination import recordable_host, split_authority
from egressgate.proxy.policy.load.document import Node
from egressgate.proxy.policy.load.entries import read_allows, read_denies
from egressgate.proxy.policy.load.problems import ParseError
from egressgate.proxy.policy.patterns import Everything, NamePattern, Pattern, RangePattern, covers, overlap
from egressgate.proxy.policy.rules import Rule, RuleIndex
from egressgate.review.draft import Draft, DraftRule, Note, ports_key


class ImportedRule(Struct, frozen=True):
    """One entry of another tool's file, as it was written there."""

    text: str
    """A host, with an optional port. With no port, the entry means any port."""
    where: str
    deny: bool = False
    agent: str | None = None
    dots: bool = False
    """Whether, in its format, a leading dot and an address range mean what they do in ours."""
    asks: bool = False
    """Whether a person must approve each use."""
    purpose: str = ""
    reads_only: bool = False
    """Whether only the methods that read are allowed."""

    def __str__(self) -> str:
        """Describe the entry, leaving out anything that may be a password."""
        return f"{self.where}, {recordable_host(self.text) if re.search('[@?;]|://', self.text) else self.text}"


class PublicRule(Struct, frozen=True):
    """An entry that lets an agent, or everyone, reach every public host."""

    where: str
    agent: str | None = None


type ImportedEntry = ImportedRule | PublicRule | Note

_WEB_PORTS = (80, 443)


def unless_a_word(imported: ImportedRule) -> ImportedEntry:
    """Turn an allow of a bare word into a note, since in free text that is more often a heading than a host."""
    if imported.deny or imported.text.lower() == "localhost" or not re.fullmatch(r"[\w-]+", imported.text):
        return imported
    why = "dropped: it has no dot, so it may be a heading. If it is a host, add this rule"
    return Note(str(imported), why, {"host": imported.text.lower(), "port": 443})


def translate(found: Iterable[ImportedEntry], title: str) -> Draft:
    draft, allows, denies = Draft(title), list[tuple[ImportedRule, Rule]](), list[tuple[ImportedRule, Rule]]()
    for each in found:
        if isinstance(each, Note):
            draft.asides.append(each)
        elif isinstance(each, PublicRule):
            draft.asides.append(Note(each.where, "narrowed from any port of every public host to 80 and 443"))
            public = Rule(id="", host=Everything(), ports=_WEB_PORTS)
            allows.append((ImportedRule("*", each.where, agent=each.agent), public))
        elif each.deny:
            denies.append((each, _as_deny(each, draft.asides)))
        elif rule := _as_allow(each, draft.asides):
            allows.append((each, rule))
    for imported, rule in (pair for pair in allows if pair[1].host != Everything()):
        clashes = (
            deny for other, deny in denies if other.agent in (None, imported.agent) and overlap(deny.host, rule.host)
        )
        if deny := next((deny for deny in clashes if any(map(deny.fits, rule.ports or ()))), None):
            draft.asides.append(Note(str(imported), f"narrowed: here the deny of {deny.host} wins over it"))
    draft.allow, draft.deny_explicit = _merged(allows, inherit=True), _merged(denies, inherit=False)
    if any("agents" in each.rule for each in draft.deny_explicit):
        why = "narrowed: they are refused, since an agent could otherwise escape its denies. See the `identity` key"
        draft.asides.append(Note("clients with no token", why))
    return draft


def _as_allow(imported: ImportedRule, notes: list[Note]) -> Rule | None:
    try:
        rule = read_allows(Node(0, imported.text), "")[0]
        if not imported.dots and (imported.text.startswith(".") or "/" in imported.text):
            raise ParseError(0, "in that format a leading dot or a range matches nothing.")
    except ParseError as error:
        notes.append(Note(str(imported), f"dropped: {error}"))
        return None
    if split_authority(imported.text)[1] is None:
        notes.append(Note(str(imported), "narrowed from any port to 443"))
    return rule


def _as_deny(imported: ImportedRule, notes: list[Note]) -> Rule:
    """Import a deny, as a wider one if it cannot be expressed exactly.

    Raise if even that fails, since dropping it would widen the allows.
    """
    wider = (
        recordable_host(imported.text)
        if "*" not in imported.text
        else "*." + imported.text.rpartition("*")[2].partition(".")[2]
    )
    # An entry with a space in it may name several hosts, of which `wider` would keep only the first.
    for text in (imported.text, wider) if len(imported.text.split()) == 1 else ():
        try:
            rule = read_denies(Node(0, text), "")[0]
        except ParseError:
            continue
        if text != imported.text:
            notes.append(Note(str(imported), f"this deny cannot be written as it is, so it covers all of {rule.host}"))
        return rule
    raise SetupError(
        f"{escape_controls(str(imported)[:255])} is a deny that cannot be read, and may not be dropped. Mend it there."
    )


def _merged(entries: list[tuple[ImportedRule, Rule]], *, inherit: bool) -> list[DraftRule]:
    """Return one rule for each host and set of agents.

    With `inherit`, a rule also gets the agents of the wider rules that cover it. In our policy a more specific rule
    would otherwise shut those agents out. An approval passes down in the same way, because a more specific rule would
    otherwise lift it.
    """
    asked = [rule.host for imported, rule in entries if imported.asks]
    read = [rule.host for imported, rule in entries if imported.reads_only]
    purposes = {rule.host: imported.purpose for imported, rule in reversed(entries) if imported.purpose}
    agents: defaultdict[tuple[Pattern, int | None], set[str | None]] = defaultdict(set)
    for imported, rule in entries:
        for port in rule.ports or (None,):
            agents[rule.host, port].add(imported.agent)
            for host in (host for host in asked if covers(rule.host, host)):
                agents[host, port].add(imported.agent)
    # A name that has a rule on any port is no longer the public rule's on the others.
    for host in {host for host, _ in agents if inherit and isinstance(host, NamePattern)}:
        for port in (port for port in _WEB_PORTS if (Everything(), port) in agents):
            agents.setdefault((host, port), set())
    index = RuleIndex(Rule(id="", host=host, ports=None) for host in {host for host, _ in agents})
    ports: defaultdict[tuple[Pattern, frozenset[str | None]], list[int | None]] = defaultdict(list)
    for (host, port), own in agents.items():
        every = own.union(*(agents.get((wider, port), ()) for wider in _covering(index, host) if inherit))
        ports[host, frozenset([None] if None in every else every)].append(port)
    drafts = []
    for (host, names), listed in ports.items():
        approval = {"approval": "required"} if any(covers(each, host) for each in asked) else {}
        purpose = {"purpose": purposes[host]} if host in purposes else {}
        requests = (
            {"requests": ["GET,HEAD,OPTIONS /**"]} if inherit and any(covers(each, host) for each in read) else {}
        )
        public = {"public": True} if inherit and host == Everything() else {}
        drafts.append(DraftRule(_rule(host, listed, names) | public | requests | approval | purpose))
    return drafts


def _covering(index: RuleIndex, host: Pattern) -> list[Pattern]:
    example = host.network[0] if isinstance(host, RangePattern) else f"*.{str(host).lstrip('*.')}"
    wider = [rule.host for tier in index.tiers(example) for rule in tier if covers(rule.host, host)]
    return [each for each in wider if each != Everything() or not isinstance(host, RangePattern)]


def _rule(host: Pattern, ports: list[int | None], agents: frozenset[str | None]) -> dict[str, object]:
    rule: dict[str, object] = {"host": str(host)}
    if None not in ports:
        rule |= ports_key(sorted(filter(None, ports)))
    return rule if None in agents else rule | {"agents": sorted(filter(None, agents))}
