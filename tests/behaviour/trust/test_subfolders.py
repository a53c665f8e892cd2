"""Finding the project from a folder inside it, and never a policy that somebody else has put above."""

import os
from pathlib import Path

import pytest

from egressgate import EgressError
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.proxy.server.settings import Settings
from tests.lab.process import egressgate, policy_text
from tests.lab.repositories import put


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = put(tmp_path / "project", {"egress.yaml": policy_text(["a.test"]), "src/deep/file": ""})
    monkeypatch.chdir(folder / "src/deep")
    return folder


def test_commands_use_the_projects_policy_and_leave_nothing_in_the_subfolder(project):
    assert f"{project} is on record" in egressgate("trust").stdout
    assert egressgate("allow", "b.test").stdout == "Added to ../../egress.yaml: b.test:443.\n"
    assert egressgate("explain", "b.test").returncode == 0
    assert Settings.read({}).state_dir.resolve() == project / ".egressgate"
    assert [*Path().iterdir()] == [Path("file")]


def test_init_starts_a_project_here(project):
    assert egressgate("init").returncode == 0
    assert Settings.read({}).policy == Path("egress.yaml")


def test_a_named_policy_does_not_get_the_secrets_of_the_project_above(project):
    assert Settings.read({"policy": "other.yaml"}).state_dir == Path(".egressgate")


def test_a_state_folder_that_is_found_above_still_needs_the_record(stranger):
    put(stranger.folder, stranger.files | {"src/file": ""})
    result = egressgate("check", "--secrets", cwd=stranger.folder / "src")
    assert ("not on record as yours" in result.stderr, stranger.marker.exists()) == (True, False)


@pytest.mark.parametrize("obstacle", ["anyone writes", "another's folder", "another's file", "repository", "home"])
def test_the_search_stops(project, monkeypatch, obstacle):
    assert Settings.read({}).project == Path("../..")
    match obstacle:
        case "anyone writes":
            project.chmod(0o1777)
        case "repository":
            (project / "src/.git").mkdir()
        case "home":
            monkeypatch.setenv("HOME", str(project))
        case _ if os.geteuid():
            pytest.skip("Only root can give a file away.")
        case _:
            os.chown(project if "folder" in obstacle else project / "egress.yaml", 54321, -1)
    assert Settings.read({}).policy == Path("egress.yaml")


def test_no_second_stack_is_made_beside_the_projects_own(project):
    (project / "egressgate.compose.yaml").write_text("{}")
    with pytest.raises(EgressError, match="in that file's folder"):
        _ = Deployment.find().has_own_compose_file
