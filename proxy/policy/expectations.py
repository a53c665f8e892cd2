"""A policy's own `tests`: what its authors expect it to say."""

from msgspec import Struct

from egressgate.proxy.policy.decision import Decision, Verdict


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
