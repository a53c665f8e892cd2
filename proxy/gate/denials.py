"""What can be wrong with the way a client speaks, in the same words wherever it is noticed."""

from typing import NamedTuple

from msgspec.structs import replace

from egressgate.proxy.access.store.budgets import Budget
from egressgate.proxy.common.limits import ConnectionLimits
from egressgate.proxy.common.output import report_crash
from egressgate.proxy.common.units import format_size
from egressgate.proxy.policy.decision import Decision, Reason, sentence
from egressgate.proxy.policy.destination import Destination, Malformed, parse_destination, parse_host, recordable_host
from egressgate.proxy.policy.terms import LimitKind


class Denial(NamedTuple):
    reason: Reason
    detail: str


CUT_SHORT = Denial(Reason.MALFORMED, "The client stopped before the end of its head or ClientHello.")
NOT_WEB = Denial(
    Reason.PROTOCOL_MISMATCH,
    "This tunnel carries TLS or HTTP, and the client sent neither. For other protocols, set `protocol: tcp`.",
)
NO_SERVER_NAME = Denial(
    Reason.NAME_MISSING,
    "The TLS ClientHello names no server (SNI), and so no destination. Connect by name, or use HTTPS_PROXY.",
)
NOT_TLS = Denial(Reason.PROTOCOL_MISMATCH, "This port takes TLS, and the client sent something else.")
TRACE_UPSTREAM = Denial(
    Reason.UNSAFE_FOR_CREDENTIAL, "The upstream proxy could answer TRACE with its own password. Use another method."
)
WITHDRAWN = Denial(Reason.RESET, "The client gave up before the decision was complete.")
LEFT_UNANSWERED = Denial(Reason.RESET, "The client left before an answer came.")
RULE_CHANGED = Denial(Reason.REVOKED, "The policy changed how this request is read while it was. Send it again.")
WIDENED = Denial(Reason.INTERNAL_ERROR, "Another addon changed the request into one that was not allowed.")
UNRECORDED = Denial(
    Reason.AUDIT_FAILED, "The audit log cannot be written, and nothing passes unrecorded. Tell the operator."
)
TOO_MANY_SLOWED = Denial(
    Reason.TOO_MANY_CONNECTIONS,
    "This client is past its share of the audit log, and too many of its requests wait already. Send fewer at once.",
)


BAD_TOKEN = Denial(
    Reason.BAD_TOKEN,
    "The token is unknown, expired, revoked or another agent's. Get one from `egressgate token issue`.",
)
HALTED = Denial(
    Reason.HALTED, "An operator has halted this traffic. `egressgate halt --list` shows how to lift the halt."
)
HOST_HALTED = Denial(
    Reason.HALTED, "An operator has halted traffic to this host. No rule allows it until that is lifted."
)
STORE_FAILED = Denial(Reason.STORE_FAILED, "What is spent cannot be saved, so nothing may be. Tell the operator.")
STORE_UNREACHABLE = Denial(
    Reason.STORE_FAILED, "The store cannot be reached, so no token, approval or budget can be checked. Try again soon."
)
TAINT_UNSAVED = Denial(
    Reason.STORE_FAILED, "Reading this taints the agent, and the store cannot save that now. Try again soon."
)
UNSAFE_FOR_CREDENTIAL = Denial(Reason.UNSAFE_FOR_CREDENTIAL, "This rule adds a secret, so the request must use HTTPS.")
TOO_MANY_APPROVALS = Denial(
    Reason.TOO_MANY_APPROVALS,
    "This agent has too many requests that wait for approval. Try again when some are answered.",
)
NOT_APPROVED = {
    reason: Denial(reason, detail)
    for reason, detail in (
        (Reason.APPROVAL_DENIED, "An approver said no."),
        (Reason.APPROVAL_TIMEOUT, "Nobody approved it in time. A retry asks again: see `egressgate approvals watch`."),
    )
}
LIMIT_REASONS: dict[LimitKind, Reason] = {
    "requests": Reason.REQUEST_LIMIT,
    "upload": Reason.UPLOAD_LIMIT,
    "tokens": Reason.TOKEN_LIMIT,
}


def over_budget(decision: Decision, kind: LimitKind, budget: Budget) -> Decision:
    is_upload, wait = kind == "upload", budget.retry_after()
    limit = f"{'uploads' if is_upload else kind} to {budget.rate.describe(as_size=is_upload)}"
    detail = f"Rule {decision.rule} limits this agent's {limit}. Wait {wait} s, or raise its `limits`."
    return replace(decision.overruled(LIMIT_REASONS[kind], detail), retry_after=wait)


def crashed(error: BaseException) -> Denial:
    """Report a bug of ours, and return what the client is told."""
    report_crash(error)
    return Denial(Reason.INTERNAL_ERROR, "The proxy failed, and so it refuses. Tell its operator.")


def malformed(error: Malformed) -> Denial:
    return Denial(Reason.MALFORMED, sentence(str(error)))


def head_too_large(limits: ConnectionLimits) -> Denial:
    limit = format_size(limits.max_head)
    return Denial(Reason.HEAD_TOO_LARGE, f"The request's head is over {limit}. Shorten it, or raise --max-head.")


def hello_too_large(limits: ConnectionLimits) -> Denial:
    limit = format_size(limits.max_client_hello)
    return Denial(Reason.HEAD_TOO_LARGE, f"The TLS ClientHello is over {limit}. Raise --max-client-hello.")


def head_timeout(limits: ConnectionLimits) -> Denial:
    return Denial(
        Reason.HEAD_TIMEOUT,
        f"No whole head or ClientHello came within {limits.head_timeout:g} s. Send it at once, or raise "
        "--head-timeout. If the server speaks first, set `protocol: tcp`.",
    )


def check_sni(decision: Decision, destination: Destination, sni: str | None) -> Decision | None:
    """The refusal that this SNI earns, if any. An address needs none; a name needs its own."""
    if sni is None:
        if not isinstance(destination.host, str):
            return None
        detail = f"The TLS ClientHello names no server. It must name {destination.host}."
        return decision.overruled(Reason.NAME_MISMATCH, detail, presented="")
    try:
        if sni == destination.host:
            return None
        if sni.isascii() and parse_host(sni) == destination.host:
            return None
    except Malformed:
        pass
    return _mismatch(decision, "The TLS ClientHello", sni)


def check_authority(decision: Decision, destination: Destination, authority: str) -> Decision | None:
    """The refusal that this Host header or URL earns, if any. It may leave the port out."""
    try:
        # The origin gets the text as it is, and may not map an international name the way we do.
        if authority.isascii() and parse_destination(authority, destination.port) == destination:
            return None
    except Malformed:
        pass
    return _mismatch(decision, "The request", authority)


def _mismatch(decision: Decision, where: str, text: str) -> Decision:
    detail = f"{where} names another host or port than {decision.target}. Ask the proxy for the one that it names."
    return decision.overruled(Reason.NAME_MISMATCH, detail, presented=recordable_host(text))
