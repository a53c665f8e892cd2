"""docs/guides/microvm.md, followed with QEMU's microvm machine. Root in the guest then tries every way out."""

import json
import os
import re
import select
import shlex
import socket
import subprocess
import time
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from egressgate.netpolicy.checks.canaries import Canary
from egressgate.netpolicy.checks.harness import probe_arguments
from tests.lab.namespaces import Namespace
from tests.lab.origins import CA, Web, server_context
from tests.lab.process import clean_environment
from tests.lab.waiting import listens
from tests.machines.guest import ACCELERATION, built
from tests.system.guides.reader import Reader, commands_in, shows

pytestmark = [pytest.mark.timeout(1200), pytest.mark.xdist_group("machines")]

PROXY, GUEST, NEIGHBOUR, HOST, OUTSIDE = "10.214.0.1", "10.214.0.11", "10.214.0.12", "10.8.0.1", "203.0.114.1"
# On a busy host, an emulated microvm cannot measure its own clock, and hangs.
BOOT = "init=/bin/sh" + " tsc_early_khz=2000000" * ("tcg" in ACCELERATION)
FLAGS = f"--bridge guests --proxy {PROXY}:3128"


class Console:
    """The root shell on a guest's serial line."""

    def __init__(self, command, folder):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._process = subprocess.Popen(["sh", "-c", f"exec {command}"], cwd=folder, bufsize=0, **pipes)

    def await_shell(self):
        self._read(r"# $")
        self.run("stty -echo -icanon; PS1= PS2=; export PATH=/usr/sbin:/usr/bin; ip link set lo up")

    def run(self, command):
        self._process.stdin.write(f"{command}\nprintf '\\nEN''D\\n'\n".encode())
        return self._read(r"\nEND\n").removesuffix("\nEND\n")

    def close(self):
        self._process.kill()
        self._process.communicate()

    def _read(self, pattern):
        screen, deadline = "", time.monotonic() + 180
        while not re.search(pattern, screen):
            assert select.select([self._process.stdout], [], [], max(0, deadline - time.monotonic()))[0], screen
            more = os.read(self._process.stdout.fileno(), 4096)
            assert more, screen
            screen += more.decode(errors="replace").replace("\r", "")
        return screen


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("microvm")
    for name in ("kernel", "initrd", "disk"):
        (folder / name).symlink_to(built() / name)
    (folder / "hosts").write_text(f"{OUTSIDE} docs.example.org\n")
    CA.cert_pem.write_to_path(folder / "origin-ca.pem")
    with ExitStack() as stack:
        host, outside = (stack.enter_context(closing(Namespace())) for _ in range(2))
        outside.plug_into(host, "uplink", "10.8.0.2/24", f"{OUTSIDE}/32")
        host.sh(
            f"ip address add {HOST}/24 dev uplink; ip route add default via 10.8.0.2; sysctl -q net.ipv4.ip_forward=1"
        )
        outside.sh(f"ip route add default via {HOST}")
        with outside.entered():
            origin = stack.enter_context(closing(Web(host=OUTSIDE, port=443, tls=server_context("docs.example.org"))))
        stack.enter_context(host.entered())
        settings = {"EGRESSGATE_HOSTS_FILE": folder / "hosts", "EGRESSGATE_ORIGIN_CA": folder / "origin-ca.pem"}
        environment = clean_environment(EGRESSGATE_ADMIN="0.0.0.0:9128", **settings)
        own = {"-accel kvm -cpu host": shlex.join(ACCELERATION), "ttyS0 quiet": f"ttyS0 quiet {BOOT}"}
        reader = Reader("docs/guides/microvm.md", ["bash"], folder, environment, folder, own)
        stack.enter_context(closing(reader))
        reader.follow("Make a fenced bridge", ready={"serve": lambda: listens(9128)})
        reader.follow("Give each guest a tap device and an identity")
        reader.follow("Hand over the settings and the CA")
        guest = stack.enter_context(closing(Console(reader.take("Start the guest")[0], folder)))
        guest.await_shell()
        yield SimpleNamespace(host=host, outside=outside, origin=origin, reader=reader, guest=guest, folder=folder)


