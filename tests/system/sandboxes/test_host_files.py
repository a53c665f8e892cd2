"""What a sandbox must not have of the user's own files, and where egressgate keeps what is private."""

import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.lab.needs import need_programs


@pytest.mark.parametrize("name", [".claude", ".codex"])
def test_an_agents_folder_is_not_mounted(place, name):
    variable = {".claude": "CLAUDE_CONFIG_DIR", ".codex": "CODEX_HOME"}[name]
    for folder, environment in ((place.home / name, {}), (place.folder / "moved", {variable: "moved"})):
        assert place.run("mkdir", folder).returncode == 0
        result = place.egressgate("run", f"--mount={folder}:/agent:rw", "--", "touch", "/agent/x", **environment)
        assert (result.returncode, "credentials" in result.stderr, list(folder.iterdir())) == (125, True, [])
        folder.rmdir()


def test_with_egressgate_in_the_projects_environment_the_refusal_names_a_fix_that_works(place):
    assert place.run(sys.executable, "-m", "venv", "--without-pip", ".venv").returncode == 0
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": place.folder / ".venv"}))
    (packages / "ours.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    run = [".venv/bin/python", "-P", "-m", "egressgate", "run", "--workspace=.:rw"]
    script = ["--", "sh", "-c", "echo > .venv/pyvenv.cfg; mv .venv gone; echo > made"]
    refused, before = place.run(*run, *script), (place.folder / ".venv/pyvenv.cfg").read_text()
    said = " ".join(refused.stderr.split())
    assert (refused.returncode, "egressgate's own program" in said) == (125, True), said
    fix = shlex.split(said.partition(" Add ")[2].partition(",")[0])
    assert (fix, place.run(*run, *fix, *script).returncode) == (["--hide", ".venv"], 0)
    assert ((place.folder / ".venv/pyvenv.cfg").read_text(), (place.folder / "made").exists()) == (before, True)


def test_a_lasting_sandbox_does_not_put_its_socket_in_the_current_folder(place):
    result = place.egressgate("sandbox", "start", "--name", "stray", "--timeout=20s", HOME=".")
    assert (result.returncode, "Set HOME" in result.stderr, list(place.folder.iterdir())) == (2, True, [])


def test_git_on_the_host_is_never_given_a_folder_that_the_sandbox_can_write(place):
    """A wrapper notes each repository that git is given, and where it runs."""
    need_programs("git")
    assert place.run("sh", "-ec", "mkdir bin project; cd project; git init -q; mkdir tmp").returncode == 0
    wrapper, noted = place.folder / "bin/git", place.folder / "noted"
    wrapper.write_text(f'#!/bin/sh\necho "$GIT_DIR $GIT_WORK_TREE $PWD" >> {noted}\nexec {shutil.which("git")} "$@"\n')
    wrapper.chmod(0o755)
    variables = {"TMPDIR": place.folder / "project/tmp", "PATH": f"{wrapper.parent}:{os.environ['PATH']}"}
    script = "echo > new; git add new; git -c user.name=A -c user.email=a@a.example commit -qm New"
    place.ok("run", "--workspace=project:rw", "--", "sh", "-ec", script, **variables)
    given = set(map(Path, noted.read_text().split()))
    assert place.folder / "project/.git" in given
    assert [each for each in given if "files" in each.parts or each.is_relative_to(variables["TMPDIR"])] == []
