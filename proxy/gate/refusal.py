"""A refusal, and how it reads on the wire."""

import json
import re
from typing import NamedTuple

from egressgate.proxy.common.errors import EgressError
from egressgate.proxy.policy.decision import Decision, Reason

# The HTTP status, and the error type of RFC 9209, for the reasons that are not a plain 403.
_PROHIBITED = (403, "destination_ip_prohibited")
_BAD_REQUEST = (400, "http_request_error")
_OUR_FAULT = (403, "proxy_internal_error")
_LIMITED = (429, "http_request_denied")
_CHALLENGE = (407, "http_request_denied")
_ANSWERS = {
    Reason.PRIVATE_ADDRESS: _PROHIBITED,
    Reason.METADATA_ADDRESS: _PROHIBITED,
    Reason.FORBIDDEN_ADDRESS: _PROHIBITED,
    Reason.MALFORMED: _BAD_REQUEST,
    Reason.HEAD_TOO_LARGE: _BAD_REQUEST,
    Reason.HEAD_TIMEOUT: _BAD_REQUEST,
    Reason.TOO_MANY_CONNECTIONS: (429, "connection_limit_reached"),
    Reason.TOO_MANY_APPROVALS: _LIMITED,
    Reason.REQUEST_LIMIT: _LIMITED,
    Reason.UPLOAD_LIMIT: _LIMITED,
    Reason.IDENTITY_REQUIRED: _CHALLENGE,
    Reason.BAD_TOKEN: _CHALLENGE,
    Reason.STORE_FAILED: _OUR_FAULT,
    Reason.SECRET_UNAVAILABLE: (403, "proxy_configuration_error"),
    Reason.AUDIT_FAILED: _OUR_FAULT,
    Reason.INTERNAL_ERROR: _OUR_FAULT,
    Reason.DNS_FAILED: (502, "dns_error"),
    Reason.CONNECT_FAILED: (502, "destination_unavailable"),
    Reason.ORIGIN_ERROR: (502, "http_protocol_error"),
    Reason.UPSTREAM_UNREACHABLE: (502, "destination_unavailable"),
    Reason.UPSTREAM_AUTH_FAILED: (502, "proxy_configuration_error"),
    Reason.UPSTREAM_REFUSED: (502, "destination_unavailable"),
    Reason.CONNECT_TIMEOUT: (504, "connection_timeout"),
}
_DENIED = (403, "http_request_denied")


class Refused(EgressError):
    """The traffic goes no further. Whoever catches this only tells the client: it is already on record."""

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision.reason)
        self.decision = decision


class Answer(NamedTuple):
    status: int
    phrase: str
    headers: dict[str, str]
    body: bytes


def is_challenge(decision: Decision) -> bool:
    """Whether the client may try again on the same connection, with a token."""
    return _ANSWERS.get(decision.reason) is _CHALLENGE


def http_answer(decision: Decision) -> Answer:
    status, error = _ANSWERS.get(decision.reason, _DENIED)
    # Most clients show only the status line of a refused CONNECT, so the phrase carries the essentials.
    verb = "could not reach" if status >= 500 else "refused"
    target = re.sub(r"[^\w.:\[\]-]", "?", decision.target, flags=re.ASCII) or "the request"
    body = json.dumps(decision.to_dict()).encode() + b"\n"
    headers = {
        "Proxy-Status": f'egressgate; error={error}; details="{target}: {decision.reason}"',
        "Content-Type": "application/json",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-store",
        "Content-Length": str(len(body)),
    }
    if is_challenge(decision):
        headers["Proxy-Authenticate"] = 'Basic realm="egressgate"'
    if decision.retry_after:
        headers["Retry-After"] = str(decision.retry_after)
    return Answer(status, f"egressgate {verb} {target} ({decision.reason})", headers, body)


def http_response(decision: Decision, *, close: bool = True) -> bytes:
    status, phrase, headers, body = http_answer(decision)
    headers["Connection"] = "close" if close else "keep-alive"
    lines = [f"HTTP/1.1 {status} {phrase}", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    return "\r\n".join(lines).encode("ascii") + body
