"""`up` in a clone that has compose files."""

import os
import shutil

from tests.lab.engine import USER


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
