"""Who may connect to whom, by the NetworkPolicies as Kubernetes specifies them. No packet is sent."""

from ipaddress import ip_address, ip_network
from itertools import product
from typing import NamedTuple

import pytest

from tests.system.kubernetes.manifests import SANDBOXES, Manifests

pytestmark = pytest.mark.xdist_group("kubernetes")

PORTS = [f"{protocol}/{port}" for protocol in ("TCP", "UDP") for port in (22, 53, 443, 3128, 4318, 6379, 6443, 9128)]


class Peer(NamedTuple):
    address: str
    namespace: dict | None = None
    """The labels of its namespace, if it is a pod."""
    labels: dict | None = None


def selects(selector, labels):
    assert selector.keys() <= {"matchLabels"}
    return selector.get("matchLabels", {}).items() <= labels.items()


def lives_in(peer, name):
    return peer.namespace is not None and peer.namespace["kubernetes.io/metadata.name"] == name


def fits_peer(entry, peer, home):
    if block := entry.get("ipBlock"):  # With some plugins it matches pods too, which is the worse case.
        ranges = [block["cidr"], *block.get("except", [])]
        inside, *excepted = (ip_address(peer.address) in ip_network(each) for each in ranges)
        return inside and not any(excepted)
    if peer.namespace is None:
        return False
    there = (
        selects(entry["namespaceSelector"], peer.namespace) if "namespaceSelector" in entry else lives_in(peer, home)
    )
    return there and selects(entry.get("podSelector", {}), peer.labels)


def fits_port(entry, port):
    assert entry.keys() <= {"protocol", "port"}
    protocol, number = port.split("/")
    return entry.get("protocol", "TCP") == protocol and str(entry.get("port", number)) == number


def permits(manifests, direction, pod, other, port):
    """A pod that no policy selects is open. Otherwise one rule of one policy must fit, and an empty list fits all."""
    side, isolated = "to" if direction == "Egress" else "from", False
    for policy in manifests.all("NetworkPolicy"):
        spec, home = policy["spec"], policy["metadata"]["namespace"]
        if direction in spec["policyTypes"] and lives_in(pod, home) and selects(spec["podSelector"], pod.labels):
            isolated = True
            for rule in spec.get(direction.lower(), []):
                peers = [fits_peer(entry, other, home) for entry in rule.get(side, [])]
                ports = [fits_port(entry, port) for entry in rule.get("ports", [])]
                if any(peers or [True]) and any(ports or [True]):
                    return True
    return not isolated


def open_paths(manifests, sources, targets):
    return {
        (source, target, port)
        for (source, start), (target, end), port in product(sources.items(), targets.items(), PORTS)
        if start != end
        and permits(manifests, "Egress", start, end, port)
        and permits(manifests, "Ingress", end, start, port)
    }


@pytest.fixture
def world(full):
    namespaces = {each["metadata"]["name"]: each["metadata"]["labels"] for each in full.all("Namespace")}
    namespaces["monitoring"] = {"egressgate/role": "admin"}

    def pod(number, metadata):
        name = metadata["namespace"]
        namespace = namespaces.get(name, {}) | {"kubernetes.io/metadata.name": name}
        return Peer(f"10.244.0.{number}", namespace, metadata.get("labels", {}))

    proxy = full.pod("StatefulSet")["metadata"]
    return {
        "proxy": pod(1, proxy),
        "replica": pod(2, proxy),
        "store": pod(3, full.pod("StatefulSet", "egressgate-store")["metadata"]),
        "sandbox": pod(4, full.pod("Pod", "example")["metadata"]),
        "sandbox with the proxy's labels": pod(5, proxy | {"namespace": SANDBOXES}),
        "stranger with the proxy's labels": pod(6, proxy | {"namespace": "default"}),
        "prometheus": pod(7, {"namespace": "monitoring"}),
        "dns": pod(8, {"namespace": "kube-system", "labels": {"k8s-app": "kube-dns"}}),
        "system pod": pod(9, {"namespace": "kube-system"}),
        "collector": pod(10, {"namespace": "observability", "labels": {"app.kubernetes.io/name": "otel-collector"}}),
        "dns cache": Peer("169.254.20.10"),
        "dns cache at the Service's address": Peer("10.96.0.10"),
        "api server": Peer("172.18.0.2"),
        "another node": Peer("192.168.1.7"),
        "metadata": Peer("169.254.169.254"),
        "own store": Peer("10.30.0.5"),
        "internet": Peer("203.0.113.7"),
    }


@pytest.fixture
def reach(world):
    return lambda manifests, name: {path[1:] for path in open_paths(manifests, {name: world[name]}, world)}


@pytest.fixture
def reached_by(world):
    return lambda manifests, name: {path[::2] for path in open_paths(manifests, world, {name: world[name]})}


@pytest.mark.parametrize("sandbox", ["sandbox", "sandbox with the proxy's labels"])
def test_a_sandbox_reaches_only_the_client_port_and_nothing_reaches_it(variant, reach, reached_by, sandbox):
    assert reach(variant, sandbox) == {("proxy", "TCP/3128"), ("replica", "TCP/3128")}
    assert reached_by(variant, sandbox) == set()


def test_the_proxy_is_reached_only_by_sandboxes_and_admins_each_on_their_own_port(variant, reached_by):
    assert reached_by(variant, "proxy") == {
        ("sandbox", "TCP/3128"),
        ("sandbox with the proxy's labels", "TCP/3128"),
        ("prometheus", "TCP/9128"),
    }


@pytest.mark.parametrize(("name", "store"), [("default", "store"), ("own_store", "own store")])
def test_the_proxy_reaches_only_dns_its_store_and_the_internet(request, reach, name, store):
    internet = {("internet", port) for port in PORTS if port.startswith("TCP")}
    inside = {("dns", "UDP/53"), ("dns", "TCP/53"), (store, "TCP/6379")}
    assert reach(request.getfixturevalue(name), "proxy") == internet | inside


def test_components_add_only_the_caches_port_53_and_the_collectors_port(default, full, reach):
    caches = ("dns cache", "dns cache at the Service's address")
    added = {*product(caches, ("UDP/53", "TCP/53")), ("collector", "TCP/4318")}
    assert reach(full, "proxy") - reach(default, "proxy") == added


def test_only_the_proxies_reach_the_store_and_it_reaches_nothing(default, reach, reached_by):
    assert reached_by(default, "store") == {("proxy", "TCP/6379"), ("replica", "TCP/6379")}
    assert reach(default, "store") == set()


def test_without_its_own_policy_a_sandbox_gets_out_but_still_not_to_the_admin_port(default, reach):
    paths = reach(Manifests(each for each in default if each["metadata"]["name"] != "only-egressgate"), "sandbox")
    assert {("dns", "UDP/53"), ("internet", "TCP/443"), ("api server", "TCP/6443")} <= paths
    assert not {("proxy", "TCP/9128"), ("store", "TCP/6379")} & paths
