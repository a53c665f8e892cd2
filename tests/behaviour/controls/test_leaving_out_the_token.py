"""An agent escapes neither a halt nor a deny by leaving out its token. Its address here is 127.0.0.9."""

import asyncio
import signal
import ssl
import time

import pytest

from egressgate.proxy.access.store.halts import Halt, Halts
from egressgate.proxy.access.store.sqlite import SqliteDatabase
from egressgate.proxy.access.store.writer import StoreWriter
from egressgate.proxy.policy.restrictions import Halted
from tests.behaviour import test_direct, test_socks
from tests.lab import wire
from tests.lab.origins import echo
from tests.lab.process import policy_text, raw, rule
from tests.lab.waiting import eventually

THEIRS, ELSEWHERE = "127.0.0.9", "127.0.0.8"
DAY = 86400


@pytest.mark.parametrize("where", ["team", "top", "include"])
def test_a_deny_for_some_agents_makes_identity_required(prepare, allow, origin, outcome, dns, where):
    deny = [{"host": "open.test", "agents": ["ml-*"]}]
    more = {
        "team": {"teams": [{"name": "ml", "agents": ["ml-*"], "file": "more.yaml"}]},
        "top": {"deny": deny},
        "include": {"include": ["more.yaml"]},
    }[where]
    proxy = prepare(text=policy_text(allow, **more))
    (proxy.folder / "more.yaml").write_text(policy_text(deny=deny))
    proxy.start()
    reply = proxy.connect(f"open.test:{origin.port}")
    assert (reply.outcome, origin.connections, dns.questions) == ((407, "identity_required"), 0, [])
    assert "does not say `identity: optional`" in reply.json["detail"]
    assert [outcome(proxy, proxy.login(agent)) for agent in ("ml-1", "web-1")] == ["explicit_deny", "allowed"]
    assert proxy.call("policy", method="GET").json()["identity"] == "required"
    proxy.reload(policy_text(allow, **more, identity="optional"))
    assert (outcome(proxy), proxy.call("policy", method="GET").json()["identity"]) == ("allowed", "optional")


@pytest.mark.also("mitmdump")
def test_a_halt_closes_the_agents_addresses_to_anonymous_clients_alone(start, allow, origin, outcome):
    proxy = start(allow)
    halted, neighbour = proxy.login("ci-1"), proxy.login("dev")
    assert outcome(proxy, halted, source=THEIRS) == "allowed"
    with (
        proxy.tunnel("open.test", origin.port, source=THEIRS) as cut,
        proxy.tunnel("open.test", origin.port, neighbour, source=THEIRS) as named,
        proxy.tunnel("open.test", origin.port, source=ELSEWHERE) as far,
    ):
        proxy.call("halts", agent="ci-*")
        assert (wire.read_to_end(cut), wire.echoes(named), wire.echoes(far)) == (b"", True, True)
        assert proxy.record("close", reason="identity_required", client=THEIRS)
        assert outcome(proxy, halted, source=ELSEWHERE) == "halted"
        assert wire.read_to_end(far) == b""
    proxy.stop(signal.SIGKILL)
    proxy.start()
    before = origin.connections
    assert proxy.connect(f"open.test:{origin.port}", source=THEIRS).outcome == (407, "identity_required")
    assert origin.connections == before
    assert (outcome(proxy, neighbour, source=THEIRS), outcome(proxy)) == ("allowed", "allowed")
    proxy.call("halts/lift", agent="ci-*")
    assert outcome(proxy, source=THEIRS) == "allowed"


def test_a_halt_of_one_host_closes_only_that_host(start, origin, outcome):
    proxy = start([raw(host, origin) for host in ("open.test", "other.test")])
    outcome(proxy, proxy.login("ci-1"), source=THEIRS)
    proxy.call("halts", agent="ci-1", host="open.test")
    proxy.call("halts", agent="ci-2")
    outcomes = [outcome(proxy, host=host, source=THEIRS) for host in ("open.test", "other.test")]
    assert outcomes == ["identity_required", "allowed"]


def test_it_holds_at_a_replica_that_never_saw_the_agent(start, allow, origin, outcome, redis):
    first, second = start(allow, store=redis.url), start(allow, store=redis.url)
    assert outcome(first, first.login("ci-1"), source=THEIRS) == "allowed"
    with second.tunnel("open.test", origin.port, source=THEIRS) as cut:
        second.call("halts", agent="ci-1")
        assert wire.read_to_end(cut) == b""
    for proxy in (first, second, start(allow, store=redis.url)):
        eventually(lambda: outcome(proxy, source=THEIRS) == "identity_required")  # noqa: B023
        assert outcome(proxy, source=ELSEWHERE) == "allowed"


def test_it_holds_on_every_listener(namespace, start, tcp):
    origins = [tcp(echo, port=port) for port in (443, 80, 5432)]
    allow = [rule("open.test", 443), rule("open.test", 80), raw("db.test", origins[2], listen=15432)]
    proxy = start(allow, dns_listen=f"{test_direct.PROXY}:53")
    login = proxy.login("ci-1")
    for source in (THEIRS, "127.0.0.1"):
        proxy.connect("unlisted.test:443", login, source=source)
    assert test_direct.look_up("open.test")
    proxy.call("halts", agent="ci-1")

    assert test_direct.look_up("open.test") is None
    assert proxy.get("open.test", 80).status == 407
    with proxy.dial(THEIRS) as sock:
        assert test_socks.ask(sock, test_socks.to("open.test", 443)) == 2
    with test_direct.dial(443) as sock, pytest.raises(ssl.SSLError, match="ACCESS_DENIED"):
        ssl.create_default_context().wrap_socket(sock, server_hostname="open.test")
    with test_direct.dial(80) as sock:
        assert wire.ask(sock, wire.request("/", "open.test")).status == 407
    with test_direct.dial(15432) as sock:
        assert wire.read_to_end(sock) == b""
    eventually(lambda: len(proxy.records(reason="identity_required")) == 5)
    assert [origin.connections for origin in origins] == [0, 0, 0]


def test_an_address_is_forgotten_after_a_day_but_never_during_a_halt(tmp_path):
    halts = Halts(StoreWriter(SqliteDatabase(tmp_path / "store.sqlite", lambda: None)))

    def halted_after(seconds, agent):
        asyncio.run(halts.sweep(time.time() + seconds))
        halts.begin(Halted(agent), Halt("admin", 0))

    for agent in ("early", "late"):
        halts.note_address(agent, THEIRS)
    halted_after(DAY - 60, "early")
    halted_after(30 * DAY, "late")
    assert set(halts.halted_at(THEIRS)) == {"early"}


def test_one_agents_addresses_are_bounded_and_push_out_nobody_elses(tmp_path):
    halts = Halts(StoreWriter(SqliteDatabase(tmp_path / "store.sqlite", lambda: None)))
    halts.note_address("quiet", THEIRS)
    addresses = [f"2001:db8::{number:x}" for number in range(5000)]
    for address in addresses:
        halts.note_address("roaming", address)
    for agent in ("quiet", "roaming"):
        halts.begin(Halted(agent), Halt("admin", 0))
    assert [*filter(halts.halted_at, [THEIRS, *addresses])] == [THEIRS, *addresses[-4096:]]
