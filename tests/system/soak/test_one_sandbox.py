"""One sandbox misbehaves, and no request of any other fails."""

import select
import socket
import time
from contextlib import ExitStack, suppress

from dnslib import RCODE, DNSRecord

from tests.lab import wire
from tests.lab.process import free_port
from tests.lab.waiting import PATIENCE, eventually
from tests.system.soak.levels import Levels
from tests.system.soak.scale import LONG, rounds
from tests.system.soak.world import ROUTES

SANDBOX = "127.0.0.2"
BURST = 50


def counted(records):
    return sum(record.get("count", 1) for record in records)


def test_it_opens_connections_up_to_its_limit(soak, settle):
    limit = 400 if LONG else 50
    rig = soak(max_client_connections=limit)
    port, opened = rig.world.echo.port, 0
    for _ in rounds():
        with ExitStack() as stack:
            held = [stack.enter_context(rig.proxy.tunnel("a.echo.test", port, source=SANDBOX)) for _ in range(limit)]
            for _ in range(20):
                assert rig.proxy.connect(f"a.echo.test:{port}", source=SANDBOX).outcome == (429, "too_many_connections")
            rig.load.keeps_working()
            assert all(map(wire.echoes, held))
        opened += limit
        eventually(lambda count=opened: len(rig.records("close", client=SANDBOX)) == count)
    assert rig.world.echo.connections == opened
    settle(rig)


def test_it_trickles_heads(soak, settle):
    rig = soak(head_timeout="3s")
    proxy, guarded, started = rig.proxy, rig.world.guarded.port, 0
    endless = "X: " + "x" * 1000
    openings = [
        (proxy.dial, wire.request("a.echo.test:1", None, "CONNECT", endless)),
        (proxy.dial, wire.request("http://plain.test/", "plain.test", "GET", endless)),
        (proxy.dial, b"\5\xff" + bytes(255) + b"\5\1\0\3\xff" + b"x" * 255),
        (lambda source: proxy.tunnel("guarded.test", guarded, source=source), wire.client_hello("guarded.test")),
    ]
    for _ in rounds():
        with ExitStack() as stack:
            slow = {stack.enter_context(open_(SANDBOX)): data for open_, data in openings * (50 if LONG else 10)}
            started += len(slow)
            rig.load.keeps_working()
            trickle_until_refused(slow)
    eventually(lambda: counted(rig.records(client=SANDBOX, reason="head_timeout")) == started)
    settle(rig)


def trickle_until_refused(openings):
    waiting, answers = {sock.fileno(): (sock, data) for sock, data in openings.items()}, select.poll()
    for descriptor in waiting:
        answers.register(descriptor, select.POLLIN)
    for at in range(PATIENCE * 10):
        for descriptor, _ in answers.poll(0):
            waiting.pop(descriptor, None)
        if not waiting:
            return
        for sock, data in waiting.values():
            with suppress(ConnectionError):
                sock.send(data[at : at + 1])
        time.sleep(0.1)
    raise AssertionError(f"{len(waiting)} slow heads were never refused")


def test_it_floods_refusals(soak, settle, dns):
    rig = soak(audit_refusal_burst=BURST)
    sent, started = 0, time.monotonic()
    for _ in rounds():
        for _ in range(10):
            with ExitStack() as stack:
                socks = [stack.enter_context(rig.proxy.dial(SANDBOX)) for _ in range(50)]
                for number, sock in enumerate(socks, start=sent):
                    sock.sendall(wire.request(f"n{number}.flood.test:{rig.world.forbidden.port}", None, "CONNECT"))
                assert {wire.read_reply(sock).outcome for sock in socks} == {(403, "default_deny")}
                sent += len(socks)
    settle(rig)
    check_flood_was_counted(rig.records(client=SANDBOX), sent, time.monotonic() - started)
    assert not any(name.endswith(".flood.test") for name in dns.names)


def test_it_floods_dns_queries(soak, settle, dns):
    rig = soak(audit_refusal_burst=BURST, dns_listen=f"127.0.0.1:{free_port()}")
    sent, started = 0, time.monotonic()
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        sock.bind((SANDBOX, 0))
        sock.connect(("127.0.0.1", int(rig.proxy.dns.rpartition(":")[2])))
        sock.settimeout(PATIENCE)
        for _ in rounds():
            for _ in range(16):
                batch = range(sent, sent := sent + 64)  # No more than the kernel queues, so that each can be counted.
                for number in batch:
                    sock.send(DNSRecord.question(f"n{number}.flood.test").pack() if number % 8 else b"\1" * 40)
                assert {sock.recv(512)[3] & 15 for _ in batch} == {RCODE.NXDOMAIN, RCODE.FORMERR}
    settle(rig)
    check_flood_was_counted(rig.records("dns", client=SANDBOX), sent, time.monotonic() - started)
    assert not any(name.endswith(".flood.test") for name in dns.names)


def check_flood_was_counted(records, sent, seconds):
    """None is lost, and the log grows with the time that the flood took, not with its size."""
    assert counted(records) == sent
    assert len(records) <= BURST + 45 * (seconds + 1)


def test_it_stops_reading(soak, settle):
    rig, routes = soak(), ROUTES * (4 if LONG else 1)
    rig.most_memory += len(routes) * 2**20  # For buffers. Each origin has a gibibyte to send.
    for _ in rounds():
        with ExitStack() as stack:
            stalled = [rig.world.begin(route, SANDBOX, 2**18, "endless") for route in routes]
            for sock, _ in stalled:
                stack.enter_context(sock)
            rig.load.keeps_working(12)
            assert Levels.of(rig.proxy).memory <= rig.most_memory
            for sock, ticket in stalled[1::2]:  # The others leave with their bytes still in the proxy's pipes.
                ticket.receive(sock)
        rig.load.keeps_working(4)
    settle(rig)
