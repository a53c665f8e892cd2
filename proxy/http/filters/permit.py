"""What a filter may ask of the gate, about the one request that it serves."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

from egressgate.proxy.content.secret_scan import Shapes
from egressgate.proxy.policy.credentials import Secret
from egressgate.proxy.policy.decision import Decision, Reason
from egressgate.proxy.policy.destination import Destination
from egressgate.proxy.policy.operations import Operation
from egressgate.proxy.policy.refused import Refused
from egressgate.proxy.policy.scanning import SecretKind


class Bodies(Protocol):
    """A request's share of the memory and the threads in which bodies are read."""

    limit: int
    """The largest body that may be held."""

    def take(self, count: int) -> bool:
        """Return whether this many more bytes may be held. They go back by themselves when the request ends."""

    def give_back(self, count: int) -> None: ...

    async def run[T](self, function: Callable[[], T]) -> T:
        """Call a function in a thread."""

    async def pause(self) -> None:
        """Let other clients have a turn."""


class RequestPermit(Protocol):
    bytes_up: int
    bytes_down: int

    @property
    def decision(self) -> Decision: ...

    @property
    def destination(self) -> Destination: ...

    @property
    def secrets(self) -> Mapping[str, Secret]:
        """The secrets of the rule's `credential`, by name."""

    def secret_rejected(self, name: str) -> None:
        """Tell the gate that the origin has answered 401, so that a minted token is not used again."""

    @property
    def bodies(self) -> Bodies: ...

    @property
    def secret_shapes(self) -> Sequence[Shapes]:
        """What a scan looks for."""

    async def refresh_secret_shapes(self) -> None:
        """Bring those up to date, for a filter that needs them before a content rule's decision."""

    def report_redaction(self, kinds: Collection[SecretKind]) -> None:
        """Record that secrets of these kinds were overwritten. That is no refusal."""

    async def admit(self, operations: Sequence[Operation], tokens: int = 0) -> None:
        """Under a content rule, take the decision that has waited for the content, and reserve a model's tokens."""

    def would_allow(self, operation: Operation) -> bool:
        """Return whether a like request could ask for this, if need be with an approval. Nothing is recorded."""

    async def remember_ids(self, ids: Collection[str]) -> None:
        """Save ids that the origin is giving this agent. Await it before the client gets them."""

    async def foreign_ids(self, ids: Collection[str]) -> set[str]:
        """Return those of the ids that this origin has not given this agent, in any run and at any replica."""

    def settle_tokens(self, used: int, *, is_estimate: bool = False) -> None:
        """Record the tokens that were used, and put them in place of any that were reserved."""

    def report_secret(self, kind: SecretKind) -> None:
        """Record that a scan found a secret. Raise `Refused`, unless that is only to be reported."""

    @property
    def must_wait(self) -> bool:
        """Whether no more may be sent until `wait_for_budget` returns."""

    async def wait_for_budget(self) -> None: ...

    def charge(self, count: int) -> None:
        """Take bytes from the rule's upload budget, or raise `Refused`."""

    def note(self, field: str, value: str) -> None:
        """Add a field to the request's closing record."""

    def refuse(self, reason: Reason, detail: str, *, retry_after: int | None = None) -> Refused:
        """Record a refusal, and return the exception to raise."""

    def fail(self, reason: Reason, why: str) -> Refused:
        """Return the exception for a request that is allowed but cannot be delivered."""
