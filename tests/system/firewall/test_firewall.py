"""The rules on a bridge that Docker does not manage. One suite for every back end, in throwaway namespaces."""

import json
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from contextlib import closing, suppress
from ipaddress import ip_address
from pathlib import Path

import pytest

from egressgate.netpolicy.docker import installer
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.firewall.backend import Restore, Tables, choose_backend
from egressgate.netpolicy.firewall.firewall import Firewall, remove_rules
from egressgate.netpolicy.firewall.rules import Family, FirewallSpec
from egressgate.proxy.common.errors import SetupError
from tests.lab.namespaces import Namespace
from tests.lab.needs import need_module, need_programs
from tests.lab.origins import Tcp, echo
from tests.lab.process import BIN, clean_environment, egressgate
from tests.lab.waiting import eventually

FENCE = FirewallSpec("br0", ip_address("10.9.0.2"), 3128)
FLAGS = ("--bridge", "br0", "--proxy", "10.9.0.2:3128")
CHAIN = "EGRESSGATE-br0"
WAYS = {
    "proxy": ("10.9.0.2", 3128),
    "proxy's other port": ("10.9.0.2", 9128),
    "proxy's port 53": ("10.9.0.2", 53),
    "proxy by IPv6": ("fd09::2", 3128),
    "host": ("10.9.0.1", 80),
    "host by link-local": ("fe80::1%eth0", 80),
    "sibling": ("10.9.0.11", 3128),
    "sibling by IPv6": ("fd09::11", 80),
    "outside": ("10.8.0.2", 80),
    "outside by IPv6": ("fd08::2", 80),
}


class Site:
    """A host with a bridge. On the bridge are a proxy, a sandbox and its sibling; beyond the host is the outside."""

    def __init__(self, cleanup):
        self.host, self.proxy, self.sandbox, self.sibling, self.outside = (
            cleanup.enter_context(closing(Namespace())) for _ in range(5)
        )
        self.host.sh("""
            sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1
            sysctl -qw net.bridge.bridge-nf-call-iptables=0 net.bridge.bridge-nf-call-ip6tables=0
            ip link add br0 type bridge mcast_snooping 0; ip link set br0 up
            for address in 10.9.0.1/24 fd09::1/64 fe80::1/64; do ip address add $address dev br0; done
        """)
        for namespace, number in ((self.proxy, 2), (self.sandbox, 10), (self.sibling, 11)):
            namespace.plug_into(self.host, f"port{number}", f"10.9.0.{number}/24", f"fd09::{number}/64")
            self.host.sh(f"ip link set port{number} master br0")
            namespace.sh("ip route add default via 10.9.0.1; ip route add default via fd09::1")
        self.outside.plug_into(self.host, "uplink", "10.8.0.2/24", "fd08::2/64")
        self.host.sh("ip address add 10.8.0.1/24 dev uplink; ip address add fd08::1/64 dev uplink")
        self.outside.sh("ip route add default via 10.8.0.1; ip route add default via fd08::1")
        for namespace in (self.host, self.proxy, self.sibling, self.outside):
            with namespace.entered():
                for port in (53, 80, 3128, 9128):
                    for host in ("0.0.0.0", "::"):
                        cleanup.enter_context(closing(Tcp(echo, host, port)))
        cleanup.enter_context(self.host.entered())
        eventually(lambda: self.open_ways() == set(WAYS))

    def open_ways(self):
        found = set()

        def knock(name):
            with suppress(OSError), socket.create_connection(WAYS[name], 0.7):
                found.add(name)

        with self.sandbox.entered():
            threads = [threading.Thread(target=knock, args=(name,)) for name in WAYS]
            for thread in threads:
                thread.start()
        for thread in threads:
            thread.join()
        return found


@pytest.fixture
def site(cleanup):
    need_programs("iptables-nft", "iptables-legacy")
    return Site(cleanup)


@pytest.fixture(params=["nft", "legacy by python-iptables", "legacy by iptables-restore"])
def backend(request, site):
    tables = request.param.split()[0]
    site.iptables = lambda arguments, six="": site.host.sh(f"ip{six}tables-{tables} -t mangle {arguments}")
    if "python" not in request.param:
        return Restore(tables)
    need_module("iptc")
    return choose_backend(Tables.LEGACY)


