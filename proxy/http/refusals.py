"""How a refusal reads in HTTP, and in the terms of a content rule's protocol, so that its client shows it."""

import json
import re
from html import escape
from typing import NamedTuple, Self
from urllib.parse import quote

from msgspec.structs import replace

from egressgate.proxy.common.text import printable
from egressgate.proxy.content import mcp
from egressgate.proxy.http.http1.messages import response_head
from egressgate.proxy.http.messages import HTTP_2, Fields, Headers, Reply, Request, Response
from egressgate.proxy.policy.content_rules import GitRule, GraphqlRule, McpRule, ModelApi, ModelRule
from egressgate.proxy.policy.decision import Decision, Reason
from egressgate.proxy.policy.ecosystems import Ecosystem
from egressgate.proxy.policy.packages import PackagesRule
from egressgate.proxy.policy.suggestion import how_to_allow, may_allow_route, route_flags

_MODEL_ERRORS = {
    400: "invalid_request_error",
    403: "permission_error",
    413: "request_too_large",
    429: "rate_limit_error",
}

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
    Reason.TOKEN_LIMIT: _LIMITED,
    Reason.CONTENT_UNREADABLE: _BAD_REQUEST,
    Reason.WEBSOCKET_DECLINED: (426, "http_request_denied"),
    Reason.BODY_TOO_LARGE: (413, "http_request_error"),
    Reason.IDENTITY_REQUIRED: _CHALLENGE,
    Reason.BAD_TOKEN: _CHALLENGE,
    Reason.STORE_FAILED: _OUR_FAULT,
    Reason.SECRET_UNAVAILABLE: (403, "proxy_configuration_error"),
    Reason.ADVISORIES_UNAVAILABLE: (503, "proxy_configuration_error"),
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
_GRPC_STATUS = {403: "7", 407: "16", 429: "8", 502: "14", 504: "14"}
_GRPC_INTERNAL = "13"
_LONGEST_PHRASE = 1000


class Wording(NamedTuple):
    content_type: str
    body: bytes
    status: int | None = None
    """The status that the protocol wants, if it is not the usual one for the reason."""
    phrase: str | None = None
    """The status line's text, for clients that show nothing else."""
    fields: Fields = ()

    @classmethod
    def as_json(cls, value: object, status: int | None = None) -> Self:
        return cls("application/json", json.dumps(value).encode() + b"\n", status)


def message(decision: Decision) -> str:
    text = f"egressgate refused this request ({decision.reason}). {decision.explanation}"
    return text if text.isascii() and text.isprintable() else printable(text, 2000)


def graphql_errors(decision: Decision) -> dict[str, object]:
    return {"errors": [{"message": message(decision), "extensions": {"code": "FORBIDDEN", **decision.to_dict()}}]}


def _aws_error(request: Request, decision: Decision, status: int) -> Wording:
    """S3 has errors in XML, the services that take forms wrap the same in another element, and the rest have JSON."""
    code, text = "AccessDenied" if status == 403 else "InvalidRequest", message(decision)
    error = f"<Error><Code>{code}</Code><Message>{escape(text)}</Message></Error>"
    if "/s3/" in (request.headers.get("authorization") or ""):
        return Wording("application/xml", error.encode())
    if "urlencoded" in (request.headers.get("content-type") or ""):
        return Wording("application/xml", f"<ErrorResponse>{error}</ErrorResponse>".encode())
    return Wording.as_json({"__type": code, "message": text, **decision.to_dict()})


def _registry_error(ecosystem: Ecosystem, decision: Decision) -> Wording:
    """pip, uv, Poetry and pnpm show only the status line, cargo only the body, and npm its `error` and its notice."""
    text = message(decision)
    if ecosystem is Ecosystem.NPM:
        wording = Wording.as_json({"error": text, **decision.to_dict()})
        return wording._replace(phrase=text, fields=[("npm-notice", text)])
    return Wording("text/plain; charset=utf-8", f"{text}\n".encode(), phrase=text)


