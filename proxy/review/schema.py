"""A JSON Schema for editors. Its keys and choices are the loader's own; the loader remains the judge."""

from collections.abc import Iterable
from typing import Any

from egressgate.proxy.policy.content_rules import GitRule, GraphqlRule, McpRule, ModelApi, ModelRule
from egressgate.proxy.policy.credentials import Credential
from egressgate.proxy.policy.limits import Limits
from egressgate.proxy.policy.load.content import EXEMPTABLE
from egressgate.proxy.policy.load.entries import ALLOW_KEYS, DENY_KEYS
from egressgate.proxy.policy.load.expectations import TEST_KEYS, VERDICTS
from egressgate.proxy.policy.load.loader import KEYS, SETTINGS
from egressgate.proxy.policy.rules import Protocol
from egressgate.proxy.review.lint import CODES

type Schema = dict[str, Any]

_TEXT: Schema = {"type": "string"}
_PORT: Schema = {"type": ["integer", "string"], "minimum": 1, "maximum": 65535, "pattern": "^[1-9][0-9]{0,4}$"}


def _choice(choices: Iterable[str]) -> Schema:
    return {"enum": [str(choice) for choice in choices]}


def _one_or_list(item: Schema) -> Schema:
    return {"anyOf": [{"type": "array", "items": item}, item, {"type": "null"}]}


def _mapping(keys: Iterable[str], known: dict[str, tuple[Schema, str]], *required: str) -> Schema:
    properties = {str(key): {**known[key][0], "description": known[key][1]} for key in keys}
    return {"type": "object", "properties": properties, "additionalProperties": False, "required": list(required)}


