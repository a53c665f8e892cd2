"""Choosing among the equally specific allows that govern a destination."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from os.path import commonprefix

from msgspec.structs import replace

from egressgate.proxy.common.text import printable
from egressgate.proxy.policy import aws_requests, request_rules
from egressgate.proxy.policy.agents import Subject
from egressgate.proxy.policy.content_rules import ModelRule
from egressgate.proxy.policy.decision import MUST_ASK, Decision, Reason, Verdict
from egressgate.proxy.policy.destination import Destination, parse_host, parse_target
from egressgate.proxy.policy.model_endpoints import endpoint_of, is_websocket
from egressgate.proxy.policy.operations import MAX_SHOWN, Operation, OperationKind, summarise
from egressgate.proxy.policy.package_routes import registry_of, route_of
from egressgate.proxy.policy.packages import PackagesRule
from egressgate.proxy.policy.patterns import Pattern, parse_pattern
from egressgate.proxy.policy.request_rules import HttpRequest
from egressgate.proxy.policy.rules import Rule
from egressgate.proxy.policy.stripping import stripper_for

# When no rule fits, the refusal gives the latest of these reasons, since that rule came closest to fitting.
_MISMATCH_ORDER = (
    Reason.WRONG_AGENT,
    Reason.OUT_OF_SCOPE,
    Reason.EXPIRED,
    Reason.REQUEST_NOT_ALLOWED,
    Reason.AMBIGUOUS_REQUEST,
)

_FETCHES = (OperationKind.URL, OperationKind.DOMAIN)
_AT_ONCE = 64
_MOST_SHOWN = 2**18
"""How many characters all the calls of one request may put before an approver, and so into a shared store."""
_TOO_LONG_TO_SHOW = "The call needs an approval, and its arguments are too long for a person to read. Shorten them."


def choose(
    rules: list[Rule], destination: Destination, now: float, subject: Subject, request: HttpRequest | None
) -> Decision:
    """Decide by the first of `rules` that fits. If none does, refuse: a wider rule is never tried."""
    mismatches = []
    if request and len(rules) > 1:
        rules = _nearest_registry_first(rules, destination, request)
    for rule in rules:
        if request and isinstance(rule.content, ModelRule) and _declines_websocket(rule, now, subject, request):
            detail = f"Rule {rule.id} cannot read a WebSocket. Send the same requests over plain HTTP."
            return replace(Decision.refusal(Reason.WEBSOCKET_DECLINED, detail, destination), matched=rule)
        if (mismatch := _mismatch(rule, now, subject, request)) is None:
            if request and rule.credential and (danger := _danger_to_credential(rule, request)):
                return replace(Decision.refusal(Reason.UNSAFE_FOR_CREDENTIAL, danger, destination), matched=rule)
            host, port = str(destination.host), destination.port
            if rule.approval:
                return Decision(
                    verdict=Verdict.ASK,
                    reason=Reason.APPROVAL_REQUIRED,
                    host=host,
                    port=port,
                    matched=rule,
                    detail=MUST_ASK,
                )
            return Decision(verdict=Verdict.ALLOW, reason=Reason.ALLOWED, host=host, port=port, matched=rule)
        mismatches.append((mismatch, rule))
    (reason, detail), rule = max(mismatches, key=lambda pair: _MISMATCH_ORDER.index(pair[0][0]))
    return replace(Decision.refusal(reason, detail, destination), matched=rule)


def _nearest_registry_first(rules: list[Rule], destination: Destination, request: HttpRequest) -> list[Rule]:
    """One mirror may hold several registries. Their rules trade places, and every other rule keeps its own."""

    def nearness(rule: Rule) -> tuple[int, bool, bool]:
        assert isinstance(rule.content, PackagesRule)
        registry = registry_of(rule.content.ecosystem, rule.content.index)
        is_home = destination == registry.destination
        shared = commonprefix([registry.root, request.path]) if is_home else "/"  # noqa: RUF071 - Only slashes count.
        has_route = rule.content.index == request.sent_by or route_of(rule.content, destination, request) is not None
        return shared.count("/"), has_route, is_home and request.path.startswith(registry.root)

    registries = [rule for rule in rules if isinstance(rule.content, PackagesRule)]
    if len(registries) < 2:
        return rules
    nearest = iter(sorted(registries, key=nearness, reverse=True))
    return [next(nearest) if isinstance(rule.content, PackagesRule) else rule for rule in rules]


def _declines_websocket(rule: Rule, now: float, subject: Subject, request: HttpRequest) -> bool:
    """A WebSocket to a model's API stands in for the POSTs to its path, so it is for the rule that allows those."""
    if not is_websocket(request):
        return False
    forms = (request, replace(request, method="POST"))
    return any(_mismatch(rule, now, subject, each) is None for each in forms)


