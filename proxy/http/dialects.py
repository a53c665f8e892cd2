"""A refusal's body in the terms of a content rule's protocol, so that its clients show it to their users."""

import json
from html import escape
from typing import NamedTuple, Self

from egressgate.proxy.common.text import printable
from egressgate.proxy.content import mcp
from egressgate.proxy.http.messages import Fields, Request
from egressgate.proxy.policy.content_rules import GitRule, GraphqlRule, McpRule, ModelApi, ModelRule
from egressgate.proxy.policy.decision import Decision
from egressgate.proxy.policy.ecosystems import Ecosystem
from egressgate.proxy.policy.packages import PackagesRule

_MODEL_ERRORS = {
    400: "invalid_request_error",
    403: "permission_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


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
