"""A person's questions to a policy, from `explain` or from its own `tests`, and the requests that each stands for."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain
from urllib.parse import unquote

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.policy.content_rules import CONTENT_RULES, GitRule, GraphqlRule, McpRule, ModelRule
from egressgate.proxy.policy.decision import Decision, Reason, Verdict
from egressgate.proxy.policy.destination import Destination, Malformed, parse_target, parse_url
from egressgate.proxy.policy.ecosystems import normalise, split_version
from egressgate.proxy.policy.model_endpoints import ENDINGS, endpoint_of
from egressgate.proxy.policy.operations import Operation, OperationKind, parse_operation, split_age
from egressgate.proxy.policy.package_routes import route_of
from egressgate.proxy.policy.packages import Package, PackagesRule, package_operation
from egressgate.proxy.policy.request_rules import Ambiguous, HttpRequest, RequestPattern, allows
from egressgate.proxy.policy.rules import Rule

type FindAdvisory = Callable[[PackagesRule, str, str | None], str | None]
"""Returns the id of an advisory in the rule's lists that covers a name and a version."""
type Decide = Callable[[Destination, HttpRequest | None], Decision]

_USUAL_PATHS = {GitRule: "/any/repository", GraphqlRule: "/graphql", McpRule: "/mcp", ModelRule: "/v1/messages"}
_UNLISTABLE = {OperationKind.SUBSCRIPTION: GraphqlRule, OperationKind.METHOD: McpRule}
_SERVICES = ("/git-upload-pack", "/git-receive-pack")


class Expectation(Struct, frozen=True):
    verdict: Verdict
    target: str
    agent: str | None
    method: str | None
    addresses: tuple[str, ...]
    source: str
    operation: str | None = None
    team: str | None = None
    """The team whose file it is in."""
    taints: tuple[str, ...] = ()


class Failure(Struct, frozen=True):
    test: Expectation
    decision: Decision

    @property
    def too_open(self) -> bool:
        return self.decision.verdict.openness > self.test.verdict.openness

    def __str__(self) -> str:
        test, decision = self.test, self.decision
        who = (test.agent and f"for {test.agent}", test.taints and f"with the taint {', '.join(test.taints)}")
        asked = " ".join(str(part) for part in (test.operation, test.method, test.target, *who) if part)
        cause = f", by rule {decision.rule}" if decision.rule else ""
        said = f"{decision.verdict} ({decision.reason}{cause})"
        return f"the test expects {test.verdict} of {asked}, and the policy says {said}. Mend the rules or the test."


class Question(Struct, frozen=True):
    """What a person asks of a policy, in the words of `egressgate explain`."""

    target: str
    method: str | None
    operation: str | None
    now: float
    find_advisory: FindAdvisory | None

    def answer(
        self, governing: Callable[[Destination], list[Rule]], decide: Decide, decide_and_vet: Decide
    ) -> Decision:
        """Return the most open of the decisions on all the requests that could be meant."""
        try:
            destination, asked = parse_target(self.target), self._request()
        except Malformed as error:
            return Decision.malformed(error)
        calls = [asked]
        if self.operation:
            path = asked.target if asked else "/"
            calls = [*requests_for(parse_operation(self.operation), path, governing(destination))]
        if asked and asked.path != "/":
            chosen = decide(destination, calls[0]).matched
            calls = [each and with_operations_of_head(each, chosen) for each in calls]

        def judge(call: HttpRequest | None) -> Decision:
            head = decide(destination, call and replace(call, operations=()))
            rule = head.matched if head.verdict is not Verdict.DENY else None
            if call and rule and isinstance(rule.content, PackagesRule):
                call = with_package(call, destination, rule.content, self.now, self.find_advisory)
                if call is None:
                    detail = f"Rule {rule.id} allows only {rule.content.scope}."
                    return head.overruled(Reason.REQUEST_NOT_ALLOWED, detail)
            return decide_and_vet(destination, call)

        return max(map(judge, calls), key=lambda each: (each.verdict.openness, each.operation is not None))

    def _request(self) -> HttpRequest | None:
        """With neither a URL nor a method, the question is about a tunnel."""
        if "://" in self.target:
            return HttpRequest((self.method or "GET").upper(), parse_url(self.target.strip(" ")).path.partition("#")[0])
        return HttpRequest(self.method.upper(), "/") if self.method else None


