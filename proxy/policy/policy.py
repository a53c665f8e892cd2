"""Deciding. A deny always wins, the most specific allow governs, and everything else is refused."""

import hashlib
from collections.abc import Iterable, Sequence
from enum import StrEnum

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from proxy.policy.addresses import Kind, Network, classify, faces, within
from proxy.policy.decision import Decision, Reason, Verdict
from proxy.policy.destination import Address, Destination, Host, Malformed, parse_address
from proxy.policy.request import parse_target
from proxy.policy.rules import Rule, RuleIndex
from proxy.text import plural


class Mode(StrEnum):
    ENFORCE = "enforce"
    REPORT = "report"


class Site(Struct, frozen=True):
    """What a running proxy knows about where it stands. Offline, nothing is known."""

    own: frozenset[Destination] = frozenset()
    """Address-and-port pairs that lead back to the proxy."""
    sandboxes: tuple[Network, ...] = ()
    host_gateway: tuple[Address, ...] = ()


OFFLINE = Site()


class Policy:
    """A loaded `egress.yaml` with its includes. It never changes; a reload makes another."""

    def __init__(self, allows: Iterable[Rule], denies: Iterable[Rule], mode: Mode = Mode.ENFORCE) -> None:
        self.allows = tuple(allows)
        self.denies = tuple(denies)
        self.mode = mode
        self.digest = self._digest()
        """Names the policy's meaning: comments, layout and spelling do not change it."""
        self._allows = RuleIndex(self.allows)
        self._denies = RuleIndex(self.denies)
        self._expiries = {rule.expires.timestamp() for rule in self.allows if rule.expires}

    def __str__(self) -> str:
        rules = f"{plural(len(self.allows), 'allow rule')}, {plural(len(self.denies), 'deny rule')}"
        return f"{rules}, mode {self.mode}, digest {self.digest}"

    def to_dict(self) -> dict[str, str | int]:
        return {
            "digest": self.digest,
            "mode": self.mode,
            "allows": len(self.allows),
            "denies": len(self.denies),
        }

    def decide(
        self, destination: Destination, now: float, addresses: Sequence[Address] = (), site: Site = OFFLINE
    ) -> Decision:
        """Judge a destination at the Unix time `now`, and the addresses that its name resolved to, if given."""
        host, port = destination.host, destination.port
        if isinstance(host, str):
            if deny := self._deny_of(host, port):
                return _denied(destination, deny)
        else:
            addresses = (host,)
        for address in addresses:
            if deny := self._deny_of(address, port):
                return _denied(destination, deny, address)
        decision = self._find_allow(destination, now)
        for address in addresses:
            if refusal := _vet(decision, address, port, site):
                return refusal
        return decision

    def explain(self, target: str, now: float, addresses: Iterable[str] = (), site: Site = OFFLINE) -> Decision:
        """Decide on a URL or `host:port` as a person gives it. Raises `Malformed` only for `addresses`."""
        resolved = [parse_address(address) for address in addresses]
        try:
            return self.decide(parse_target(target), now, resolved, site)
        except Malformed as error:
            return Decision.malformed(error)

    def next_expiry(self, now: float) -> float:
        return min((moment for moment in self._expiries if moment > now), default=float("inf"))

    def _deny_of(self, host: Host, port: int) -> Rule | None:
        for face in (host,) if isinstance(host, str) else faces(host):
            if rules := self._denies.governing(face, port):
                return rules[0]
        return None

    def _find_allow(self, destination: Destination, now: float) -> Decision:
        host, port = destination.host, destination.port
        rules = self._allows.governing(host, port)
        for rule in rules:
            if not rule.expired(now):
                return Decision(verdict=Verdict.ALLOW, reason=Reason.ALLOWED, host=str(host), port=port, matched=rule)
        if rules:  # A miss among the most specific rules never falls through to a wider one.
            detail = f"Rule {rules[0].id} ended at {rules[0].expires:%Y-%m-%d %H:%M} UTC. Extend its `expires`."
            return replace(Decision.refusal(Reason.EXPIRED, detail, destination), matched=rules[0])
        refusal = Decision.refusal(Reason.DEFAULT_DENY, self._why_no_rule(destination), destination)
        if self.mode is Mode.REPORT and self._is_unlisted_name(host):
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
        digest = hashlib.sha256(self.mode.encode())
        encoder = msgspec.json.Encoder(enc_hook=str)
        for rules in (self.allows, self.denies):
            digest.update(b"\n")
            for rule in rules:
                digest.update(encoder.encode(replace(rule, source="")))
        return digest.hexdigest()[:16]


def _denied(destination: Destination, deny: Rule, address: Address | None = None) -> Decision:
    what = "it" if address is None else f"the address {address}"
    detail = f"Rule {deny.id} under `deny_explicit` forbids {what}, and a deny wins over every allow."
    refusal = Decision.refusal(Reason.EXPLICIT_DENY, detail, destination)
    return replace(refusal, matched=deny, address=None if address is None else str(address))


def _vet(decision: Decision, address: Address, port: int, site: Site) -> Decision | None:
    """The refusal that this address earns, if any."""
    kind, rule = classify(address), decision.matched
    if kind is Kind.METADATA:
        reason, why = (
            Reason.METADATA_ADDRESS,
            "is a link-local or cloud metadata address. No rule can allow it.",
        )
    elif kind is Kind.NOT_A_HOST:
        reason, why = Reason.FORBIDDEN_ADDRESS, "is not the address of one host. No rule can allow it."
    elif site.own and Destination(address, port) in site.own:
        reason, why = Reason.FORBIDDEN_ADDRESS, f"with port {port} is the proxy itself. No rule can allow it."
    elif site.sandboxes and any(within(face, site.sandboxes) for face in faces(address)):
        reason, why = Reason.FORBIDDEN_ADDRESS, "is on a sandbox network. No rule can allow it."
    elif kind is Kind.PUBLIC or not decision.passes:
        return None
    elif rule is None:
        reason, why = (
            Reason.PRIVATE_ADDRESS,
            "is not public. Allow the name, with that address in `resolves_to`.",
        )
    elif rule.names(address) or (rule.host_gateway and address in site.host_gateway):
        return None
    else:
        reason = Reason.PRIVATE_ADDRESS
        why = f"is not public. If that is expected, add it or its range to `resolves_to` in rule {rule.id}."
    return decision.overruled(reason, f"{address} {why}", address=str(address))
