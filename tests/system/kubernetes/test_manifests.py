"""What must agree between the manifests, and with the rest of the project."""

import re
import shutil
import subprocess

import pytest
import yaml

from egressgate.proxy.common.units import parse_duration, parse_size
from egressgate.proxy.server.settings import SPECS, variable
from tests.lab.process import ROOT, egressgate
from tests.system.kubernetes.manifests import FOLDER, Manifests, container, variables

pytestmark = pytest.mark.xdist_group("kubernetes")

ALERTS = ROOT / "compose/monitoring/alerts.yaml"


def test_every_variable_is_a_setting():
    files = [*FOLDER.rglob("*.yaml"), ROOT / "docs/operations.md"]
    named = {name for file in files for name in re.findall(r"EGRESSGATE_[A-Z_]+", file.read_text())}
    assert "EGRESSGATE_POLICY" in named
    assert named - set(map(variable, SPECS)) == set()


def test_the_policy_passes_its_own_tests():
    result = egressgate("check", "--policy", FOLDER / "egress.yaml")
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_new_policy_changes_the_config_map_and_restarts_nothing(default, tmp_path):
    copy = shutil.copytree(FOLDER, tmp_path / "kubernetes")
    (copy / "egress.yaml").write_text("egress: {default: deny}\n")
    changed = [each for each in Manifests.build(copy) if each not in default]
    before = default.one("ConfigMap", "egressgate-policy")
    assert changed == [before | {"data": before["data"] | {"egress.yaml": "egress: {default: deny}\n"}}]
    assert not [mount for mount in container(default.pod("StatefulSet"))["volumeMounts"] if "subPath" in mount]


def test_a_sandbox_follows_the_address_in_cluster_yaml(tmp_path, default):
    Manifests.with_components(tmp_path, "example")
    file, address = tmp_path / "cluster.yaml", default.one("Service")["spec"]["clusterIP"]
    file.write_text(file.read_text().replace(address, "172.20.0.31"))
    sandbox = Manifests.build(tmp_path).pod("Pod", "example")
    assert sandbox["spec"]["hostAliases"] == [{"ip": "172.20.0.31", "hostnames": ["egressgate"]}]


def test_the_agent_has_no_secret_and_cannot_read_the_platforms_token(full):
    pod, (port,) = full.pod("Pod", "example"), full.one("Service")["spec"]["ports"]
    sidecar, _ = pod["spec"]["initContainers"]
    assert sidecar["env"] == [{"name": "HTTPS_PROXY", "value": f"http://egressgate:{port['port']}"}]
    assert {key for volume in pod["spec"]["volumes"] for key in volume} == {"name", "projected", "emptyDir"}
    assert "platform" not in [mount["name"] for mount in container(pod)["volumeMounts"]]


def test_the_drain_ends_before_the_kubelet_kills(default):
    pod = default.pod("StatefulSet")
    drain = sum(parse_duration(variables(pod)[f"EGRESSGATE_DRAIN_{part}"]) for part in ("DELAY", "TIMEOUT"))
    assert drain + 5 <= pod["spec"]["terminationGracePeriodSeconds"]


def test_the_audit_files_fit_their_volume(default):
    pod = default.pod("StatefulSet")
    (state,) = default.one("StatefulSet")["spec"]["volumeClaimTemplates"]
    size, kept = variables(pod)["EGRESSGATE_AUDIT_MAX_SIZE"], variables(pod)["EGRESSGATE_AUDIT_KEEP"]
    assert 2 * parse_size(size) * (int(kept) + 1) <= parse_size(state["spec"]["resources"]["requests"]["storage"] + "B")


def test_the_alerts_are_those_of_compose(full, tmp_path):
    monitoring = FOLDER / "components/monitoring"
    subprocess.run([monitoring / "generate-alerts", tmp_path / "alerts.yaml"], check=True, timeout=60)
    stale = "run kubernetes/components/monitoring/generate-alerts"
    assert (monitoring / "alerts.yaml").read_text() == (tmp_path / "alerts.yaml").read_text(), stale
    assert full.one("PrometheusRule")["spec"] == yaml.safe_load(ALERTS.read_text())


def test_the_pod_monitor_scrapes_the_admin_port_as_the_job_of_the_alerts(full):
    monitor, pod = full.one("PodMonitor")["spec"], full.pod("StatefulSet")
    labels, (endpoint,) = pod["metadata"]["labels"], monitor["podMetricsEndpoints"]
    assert monitor["selector"]["matchLabels"].items() <= labels.items()
    assert {"name": endpoint["port"], "containerPort": 9128} in container(pod)["ports"]
    assert set(re.findall(r'job="(.*?)"', ALERTS.read_text())) == {labels[monitor["jobLabel"]]}
