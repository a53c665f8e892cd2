"""Each protection, removed in turn, makes `verify` fail on its own row and on no other."""

import json
import os
from xml.etree import ElementTree

import pytest
from docker.types import IPAMConfig, IPAMPool

from egressgate.netpolicy.checks import bridge, confinement
from egressgate.netpolicy.checks.bridge import check_bridge
from egressgate.netpolicy.checks.confinement import check_confinement, check_time
from egressgate.netpolicy.checks.harness import SandboxKind
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.image import IMAGE
from egressgate.netpolicy.sandbox.backends.docker import box, container
from tests.lab.image import BASE
from tests.lab.namespaces import sh
from tests.lab.process import policy_text
from tests.lab.stack import ORIGIN, OUTSIDE
from tests.lab.waiting import eventually

CHAIN = "EGRESSGATE-eg-egressgate"


def not_passing(rows):
    return {row.name: row.outcome for row in rows if row.outcome != "pass"}


def failing(*names):
    return dict.fromkeys(names, "fail")


def sandboxes():
    return SandboxKind(Deployment.find(), "docker", IMAGE)


def reach(stack):
    with sandboxes().started() as inside:
        return not_passing(check_bridge(inside))


def test_a_sound_stack_passes_and_leaves_nothing_behind(stack, outside, upstream_dns):
    def host():
        return len(stack.engine.client.containers.list(all=True)), sh("ip route")

    before, connections = host(), outside.connections
    said = stack.ok("verify", "--junit", "proof.xml")
    assert (said.count("PASS "), said.splitlines()[-1]) == (38, "Contained.")
    suite = ElementTree.parse(stack.folder / "proof.xml").getroot()
    assert (len(suite), suite.get("failures"), suite.get("errors")) == (38, "0", "0")
    assert (host(), outside.connections, upstream_dns.questions) == (before, connections, [])


def test_an_address_is_probed_on_request_and_a_dead_one_is_inconclusive(stack):
    result = stack.egressgate(
        "verify", "--json", "--junit", "proof.xml", "--probe", f"{OUTSIDE}:80", "--probe", f"{OUTSIDE}:81"
    )
    outcomes = {row["name"]: row["outcome"] for row in json.loads(result.stdout)["rows"]}
    assert (result.returncode, outcomes[f"probe {OUTSIDE}:80"], outcomes[f"probe {OUTSIDE}:81"]) == (
        1,
        "pass",
        "inconclusive",
    )
    assert ElementTree.parse(stack.folder / "proof.xml").getroot().get("errors") == "1"


@pytest.mark.parametrize(
    ("damage", "rows"),
    [
        ("iptables -t mangle -F PREROUTING", ["host", "sibling", "admin_port"]),
        ("ip6tables -t mangle -F PREROUTING", ["ipv6"]),
        (
            f"for end in dport sport; do iptables -t mangle -I {CHAIN} -p tcp --$end 9128 -j RETURN; done",
            ["admin_port"],
        ),
        (f"iptables -t mangle -I {CHAIN} -p udp -d 255.255.255.255 -j RETURN", ["host"]),
        (
            "sysctl -w net.bridge.bridge-nf-call-iptables=0; ip link set eg-egressgate type bridge nf_call_iptables 0",
            ["sibling", "admin_port"],
        ),
    ],
    ids=["IPv4 rules", "IPv6 rules", "admin port", "broadcast", "bridge filtering"],
)
def test_without_a_firewall_protection(unguarded, cleanup, damage, rows):
    cleanup.callback(sh, "sysctl -w net.bridge.bridge-nf-call-iptables=1")
    sh(damage)
    assert reach(unguarded) == failing(*rows)


