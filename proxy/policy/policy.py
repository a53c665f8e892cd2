"""The policy and its decision. A deny always wins, the most specific allow applies, and the rest is refused."""

import hashlib
import itertools
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from functools import cached_property, partial

import msgspec
from msgspec.structs import asdict, replace

from egressgate.proxy.common.text import plural, printable
from egressgate.proxy.policy import agents, aws_requests, request_rules
from egressgate.proxy.policy.addresses import address_forms
from egressgate.proxy.policy.agents import NOBODY, Subject
from egressgate.proxy.policy.content_decision import judge_operations
from egressgate.proxy.policy.decision import MUST_ASK, Decision, Reason, Verdict
from egressgate.proxy.policy.destination import Address, Destination, Host, Malformed, parse_address
from egressgate.proxy.policy.examples import requests_for
from egressgate.proxy.policy.expectations import Expectation, Failure
from egressgate.proxy.policy.operations import Operation, OperationKind, parse_operation
from egressgate.proxy.policy.patterns import NamePattern
from egressgate.proxy.policy.request_rules import HttpRequest
from egressgate.proxy.policy.rules import Rule, RuleIndex
from egressgate.proxy.policy.shadowing import cancellations
from egressgate.proxy.policy.stripping import fold_name
from egressgate.proxy.policy.targets import parse_target, parse_url
from egressgate.proxy.policy.vetting import OFFLINE, NetworkContext, vet

_NO_IDENTITY = "This proxy needs an identity. Put a token in the proxy's URL: http://AGENT:TOKEN@proxy."
# When no rule fits, the refusal gives the latest of these reasons, since that rule came closest to fitting.
_MISMATCH_ORDER = (
    Reason.WRONG_AGENT,
    Reason.OUT_OF_SCOPE,
    Reason.EXPIRED,
    Reason.REQUEST_NOT_ALLOWED,
    Reason.AMBIGUOUS_REQUEST,
)


class Mode(StrEnum):
    ENFORCE = "enforce"
    REPORT = "report"


