"""Every key of a policy, declared once. The reader's lists of keys, the schema and the manual's tables come from here.

A key's meaning is Markdown, whose links start in `docs/`. A new key also needs a case in
`diff/verdict_changes.py`, or a change to it is accepted unasked.
"""

from msgspec import Struct

from egressgate.proxy.policy.content_rules import ModelApi
from egressgate.proxy.policy.decision import Verdict
from egressgate.proxy.policy.ecosystems import Ecosystem
from egressgate.proxy.policy.rules import Protocol
from egressgate.proxy.policy.terms import Mode, SecretKind

MAX_OWNER, MAX_MESSAGE = 100, 500
VERDICTS = (Verdict.ALLOW, Verdict.DENY, Verdict.ASK)
EXEMPTABLE = tuple(kind for kind in SecretKind if kind is not SecretKind.PROXY_SECRET)


class Key(Struct, frozen=True):
    takes: "str | tuple[str, ...] | dict[str, Key]"
    """The name of a kind of value, the words to choose from, or the keys of a mapping."""
    meaning: str
    many: bool = False
    """Whether it takes a list of those too."""
    required: bool = False

    @property
    def inner(self) -> "dict[str, Key]":
        assert isinstance(self.takes, dict)
        return self.takes

    @property
    def choices(self) -> tuple[str, ...]:
        assert isinstance(self.takes, tuple)
        return self.takes


def _text(meaning: str, *, required: bool = False) -> Key:
    return Key("text", meaning, required=required)


def _texts(meaning: str, *, required: bool = False) -> Key:
    return Key("text", meaning, many=True, required=required)


def _switch(meaning: str) -> Key:
    return Key("switch", meaning)


