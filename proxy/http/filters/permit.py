"""What a filter may ask of the gate, about the one request that it serves."""

from typing import Protocol

from egressgate.proxy.policy.decision import Decision, Reason
from egressgate.proxy.policy.destination import Destination
from egressgate.proxy.policy.refused import Refused


class RequestPermit(Protocol):
    bytes_up: int
    bytes_down: int

    @property
    def decision(self) -> Decision: ...

    @property
    def destination(self) -> Destination: ...

    @property
    def secret(self) -> str | None:
        """The secret of the rule's `credential`."""

    @property
    def must_wait(self) -> bool:
        """Whether no more may be sent until `wait_for_budget` returns."""

    async def wait_for_budget(self) -> None: ...

    def charge(self, count: int) -> None:
        """Take bytes from the rule's upload budget, or raise `Refused`."""

    def note(self, field: str, value: str) -> None:
        """Add a field to the request's closing record."""

    def refuse(self, reason: Reason, detail: str) -> Refused:
        """Record a refusal, and return the exception to raise."""

    def fail(self, reason: Reason, why: str) -> Refused:
        """Return the exception for a request that is allowed but cannot be delivered."""
