"""Reading Smokescreen's ACL. Each service becomes an agent."""

from collections.abc import Iterator
from contextlib import suppress

from egressgate.proxy.policy.agents import parse_agent
from egressgate.proxy.policy.destination import Malformed
from egressgate.proxy.policy.load.document import Node, ValueCounter, parse_document
from egressgate.proxy.policy.load.files import MAX_VALUES
from egressgate.proxy.policy.load.problems import ParseError
from egressgate.proxy.policy.load.values import read_list, read_mapping, read_text
from egressgate.proxy.policy.patterns import Everything, Pattern, covers, parse_pattern
from egressgate.proxy.review.draft import Note
from egressgate.proxy.review.imports.translate import ImportedEntry, ImportedRule, PublicRule

_KEYS = ("version", "services", "default", "global_allow_list", "global_deny_list")
_UNDERSTOOD = ("name", "project", "action", "allowed_domains")


def read_acl(text: str) -> Iterator[ImportedEntry]:
    acl = read_mapping(parse_document(text, ValueCounter(MAX_VALUES)), "a Smokescreen ACL", _KEYS)
    for_all = list(_imported_rules(acl.get("global_allow_list")))
    yield from for_all
    yield from _imported_rules(acl.get("global_deny_list"), deny=True)
    reach: dict[str, list[Pattern]] = {}
    for node in read_list(acl.get("services")):
        service = _fields(node)
        try:
            agent = parse_agent(read_text(service.get("name", Node(node.line, None)), "name"))
        except ValueError as error:
            yield Note(f"line {node.line}, this service", f"dropped: {error}")
            continue
        own = list(_imported_rules(service.get("allowed_domains"), agent=agent))
        reach[agent] = [pattern for imported in (*own, *for_all) if (pattern := _pattern(imported))]
        yield from own
        yield from _notes(service, f"line {node.line}, service {agent}")
        if _action(service) == "open":
            reach[agent] = [Everything()]
            yield PublicRule(f"line {node.line}", agent)
    if "default" in acl and acl["default"].value:
        default = _fields(acl["default"])
        where = f"line {acl['default'].line}, the default"
        yield from _notes(default, where)
        if _action(default) == "open" and all(Everything() in patterns for patterns in reach.values()):
            yield PublicRule(where)
        elif _action(default) == "open":
            yield Note(where, "narrowed: a public rule for every client would also be for the services that have lists")
        for imported in _imported_rules(default.get("allowed_domains")):
            if _pattern(imported) is None:
                yield Note(str(imported), "dropped: it is not a name or a wildcard")
                continue
            yield imported
            # Smokescreen's default applies only to clients with no service, but our rule without `agents` is for
            # everyone.
            for agent, patterns in reach.items():
                if (wanted := _pattern(imported)) and not any(covers(pattern, wanted) for pattern in patterns):
                    yield ImportedRule(imported.text, imported.where, deny=True, agent=agent)


def _fields(node: Node) -> dict[str, Node]:
    if not isinstance(node.value, dict):
        raise ParseError(node.line, "a service has `name`, `action` and `allowed_domains`.")
    return {key: entry.node for key, entry in node.value.items()}


def _imported_rules(node: Node | None, *, deny: bool = False, agent: str | None = None) -> Iterator[ImportedRule]:
    return (ImportedRule(read_text(item, "a domain"), f"line {item.line}", deny, agent) for item in read_list(node))


def _pattern(imported: ImportedRule) -> Pattern | None:
    """Return the entry's pattern, or None if Smokescreen would match it differently or we refuse to allow it."""
    with suppress(Malformed):
        if not imported.text.startswith(".") and "/" not in imported.text and imported.text != "*":
            return parse_pattern(imported.text)
    return None


def _action(service: dict[str, Node]) -> object:
    return service["action"].value if "action" in service else "enforce"


def _notes(service: dict[str, Node], what: str) -> Iterator[Note]:
    if (action := _action(service)) not in ("enforce", "open"):
        yield Note(what, f"narrowed: `action: {action}` lets unlisted hosts through, and here only its list passes")
    for key in sorted(service.keys() - _UNDERSTOOD):
        yield Note(what, f"dropped `{key}`, which has no equivalent")
