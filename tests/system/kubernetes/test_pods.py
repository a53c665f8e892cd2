"""The containers as real processes, in a throwaway network namespace where they keep their own ports."""

import json
import re
import secrets
import socket
from contextlib import suppress

import httpx
import pytest
import redis

from egressgate.netpolicy.clients.kit import proxy_variables
from tests.lab import wire
from tests.lab.needs import need_programs
from tests.lab.process import BIN, policy_text
from tests.lab.waiting import PATIENCE, eventually
from tests.system.kubernetes.control_plane import ControlPlane
from tests.system.kubernetes.kubelet import Container, project
from tests.system.kubernetes.manifests import container, program

pytestmark = [pytest.mark.xdist_group("kubernetes"), pytest.mark.usefixtures("namespace")]


class Store(Container):
    def start(self, stack, executable):
        super().start(stack, executable)
        eventually(lambda: "Ready to accept connections" in self.output or self.process.poll() is not None)
        assert self.process.poll() is None, self.output


class Replica(Container):
    def admin(self, path, method="GET", **body):
        token = (self.volume("secrets") / "admin-token").read_text()
        url, headers = f"http://127.0.0.1:{self.ports['admin']}{path}", {"Authorization": f"Bearer {token}"}
        return httpx.request(method, url, headers=headers, json=body or None, trust_env=False, verify=False)

    def passes(self, probe):
        assert self.process.poll() is None, self.output
        with suppress(httpx.TransportError):
            url = f"http://127.0.0.1:{self.ports[probe['httpGet']['port']]}{probe['httpGet']['path']}"
            return httpx.get(url, headers={"User-Agent": "kube-probe/1.34"}, trust_env=False, verify=False).is_success
        return False

    def get(self, host, port, *headers):
        with socket.create_connection(("127.0.0.1", self.ports["proxy"]), PATIENCE) as sock:
            return wire.ask(sock, wire.request(f"http://{host}:{port}/", f"{host}:{port}", "GET", *headers))

    def update_policy(self, text):
        before = self.admin("/api/v1/policy").json()
        project(self.volume("policy"), self._sources["egressgate-policy"] | {"egress.yaml": text})
        return eventually(lambda: (now := self.admin("/api/v1/policy").json()) != before and now)


@pytest.fixture
def sources(full, start):
    """The ConfigMap, and the two Secrets that docs/operations.md makes."""
    first, password = start(), secrets.token_hex()
    first.stop()
    return {
        "egressgate-policy": full.one("ConfigMap", "egressgate-policy")["data"],
        "egressgate": {"admin-token": secrets.token_hex(), "ca.key": (first.state / "ca.key").read_text()},
        "egressgate-store": {"password": password, "url": f"redis://:{password}@127.0.0.1:6379"},
    }


@pytest.fixture
def replica(full, sources, tmp_path, cleanup):
    need_programs("redis-server")
    Store(full.pod("StatefulSet", "egressgate-store"), tmp_path / "store", sources).start(cleanup, "redis-server")
    pod = full.pod("StatefulSet")
    replica = Replica(pod, tmp_path / "replica", sources).start(cleanup, BIN / "egressgate")
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        eventually(lambda probe=probe: replica.passes(container(pod)[probe]), 60)
    return replica


def test_a_replica_follows_its_config_map_records_to_stdout_and_drains(full, replica, web):
    origin, pod = web(), full.pod("StatefulSet")
    assert replica.get("127.0.0.1", origin.port).outcome == (403, "default_deny")

    replica.update_policy(policy_text([f"127.0.0.1:{origin.port}"], identity="required"))
    issued = replica.admin("/api/v1/tokens", "POST", agent="ci-1", principal="someone@corp.example").json()
    login = wire.basic("ci-1", issued["token"])
    assert replica.get("127.0.0.1", origin.port, login).status == 200

    assert replica.update_policy("egress: {default: allow}")["reload_error"]
    assert replica.get("127.0.0.1", origin.port, login).status == 200

    assert not replica.update_policy(policy_text())["reload_error"]
    assert replica.get("127.0.0.1", origin.port, login).outcome == (403, "default_deny")

    replica.process.terminate()
    assert replica.process.wait(PATIENCE) == 0, replica.output
    records = [json.loads(line) for line in replica.stdout.splitlines()]
    assert replica.stdout == (replica.volume("state") / "audit.jsonl").read_text()
    assert {record["instance"] for record in records} == {pod["metadata"]["name"]}
    assert [each["verdict"] for each in records if each["event"] == "decision"] == ["deny", "allow", "allow", "deny"]


