"""The manifests before a real API server and its controllers."""

import shutil
import subprocess
from contextlib import ExitStack, suppress
from copy import deepcopy
from pathlib import Path

import httpx
import pytest
import yaml

from tests.lab.process import ROOT, clean_environment, free_port
from tests.lab.waiting import eventually
from tests.system.kubernetes.control_plane import ControlPlane
from tests.system.kubernetes.manifests import FOLDER, PROXY, container, program, variables

pytestmark = pytest.mark.xdist_group("kubernetes")

PODS = {"proxy": ("StatefulSet",), "store": ("StatefulSet", "egressgate-store"), "sandbox": ("Pod", "example")}
WEAKENINGS = {
    "host namespaces": lambda pod: pod["spec"].update(hostNetwork=True),
    "hostPath": lambda pod: pod["spec"]["volumes"].append({"name": "node", "hostPath": {"path": "/srv"}}),
    "runAsUser=0": lambda pod: pod["spec"]["securityContext"].update(runAsUser=0),
    "seccompProfile": lambda pod: pod["spec"]["securityContext"].pop("seccompProfile"),
    "unrestricted capabilities": lambda pod: container(pod)["securityContext"].pop("capabilities"),
    "allowPrivilegeEscalation": lambda pod: container(pod)["securityContext"].pop("allowPrivilegeEscalation"),
}


def assert_accepted(reply):
    assert reply.is_success, reply.text
    assert reply.headers.get("Warning") is None


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, full):
    service_range = variables(full.pod("StatefulSet"))["EGRESSGATE_SANDBOX_SUBNET"].split(",")[0]
    with ExitStack() as stack:
        cluster = ControlPlane(tmp_path_factory.mktemp("cluster"), stack, service_range)
        for definition in yaml.safe_load_all(Path(__file__).with_name("operator.yaml").read_text()):
            assert_accepted(cluster.apply(definition))
        for manifest in full.all("PodMonitor") + full.all("PrometheusRule"):
            bare = manifest | {"metadata": {"name": "is-it-served", "namespace": "default"}}
            eventually(lambda bare=bare: cluster.apply(bare, dry_run=True).status_code != 404)
        for manifest in full:
            assert_accepted(cluster.apply(manifest))
        cluster.start_controllers()
        yield cluster


@pytest.fixture(scope="module")
def pods(cluster):
    """The controllers make two proxies, once the autoscaler has acted, and the store."""
    return eventually(lambda: len(found := cluster.list("v1", "Pod", PROXY)) == 3 and found, 60)


@pytest.fixture
def replicas(pods):
    return [pod["metadata"]["name"] for pod in pods if container(pod)["name"] == "proxy"]


def test_everything_passes_strict_validation_with_no_warning(cluster, variant):
    for manifest in variant:
        assert_accepted(cluster.apply(manifest, dry_run=True))


@pytest.mark.parametrize("kind", ["StatefulSet", "NetworkPolicy", "PodMonitor"])
def test_an_unknown_field_would_be_refused(cluster, full, kind):
    manifest = deepcopy(full.one(kind))
    manifest["spec"]["selectr"] = {}
    reply = cluster.apply(manifest, dry_run=True)
    assert reply.is_error
    assert "selectr" in reply.json()["message"]


@pytest.mark.parametrize("name", PODS)
def test_each_pod_meets_the_restricted_level(cluster, full, name):
    pod = deepcopy(full.pod(*PODS[name]))
    pod["metadata"]["name"] = "as-it-is"
    reply = cluster.apply(pod, dry_run=True)
    assert_accepted(reply)
    assert container(reply.json())["securityContext"]["readOnlyRootFilesystem"]
    projected = [
        each for volume in reply.json()["spec"]["volumes"] for each in volume.get("projected", {}).get("sources", [])
    ]
    assert {each.get("serviceAccountToken", {}).get("audience") for each in projected} <= {"egressgate"}, (
        "it got an API token"
    )


@pytest.mark.parametrize("weakening", WEAKENINGS)
@pytest.mark.parametrize("name", PODS)
def test_a_weakened_pod_is_refused(cluster, full, name, weakening):
    pod = deepcopy(full.pod(*PODS[name]))
    pod["metadata"]["name"] = "weakened"
    WEAKENINGS[weakening](pod)
    reply = cluster.apply(pod, dry_run=True)
    assert reply.status_code == 403, reply.text
    assert 'violates PodSecurity "restricted:latest"' in reply.json()["message"]
    assert weakening in reply.json()["message"]


def test_the_disruption_budget_keeps_one_of_the_two_replicas(cluster, replicas):
    def status():
        (budget,) = cluster.list("policy/v1", "PodDisruptionBudget", PROXY)
        return budget["status"]["expectedPods"] == len(replicas) == 2 and budget["status"]

    assert eventually(status)["desiredHealthy"] == 1


@pytest.mark.parametrize(
    ("name", "role", "count"),
    [("egressgate", "proxy", 2), ("egressgate-admin", "admin", 2), ("egressgate-store", "store", 1)],
)
def test_each_service_leads_to_one_port_of_its_own_pods(cluster, full, pods, name, role, count):
    service = full.one("Service", name)["spec"]
    (port,) = service["ports"]
    selector = ",".join(map("=".join, service["selector"].items()))
    behind = [container(pod)["ports"] for pod in cluster.list("v1", "Pod", PROXY, labelSelector=selector)]
    assert port["targetPort"] == role
    assert len(behind) == count
    assert all({"name": role, "containerPort": port["port"], "protocol": "TCP"} in ports for ports in behind)


def test_prometheus_discovers_each_replica_as_the_job_of_the_alerts(cluster, pods, replicas, tcp, tmp_path, cleanup):
    expected = []
    for number, pod in enumerate(pods, 1):
        name, address = pod["metadata"]["name"], f"127.0.1.{number}"
        running = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": PROXY}}
        running["status"] = {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]}
        assert_accepted(cluster.apply(running, subresource="status"))
        if name in replicas:
            expected.append(("egressgate", name, f"http://{address}:9128/metrics"))

    config = yaml.safe_load((FOLDER / "prometheus.yaml").read_text())
    (job,) = config["scrape_configs"]
    job["kubernetes_sd_configs"][0]["kubeconfig_file"] = str(cluster.kubeconfig)
    job["proxy_url"] = f"http://127.0.0.1:{tcp().port}"  # So that no scrape goes to those made-up addresses.
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(config))
    shutil.copy(ROOT / "compose/monitoring/alerts.yaml", tmp_path)

    listen = f"127.0.0.1:{free_port()}"
    command = [program("prometheus"), "--config.file=prometheus.yaml", f"--web.listen-address={listen}"]
    prometheus = cleanup.enter_context(subprocess.Popen(command, cwd=tmp_path, env=clean_environment()))
    cleanup.callback(prometheus.kill)

    def targets():
        assert prometheus.poll() is None
        with suppress(httpx.HTTPError):
            reply = httpx.get(f"http://{listen}/api/v1/targets", trust_env=False, verify=False).raise_for_status()
            return len(found := reply.json()["data"]["activeTargets"]) >= len(expected) and found

    found = [(each["labels"]["job"], each["labels"]["instance"], each["scrapeUrl"]) for each in eventually(targets, 60)]
    assert sorted(found) == sorted(expected)
