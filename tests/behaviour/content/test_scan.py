"""`scan: secrets`, and keeping a rule's own secret out of responses."""

import gzip
import json
import secrets
import time
import zlib
from base64 import b64encode
from contextlib import closing
from urllib.parse import quote

import brotli
import pytest
from backports import zstd

from egressgate.proxy.policy.terms import MARKER
from tests.lab.endpoints import HOST, Server, inspected, open_streams, request_head, say_hello
from tests.lab.keys import fake_key
from tests.lab.origins import pattern
from tests.lab.process import egressgate
from tests.lab.waiting import eventually

KEY = fake_key("github_token")
CODINGS = {"gzip": gzip.compress, "deflate": zlib.compress, "br": brotli.compress, "zstd": zstd.compress}
BOTH = pytest.mark.parametrize("version", ["1.1", "2"])


@BOTH
def test_it_is_found_in_the_url_the_headers_and_the_body(site):
    own = secrets.token_urlsafe(20)
    proxy = site.start(scan="secrets", secret=own, settings={"audit_paths": True})
    for kind, key in (("github_token", KEY), ("proxy_secret", own)):
        for reply in (
            site.send(f"/{key}"),
            site.send(f"/?q={''.join(f'%{ord(each):02X}' for each in key)}"),
            site.send("/", "GET", ("authorization", f"Basic {b64encode(f'user:{key}'.encode()).decode()}")),
            site.post("/", {"text": key.encode().hex()}),
            site.send("/", "PUT", body=b"--part\r\n\r\n" + gzip.compress(key.encode())),
            *(
                site.send("/", "PUT", ("content-encoding", name), body=pack(key.encode()))
                for name, pack in CODINGS.items()
            ),
        ):
            assert (reply.status, json.loads(reply.body)["secret_kind"]) == (403, kind)
    assert site.send("/", "PUT", ("content-encoding", "compress"), body=b"x").reason == "content_unreadable"
    assert site.seen == []
    assert proxy.metric("egress_secrets_detected_total", kind="github_token", rule="the-rule") == 9

    body = b"".join(pattern(3 * 2**20)) + b" a task-list of ghp_ tokens ghp_"
    assert (site.send("/", "PUT", body=body).status, site.seen[0].body) == (200, body)
    written = proxy.stop_and_read()
    assert KEY not in written
    assert own not in written


@BOTH
def test_the_origin_sees_neither_a_secret_that_comes_in_pieces_nor_an_end(site):
    site.start(scan="secrets")
    client = site.client()
    client.begin()
    client.head(request_head("/", "PUT"))
    client.data(b"first ")
    eventually(lambda: site.seen and site.seen[0].body == b"first ")  # It streams.
    for at in range(0, len(KEY), 3):
        client.data(KEY[at : at + 3].encode())
    assert client.until().status == 403
    eventually(lambda: site.origin.finished or site.seen[0].over)
    assert (bytes(site.seen[0].body), site.seen[0].ended) in ((b"first ", False), (b"first ghp", False))


def test_a_request_that_is_cancelled_while_it_is_admitted_ends_no_other(start, cleanup):
    origin = cleanup.enter_context(closing(Server("2", say_hello)))
    client = open_streams(start([inspected(origin, scan="secrets")]), origin)
    cleanup.callback(client.sock.close)
    client.h2.send_headers(1, [(":method", "GET"), (":scheme", "https"), (":path", "/"), (":authority", HOST)])
    client.h2.reset_stream(1)
    assert client.ask().status == 200


def test_a_kind_can_be_exempt_and_what_the_credential_removes_does_not_count(site):
    own = secrets.token_urlsafe(20)
    site.start(scan="secrets", scan_except=["aws_access_key"], credential={"secret": "key"}, secret=own)
    assert site.post("/", {"id": fake_key("aws_access_key")}, ("authorization", f"token {KEY}")).status == 200
    assert site.seen[0].headers["authorization"] == f"Bearer {own}"
    assert site.post("/", {"id": KEY}).reason == "secret_detected"