class Policy:
    """A loaded `egress.yaml` with its includes. It never changes; a reload makes another."""

    def __init__(
        self,
        allows: Iterable[Rule],
        denies: Iterable[Rule],
        mode: Mode = Mode.ENFORCE,
        *,
        asks_by_default: bool = False,
        requires_identity: bool = False,
        tests: Iterable[Expectation] = (),
    ) -> None:
        self.allows = tuple(allows)
        self.denies = tuple(denies)
        self.mode = mode
        self.asks_by_default = asks_by_default
        self.requires_identity = requires_identity
        self.tests = tuple(tests)
        self.digest = self._digest()
        """A hash of the policy's meaning. Comments, layout and spelling do not change it."""
        self.forwards = {rule.listen: to for rule in self.allows if rule.listen and (to := rule.only_destination)}
        """The destination of each `listen` port."""
        self._allows = RuleIndex(self.allows)
        self._denies = RuleIndex(self.denies)
        self._expiries = {rule.expires.timestamp() for rule in self.allows if rule.expires}

    def __str__(self) -> str:
        rules = f"{plural(len(self.allows), 'allow rule')}, {plural(len(self.denies), 'deny rule')}"
        return f"{rules}, mode {self.mode}, digest {self.digest}"

    def to_dict(self) -> dict[str, str | int]:
        return {"digest": self.digest, "mode": self.mode, "allows": len(self.allows), "denies": len(self.denies)}

    def decide(
        self,
        destination: Destination,
        now: float,
        addresses: Sequence[Address] = (),
        site: NetworkContext = OFFLINE,
        *,
        asker: Subject = NOBODY,
        call: HttpRequest | None = None,
    ) -> Decision:
        """Judge a destination at the Unix time `now`, and the addresses that its name resolved to, if given.

        `site` is what the proxy knows of its own network, `asker` is the client, and `call` is the HTTP request.
        Without a request this is a tunnel, which a rule with `requests` lets in so that each request can be judged.
        """
        host, port = destination.host, destination.port
        if self.requires_identity and asker.agent is None:
            return Decision.refusal(Reason.IDENTITY_REQUIRED, _NO_IDENTITY, destination)
        if isinstance(host, str) and (deny := self._matching_deny(host, port, asker)):
            return _denied(destination, deny)
        rules = self._allows.governing(host, port)
        decision = _choose(rules, destination, now, asker, call) if rules else self._by_default(destination, asker)
        if call and call.operations and decision.verdict is not Verdict.DENY:
            reaches = partial(self._provider_may_fetch, now=now, subject=asker)
            decision = judge_operations(decision, call.operations, reaches, reports=self.reports(decision, asker))
        return self.check_addresses(decision, destination, addresses if isinstance(host, str) else (host,), site, asker)

    def reports(self, decision: Decision, subject: Subject) -> bool:
        """Return whether content that the rule refuses is only reported. No secret of the proxy's is lent to it."""
        has_credential = decision.matched is not None and decision.matched.credential is not None
        return self.mode is Mode.REPORT and subject.rules is None and not has_credential

    def check_addresses(
        self,
        decision: Decision,
        destination: Destination,
        addresses: Sequence[Address],
        site: NetworkContext,
        asker: Subject,
    ) -> Decision:
        """Return the decision on a name, or the refusal that one of its addresses earns. `decide` ends with this."""
        for address in addresses:
            if deny := self._matching_deny(address, destination.port, asker):
                return _denied(destination, deny, address)
        return vet(decision, addresses, destination.port, site) or decision

    def explain(
        self,
        target: str,
        now: float,
        addresses: Iterable[str] = (),
        site: NetworkContext = OFFLINE,
        *,
        agent: str | None = None,
        method: str | None = None,
        operation: str | None = None,
    ) -> Decision:
        """Decide on a URL or `host:port` as a person gives it. Raises `Malformed` for `addresses` or `operation`.

        An `operation`, such as push:refs/heads/main, is judged at the URL's path. With no path, the answer is the most
        open one of all the paths that the host's rules allow.
        """
        resolved = [parse_address(address) for address in addresses]
        try:
            destination, call = parse_target(target), None
            if "://" in target or method:
                path = parse_url(target.strip(" ")).path.partition("#")[0] if "://" in target else "/"
                call = HttpRequest((method or "GET").upper(), path)
        except Malformed as error:
            return Decision.malformed(error)
        subject = Subject(None if agent == agents.ANONYMOUS else agent)
        calls = [call]
        if operation:
            calls = [
                *requests_for(parse_operation(operation), call.target if call else "/", self.governing(destination))
            ]
        decisions = (self.decide(destination, now, resolved, site, asker=subject, call=each) for each in calls)
        return max(decisions, key=lambda each: (each.verdict.openness, each.operation is not None))

    def failures(self, now: float) -> Iterator[Failure]:
        """Run the policy's own tests, and yield those that fail."""
        for test in self.tests:
            decision = self.explain(
                test.target, now, test.addresses, agent=test.agent, method=test.method, operation=test.operation
            )
            if decision.verdict.openness != test.verdict.openness:
                yield Failure(test, decision)

    def rules_about(self, host: Host) -> tuple[list[list[Rule]], list[Rule]]:
        """Return the allows that match a host, grouped with the most specific first, and the denies that match it."""
        forms = (host,) if isinstance(host, str) else address_forms(host)
        denies = [rule for form in forms for tier in self._denies.tiers(form) for rule in tier]
        return list(self._allows.tiers(host)), denies

    def governing(self, destination: Destination) -> list[Rule]:
        return self._allows.governing(destination.host, destination.port)

    def next_expiry(self, now: float) -> float:
        return min((moment for moment in self._expiries if moment > now), default=float("inf"))

    def cancellations(self) -> Iterator[tuple[Rule, Rule]]:
        return cancellations(self._allows)

    def _provider_may_fetch(self, operation: Operation, now: float, subject: Subject) -> bool:
        """Return whether the agent could itself fetch all that a provider would for this URL or domain."""

        def is_open(destination: Destination, request: HttpRequest | None) -> bool:
            decision = self.decide(destination, now, asker=subject, call=request)
            rule = decision.matched
            # Nobody reads the provider's request, so a rule that would have to read it allows nothing.
            return decision.passes and not (rule and (rule.content or (rule.requests and request is None)))

        if operation.kind is OperationKind.URL:
            return is_open(parse_target(operation.name), HttpRequest("GET", operation.path))
        names = itertools.chain([operation.name], self._names_below(operation.name))
        return all(is_open(Destination(host, 443), None) for name in names for host in (name, f"*.{name}"))

    def _names_below(self, domain: str) -> Iterator[str]:
        """Yield the names below a domain that a rule mentions. Any other is judged as an unlisted name below one is."""
        names, ending = self._names_backwards, f".{domain}"[::-1]
        for at in range(bisect_left(names, ending), bisect_left(names, f"{ending}~")):
            yield names[at][::-1]

    @cached_property
    def _names_backwards(self) -> list[str]:
        hosts = (rule.host for rule in (*self.allows, *self.denies))
        return sorted({host.name[::-1] for host in hosts if isinstance(host, NamePattern)})

    def _matching_deny(self, host: Host, port: int, subject: Subject) -> Rule | None:
        for form in (host,) if isinstance(host, str) else address_forms(host):
            for tier in self._denies.tiers(form):
                for rule in tier:
                    if rule.fits(port) and agents.includes(rule.agents, subject.agent):
                        return rule
        return None

    def _by_default(self, destination: Destination, subject: Subject) -> Decision:
        refusal = Decision.refusal(Reason.DEFAULT_DENY, self._why_no_rule(destination), destination)
        if subject.rules is not None:  # A token that is narrowed to some rules gets nothing by default.
            return replace(refusal, detail=f"{refusal.detail} This token would also need that rule: see --rule.")
        if self.asks_by_default:
            return replace(refusal, verdict=Verdict.ASK, reason=Reason.APPROVAL_REQUIRED, detail=MUST_ASK)
        if self.mode is Mode.REPORT and self._is_unlisted_name(destination.host):
            return replace(refusal, verdict=Verdict.WOULD_DENY)
        return refusal

    def _is_unlisted_name(self, host: Host) -> bool:
        return isinstance(host, str) and not self._allows.closest(host) and not self._denies.closest(host)

    def _why_no_rule(self, destination: Destination) -> str:
        fix = f'If it is needed, add "{destination}" under `allow` in the egress policy.'
        if rule := self._allows.closest(destination.host):
            return f"Rule {rule.id} allows this host, but not on port {destination.port}. {fix}"
        if rule := self._allows.wildcard_under(destination.host):
            return f"Rule {rule.id} covers the names below {destination.host}, but not that name itself. {fix}"
        return f"No rule allows it. {fix}"

    def _digest(self) -> str:
        digest = hashlib.sha256(
            self.mode.encode() + b" ask" * self.asks_by_default + b" identity" * self.requires_identity
        )
        encoder = msgspec.json.Encoder(enc_hook=str)
        for rules in (self.allows, self.denies):
            digest.update(b"\n")
            for rule in rules:
                digest.update(encoder.encode(_for_digest(rule)))
        return digest.hexdigest()[:16]


