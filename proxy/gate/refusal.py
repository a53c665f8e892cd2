"""A refusal, and how it reads on the wire."""

import json
import re

from proxy.errors import EgressError
from proxy.policy.decision import Decision, Reason

# The HTTP status, and the error type of RFC 9209, for the reasons that are not a plain 403.
_PROHIBITED = (403, "destination_ip_prohibited")
_BAD_REQUEST = (400, "http_request_error")
_OUR_FAULT = (403, "proxy_internal_error")
_ANSWERS = {
    Reason.PRIVATE_ADDRESS: _PROHIBITED,
    Reason.METADATA_ADDRESS: _PROHIBITED,
    Reason.FORBIDDEN_ADDRESS: _PROHIBITED,
    Reason.MALFORMED: _BAD_REQUEST,
    Reason.HEAD_TOO_LARGE: _BAD_REQUEST,
    Reason.HEAD_TIMEOUT: _BAD_REQUEST,
    Reason.TOO_MANY_CONNECTIONS: (429, "connection_limit_reached"),
    Reason.AUDIT_FAILED: _OUR_FAULT,
    Reason.INTERNAL_ERROR: _OUR_FAULT,
    Reason.DNS_FAILED: (502, "dns_error"),
    Reason.CONNECT_FAILED: (502, "destination_unavailable"),
    Reason.ORIGIN_ERROR: (502, "http_protocol_error"),
    Reason.CONNECT_TIMEOUT: (504, "connection_timeout"),
}
_DENIED = (403, "http_request_denied")


class Refused(EgressError):
    """The traffic goes no further. Whoever catches this only tells the client: it is already on record."""

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision.reason)
        self.decision = decision


def http_response(decision: Decision) -> bytes:
    status, error = _ANSWERS.get(decision.reason, _DENIED)
    # Most clients show only the status line of a refused CONNECT, so the phrase carries the essentials.
    verb = "could not reach" if status >= 500 else "refused"
    target = re.sub(r"[^\w.:\[\]-]", "?", decision.target, flags=re.ASCII) or "the request"
    phrase = f"egressgate {verb} {target} ({decision.reason})"
    body = json.dumps(decision.to_dict()) + "\n"
    return (
        f"HTTP/1.1 {status} {phrase}\r\n"
        f'Proxy-Status: egressgate; error={error}; details="{target}: {decision.reason}"\r\n'
        "Content-Type: application/json\r\n"
        "X-Content-Type-Options: nosniff\r\n"
        "Cache-Control: no-store\r\n"
        f"Content-Length: {len(body)}\r\n"
        "Connection: close\r\n"
        f"\r\n{body}"
    ).encode("ascii")
