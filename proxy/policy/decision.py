"""A decision: one immutable value, used for the response, the record, the metric and `explain`."""

from enum import StrEnum, auto

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.common.errors import EgressError
from egressgate.proxy.policy.destination import Destination, Malformed, join_authority
from egressgate.proxy.policy.rules import Protocol, Rule
from egressgate.proxy.policy.taints import Taint

MUST_ASK = "It waits until someone runs `egressgate approvals approve`."
SEND_A_TOKEN = "Put a token in the proxy's URL: http://AGENT:TOKEN@proxy."


class Verdict(StrEnum):
    ALLOW = auto()
    DENY = auto()
    ASK = auto()
    WOULD_DENY = auto()

    @property
    def openness(self) -> int:
        """Return a rank for comparisons: 0 if traffic is refused, 1 if it waits for approval, and 2 if it passes."""
        return 0 if self is Verdict.DENY else 1 if self is Verdict.ASK else 2


class Reason(StrEnum):
    """The stable code for why a decision was made. A test checks that `docs/policy.md` explains each one."""

    # What the policy says.
    ALLOWED = auto()
    DEFAULT_DENY = auto()
    EXPLICIT_DENY = auto()
    EXPIRED = auto()
    PRIVATE_ADDRESS = auto()
    METADATA_ADDRESS = auto()
    FORBIDDEN_ADDRESS = auto()
    WRONG_AGENT = auto()
    OUT_OF_SCOPE = auto()
    REQUEST_NOT_ALLOWED = auto()
    AMBIGUOUS_REQUEST = auto()
    CONTENT_NOT_ALLOWED = auto()
    PACKAGE_NOT_ALLOWED = auto()
    PACKAGE_TOO_NEW = auto()
    PACKAGE_MALICIOUS = auto()
    SECRET_DETECTED = auto()
    TAINTED = auto()
    IDENTITY_REQUIRED = auto()
    TEAM_NOT_LOADED = auto()
    APPROVAL_REQUIRED = auto()
    # What people said, and what is left of a budget.
    BAD_TOKEN = auto()
    HALTED = auto()
    APPROVED = auto()
    APPROVAL_DENIED = auto()
    APPROVAL_TIMEOUT = auto()
    TOO_MANY_APPROVALS = auto()
    REQUEST_LIMIT = auto()
    UPLOAD_LIMIT = auto()
    TOKEN_LIMIT = auto()
    # What the client did.
    UNSAFE_FOR_CREDENTIAL = auto()
    MALFORMED = auto()
    NAME_MISMATCH = auto()
    NAME_MISSING = auto()
    PROTOCOL_MISMATCH = auto()
    DIRECT_DNS = auto()
    HEAD_TOO_LARGE = auto()
    HEAD_TIMEOUT = auto()
    CONTENT_UNREADABLE = auto()
    WEBSOCKET_DECLINED = auto()
    BODY_TOO_LARGE = auto()
    TOO_MANY_CONNECTIONS = auto()
    # What went wrong in the proxy.
    AUDIT_FAILED = auto()
    STORE_FAILED = auto()
    SECRET_UNAVAILABLE = auto()
    ADVISORIES_UNAVAILABLE = auto()
    INTERNAL_ERROR = auto()
    # What went wrong beyond it.
    DNS_FAILED = auto()
    CONNECT_FAILED = auto()
    CONNECT_TIMEOUT = auto()
    ORIGIN_ERROR = auto()
    UPSTREAM_UNREACHABLE = auto()
    UPSTREAM_AUTH_FAILED = auto()
    UPSTREAM_REFUSED = auto()
    # How an allowed connection ended, if by none of the above.
    DONE = auto()
    CA_NOT_TRUSTED = auto()
    RESET = auto()
    IDLE_TIMEOUT = auto()
    REVOKED = auto()
    SHUTDOWN = auto()