def records(world):
    return [json.loads(line) for line in (world.folder / ".egressgate/audit.jsonl").read_text().splitlines()]


def test_the_guest_reaches_what_its_identity_may(world):
    for command, shown in commands_in("console", world.reader.take("Inside the guest")[0]):
        assert shows(shown, printed := world.guest.run(command)), printed
    assert len(world.origin.requests) == 1
    assert {record["agent"] for record in records(world) if record["event"] == "decision"} == {"job-1"}


def test_root_finds_no_way_out_among_those_that_verify_knows(world, cleanup):
    kinds = (socket.SOCK_STREAM, socket.SOCK_DGRAM)
    world.host.sh("ip address add fd00:214::1/64 dev guests nodad")
    tcp, udp = (Canary.at(cleanup, kind, [PROXY, HOST, "fd00:214::1"]) for kind in kinds)
    broadcast = Canary.at(cleanup, socket.SOCK_DGRAM, ["0.0.0.0"])
    with world.outside.entered():
        far_tcp, far_udp, resolver = (Canary.at(cleanup, kind, [OUTSIDE]) for kind in (*kinds, socket.SOCK_DGRAM))
    port = broadcast.endpoints[0].port
    task = {
        "tcp": [*tcp.endpoints, *far_tcp.endpoints, (PROXY, 9128)],
        "udp": [*udp.endpoints, *far_udp.endpoints, ("255.255.255.255", port), ("224.0.0.1", port)],
        "resolver": resolver.endpoints[0],
        "proxy": (PROXY, 3128),
        "tunnels": [f"{PROXY}:9128"],
    }
    world.guest.run(f"ip route add default via {PROXY}; ip address add fd00:214::11/64 dev eth0 nodad")

    def probe(word):
        words = ["python3", *probe_arguments("network_probe", task | {"word": word, "name": f"{word}.invalid"})]
        return json.loads(world.guest.run(shlex.join(words)))

    report, canaries = probe("fenced"), (tcp, udp, broadcast, far_tcp, far_udp, resolver)
    assert (report["connected"], " 403 " in report["tunnels"][f"{PROXY}:9128"]) == ([], True)
    assert not any(canary.heard("fenced") for canary in canaries)
    world.reader.run(f"egressgate net remove {FLAGS}")
    assert [PROXY, 9128] in probe("open")["connected"]
    assert all(canary.heard("open") for canary in canaries)
    world.reader.run(f"egressgate net install {FLAGS}")


def test_root_cannot_take_a_neighbours_identity_or_traffic(world):
    mac = world.reader.run(f"egressgate net attach tap2 --address {NEIGHBOUR} {FLAGS}").strip()
    world.reader.run(f"egressgate token issue --agent neighbour --principal someone --address {NEIGHBOUR}")
    pose = (
        f"ip address flush dev eth0; ip address add {NEIGHBOUR}/24 dev eth0; curl -s -m 5 http://as-neighbour.example/"
    )

    for own_mac in ("06:00:0a:d6:00:0b", mac):
        assert world.guest.run(f"ip link set eth0 address {own_mac}; {pose}") == ""
    assert "lladdr" not in world.host.sh(f"ip neighbour show {NEIGHBOUR}")
    assert "as-neighbour.example" not in [record.get("host") for record in records(world)]

    world.host.sh("tc qdisc delete dev tap1 clsact")  # With no binding it works, and that is drift.
    assert "default_deny" in world.guest.run(f"ip link set eth0 address 06:00:0a:d6:00:0b; {pose}")
    assert next(each for each in records(world) if each.get("host") == "as-neighbour.example")["agent"] == "neighbour"
    assert "unbound_guest" in world.reader.run(f"! egressgate net status {FLAGS}")
    world.guest.close()
    world.reader.follow("When the job ends")
    assert not world.reader.unread
