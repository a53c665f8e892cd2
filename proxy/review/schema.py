"""A JSON Schema for editors. Its keys and choices are the loader's own; the loader remains the judge."""

from collections.abc import Iterable
from typing import Any

from egressgate.proxy.policy.content_rules import GitRule, GraphqlRule, McpRule, ModelApi, ModelRule
from egressgate.proxy.policy.credentials import Credential
from egressgate.proxy.policy.ecosystems import Ecosystem
from egressgate.proxy.policy.limits import Limits
from egressgate.proxy.policy.load.entries import ALLOW_KEYS, DENY_KEYS, MAX_MESSAGE
from egressgate.proxy.policy.load.expectations import TEST_KEYS, VERDICTS
from egressgate.proxy.policy.load.packages import PACKAGES_KEYS
from egressgate.proxy.policy.load.scanning import EXEMPTABLE
from egressgate.proxy.policy.load.sections import KEYS, SETTINGS
from egressgate.proxy.policy.load.teams import TEAM_KEYS
from egressgate.proxy.policy.load.values import MAX_OWNER
from egressgate.proxy.policy.rules import Protocol
from egressgate.proxy.review.lint import CODES

type Schema = dict[str, Any]

_TEXT: Schema = {"type": "string"}
_OWNER: Schema = {"type": "string", "maxLength": MAX_OWNER}
_PORT: Schema = {"type": ["integer", "string"], "minimum": 1, "maximum": 65535, "pattern": "^[1-9][0-9]{0,4}$"}


def _choice(choices: Iterable[str]) -> Schema:
    return {"enum": [str(choice) for choice in choices]}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _one_or_list(name: str) -> Schema:
    """Return the schema of a key that takes one or more of an item in `_ITEMS`."""
    return {"anyOf": [_ref(f"{name}_list"), _ref(name), {"type": "null"}]}


def _list_of(name: str) -> Schema:
    """An editor sees a list that an alias splices in as a list inside the list."""
    return {"type": "array", "items": {"anyOf": [_ref(name), _ref(f"{name}_list")]}}


def _mapping(keys: Iterable[str], known: dict[str, tuple[Schema, str]], *required: str) -> Schema:
    properties = {str(key): {**known[key][0], "description": known[key][1]} for key in keys}
    return {"type": "object", "properties": properties, "additionalProperties": False, "required": list(required)}


