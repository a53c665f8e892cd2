"""Judging a request's operations. The rule that its head chose decides alone, and one refusal refuses them all."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec.structs import replace

from egressgate.proxy.policy.decision import MUST_ASK, Decision, Reason, Verdict
from egressgate.proxy.policy.destination import parse_host
from egressgate.proxy.policy.operations import MAX_SHOWN, Operation, OperationKind, summarise
from egressgate.proxy.policy.patterns import Pattern, parse_pattern
from egressgate.proxy.policy.rules import Rule
from egressgate.proxy.policy.targets import parse_target

_FETCHES = (OperationKind.URL, OperationKind.DOMAIN)
_AT_ONCE = 64
_MOST_SHOWN = 2**18
"""How many characters all the calls of one request may put before an approver, and so into a shared store."""
_TOO_LONG_TO_SHOW = "The call needs an approval, and its arguments are too long for a person to read. Shorten them."


class Sifted(tuple[Operation, ...]):
    """Many operations, which can be held against a rule's lists ahead of the decision, a few at a time.

    A request is judged again after each wait. For as long as the lists are the same, those that they allow are skipped.
    """

    _lists: object = None
    _doubtful: Sequence[Operation] = ()

    def sift(self, rule: Rule) -> Iterator[Sequence[Operation]]:
        """Before each step, yield the operations that it takes."""
        content, doubtful, has_refused = rule.content, [], False
        assert content
        for start in range(0, len(self), _AT_ONCE):
            yield (some := self[start : start + _AT_ONCE])
            for operation in some:
                if operation.kind in _FETCHES or content.asks(operation):
                    doubtful.append(operation)
                elif not (has_refused or content.allows(rule.as_judged(operation))):  # Only the first one is named.
                    doubtful.append(operation)
                    has_refused = True
        self._lists, self._doubtful = (content, rule.ignore_case), doubtful

    def doubtful_under(self, rule: Rule) -> Sequence[Operation]:
        return self._doubtful if self._lists == (rule.content, rule.ignore_case) else self


def judge_operations(
    decision: Decision, operations: Sequence[Operation], reaches: Callable[[Operation], bool], *, reports: bool
) -> Decision:
    """Narrow the decision on a head. `reaches` says whether the agent may reach what a provider would fetch."""
    if not (rule := decision.matched) or not (content := rule.content):
        return decision
    decision = replace(decision, operation=summarise([*map(rule.as_judged, operations[:MAX_SHOWN])]))
    doubtful = operations.doubtful_under(rule) if isinstance(operations, Sifted) else operations
    operations = [*map(rule.as_judged, doubtful)]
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
    for operation in [each for each in operations if each.kind in _FETCHES]:
        if operation.kind is OperationKind.URL:
            yield parse_pattern(str(parse_target(operation.name).host))
        else:
            host = parse_host(operation.name)
            yield parse_pattern(f".{host}" if isinstance(host, str) else str(host))