def test_a_tool_call_with_a_key_gets_a_result_that_the_model_can_read(site):
    site.start(mcp={"tools": ["*"]}, scan="secrets")
    parameters = {"name": "write", "arguments": {"text": fake_key("private_key")}}
    reply = site.post("/mcp", {"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": parameters})
    answer = json.loads(reply.body)
    assert (answer["id"], "private_key" in answer["result"]["content"][0]["text"], site.seen) == (7, True, [])


@BOTH
def test_an_origin_that_echoes_the_secret_does_not_hand_it_over(site):
    own = f"{secrets.token_urlsafe(20)}/+"
    site.start(credential={"secret": "key"}, secret=own)
    echo = f"a {own} b {quote(own, safe='')} c {own.replace('/', '\\/')} d".encode()
    masked = b" ".join(word if len(word) == 1 else b"REDACTED".ljust(len(word), b"*") for word in echo.split())

    site.reply = [("content-length", str(len(echo)))], [echo[at : at + 5] for at in range(0, len(echo), 5)]
    assert site.send("/").body == masked
    for name, pack in CODINGS.items():
        for length in ([], [("content-length", str(len(pack(echo))))]):
            site.reply = [("content-encoding", name), *length], [pack(echo)[:9], pack(echo)[9:]]
            reply = site.send("/", "GET", ("accept-encoding", f"{name}, dcb"))
            assert (reply.body, reply.headers.get("content-encoding")) == (masked, None), name
            assert site.seen[-1].headers["accept-encoding"] == name
    site.reply = [("content-encoding", "dcb")], [echo]
    assert site.send("/").reason == "content_unreadable"

    stored = gzip.compress(b"a file whose checksum counts")
    site.reply = [("content-encoding", "gzip"), ("content-length", str(len(stored)))], [stored]
    assert site.send("/").body == stored
    site.reply = [("content-encoding", "UTF-8")], [echo]
    assert site.send("/").body == masked


@BOTH
def test_a_response_that_expands_a_thousandfold_waits_for_its_reader(site):
    proxy = site.start(credential={"secret": "key"}, secret=secrets.token_urlsafe(20))
    site.reply = [("content-encoding", "gzip")], [gzip.compress(bytes(2**20)) * 60]
    before, client = proxy.peak_memory(), site.client()
    client.begin()
    client.head(request_head("/"), end=True)
    time.sleep(1)  # Nothing is read meanwhile.
    assert proxy.admin("/healthz").status_code == 200
    assert len(client.until().body) == 60 * 2**20
    assert proxy.peak_memory() - before < 30 * 2**20


@BOTH
def test_redact_overwrites_secrets_and_the_conversation_goes_on(site):
    own = secrets.token_urlsafe(20)
    model = {"api": "anthropic", "models": ["*"]}
    proxy = site.start(scan="redact", model=model, credential={"secret": "key"}, secret=own)

    def conversation(*texts):
        return json.dumps({"model": "m", "messages": [{"role": "user", "content": text} for text in texts]}).encode()

    marker, filler = MARKER.decode(), "word " * 2**15
    body = conversation(own, f"{filler}\n{KEY}", fake_key("private_key"))
    assert site.post("/v1/messages", body).status == 200
    for name, pack in CODINGS.items():
        assert site.post("/v1/messages", pack(body), ("content-encoding", name)).status == 200
    expected = conversation(marker, f"{filler}\n{marker}", f"{marker}\n")
    assert [(got.body, got.headers.get("content-encoding")) for got in site.seen] == [(expected, None)] * 5
    assert site.post("/v1/messages", conversation(filler)).status == 200
    assert site.seen[-1].body == conversation(filler)

    assert proxy.metric("egress_secrets_redacted_total", kind="github_token", rule="the-rule") == 5
    written = proxy.stop_and_read()
    records = [json.loads(line) for line in written.splitlines() if line.startswith("{")]
    kinds = [record.get("redacted") for record in records if record["event"] == "request"]
    assert kinds == ["github_token, private_key, proxy_secret"] * 5 + [None]
    assert {record["verdict"] for record in records if "verdict" in record} == {"allow"}
    assert (KEY in written, own in written) == (False, False)


