"""What a change to a policy opens and closes. Both policies are asked, so it cannot disagree with the proxy."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.policy.decision import Decision
from egressgate.proxy.policy.destination import Destination
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.rules import Rule
from egressgate.proxy.review.probes import Probe, Probes
from egressgate.proxy.review.samples import TooIntricate
from egressgate.proxy.review.verdict_changes import EVERYWHERE, Direction, VerdictChange, verdict_changes

_UNDECIDED = VerdictChange(
    Direction.WIDER, "undecided", "has too many overlapping patterns to compare, so review it by hand"
)
_OWN_BUDGET = VerdictChange(Direction.WIDER, "limits", "has a budget of its own, where it shared one")


class Change(Struct, frozen=True):
    shift: VerdictChange
    example: Probe
    before: Decision
    after: Decision

    @property
    def rule(self) -> Rule | None:
        """The one to look at."""
        if self.shift.kind in EVERYWHERE:
            return None
        if self.shift.kind == "deny" and self.shift.direction is Direction.WIDER:
            return self.before.matched
        return self.after.matched or self.before.matched

    @property
    def lets_through(self) -> bool:
        """Before or after. Such an example says more than one that is refused by both."""
        return bool(self.before.verdict.openness or self.after.verdict.openness)

    def to_dict(self) -> dict[str, object]:
        rule = {"rule": self.rule and self.rule.id, "source": self.rule and self.rule.source}
        answers = {"before": self.before.to_dict(), "after": self.after.to_dict()}
        return {**self.shift._asdict(), **rule, "example": self.example.arguments, **answers}


def diff(old: Policy, new: Policy, now: float) -> list[Change]:
    """Each kind of change to each rule once, with the plainest example. Widenings come first."""
    found: dict[object, Change] = {}
    for change in _Comparison(old, new, now).changes():
        rules = (change.before.rule, change.after.rule) if change.rule else None
        key = (change.shift[:2], change.rule) if change.shift.kind == "deny" else (change.shift, rules)
        if key not in found or (change.lets_through and not found[key].lets_through):
            found[key] = change
    return sorted(found.values(), key=lambda change: list(Direction).index(change.shift.direction))


class _Comparison:
    def __init__(self, old: Policy, new: Policy, now: float) -> None:
        self._old, self._new, self._now = old, new, now
        self._probes = Probes(old, new, now)
        self._heirs: defaultdict[str, dict[str | None, Change]] = defaultdict(dict)
        """For each old rule with limits, the new rules that take over from it."""

    def changes(self) -> Iterator[Change]:
        for host in self._probes.hosts():
            try:
                for probe in self._probes.about(host):
                    yield from self._at(probe)
            except TooIntricate:
                yield Change(_UNDECIDED, probe := Probe(Destination(host, 443)), *self._answers(probe))
        kept = {rule.id for rule in self._new.allows}
        for old, heirs in self._heirs.items():
            if len(heirs.keys() | ({old} & kept)) > 1:
                yield from (change for heir, change in heirs.items() if heir != old)

    def _answers(self, probe: Probe) -> tuple[Decision, Decision]:
        return probe.put_to(self._old, self._now), probe.put_to(self._new, self._now)

    def _at(self, probe: Probe) -> Iterator[Change]:
        before, after = self._answers(probe)
        yield from self._between(probe, before, after)
        if before.verdict.openness and after.verdict.openness:
            if before.matched and before.matched.limits and after.matched and after.matched.limits:
                self._heirs[before.matched.id].setdefault(after.rule, Change(_OWN_BUDGET, probe, before, after))
            yield from self._for_narrowed_tokens(probe, after)

    def _between(
        self, probe: Probe, before: Decision, after: Decision, old: Rule | None = None, new: Rule | None = None
    ) -> Iterator[Change]:
        """`old` and `new` are what the asker's token is narrowed to, under each policy."""
        yield from (Change(shift, probe, before, after) for shift in verdict_changes(before, after))
        were, are = (set(answer.matched.resolves_to if answer.matched else ()) for answer in (before, after))
        if before.verdict.openness and after.verdict.openness and were != are:
            for address in (
                a for network in sorted(were ^ are, key=str) for a in self._probes.addresses.within(network)
            ):
                there = replace(probe, address=address)
                answers = there.put_to(self._old, self._now, old), there.put_to(self._new, self._now, new)
                yield from (
                    Change(shift, there, *answers) for shift in verdict_changes(*answers) if shift.kind == "addresses"
                )

    def _for_narrowed_tokens(self, probe: Probe, after: Decision) -> Iterator[Change]:
        """A twin that never comes first still serves a token that is narrowed to it."""
        for rule in self._new.governing(probe.destination):
            if rule is after.matched or not (answer := probe.put_to(self._new, self._now, rule)).verdict.openness:
                continue
            widenings = []
            for former in (None, *self._old.governing(probe.destination)):
                changes = self._between(probe, probe.put_to(self._old, self._now, former), answer, former, rule)
                widenings.append([change for change in changes if change.shift.direction is Direction.WIDER])
            for change in widenings[0] if all(widenings) else ():
                summary = f"{change.shift.summary}, for a token that is narrowed to it"
                yield replace(change, shift=change.shift._replace(summary=summary))
