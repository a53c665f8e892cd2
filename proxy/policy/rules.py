"""A rule, and the index that finds the rules for a host in time that does not grow with their number."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.policy.addresses import Network, within
from egressgate.proxy.policy.agents import Audience, includes
from egressgate.proxy.policy.content_rules import ContentRule, GraphqlRule
from egressgate.proxy.policy.destination import Address, Destination, Host, join_authority
from egressgate.proxy.policy.operations import Operation, OperationKind
from egressgate.proxy.policy.patterns import Everything, NamePattern, Pattern, RangePattern, only_host
from egressgate.proxy.policy.request_rules import HttpRequest, RequestPattern, allows, lower_case
from egressgate.proxy.policy.terms import Credential, Limits, Scan


class Protocol(StrEnum):
    WEB = "web"
    TCP = "tcp"

    @classmethod
    def usual_on(cls, port: int) -> "Protocol":
        return cls.WEB if port in (80, 443) else cls.TCP


class Rule(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    id: str
    host: Pattern
    ports: tuple[int, ...] | None
    """None means every port, which only a deny may have."""
    purpose: str | None = None
    resolves_to: tuple[Network, ...] = ()
    host_gateway: bool = False
    """Whether `resolves_to` names the Docker host, whose address only a running proxy knows."""
    expires: datetime | None = None
    """The first moment at which the rule no longer holds."""
    protocol: Protocol | None = None
    inspect: bool = False
    agents: Audience = ()
    requests: tuple[RequestPattern, ...] = ()
    """An empty tuple allows every request. Under `content`, these are the protocol's own unless others were written."""
    ignore_case: bool = False
    """Whether a path or a repository matches in any case. If so, `requests` and `repos` are held in lower case."""
    content: ContentRule | None = None
    scan: Scan | None = None
    credential: Credential | None = None
    more_credentials: tuple[Credential, ...] = ()
    """The rest, if `credential` was written as a list."""
    approval: bool = False
    limits: Limits | None = None
    listen: int | None = None
    """A port of the proxy that leads to this rule's one host and port."""
    team: str | None = None
    """The team whose file it is in. It is None for a top-level rule."""
    owner: str | None = None
    """Whom a developer should ask about a refusal under this rule."""
    message: str | None = None
    """What the rule's author wants such a refusal to say."""
    quiet: bool = False
    """Whether this deny's refusals are left out of the list that a sandbox's user sees. They are still recorded."""
    accept: tuple[str, ...] = ()
    """The codes of the warnings of `check` that the rule's author has accepted."""
    source: str = ""
    """Where it was written, as file:line."""
    public: bool = False
    """Whether this is an allow of `*`, which covers every name that no other allow does."""
    taint: str | None = None
    """The taint that an agent gets by using it."""
    tolerates: tuple[str, ...] = ()

    @property
    def key(self) -> tuple[str, Pattern, tuple[int, ...] | None, Audience]:
        """Return what tells one allow from another. An id is shared by the hosts of one entry, and by some agents."""
        return self.id, self.host, self.ports, self.agents

    @property
    def credentials(self) -> tuple[Credential, ...]:
        return (self.credential, *self.more_credentials) if self.credential else ()

    @property
    def signs_for(self) -> tuple[str, ...]:
        """Return the AWS services for which it signs requests."""
        for credential in self.credentials:
            if credential.sigv4:
                return credential.sigv4
        return ()

    @property
    def restricted(self) -> bool:
        return bool(self.requests or self.approval or self.limits or self.scan or self.taint)

    @property
    def written_requests(self) -> tuple[RequestPattern, ...]:
        """Return `requests`, unless they are only the protocol's own."""
        return () if self.content and self.requests == self.content.own_requests() else self.requests

    @property
    def tolerated(self) -> tuple[str, ...]:
        """Return the taints that an agent may have and still use it. It tolerates its own."""
        return (self.taint, *self.tolerates) if self.taint else self.tolerates

    @property
    def counts_tokens(self) -> bool:
        """Whether it has a budget of a model's tokens."""
        return self.limits is not None and self.limits.tokens is not None

    @property
    def handling(self) -> object:
        """Return what decides the filters that a request gets. Those cannot change once it is under way."""
        denied_fields = self.content.deny if isinstance(self.content, GraphqlRule) else ()
        reading = self.content and (self.content.protocol, denied_fields, getattr(self.content, "advisories", ()))
        return reading, self.counts_tokens, self.scan, self.credentials

    @property
    def only_destination(self) -> Destination | None:
        if self.ports is None or len(self.ports) != 1:
            return None
        host = only_host(self.host)
        return None if host is None else Destination(host, self.ports[0])

    def fits(self, port: int) -> bool:
        return self.ports is None or port in self.ports

    def lists(self, request: HttpRequest) -> bool:
        """Return whether `requests` lets this one in. Raise `Ambiguous` if that is not safe to tell."""
        if not self.requests:
            return True
        readings = request.readings()
        return allows(self.requests, readings.in_lower_case() if self.ignore_case else readings)

    def as_judged(self, operation: Operation) -> Operation:
        """Return the operation with its repository in lower case, if the rule ignores case. A ref's case counts."""
        if not self.ignore_case:
            return operation
        name = lower_case(operation.name) if operation.kind is OperationKind.FETCH else operation.name
        return replace(operation, name=name, repository=operation.repository and lower_case(operation.repository))

    def is_for(self, agent: str | None) -> bool:
        return includes(self.agents, agent)

    def expired(self, now: float) -> bool:
        return self.expires is not None and now >= self.expires.timestamp()

    def names(self, address: Address) -> bool:
        """Return whether the rule lists this address, as its `host` or in `resolves_to`."""
        if isinstance(self.host, RangePattern):
            return address in self.host.network
        return within(address, self.resolves_to)

    def protocol_on(self, port: int) -> Protocol:
        return self.protocol or (Protocol.WEB if self.inspect else Protocol.usual_on(port))