class Decision(Struct, frozen=True, kw_only=True):
    verdict: Verdict
    reason: Reason
    host: str = ""
    """The normalised host, or the escaped text if it is malformed. It is empty if the client never named one."""
    port: int | None = None
    matched: Rule | None = None
    address: str | None = None
    """The address that caused a refusal."""
    unlisted: tuple[str, ...] = ()
    """With `private_address`, every non-public address of the name that its rule does not list."""
    presented: str | None = None
    """The SNI or Host that disagreed with `host`; empty if there was none."""
    operation: str | None = None
    """The operation that was refused, or else those that were judged. It is escaped and cut short."""
    secret_kind: str | None = None
    """The kind of secret that a scan found."""
    detail: str = ""
    """A message that says why, and what to do about it."""
    retry_after: int | None = None
    """Seconds until a limit has room again."""
    team_owner: str | None = None
    """The owner of the agent's team, if no rule governs the destination."""
    taints: tuple[Taint, ...] = ()
    """The agent's taints that close this, unless a person lets it through."""

    @classmethod
    def refusal(cls, reason: Reason, detail: str, destination: Destination | None = None) -> "Decision":
        host, port = (str(destination.host), destination.port) if destination else ("", None)
        return cls(verdict=Verdict.DENY, reason=reason, host=host, port=port, detail=detail)

    @classmethod
    def malformed(cls, error: Malformed) -> "Decision":
        return cls(verdict=Verdict.DENY, reason=Reason.MALFORMED, host=error.host, detail=sentence(str(error)))

    def overruled(
        self, reason: Reason, detail: str, *, address: str | None = None, presented: str | None = None
    ) -> "Decision":
        """Return a refusal of the same destination under the same rule, for when a later check fails."""
        return replace(self, verdict=Verdict.DENY, reason=reason, detail=detail, address=address, presented=presented)

    @property
    def passes(self) -> bool:
        return self.verdict is Verdict.ALLOW or self.verdict is Verdict.WOULD_DENY

    @property
    def rule(self) -> str | None:
        return self.matched.id if self.matched else None

    @property
    def purpose(self) -> str | None:
        return self.matched.purpose if self.matched else None

    @property
    def owner(self) -> str | None:
        """Return whom to ask about this refusal."""
        if self.verdict is Verdict.ALLOW:
            return None
        return self.matched.owner if self.matched else self.team_owner

    @property
    def message(self) -> str | None:
        return self.matched.message if self.matched and self.verdict is not Verdict.ALLOW else None

    @property
    def explanation(self) -> str:
        """Return all that a developer is told: the detail, the rule's own message, and whom to ask."""
        return " ".join(filter(None, (self.detail, self.message, self.owner and f"Ask {self.owner}.")))

    @property
    def inspect(self) -> bool:
        return self.matched is not None and self.matched.inspect

    @property
    def protocol(self) -> Protocol:
        port = self.port or 0
        return self.matched.protocol_on(port) if self.matched else Protocol.usual_on(port)

    @property
    def target(self) -> str:
        return join_authority(self.host, self.port)

    def to_dict(self) -> dict[str, str | int | None]:
        """Return the five fields that every decision has, and those of the others that are set."""
        fields: dict[str, str | int | None] = {
            "verdict": str(self.verdict),
            "reason": str(self.reason),
            "rule": self.rule,
            "host": self.host,
            "port": self.port,
        }
        if self.address is not None:
            fields["address"] = self.address
        if self.presented is not None:
            fields["presented"] = self.presented
        if self.operation is not None:
            fields["operation"] = self.operation
        if self.secret_kind is not None:
            fields["secret_kind"] = self.secret_kind
        if self.taints:
            fields["taint"] = ", ".join(dict.fromkeys(taint.name for taint in self.taints))
        if self.detail:
            fields["detail"] = self.explanation
        if self.verdict is not Verdict.ALLOW:
            fields |= {key: text for key, text in (("owner", self.owner), ("message", self.message)) if text}
        return fields


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


class Refused(EgressError):
    """The traffic goes no further. Whoever catches this only tells the client: it is already on record."""

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision.reason)
        self.decision = decision
