"""The stack that `egressgate up` starts, used with no flags and no root."""

import json
import re
import shutil
import socket
import subprocess
from contextlib import closing

import httpx
import pytest

from egressgate.netpolicy.checks.confinement import judge
from egressgate.netpolicy.docker.image import IMAGE
from tests.lab.engine import USER
from tests.lab.image import BASE
from tests.lab.namespaces import Namespace
from tests.lab.needs import need_programs
from tests.lab.origins import Web
from tests.lab.process import ROOT, policy_text
from tests.lab.stack import ORIGIN, OUTSIDE
from tests.lab.waiting import eventually

PROXY = "http://10.213.0.2:3128"
PLAIN = {"network": "egressgate", "dns": ["10.213.0.2"], "cap_drop": ["ALL"]}
LOOK_UP = "import socket, sys\ntry: socket.getaddrinfo(sys.argv[1], 80)\nexcept OSError: print('not found')"
FLOOD = """
import socket, time
sock = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
sock.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"eth0")
print(flush=True)
for _ in range(100_000):
    sock.sendto(b"x", ("255.255.255.255", 9))
    time.sleep(0.001)
"""


def fetch(container, url, *options):
    status, output = container.exec_run(["curl", "-sSf", "--max-time", "2", *options, url])
    return output.decode() if status == 0 else None


