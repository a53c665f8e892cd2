"""Faults in the proxy itself refuse the traffic."""

import resource

import pytest

from tests.lab import routes, wire
from tests.lab.origins import echo
from tests.lab.process import egressgate, rule
from tests.lab.waiting import eventually

pytestmark = pytest.mark.also("mitmdump")

INJECT = """
import asyncio, inspect, pathlib, pkgutil

def inject(name):
    owner, attribute = name.rsplit(".", 1)
    owner = pkgutil.resolve_name(owner)
    original = getattr(owner, attribute)
    def faulty(*args, **kwargs):
        switch = pathlib.Path("fault").read_text().split()
        if name in switch:
            error = asyncio.CancelledError if "cancel" in switch else RuntimeError
            raise error("SECRET".lower() + " from a request")
        return original(*args, **kwargs)
    setattr(owner, attribute, faulty)

for name in {names!r}:
    inject(name)
"""
# Each step of an inspected request, and whether the origin has heard of the request by then.
STEPS = {
    "http.tls.Tls.client_context": False,
    "http.exchange.Session.describe": False,
    "http.exchange.filters_for": False,
    "http.filters.framing.HopByHop.request": False,
    "http.exchange._charge": False,
    "http.tls.Tls.origin_context": False,
    "http.http1.connections.Http1Origin.begin": False,
    "http.http1.connections.parse_response_head": True,
    "http.filters.framing.HopByHop.response": True,
}


def start_with_faults(prepare, allow, names):
    proxy = prepare(allow, prelude=INJECT.format(names=list(names)))
    (proxy.folder / "fault").write_text("")
    return proxy.start(), (proxy.folder / "fault").write_text


def attempt(route, proxy, origin, *headers, then=b""):
    """All that a client gets for one request."""
    try:
        with route.open(proxy, origin) as sock:
            sock.sendall(route.request(origin, "/", "GET", *headers) + then)
            return wire.read_to_end(sock)
    except (OSError, AssertionError) as error:
        return str(error).encode()


def test_an_exception_at_any_step_of_a_decision_refuses(prepare, web, route):
    steps = [
        "egressgate.proxy.policy.policy.Policy.decide",
        "egressgate.proxy.net.resolver.Resolver.resolve",
        "egressgate.proxy.gate.local_addresses.LocalAddresses.context_for",
        "egressgate.proxy.net.resolver.Resolver.at_hand",
        "egressgate.proxy.gate.local_addresses.LocalAddresses.bears_on",
        "egressgate.proxy.policy.policy.vet",
        "egressgate.proxy.gate.recorder.Recorder.allowed",
        "egressgate.proxy.gate.gate.Gate._admit",
        "egressgate.proxy.net.dialer.connect",
        "egressgate.proxy.gate.denials.check_sni" if route.tls else "egressgate.proxy.gate.denials.check_authority",
        *(["egressgate.proxy.listeners.preface.HelloReader.complete"] if route.tls else []),
        *(["egressgate.proxy.http.http1.connections.parse_request_head"] if route.name != "tunnelled" else []),
    ]
    origin = web(tls=route.tls)
    proxy, switch_on = start_with_faults(prepare, [route.rule(origin)], steps)
    for number, step in enumerate(steps, start=1):
        switch_on(step)
        assert b"hello" not in attempt(route, proxy, origin, "Connection: close"), step
        assert len(proxy.records(verdict="deny", reason="internal_error")) == number, step
    assert origin.requests == []
    eventually(lambda: "Internal error (RuntimeError)" in proxy.output)
    switch_on("")
    assert b"hello" in attempt(route, proxy, origin, "Connection: close")
    assert "secret" not in proxy.stop_and_read()


@pytest.mark.parametrize("error", ["raise", "cancel"])
def test_an_exception_at_any_step_of_an_inspected_request_refuses(prepare, tcp, error):
    route, heard = routes.Route("inspected"), []

    def websocket(sock):
        if head := sock.recv(4096):
            heard.append(head)
            sock.sendall(b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\nfrom the origin")

    origin = tcp(websocket, tls=route.tls)
    proxy, switch_on = start_with_faults(prepare, [route.rule(origin)], (f"egressgate.proxy.{step}" for step in STEPS))
    for number, (step, is_heard) in enumerate(STEPS.items(), start=1):
        switch_on(f"egressgate.proxy.{step} {error}")
        heard.clear()
        assert b"from the origin" not in attempt(route, proxy, origin, "Upgrade: websocket"), step
        assert len(proxy.records(reason="internal_error")) == number, step
        assert bool(heard) == is_heard, step
    switch_on("")
    assert b"from the origin" in attempt(route, proxy, origin, "Upgrade: websocket")


def test_nothing_passes_while_the_audit_log_cannot_be_written(prepare, tcp, dns):
    origin = tcp(echo)
    proxy = prepare([rule("*.lab.test", origin.port, protocol="tcp")])
    proxy.start()
    for _ in range(10):  # So that the log outgrows the process's other files, which the limit binds too.
        proxy.connect("denied.test:1")
    full = proxy.log.stat().st_size + 100
    resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, (full, resource.RLIM_INFINITY))

    assert proxy.connect(f"first.lab.test:{origin.port}").outcome == (403, "audit_failed")
    assert proxy.connect(f"second.lab.test:{origin.port}").outcome == (403, "audit_failed")
    assert proxy.get("third.lab.test", origin.port).outcome == (403, "audit_failed")
    assert (origin.connections, dns.names) == (0, {"first.lab.test"})
    assert proxy.admin("/readyz").status_code == 503
    assert proxy.metric("egress_audit_write_failures_total") >= 3
    assert eventually(lambda: proxy.output.count("Cannot write")) == 1

    resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    eventually(lambda: proxy.admin("/readyz").status_code == 200)
    assert proxy.connect(f"fourth.lab.test:{origin.port}").status == 200
    assert proxy.record(reason="audit_failed")["count"] == 3
    assert egressgate("audit", "verify", proxy.log).returncode == 0


def test_running_out_of_descriptors_passes(start, tcp, cleanup):
    origin = tcp(echo)
    proxy = start([{"host": "127.0.0.1", "port": origin.port}])
    with proxy.tunnel("127.0.0.1", origin.port) as old:
        limits = resource.prlimit(proxy.process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(proxy.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        waiting = cleanup.enter_context(proxy.dial())
        for _ in range(3):  # With no descriptor for a pipe, the relay copies.
            old.sendall(b"x")
            assert old.recv(1) == b"x"
        resource.prlimit(proxy.process.pid, resource.RLIMIT_NOFILE, limits)
    assert wire.ask(waiting, wire.request(f"127.0.0.1:{origin.port}", None, "CONNECT")).status == 200


def test_a_bad_policy_at_start_exits_2(prepare):
    proxy = prepare(text="egress:\n  allow: [a.test]\n  deny_explict: [b.test]\n").launch()
    assert proxy.process.wait(60) == 2
    assert 'egress.yaml:3: unknown key "deny_explict" in `egress`. Did you mean `deny_explicit`?' in proxy.output
    assert "Traceback" not in proxy.output
