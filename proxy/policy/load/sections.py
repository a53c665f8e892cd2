"""Reading one file of a policy, and finding the allows that cannot stand beside each other."""

from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct
from msgspec.structs import astuple, replace

from egressgate.proxy.policy import keys
from egressgate.proxy.policy.agents import Audience, AudienceIndex, may_overlap
from egressgate.proxy.policy.examples import Expectation
from egressgate.proxy.policy.keys import SETTINGS
from egressgate.proxy.policy.load.document import Node, ValueCounter, decode_text, parse_document
from egressgate.proxy.policy.load.entries import read_allows, read_denies, read_test
from egressgate.proxy.policy.load.problems import ParseError, Problem, quoted
from egressgate.proxy.policy.load.values import read_list, read_mapping
from egressgate.proxy.policy.packages import PackagesRule
from egressgate.proxy.policy.rules import Rule, RuleIndex, default_id

_CHARACTERS_IN_A_VALUE = 256
_IF_IT_CANCELS = 'Remove it, or give the two different `agents`. If it is meant, say so with requests: ["* /**"].'


class ParsedFile(Struct, frozen=True):
    settings: dict[str, Node]
    allows: list[Rule]
    denies: list[Rule]
    tests: list[Expectation]
    includes: list[Node]
    teams: list[Node]
    problems: list[Problem]
    values: int


def parse_file(
    file: str, data: bytes, audience: Audience, included: bool, counter: ValueCounter, work: ValueCounter | None = None
) -> ParsedFile:
    """Raise `ParseError` if the file as a whole cannot be read. A bad entry is only one of its `problems`.

    `work` counts each entry at its full cost. It is for an untrusted file, in which a few lines could take hours.
    """
    before, problems = counter.count, []
    fields = _egress_section(parse_document(decode_text(data), counter), included)

    def each[T](key: str, read: Callable[[Node], list[T]]) -> list[T]:
        entries = []
        for node in read_list(fields.get(key)):
            if work:
                work.add(_cost(node), node.line)
            try:
                entries += read(node)
            except ParseError as error:
                problems.append(Problem(file, error.line, str(error)))
        return entries

    return ParsedFile(
        {key: fields[key] for key in SETTINGS if key in fields},
        each("allow", lambda node: read_allows(node, file, audience)),
        each("deny_explicit", lambda node: read_denies(node, file)),
        each("tests", lambda node: [read_test(node, file)]),
        read_list(fields.get("include")),
        read_list(fields.get("teams")),
        problems,
        counter.count - before,
    )


def _cost(node: Node) -> int:
    """Count a node's values. Long text counts as several, and what stands beside `hosts` counts once for each host."""
    if isinstance(node.value, list):
        return 1 + sum(map(_cost, node.value))
    if isinstance(node.value, dict):
        costs = {key: _cost(entry.node) for key, entry in node.value.items()}
        hosts = costs.pop("hosts", 0)
        return 1 + hosts + sum(costs.values()) * max(hosts - 1, 1)
    return 1 + len(node.value or "") // _CHARACTERS_IN_A_VALUE


def _egress_section(document: Node, included: bool) -> dict[str, Node]:
    # An empty file is never "no rules": it is what a reader sees while an editor saves.
    if document.value is None:
        fix = (
            "One with no rules says `allow: []`" if included else "A policy with no rules is `egress: {default: deny}`"
        )
        raise ParseError(1, f"the file is empty. {fix}.")
    if isinstance(document.value, dict) and (section := document.value.keys() & keys.SECTION):
        if included and "egress" not in document.value:
            return read_mapping(document, "an included file", keys.SECTION)
        key = min(section)
        raise ParseError(document.value[key].line, f"`{key}` belongs under `egress:`. Indent it below that line.")
    if not isinstance(document.value, dict) or not document.value:
        raise ParseError(document.line, "a policy starts with `egress:`, with `allow:` and its hosts below that.")
    return read_mapping(read_mapping(document, "the file", ["egress"])["egress"], "`egress`", keys.SECTION)