@pytest.fixture
def firewall(backend):
    return Firewall(FENCE, backend)


def drift(firewall):
    return [item.kind for item in firewall.survey().drift]


def test_only_the_proxys_port_is_left_and_removal_opens_all_again(site, firewall):
    before = site.iptables("-S"), site.iptables("-S", "6")
    installer.install_rules(firewall)
    assert (site.open_ways(), drift(firewall)) == ({"proxy"}, [])
    assert all(table.dropped for table in firewall.survey().installed.values())
    assert "ACCEPT" not in site.iptables(f"-S {CHAIN}")
    for _ in range(2):
        remove_rules("br0", firewall.backend)
    assert (site.iptables("-S"), site.iptables("-S", "6")) == before
    eventually(lambda: site.open_ways() == set(WAYS))


@pytest.mark.parametrize(
    ("fence", "ways"),
    [
        (FirewallSpec("br0", ip_address("10.9.0.2"), 3128, dns=True), {"proxy", "proxy's port 53"}),
        (FirewallSpec("br0", ip_address("fd09::2"), 3128), {"proxy by IPv6"}),
        (FirewallSpec("br0", ip_address("10.9.0.1"), 80), {"host"}),
    ],
    ids=["with DNS", "on IPv6", "on the host"],
)
def test_the_proxy_may_be_anywhere(site, backend, fence, ways):
    installer.install_rules(Firewall(FENCE, backend))
    installer.install_rules(Firewall(fence, backend))
    site.sandbox.sh("ip neighbour flush all")
    assert (site.open_ways(), drift(Firewall(fence, backend))) == (ways, [])


def test_the_proxys_address_and_port_open_nothing_for_an_impostor(site, firewall):
    installer.install_rules(firewall)
    site.sandbox.sh("ip address add 10.9.0.2/32 dev eth0")
    with site.sandbox.entered(), pytest.raises(TimeoutError):
        socket.create_connection(WAYS["outside"], 0.5, ("10.9.0.2", 3128))
    assert "10.9.0.2" not in site.outside.sh("ss -tan")
    assert firewall.survey().installed[Family.IPV4].dropped


def test_each_drift_is_seen_and_repaired(site, firewall):
    installer.install_rules(firewall)
    sound = site.iptables(f"-S {CHAIN}")
    damages = [
        ("rules_missing", "-F", ""),
        ("rules_missing", "-F", "6"),
        ("rules_missing", f"-R PREROUTING 1 -i br0 -p udp -j {CHAIN}", ""),
        ("rules_altered", f"-D {CHAIN} -j DROP", ""),
        ("rules_altered", f"-I {CHAIN} -j ACCEPT", "6"),
        ("rules_altered", f"-I {CHAIN} -p tcp", ""),
        ("rules_altered", f"-R {CHAIN} 1 -d 10.9.0.2 -p tcp --dport 3128:9128 -j RETURN", ""),
        ("rules_altered", f"-R {CHAIN} 1 ! -d 10.9.0.2 -p tcp --dport 3128 -j RETURN", ""),
        ("rules_altered", f"-R {CHAIN} 1 -d 10.9.0.2 -p tcp ! --dport 3128 -j RETURN", ""),
        ("rules_altered", f"-R {CHAIN} 3 -m limit --limit 1/s -j DROP", ""),
        ("not_first", "-I PREROUTING -j ACCEPT", ""),
    ]
    for kind, arguments, six in damages:
        site.iptables(arguments, six)
        assert drift(firewall) == [kind], arguments
        assert firewall.repair(firewall.survey()).drift == [], arguments
        assert (site.iptables(f"-S {CHAIN}"), site.iptables("-S PREROUTING").count(CHAIN)) == (sound, 1)
    assert site.open_ways() == {"proxy"}
    site.host.sh("ip link set br0 type bridge nf_call_iptables 0")
    assert drift(firewall) == ["bridge_filtering_off"]
    assert "sibling" in site.open_ways()
    firewall.repair(firewall.survey())
    assert site.open_ways() == {"proxy"}


