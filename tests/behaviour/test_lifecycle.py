"""Reloading, expiry, stopping and starting again."""

import signal
import socket
import time
from datetime import UTC, datetime, timedelta

import pytest

from tests.lab import wire
from tests.lab.origins import echo
from tests.lab.process import egressgate, policy_text, raw
from tests.lab.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.also("mitmdump")]


def test_a_reload_closes_the_tunnels_that_lost_their_rule_and_no_others(start, tcp, dns):
    origin = tcp(echo, host="127.0.0.2")
    names = ["kept.test", "moved.corp.test", "removed.test", "denied.test", "narrowed.test", "read.test", "web.test"]
    dns.answers = {name: ["127.0.0.2"] for name in names}
    proxy = start([raw(name, origin) for name in names])
    tunnels = {name: proxy.tunnel(name, origin.port) for name in names}
    assert all(map(wire.echoes, tunnels.values()))
    allow = [
        raw("kept.test", origin),
        raw("*.corp.test", origin),
        raw("denied.test", origin),
        raw("narrowed.test", origin, resolves_to=["127.0.0.1"]),
        raw("read.test", origin, protocol="web", inspect=True),
        raw("web.test", origin, protocol="web"),
    ]
    proxy.reload(policy_text(allow, ["denied.test"]))
    for name in names[2:]:
        assert wire.read_to_end(tunnels[name]) == b""
        assert proxy.record("close", host=name, reason="revoked")
    eventually(lambda: origin.finished == 5)
    assert all(wire.echoes(tunnels[name]) for name in names[:2])


def test_a_reload_cuts_a_response_in_mid_stream(start, web, route):
    origin = web(tls=route.tls)
    proxy = start([route.rule(origin)])
    with route.open(proxy, origin) as sock:
        sock.sendall(route.request(origin, "/held"))
        wire.read_reply(sock, body=False)
        assert wire.read_exactly(sock, 5) == b"first"
        proxy.reload(policy_text())
        assert proxy.record("close", reason="revoked")
        origin.release.set()
        assert wire.read_to_end(sock) == b""


def test_a_rule_removed_during_the_lookup_does_not_hold(start, tcp, dns):
    origin = tcp()
    dns.answers["slow.test"] = "silence"
    proxy = start([raw("slow.test", origin)], dns_timeout="12s")
    with proxy.dial() as sock:
        sock.sendall(wire.request(f"slow.test:{origin.port}", None, "CONNECT"))
        eventually(lambda: dns.questions)
        proxy.reload(policy_text())
        del dns.answers["slow.test"]
        assert wire.read_reply(sock).outcome == (403, "default_deny")
    assert origin.connections == 0


def test_expiry_closes_what_is_open(start, tcp):
    origin = tcp(echo)
    proxy = start()
    proxy.reload(policy_text([raw("a.test", origin, expires=(datetime.now(UTC) + timedelta(seconds=4)).isoformat())]))
    with proxy.tunnel("a.test", origin.port) as sock:
        assert wire.echoes(sock)
        assert wire.read_to_end(sock) == b""
    assert proxy.record("close", reason="revoked")
    assert proxy.connect(f"a.test:{origin.port}").outcome == (403, "expired")


def test_every_way_of_saving_reloads(prepare):
    """Kubernetes mounts a ConfigMap as egress.yaml -> ..data/egress.yaml, and swaps the ..data link."""
    proxy = prepare()
    folder = proxy.folder

    def publish(version, text):
        (folder / version).mkdir()
        (folder / version / "egress.yaml").write_text(text)
        (folder / "..new").symlink_to(version)
        (folder / "..new").replace(folder / "..data")

    def rename_over(path, text):
        (folder / "draft").write_text(text)
        (folder / "draft").replace(path)

    def denies(host):
        return eventually(lambda: proxy.connect(f"{host}:443").json["reason"] == "explicit_deny")

    publish("..v1", policy_text())
    proxy.policy.unlink()
    proxy.policy.symlink_to("..data/egress.yaml")
    proxy.start()
    publish("..v2", policy_text(deny=["swapped.test"]))
    assert denies("swapped.test")
    rename_over(proxy.policy, policy_text(deny=["renamed.test"]))
    assert denies("renamed.test")
    proxy.policy.rename(folder / "egress.yaml~")
    time.sleep(0.8)
    proxy.policy.write_text(policy_text(deny=["rewritten.test"]))
    assert denies("rewritten.test")
    assert proxy.reload(policy_text(include=["lists/more.yaml"]))["action"] == "rejected"
    (folder / "lists").mkdir()
    (folder / "lists/more.yaml").write_text("deny_explicit: [included.test]")
    assert denies("included.test")
    rename_over(folder / "lists/more.yaml", "deny_explicit: [includes.test]")
    assert denies("includes.test")


def test_sighup_reloads(start):
    proxy = start()
    proxy.process.send_signal(signal.SIGHUP)
    assert eventually(lambda: len(proxy.records("policy", action="loaded")) == 2)
    assert proxy.process.poll() is None