def _mismatch(rule: Rule, now: float, subject: Subject, request: HttpRequest | None) -> tuple[Reason, str] | None:
    if rule.agents and not rule.is_for(subject.agent):
        who = f"the agent {subject.agent}" if subject.agent else "a client with no identity"
        return Reason.WRONG_AGENT, f"Rule {rule.id} is not for {who}. Use another token, or widen the rule's `agents`."
    if subject.rules is not None and rule.id not in subject.rules:
        return Reason.OUT_OF_SCOPE, f"This token is not for rule {rule.id}. Issue one with that --rule."
    if rule.expires and rule.expired(now):
        return Reason.EXPIRED, f"Rule {rule.id} ended at {rule.expires:%Y-%m-%d %H:%M} UTC. Extend its `expires`."
    try:
        return _request_mismatch(rule, request) if request else None
    except request_rules.Ambiguous as error:
        return Reason.AMBIGUOUS_REQUEST, f"Rule {rule.id} cannot judge this request: {error}. Write it plainly."


def _request_mismatch(rule: Rule, request: HttpRequest) -> tuple[Reason, str] | None:
    if not rule.lists(request):
        if rule.content and not rule.written_requests:
            return Reason.REQUEST_NOT_ALLOWED, f"Rule {rule.id} allows only {rule.content.scope}."
        listed = printable(", ".join(map(str, rule.requests)))
        return Reason.REQUEST_NOT_ALLOWED, f"Rule {rule.id} allows only these `requests`: {listed}."
    if rule.public and rule.requests and _sends_more_than_a_read(rule, request):
        detail = f"Rule {rule.id} only reads this path, so a request may have no body, and may not open a WebSocket."
        return Reason.REQUEST_NOT_ALLOWED, detail
    if isinstance(rule.content, ModelRule) and endpoint_of(rule.content.api, request) is None:
        fix = "To let it pass unread, allow it in another rule, with no `model`."
        return Reason.REQUEST_NOT_ALLOWED, f"Rule {rule.id} cannot read this route as {rule.content.protocol}. {fix}"
    if rule.signs_for and not aws_requests.stays_within(request, rule):
        detail = "does not allow what else this request needs: a copy's source, or PUT on the bucket to grant access"
        return Reason.REQUEST_NOT_ALLOWED, f"Rule {rule.id} {detail}."
    return None


def _sends_more_than_a_read(rule: Rule, request: HttpRequest) -> bool:
    """Where POST is allowed, the sandbox can already send this path whatever it likes."""
    is_more = request.method.upper() in request_rules.READS and (request.has_body or is_websocket(request))
    return is_more and not rule.lists(HttpRequest("POST", request.path))


def _danger_to_credential(rule: Rule, request: HttpRequest) -> str | None:
    """Return why the rule's secret may not go with a request that the rule otherwise allows."""
    if request.asks_for_echo:
        return f"Rule {rule.id} adds a secret, which the origin would repeat in answer to TRACE. Use another method."
    if "?" not in request.target:
        return None
    name = stripper_for(*rule.credentials).foreign_parameter(request.target)
    if name is None or (rule.signs_for and aws_requests.is_presigned(request)):  # Signing has a refusal of its own.
        return None
    shown = printable(name, 64)
    return (
        f"Rule {rule.id} adds a secret, and the query parameter {shown} could carry another account's. "
        f"If it is an ordinary argument of this API, add `keep: [{shown}]` to the rule's `credential`."
    )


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