def test_no_packet_gets_out_during_a_reinstall(site, firewall):
    installer.install_rules(firewall)
    with site.outside.entered():
        canary = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    with site.sandbox.entered():
        flood = "import socket; s = socket.socket(2, 2); print(flush=True)\n"
        flood += "for _ in range(10**7): s.sendto(b'x', ('10.8.0.2', 9))"
        canary.bind(("10.8.0.2", 9))
        sender = subprocess.Popen([BIN / "python", "-c", flood], stdout=subprocess.PIPE)
    with canary, sender:
        try:
            sender.stdout.readline()
            for port in range(3000, 3025):
                installer.install_rules(Firewall(FirewallSpec("br0", FENCE.address, port), firewall.backend))
            canary.setblocking(False)
            with pytest.raises(BlockingIOError):
                canary.recv(1)
            remove_rules("br0", firewall.backend)
            canary.settimeout(20)
            assert canary.recv(1) == b"x"
        finally:
            sender.kill()


def test_other_rules_and_other_fences_are_left_alone(site, firewall):
    site.iptables("-N THEIRS")
    site.iptables("-A THEIRS -m comment --comment 'their own' -j MARK --set-mark 7")
    site.iptables("-A PREROUTING -j THEIRS")
    site.host.sh("ip link add br1 type bridge")
    theirs, second = site.iptables("-S"), Firewall(FirewallSpec("br1", ip_address("10.7.0.2"), 3128), firewall.backend)
    installer.install_rules(firewall)
    installer.install_rules(second)
    site.open_ways()
    both, dropped = site.iptables("-S"), firewall.survey().installed[Family.IPV4].dropped
    installer.install_rules(firewall)
    assert (site.iptables("-S"), drift(firewall), drift(second)) == (both, [], [])
    assert firewall.survey().installed[Family.IPV4].dropped >= dropped > 0
    remove_rules("br0", firewall.backend)
    assert drift(second) == []
    remove_rules("br1", firewall.backend)
    assert site.iptables("-S") == theirs


def test_an_install_that_fails_half_way_opens_nothing_and_is_not_healthy(site, firewall, monkeypatch):
    apply, before = firewall.backend.apply, site.iptables("-S")

    def only_ipv4(fence, family):
        if family is Family.IPV6:
            raise SetupError("ip6tables-restore failed")
        apply(fence, family)

    with monkeypatch.context() as patch:
        patch.setattr(firewall.backend, "apply", only_ipv4)
        with pytest.raises(SetupError, match="ip6tables-restore failed"):
            installer.install_rules(firewall)
    assert (site.iptables("-S"), "rules_missing" in drift(firewall)) == (before, True)

    installer.install_rules(firewall)
    site.iptables(f"-I {CHAIN} -p sctp -j RETURN", "6")
    monkeypatch.setattr(firewall.backend, "apply", only_ipv4)
    with pytest.raises(SetupError):
        installer.install_rules(firewall)
    assert (site.open_ways(), drift(firewall)) == ({"proxy"}, ["rules_altered"])


@pytest.mark.parametrize(("tables", "other"), [("nft", "legacy"), ("legacy", "nft")])
def test_the_rules_go_where_the_hosts_own_iptables_shows_them(site, tables, other):
    site.host.sh(f"iptables-{tables} -N DOCKER")
    assert egressgate("net", "status", *FLAGS).returncode == 1
    assert f"-A {CHAIN} -j DROP" in egressgate("net", "plan", *FLAGS).stdout
    assert CHAIN not in site.host.sh(f"iptables-{tables}-save")
    assert f"({tables} tables)" in egressgate("net", "install", *FLAGS).stdout
    assert CHAIN in site.host.sh(f"iptables-{tables} -t mangle -S")
    assert CHAIN not in site.host.sh(f"iptables-{other}-save")
    assert json.loads(egressgate("net", "plan", "--json", *FLAGS).stdout) == {"changes": []}
    assert egressgate("net", "status", *FLAGS).returncode == 0
    assert egressgate("net", "remove", "--bridge", "br0").returncode == 0
    assert CHAIN not in site.host.sh(f"iptables-{tables}-save")


