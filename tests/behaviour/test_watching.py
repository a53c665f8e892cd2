"""The record, the metrics and the admin API, as they reflect real traffic."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.lab import wire
from tests.lab.origins import echo
from tests.lab.process import egressgate, rule
from tests.lab.waiting import eventually

pytestmark = pytest.mark.also("mitmdump", long=True)


def test_the_record_is_written_before_the_origin_is_dialled(start, tcp):
    on_record = []
    origin = tcp(lambda sock: on_record.append(len(proxy.records(verdict="allow"))))
    proxy = start([rule("allowed.test", origin.port)])
    proxy.connect(f"allowed.test:{origin.port}")
    eventually(lambda: on_record)
    proxy.get("allowed.test", origin.port)
    assert on_record == [1, 2]


def test_a_token_is_in_no_log_and_no_metric(start, web, readable):
    origin, token = web(tls=readable.tls), "t0ps3cret"
    proxy = start([readable.rule(origin)], audit_paths=True, audit_stdout=True, max_head="2KiB")
    here = f"allowed.test:{origin.port}"
    headers = [f"{name}: {token}" for name in ("Authorization", "Cookie", "User-Agent")]
    for data in (
        readable.request(origin, f"/?key={token}", "GET", *headers),
        readable.request(origin, f"/seen;key={token}#{token}", "POST", f"Content-Length: {len(token)}")
        + token.encode(),
        readable.request(origin, f"/?key={token} x", "GET"),
        readable.request(origin, "/", "GET", f"Proxy-Authorization: Bearer {token}"),
        readable.request(origin, "/", "GET", f"Authorization {token}"),
        readable.request(origin, "/", "GET", f"Content-Length: {token}"),
        readable.request(origin, "/", "GET", f"X: {token * 300}"),
        readable.request(origin, "/", host=f"user:{token}@allowed.test"),
        readable.request(origin, "/", "POST", "Transfer-Encoding: chunked") + f"{token}\r\n".encode(),
        readable.request(origin, "/", "POST", "Transfer-Encoding: chunked") + f"0\r\nX: {token}\r\n\r\n".encode(),
    ):
        with readable.open(proxy, origin) as sock:
            sock.sendall(data.replace(b"\r\n", b"\r\nConnection: close\r\n", 1))
            wire.read_to_end(sock)
    for target in (
        f"user:{token}@{here}",
        f"{token}@{here}",
        f"user:{token}/x@{here}",
        f"{here}?{token}",
        f"a:{token}",
    ):
        proxy.connect(target)
        proxy.ask(wire.request(f"http://{target}", "denied.test", "GET", *headers))
    proxy.ask(wire.request("denied.test:443", None, "CONNECT", *headers))
    said = proxy.admin("/metrics").text + proxy.admin("/api/v1/decisions", proxy.token).text
    assert token not in said + proxy.stop_and_read()
    assert proxy.records(path="/seen")
    assert origin.requests[0].headers["Authorization"] == token


def test_paths_are_recorded_only_on_request(start, web):
    origin = web()
    proxy = start([rule("allowed.test", origin.port)])
    proxy.get("allowed.test", origin.port, "/private")
    proxy.get("denied.test", origin.port, "/private")
    assert len(proxy.records(method="GET")) == 2
    assert "private" not in proxy.log.read_text()


def test_ten_thousand_refused_names_add_no_series_and_are_recorded_as_counts(start):
    proxy = start(audit_refusal_burst=100)
    proxy.connect("first.test:443")
    series = len(proxy.samples())
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda n: proxy.connect(f"name-{n}.test:443").status, range(10_000))) == {403}
    assert len(proxy.samples()) == series
    assert proxy.metric("egress_decisions_total", verdict="deny", reason="default_deny") == 10_001
    with proxy.dial("127.0.0.2") as sock:  # Another client's refusal is still told in full.
        wire.ask(sock, wire.request("quiet.test:443", None, "CONNECT"))
    assert "count" not in proxy.record(host="quiet.test")
    proxy.stop()
    records = proxy.records(client="127.0.0.1")
    assert sum(record.get("count", 1) for record in records) == 10_001
    assert len(records) < 5000
    assert egressgate("audit", "verify", proxy.log).returncode == 0


def test_standard_output_gets_the_same_lines(start):
    proxy = start(audit_stdout=True)
    proxy.connect("denied.test:443")
    proxy.stop()
    printed = (proxy.folder / "stdout").read_text().splitlines()
    if proxy.flavour == "mitmdump":  # It prints its own messages there too.
        printed = [line for line in printed if line.startswith("{")]
    assert printed == proxy.log.read_text().splitlines()


def test_metrics_follow_a_tunnel_while_it_is_open(start, tcp):
    origin = tcp(echo)
    proxy = start([rule("allowed.test", origin.port, protocol="tcp", id="echo")])
    with proxy.tunnel("allowed.test", origin.port) as sock:
        sock.sendall(b"x" * 1000)
        wire.read_exactly(sock, 1000)
        assert proxy.metric("egress_open_connections") == 1
        assert proxy.metric("egress_bytes_total", direction="up", rule="echo") == 1000
    proxy.record("close")
    assert proxy.metric("egress_bytes_total", direction="down", rule="echo") == 1000
    assert proxy.metric("egress_decisions_total", verdict="allow", reason="allowed", rule="echo") == 1
    assert proxy.metric("egress_decision_seconds_count") == proxy.metric("egress_dial_seconds_count") == 1
    assert (proxy.metric("egress_open_connections"), proxy.metric("egress_closes_total", reason="done")) == (0, 1)


def test_health_is_open_and_the_api_needs_the_token(start):
    proxy = start()
    assert {proxy.admin(path).status_code for path in ("/healthz", "/readyz", "/metrics")} == {200}
    for path in ("explain?target=a.test", "decisions", "decisions/live", "policy", "nothing"):
        for token in (None, "wrong", proxy.token[:-1], proxy.token + "x"):
            assert proxy.admin(f"/api/v1/{path}", token).status_code == 401
    assert proxy.admin("/api/v1/nothing", proxy.token).status_code == 404
    assert (proxy.state / "admin-token").stat().st_mode & 0o777 == 0o600


def test_the_api_explains_without_dns_or_a_record(start, dns):
    proxy = start(["a.test"])

    def explain(**params):
        return proxy.admin("/api/v1/explain", proxy.token, **params)

    assert explain(target="https://A.test/x").json() == {
        "verdict": "allow",
        "reason": "allowed",
        "rule": "a.test:443",
        "host": "a.test",
        "port": 443,
    }
    assert explain(target="a.test:443", address="10.0.0.1").json()["reason"] == "private_address"
    assert explain(target="0x7f.1:80").json()["reason"] == "malformed"
    assert explain(target="a.test", address="nope").status_code == explain().status_code == 400
    assert (dns.questions, proxy.records()) == ([], [])


def test_the_api_gives_recent_and_live_decisions(start):
    proxy = start()
    for name in "abc":
        proxy.connect(f"{name}.test:443")
    assert proxy.admin("/api/v1/decisions", proxy.token, limit=2).json()["decisions"] == proxy.records()[-2:]
    assert proxy.admin("/api/v1/decisions", proxy.token, limit=0).status_code == 400
    url, headers = (
        f"http://127.0.0.1:{proxy.admin_port}/api/v1/decisions/live",
        {"Authorization": f"Bearer {proxy.token}"},
    )
    with httpx.stream("GET", url, headers=headers, trust_env=False, timeout=20) as stream:
        lines = stream.iter_lines()
        assert next(lines) == ": connected"
        proxy.connect("live.test:443")
        event = next(line for line in lines if line.startswith("data: "))
        assert json.loads(event.removeprefix("data: ")) == proxy.record(host="live.test")
        assert proxy.stop() == 0
    assert "Traceback" not in proxy.output


def test_the_admin_listener_turns_sandboxes_away_by_itself(start):
    proxy = start(sandbox_subnet="127.0.9.0/24")
    with socket.create_connection(("127.0.0.1", proxy.admin_port), 20, ("127.0.9.1", 0)) as sock:
        assert wire.ask(sock, wire.request("/metrics", "admin")).status == 403


def test_the_api_searches_the_log(start):
    proxy = start()
    with proxy.dial("127.0.0.2") as sock:
        wire.ask(sock, wire.request("theirs.test:443", None, "CONNECT"))
    proxy.connect("ours.test:443")
    found = proxy.admin("/api/v1/records", proxy.token, client="127.0.0.2", verdict="deny").json()["records"]
    assert found == proxy.records(host="theirs.test")
    assert proxy.admin("/api/v1/records", proxy.token, since="2999-01-01").json()["records"] == []
    assert proxy.admin("/api/v1/records", proxy.token, since="soon").status_code == 400
