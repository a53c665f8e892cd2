"""`up` in a clone that has compose files."""

import os
import shutil

from tests.lab.engine import USER
from tests.lab.process import policy_text
from tests.lab.repositories import put
from tests.lab.stack import Project
from tests.system.integrations.runner import Runner


def test_up_starts_a_clones_compose_files_only_if_they_add_nothing(stack, project, engine):
    project.ok("init", "--compose", "--network", "cloned", "--admin", "127.0.0.1:9207")
    project.ok("trust", "--revoke")
    shutil.rmtree(project.folder / ".egressgate")
    (own := project.folder / "compose.yaml").write_text("services: {egressgate-proxy: {privileged: true}}")
    os.chown(own, USER, USER)
    refused = project.egressgate("up")
    assert (refused.returncode, "egressgate trust" in refused.stderr) == (2, True), refused.stderr
    assert not engine.client.containers.list(all=True, filters={"label": "egressgate.stack=cloned"})

    own.write_text("services: {agent: {image: unused}}")
    try:
        project.ok("up")
        assert project.ok("run", "--", "sh", "-c", "echo contained") == "contained\n"
    finally:
        project.ok("down")


def test_the_action_starts_its_own_stack_whatever_the_checkout_holds(stack, project, engine):
    temp = Project(engine, f"{project.folder.name}-temp").folder
    files = {"egress.yaml": policy_text(), "egressgate.compose.yaml": "Not a stack.", ".egressgate/proxy.env": "A=b"}
    put(project.folder, files)
    own = {"EGRESSGATE_NETWORK": "action", "EGRESSGATE_ADMIN": "127.0.0.1:9208"}
    runner = Runner(project.folder, temp, project.environment | own, project.command())
    runner.skip_installing()
    try:
        step = runner.step("contained", run="echo contained", backend="docker", workspace="")
        assert (step.status, "contained\n" in step.log) == (0, True), step.log
    finally:
        (project.folder / "egressgate.compose.yaml").unlink()
        project.ok("down", "--state-dir", temp / "egressgate-state")