def test_the_rules_hold_beside_ufw(site, tmp_path):
    need_programs("ufw")

    def ufw(commands):  # With a copy of its settings, so that the machine's stay as they are.
        private = f"cp -an /etc/ufw {tmp_path}; mount --bind {tmp_path}/ufw /etc/ufw; mount -t tmpfs none /run"
        site.host.sh(f"unshare --mount sh -ec '{private}; : > /etc/ufw/sysctl.conf; {commands}'")

    ufw("ufw allow 80; ufw route allow in on br0; ufw logging off; ufw --force enable")
    assert {"host", "outside"} <= site.open_ways()
    theirs = site.host.sh("iptables -S")
    assert egressgate("net", "install", *FLAGS).returncode == 0
    assert site.host.sh("iptables -S") == theirs
    ufw("ufw reload")
    assert (site.open_ways(), egressgate("net", "status", *FLAGS).returncode) == ({"proxy"}, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--bridge", "br9", "--proxy", "10.9.0.2:3128"), "no bridge br9 here"),
        (("--bridge", "uplink", "--proxy", "10.9.0.2:3128"), "not a bridge"),
        (("--bridge", "br+", "--proxy", "10.9.0.2:3128"), "cannot name a bridge"),
        (("--bridge", "br0"), "needs --proxy"),
        (("--bridge", "br0", "--proxy", "0.0.0.0:3128"), "sandboxes connect to"),
    ],
)
def test_bad_input_leaves_the_host_as_it_was(site, arguments, message):
    result = egressgate("net", "install", *arguments)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
    assert "EGRESSGATE" not in site.host.sh("iptables-save; ip6tables-save")


def test_without_privilege_it_says_so(site):
    need_programs("setpriv")
    command = ["setpriv", "--bounding-set=-net_admin", BIN / "egressgate", "net", "install", *FLAGS]
    result = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
    assert (result.returncode, "needs root" in result.stderr) == (2, True)


def test_the_guard_repairs_reports_and_leaves_the_rules_behind(site, prepare, tmp_path, cleanup):
    proxy, heartbeat = prepare(admin="127.0.0.1:9129"), tmp_path / "heartbeat"
    flags = [*FLAGS, "--state-dir", proxy.state, "--admin", "127.0.0.1:9129", "--heartbeat", heartbeat]
    guard = subprocess.Popen([BIN / "egressgate", "net", "guard", *flags], env=clean_environment())
    cleanup.callback(guard.kill)
    eventually(lambda: site.open_ways() == {"proxy"})
    assert not heartbeat.exists()  # Until the proxy has heard, nobody without root could know.

    proxy.start()
    eventually(lambda: heartbeat.exists() and int(heartbeat.read_text()) > time.time())
    assert (proxy.records("firewall"), proxy.metric("egress_firewall_drift_total")) == ([], 0)  # It only installed.
    site.host.sh("iptables -t mangle -I PREROUTING -j ACCEPT")
    assert proxy.record("firewall", action="repaired", kind="not_first")
    assert site.open_ways() == {"proxy"}
    eventually(lambda: proxy.metric("egress_firewall_dropped_packets_total", bridge="br0") >= 5)
    assert proxy.metric("egress_firewall_drift_total", kind="not_first") == proxy.metric("egress_firewall_ok") == 1

    site.host.sh("ip link set br0 down; ip link set br0 name gone")
    assert proxy.record("firewall", action="drifted", kind="bridge_missing")
    eventually(lambda: int(heartbeat.read_text()) == proxy.metric("egress_firewall_ok") == 0)
    site.host.sh("ip link set gone name br0")
    eventually(lambda: proxy.metric("egress_firewall_ok") == 1)
    guard.terminate()
    assert (guard.wait(20), egressgate("net", "status", *FLAGS).returncode) == (0, 0)
    eventually(lambda: proxy.metric("egress_firewall_ok") == 0)

    site.host.sh("iptables -t mangle -F PREROUTING")  # What a guard finds damaged at its start is drift all the same.
    successor = subprocess.Popen(guard.args, env=clean_environment())
    cleanup.callback(successor.kill)
    assert proxy.record("firewall", action="repaired", bridge="br0", kind="rules_missing")

    successor.terminate()  # So is a chain that was deleted whole while no guard ran.
    assert (successor.wait(20), egressgate("net", "remove", *FLAGS).returncode) == (0, 0)
    before = len(proxy.records("firewall", kind="rules_missing"))
    cleanup.callback(subprocess.Popen(guard.args, env=clean_environment()).kill)
    eventually(lambda: len(proxy.records("firewall", kind="rules_missing")) > before)