SIGV4 = {"services": _texts("The services' signing names, such as `s3`", required=True)}
CREDENTIAL = {
    "secret": _text(
        "The name of an entry in [the secrets file](credentials.md#the-secrets-file). If that secret is "
        "missing or cannot be fetched, the request is refused",
        required=True,
    ),
    "header": _text("The header that carries the secret. The default is `Authorization`"),
    "value": _text(
        "The header's value. The default is `Bearer {secret}` for `Authorization`, and otherwise the secret alone"
    ),
    "basic": _text("A user name, to use Basic authentication instead, with the secret as the password"),
    "query": _text("Send the secret in this query parameter instead, such as `key`"),
    "sigv4": Key(SIGV4, "[Sign the request for AWS](credentials.md#aws) instead, as in `{services: [s3]}`"),
    "placeholder": _text("A variable that a sandbox gets with a dummy value, because SDKs do not start without a key"),
    "keep": _texts(
        "Headers and query parameters in which the sandbox may send [a credential of its own](credentials.md#keep)"
    ),
}
LIMITS = {
    "requests": _text("Counts each readable request, and each tunnel that is not inspected, as in `60/minute`"),
    "upload": _text(
        "Counts the bytes sent to the origin, as in `10MiB/hour`: all of a tunnel's, or the heads and "
        "bodies of readable requests"
    ),
    "tokens": _text("Counts [the tokens that a model's responses report](content.md#tokens), as in `2000000/day`"),
}
GIT = {
    "repos": _texts(
        "The repositories that may be fetched, with or without `.git`, and with their LFS objects. A path "
        "may have spaces and accents",
        required=True,
    ),
    "push": _texts(
        "The refs that may be created and moved, also by a signed or shallow push. If there are any, LFS "
        "uploads are allowed too"
    ),
    "delete": _switch("`true` also allows deleting the refs under `push`"),
    "push_options": _texts(
        "The push options that may be sent, by the name before any `=`. There are none by default, "
        "because an option can make a code host merge"
    ),
}
GRAPHQL = {
    "query": _texts("The root fields that queries may have"),
    "mutation": _texts("The root fields that mutations may have"),
    "own": _texts(
        "Mutations that may change only what this agent created. Write each as `MUTATION.ARGUMENT`, such "
        "as `addComment.subjectId`. The argument holds the id, and may be inside `input`"
    ),
    "deny": _texts("Fields that are refused at any depth, such as `tempCloneToken`"),
}
MCP = {
    "tools": _texts("The tools that may be called"),
    "ask": _texts("The tools whose every call waits for [an approval](access.md#approvals)"),
    "resources": _texts('The resources that may be read, such as `"docs://*"`'),
    "prompts": _texts("The prompts that may be fetched"),
}
MODEL = {
    "api": Key(
        tuple(ModelApi), "`anthropic`, or `openai`, which also serves for the servers that copy it", required=True
    ),
    "models": _texts("The [models](content.md#models) that may be used", required=True),
    "hosted_tools": _texts("The [tools that the provider may run](content.md#hosted-tools)"),
    "shared_ids": _switch(
        "`true` lets requests name [stored files and responses](content.md#stored-ids) that this agent was not given"
    ),
}
PACKAGES = {
    "ecosystem": Key(tuple(Ecosystem), "`pypi`, `npm`, `cargo` or `go`", required=True),
    "index": _text(
        "The URL that clients are given, with no login. `hosts` lists its host, and those of its files", required=True
    ),
    "names": _texts(
        'The packages that may be installed. The default is `["*"]`. [`learn`](review.md#learn) drafts this'
    ),
    "deny": _texts("Packages or releases that may not be installed"),
    "min_age": _text(
        "How old a file must be, such as `3d`. Go cannot have it, since a module's author chooses its date"
    ),
    "min_age_except": _texts("Packages or releases that may be of any age, such as your own. Advisories still apply"),
    "advisories": _texts("[Lists of malicious releases](packages.md#advisories), relative to this file"),
    "audit": _switch("For npm, `true` allows `npm audit`. Its body is free text to the registry"),
    "credential_to_files": _switch(
        "`true` sends the rule's `credential` to all of its hosts, and not only the index's"
    ),
}
CONTENT = {
    "git": Key(GIT, "[Which repositories may be fetched, and which refs pushed](content.md#git)"),
    "graphql": Key(GRAPHQL, "[Which fields of a GraphQL API may be used](content.md#graphql)"),
    "mcp": Key(MCP, "[Which tools, resources and prompts of an MCP server may be used](content.md#mcp)"),
    "model": Key(MODEL, "[Which models and hosted tools may be used](content.md#model)"),
    "packages": Key(PACKAGES, "[A package registry's reads](packages.md#the-keys), by name, age and advisory"),
    "scan": Key(
        ("secrets", "redact"),
        "[Look for secrets in requests](content.md#scanning-for-secrets). `secrets` refuses a request "
        "that has one, and `redact` overwrites the secret and forwards the request",
    ),
    "scan_except": Key(EXEMPTABLE, "The kinds of secret that `scan` lets by", many=True),
}
ANY_RULE = {
    "host": _text("[A name, a wildcard, an address or a range](policy.md#hosts)"),
    "hosts": _texts("A list, in place of `host`. It means one rule for each host, all with the same settings"),
    "port": Key("port", "The default is 443 in an allow rule, and every port in a deny rule", many=True),
    "ports": Key("port", "A list, in place of `port`", many=True),
    "id": Key("id", "The rule's name in refusals, records and metrics. The default is the normalised `host:ports`"),
    "purpose": Key("prose", "Why the rule exists. It appears in `explain` and the audit log, but not in refusals"),
    "owner": Key("owner", 'Whom to ask about the rule, such as `"#security"`. [Refusals](policy.md#refusals) show it'),
    "message": Key("message", f"Up to {MAX_MESSAGE} characters of advice for a developer whom the rule refuses"),
    "agents": _texts("[The agents that the rule applies to](access.md#identity). Letter case matters"),
    "accept": Key("warning", "[Warnings of `check`](review.md#check) to silence for this rule", many=True),
}
ONLY_ALLOW = {
    "resolves_to": _texts("[Non-public addresses](policy.md#addresses) that the name may resolve to"),
    "expires": _text(
        "When the rule ends. A date means the end of that day in UTC. A time is in UTC unless it has a zone"
    ),
    "protocol": Key(tuple(Protocol), "[`web` or `tcp`](policy.md#what-a-tunnel-carries)"),
    "inspect": _switch(
        "`true` turns on [inspection](policy.md#inspection). So do `requests`, `credential`, and the keys from `git` on"
    ),
    "requests": _texts("[The methods and paths that are allowed](access.md#request-rules)"),
    "ignore_case": _switch("`true` matches `requests` and git's `repos` in any letter case"),
    "credential": Key(CREDENTIAL, "[A secret that the proxy adds to each request](credentials.md)", many=True),
    "approval": Key(
        ("required",), "`required` makes each connection or request [wait for a person](access.md#approvals)"
    ),
    "limits": Key(LIMITS, "[Budgets](access.md#limits) for requests, uploads and a model's tokens"),
    "listen": Key(
        "port",
        "[A port on the proxy](clients.md#programs-that-speak-no-proxy-protocol) that forwards to this rule's "
        "single host and port",
    ),
    "public": _switch(
        '`true`, with `host: "*"`, allows [every public name that no other rule names](policy.md#the-public-web)'
    ),
    "taint": _text("[The taint](policy.md#taints) that an agent gets by using this rule"),
    "tolerates": _texts("The other taints with which an agent may still use it"),
    **CONTENT,
}
ONLY_DENY = {
    "quiet": _switch(
        "`true` leaves the rule's refusals out of [a sandbox's list](sandboxes.md#when-it-is-refused), and so out of "
        "`--refusals` and `--fail-on-refusal`. They are recorded as usual. Use it for a program's telemetry"
    ),
}
ALLOW, DENY = ANY_RULE | ONLY_ALLOW, ANY_RULE | ONLY_DENY
TEST = {str(verdict): _text(f"A `host:port` or a URL whose verdict must be `{verdict}`") for verdict in VERDICTS} | {
    "agent": _text("Who asks. The default is a client with no identity"),
    "method": _text("The request's method. The default for a URL is `GET`"),
    "address": _texts("What the name resolves to"),
    "operation": _text("What the request's content asks for, such as `push:refs/heads/main`"),
    "taint": _texts("The taints that the agent has"),
}
INCLUDE = {
    "file": _text("The file, relative to the one that includes it", required=True),
    "agents": _texts("The agents that its allow rules are limited to"),
}
TEAM = {
    "name": _text(
        "Up to 32 lower-case letters, digits, hyphens and underscores, starting with a letter", required=True
    ),
    "agents": _texts("The patterns of the team's agents. No name may match the patterns of two teams", required=True),
    "file": _text("The team's own file, relative to the main policy file", required=True),
    "owner": Key("owner", "Whom a developer should ask. Refusals show it, unless the rule has an `owner` of its own"),
    "mode": Key(tuple(Mode), "`enforce` or [`report`](policy.md#report-mode). The default is the top-level `mode`"),
    "secrets": _texts("The [secrets](credentials.md#the-secrets-file) that the team's rules may use"),
    "resolves_to": _texts(
        "The non-public addresses that the team's rules may name, in `resolves_to` or as a `host`. It may include "
        "`host-gateway`"
    ),
    "advisories": _texts(
        "The [lists of advisories](packages.md#advisories) that the team's `packages` rules may name, relative to "
        "the main policy file. The team's file writes each path just as it is here"
    ),
    "tolerates": _texts(
        "The [taints](policy.md#taints) that the team's rules may tolerate, besides those that they gave"
    ),
}
SETTINGS = {
    "default": Key(
        ("deny", "ask"), "What happens when no rule applies: `deny` (the default) or [`ask`](access.md#approvals)"
    ),
    "mode": Key(tuple(Mode), "`enforce` (the default) or [`report`](policy.md#report-mode)"),
    "identity": Key(
        ("optional", "required"),
        "[Whether clients need a token](access.md#identity). The default is `required` if the policy has `teams`, a "
        "`taint` or a deny rule with `agents`, and otherwise `optional`",
    ),
    "when_tainted": Key(
        ("deny", "ask"),
        "What happens to a request that [a taint](policy.md#taints) forbids: `deny` (the default) or `ask`",
    ),
}
SECTION = SETTINGS | {
    "include": Key("include", "[More files of rules](policy.md#includes)", many=True),
    "teams": Key("team", "[Groups of agents that each keep a file of their own rules](access.md#teams)", many=True),
    "allow": Key(
        "allow", "What may be reached. A rule is a mapping, or the short form `host` or `host:port`", many=True
    ),
    "deny_explicit": Key("deny", "What may not be reached, whatever allows it", many=True),
    "tests": Key("test", "[Decisions that the policy must give](policy.md#tests)", many=True),
}