def _for_digest(rule: Rule) -> Rule:
    """Return the rule as the digest sees it. An unused key is left out, so that older policies keep their digests."""
    credential = rule.credential and asdict(rule.credential)
    if credential and (keep := credential.pop("keep")):
        credential["keep"] = sorted(set(map(fold_name, keep)))
    for key in ("query", "sigv4"):
        if credential and not credential[key]:
            del credential[key]
    limits = rule.limits and asdict(rule.limits)
    if limits and not limits["tokens"]:
        del limits["tokens"]
    return replace(rule, source="", accept=(), credential=credential, limits=limits)


def _choose(
    rules: list[Rule], destination: Destination, now: float, subject: Subject, request: HttpRequest | None
) -> Decision:
    """Decide by the first of `rules` that fits. If none does, refuse: a wider rule is never tried."""
    mismatches = []
    for rule in rules:
        if (mismatch := _mismatch(rule, now, subject, request)) is None:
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


def _mismatch(rule: Rule, now: float, subject: Subject, request: HttpRequest | None) -> tuple[Reason, str] | None:
    if rule.agents and not agents.includes(rule.agents, subject.agent):
        who = f"the agent {subject.agent}" if subject.agent else "a client with no identity"
        return Reason.WRONG_AGENT, f"Rule {rule.id} is not for {who}. Use another token, or widen the rule's `agents`."
    if subject.rules is not None and rule.id not in subject.rules:
        return Reason.OUT_OF_SCOPE, f"This token is not for rule {rule.id}. Issue one with that --rule."
    if rule.expired(now):
        return Reason.EXPIRED, f"Rule {rule.id} ended at {rule.expires:%Y-%m-%d %H:%M} UTC. Extend its `expires`."
    try:
        return _request_mismatch(rule, request) if request else None
    except request_rules.Ambiguous as error:
        return Reason.AMBIGUOUS_REQUEST, f"Rule {rule.id} cannot judge this request: {error}. Write it plainly."


def _request_mismatch(rule: Rule, request: HttpRequest) -> tuple[Reason, str] | None:
    if rule.requests and not request_rules.allows(rule.requests, request.readings()):
        if rule.content and not rule.written_requests:
            return Reason.REQUEST_NOT_ALLOWED, f"Rule {rule.id} allows only {rule.content.scope}."
        listed = printable(", ".join(map(str, rule.requests)))
        return Reason.REQUEST_NOT_ALLOWED, f"Rule {rule.id} allows only these `requests`: {listed}."
    if rule.signs_for and not aws_requests.stays_within(request, str(rule.host), rule.requests):
        detail = "does not allow the other objects that this request names, such as a copy's source"
        return Reason.REQUEST_NOT_ALLOWED, f"Rule {rule.id} {detail}."
    return None


def _denied(destination: Destination, deny: Rule, address: Address | None = None) -> Decision:
    what = "it" if address is None else f"the address {address}"
    detail = f"Rule {deny.id} under `deny_explicit` forbids {what}, and a deny wins over every allow."
    refusal = Decision.refusal(Reason.EXPLICIT_DENY, detail, destination)
    return replace(refusal, matched=deny, address=None if address is None else str(address))
