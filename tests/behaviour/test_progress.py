"""A long connection's bytes are on record while it lasts, and each byte is counted once."""

import json

from tests.lab import wire
from tests.lab.origins import echo
from tests.lab.process import egressgate, raw
from tests.lab.waiting import eventually

OFTEN = "from egressgate.proxy.gate import permit; permit._PROGRESS_SECONDS = 0"


def new_bytes(proxy, direction):
    records = [record for event in ("progress", "request", "close") for record in proxy.records(event)]
    return sum(record[f"bytes_{direction}"] - record.get(f"reported_{direction}", 0) for record in records)


def test_a_tunnel_reports_what_has_moved_since_its_last_report(start, tcp):
    origin = tcp(echo)
    proxy = start([raw("allowed.test", origin, id="echo")], prelude=OFTEN)
    with proxy.tunnel("allowed.test", origin.port) as sock:
        for total, size in ((100, 100), (130, 30)):
            sock.sendall(bytes(size))
            wire.read_exactly(sock, size)
            eventually(lambda: new_bytes(proxy, "up") == new_bytes(proxy, "down") == total)  # noqa: B023
        assert wire.echoes(sock)
    assert (proxy.record("close")["bytes_up"], new_bytes(proxy, "up")) == (131, 131)
    assert {(each["rule"], each["id"]) for each in proxy.records("progress")} == {("echo", proxy.record()["id"])}
    report = json.loads(egressgate("audit", "report", "--json", proxy.log).stdout)
    assert report["destinations"][0]["bytes_up"] == proxy.metric("egress_bytes_total", direction="up") == 131


def test_so_does_a_request_and_its_connection_adds_nothing(start, web, readable):
    origin = web(tls=readable.tls)
    proxy = start([readable.rule(origin)], prelude=OFTEN, audit_paths=True)
    with readable.open(proxy, origin) as sock:
        sock.sendall(readable.request(origin, "/held?secret=1"))
        size = len(wire.read_head(sock) + wire.read_exactly(sock, 5))
        eventually(lambda: new_bytes(proxy, "down") == size)
        origin.release.set()
        size += len(wire.read_exactly(sock, 6))
    close, request = proxy.record("close"), proxy.record("request")
    assert close["bytes_down"] == request["bytes_down"] == new_bytes(proxy, "down") == size
    assert [request[field] for field in ("method", "path", "status", "reason")] == ["GET", "/held", 200, "done"]
    assert proxy.metric("egress_bytes_total", direction="down") == size
