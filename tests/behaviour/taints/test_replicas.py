"""No byte that is sent after a private answer has begun gets out, at any replica."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from tests.behaviour.taints.conftest import PUBLIC, TUNNEL, browse, outcome
from tests.lab import wire
from tests.lab.stores import Wire
from tests.lab.waiting import eventually


@pytest.fixture
def fleet(world, redis, start, tcp, cleanup):
    """The second replica reaches the store through `network`. `sink` keeps all that its tunnels carry."""
    world.sink, world.network = tcp(host=PUBLIC, port=7001), cleanup.enter_context(closing(Wire(redis)))
    allow = [*world.allow, TUNNEL | {"id": "sink", "port": 7001}]
    first, second = start(allow, store=redis.url), start(allow, store=world.network.url)
    assert outcome(world.read_wiki(first, first.login("early"))) == "allowed"  # This waits out the unknown leases.
    return first, second


def test_a_private_read_races_a_hundred_public_requests(world, fleet):
    def send(proxy, login, answered):
        with suppress(OSError, AssertionError), proxy.tunnel("drop.test", 7001, login) as sock:
            for _ in range(2000):
                sock.sendall(b"S" if answered.is_set() else b".")
                time.sleep(0.002)

    def fetch(proxy, login, answered):
        for _ in range(2000):
            with suppress(OSError, AssertionError):
                if outcome(proxy.get("drop.test", 80, "/?S" if answered.is_set() else "/", login)) == "tainted":
                    return

    for agent in ("a", "b", "c"):
        login, answered, heard = fleet[0].login(agent), threading.Event(), len(world.sink.heard)
        with ThreadPoolExecutor(100) as pool:
            for at in range(100):
                pool.submit(fetch if at % 10 < 2 else send, fleet[at % 2], login, answered)
            eventually(lambda: len(world.sink.heard) > heard + 1000)  # noqa: B023
            with fleet[0].dial() as sock:
                sock.sendall(wire.request(f"http://wiki.test:{world.wiki.port}/", None, "GET", login))
                assert sock.recv(12) == b"HTTP/1.1 200"
                answered.set()
        assert [browse(proxy, login) for proxy in fleet] == ["tainted"] * 2
    assert (b"S" in world.sink.heard, {seen.path for seen in world.plain.requests}) == (False, {"/"})


@pytest.mark.parametrize("fault", ["paused", "partitioned"])
def test_the_read_waits_for_the_lease_of_a_replica_that_does_not_answer(world, fleet, fault, cleanup):
    first, second = fleet
    login = first.login("a")
    with second.tunnel("drop.test", 7001, login) as sock:
        sock.sendall(b".")
        eventually(lambda: world.sink.heard)
        if fault == "paused":
            second.process.send_signal(signal.SIGSTOP)
            cleanup.callback(second.process.send_signal, signal.SIGCONT)
        world.network.is_cut = True
        assert outcome(world.read_wiki(first, login)) == "allowed"
        with suppress(OSError):
            sock.sendall(b"S")
        second.process.send_signal(signal.SIGCONT)
        assert wire.read_to_end(sock) == b""
    eventually(lambda: world.sink.finished)
    assert (world.sink.heard, browse(second, login), world.plain.connections) == (b".", "store_failed", 0)
    world.network.is_cut = False
    eventually(lambda: browse(second, login) == "tainted")