def test_redact_refuses_what_it_cannot_overwrite(site):
    site.start(scan="redact")
    signed = {"type": "thinking", "thinking": KEY, "signature": "c2ln"}
    for reply in (site.post("/", [signed]), site.send(f"/?q={KEY}"), site.send("/", "PUT", body=KEY.encode())):
        assert (reply.reason, b"cannot be overwritten" in reply.body) == ("secret_detected", True)
    assert site.seen == []


def test_a_key_in_the_models_own_signed_thinking_passes_unaltered(site):
    own = secrets.token_urlsafe(20)
    site.start(scan="redact", secret=own)

    def history(thought, *more, role="assistant"):
        thinking = {"type": "thinking", "thinking": f"It is {thought}.", "signature": "c2ln"}
        return json.dumps({"messages": [{"role": role, "content": [thinking]}, *more]}).encode()

    refused = [
        site.post("/", history(own)),
        site.post("/", history(KEY, role="user")),
        site.post("/", history(KEY, {"type": "base64", "data": b64encode(KEY.encode()).decode()})),
        site.post("/", history(KEY), ("x-note", KEY)),
    ]
    assert ([reply.reason for reply in refused], site.seen) == (["secret_detected"] * 4, [])
    assert [site.post("/", body).status for body in (history(KEY), history(KEY, KEY))] == [200, 200]
    assert [got.body for got in site.seen] == [history(KEY), history(KEY, MARKER.decode())]


def test_in_report_mode_redact_still_overwrites_and_reports_the_rest(site):
    site.start(scan="redact", scan_except=["npm_token"], policy={"mode": "report"})
    exempt, signed = fake_key("npm_token"), {"thinking": KEY + "1", "signature": "c2ln"}
    assert site.post("/", [KEY, exempt, signed]).status == 200
    assert json.loads(site.seen[0].body) == [MARKER.decode(), exempt, signed]
    assert '"would_deny"' in site.proxy.stop_and_read()


def test_a_content_rule_judges_the_body_as_it_is_after_redaction(site):
    site.start(scan="redact", mcp={"tools": ["ghp_*"]})
    site.post("/mcp", {"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": {"name": KEY}})
    assert site.seen == []


@BOTH
def test_a_call_that_is_refused_for_a_secret_counts_once_as_refused(site):
    model, credential = {"api": "anthropic", "models": ["*"]}, {"secret": "key", "header": "x-api-key"}
    proxy = site.start(scan="secrets", model=model, credential=credential, secret=secrets.token_urlsafe(20))
    for text in ("one", KEY, "two", KEY, "three", KEY, "four"):
        site.post("/v1/messages", {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": text}]})
    eventually(lambda: len(proxy.records("request")) == 7)

    def read(route, **query):
        return proxy.admin(f"/api/v1/{route}", proxy.token, **query).json()

    summary, rows = read("records/summary", agent="anonymous"), read("activity")["records"]
    (reported,) = json.loads(egressgate("audit", "report", proxy.log, "--json", cwd=proxy.folder).stdout)["agents"]
    (rule,), bars = read("rules")["rules"], read("traffic")["bars"]
    assert {
        (summary["totals"]["passed"], summary["totals"]["refused"]),
        (reported["passed"], reported["refused"]),
        (rule["allowed"], rule["refused"]),
        (sum(bar["allow"] for bar in bars), sum(bar["deny"] for bar in bars)),
    } == {(4, 3)}
    assert [(row["credential"], row["count"]) for row in summary["credentials"]] == [("key", 4)]
    assert [(row["kind"], row["operation"], row["passed"]) for row in summary["operations"]] == [
        ("models", "model:m", 4)
    ]
    assert [row["verdict"] for row in rows] == ["allow", "deny"] * 3 + ["allow"]
    assert [each.get("verdict", each["event"]) for each in rows[1]["records"]] == ["allow", "deny", "request"]
    assert [row for row in read("records", folded=True)["records"] if "verdict" in row] == rows[::-1]
    assert (len(site.seen), proxy.metric("egress_secret_attempts_total")) == (4, 3)
