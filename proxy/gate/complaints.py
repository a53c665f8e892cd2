"""What can be wrong with the way a client speaks, in the same words wherever it is noticed."""

from typing import NamedTuple

from proxy.policy.decision import Reason, sentence
from proxy.policy.destination import Malformed
from proxy.settings import Settings
from proxy.units import format_size


class Complaint(NamedTuple):
    reason: Reason
    detail: str


CUT_SHORT = Complaint(Reason.MALFORMED, "The client stopped before the end of its head or ClientHello.")
NOT_WEB = Complaint(
    Reason.PROTOCOL_MISMATCH,
    "This tunnel carries TLS or HTTP, and the client sent neither. For other protocols, set `protocol: tcp`.",
)
CRASHED = Complaint(Reason.INTERNAL_ERROR, "The proxy failed, and so it refuses. Tell its operator.")
REROUTED = Complaint(Reason.INTERNAL_ERROR, "Another addon sent the request elsewhere after it was judged.")
UNRECORDED = Complaint(
    Reason.AUDIT_FAILED, "The audit log cannot be written, and nothing passes unrecorded. Tell the operator."
)


def malformed(error: Malformed) -> Complaint:
    return Complaint(Reason.MALFORMED, sentence(str(error)))


def head_too_large(settings: Settings) -> Complaint:
    limit = format_size(settings.max_head)
    return Complaint(Reason.HEAD_TOO_LARGE, f"The request's head is over {limit}. Shorten it, or raise --max-head.")


def hello_too_large(settings: Settings) -> Complaint:
    limit = format_size(settings.max_client_hello)
    return Complaint(Reason.HEAD_TOO_LARGE, f"The TLS ClientHello is over {limit}. Raise --max-client-hello.")


def head_timeout(settings: Settings) -> Complaint:
    return Complaint(
        Reason.HEAD_TIMEOUT,
        f"No whole head or ClientHello came within {settings.head_timeout:g} s. Send it at once, or raise "
        "--head-timeout. If the server speaks first, set `protocol: tcp`.",
    )
