"""A project is at the user's own path and at /workspace, wherever the user has it."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.lab.engine import USER
from tests.lab.needs import unavailable
from tests.system.sandboxes.conftest import BACKENDS, users_folder

LONG = pytest.mark.long
PARENTS = [
    "/opt",
    "/home/sandbox",
    *(pytest.param(each, marks=LONG) for each in ("/tmp", "/usr/src", "/var/tmp", "/srv")),
]


@pytest.fixture
def make_folder(cleanup):
    """Makes one of the machine's folders if it is missing, for one test at a time."""
    if os.geteuid():
        unavailable("this needs root")
    lock = Path(tempfile.gettempdir(), "egressgate-tests-paths.lock")
    fcntl.flock(cleanup.enter_context(lock.open("w")), fcntl.LOCK_EX)

    def make(path):
        with suppress(FileExistsError):
            path.mkdir()
            cleanup.callback(shutil.rmtree, path)
            return True
        return False

    return make


def check(place, project):
    place.run("sh", "-c", "echo given >file; echo private >hidden", cwd=project)
    script = 'pwd; cat "$0/file" /workspace/file; ls "$0"; : >"$0/one"; : >/workspace/two; : >~/three; : >/tmp/four'
    said = place.ok("run", "--workspace", f"{project}:rw", "--hide", "hidden", "sh", "-ec", script, project)
    assert said == f"{project if place.backend == 'process' else '/workspace'}\ngiven\ngiven\nfile\n"
    assert sorted(path.name for path in project.iterdir()) == ["file", "hidden", "one", "two"]


@pytest.mark.parametrize("parent", PARENTS)
def test_a_project_with_an_awkward_name_in_a_place_that_the_sandbox_has_too(place, make_folder, cleanup, parent):
    make_folder(Path(parent))
    cleanup.callback(shutil.rmtree, folder := users_folder(parent))
    place.run("mkdir", project := folder / "my app,v=2:rw:x")
    check(place, project)


def test_a_project_that_is_at_workspace_itself(place, make_folder):
    if not make_folder(project := Path("/workspace")):
        pytest.skip("this machine has a /workspace of its own")
    os.chown(project, USER, USER)
    check(place, project)


def test_what_is_hidden_in_a_mount_does_not_show_through_the_systems_folders(place, make_folder, cleanup):
    make_folder(Path("/opt"))
    cleanup.callback(shutil.rmtree, folder := users_folder("/opt"))
    place.run("sh", "-c", "chmod 755 .; echo given >file; echo private >hidden; chmod 644 *", cwd=folder)
    script = f"cat /data/file /data/hidden {folder}/hidden; true"
    assert place.ok("run", "--mount", f"{folder}:/data", "--hide", "/data/hidden", "sh", "-c", script) == "given\n"


@pytest.mark.parametrize("ground", BACKENDS[:1], indirect=True)
def test_an_engine_that_cannot_see_the_copy_gets_a_message_that_names_the_fix(place):
    if not place.has_stack:
        pytest.skip("only an engine with root can be in another machine")
    place.run("mkdir", "project", "unshared")
    inside, unshared = ["nsenter", "--target", str(place.engine.process.pid), "--mount"], place.folder / "unshared"
    subprocess.run([*inside, "mount", "-t", "tmpfs", "none", unshared], check=True)
    try:
        result = place.egressgate("run", "--workspace", "project:rw", "true", XDG_STATE_HOME=unshared)
    finally:
        subprocess.run([*inside, "umount", unshared], check=True)
    assert (result.returncode, "set XDG_STATE_HOME" in result.stderr) == (125, True), result.stderr
