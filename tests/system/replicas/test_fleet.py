"""Three replicas and their Redis, behind HAProxy."""

import json
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
import redis as client

from tests.lab import wire
from tests.lab.needs import need_programs
from tests.lab.origins import CA, echo, server_context
from tests.lab.process import BIN, Proxy, clean_environment, egressgate, free_port, raw, rule
from tests.lab.stores import Redis
from tests.lab.waiting import eventually

MiB = 2**20
ANONYMOUS = "127.0.0.3"
"""No agent uses this address, so no agent's halt reaches it."""
HAPROXY = """
defaults
    mode tcp
    retries 0
    timeout connect 10s
    timeout client 2m
    timeout server 2m
    timeout check 10s
listen proxy
    bind 127.0.0.1:{port}
    balance roundrobin
    option httpchk GET /readyz
    option log-health-checks
    log stdout format raw daemon
"""


class Balancer:
    dial, connect, tunnel = Proxy.dial, Proxy.connect, Proxy.tunnel

    def __init__(self, folder, replicas):
        need_programs("haproxy")
        self.port, self.log = free_port(), folder / "haproxy.log"
        check = "inter 100ms fall 1 rise 1"
        servers = [f"    server r{r.port} 127.0.0.1:{r.port} check port {r.admin_port} {check}\n" for r in replicas]
        (folder / "haproxy.cfg").write_text(HAPROXY.format(port=self.port) + "".join(servers))
        with self.log.open("w") as log:
            self._process = subprocess.Popen(["haproxy", "-db", "-f", folder / "haproxy.cfg"], stdout=log, stderr=log)
        eventually(lambda: all(f"r{each.port} succeeded" in self.log.read_text() for each in replicas))

    def close(self):
        self._process.kill()
        self._process.wait()


@pytest.fixture
def fleet(redis, prepare, tmp_path, cleanup):
    def fleet(allow, **options):
        ports = ({name: f"127.0.0.1:{free_port()}" for name in ("listen", "admin")} for _ in range(3))
        replicas = [prepare(allow, store=redis.url, instance=f"r{n}", **own, **options) for n, own in enumerate(ports)]
        for each in replicas:
            each.start()
        return cleanup.enter_context(closing(Balancer(tmp_path, replicas))), *replicas

    return fleet


def outcomes(replicas, target, *headers):
    source = "127.0.0.1" if headers else ANONYMOUS

    def outcome(replica):
        try:
            reply = replica.connect(target, *headers, source=source)
        except ConnectionResetError:  # Let in just before a halt or a revocation got there.
            return "cut"
        return reply.json["reason"] if reply.status != 200 else "allowed"

    return set(map(outcome, replicas))


def test_a_token_works_on_all_at_once_and_its_revocation_and_a_halt_cut_all(fleet, tcp, cleanup):
    origin = tcp(echo)
    balancer, a, b, c = fleet([raw("allowed.test", origin, agents=["ci-*"])])
    logins = {agent: a.login(agent) for agent in ("ci-1", "ci-2", "ci-3")}
    tunnels = {
        agent: [cleanup.enter_context(balancer.tunnel("allowed.test", origin.port, login)) for _ in range(3)]
        for agent, login in logins.items()
    }
    assert [len(each.records(agent="ci-1", verdict="allow")) for each in (a, b, c)] == [1, 1, 1]
    assert b.call("tokens/revoke", agent="ci-1").json()["revoked"]
    c.call("halts", agent="ci-2")
    assert [wire.read_to_end(sock) for agent in ("ci-1", "ci-2") for sock in tunnels[agent]] == [b""] * 6
    assert all(map(wire.echoes, tunnels["ci-3"]))
    target = f"allowed.test:{origin.port}"
    assert [outcomes((a, b, c), target, each) for each in logins.values()] == [{"bad_token"}, {"halted"}, {"allowed"}]
    assert a.call("halts/lift", agent="ci-2").status_code == 200
    eventually(lambda: outcomes((a, b, c), target, logins["ci-2"]) == {"allowed"})
    assert a.call("tokens", agent="ci-4", principal="someone", address="127.0.0.1").status_code == 422
    approver = a.call("admins", name="approver", scopes=["approve"]).json()["token"]
    assert b.call("approvals", approver, "GET").status_code == 200