_CREDENTIAL = {
    "secret": (_TEXT, "The name of an entry in the operator's secrets file."),
    "header": (_TEXT, "Default: Authorization."),
    "value": (_TEXT, 'Default: "Bearer {secret}".'),
    "basic": (_TEXT, "A user name, for Basic authentication."),
    "query": (_TEXT, "A query parameter, in place of a header."),
    "sigv4": (
        _mapping(["services"], {"services": (_one_or_list(_TEXT), "Such as s3.")}, "services"),
        "Sign requests to AWS with the secret.",
    ),
    "placeholder": (_TEXT, "A variable that sandboxes get with a dummy value."),
    "keep": (
        _one_or_list(_TEXT),
        "Headers and query parameters in which the sandbox may send a credential of its own.",
    ),
}
_LIMITS = {
    "requests": (_TEXT, "Such as 60/minute."),
    "upload": (_TEXT, "Such as 10MiB/hour."),
    "tokens": (_TEXT, "Under `model`, such as 2000000/day."),
}
_NAMES = _one_or_list(_TEXT)
_GIT = {
    "repos": (_NAMES, 'The repositories that may be fetched, such as acme/app or "acme/*".'),
    "push": (_NAMES, 'The refs that may be pushed, such as "refs/heads/agent/**".'),
    "delete": ({"type": "boolean"}, "Whether those refs may be deleted too."),
    "push_options": (_NAMES, "The push options that may be sent, by name."),
}
_GRAPHQL = {"query": (_NAMES, "The root fields of queries."), "mutation": (_NAMES, "The root fields of mutations.")}
_MCP = {
    "tools": (_NAMES, "The tools that may be called."),
    "ask": (_NAMES, "The tools whose every call waits for an approval."),
    "resources": (_NAMES, 'The resources that may be read, such as "docs://*".'),
    "prompts": (_NAMES, "The prompts that may be fetched."),
}
_MODEL = {
    "api": (_choice(ModelApi), "openai also serves for the servers that copy it."),
    "models": (_NAMES, "The models that may be used."),
    "hosted_tools": (_NAMES, "The tools that the provider may run, by type."),
}
_RULE = {
    "host": (_TEXT, 'a.org, "*.a.org" (below it), .a.org (both), an address or a range.'),
    "port": (_one_or_list(_PORT), "An allow with none means 443. A deny with none means all."),
    "ports": (_one_or_list(_PORT), "Several ports."),
    "id": ({"type": ["string", "number"]}, "The rule's name in refusals, records and metrics."),
    "purpose": ({"type": ["string", "null"]}, "Why the rule exists."),
    "agents": (_one_or_list(_TEXT), 'Whom it is for, such as "ci-*". Case counts.'),
    "resolves_to": (_one_or_list(_TEXT), "Non-public addresses that the name may resolve to, or host-gateway."),
    "expires": (_TEXT, "A date, which lasts through that UTC day, or a time."),
    "protocol": (_choice(Protocol), "web carries TLS and HTTP; tcp carries anything."),
    "inspect": ({"type": "boolean"}, "Read the requests inside TLS."),
    "requests": (_one_or_list(_TEXT), 'Methods and paths, such as "GET /repos/acme/**".'),
    "credential": (
        _one_or_list(_mapping(Credential.__struct_fields__, _CREDENTIAL, "secret")),
        "Secrets that the proxy adds.",
    ),
    "approval": (_choice(["required"]), "Hold each use until a person approves it."),
    "limits": (_mapping(Limits.__struct_fields__, _LIMITS), "Budgets for each agent."),
    "listen": (_PORT, "A port of the proxy that leads to this host and port."),
    "git": (_mapping(GitRule.__struct_fields__, _GIT, "repos"), "Git, by repository and ref."),
    "graphql": (_mapping(GraphqlRule.__struct_fields__, _GRAPHQL), "GraphQL, by root field."),
    "mcp": (_mapping(McpRule.__struct_fields__, _MCP), "MCP, by tool, resource and prompt."),
    "model": (_mapping(ModelRule.__struct_fields__, _MODEL, "api", "models"), "A model's API, by model and tool."),
    "scan": (_choice(["secrets"]), "Refuse a request that holds a key."),
    "scan_except": (_one_or_list(_choice(EXEMPTABLE)), "The kinds of secret that `scan` lets by."),
    "accept": (_one_or_list(_choice(CODES)), "Warnings of `egressgate check` that do not apply to this rule."),
}
_TEST = {str(verdict): (_TEXT, f"A host:port or URL whose verdict must be {verdict}.") for verdict in VERDICTS} | {
    "agent": (_TEXT, "Who asks. Default: anonymous."),
    "method": (_TEXT, "Default, for a URL: GET."),
    "operation": (_TEXT, "What the request's content asks for, such as push:refs/heads/main."),
    "address": (_one_or_list(_TEXT), "What the name resolves to."),
}
_INCLUDE = {"file": (_TEXT, "Relative to this file."), "agents": (_one_or_list(_TEXT), "Whom its allows may be for.")}
_SECTION = {
    "default": (_choice(SETTINGS["default"]), "What becomes of a destination that no rule governs."),
    "mode": (_choice(SETTINGS["mode"]), "report lets through, and records, names that no rule mentions."),
    "identity": (_choice(SETTINGS["identity"]), "Whether clients need a token."),
    "include": (_one_or_list({"anyOf": [_TEXT, _mapping(_INCLUDE, _INCLUDE, "file")]}), "More files of rules."),
    "allow": (_one_or_list({"$ref": "#/definitions/allow"}), "What sandboxes may reach."),
    "deny_explicit": (_one_or_list({"$ref": "#/definitions/deny"}), "What they may not, whatever allows it."),
    "tests": (_one_or_list({"$ref": "#/definitions/test"}), "What the policy must say."),
}


def schema() -> Schema:
    one_verdict = {"oneOf": [{"required": [str(verdict)]} for verdict in VERDICTS]}
    section = {"$ref": "#/definitions/section"}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "egress.yaml",
        "if": {"required": ["egress"]},
        "then": {"type": "object", "properties": {"egress": section}, "additionalProperties": False},
        "else": section,  # An included file may leave that line out.
        "definitions": {
            "section": _mapping(KEYS, _SECTION),
            "allow": {"anyOf": [_TEXT, _mapping(ALLOW_KEYS, _RULE, "host")]},
            "deny": {"anyOf": [_TEXT, _mapping(DENY_KEYS, _RULE, "host")]},
            "test": _mapping(TEST_KEYS, _TEST) | one_verdict,
        },
    }