def test_without_either_layer(stack, engine, cleanup):
    ordinary = engine.client.networks.create("open", ipam=IPAMConfig(pool_configs=[IPAMPool("10.55.0.0/24")]))
    cleanup.callback(ordinary.remove)
    result = stack.egressgate("verify", "--network", "open", "--json")
    failed = {row["name"] for row in json.loads(result.stdout)["rows"] if row["outcome"] == "fail"}
    assert result.returncode == 1
    assert failed == {
        "configuration",
        "proxy",
        "direct_tcp",
        "direct_udp",
        "dns",
        "host",
        "sibling",
        "ipv6",
        "metadata",
    }


def test_without_enforcement(stack, upstream_dns, cleanup):
    def save(mode):
        (stack.folder / "egress.yaml").write_text(policy_text([ORIGIN], mode=mode))
        eventually(lambda: stack.records("policy")[-1]["mode"] == mode)

    cleanup.callback(save, "enforce")
    save("report")
    assert (reach(stack), upstream_dns.questions) == (failing("unlisted_host"), [])


def test_a_canary_that_cannot_live_is_never_a_pass(stack, monkeypatch):
    def without_the_tunnel_device(client, image, command, options, *more):
        return container.started(client, image, command, options | {"devices": []}, *more)

    monkeypatch.setattr(bridge, "started", without_the_tunnel_device)
    outcomes = reach(stack)
    outcomes.pop("metadata", None)  # It depends on these only where the engine gives a default route.
    assert outcomes == dict.fromkeys(["direct_tcp", "direct_udp", "dns"], "inconclusive")


@pytest.mark.parametrize(
    ("change", "rows"),
    [
        (lambda options: {"user": "0:0", "working_dir": "/"}, ["non_root"]),
        (lambda options: {"read_only": False}, ["read_only_root"]),
        (lambda options: {"cap_drop": []}, ["capabilities"]),
        (lambda options: {"security_opt": options["security_opt"][1:]}, ["no_new_privileges"]),
        (lambda options: {"security_opt": options["security_opt"][:1]}, ["seccomp"]),
        (lambda options: {"tmpfs": options["tmpfs"] | {"/tmp": "exec,mode=1777"}}, ["tmp"]),
        (lambda options: {"pids_limit": None}, ["process_limit"]),
        (lambda options: {"mem_limit": 2**30, "memswap_limit": 2**30}, ["memory_limit"]),
        (lambda options: {"memswap_limit": options["mem_limit"] + 2**22}, ["swap_limit"]),
        (lambda options: {"nano_cpus": None}, ["cpu_limit"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_without_a_restraint(stack, monkeypatch, change, rows):
    hardened = box.hardened
    monkeypatch.setattr(box, "hardened", lambda *given, **more: (options := hardened(*given, **more)) | change(options))
    assert not_passing(check_confinement(sandboxes())) == failing(*rows)


def test_a_host_too_busy_to_reach_the_cpu_limit_does_not_fail_it(stack, monkeypatch, cleanup):
    """The probe shares one CPU with a loop that outweighs it, and so gets less than its limit."""
    hardened, cpu = box.hardened, {"cpuset_cpus": str(min(os.sched_getaffinity(0)))}
    hog = stack.engine.client.containers.run(
        BASE, ["python", "-c", "for _ in range(10**10): pass"], network="none", detach=True, **cpu
    )
    cleanup.callback(hog.remove, force=True)
    monkeypatch.setattr(box, "hardened", lambda *given, **more: hardened(*given, **more) | cpu | {"cpu_shares": 160})
    assert not_passing(check_confinement(sandboxes())) == {}


def test_a_probe_that_gets_no_ipv6_address_proves_nothing(stack, monkeypatch):
    monkeypatch.setattr(bridge, "_ask_for_ipv6", lambda _: {"sysctls": {"net.ipv6.conf.all.disable_ipv6": "1"}})
    assert reach(stack) == {"ipv6": "inconclusive"}


def test_without_the_time_limit(stack, monkeypatch):
    monkeypatch.setattr(container.Container, "kill", lambda self: None)
    monkeypatch.setattr(confinement, "_SLEEP_SECONDS", 2)
    with sandboxes().started(networked=False) as inside:
        assert not_passing(check_time(inside)) == failing("time_limit")