def test_an_answer_at_one_replica_reaches_requests_held_at_the_others_and_once_means_once(fleet, tcp):
    origin = tcp(echo)
    _, a, b, c = fleet([raw("allowed.test", origin, approval="required")])
    with ThreadPoolExecutor(2) as pool:
        login, target = a.login("ci-1"), f"allowed.test:{origin.port}"
        first = pool.submit(b.connect, target, login)
        a.waiting(1)
        held = [first, pool.submit(c.connect, target, login)]
        (entry,) = a.waiting(2)
        assert (entry["attempts"], origin.connections) == (2, 0)
        a.call(f"approvals/{entry['id']}/approve")
        eventually(lambda: any(each.done() for each in held))
        (again,) = eventually(lambda: [each for each in a.waiting(1) if each["id"] != entry["id"]])
        a.call(f"approvals/{again['id']}/deny")
        assert sorted(each.result().status for each in held) == [200, 403]
    assert origin.connections == 1
    assert [record["action"] for record in a.records("approval")] == ["approved", "denied"]


@pytest.mark.parametrize("inspected", [False, True])
def test_a_shared_upload_budget_overshoots_by_no_more_than_its_bound(fleet, tcp, inspected):
    origin, budget = tcp(), 20 * MiB
    terms = {"protocol": "web" if inspected else "tcp", "limits": {"upload": "20MiB/hour"}}
    balancer, *replicas = fleet([rule("allowed.test", origin.port, **terms)])
    head = wire.request("/", "allowed.test", "POST", f"Content-Length: {64 * MiB}")
    socks = [balancer.tunnel("allowed.test", origin.port) for _ in range(3)]

    def upload(sock):
        with sock, suppress(OSError):
            sock.sendall(head + bytes(64 * MiB))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(upload, socks))
    sent = sum(each.record("close", reason="upload_limit")["bytes_up"] for each in replicas)
    assert budget - 2 * MiB <= sent <= budget + 2 * (budget // 20 + MiB // 2)
    assert outcomes(replicas, f"allowed.test:{origin.port}") == {"upload_limit"}


def test_a_shared_request_budget_does_too(fleet, tcp):
    origin = tcp(echo)
    balancer, *_ = fleet([raw("allowed.test", origin, limits={"requests": "40/hour"})])
    with ThreadPoolExecutor(12) as pool:
        statuses = list(pool.map(lambda _: balancer.connect(f"allowed.test:{origin.port}").status, range(150)))
    assert (40 <= statuses.count(200) <= 44, set(statuses)) == (True, {200, 429})


def test_a_rolling_restart_fails_no_new_connection_and_the_logs_read_as_one(fleet, tcp, tmp_path):
    origin, done, statuses = tcp(echo), threading.Event(), []
    balancer, *replicas = fleet([raw("allowed.test", origin)], drain_delay="1.5s")
    login = replicas[0].login("ci-1")

    def work():
        while not done.wait(0.01) and len(statuses) < 20_000:
            statuses.append(balancer.connect(f"allowed.test:{origin.port}", login).status)

    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        try:
            for each in replicas:
                assert each.stop(signal.SIGTERM) == 0
                before = len(each.start().records(verdict="allow"))
                eventually(lambda: len(each.records(verdict="allow")) > before)  # noqa: B023
        finally:
            done.set()
        working.result()
    assert set(statuses) == {200}

    logs = [each.log for each in replicas]
    report = json.loads(egressgate("audit", "report", "--json", *logs, cwd=tmp_path).stdout)
    assert report["destinations"][0]["passed"] == len(statuses)
    assert egressgate("audit", "verify", *logs).stdout.count("OK ") == 3
    merged = egressgate("audit", "tail", "--json", "--since", "1h", *logs).stdout
    times = [json.loads(line)["time"] for line in merged.splitlines()]
    assert (times == sorted(times), len(times)) == (True, report["records"])
    lines = [line for log in logs for line in log.read_text().splitlines(True)]
    (tmp_path / "all").write_text("".join(sorted(lines, key=lambda line: json.loads(line)["time"])))
    assert [egressgate("audit", "verify", tmp_path / "all", *flag).returncode for flag in ([], ["--instance=r1"])] == [
        1,
        0,
    ]
    follow = [BIN / "egressgate", "audit", "tail", "--json", "-f", "--reason=default_deny", *logs]
    with subprocess.Popen(follow, env=clean_environment(), stdout=subprocess.PIPE) as tail:
        for each in replicas:
            each.connect("denied.test:443")
            assert json.loads(tail.stdout.readline())["instance"] == each.settings["instance"]
        tail.kill()


@pytest.mark.parametrize("comes_back", ["empty", "from an old snapshot"])
def test_the_store_is_killed_and_brought_back(fleet, redis, tcp, comes_back):
    origin = tcp(echo)
    terms = {"free": {}, "limited": {"limits": {"requests": "99/day"}}, "held": {"approval": "required"}}
    _, a, b, c = fleet([raw(f"{name}.test", origin, **more) for name, more in terms.items()])
    free, limited, held = (f"{name}.test:{origin.port}" for name in terms)
    kept, revoked, halted, meanwhile = (a.login(agent) for agent in ("kept", "revoked", "halted", "meanwhile"))
    if comes_back != "empty":
        client.from_url(redis.url).save()
    a.call("tokens/revoke", agent="revoked", release=True)
    a.call("halts", agent="halted")
    eventually(lambda: outcomes((a, b, c), free, halted) == {"halted"})

    with (
        b.tunnel("free.test", origin.port, kept) as known,
        b.tunnel("free.test", origin.port, source=ANONYMOUS) as anonymous,
    ):
        redis.close()
        eventually(lambda: not any(each.metric("egress_store_ok") for each in (a, b, c)))
        before = origin.connections
        for asked in ((free, kept), (limited,), (held,)):
            assert outcomes((a, b, c), *asked) == {"store_failed"}
        assert (outcomes((a, b, c), free, halted), origin.connections) == ({"halted"}, before)
        assert (outcomes((a, b, c), free), b.admin("/readyz").status_code) == ({"allowed"}, 200)
        assert a.call("tokens", agent="new", principal="someone").status_code == 503
        assert "in force" in c.call("tokens/revoke", agent="meanwhile").json()["error"]
        if comes_back == "empty":
            assert (wire.read_to_end(known), wire.echoes(anonymous)) == (b"", True)
            assert b.record("close", agent="kept")["reason"] == "store_failed"

    redis.start()
    eventually(lambda: outcomes((a, b, c), limited, kept) == {"allowed"})
    a.stop()
    everyone = (a.start(), b, c)
    eventually(lambda: outcomes(everyone, free, meanwhile) == {"bad_token"})
    assert [outcomes(everyone, free, each) for each in (kept, revoked, halted)] == [
        {"allowed"},
        {"bad_token"},
        {"halted"},
    ]
    assert "word" not in a.stop_and_read()


def test_a_store_that_hangs_holds_up_no_other_traffic(redis, start, tcp):
    origin = tcp(echo)
    proxy = start([raw("free.test", origin)], store=redis.url)
    login, target = proxy.login("ci-1"), f"free.test:{origin.port}"
    redis.process.send_signal(signal.SIGSTOP)
    eventually(lambda: time.sleep(0.1) or outcomes([proxy], target, login) == {"store_failed"})
    assert outcomes([proxy], target) == {"allowed"}
    redis.process.send_signal(signal.SIGCONT)
    eventually(lambda: time.sleep(0.1) or outcomes([proxy], target, login) == {"allowed"})


def test_tls_a_password_and_a_shared_ca(prepare, web, tmp_path, cleanup):
    store, origin = cleanup.enter_context(closing(Redis(tmp_path, tls=True))), web(tls=server_context("allowed.test"))
    CA.cert_pem.write_to_path(trusted := tmp_path / "store-ca.pem")
    (key := tmp_path / "ca.key").touch(0o640)
    key.write_text(egressgate("new-ca").stdout)
    good = {"store": store.url, "store_ca": trusted, "ca_key_file": key}
    for wrong, fix in (
        ({"store_ca": None}, "--store-ca"),
        ({"store": store.url.replace("word", "hunter2")}, "password"),
        ({"store": store.url.replace("127.0.0.1", "localhost")}, "mismatch"),
        ({"store": store.url.replace("rediss", "redis")}, "nothing is encrypted"),
        ({"store": store.url + "?ssl_cert_reqs=none"}, "percent-encoded"),
        ({"ca_key_file": tmp_path / "none"}, "new-ca"),
    ):
        refused = prepare(**good | wrong).launch()
        assert (refused.process.wait(60), fix in refused.output, "p%40ss" in refused.output) == (2, True, False), fix
    one, other = (prepare([rule("allowed.test", origin.port, inspect=True)], **good).start() for _ in range(2))
    assert one.ca.read_text() == other.ca.read_text()
    with other.tls("allowed.test", origin.port, inspected=True, headers=[one.login("ci-1")]) as sock:
        assert wire.ask(sock, wire.request("/", "allowed.test")).body == b"hello"
