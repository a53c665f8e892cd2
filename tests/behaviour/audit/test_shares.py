"""No client can rotate the others' records away."""

import select
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from egressgate.proxy.audit.files import size_of
from tests.lab import wire
from tests.lab.origins import echo
from tests.lab.process import egressgate, raw
from tests.lab.waiting import PATIENCE, eventually

pytestmark = pytest.mark.slow

SMALL = {"audit_max_size": "64KiB", "audit_keep": 3}
PROGRESS_EVERY_SECOND = "from egressgate.proxy.gate import permit; permit._PROGRESS_SECONDS = 0"


def until_held_up(proxy, sock, request):
    """Send requests without pause. Return whether one had to wait while the proxy said that it slows a client."""
    for _ in range(600):
        started = time.monotonic()
        assert wire.ask(sock, request).status == 200  # It is slowed, and not refused.
        if time.monotonic() - started > 0.5 and proxy.metric("egress_audit_slowed_clients"):
            return True
    return False


def test_a_client_past_its_share_is_slowed_and_no_other_is(start, web, readable):
    origin = web(tls=readable.tls)
    proxy = start([readable.rule(origin)], **SMALL)
    quiet, noisy = proxy.login("quiet"), proxy.login("noisy")
    with readable.open(proxy, origin, quiet) as sock:
        assert wire.ask(sock, readable.request(origin)).status == 200
    first = proxy.record("request", agent="quiet")
    with readable.open(proxy, origin, noisy) as sock:
        assert until_held_up(proxy, sock, readable.request(origin))
    with readable.open(proxy, origin, quiet) as sock:
        assert [wire.ask(sock, readable.request(origin)).status for _ in range(20)] == [200] * 20
    assert proxy.metric("egress_audit_slowed_clients") == 1
    assert first in proxy.records("request")
    eventually(lambda: "Agent noisy at 127.0.0.1 is past its share of the audit log" in proxy.output)


def test_more_connections_and_a_restart_earn_no_more_and_a_halt_holds_for_those_that_wait(start, tcp, cleanup):
    origin = tcp(echo)
    proxy = start([raw("a.test", origin)], **SMALL)
    connect = wire.request(f"a.test:{origin.port}", None, "CONNECT")
    assert proxy.connect(f"a.test:{origin.port}", source="127.0.0.2").status == 200

    def flood(_):
        turns_when_slowed = 0
        for _ in range(100):
            with proxy.dial() as sock, suppress(TimeoutError):
                sock.settimeout(0.5)
                assert wire.ask(sock, connect).status == 200
                continue
            turns_when_slowed += "past its share" in proxy.output
            if turns_when_slowed == 2:
                return

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(flood, range(16)))
    assert proxy.record("close", client="127.0.0.2")
    assert size_of(proxy.log) < 3 * 2**16

    proxy.stop()
    assert proxy.start().metric("egress_audit_slowed_clients") == 1
    before, started = origin.connections, time.monotonic()
    waiting = [cleanup.enter_context(proxy.dial()) for _ in range(40)]
    for sock in waiting:
        sock.sendall(connect)
    first, *_ = select.select(waiting, [], [], PATIENCE)[0]  # They may be read in any order.
    assert wire.read_reply(first).status == 200
    proxy.call("halts")
    most = time.monotonic() - started + 2
    eventually(lambda: proxy.records(reason="halted", verdict="deny"))
    assert origin.connections - before <= most


@pytest.mark.parametrize("target", ["denied-{}.test:443", "malformed {}"])
def test_a_flood_of_refusals_rotates_nothing_away_and_is_counted_in_full(start, target):
    proxy = start(**SMALL)
    assert proxy.connect("first.test:443", source="127.0.0.2").status == 403
    for number in range(900):
        assert proxy.connect(target.format(number)).status >= 400
    proxy.stop()
    assert proxy.record(host="first.test")
    assert sum(record.get("count", 1) for record in proxy.records(client="127.0.0.1")) == 900
    assert egressgate("audit", "verify", proxy.log).returncode == 0


def test_past_its_share_a_clients_trickles_get_no_records_of_their_own(start, tcp):
    origin = tcp(echo)
    proxy = start([raw("a.test", origin)], prelude=PROGRESS_EVERY_SECOND, **SMALL)
    target = "a.test", origin.port
    with proxy.tunnel(*target) as noisy, proxy.tunnel(*target, source="127.0.0.2") as quiet:
        for number in range(300):
            proxy.connect(f"denied-{number}.test:443")
        assert (wire.echoes(noisy), wire.echoes(quiet)) == (True, True)
        eventually(lambda: proxy.records("progress", client="127.0.0.2"))
    assert proxy.record("close", client="127.0.0.1")["bytes_up"] == 1
    assert proxy.records("progress", client="127.0.0.1") == []
