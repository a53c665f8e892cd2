"""What holds for every content rule: limits, fairness, report mode, approvals and reloads."""

import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lab.endpoints import inspected, request_head
from tests.lab.keys import fake_key
from tests.lab.process import policy_text
from tests.lab.waiting import eventually

VIEWER = {"query": ["viewer"]}
GOOD, BAD = {"query": "{ viewer }"}, {"query": "{ secrets }"}
JSON = ("content-type", "application/json")


def begun(site, body, upto=-1):
    """Return a client that has sent a request, but for the end of its body."""
    client = site.client()
    client.begin()
    client.head(request_head("/graphql", "POST", JSON, ("content-length", str(len(body)))))
    client.data(body[:upto])
    return client


@pytest.mark.parametrize("version", ["1.1", "2"])
@pytest.mark.also("mitmdump")
def test_size_nesting_and_expansion_are_bounded_and_the_origin_gets_what_was_read(site, dns):
    proxy = site.start(graphql=VIEWER, settings={"max_body": "4MiB"})
    padded = json.dumps(GOOD | {"variables": {"text": "x" * 2**22}}).encode()
    for reply in (
        begun(site, padded, upto=10).until(),  # At once, by its length.
        site.post("/graphql", gzip.compress(padded), ("content-encoding", "gzip")),
        site.post("/graphql", b'{"variables":' + b"[" * 300),
        site.post("/graphql", {"query": "{ viewer " + "{ a " * 200}),
        site.post("/graphql", b'{"variables":[' + b"0," * 1_500_000 + b"0]}"),
        site.post("/graphql", {"query": "{ " + "viewer " * 60_000 + "}"}),
    ):
        assert (reply.status, json.loads(reply.body)["reason"]) == (413, "body_too_large")
    assert (site.origin.connections, dns.questions) == (0, [])
    assert proxy.records("request") == []

    text = json.dumps(GOOD).encode()
    assert site.post("/graphql", gzip.compress(text), ("content-encoding", "gzip")).status == 200
    assert (site.seen[0].body, "content-encoding" in site.seen[0].headers) == (text, False)
    assert len(proxy.records(method="POST")) == 7  # Each request has one decision.
    eventually(lambda: proxy.metric("egress_held_bytes") == 0)


def test_a_body_that_finds_no_room_waits_for_it(site):
    proxy = site.start(graphql=VIEWER, settings={"max_body": "2MiB", "max_held": "6MiB"})
    body = json.dumps(GOOD | {"variables": {"text": "x" * 2_000_000}}).encode()
    first = begun(site, body)
    eventually(lambda: proxy.metric("egress_held_bytes") == len(body) - 1)
    with ThreadPoolExecutor() as pool:
        second = pool.submit(site.post, "/graphql", body)
        assert [site.post("/graphql", GOOD).status for _ in range(10)] == [200] * 10
        assert (second.done(), proxy.metric("egress_held_bytes") < len(body) + 2**16) == (False, True)
        first.close()
        assert proxy.record(reason="reset", method="POST")["verdict"] == "deny"
        assert second.result().status == 200
    assert len(site.seen) == 11
    eventually(lambda: proxy.metric("egress_held_bytes") == 0)


def test_other_clients_are_served_while_a_hard_body_is_read(site):
    site.start(graphql=VIEWER)
    hard = {"query": "{ " + "viewer(a: [1, 2]) " * 4000 + "}"}
    with ThreadPoolExecutor() as pool:
        reading, served = pool.submit(site.post, "/graphql", hard), 0
        while not reading.done():
            served += site.post("/graphql", GOOD).status == 200
    assert (reading.result().status, served > 3) == (200, True)


def test_report_mode_records_what_it_would_refuse_unless_it_would_lend_a_secret(site):
    proxy = site.start(graphql=VIEWER, scan="secrets", secret="a-secret-value", policy={"mode": "report"})
    assert site.post("/graphql", BAD | {"variables": {"key": fake_key("npm_token")}}).reason is None
    reported = [(record["reason"], record["operation"]) for record in proxy.records(verdict="would_deny")]
    assert reported == [("content_not_allowed", "query:secrets"), ("secret_detected", "query:secrets")]
    assert site.post("/graphql", GOOD | {"variables": {"key": "a-secret-value"}}).reason == "secret_detected"
    assert site.post("/graphql", b"{").reason == "content_unreadable"
    learned = proxy.cli("learn", "--policy", proxy.policy).stdout
    assert "query:secrets on allowed.test" in learned
    assert "add it to `query` under `graphql`" in learned

    proxy.reload(policy_text([inspected(site.origin, graphql=VIEWER, credential={"secret": "key"})], mode="report"))
    assert (site.post("/graphql", BAD).reason, len(site.seen)) == ("content_not_allowed", 1)


def test_an_approver_sees_the_operation_and_is_not_asked_about_what_is_refused(site, dns):
    proxy = site.start(graphql=VIEWER, approval="required")
    assert site.post("/graphql", BAD).reason == "content_not_allowed"
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(site.post, "/graphql", GOOD)
        (entry,) = proxy.waiting()
        assert (entry["operation"], dns.questions) == ("query:viewer", [])
        proxy.call(f"approvals/{entry['id']}/approve")
        assert reply.result().status == 200
    leaving = begun(site, json.dumps(GOOD).encode(), upto=None)
    proxy.waiting()
    leaving.close()
    proxy.waiting(0)
    assert len(site.seen) == 1


@pytest.mark.parametrize("after", [{"graphql": {"query": ["other"]}}, {"mcp": {}, "requests": ["POST /graphql"]}])
def test_a_reload_holds_for_a_request_that_is_still_arriving(site, after):
    proxy = site.start(graphql=VIEWER)
    client = begun(site, body := json.dumps(GOOD).encode())
    eventually(lambda: proxy.metric("egress_held_bytes"))
    proxy.reload(policy_text([inspected(site.origin, id="the-rule", **after)]))
    client.data(body[-1:])
    assert b"egressgate refused" in client.until().body
    assert site.seen == []