def requests_for(operation: Operation, path: str, rules: Iterable[Rule]) -> list[HttpRequest]:
    """Return the request at this path. If the path is "/", return one for each place that one of `rules` allows."""
    if operation.kind is OperationKind.PACKAGE:
        paths = [path] if path != "/" else [place for rule in rules for place in _registry_places(rule)] or [path]
        return [HttpRequest("GET", each, operations=(operation,)) for each in paths]
    listing = (kind for kind in CONTENT_RULES if operation.kind in kind.lists)
    protocol = next(listing, _UNLISTABLE.get(operation.kind, ModelRule))
    speaking = [rule for rule in rules if isinstance(rule.content, protocol)]
    if path != "/":
        paths = [path]
    elif operation.kind is OperationKind.FETCH:
        paths = [f"/{operation.name}"]
    else:
        paths = [example_of(place) for rule in speaking for place in _places(rule)]
    paths = paths or [_USUAL_PATHS[protocol]]
    if protocol is GitRule:
        service = _SERVICES[operation.kind is not OperationKind.FETCH]
        paths = [each if each.endswith(_SERVICES) else each.removesuffix("/") + service for each in paths]
    return [carrying(HttpRequest("POST", each), operation) for each in paths]


def example_of(pattern: str) -> str:
    return pattern.replace("**", "*").replace("*", "any")


def carrying(request: HttpRequest, operation: Operation) -> HttpRequest:
    if operation.kind in GitRule.lists:
        operation = replace(operation, repository=_repository_of(request.path))
    return replace(request, operations=(operation,))


def with_operations_of_head(request: HttpRequest, rule: Rule | None) -> HttpRequest:
    """Add what a `model` rule finds in the path, such as the model on Bedrock."""
    with suppress(Ambiguous):
        if rule and isinstance(rule.content, ModelRule) and (endpoint := endpoint_of(rule.content.api, request)):
            return replace(request, operations=(*endpoint.operations, *request.operations))
    return request


def with_package(
    request: HttpRequest, destination: Destination, rule: PackagesRule, now: float, find: FindAdvisory | None = None
) -> HttpRequest | None:
    """Add what a running proxy would know of the package that is named, or else of the one that the path is for.

    Return None if the request is not one of the registry's reads.
    """
    if request.operations:
        if request.operations[0].kind is not OperationKind.PACKAGE:
            return request
        text, age = split_age(request.operations[0].name)
        name, version = split_version(text)
    elif (route := route_of(rule, destination, request)) and route.name:
        name, version, age = route.name, route.version, math.inf
    else:
        return request if route else None
    advisory = None
    with suppress(ValueError):  # The rule refuses what is no name.
        name = normalise(rule.ecosystem, name)
        advisory = find(rule, name, version) if find else None
    return replace(request, operations=(package_operation(Package(name, version, now - age, advisory)),))


def may_carry(request: HttpRequest, operation: Operation) -> bool:
    """Git's operations each have their own route. The others may be at any."""
    if operation.kind is OperationKind.FETCH:
        return request.path.endswith(_SERVICES[0]) and _repository_of(request.path) == operation.name
    return request.path.endswith(_SERVICES[1]) if operation.kind in GitRule.lists else True


def _repository_of(path: str) -> str:
    return unquote(path).rpartition("/")[0].removesuffix(".git").strip("/")


def _registry_places(rule: Rule) -> list[str]:
    if not isinstance(rule.content, PackagesRule):
        return []
    return [example_of(each.path) for each in rule.written_requests] or [rule.content.index_url.path]


def _places(rule: Rule) -> list[str]:
    if isinstance(rule.content, GitRule):
        return [f"/{repository}" for repository in rule.content.repos]
    posted = [pattern for pattern in rule.requests if not pattern.methods or "POST" in pattern.methods]
    if isinstance(rule.content, ModelRule):
        return [path for pattern in posted if (path := _readable_place(rule.content, pattern))]
    return [pattern.path for pattern in posted]


def _readable_place(content: ModelRule, pattern: RequestPattern) -> str | None:
    """Return a path that the pattern allows and the rule can read, such as /v1/messages for /v1/**."""
    whole = example_of(pattern.path)
    starts = (whole.rsplit("/", cut)[0] for cut in range(1, len(pattern.segments) + 1))
    for path in chain([whole], (f"{start}/{ending}" for start in starts for ending in ENDINGS)):
        with suppress(Ambiguous):
            request = HttpRequest("POST", path)
            if allows([pattern], request.readings()) and endpoint_of(content.api, request):
                return path
    return None