def default_id(host: Pattern, ports: tuple[int, ...] | None) -> str:
    return join_authority(str(host), ",".join(map(str, ports)) if ports else None)


class RuleIndex:
    def __init__(self, rules: Iterable[Rule]) -> None:
        self._exact: dict[str, list[Rule]] = {}
        self._below: dict[str, list[Rule]] = {}
        self._everything: list[Rule] = []
        self.public: list[Rule] = []
        """The public rules. They are in no host's tiers, since whether they apply depends on other indexes too."""
        ranges: dict[tuple[int, int], dict[int, list[Rule]]] = {}
        for rule in rules:
            match rule.host:
                case NamePattern(name, itself, below):
                    if itself:
                        self._exact.setdefault(name, []).append(rule)
                    if below:
                        self._below.setdefault(name, []).append(rule)
                case RangePattern(network):
                    free_bits = network.max_prefixlen - network.prefixlen
                    by_prefix = ranges.setdefault((network.version, free_bits), {})
                    by_prefix.setdefault(int(network.network_address) >> free_bits, []).append(rule)
                case Everything():
                    (self.public if rule.public else self._everything).append(rule)
        self._ranges = sorted(ranges.items())

    def tiers(self, host: Host) -> list[list[Rule]]:
        """Return the rules whose host matches, in groups of equal specificity, the most specific first."""
        if isinstance(host, str):
            tiers = [self._exact[host]] if host in self._exact else []
            while self._below and (host := host.partition(".")[2]):
                if host in self._below:
                    tiers.append(self._below[host])
        else:
            tiers = []
            for (version, free_bits), by_prefix in self._ranges:
                if version == host.version and (rules := by_prefix.get(int(host) >> free_bits)):
                    tiers.append(rules)
        return [*tiers, self._everything] if self._everything else tiers

    def all_tiers(self) -> Iterator[list[Rule]]:
        yield from self._exact.values()
        yield from self._below.values()
        for _, by_prefix in self._ranges:
            yield from by_prefix.values()
        yield from filter(None, (self._everything, self.public))

    def governing(self, host: Host, port: int) -> list[Rule]:
        """Return the most specific rules that match the host and the port, in the policy's order."""
        for tier in self.tiers(host):
            if fitting := [rule for rule in tier if rule.fits(port)]:
                return fitting
        return []

    def wildcard_under(self, host: Host) -> Rule | None:
        """Return a wildcard rule for the names below this one, if there is one."""
        return self._below[host][0] if isinstance(host, str) and host in self._below else None
