"""Reading one file of a policy into what it says by itself."""

from collections.abc import Callable

from msgspec import Struct

from egressgate.proxy.policy import keys
from egressgate.proxy.policy.agents import Audience
from egressgate.proxy.policy.expectations import Expectation
from egressgate.proxy.policy.keys import SETTINGS
from egressgate.proxy.policy.load.document import Node, ValueCounter, parse_document
from egressgate.proxy.policy.load.encoding import decode_text
from egressgate.proxy.policy.load.entries import read_allows, read_denies
from egressgate.proxy.policy.load.expectations import read_test
from egressgate.proxy.policy.load.problems import ParseError, Problem
from egressgate.proxy.policy.load.values import read_list, read_mapping
from egressgate.proxy.policy.rules import Rule

_CHARACTERS_IN_A_VALUE = 256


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
