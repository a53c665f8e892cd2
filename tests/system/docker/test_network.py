"""`net install`, `plan`, `status` and `remove` on Docker networks."""

import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler
from socketserver import UnixStreamServer

import pytest
from docker.types import IPAMConfig, IPAMPool

from egressgate.netpolicy import targets
from egressgate.netpolicy.checks.bridge import require_no_dns_leak
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.network import find_network
from egressgate.netpolicy.firewall.backend import Tables
from egressgate.proxy.common.errors import SetupError
from tests.lab.namespaces import Namespace, sh
from tests.lab.origins import Web
from tests.lab.process import egressgate
from tests.system.docker.test_stack import PLAIN, fetch


def host_state(engine):
    return sorted(network.name for network in engine.client.networks.list()), sh(
        "iptables -t mangle -S; ip6tables -t mangle -S"
    )


def net(project, *words):
    return project.egressgate("net", *words, root=True)


def test_install_is_planned_idempotent_and_removable(stack, project, engine, container):
    before, name = host_state(engine), ("--network", "second")
    assert "create the internal Docker network second: 10.213.8.0/22" in net(project, "plan", *name).stdout
    assert (host_state(engine), net(project, "status", *name).returncode) == (before, 1)
    assert net(project, "install", *name).returncode == 0
    after = host_state(engine)
    assert net(project, "install", *name).stdout.startswith("Nothing to change.")
    assert (host_state(engine), net(project, "status", *name).returncode) == (after, 0)
    assert (find_network(engine.client, "second").internal, sh("ip -4 address show eg-second")) == (True, "")

    sandbox = container(network="second")
    refused = net(project, "remove", *name)
    assert (refused.returncode, sandbox.name in refused.stderr, host_state(engine)) == (2, True, after)
    sandbox.kill()
    assert net(project, "remove", *name).returncode == 0
    assert host_state(engine) == before


def test_an_adopted_network_loses_its_way_to_the_gateway_and_is_not_ours_to_remove(
    stack, project, engine, container, cleanup
):
    theirs = engine.client.networks.create(
        "theirs", internal=True, ipam=IPAMConfig(pool_configs=[IPAMPool("10.66.0.0/24")])
    )
    cleanup.enter_context(closing(Web(host="10.66.0.1", port=8080)))
    sandbox = container(network="theirs")
    assert fetch(sandbox, "http://10.66.0.1:8080/") == "hello"
    assert "reaches only 10.66.0.254:3128" in net(project, "install", "--network", "theirs").stdout
    assert fetch(sandbox, "http://10.66.0.1:8080/") is None
    sandbox.kill()
    assert net(project, "remove", "--network", "theirs").returncode == 0
    assert theirs.id[:12] not in host_state(engine)[1]
    theirs.remove()


def test_status_names_each_sandbox_that_undoes_its_containment(stack, container):
    good = container(**PLAIN)
    assert stack.egressgate("net", "status").returncode == 0
    bad = {
        container(**PLAIN | {"cap_drop": []}).name: "capability",
        container(**PLAIN | {"cap_add": ["CAP_NET_ADMIN"]}).name: "capability",
        container(network_mode=f"container:{good.id}").name: "capability",
        container(**PLAIN | {"dns": None}).name: "resolver",
        good.name: "second_network",
    }
    stack.engine.client.networks.get("egressgate-outside").connect(good)
    result = stack.egressgate("net", "status", "--json")
    assert result.returncode == 1
    assert {item["detail"].split()[0]: item["kind"] for item in json.loads(result.stdout)["drift"]} == bad


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--network", "new", "--subnet", "10.213.0.0/24"), "(Docker network egressgate)"),
        (("--network", "new", "--subnet", "10.8.0.0/16"), "a route through uplink"),
        (("--network", "new", "--subnet", "10.7.0.1/24"), "not a subnet to use"),
        (("--network", "new", "--bridge", "eg-egressgate"), "already has the bridge"),
        (("--network", "new", "--bridge", "uplink"), "already has an interface"),
        (("--network", "new", "--proxy", "10.1.0.2:3128"), "lower half"),
        (("--network", "egressgate-outside"), "not internal"),
        (("--network", "host"), "not a bridge"),
        (("--subnet", "10.7.0.0/24"), "already has 10.213.0.0/22"),
    ],
    ids=str,
)
def test_a_clash_is_a_clear_error_and_changes_nothing(stack, project, engine, arguments, message):
    before, result = host_state(engine), net(project, "install", *arguments)
    assert (result.returncode, message in result.stderr, host_state(engine)) == (2, True, before), result.stderr


def test_without_root_install_points_at_up(project):
    result = project.egressgate("net", "install")
    assert (result.returncode, "egressgate up" in result.stderr) == (2, True)


def test_an_engine_whose_bridges_are_elsewhere_is_refused(engine):
    before = host_state(engine)
    with closing(Namespace()) as elsewhere, elsewhere.entered():
        result = egressgate("net", "install", "--network", "new", DOCKER_HOST=engine.url)
        assert (result.returncode, "would protect nothing" in result.stderr) == (2, True)
        assert "EGRESSGATE" not in sh("iptables-save; ip6tables-save")
    assert host_state(engine) == before


def test_no_engine_a_remote_one_and_a_rootless_one_that_cannot_limit_are_refused(engine, tmp_path, cleanup):
    class Rootless(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b'HTTP/1.0 200 OK\r\n\r\n{"ApiVersion": "1.47", "SecurityOptions": ["name=rootless"]}')

    mock = cleanup.enter_context(UnixStreamServer(str(engine.folder / "rootless.sock"), Rootless))
    threading.Thread(target=mock.serve_forever, daemon=True).start()
    cleanup.callback(mock.shutdown)
    (tmp_path / "egress.yaml").write_text("egress: {default: deny}")
    hosts = {
        "unix:///nowhere": "No Docker engine",
        "tcp://127.0.0.1:1": "remote",
        f"unix://{mock.server_address}": "rootless",
    }
    for host, message in hosts.items():
        for command, status in ((["net", "install"], 2), (["up"], 2), (["run", "id"], 125)):
            result = egressgate(*command, cwd=tmp_path, DOCKER_HOST=host)
            assert (result.returncode, message in result.stderr) == (status, True), result.stderr


def test_an_engine_that_leaks_dns_is_found_by_the_canary_and_the_install_is_taken_back(stack, engine, monkeypatch):
    """This engine does not leak from an internal network, so the canary is shown an ordinary one."""
    before, leaking = host_state(engine), find_network(engine.client, "egressgate-outside")
    monkeypatch.setattr(targets, "require_no_dns_leak", lambda client, _: require_no_dns_leak(client, leaking))
    with pytest.raises(SetupError, match="carries DNS queries out"):
        targets.DockerNetwork(Deployment.find("new"), Tables.AUTO, None, None, None).install(early=False)
    assert host_state(engine) == before