_TEXTS = _one_or_list("text")
_CREDENTIAL = {
    "secret": (_TEXT, "The name of an entry in the operator's secrets file."),
    "header": (_TEXT, "Default: Authorization."),
    "value": (_TEXT, 'Default: "Bearer {secret}".'),
    "basic": (_TEXT, "A user name, for Basic authentication."),
    "query": (_TEXT, "A query parameter, in place of a header."),
    "sigv4": (
        _mapping(["services"], {"services": (_TEXTS, "Such as s3.")}, "services"),
        "Sign requests to AWS with the secret.",
    ),
    "placeholder": (_TEXT, "A variable that sandboxes get with a dummy value."),
    "keep": (
        _TEXTS,
        "Headers and query parameters in which the sandbox may send a credential of its own.",
    ),
}
_LIMITS = {
    "requests": (_TEXT, "Such as 60/minute."),
    "upload": (_TEXT, "Such as 10MiB/hour."),
    "tokens": (_TEXT, "Under `model`, such as 2000000/day."),
}
_GIT = {
    "repos": (_TEXTS, 'The repositories that may be fetched, such as acme/app or "acme/*".'),
    "push": (_TEXTS, 'The refs that may be pushed, such as "refs/heads/agent/**".'),
    "delete": ({"type": "boolean"}, "Whether those refs may be deleted too."),
    "push_options": (_TEXTS, "The push options that may be sent, by name."),
}
_GRAPHQL = {
    "query": (_TEXTS, "The root fields of queries."),
    "mutation": (_TEXTS, "The root fields of mutations."),
    "own": (_TEXTS, "Mutations of what the agent created, each with its id's argument, such as addComment.subjectId."),
    "deny": (_TEXTS, "The fields that may not be asked for, at any depth."),
}
_MCP = {
    "tools": (_TEXTS, "The tools that may be called."),
    "ask": (_TEXTS, "The tools whose every call waits for an approval."),
    "resources": (_TEXTS, 'The resources that may be read, such as "docs://*".'),
    "prompts": (_TEXTS, "The prompts that may be fetched."),
}
_MODEL = {
    "api": (_choice(ModelApi), "openai also serves for the servers that copy it."),
    "models": (_TEXTS, "The models that may be used."),
    "hosted_tools": (_TEXTS, "The tools that the provider may run, by type."),
    "shared_ids": ({"type": "boolean"}, "Let requests name stored files and responses that this agent was not given."),
}
_PACKAGES = {
    "ecosystem": (_choice(Ecosystem), "The protocol that the registry speaks."),
    "index": (_TEXT, "The index's URL, such as https://index.pkg.example/simple/."),
    "names": (_TEXTS, 'The packages that may be read, as NAME or NAME@VERSION. Default: "*".'),
    "deny": (_TEXTS, 'The packages that may not, such as "left-*", requests@2.0.0 or "requests@2.*".'),
    "min_age": (_TEXT, "How old a file must be, such as 3d. Not for Go."),
    "min_age_except": (_TEXTS, "The packages that may be of any age, as NAME or NAME@VERSION."),
    "advisories": (_TEXTS, "OSV records of what is refused: files, archives or folders. Relative to this file."),
    "audit": ({"type": "boolean"}, "Allow `npm audit`."),
    "credential_to_files": ({"type": "boolean"}, "Send the rule's credential to all its hosts, not only the index's."),
}
_RULE = {
    "host": (_TEXT, 'a.org, "*.a.org" (below it), .a.org (both), an address or a range.'),
    "hosts": (_TEXTS, "Several hosts, in place of `host`."),
    "port": (_one_or_list("port"), "An allow with none means 443. A deny with none means all."),
    "ports": (_one_or_list("port"), "Several ports."),
    "id": ({"type": ["string", "number"]}, "The rule's name in refusals, records and metrics."),
    "purpose": ({"type": ["string", "null"]}, "Why the rule exists."),
    "owner": (_OWNER, "Whom a developer should ask about a refusal under this rule."),
    "message": ({"type": ["string", "null"], "maxLength": MAX_MESSAGE}, "What such a refusal should say."),
    "quiet": ({"type": "boolean"}, "Leave these refusals out of a sandbox's list. They are still recorded."),
    "agents": (_TEXTS, 'Whom it is for, such as "ci-*". Case counts.'),
    "resolves_to": (_TEXTS, "Non-public addresses that the name may resolve to, or host-gateway."),
    "expires": (_TEXT, "A date, which lasts through that UTC day, or a time."),
    "protocol": (_choice(Protocol), "web carries TLS and HTTP; tcp carries anything."),
    "inspect": ({"type": "boolean"}, "Read the requests inside TLS."),
    "requests": (_TEXTS, 'Methods and paths, such as "GET /repos/acme/**".'),
    "ignore_case": ({"type": "boolean"}, "Match paths and repositories in any letter case."),
    "credential": (_one_or_list("credential"), "Secrets that the proxy adds."),
    "approval": (_choice(["required"]), "Hold each use until a person approves it."),
    "limits": (_mapping(Limits.__struct_fields__, _LIMITS), "Budgets for each agent."),
    "public": ({"type": "boolean"}, 'With host: "*", cover every public name that no other allow names.'),
    "taint": (_TEXT, "Using this rule gives the agent this taint, which closes the rules that do not tolerate it."),
    "tolerates": (_TEXTS, "The taints that an agent may have and still use this rule."),
    "listen": (_PORT, "A port of the proxy that leads to this host and port."),
    "git": (_mapping(GitRule.__struct_fields__, _GIT, "repos"), "Git, by repository and ref."),
    "graphql": (_mapping(GraphqlRule.__struct_fields__, _GRAPHQL), "GraphQL, by root field."),
    "mcp": (_mapping(McpRule.__struct_fields__, _MCP), "MCP, by tool, resource and prompt."),
    "model": (_mapping(ModelRule.__struct_fields__, _MODEL, "api", "models"), "A model's API, by model and tool."),
    "packages": (_mapping(PACKAGES_KEYS, _PACKAGES, "ecosystem", "index"), "A package registry, by name and age."),
    "scan": (_choice(["secrets", "redact"]), "secrets refuses a request that holds a key; redact overwrites the key."),
    "scan_except": (_one_or_list("secret_kind"), "The kinds of secret that `scan` lets by."),
    "accept": (_one_or_list("warning"), "Warnings of `egressgate check` that do not apply to this rule."),
}
_TEST = {str(verdict): (_TEXT, f"A host:port or URL whose verdict must be {verdict}.") for verdict in VERDICTS} | {
    "agent": (_TEXT, "Who asks. Default: anonymous."),
    "method": (_TEXT, "Default, for a URL: GET."),
    "operation": (_TEXT, "What the request's content asks for, such as push:refs/heads/main."),
    "address": (_TEXTS, "What the name resolves to."),
    "taint": (_TEXTS, "The taints that the agent has."),
}
_INCLUDE = {"file": (_TEXT, "Relative to this file."), "agents": (_TEXTS, "Whom its allows may be for.")}
_TEAM = {
    "name": (_TEXT, "Lower-case letters, digits, hyphens and underscores. The ids of its rules start with it."),
    "agents": (_TEXTS, 'Who is in the team, such as "ml-*". An agent is in at most one team.'),
    "file": (_TEXT, "The team's own `allow`, `deny_explicit` and `tests`. Relative to this file."),
    "owner": (_OWNER, "Whom a developer should ask about a refusal."),
    "mode": (_choice(SETTINGS["mode"]), "The mode for this team's agents. Default: the top-level one."),
    "secrets": (_TEXTS, "The secrets that the team's rules may add."),
    "resolves_to": (_TEXTS, "The non-public addresses that the team's rules may reach, or host-gateway."),
    "advisories": (_TEXTS, "The lists of advisories that the team's `packages` rules may name."),
    "tolerates": (_TEXTS, "The taints from outside the team that its rules may tolerate."),
}
_SECTION = {
    "default": (_choice(SETTINGS["default"]), "What becomes of a destination that no rule governs."),
    "mode": (_choice(SETTINGS["mode"]), "report lets through, and records, names that no rule mentions."),
    "identity": (
        _choice(SETTINGS["identity"]),
        "Whether clients need a token. Default: required with `teams`, `taint` or a deny that has `agents`.",
    ),
    "when_tainted": (_choice(SETTINGS["when_tainted"]), "What becomes of a request that a taint closes."),
    "include": (_one_or_list("include"), "More files of rules."),
    "teams": (_one_or_list("team"), "Groups of agents, each with a file of rules of its own."),
    "allow": (_one_or_list("allow"), "What sandboxes may reach."),
    "deny_explicit": (_one_or_list("deny"), "What they may not, whatever allows it."),
    "tests": (_one_or_list("test"), "What the policy must say."),
}
_ONE_VERDICT = {"oneOf": [{"required": [str(verdict)]} for verdict in VERDICTS]}
_HOST_OR_HOSTS = {"oneOf": [{"required": ["host"]}, {"required": ["hosts"]}]}
_ITEMS: dict[str, Schema] = {
    "allow": {"anyOf": [_TEXT, _mapping(ALLOW_KEYS, _RULE) | _HOST_OR_HOSTS]},
    "deny": {"anyOf": [_TEXT, _mapping(DENY_KEYS, _RULE) | _HOST_OR_HOSTS]},
    "test": _mapping(TEST_KEYS, _TEST) | _ONE_VERDICT,
    "team": _mapping(TEAM_KEYS, _TEAM, "name", "agents", "file"),
    "include": {"anyOf": [_TEXT, _mapping(_INCLUDE, _INCLUDE, "file")]},
    "credential": _mapping(Credential.__struct_fields__, _CREDENTIAL, "secret"),
    "secret_kind": _choice(EXEMPTABLE),
    "warning": _choice(CODES),
    "port": _PORT,
    "text": _TEXT,
}


def schema() -> Schema:
    lists = {f"{name}_list": _list_of(name) for name in _ITEMS}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "egress.yaml",
        "if": {"required": ["egress"]},
        "then": {"type": "object", "properties": {"egress": _ref("section")}, "additionalProperties": False},
        "else": _ref("section"),  # An included file, or a team's, may leave that line out.
        "definitions": {"section": _mapping(KEYS, _SECTION), **_ITEMS, **lists},
    }
