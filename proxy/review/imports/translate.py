"""What a foreign file asks for, in its own words, and the rules that this becomes."""

import re
from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.text import printable
from egressgate.proxy.policy.destination import recordable_host, split_authority
from egressgate.proxy.policy.load.document import Node
from egressgate.proxy.policy.load.entries import read_allow, read_deny
from egressgate.proxy.policy.load.problems import ParseError
from egressgate.proxy.policy.patterns import Pattern, RangePattern, covers, overlap
from egressgate.proxy.policy.rules import Rule, RuleIndex
from egressgate.proxy.review.draft import Draft, DraftRule, Note, ports_key


class ImportedRule(Struct, frozen=True):
    text: str
    """A host, and its port if it has one. With none it means any."""
    where: str
    deny: bool = False
    agent: str | None = None
    dots: bool = False
    """Whether, in its format, a leading dot and an address range mean what they do in ours."""

    def __str__(self) -> str:
        """Without what may be a password."""
        return f"{self.where}, {recordable_host(self.text) if re.search('[@?;]|://', self.text) else self.text}"


type Found = ImportedRule | Note


def translate(found: Iterable[Found], title: str) -> Draft:
    draft, allows, denies = Draft(title), list[tuple[ImportedRule, Rule]](), list[tuple[ImportedRule, Rule]]()
    for each in found:
        if isinstance(each, Note):
            draft.asides.append(each)
        elif each.deny:
            denies.append((each, _as_deny(each, draft.asides)))
        elif rule := _as_allow(each, draft.asides):
            allows.append((each, rule))
    for wish, rule in allows:
        clashes = (
            deny for other, deny in denies if other.agent in (None, wish.agent) and overlap(deny.host, rule.host)
        )
        if deny := next((deny for deny in clashes if any(map(deny.fits, rule.ports or ()))), None):
            draft.asides.append(Note(str(wish), f"narrowed: here the deny of {deny.host} wins over it"))
    draft.allow, draft.deny_explicit = _merged(allows, inherit=True), _merged(denies, inherit=False)
    return draft


def _as_allow(wish: ImportedRule, asides: list[Note]) -> Rule | None:
    try:
        rule = read_allow(Node(0, wish.text), "")
        if not wish.dots and (wish.text.startswith(".") or "/" in wish.text):
            raise ParseError(0, "in that format a leading dot or a range matches nothing.")
    except ParseError as mistake:
        asides.append(Note(str(wish), f"dropped: {mistake}"))
        return None
    if split_authority(wish.text)[1] is None:
        asides.append(Note(str(wish), "narrowed from any port to 443"))
    return rule


def _as_deny(wish: ImportedRule, asides: list[Note]) -> Rule:
    """To drop a deny would widen the allows, so one that we cannot write covers more instead."""
    wider = (
        recordable_host(wish.text) if "*" not in wish.text else "*." + wish.text.rpartition("*")[2].partition(".")[2]
    )
    for text in (wish.text, wider):
        try:
            rule = read_deny(Node(0, text), "")
        except ParseError:
            continue
        if text != wish.text:
            asides.append(Note(str(wish), f"this deny cannot be written as it is, so it covers all of {rule.host}"))
        return rule
    raise SetupError(f"{printable(str(wish))} is a deny that cannot be read, and may not be dropped. Mend it there.")


def _merged(wishes: list[tuple[ImportedRule, Rule]], *, inherit: bool) -> list[DraftRule]:
    """One rule for each host and set of agents. With `inherit`, it also serves the agents of the wider rules.

    It has to, because here a more specific rule shuts out the agents that only a wider one names.
    """
    agents: defaultdict[tuple[Pattern, int | None], set[str | None]] = defaultdict(set)
    for wish, rule in wishes:
        for port in rule.ports or (None,):
            agents[rule.host, port].add(wish.agent)
    index = RuleIndex(Rule(id="", host=host, ports=None) for host in {host for host, _ in agents})
    ports: defaultdict[tuple[Pattern, frozenset[str | None]], list[int | None]] = defaultdict(list)
    for (host, port), own in agents.items():
        every = own.union(*(agents.get((wider, port), ()) for wider in _covering(index, host) if inherit))
        ports[host, frozenset([None] if None in every else every)].append(port)
    return [DraftRule(_rule(host, listed, names)) for (host, names), listed in ports.items()]


def _covering(index: RuleIndex, host: Pattern) -> list[Pattern]:
    example = host.network[0] if isinstance(host, RangePattern) else f"*.{str(host).lstrip('*.')}"
    return [rule.host for tier in index.tiers(example) for rule in tier if covers(rule.host, host)]


def _rule(host: Pattern, ports: list[int | None], agents: frozenset[str | None]) -> dict[str, object]:
    rule: dict[str, object] = {"host": str(host)}
    if None not in ports:
        rule |= ports_key(sorted(filter(None, ports)))
    return rule if None in agents else rule | {"agents": sorted(filter(None, agents))}
