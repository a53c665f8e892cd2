"""The stack on the guest's own Docker: cgroup v2, AppArmor and nf_tables, beside ufw and firewalld, and a reboot."""

import json
import shlex

import pytest

from tests.lab.image import BASE
from tests.lab.waiting import eventually

pytestmark = [pytest.mark.timeout(2400), pytest.mark.xdist_group("machines")]

UNIT = "egressgate-firewall-eg-egressgate.service"
PLAIN = "--detach --init --network egressgate --dns 10.213.0.2 --cap-drop ALL"
SEND = """
import socket, time
sock = socket.socket(type=socket.SOCK_DGRAM)
sock.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
while True:
    for address in ("10.213.0.99", "10.213.3.255"):
        sock.sendto(b"x", (address, 9999))
    time.sleep(0.05)
"""
HEAR = """
import socket
sock = socket.socket(type=socket.SOCK_DGRAM)
sock.bind(("", 9999))
print("listening", flush=True)
sock.recv(1)
print("heard", flush=True)
socket.socket(type=socket.SOCK_DGRAM).recv(1)
"""


def operator(guest, command):
    settings = f"export EGRESSGATE_BASE_IMAGE={BASE} EGRESSGATE_IMAGE={BASE}"
    return guest.run(f"mkdir -p project; cd project; {settings}; {command}", "operator")


def must(guest, command):
    result = operator(guest, command)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def not_passing(guest):
    report = json.loads(must(guest, "egressgate verify --json || true"))
    return [row for row in report["rows"] if row["outcome"] != "pass"]


def is_guarded(guest):
    return 'egress_firewall_ok{bridge="eg-egressgate"} 1' in guest.run("sleep 2; curl -s 127.0.0.1:9128/metrics").stdout


@pytest.fixture(scope="module")
def stack(guest, images):
    guest.feed(images / "base.tar", "systemctl enable --now docker; docker load")
    facts = guest.ok("docker info --format '{{.CgroupVersion}} {{.SecurityOptions}}'; iptables --version")
    assert (facts.startswith("2 "), "apparmor" in facts, "nf_tables" in facts) == (True, True, True)
    must(guest, "egressgate init")
    return guest


def test_up_refuses_without_br_netfilter_and_verify_passes_with_it(stack):
    stack.ok("rmmod br_netfilter; modprobe tun")
    refused = operator(stack, "egressgate up")
    assert (refused.returncode, "modprobe br_netfilter" in refused.stderr) == (2, True), refused.stderr
    stack.ok("modprobe br_netfilter")  # For this boot only.
    must(stack, "egressgate up")
    assert not_passing(stack) == []


def test_run_and_the_metrics_notice_a_container_that_undoes_the_fence(stack):
    must(
        stack,
        f"docker run --name leaky {PLAIN} --cap-add NET_RAW {BASE} sleep 600; docker network connect bridge leaky",
    )
    result = operator(stack, "egressgate run -- echo ran")
    must(stack, "docker rm --force leaky")
    assert (result.returncode, result.stdout) == (125, "")
    assert ("leaky is also on bridge" in result.stderr, "leaky has NET_RAW" in result.stderr) == (True, True)
    metrics = stack.ok("curl -s 127.0.0.1:9128/metrics")
    assert all(f'kind="{kind}"}} 1' in metrics for kind in ("second_network", "capability"))


def test_a_reboot_opens_no_gap(stack):
    for name, program, place in (("canary", HEAR, "--ip 10.213.0.99"), ("sender", SEND, "")):
        must(
            stack, f"docker run --name {name} --restart always {PLAIN} {place} {BASE} python -c {shlex.quote(program)}"
        )
    # The guard is kept from starting, as if it were slow.
    stack.ok("docker stop $(docker ps -qf name=egressgate-guard)")
    stack.reboot()

    def dropped():
        rules = stack.run("sleep 2; iptables -t mangle -nvxL EGRESSGATE-eg-egressgate").stdout.splitlines()
        return rules and int(rules[-1].split()[0])

    eventually(lambda: stack.run("sleep 2; docker logs canary").stdout.count("listening") == 2, 600)
    since_listening = dropped()
    eventually(lambda: dropped() > since_listening + 100, 300)
    assert "heard" not in stack.ok("docker logs canary")
    stack.ok("iptables -t mangle -F PREROUTING")  # With no rules, the canary does hear.
    eventually(lambda: "heard" in stack.ok("docker logs canary"), 60)
    must(stack, "docker rm --force canary sender; docker start $(docker ps -aqf name=egressgate-guard)")
    eventually(lambda: is_guarded(stack), 600)


@pytest.mark.parametrize(
    ("on", "off"),
    [
        ("ufw allow 22; ufw --force enable; ufw reload", "ufw disable"),
        # As at a boot, Docker starts second, and so puts its bridges in a zone that lets their traffic through.
        ("systemctl start firewalld; systemctl restart docker; firewall-cmd --reload", "systemctl stop firewalld"),
    ],
    ids=["ufw", "firewalld"],
)
def test_it_works_beside_a_firewall_manager(stack, on, off):
    stack.ok(on)
    try:
        eventually(lambda: is_guarded(stack), 600)
        assert not_passing(stack) == []
    finally:
        stack.ok(off)


def test_down_takes_the_unit_away(stack):
    assert len(stack.ok(f"find /etc/systemd -name {UNIT}").splitlines()) == 2
    must(stack, "egressgate down")
    assert stack.ok(f"find /etc/systemd -name {UNIT}; ip -o link | grep eg-egressgate || true") == ""
