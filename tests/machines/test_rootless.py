"""Sandboxes on Podman and on rootless Docker, for an ordinary user."""

import json
import subprocess

import pytest

from tests.lab.image import BASE
from tests.lab.process import ROOT
from tests.machines.guest import PYTHON

pytestmark = pytest.mark.timeout(7200)

SOCKETS = {"podman": "unix:///run/user/1000/podman/podman.sock", "docker": "unix:///run/user/1000/docker.sock"}
STARTS = {
    "podman": "systemctl --user enable --now podman.socket; podman load",
    "docker": (
        "systemd-run --user --service-type=notify -p Delegate=yes -p NotifyAccess=all -p TimeoutStartSec=600 "
        "-E PATH=/usr/sbin:/usr/bin /usr/share/docker.io/contrib/dockerd-rootless.sh;"
        f"docker -H {SOCKETS['docker']} load"
    ),
}


# Podman's tests take about as long as those of all the other machines, so they have a worker to themselves.
PODMAN = pytest.param("podman", marks=pytest.mark.xdist_group("podman"))
DOCKER = pytest.param("docker", marks=pytest.mark.xdist_group("machines"))


@pytest.fixture(scope="module", params=[PODMAN, DOCKER])
def engine(request, guest, images):
    guest.ok("loginctl enable-linger dev")
    guest.feed(images / "base.tar", STARTS[request.param], "dev")
    return request.param


def test_doctor_run_and_verify_need_no_stack(guest, engine):
    host = f"DOCKER_HOST={SOCKETS[engine]}" * (engine != "podman")  # Podman is found with no variable.
    inside = f"mkdir -p {engine}; cd {engine}; export EGRESSGATE_IMAGE={BASE} {host};"
    assert "Ready for `egressgate run" in guest.ok(f"{inside} egressgate init; egressgate doctor", "dev")
    refused = guest.run(f"{inside} egressgate up", "dev")
    assert (refused.returncode, "`egressgate run` works here" in refused.stderr) == (2, True)

    run = "egressgate run --workspace .:rw -- sh -c 'curl -s http://unlisted.example > answer'"
    answer = guest.ok(f"{inside} {run}; stat -c %U answer; cat answer", "dev")
    assert (answer.startswith("dev\n"), "default_deny" in answer) == (True, True)
    report = json.loads(guest.ok(f"{inside} egressgate verify --json", "dev"))
    assert ([row for row in report["rows"] if row["outcome"] != "pass"], report["ok"]) == ([], True)


@pytest.mark.parametrize("engine", [PODMAN], indirect=True)
def test_the_suite_that_the_back_ends_share(guest, engine):
    suite = subprocess.check_output(["tar", "-c", "--exclude=__pycache__", "tests", "pyproject.toml"], cwd=ROOT)
    guest.ok("mkdir suite; tar -x -C suite", "dev", input=suite)
    tests = f"{PYTHON} -m pytest -n 1 --timeout 900 -k rootless tests/system/sandboxes"
    print(guest.ok(f"cd suite; ROOTLESS_ENGINE={SOCKETS[engine]} SLOWDOWN=10 {tests}", "dev", timeout=7000))
