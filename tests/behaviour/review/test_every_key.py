"""`diff` decides what a running agent's proxy loads unasked. So each key of a policy needs a case here."""

import pytest

from egressgate.proxy.policy import keys
from egressgate.proxy.policy.diff.diff import diff
from egressgate.proxy.policy.keys import SETTINGS
from tests.behaviour.review.conftest import NOW

GIT = {"repos": ["acme/app"], "push": ["refs/heads/a"]}
MODEL = {"api": "anthropic", "models": ["small"]}
PACKAGES = {"ecosystem": "npm", "index": "https://a.test/"}
FIRST_ROUTES = ["POST /v1/messages", "POST /v1/messages/count_tokens"]
PARTS = {name: key.takes for name, key in keys.ALLOW.items() if isinstance(key.takes, dict)}
AROUND = {
    "limits.tokens": {"model": MODEL},
    "packages.audit": {"requests": ["* /**"]},
    "packages.credential_to_files": {"hosts": ["a.test", "files.test"], "credential": {"secret": "a"}},
}

WIDENINGS = {
    # Each key has what goes beside it, a value, and a value that opens more. None leaves the key out.
    "allow.host": ({}, "a.test", ".a.test"),
    "allow.hosts": ({"host": None}, ["a.test"], ["a.test", "b.test"]),
    "allow.port": ({}, 443, 8443),
    "allow.ports": ({}, [443], [443, 80]),
    "allow.agents": ({}, ["a"], ["a*"]),
    "allow.resolves_to": ({}, ["10.0.0.1"], ["10.0.0.1", "host-gateway"]),
    "allow.expires": ({}, "2031-01-01", "2032-01-01"),
    "allow.protocol": ({}, "web", "tcp"),
    "allow.inspect": ({}, True, False),
    "allow.requests": ({"model": MODEL}, FIRST_ROUTES, None),  # These two have the same digest.
    "allow.ignore_case": ({"requests": ["GET /a"]}, False, True),
    "allow.approval": ({}, "required", None),
    "allow.listen": ({}, None, 5432),
    "allow.taint": ({}, "private", None),
    "allow.tolerates": ({}, ["a"], ["a", "b"]),
    "allow.scan": ({}, "secrets", "redact"),
    "allow.scan_except": ({"scan": "redact"}, None, ["npm_token"]),
    "allow.credential": ({"inspect": True}, None, {"secret": "a"}),
    "allow.limits": ({}, {"requests": "1/day"}, None),
    "allow.git": ({"requests": ["* /**"]}, GIT, None),
    "allow.graphql": ({"requests": ["* /**"]}, {"query": ["*"]}, None),
    "allow.mcp": ({"requests": ["* /**"]}, {"tools": ["*"]}, None),
    "allow.model": ({"requests": FIRST_ROUTES}, MODEL, None),
    "allow.packages": ({"requests": ["GET,HEAD /**"]}, PACKAGES, None),
    "credential.secret": ({}, "a", "b"),
    "credential.header": ({"secret": "a"}, "X-Key", "X-Other"),
    "credential.value": ({"secret": "a"}, None, "Token {secret}"),
    "credential.basic": ({"secret": "a"}, "me", "you"),
    "credential.placeholder": ({"secret": "a"}, "KEY", "OTHER_KEY"),
    "credential.keep": ({"secret": "a"}, None, ["cookie"]),
    "credential.query": ({"secret": "a"}, "key", "q"),
    "credential.sigv4": ({"secret": "a"}, {"services": ["s3"]}, {"services": ["s3", "sqs"]}),
    "limits.requests": ({}, "1/day", "2/day"),
    "limits.upload": ({}, "1MiB/day", "1MiB/hour"),
    "limits.tokens": ({}, "1/day", "2/day"),
    "git.repos": ({}, ["acme/app"], ["acme/*"]),
    "git.push": (GIT, ["refs/heads/a"], ["refs/heads/**"]),
    "git.delete": (GIT, False, True),
    "git.push_options": (GIT, None, ["ci.skip"]),
    "graphql.query": ({}, ["a"], ["a*"]),
    "graphql.mutation": ({}, ["a"], ["a", "b"]),
    "graphql.own": ({}, ["a.id"], ["a.id", "a.other"]),
    "graphql.deny": ({"query": ["*"]}, ["a", "b"], ["a"]),
    "mcp.tools": ({}, ["a"], ["a*"]),
    "mcp.ask": ({"tools": ["*"]}, ["a"], None),
    "mcp.resources": ({}, ["docs://a"], ["docs://*"]),
    "mcp.prompts": ({}, ["a"], ["*"]),
    "model.api": (MODEL, "anthropic", "openai"),
    "model.models": (MODEL, ["small"], ["small*"]),
    "model.hosted_tools": (MODEL, ["web_search"], ["web_search", "open_web"]),
    "model.shared_ids": (MODEL, False, True),
    "packages.ecosystem": (PACKAGES, "npm", "cargo"),
    "packages.index": (PACKAGES, "https://a.test/ours/", "https://a.test/theirs/"),
    "packages.names": (PACKAGES, ["a", "b@1.0.0"], ["a", "b@1.*"]),
    "packages.deny": (PACKAGES | {"names": ["a*"]}, ["*b"], ["*ab"]),
    "packages.min_age": (PACKAGES, "3d", "71h"),
    "packages.min_age_except": (PACKAGES | {"min_age": "3d"}, ["a@1.0.0"], ["a"]),
    "packages.advisories": (PACKAGES, ["a.zip"], ["b.zip"]),
    "packages.audit": (PACKAGES, False, True),
    "packages.credential_to_files": (PACKAGES, False, True),
    "deny.host": ({}, ".a.test", "a.test"),
    "deny.hosts": ({"host": None}, ["a.test", "b.test"], ["a.test"]),
    "deny.port": ({}, None, 443),
    "deny.ports": ({}, [80, 443], [80]),
    "deny.agents": ({}, ["a*"], ["a"]),
    "team.agents": ({"allow": ["a.test"]}, ["a"], ["a*"]),
    "team.mode": ({}, "enforce", "report"),
    "team.secrets": ({}, None, ["a"]),
    "team.resolves_to": ({}, ["10.0.0.1"], ["10.0.0.0/8"]),
    "team.advisories": ({}, None, ["a.zip"]),
    "team.tolerates": ({}, None, ["private"]),
    "setting.when_tainted": ({}, "deny", "ask"),
    "setting.default": ({}, "deny", "ask"),
    "setting.mode": ({}, "enforce", "report"),
    "setting.identity": ({}, "required", "optional"),
}
OPEN_NOTHING = {
    *(f"{kind}.{key}" for kind in ("allow", "deny") for key in ("id", "purpose", "owner", "message", "accept")),
    *("deny.quiet", "team.name", "team.owner", "team.file"),  # What a team's file holds is compared as rules.
    "allow.public",  # It only confirms `host: "*"`, which does not load without it.
}


def test_every_key_has_a_case():
    tables = {"allow": keys.ALLOW, "deny": keys.DENY, "team": keys.TEAM, "setting": SETTINGS}
    tables |= PARTS
    assert {f"{kind}.{key}" for kind, names in tables.items() for key in names} == WIDENINGS.keys() | OPEN_NOTHING


@pytest.mark.parametrize("name", WIDENINGS)
def test_a_wider_value_opens_the_policy(policy, company, name):
    (kind, key), (beside, narrow, wide) = name.split("."), WIDENINGS[name]

    def load(value):
        start = {"host": "a.test"} if kind in ("allow", "deny") else {}
        entry = {each: given for each, given in (start | beside | {key: value}).items() if given is not None}
        if kind in PARTS:
            return policy([{"hosts": ["a.test"], kind: entry} | AROUND.get(name, {})])
        if kind == "team":
            return company({"ml": entry})
        if kind == "setting":
            return policy(["a.test"], **entry)
        return policy(**{kind: [entry]})

    assert any(change.opens for change in diff(load(narrow), load(wide), NOW))