def test_a_wide_rule_does_not_lead_into_the_cluster(namespace, sources, replica, web):
    origins = {}
    for address in ("10.96.0.1", "10.244.0.7", "10.20.0.5"):  # A Service, a pod, and a host outside the cluster.
        namespace(address)
        origins[address] = web(host=address, port=8080)
    shipped = sources["egressgate-policy"]["egress.yaml"]
    replica.update_policy(shipped.replace("  allow:\n", "  allow:\n    - {host: 10.0.0.0/8, port: 8080}\n"))

    assert replica.get("10.96.0.1", 8080).outcome == (403, "forbidden_address")
    assert replica.get("10.244.0.7", 8080).outcome == (403, "explicit_deny")
    assert replica.get("10.20.0.5", 8080).status == 200
    assert [origin.connections for origin in origins.values()] == [0, 0, 1]


@pytest.fixture
def cluster(full, sources, tmp_path, cleanup):
    """A real API server that knows the example, and whose keys are in the ConfigMap. Ask for it before `replica`."""
    (tmp_path / "cluster").mkdir()
    cluster = ControlPlane(tmp_path / "cluster", cleanup, "10.96.0.0/12")
    for manifest in (*full.all("Namespace"), *full.all("ServiceAccount"), full.one("Pod", "example")):
        cluster.apply(manifest).raise_for_status()
    files = sources["egressgate-policy"]
    sources["egressgate-policy"] = files | {
        "cluster-keys.json": cluster.keys(),
        "issuers.yaml": files["issuers.yaml"] + "    ttl: 6s\n",
    }
    return cluster


@pytest.fixture
def sidecar(namespace, full, cluster, replica, tmp_path, cleanup):
    pod = full.pod("Pod", "example")
    (alias,), (spec, _) = pod["spec"]["hostAliases"], pod["spec"]["initContainers"]
    namespace(alias["ip"])
    sidecar = Container(pod, tmp_path / "pod", {}, spec)
    sidecar.environment["HTTPS_PROXY"] = sidecar.environment["HTTPS_PROXY"].replace("egressgate", alias["ip"])
    (source,) = pod["spec"]["volumes"][0]["projected"]["sources"]
    asked = source["serviceAccountToken"]
    project(sidecar.volume("platform"), {asked["path"]: cluster.token_for(pod, asked["audience"])})
    sidecar.start(cleanup, BIN / "egressgate")
    eventually((sidecar.volume("identity") / "proxy.env").exists)
    return sidecar


def test_a_pod_with_no_secret_keeps_working_past_its_tokens_expiry(full, cluster, sidecar, replica, web, cleanup):
    origin = web()
    replica.update_policy(
        policy_text([{"host": "127.0.0.1", "port": origin.port, "agents": ["sandbox.*"]}], identity="required")
    )
    variables = (sidecar.volume("identity") / "proxy.env").read_text()
    assert set(re.findall(r"export (\w+)=", variables)) == set(proxy_variables("http://any"))
    login = wire.basic(*re.search(r"//(.*?):(.*?)@", variables).groups())
    assert replica.get("127.0.0.1", origin.port, login).status == 200

    sidecar.process.kill()
    sidecar.start(cleanup, BIN / "egressgate")
    eventually(lambda: replica.stdout.count('"renewed"') > 4, 60)
    assert replica.get("127.0.0.1", origin.port, login).status == 200
    last = [record for record in map(json.loads, replica.stdout.splitlines()) if record.get("verdict")][-1]
    assert (last["agent"], last["principal"]) == (
        "sandbox.example",
        "system:serviceaccount:egressgate-sandboxes:sandbox",
    )

    project(sidecar.volume("platform"), {"token": cluster.token_for(full.pod("Pod", "example"), "another-audience")})
    eventually(lambda: replica.get("127.0.0.1", origin.port, login).status == 407)
    eventually(lambda: "bad_token" in sidecar.output)


def test_valkey_wants_its_password_and_survives_a_kill(full, tmp_path, cleanup):
    password = secrets.token_hex()
    valkey = Store(full.pod("StatefulSet", "egressgate-store"), tmp_path, {"egressgate-store": {"password": password}})
    valkey.start(cleanup, program("valkey-server"))
    url = f"redis://:{password}@127.0.0.1:{valkey.ports['store']}"

    with socket.create_connection(("127.0.0.1", valkey.ports["store"]), PATIENCE) as stranger:
        stranger.sendall(b"PING\r\n")
        assert stranger.recv(64).startswith(b"-NOAUTH")
    with redis.Redis.from_url(url) as client:
        client.set("kept", "yes")

    valkey.process.kill()
    valkey.process.wait()
    valkey.start(cleanup, program("valkey-server"))
    with redis.Redis.from_url(url) as client:
        assert client.get("kept") == b"yes"