class Allows:
    """The allows of the top level, or of one team. A rule that is written twice is kept once."""

    def __init__(self) -> None:
        self._by_key: dict[object, Rule] = {}
        self._first_by_id: dict[str, Rule] = {}
        self._limited_by_id: dict[str, dict[object, list[Rule]]] = {}
        self._listening: dict[int, Rule] = {}

    def __iter__(self) -> Iterator[Rule]:
        return iter(self._by_key.values())

    def extend(self, rules: Iterable[Rule]) -> list[Problem]:
        return [Problem.at(rule.source, clash) for rule in rules if (clash := self._add(rule))]

    def _add(self, rule: Rule) -> str | None:
        """Return how the rule clashes with an earlier one, if it does."""
        other = self._listening.setdefault(rule.listen, rule) if rule.listen else rule
        if other is not rule and other.only_destination != rule.only_destination:
            return f"the rule at {other.source} also listens on port {rule.listen}. Choose another."
        first = self._first_by_id.setdefault(rule.id, rule)
        if twin := self._by_key.get(key := rule.key):
            other = twin if replace(twin, source=rule.source) != rule else rule
        else:
            other = self._with_other_periods(rule) if first is rule or _may_share_id(first, rule) else first
        if other is not rule:
            return (
                f"a different rule at {other.source} also has the id {quoted(rule.id)}. "
                "Merge the two, or give one an `id` of its own."
            )
        self._by_key.setdefault(key, rule)
        return None

    def _with_other_periods(self, rule: Rule) -> Rule:
        """Return an earlier rule that would count in this one's budget over another period, or else the rule itself.

        What an agent has spent is kept under the rule's id, so the shorter period would erase the longer one's count.
        """
        if rule.limits is None:
            return rule
        periods = tuple(rate and rate.seconds for rate in astuple(rule.limits))
        by_periods = self._limited_by_id.setdefault(rule.id, {})
        by_periods.setdefault(periods, []).append(rule)
        others = (other for theirs, rules in by_periods.items() if theirs != periods for other in rules)
        return next((other for other in others if may_overlap(other.agents, rule.agents)), rule)


def _may_share_id(one: Rule, other: Rule) -> bool:
    """Return whether two rules come from one entry, or were given no id and so differ in their agents."""
    if one.source == other.source and isinstance(one.content, PackagesRule):  # Only its index may have the credential.
        one = replace(one, credential=other.credential, more_credentials=other.more_credentials)
    if replace(one, host=other.host, ports=other.ports, agents=other.agents) == other:
        return True
    return all(rule.id == default_id(rule.host, rule.ports) for rule in (one, other))


def cancellations(index: RuleIndex) -> Iterator[Problem]:
    """Yield a problem for each unrestricted rule that cancels the restrictions of an equally specific rule.

    Among equally specific rules the first that fits decides, so an unrestricted rule can silently undo a restricted
    one.
    """
    found: set[tuple[str, ...]] = set()
    for tier in index.all_tiers():
        free = [at for at, rule in enumerate(tier) if not rule.restricted] if len(tier) > 1 else []
        if len(free) in (0, len(tier)):
            continue
        audiences = AudienceIndex(tier[at].agents for at in free)
        for at, restricted in enumerate(tier):
            for place in audiences.meeting(restricted.agents) if restricted.restricted else ():
                unrestricted = tier[free[place]]
                pair = (unrestricted.id, unrestricted.source, restricted.id, restricted.source)
                if pair not in found and _cancels(unrestricted, restricted, first=free[place] < at):
                    found.add(pair)
                    what = f"this rule has no restrictions, so it cancels those of rule {restricted.id}"
                    yield Problem.at(unrestricted.source, f"{what} at {restricted.source}. {_IF_IT_CANCELS}")


def _cancels(unrestricted: Rule, restricted: Rule, *, first: bool) -> bool:
    if not any(map(restricted.fits, unrestricted.ports or ())):
        return False
    # A later rule for more agents only takes what the earlier one does not fit.
    return first or bool(restricted.requests) or unrestricted.agents == restricted.agents
