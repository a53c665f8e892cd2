"""Smokescreen's ACL. A service becomes an agent."""

from collections.abc import Iterator
from contextlib import suppress

from egressgate.proxy.policy.agents import parse_agent
from egressgate.proxy.policy.destination import Malformed
from egressgate.proxy.policy.load.document import Node, ValueCounter, parse_document
from egressgate.proxy.policy.load.loader import MAX_VALUES
from egressgate.proxy.policy.load.problems import ParseError
from egressgate.proxy.policy.load.values import read_list, read_mapping, read_text
from egressgate.proxy.policy.patterns import Pattern, covers, parse_pattern
from egressgate.proxy.review.draft import Note
from egressgate.proxy.review.imports.translate import Found, ImportedRule

_KEYS = ("version", "services", "default", "global_allow_list", "global_deny_list")
_UNDERSTOOD = ("name", "project", "action", "allowed_domains")


def read_acl(text: str) -> Iterator[Found]:
    acl = read_mapping(parse_document(text, ValueCounter(MAX_VALUES)), "a Smokescreen ACL", _KEYS)
    for_all = list(_wishes(acl.get("global_allow_list")))
    yield from for_all
    yield from _wishes(acl.get("global_deny_list"), deny=True)
    reach: dict[str, list[Pattern]] = {}
    for node in read_list(acl.get("services")):
        service = _fields(node)
        try:
            agent = parse_agent(read_text(service.get("name", Node(node.line, None)), "name"))
        except ValueError as error:
            yield Note(f"line {node.line}, this service", f"dropped: {error}")
            continue
        own = list(_wishes(service.get("allowed_domains"), agent=agent))
        reach[agent] = [pattern for wish in (*own, *for_all) if (pattern := _pattern(wish))]
        yield from own
        yield from _remarks(service, f"line {node.line}, service {agent}")
    if "default" in acl and acl["default"].value:
        default = _fields(acl["default"])
        yield from _remarks(default, f"line {acl['default'].line}, the default")
        for wish in _wishes(default.get("allowed_domains")):
            if _pattern(wish) is None:
                yield Note(str(wish), "dropped: it is not a name or a wildcard")
                continue
            yield wish
            # There the default is only for those who have no service. Here a rule without `agents` is for all.
            for agent, patterns in reach.items():
                if (wanted := _pattern(wish)) and not any(covers(pattern, wanted) for pattern in patterns):
                    yield ImportedRule(wish.text, wish.where, deny=True, agent=agent)


def _fields(node: Node) -> dict[str, Node]:
    if not isinstance(node.value, dict):
        raise ParseError(node.line, "a service has `name`, `action` and `allowed_domains`.")
    return {key: entry.node for key, entry in node.value.items()}


def _wishes(node: Node | None, *, deny: bool = False, agent: str | None = None) -> Iterator[ImportedRule]:
    return (ImportedRule(read_text(item, "a domain"), f"line {item.line}", deny, agent) for item in read_list(node))


def _pattern(wish: ImportedRule) -> Pattern | None:
    """None for what Smokescreen would not match as we do, and for what we refuse to allow."""
    with suppress(Malformed):
        if not wish.text.startswith(".") and "/" not in wish.text and wish.text != "*":
            return parse_pattern(wish.text)
    return None


def _remarks(service: dict[str, Node], what: str) -> Iterator[Note]:
    if (action := service["action"].value if "action" in service else "enforce") != "enforce":
        yield Note(what, f"narrowed: `action: {action}` lets unlisted hosts through, and here only its list passes")
    for key in sorted(service.keys() - _UNDERSTOOD):
        yield Note(what, f"dropped `{key}`, which has no equivalent")
