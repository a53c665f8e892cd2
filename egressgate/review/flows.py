"""Where private data can go: for each taint, the rules that an agent which has it may still use."""

from collections.abc import Iterator

from msgspec import Struct

from egressgate.proxy.policy.content_rules import GitRule, GraphqlRule, McpRule, ModelRule
from egressgate.proxy.policy.packages import PackagesRule
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.request_rules import READS
from egressgate.proxy.policy.rules import Rule


class Outlet(Struct, frozen=True):
    rule: str
    hosts: list[str]
    carries: str
    source: str


class Flow(Struct, frozen=True):
    taint: str
    given_by: list[str]
    """The ids of the rules that give it. With none, only `--taint` does."""
    outlets: list[Outlet]


def flows(policy: Policy) -> Iterator[Flow]:
    rules = [rule for rule in policy.allows if rule.tolerated]
    for name in sorted({name for rule in rules for name in rule.tolerated}):
        outlets: dict[tuple[str, str], Outlet] = {}
        for rule in (rule for rule in rules if name in rule.tolerated):
            is_granted = not rule.team or name in policy.teams[rule.team].tolerates
            carries = _carried_by(rule) + ("" if is_granted else f", if a rule of team {rule.team} gave the taint")
            outlet = outlets.setdefault((rule.id, rule.source), Outlet(rule.id, [], carries, rule.source))
            outlet.hosts.append("any public host" if rule.public else str(rule.host))
        given_by = dict.fromkeys(rule.id for rule in rules if rule.taint == name)
        yield Flow(name, list(given_by), list(outlets.values()))


def _carried_by(rule: Rule) -> str:
    terms = [_what(rule)]
    if rule.limits and rule.limits.upload:
        terms.append(f"up to {rule.limits.upload.describe(as_size=True)}")
    if rule.approval:
        terms.append("once it is approved")
    return ", ".join(terms)


def _what(rule: Rule) -> str:
    match rule.content:
        case GitRule(push=refs):
            return f"a push to {', '.join(refs)}" if refs else "the request of a fetch"
        case ModelRule():
            return "a prompt" + " to any account" * (not rule.credential)
        case McpRule():
            return "the arguments of a tool call"
        case GraphqlRule(mutation=mutations, own=own):
            return "the arguments of a mutation" if mutations or own else "the arguments of a query"
        case PackagesRule():
            return "the name of a package, and its request's headers"
    if rule.requests and all(each.methods and READS.issuperset(each.methods) for each in rule.requests):
        return "a URL and headers" if rule.public else "a URL and headers, or a WebSocket where the host offers one"
    return "any upload"
