"""Judging a request's operations. The rule that its head chose decides alone, and one refusal refuses them all."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec.structs import replace

from egressgate.proxy.policy.decision import MUST_ASK, Decision, Reason, Verdict
from egressgate.proxy.policy.destination import parse_host
from egressgate.proxy.policy.operations import Operation, OperationKind, summarise
from egressgate.proxy.policy.patterns import Pattern, parse_pattern
from egressgate.proxy.policy.targets import parse_target

_FETCHES = (OperationKind.URL, OperationKind.DOMAIN)
_MOST_SHOWN = 2**18
"""How many characters all the calls of one request may put before an approver, and so into a shared store."""
_TOO_LONG_TO_SHOW = "The call needs an approval, and its arguments are too long for a person to read. Shorten them."


def judge_operations(
    decision: Decision, operations: Sequence[Operation], reaches: Callable[[Operation], bool], *, reports: bool
) -> Decision:
    """Narrow the decision on a head. `reaches` says whether the agent may reach what a provider would fetch."""
    if not (rule := decision.matched) or not (content := rule.content):
        return decision
    decision = replace(decision, operation=summarise(operations))
    if asked := [operation for operation in operations if content.asks(operation)]:
        shown = sum(len(ascii(each.name)) + len(each.arguments or "") for each in asked)
        if shown > _MOST_SHOWN or any(operation.arguments is None for operation in asked):
            return decision.overruled(Reason.BODY_TOO_LARGE, _TOO_LONG_TO_SHOW)
        decision = replace(decision, verdict=Verdict.ASK, reason=Reason.APPROVAL_REQUIRED, detail=MUST_ASK)
    refused = (each for each in operations if not (reaches(each) if each.kind in _FETCHES else content.allows(each)))
    if (first := next(refused, None)) is None or (reports and decision.verdict is Verdict.ASK):
        return decision
    name = summarise([first])
    detail = f"Rule {rule.id} does not allow {name}. {content.advice(first)}"
    verdict = Verdict.WOULD_DENY if reports else Verdict.DENY
    return replace(decision, verdict=verdict, reason=Reason.CONTENT_NOT_ALLOWED, operation=name, detail=detail)


def fetched_hosts(operations: Iterable[Operation]) -> Iterator[Pattern]:
    """Yield the hosts that these operations would have a model's provider fetch from."""
    for operation in operations:
        if operation.kind is OperationKind.URL:
            yield parse_pattern(str(parse_target(operation.name).host))
        elif operation.kind is OperationKind.DOMAIN:
            host = parse_host(operation.name)
            yield parse_pattern(f".{host}" if isinstance(host, str) else str(host))