def test_a_broken_reload_keeps_the_last_good_policy_loudly(start, tcp):
    origin = tcp(echo)
    good = policy_text([raw("kept.test", origin)])
    proxy = start(text=good)
    digest = proxy.record("policy")["policy"]
    with proxy.tunnel("kept.test", origin.port) as sock:
        for broken in (policy_text([raw("new.test", origin)], ["http://x.test/"]), ""):
            record = proxy.reload(broken)
            assert (record["action"], record["policy"]) == ("rejected", digest)
        assert wire.echoes(sock)
    assert proxy.connect(f"new.test:{origin.port}").status == 403
    eventually(lambda: "POLICY NOT RELOADED" in proxy.output)
    assert "egress.yaml:1: the file is empty" in proxy.admin("/api/v1/policy", proxy.token).json()["reload_error"]
    assert (proxy.metric("egress_policy_reload_failures_total"), proxy.metric("egress_policy_stale")) == (2, 1)
    assert proxy.metric("egress_policy_info", digest=digest) == 1
    assert proxy.reload(good)["action"] == "loaded"
    assert proxy.metric("egress_policy_stale") == 0


def test_sigterm_lets_work_finish_and_takes_no_more(start, web, route):
    origin = web(tls=route.tls)
    proxy = start([route.rule(origin)], drain_timeout="2m")
    with route.open(proxy, origin) as sock, proxy.dial() as resting:
        wire.ask(resting, wire.request(f"{'https' if route.tls else 'http'}://allowed.test:{origin.port}/", None))
        sock.sendall(route.request(origin, "/held"))
        wire.read_reply(sock, body=False)
        proxy.process.terminate()
        assert wire.read_to_end(resting) == b""
        assert proxy.admin("/readyz").status_code == 503
        with pytest.raises((ConnectionError, AssertionError)):
            proxy.connect(f"allowed.test:{origin.port}")
        origin.release.set()
        assert wire.read_exactly(sock, 11) == b"firstsecond"
    assert proxy.process.wait(20) == 0
    assert len(proxy.records("close", reason="done")) == 2
    assert "Traceback" not in proxy.output


@pytest.mark.parametrize("signals", [[signal.SIGTERM], [signal.SIGINT], [signal.SIGTERM, signal.SIGTERM]], ids=str)
def test_what_outlasts_the_drain_is_cut_and_recorded(start, tcp, signals):
    origin = tcp(echo)
    proxy = start([raw("a.test", origin)], drain_timeout="1s" if signals == [signal.SIGTERM] else "2m")
    with proxy.tunnel("a.test", origin.port) as sock:
        assert wire.echoes(sock)
        for number in signals:
            proxy.process.send_signal(number)
            time.sleep(0.3)
        assert proxy.process.wait(20) == 0
        assert wire.read_to_end(sock) == b""
    assert proxy.record("close", reason="shutdown", bytes_up=1, bytes_down=1)
    assert "Traceback" not in proxy.output


def test_the_chain_goes_on_after_a_kill_and_a_torn_line(start):
    proxy = start(audit_max_size="2KiB")
    for _ in range(10):
        proxy.connect("denied.test:443")
    token, ca = proxy.token, proxy.ca.read_bytes()
    proxy.stop(signal.SIGKILL)
    with proxy.log.open("a") as log:
        log.write('{"v":1,"instance":"cut sho')
    proxy.start().connect("denied.test:443")
    assert proxy.records("policy")[-1]["torn"] == '{"v":1,"instance":"cut sho'
    assert "OK 13 records, 1 to 13" in egressgate("audit", "verify", proxy.log).stdout
    assert (proxy.token, proxy.ca.read_bytes()) == (token, ca)


def test_a_client_that_says_nothing_leaves_no_record(start):
    proxy = start()
    with proxy.dial() as sock:
        sock.shutdown(socket.SHUT_WR)
        assert wire.read_to_end(sock) == b""
    assert proxy.records() == []


def test_a_tunnel_that_was_just_let_in_is_judged_anew_the_next_time(start, tcp, dns):
    origin, dns.ttl = tcp(echo), 300
    allow = [raw("allowed.test", origin, agents=["ci-*"]), raw("fleeting.test", origin), raw("b.test", origin)]
    proxy, target = start(allow), f"allowed.test:{origin.port}"

    def twice(target, *login):
        assert [proxy.connect(target, *login).status for _ in range(2)] == [200, 200]

    twice(target, login := proxy.login("ci-1", address="127.0.0.1"))
    assert len({record["id"] for record in proxy.records(agent="ci-1", verdict="allow")}) == 2
    twice(target)
    proxy.call("tokens/revoke", agent="ci-1", release=True)
    assert [proxy.connect(target, *each).outcome[1] for each in ([login], [])] == ["bad_token", "wrong_agent"]
    twice(target, login := proxy.login("ci-2"))
    proxy.call("halts", agent="ci-2")
    assert proxy.connect(target, login).outcome == (403, "halted")
    proxy.call("halts/lift", agent="ci-2")
    dns.ttl = 0
    twice(f"fleeting.test:{origin.port}")
    dns.answers["fleeting.test"] = ["10.0.0.1"]
    assert proxy.connect(f"fleeting.test:{origin.port}").outcome == (403, "private_address")
    twice(f"b.test:{origin.port}")
    proxy.reload(policy_text())
    assert proxy.connect(f"b.test:{origin.port}").outcome == (403, "default_deny")
