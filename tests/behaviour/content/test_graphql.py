"""The `graphql` rule, with the real `gh` and with clients that try to get round it."""

import hashlib
import json
import subprocess
from urllib.parse import urlencode

import pytest

from tests.lab.apis import Forge
from tests.lab.needs import need_programs
from tests.lab.origins import server_context
from tests.lab.process import clean_environment, rule

OPEN_ONLY = {"query": ["*"], "mutation": ["createPullRequest"]}
MERGE = "mutation { mergePullRequest { id } }"


def test_gh_opens_a_pull_request_and_cannot_merge_it(start, web, tmp_path):
    need_programs("gh")
    origin = web(handler=Forge, tls=server_context("git.test"))
    proxy = start([rule("git.test", origin.port, graphql=OPEN_ONLY, requests=["POST /api/graphql"])])
    host = f"git.test:{origin.port}"
    variables = {"HTTPS_PROXY": proxy.url, "SSL_CERT_FILE": proxy.ca, "GH_ENTERPRISE_TOKEN": "none", "GH_HOST": host}
    quiet = {"GH_NO_UPDATE_NOTIFIER": 1, "GH_PROMPT_DISABLED": 1, "DO_NOT_TRACK": 1, "HOME": tmp_path}

    def gh(*words):
        command, environment = ["gh", "pr", *words, "--repo", "acme/app"], clean_environment(**variables, **quiet)
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=60)

    created = gh("create", "--title", "Fix", "--body", "Text", "--head", "agent/fix", "--base", "main")
    assert "/pull/1" in created.stdout, created.stderr
    merged = gh("merge", "1", "--squash")
    assert merged.returncode == 1
    assert "egressgate refused this request (content_not_allowed)" in merged.stderr
    assert not any("mergePullRequest" in seen.json["query"] for seen in origin.requests)
    assert proxy.record(verdict="deny")["operation"] == "mutation:mergePullRequest"
    assert proxy.record(operation="mutation:createPullRequest")["verdict"] == "allow"


@pytest.mark.parametrize("version", ["1.1", "2"])
def test_aliases_fragments_batches_get_and_persisted_queries_do_not_get_round_it(site):
    site.start(graphql={"query": ["viewer"], "mutation": ["createPullRequest"]})
    allowed = "mutation Open { createPullRequest { id } }"
    for query in (
        "mutation { createPullRequest: mergePullRequest { id } }",
        "mutation { createPullRequest { id } ... on Mutation { ... { mergePullRequest { id } } } }",
        "mutation { ...a } fragment a on Mutation { ...b } fragment b on Mutation { ...a mergePullRequest { id } }",
        f"{allowed} mutation Other {{ mergePullRequest @skip(if: true) {{ id }} }}",
    ):
        reply = site.post("/graphql", {"query": query, "operationName": "Open"})
        (error,) = json.loads(reply.body)["errors"]
        assert (reply.status, error["extensions"]["operation"]) == (200, "mutation:mergePullRequest"), query
    assert len(json.loads(site.post("/graphql", [{"query": allowed}, {"query": MERGE}]).body)) == 2
    assert site.post("/graphql", {"query": "subscription { viewer }"}).reason == "content_not_allowed"
    assert site.send("/graphql?" + urlencode({"query": "{ secrets }"})).reason == "content_not_allowed"

    def persisted(text):
        return {"persistedQuery": {"version": 1, "sha256Hash": hashlib.sha256(text.encode()).hexdigest()}}

    for reply in (
        site.send("/graphql?" + urlencode({"query": allowed})),
        site.send("/graphql?query={viewer}&query={secrets}"),
        site.post("/graphql?" + urlencode({"query": MERGE}), {"query": allowed}),
        site.post("/graphql", {"query": allowed, "extensions": persisted(MERGE)}),
        site.post("/graphql", {"query": allowed, "documentId": "merge"}),
        site.post("/graphql", {"query": allowed, "Query": MERGE}),
        site.post("/graphql", {"query": "mutation { createPullRequest # \u2028 mergePullRequest\n }"}),
        site.send("/graphql", "POST", ("content-type", "application/x-www-form-urlencoded"), body=b'{"query":"{a}"}'),
    ):
        assert (reply.status, reply.reason, len(json.loads(reply.body)["errors"])) == (400, "content_unreadable", 1)
    hashed = site.post("/graphql", {"extensions": persisted(MERGE)})
    assert json.loads(hashed.body)["errors"][0]["message"] == "PersistedQueryNotFound"
    assert site.post("/repos/acme/app/merges", {}).reason == "request_not_allowed"
    assert (site.seen, site.origin.connections) == ([], 0)

    assert site.post("/graphql", {"query": allowed, "extensions": persisted(allowed)}).reason is None
    assert site.send("/graphql?" + urlencode({"query": "{ __typename me: viewer { secrets } }"})).reason is None
    assert len(site.seen) == 2