def wording_for(request: Request | None, decision: Decision, status: int) -> Wording:
    """Word a refusal from the request's head alone. A JSON object keeps the decision's own fields beside the rest."""
    fields, text = decision.to_dict(), message(decision)
    if request and decision.matched and decision.matched.signs_for:
        return _aws_error(request, decision, status)
    match decision.matched and decision.matched.content:
        case GitRule() if request and "/info/lfs/" in request.target:
            return Wording.as_json({"message": text, **fields})._replace(content_type="application/vnd.git-lfs+json")
        case GitRule() if request and (request.headers.get("user-agent") or "").startswith("git/"):
            return Wording("text/plain", f"{text}\n".encode())
        case GitRule():
            return Wording.as_json({"message": text, **fields})
        case PackagesRule(ecosystem=ecosystem) if request:
            return _registry_error(ecosystem, decision)
        case GraphqlRule():
            return Wording.as_json({**graphql_errors(decision), "message": text, **fields})
        case McpRule():
            return Wording.as_json({"jsonrpc": "2.0", "id": None, **mcp.error(text, fields)})
        case ModelRule(api=api):
            error = {"type": _MODEL_ERRORS.get(status, "api_error"), "message": text}
            if api is ModelApi.ANTHROPIC:
                return Wording.as_json({"type": "error", "error": error, **fields})
            return Wording.as_json({"error": {**error, "param": None, "code": decision.reason}, **fields})
    return Wording.as_json(fields)


def is_challenge(decision: Decision) -> bool:
    """Return whether the client may try again on the same connection, with a token."""
    return _ANSWERS.get(decision.reason) is _CHALLENGE


def reply_to(request: Request | None, decision: Decision, *, close: bool, wording: Wording | None = None) -> Reply:
    decision = _with_command(request, decision) if request else decision
    status, error = _LIMITED if decision.retry_after else _ANSWERS.get(decision.reason, _DENIED)
    # Most clients show only the status line of a refused CONNECT, so the phrase carries the essentials.
    target = re.sub(r"[^\w.:\[\]-]", "?", decision.target, flags=re.ASCII) or "the request"
    phrase = f"egressgate {'could not reach' if status in (502, 504) else 'refused'} {target} ({decision.reason})"
    phrase += f"; ask {printable(decision.owner)}" if decision.owner else ""
    phrase += f". {printable(decision.detail, _LONGEST_PHRASE)}" if decision.reason is Reason.TAINTED else ""
    content_type, body, own_status, own_phrase, own_fields = wording or wording_for(request, decision, status)
    fields = {
        "Proxy-Status": f'egressgate; error={error}; details="{target}: {decision.reason}"',
        "Content-Type": content_type,
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-store",
        "Content-Length": str(len(body)),
        **dict(own_fields),
    }
    if is_challenge(decision):
        fields["Proxy-Authenticate"] = 'Basic realm="egressgate"'
    if decision.retry_after:
        fields["Retry-After"] = str(decision.retry_after)
    fields["Connection"] = "close" if close else "keep-alive"
    if request and _is_grpc(request):  # Such a client reads no body, and shows `grpc-message`.
        del fields["Content-Length"]
        fields["Content-Type"], fields["grpc-status"] = "application/grpc", _GRPC_STATUS.get(status, _GRPC_INTERNAL)
        fields["grpc-message"], body = quote(f"{phrase}. {decision.explanation}", safe=" :()"), b""
    headers = Headers(list(fields.items()))
    return Reply(Response(own_status or status, headers, len(body), bool(body), own_phrase or phrase), body)


def http_response(decision: Decision, *, close: bool = True) -> bytes:
    """Return a whole HTTP/1 response, for a client that has no session."""
    reply = reply_to(None, decision, close=close)
    return response_head(reply.head) + reply.body


def _with_command(request: Request, decision: Decision) -> Decision:
    """Add the command that allows a refused route. Only the answer has it, because the log must not hold a path."""
    route = f"{request.method} {request.target.partition('?')[0]}"
    if not (decision.matched and may_allow_route(decision, route)):
        return decision
    flags = route_flags([route], with_credential=bool(decision.matched.credential))
    advice = how_to_allow(decision.host, decision.port, decision.matched.team, flags)
    return replace(decision, detail=f"{decision.detail} {advice}")


def _is_grpc(request: Request) -> bool:
    return request.version == HTTP_2 and (request.headers.get("content-type") or "").startswith("application/grpc")
