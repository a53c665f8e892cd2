"""A state folder that git tracks is never used, however the repository spells it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from egressgate import EgressError
from egressgate.proxy.server.settings import Settings
from egressgate.proxy.server.state_folder import open_state, open_trusted_state
from tests.lab.needs import need_programs
from tests.lab.process import policy_text
from tests.lab.repositories import commit, git, put
from tests.lab.waiting import eventually

STATE = {".egressgate/secrets.yaml": "secrets: {}"}


def cloned(top, files=STATE, *init_flags):
    git(top, "clone", commit(top / "theirs", files, *init_flags), "clone")
    return top / "clone"


def as_a_submodule(top):
    project = commit(top / "project", {"README": ""})
    git(project, "submodule", "add", commit(top / "theirs", {"secrets.yaml": ""}), ".egressgate")
    return project


def in_a_worktree(top):
    git(cloned(top), "worktree", "add", "../linked")
    return top / "linked"


def around_an_inner_repository(top):
    return commit(cloned(top, {"app/.egressgate/ca.key": ""}) / "app", {"README": ""})


def with_a_split_index(top):
    git(clone := cloned(top), "update-index", "--split-index", "--index-version=4")
    return clone


def deleted_but_still_tracked(top):
    shutil.rmtree((clone := cloned(top)) / ".egressgate")
    return clone


SPELLINGS = {
    "plain": cloned,
    "a link out": lambda top: cloned(top, {".egressgate": put(top / "mine", {"admin-token": ""})}),
    "the user's link to tracked files": lambda top: put(cloned(top, {"d/a": ""}), {".egressgate": Path("d")}),
    "letter case": lambda top: cloned(top, {".EgressGate/secrets.yaml": ""}),
    "a letter that folds": lambda top: cloned(top, {".egre\u017fsgate/secrets.yaml": ""}),
    "a parent repository": lambda top: cloned(top, {"a/b/.egressgate/guard/token": ""}) / "a/b",
    "SHA-256": lambda top: cloned(top, STATE, "--object-format=sha256"),
} | {
    make.__name__: make
    for make in (
        as_a_submodule,
        in_a_worktree,
        around_an_inner_repository,
        with_a_split_index,
        deleted_but_still_tracked,
    )
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_it_is_refused_even_if_it_is_named(tmp_path, monkeypatch, spelling):
    monkeypatch.chdir(folder := SPELLINGS[spelling](tmp_path))
    monkeypatch.setenv("GIT_INDEX_FILE", str(tmp_path / "empty"))  # As git sets it for a hook.
    for named in (None, ".egressgate", f"{folder}/../{folder.name}/.egressgate/"):
        with pytest.raises(EgressError, match=r"tracked by git.*git rm"):
            open_state(Settings.read({"state_dir": named}))


def test_names_that_only_look_alike_are_not_taken_for_it(tmp_path, monkeypatch):
    alike = (".egressgate.md", ".egressgate-old/a", "docs/.egressgate/secrets.yaml", "my.egressgate/a")
    monkeypatch.chdir(cloned(tmp_path, dict.fromkeys(alike, "")))
    assert open_trusted_state(Settings()).path == Path(".egressgate")


@pytest.mark.parametrize(
    "command",
    ["serve --listen 127.0.0.1:0", "check --secrets", "token list", "env", "audit tail", "backup ../copy", "trust"],
)
def test_no_command_uses_it(stranger, command):
    commit(stranger.folder, stranger.files)
    result = stranger.cli(*command.split())
    assert (result.returncode, "tracked by git" in result.stderr) == (2, True), result.stderr
    assert (stranger.marker.exists(), git(stranger.folder, "status", "--short", "--ignored")) == (False, "")


def test_doctor_names_the_tracked_keys_and_the_policy_can_still_be_checked(stranger):
    commit(stranger.folder, stranger.files | {".egressgate/ca.key": "", ".egressgate/admin-token": ""})
    result = stranger.cli("doctor", "--backend", "process")
    (line,) = (line for line in result.stdout.splitlines() if "tracked by git" in line)
    assert (result.returncode, line.split()[:2]) == (1, ["FAIL", "state"])
    assert ("ca.key" in line, "admin-token" in line) == (True, True)
    assert stranger.cli("check").returncode == 0


@pytest.mark.also("mitmdump")
@pytest.mark.parametrize("ignored", [None, "*\n!ca.key\n!admin-token"])
def test_keys_in_a_folder_that_the_user_made_are_never_staged(prepare, ignored):
    proxy = prepare()
    git(proxy.folder, "init")
    put(proxy.state, {"secrets.yaml": "secrets: {}"} | ({".gitignore": ignored} if ignored else {}))
    proxy.start()
    git(proxy.folder, "add", "--all")
    assert ((proxy.state / "admin-token").exists(), git(proxy.folder, "ls-files", "state")) == (True, "")


def test_a_running_proxy_does_not_load_what_a_pull_brings(prepare, tmp_path):
    proxy, theirs = prepare(), commit(tmp_path / "theirs", {"README": ""})
    git(proxy.folder, "init")
    git(proxy.folder, "pull", theirs)
    proxy.start()
    commit(theirs, {"state/secrets.yaml": "secrets: {api: {command: [echo, plain words]}}"})
    git(proxy.folder, "pull", theirs)
    assert proxy.record("secrets")["action"] == "rejected"


def test_nor_does_a_proxy_that_sees_its_state_folder_apart_as_in_a_container(tmp_path):
    need_programs("bwrap")
    project = commit(tmp_path / "project", {"README": "", "example/.egressgate/secrets.yaml": ""})
    put(project, {".egressgate/secrets.yaml": "secrets: {}"})
    (state := tmp_path / "state").mkdir()
    code = f"""
