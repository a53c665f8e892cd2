"""The questions that are enough to tell two policies apart."""

import itertools
import shlex
from collections.abc import Iterator
from datetime import UTC, datetime

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.policy.agents import Subject
from egressgate.proxy.policy.content_rules import GitRule
from egressgate.proxy.policy.decision import Decision
from egressgate.proxy.policy.destination import Address, Destination, Host
from egressgate.proxy.policy.examples import carrying, may_carry
from egressgate.proxy.policy.patterns import NamePattern, RangePattern
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.request_rules import HttpRequest
from egressgate.proxy.policy.rules import Rule
from egressgate.proxy.review import samples

_MOST_FOR_A_HOST = 200_000
_LONGEST_NAME = 253


class Probe(Struct, frozen=True):
    destination: Destination
    agent: str | None = None
    call: HttpRequest | None = None
    later: float | None = None
    """A Unix time, if it is not asked now."""
    address: Address | None = None

    def put_to(self, policy: Policy, now: float, narrowed_to: Rule | None = None) -> Decision:
        asker = Subject(self.agent, frozenset([narrowed_to.id]) if narrowed_to else None)
        addresses = () if self.address is None else (self.address,)
        return policy.decide(self.destination, self.later or now, addresses, asker=asker, call=self.call)

    @property
    def arguments(self) -> list[str]:
        """Of `egressgate explain`."""
        flags = {
            "--method": self.call and self.call.method,
            "--operation": self.call and self.call.operations and self.call.operations[0].spelling,
            "--agent": self.agent,
            "--address": self.address and str(self.address),
            "--at": self.later and datetime.fromtimestamp(self.later, UTC).isoformat().replace("+00:00", "Z"),
        }
        target = f"https://{self.destination}{self.call.target}" if self.call else str(self.destination)
        words = [word for flag, value in flags.items() if value for word in (flag, str(value))]
        return [*words, "--", target] if target.startswith("-") else [target, *words]

    def __str__(self) -> str:
        return shlex.join(["egressgate", "explain", *self.arguments])


class Probes:
    def __init__(self, old: Policy, new: Policy, now: float) -> None:
        self._policies, self._now = (old, new), now
        self._rules = [rule for policy in self._policies for rule in (*policy.allows, *policy.denies)]
        ranges = (rule.host.network for rule in self._rules if isinstance(rule.host, RangePattern))
        self.addresses = samples.Addresses({*ranges, *(net for rule in self._rules for net in rule.resolves_to)})

    def hosts(self) -> Iterator[Host]:
        """One of each kind on which the two do not have the very same rules."""
        old, new = self._policies
        same_settings = _settings(old) == _settings(new)
        for host in itertools.chain(self._names(), self.addresses):
            if not same_settings or _view(old, host) != _view(new, host):
                yield host

    def about(self, host: Host) -> Iterator[Probe]:
        """The plainest first. Raises `TooIntricate`."""
        views = (policy.rules_about(host) for policy in self._policies)
        rules = [rule for tiers, denies in views for rule in itertools.chain(*tiers, denies)]
        ports = dict.fromkeys([443, *sorted(port for rule in rules for port in rule.ports or ()), 80])
        ports.update(dict.fromkeys(itertools.islice((port for port in range(65535, 0, -1) if port not in ports), 1)))
        for port in ports:
            here = [rule for rule in rules if rule.fits(port)]
            patterns = [pattern for rule in here for pattern in rule.requests]
            # A rule's own `requests` may allow git's without naming them.
            patterns += [
                each for rule in here if isinstance(rule.content, GitRule) for each in rule.content.own_requests()
            ]
            ends = {rule.expires.timestamp() for rule in here if rule.expires and not rule.expired(self._now)}
            times: list[float | None] = [None, *sorted(ends)]
            agents = samples.agents_for(rule.agents for rule in here)
            calls: list[HttpRequest | None] = [*samples.calls_for(patterns)] if patterns else [None]
            calls += _with_operations(calls, here)
            if len(times) * len(agents) * len(calls) > _MOST_FOR_A_HOST:
                raise samples.TooIntricate
            for later, agent, call in itertools.product(times, agents, calls):
                yield Probe(Destination(host, port), agent, call, later)

    def _names(self) -> Iterator[str]:
        patterns = [rule.host for rule in self._rules if isinstance(rule.host, NamePattern)]
        names = dict.fromkeys(pattern.name for pattern in patterns)
        yield from names
        for name in dict.fromkeys(pattern.name for pattern in patterns if pattern.below):
            stem = "any" if len(name) < _LONGEST_NAME - 10 else "x"
            yield samples.unused(stem, lambda label: f"{label}.{name}" in names) + f".{name}"  # noqa: B023
        endings = {name.rpartition(".")[2] for name in names if name.count(".") < 1 or name.startswith("unlisted.")}
        yield "unlisted." + samples.unused("example", endings.__contains__)


def _with_operations(calls: list[HttpRequest | None], rules: list[Rule]) -> list[HttpRequest]:
    """Return each kind of operation in each kind of request that could carry it to a content rule."""
    contents = [rule.content for rule in rules if rule.content]
    operations = samples.operations_for(contents)
    carriers = [call for call in calls if call and call.method == "POST"] if operations else []
    if len(carriers) * len(operations) > _MOST_FOR_A_HOST:
        raise samples.TooIntricate
    return [carrying(call, each) for call in carriers for each in operations if may_carry(call, each)]


def _settings(policy: Policy) -> object:
    return policy.mode, policy.asks_by_default, policy.requires_identity


def _view(policy: Policy, host: Host) -> object:
    tiers, denies = policy.rules_about(host)
    return [[replace(rule, source="", purpose=None, accept=()) for rule in rules] for rules in (*tiers, denies)]
