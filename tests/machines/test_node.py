"""The manifests on one real node, as docs/operations.md has them applied. No plugin here enforces NetworkPolicies."""

import base64
import copy
import json
import secrets
import shutil
import socket
import threading
from collections import Counter
from contextlib import ExitStack, closing, contextmanager

import httpx
import pytest

from tests.lab import wire
from tests.lab.namespaces import Namespace
from tests.lab.origins import Web
from tests.lab.process import egressgate, policy_text
from tests.lab.waiting import eventually
from tests.machines.node import ADDRESS, PODS, Node
from tests.system.kubernetes.control_plane import ControlPlane
from tests.system.kubernetes.manifests import PROXY, SANDBOXES, Manifests

pytestmark = [pytest.mark.timeout(1200), pytest.mark.xdist_group("machines")]

BUDGET = 100


class Cluster:
    def __init__(self, folder, images, stack):
        self.host = stack.enter_context(closing(Namespace()))
        stack.enter_context(self.host.entered())
        self.host.sh(
            f"ip link add eth0 type bridge; ip address add {ADDRESS}/24 dev eth0; ip link set eth0 up;"
            "ip route add default dev eth0; sysctl -qw net.ipv4.ip_forward=1"
        )
        self.origin, self.metered = (stack.enter_context(closing(Web(host=ADDRESS))) for _ in range(2))
        self.api, self.folder = ControlPlane(folder, stack, "10.96.0.0/12", ADDRESS), folder
        self.api.start_for_a_node()
        (folder / "images.tar").symlink_to(images / "node.tar")
        self.node = stack.enter_context(closing(Node(folder).start()))
        self.manifests = Manifests.with_components(folder / "manifests", "valkey", "example")
        self.admin_token = secrets.token_hex()
        self._install()

    def pods(self, namespace=PROXY, name="egressgate"):
        labels = {"labelSelector": f"app.kubernetes.io/name={name}"} if namespace == PROXY else {}
        return self.api.list("v1", "Pod", namespace, **labels)

    def ready(self, count, name="egressgate", without=()):
        pods = [pod for pod in self.pods(name=name) if pod["metadata"]["uid"] not in without]
        pods = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
        is_ready = [each["ready"] for pod in pods for each in pod["status"].get("containerStatuses", ())]
        return pods if is_ready == [True] * count else None

    def admin(self, path, **body):
        (service,) = self.api.list("v1", "Service", PROXY, fieldSelector="metadata.name=egressgate-admin")
        url = f"http://{service['spec']['clusterIP']}:9128/api/v1/{path}"
        reply = httpx.post(url, json=body, headers={"Authorization": f"Bearer {self.admin_token}"}, trust_env=False)
        return reply.raise_for_status().json()

    def login(self, agent):
        return wire.basic(agent, self.admin("tokens", agent=agent, principal="someone")["token"])

    def get(self, origin, login, through=None):
        address, place = through or self.manifests.one("Service")["spec"]["clusterIP"], f"{ADDRESS}:{origin.port}"
        with socket.create_connection((address, 3128), 20) as sock:
            reply = wire.ask(sock, wire.request(f"http://{place}/", place, "GET", login))
        return "allowed" if reply.status == 200 else reply.json["reason"]

    def logs(self):
        return sorted(self.folder.glob("volumes/*/audit.jsonl"))

    def _install(self):
        rules = [
            {"host": ADDRESS, "port": self.origin.port, "protocol": "web"},
            {"host": ADDRESS, "port": self.metered.port, "protocol": "web", "limits": {"requests": f"{BUDGET}/day"}},
        ]
        files = {"egress.yaml": policy_text(rules, identity="required"), "cluster-keys.json": self.api.keys()}
        self.manifests.one("ConfigMap", "egressgate-policy")["data"] |= files
        self._provide_volumes()
        for manifest in self.manifests:
            if manifest["kind"] != "Pod":
                self.api.apply(manifest).raise_for_status()
        password = secrets.token_hex()
        self._secret("egressgate-store", {"password": password})
        (store,) = eventually(lambda: self.ready(1, "egressgate-store"), 180)
        address = store["status"]["podIP"]  # There is no cluster DNS.
        self._secret("egressgate-store", {"password": password, "url": f"redis://:{password}@{address}:6379"})
        self._secret("egressgate", {"admin-token": self.admin_token, "ca.key": egressgate("new-ca").stdout})
        eventually(lambda: self.ready(2), 240)

    def _secret(self, name, texts):
        data = {key: base64.b64encode(text.encode()).decode() for key, text in texts.items()}
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name, "namespace": PROXY}, "data": data}
        self.api.apply(secret).raise_for_status()

    def _provide_volumes(self):
        """In place of a storage class."""
        here = {"key": "kubernetes.io/hostname", "operator": "In", "values": ["node"]}
        for number in range(3):
            (folder := self.folder / f"volumes/{number}").mkdir(parents=True)
            spec = {"capacity": {"storage": "3Gi"}, "accessModes": ["ReadWriteOnce"], "local": {"path": str(folder)}}
            spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}}
            volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": f"v{number}"}, "spec": spec}
            self.api.apply(volume).raise_for_status()