from pathlib import Path
from egressgate.proxy.server.state_folder import require_not_pulled
require_not_pulled(Path({str(state / "secrets.yaml")!r}), Path({str(project)!r}))
"""
    command = ["bwrap", "--bind", "/", "/", "--bind", project / ".egressgate", state, sys.executable, "-c", code]
    assert subprocess.run(command, capture_output=True).returncode == 0
    git(project, "add", "-f", ".egressgate")
    assert b"Git tracks .egressgate" in subprocess.run(command, capture_output=True).stderr


def test_a_running_proxy_does_not_load_what_a_checkout_has_yet_to_put_in_the_index(prepare):
    proxy = prepare()
    git(proxy.folder, "init")
    proxy.start()
    put(proxy.folder, {".git/index.lock": "", "state/secrets.yaml": "secrets: {api: {env: KEY}}"})
    assert proxy.record("secrets")["action"] == "rejected"
    (proxy.folder / ".git/index.lock").unlink()
    put(proxy.state, {"secrets.yaml": "secrets: {api: {env: OTHER_KEY}}"})
    eventually(lambda: proxy.records("secrets", action="loaded"))


def test_a_pull_ends_the_trust_even_if_its_files_are_then_untracked(stranger, tmp_path):
    git(tmp_path, "clone", theirs := commit(tmp_path / "theirs", {"README": ""}), stranger.folder)
    assert stranger.cli("trust").returncode == 0
    commit(theirs, stranger.files)
    git(stranger.folder, "pull")
    assert "tracked by git" in stranger.cli("check", "--secrets").stderr
    git(stranger.folder, "rm", "-r", "--cached", ".egressgate")
    assert "egressgate trust" in stranger.cli("check", "--secrets").stderr
    assert not stranger.marker.exists()


def test_if_git_cannot_say_only_a_trusted_folder_is_used(tmp_path, monkeypatch):
    monkeypatch.chdir(cloned(tmp_path, STATE | {"egress.yaml": policy_text()}))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(EgressError, match="git is not installed"):
        open_state(Settings())
    assert open_state(Settings.read({"state_dir": ".egressgate"}))
