"""The action in a pull request, whose checkout is a stranger's."""

import base64
import os
import subprocess
from contextlib import closing

import pytest

from tests.lab.engine import USER
from tests.lab.process import policy_text
from tests.lab.repositories import commit, git, put
from tests.lab.smart_git import GitServer
from tests.system.integrations.conftest import ALLOWED, REFUSED
from tests.system.integrations.test_github_action import runner as runner

FETCH = f"curl -sf http://{ALLOWED}/; curl -sf http://{REFUSED}/ || echo ' refused'"
TEAM = {"name": "ci", "agents": ["ci"], "file": "team.yaml", "resolves_to": ["10.8.0.0/24"]}
BASE = {
    "ci/egress.yaml": policy_text(include=["../shared.yaml"], teams=[TEAM]),
    "ci/team.yaml": "allow: []",
    "shared.yaml": policy_text([ALLOWED]),
}
INPUTS = {"run": FETCH, "working-directory": "ci", "flags": "--agent ci"}


@pytest.fixture
def server(runner, tmp_path):
    """The server, whose branch `main` has `BASE`. The job is a pull request's, and its checkout has no history."""
    git(tmp_path, "clone", "--bare", commit(tmp_path / "base", BASE), tmp_path / "served/acme/app")
    with closing(GitServer(tmp_path / "served")) as server:
        runner.environment |= {"GITHUB_SERVER_URL": f"http://127.0.0.1:{server.port}", "GITHUB_REPOSITORY": "acme/app"}
        runner.triggered_by({"pull_request": {"base": {"ref": "main"}}})
        yield server


def check_out(runner, files):
    commit(runner.workspace, files)
    if os.geteuid() == 0:
        subprocess.run(["chown", "-hR", f"{USER}:{USER}", runner.workspace], check=True)


@pytest.mark.parametrize("changed", BASE)
def test_a_pull_request_gets_its_base_branchs_policy_and_none_of_its_own_state(runner, server, site, changed):
    marker = runner.temp / "marker"
    opened = policy_text([{"host": REFUSED, **({} if "team" in changed else {"credential": {"secret": "key"}})}])
    secrets = f"secrets: {{key: {{command: [touch, {marker}]}}}}"
    check_out(runner, BASE | {changed: opened, "ci/.egressgate/secrets.yaml": secrets})
    step = runner.step("contained", **INPUTS, token="plain-words")
    assert (step.status, "hello refused" in step.log, step.outputs["refused"]) == (0, True, "1"), step.log
    assert (site.refused.connections, marker.exists()) == (0, False)
    assert [file.name for file in (runner.workspace / "ci/.egressgate").iterdir()] == ["secrets.yaml"]
    login = base64.b64encode(b"x-access-token:plain-words").decode()
    assert {request.headers["Authorization"] for request in server.requests} == {f"Basic {login}"}
    assert login not in (runner.temp / "egressgate-base/.git/config").read_text()


@pytest.mark.parametrize(
    "event",
    [
        {"pull_request": {"base": {"ref": "main"}}},
        {"merge_group": {"base_ref": "refs/heads/main"}},
        {"issue": {"pull_request": {}}, "repository": {"default_branch": "main"}},
        {"workflow_run": {"event": "pull_request"}, "repository": {"default_branch": "main"}},
    ],
    ids=lambda event: next(iter(event)),
)
def test_a_policy_that_the_base_branch_lacks_is_not_taken_from_the_checkout(runner, server, event):
    check_out(runner, {"egress.yaml": policy_text()})
    runner.triggered_by(event)
    step = runner.step("contained", run="touch ran")
    assert (step.status, "main has no egress.yaml" in step.log) == (125, True), step.log
    assert not (runner.workspace / "ran").exists()


def test_a_server_that_fails_stops_the_step_and_the_workflow_may_choose_the_checkout(runner, server):
    check_out(runner, {"egress.yaml": policy_text()})
    runner.environment["GITHUB_REPOSITORY"] = "acme/other"
    step = runner.step("contained", run="true")
    assert (step.status, "contents: read" in step.log) == (125, True), step.log
    assert runner.step("contained", run="true", **{"policy-from": "checkout"}).status == 0


def test_the_checkout_chooses_neither_the_workspace_nor_the_secrets(runner, project):
    put(project, {"private/note": "the runner's own"})
    check_out(runner, {"src": project / "private"})
    for inputs in (
        *({"workspace": f"src{mode}"} for mode in ("", ":review", ":direct")),
        {"working-directory": "src", "policy": "../egress.yaml"},
    ):
        step = runner.step("contained", run="cat note", **inputs)
        assert (step.status, "leads out of the checkout" in step.log) == (125, True), step.log
    runner.environment["EGRESSGATE_SECRETS"] = "secrets.yaml"
    assert "EGRESSGATE_SECRETS is in the checkout" in runner.step("contained", run="true").log