@pytest.fixture(scope="module")
def cluster(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("node")
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder / "var/containerd", ignore_errors=True)
        yield Cluster(folder, images, stack)


def run_example(cluster, name):
    pod = copy.deepcopy(cluster.manifests.one("Pod", "example"))
    pod["metadata"]["name"] = name
    cluster.api.apply(pod).raise_for_status()

    def ended():
        (now,) = (each for each in cluster.pods(SANDBOXES) if each["metadata"]["name"] == name)
        return now["status"]["phase"] in ("Succeeded", "Failed") and now

    return eventually(ended, 240)


def records(cluster):
    return [json.loads(line) for log in cluster.logs() for line in log.read_text().splitlines()]


def test_a_sandbox_does_not_start_where_network_policies_are_ignored(cluster):
    pod = run_example(cluster, "unfenced")
    fence = next(each for each in pod["status"]["initContainerStatuses"] if each["name"] == "fence")
    assert (pod["status"]["phase"], cluster.node.output(pod, "agent")) == ("Failed", "")
    assert "NOT CONTAINED" in fence["state"]["terminated"]["message"]


def test_a_fenced_sandbox_gets_its_identity_from_the_sidecar(cluster):
    fence = f"INPUT -s {PODS} -m conntrack --ctstate NEW --ctorigdst 10.96.0.1 -j DROP"  # As a plugin would.
    cluster.host.sh(f"iptables -I {fence}")
    pod = run_example(cluster, "fenced")
    assert pod["status"]["phase"] == "Succeeded", pod["status"]
    assert "egressgate refused unlisted.example:443 (default_deny)" in cluster.node.output(pod, "agent")
    (refusal,) = (each for each in records(cluster) if each.get("reason") == "default_deny")
    assert (refusal["agent"], refusal["principal"]) == ("sandbox.fenced", f"system:serviceaccount:{SANDBOXES}:sandbox")


@contextmanager
def traffic(cluster, calls):
    """Make each call in turn until the block ends, and count the outcomes of each."""
    outcomes, done = {name: Counter() for name in calls}, threading.Event()

    def work():
        while not done.wait(0.05):
            for name, call in calls.items():
                try:
                    outcomes[name][cluster.get(*call)] += 1
                except (OSError, AssertionError):
                    outcomes[name]["failed"] += 1

    (thread := threading.Thread(target=work)).start()
    try:
        yield outcomes
    finally:
        done.set()
        thread.join()


def test_a_halt_a_budget_and_the_records_outlast_a_rollout_and_a_kill(cluster):
    calls = {
        "ordinary": (cluster.origin, cluster.login("ordinary")),
        "halted": (cluster.origin, cluster.login("halted")),
        "metered": (cluster.metered, cluster.login("metered")),
    }
    cluster.admin("halts", agent="halted")
    old = cluster.ready(2)
    for pod in old:
        eventually(lambda pod=pod: cluster.get(*calls["halted"], pod["status"]["podIP"]) == "halted")
    before_the_halt = len(cluster.origin.requests)

    with traffic(cluster, calls) as rolling:
        eventually(lambda: rolling["ordinary"]["allowed"] > 20)
        replicas = cluster.manifests.one("StatefulSet")
        replicas["spec"]["template"]["metadata"]["annotations"] = {"restarted": "once"}
        cluster.api.apply(replicas).raise_for_status()
        victim, _ = eventually(lambda: cluster.ready(2, without=[pod["metadata"]["uid"] for pod in old]), 400)
    assert (set(rolling["ordinary"]), set(rolling["halted"])) == ({"allowed"}, {"halted"})

    with traffic(cluster, calls) as killing:
        eventually(lambda: killing["ordinary"]["allowed"] > 20)
        cluster.node.kill(victim)
        cluster.api.delete_pod(PROXY, victim["metadata"]["name"], gracePeriodSeconds=1)
        pods = eventually(lambda: cluster.ready(2, without=[victim["metadata"]["uid"]]), 400)
    for pod in pods:
        outcomes = [cluster.get(*calls[name], pod["status"]["podIP"]) for name in ("halted", "metered")]
        assert outcomes == ["halted", "request_limit"]
    assert set(killing["halted"]) <= {"halted", "failed"}
    assert BUDGET <= len(cluster.metered.requests) <= BUDGET * 1.05

    allowed = Counter(each["agent"] for each in records(cluster) if each.get("verdict") == "allow")
    assert allowed["ordinary"] >= len(cluster.origin.requests) - before_the_halt > 40
    assert (allowed["metered"], allowed["halted"]) == (len(cluster.metered.requests), before_the_halt)
    assert [egressgate("audit", "verify", log).returncode for log in cluster.logs()] == [0, 0]
