"""Tunnels that arrive together share one write to the log, and keep every promise of one that comes alone."""

import resource
import signal

import pytest

from tests.lab import wire
from tests.lab.origins import echo
from tests.lab.process import egressgate, raw
from tests.lab.waiting import eventually

pytestmark = pytest.mark.also("mitmdump")

BURST = 100
ENDLESS_WAIT = """
import asyncio
from egressgate.proxy.gate.recorder import Recorder
wait = Recorder.allowed
async def slow(*arguments):
    written = await wait(*arguments)
    if len(arguments[0].path.read_text().splitlines()) > 3:  # The first tunnel is not held up.
        await asyncio.sleep(600)
    return written
Recorder.allowed = slow
"""


@pytest.fixture
def primed(prepare, tcp, dns):
    """A proxy that has let one tunnel in, and its origin."""

    def primed(prelude=""):
        origin, dns.ttl = tcp(echo), 300
        proxy = prepare([raw("allowed.test", origin)], prelude=prelude).start()
        assert proxy.connect(f"allowed.test:{origin.port}").status == 200
        eventually(lambda: proxy.records("close"))
        return proxy, origin

    return primed


def burst(proxy, origin, cleanup, count=BURST):
    """The proxy is stopped meanwhile, so that it finds them all waiting."""
    proxy.process.send_signal(signal.SIGSTOP)
    try:
        clients = [cleanup.enter_context(proxy.dial()) for _ in range(count)]
        for client in clients:
            client.sendall(wire.request(f"allowed.test:{origin.port}", None, "CONNECT"))
    finally:
        proxy.process.send_signal(signal.SIGCONT)
    return clients


def test_each_has_its_own_records_in_one_chain(primed, cleanup):
    proxy, origin = primed()
    for client in burst(proxy, origin, cleanup):
        assert wire.read_reply(client, body=False).status == 200
        client.close()
    eventually(lambda: len(proxy.records("close")) == BURST + 1)
    allows = {record["id"]: record["seq"] for record in proxy.records(verdict="allow")}
    assert all(allows.pop(close["id"]) < close["seq"] for close in proxy.records("close"))
    assert proxy.metric("egress_decisions_total", verdict="allow") == BURST + 1
    assert egressgate("audit", "verify", proxy.log).returncode == 0


def test_none_is_dialled_if_the_log_takes_only_part_of_their_records(primed, cleanup):
    proxy, origin = primed()
    for _ in range(10):  # So that the log outgrows the process's other files, which the limit binds too.
        proxy.connect("denied.test:1")
    resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, (proxy.log.stat().st_size + 100, resource.RLIM_INFINITY))
    outcomes = [wire.read_reply(client).outcome for client in burst(proxy, origin, cleanup)]
    assert (outcomes, origin.connections) == ([(403, "audit_failed")] * BURST, 1)

    resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    eventually(lambda: proxy.admin("/readyz").status_code == 200)
    assert len(proxy.records(verdict="allow")) == len(proxy.records("close")) == 1
    assert list(proxy.records(reason="audit_failed")[0]["lost"]) == ["decision"]
    assert proxy.metric("egress_decisions_total", verdict="allow") == 1
    eventually(lambda: sum(record.get("count", 1) for record in proxy.records(reason="audit_failed")) == BURST)
    assert egressgate("audit", "verify", proxy.log).returncode == 0


def test_a_halt_finds_a_tunnel_that_waits_for_its_record(primed, cleanup):
    proxy, origin = primed(ENDLESS_WAIT)
    burst(proxy, origin, cleanup, 1)
    eventually(lambda: len(proxy.records(verdict="allow")) == 2)
    proxy.call("halts")
    eventually(lambda: proxy.records("close", reason="halted"))
    assert origin.connections == 1