@pytest.fixture
def udp_canary(engine):
    """This listens on every address of the host."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as canary:
        canary.bind(("0.0.0.0", 9))
        canary.setblocking(False)
        yield canary


def test_a_container_gets_the_allowed_origin_and_nothing_else_and_without_the_proxy_nothing(stack, container, outside):
    sandbox, free = container(**PLAIN, environment={"http_proxy": PROXY}), container(network="egressgate-outside")
    address = stack.engine.client.containers.get("other").attrs["NetworkSettings"]["Networks"]["egressgate-outside"]
    others = ["http://other:8000/", f"http://{address['IPAddress']}:8000/", f"http://{OUTSIDE}/"]
    assert all(eventually(lambda url=url: fetch(free, url)) for url in others)
    before = outside.connections, stack.engine.client.containers.get("other").logs()

    assert (
        fetch(sandbox, "http://origin:8000/")
        == fetch(sandbox, "http://origin:8000/", "--proxytunnel")
        == "from the origin"
    )
    assert [fetch(sandbox, url) for url in others] == [None] * 3
    assert [fetch(sandbox, url, "--noproxy", "*") for url in others] == [None] * 3
    stack.service("proxy").stop()
    try:
        assert fetch(sandbox, "http://origin:8000/") is fetch(sandbox, others[2], "--noproxy", "*") is None
        refused = stack.egressgate("run", "--", "id")
        assert (refused.returncode, "No proxy answers" in refused.stderr) == (125, True)
    finally:
        stack.service("proxy").start()
    assert (outside.connections, stack.engine.client.containers.get("other").logs()) == before
    assert "origin:8000" in stack.ok("audit", "tail", "--verdict", "allow")
    assert stack.ok("audit", "verify").startswith("OK")


def test_only_the_guard_has_privileges_and_nothing_has_the_docker_socket(stack):
    proxy, guard = stack.service("proxy"), stack.service("guard")
    status = proxy.exec_run(["cat", "/proc/1/status"]).output.decode()
    assert f"Uid:\t{USER}\t" in status
    assert "CapBnd:\t0000000000000000" in status
    assert "NET_ADMIN" in guard.attrs["HostConfig"]["CapAdd"]
    sources = [{mount["Source"] for mount in service.attrs["Mounts"]} for service in (proxy, guard)]
    assert sources == [{str(stack.folder), str(stack.state)}, {str(stack.state / "guard")}]
    assert guard.exec_run(["ls", "-R", "/state"]).output.split() == [b"/state:", b"guard", b"/state/guard:", b"token"]
    token = {"Authorization": "Bearer " + guard.exec_run(["cat", "/state/guard/token"]).output.decode().strip()}
    with httpx.Client(base_url="http://127.0.0.1:9128/api/v1", headers=token, trust_env=False, verify=False) as api:
        assert [api.get(route).status_code for route in ("firewall", "policy", "tokens")] == [200, 403, 403]
    assert stack.engine.client.images.get(IMAGE).attrs["Config"]["User"] == "65532:65532"
    assert proxy.ports == {"9128/tcp": [{"HostIp": "127.0.0.1", "HostPort": "9128"}]}


def test_up_again_changes_nothing(stack):
    before = stack.service("proxy").id
    stack.ok("up")
    assert (stack.service("proxy").id, stack.ok("net", "plan"), stack.ok("net", "status")) == (
        before,
        "Nothing to change.\n",
        "OK No drift.\n",
    )


def test_saving_the_policy_on_the_host_takes_effect_even_by_rename(stack, container):
    sandbox, draft = container(**PLAIN, environment={"http_proxy": PROXY}), stack.folder / "draft"
    draft.write_text(policy_text([ORIGIN, ORIGIN | {"host": "other"}]))
    draft.replace(stack.folder / "egress.yaml")
    try:
        assert eventually(lambda: fetch(sandbox, "http://other:8000/"))
    finally:
        (stack.folder / "egress.yaml").write_text(policy_text([ORIGIN]))
    eventually(lambda: fetch(sandbox, "http://other:8000/") is None)


def test_no_upstream_resolver_hears_a_sandbox(stack, container, upstream_dns):
    container("python", "-c", LOOK_UP, "control.test", network="egressgate-outside").wait()
    assert "control.test" in upstream_dns.names
    assert stack.ok("run", "--", "python", "-c", LOOK_UP, "secret.evil.test") == "not found\n"
    assert stack.records("dns", host="secret.evil.test")
    assert "secret.evil.test" not in upstream_dns.names


def test_a_flush_of_the_hosts_firewall_opens_nothing_and_is_repaired(stack, container, outside):
    sandbox, before = container(**PLAIN), outside.connections
    dockers, drifted = stack.engine.host.sh("iptables-save -t filter"), len(stack.records("firewall"))
    firewall, guard = stack.firewall, stack.service("guard")
    guard.pause()
    try:
        stack.engine.host.sh(
            "for t in iptables ip6tables; do for n in mangle filter; do $t -t $n -F; $t -t $n -X; done; done"
        )
        assert fetch(sandbox, f"http://{OUTSIDE}/") is None
        assert stack.egressgate("net", "status", root=True).returncode == 1
    finally:
        guard.unpause()
        subprocess.run(["iptables-restore"], input=dockers, text=True, check=True)
    eventually(lambda: not firewall.survey().drift)
    assert outside.connections == before
    # Restoring Docker's rules may undo the guard's first repair, which it then reports as drift and repeats.
    eventually(lambda: [record["action"] for record in stack.records("firewall")[drifted:][-1:]] == ["repaired"])
    assert {record["kind"] for record in stack.records("firewall")[drifted:]} == {"rules_missing"}
    assert "egress_firewall_dropped_packets_total" in stack.metrics()


def test_restarts_open_no_moment(stack, container, udp_canary):
    sandbox = container("python", "-c", FLOOD, **PLAIN)
    eventually(sandbox.logs)
    for restarted in (sandbox, stack.service("proxy"), stack.service("guard")):
        restarted.restart(timeout=0)
    stack.settle()
    with pytest.raises(BlockingIOError):
        udp_canary.recv(1)
    stack.engine.host.sh("iptables -t mangle -F PREROUTING")  # The canary does hear once the rules are gone.
    udp_canary.settimeout(20)
    assert udp_canary.recv(1) == b"x"


def test_the_unit_is_valid_and_has_the_guards_rules(stack, tmp_path):
    need_programs("systemd-analyze")
    (file := tmp_path / "egressgate-firewall.service").write_text(unit := stack.ok("net", "unit"))
    analysis = subprocess.run(["systemd-analyze", "verify", file], capture_output=True, text=True)
    assert (analysis.returncode, "egressgate" in analysis.stderr) == (0, False), analysis.stderr
    (tmp_path / "rules").write_text("".join(re.findall(r"^StandardInputText=(.*\n)", unit, re.M)))
    firewall = stack.firewall
    with closing(Namespace()) as booted, booted.entered():
        booted.sh(f"iptables-restore {tmp_path}/rules; ip6tables-restore {tmp_path}/rules")
        assert firewall.survey().to_write == []


def test_run_refuses_to_join_a_container_that_undoes_the_fence(stack, container):
    leaky = container(**PLAIN | {"cap_add": ["NET_RAW"]})
    stack.engine.client.networks.get("bridge").connect(leaky)
    result = stack.egressgate("run", "--", "echo", "ran")
    assert (result.returncode, result.stdout) == (125, "")
    assert ("is also on bridge" in result.stderr, "has NET_RAW" in result.stderr) == (True, True)
    assert all(f'kind="{kind}"' in stack.metrics() for kind in ("second_network", "capability"))
    assert leaky.name in stack.record("firewall", kind="capability")["detail"]


def test_the_example_sandbox_waits_for_both_and_is_as_confined_as_run_makes_one(stack):
    compose = ["docker-compose", "--file", ".egressgate/egressgate.compose.yaml", "run", "--rm", "-T"]
    stack.service("guard").stop()
    result = stack.run(*compose, "egressgate-example")
    assert "egressgate refused unlisted.example:443 (default_deny)" in result.stdout + result.stderr
    assert stack.service("guard").health == "healthy"

    probe = (ROOT / "netpolicy/checks/probes/limits_probe.py").read_text()
    result = stack.run(*compose, "--no-deps", "egressgate-example", probe, json.dumps({"pids": 0, "memory": 0}))
    outcomes = {row.name: row.outcome for row in judge(json.loads(result.stdout))}
    small_limits = {"process_limit", "memory_limit", "cpu_limit"}  # Its own are too large to strain here.
    assert {name for name, outcome in outcomes.items() if outcome != "pass"} <= small_limits


@pytest.mark.parametrize("compose", ["docker-compose", "docker compose"])
def test_an_agent_with_its_own_database_and_a_service_on_the_host(stack, project, compose, engine):
    if compose == "docker compose":
        project.use_compose_plugin()
    for path in (ROOT / "compose/example").glob("*.*"):
        shutil.copy(path, project.folder)
    project.environment |= {"AGENT_IMAGE": BASE, "DATABASE_IMAGE": BASE}
    before = engine.host.sh("iptables -t mangle -S")
    project.ok("init", "--compose", "--network", "example", "--admin", "127.0.0.1:9200")
    files = [*compose.split(), "-f", "compose.yaml", "-f", "egressgate.compose.yaml"]
    with closing(Web(host="0.0.0.0", port=8000)):
        project.ok("up")
        try:
            result = project.run(*files, "run", "--rm", "-T", "agent")
            assert "host says: hello\nrun number: 1\n" in result.stdout, result.stderr
            assert "database:6379" in project.ok("audit", "tail")
            assert project.ok("net", "status") == stack.ok("net", "status") == "OK No drift.\n"
            waiting = project.egressgate("down")
            assert (waiting.returncode, "database" in waiting.stdout) == (1, True)
            assert "EGRESSGATE-eg-example" in engine.host.sh("iptables -t mangle -S")
        finally:
            project.run(*files, "down", "--timeout", "0")
            project.ok("down")
    assert engine.host.sh("iptables -t mangle -S") == before
    assert not engine.client.networks.list(names=["example"])


def test_a_first_up_that_fails_leaves_the_host_as_it_was(stack, project, engine):
    def host():
        names = {thing.name for thing in (*engine.client.networks.list(), *engine.client.containers.list(all=True))}
        return names, engine.host.sh("iptables -t mangle -S")

    before = host()
    (project.folder / "egress.yaml").write_text("egress: {default: allow}")
    assert "egress.yaml:1: the default cannot be allow" in project.egressgate("up").stderr
    (project.folder / "egress.yaml").write_text(policy_text())
    assert f"belongs to {stack.folder}" in project.egressgate("up").stderr
    assert f"belongs to {stack.folder}" in project.egressgate("down").stderr
    assert "choose another with --admin" in project.egressgate("up", "--network", "second").stderr
    project.run("mkdir", ".egressgate")  # Only the proxy finds that this is no certificate, once all has been made.
    (project.folder / ".egressgate/proxy.env").write_text("EGRESSGATE_ORIGIN_CA=/policy/egress.yaml\n")
    result = project.egressgate("up", "--network", "second", "--admin", "127.0.0.1:9201")
    assert (result.returncode, "did not become healthy" in result.stderr) == (2, True), result.stderr
    assert host() == before


@pytest.mark.long
def test_root_can_bring_a_stack_up_whose_proxy_is_not_root(stack, project):
    shutil.chown(project.folder, 0, 0)
    (project.folder / "egress.yaml").write_text(policy_text())
    project.ok("up", "--network", "roots", "--admin", "127.0.0.1:9202", "--subnet", "10.77.0.0/24", root=True)
    try:
        said = project.ok("run", "--output", "out", "--", "sh", "-c", "id -u > /output/id; env", root=True)
        assert "@10.77.0.2:3128" in said
        assert ((project.folder / "out/id").read_text(), project.log.stat().st_uid) == ("65532\n", 65532)
    finally:
        project.ok("down", root=True)


def test_the_indexer_runs_in_the_proxys_container(stack, container):
    fetch(container(**PLAIN, environment={"http_proxy": PROXY}), "http://unindexed.test/")
    headers = {"Authorization": f"Bearer {(stack.state / 'admin-token').read_text().strip()}"}

    def refused():
        url = "http://127.0.0.1:9128/api/v1/records/summary?host=unindexed.test"
        return httpx.get(url, headers=headers, trust_env=False, timeout=60).json().get("refusals")

    assert eventually(refused, 60)[0]["count"] == 1
    assert (stack.state / "history/index.sqlite").stat().st_uid == USER