def test_a_guard_needs_only_the_token_that_can_report(site, prepare, tmp_path, cleanup):
    proxy = prepare(admin="127.0.0.1:9129")
    proxy.start()
    state = shutil.copytree(proxy.state / "guard", tmp_path / "copy/guard").parent
    (state / "admin-token").write_text("not-the-token-of-this-proxy\n")
    flags = [*FLAGS, "--state-dir", state, "--admin", "127.0.0.1:9129"]
    guard = subprocess.Popen([BIN / "egressgate", "net", "guard", *flags], env=clean_environment())
    cleanup.callback(guard.kill)
    eventually(lambda: proxy.metric("egress_firewall_ok") == 1)


def test_a_guard_takes_the_admin_token_only_if_told_to(tmp_path):
    def token(**given):
        return Deployment.find(state_dir=str(tmp_path), **given).reporter.token_file

    assert (token(), token(admin_token_file="given")) == (tmp_path / "guard/token", Path("given"))
    (tmp_path / "admin-token").touch()
    assert token() == tmp_path / "guard/token"


@pytest.fixture
def old_iptables(site, tmp_path):
    """A PATH on which iptables is 1.8.7. `make test-old-iptables` gives the real one.

    Otherwise it is a stand-in that does what the real one does: it leaves out the ports of a later version's rules.
    """
    for six in ("", "6"):
        name = f"ip{six}tables-nft-save"
        if real := os.environ.get("OLD_ROOT"):
            (libraries,) = Path(real).glob("usr/lib/*-linux-*")
            script = f'LD_LIBRARY_PATH={libraries} XTABLES_LIBDIR={libraries}/xtables exec {real}/usr/sbin/{name} "$@"'
        else:
            script = (
                f"""{shutil.which(name)} "$@" | sed -E 's/ -m (tcp|udp) --[sd]port [0-9]+//; s/v1[.0-9]+/v1.8.7/'"""
            )
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    return f"{tmp_path}:{os.environ['PATH']}"


def test_an_iptables_that_cannot_show_ports_takes_the_guards_word_for_them(site, old_iptables, prepare, cleanup):
    proxy = prepare(admin="127.0.0.1:9129")
    proxy.start()
    flags = [
        *FLAGS,
        "--dns",
        "--port",
        "80",
        "--tables",
        "nft",
        "--state-dir",
        proxy.state,
        "--admin",
        "127.0.0.1:9129",
    ]

    def status():
        said = egressgate("net", "status", "--json", *flags, PATH=old_iptables).stdout
        return [item["kind"] for item in json.loads(said)["drift"]]

    assert egressgate("net", "install", *flags).returncode == 0
    assert "port" not in site.host.sh(f"PATH={old_iptables} iptables-nft-save -t mangle")
    assert set(status()) == {"unknown"}  # Nobody vouches for the ports yet.
    guard = subprocess.Popen([BIN / "egressgate", "net", "guard", *flags], env=clean_environment())
    cleanup.callback(guard.kill)
    eventually(lambda: status() == [])
    assert egressgate("net", "plan", *flags, PATH=old_iptables).stdout == "Nothing to change.\n"

    guard.send_signal(signal.SIGSTOP)  # What the old version can show is still seen at first hand.
    site.host.sh("iptables-nft -t mangle -I PREROUTING -j ACCEPT")
    assert status() == ["not_first"]
    site.host.sh(f"iptables-nft -t mangle -I {CHAIN} -j RETURN")
    assert status() == ["rules_altered"]


def test_rules_that_really_have_no_ports_are_drift(site):
    firewall = Firewall(FENCE, Restore("nft"))
    installer.install_rules(firewall)
    site.host.sh("iptables-nft-save -t mangle | sed -E 's/ -m tcp --[sd]port [0-9]+//' | iptables-nft-restore")
    assert drift(firewall) == ["rules_altered"]


def test_a_door_opens_just_its_port_and_one_that_nobody_claims_is_drift(site, backend):
    plain, with_port = Firewall(FENCE, backend), Firewall(FENCE.with_ports([9128]), backend)
    installer.install_rules(plain)
    assert drift(with_port) == []
    with_port.repair(with_port.survey())
    assert (site.open_ways(), drift(with_port)) == ({"proxy", "proxy's other port"}, [])
    assert (with_port.survey().to_write, drift(plain)) == ([], ["rules_altered"])
