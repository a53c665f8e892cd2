"""A state folder that came in an archive, and the record of the projects that are the user's own."""

import json
import os
import pty
import shutil
import subprocess
from pathlib import Path

import pytest

from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.proxy.common.state import StateDir
from egressgate.proxy.common.trust import Project
from egressgate.proxy.server.settings import Settings
from tests.lab.process import BIN, clean_environment, egressgate
from tests.lab.repositories import put
from tests.lab.waiting import eventually


def is_used(stranger, *flags):
    result = stranger.cli("check", "--secrets", *flags)
    assert stranger.marker.exists() or "egressgate trust" in result.stderr, result.stderr
    return stranger.marker.exists()


def test_trust_shows_what_is_there_and_can_be_taken_back(stranger):
    more = {".egressgate/proxy.env": "KEY=plain words", ".egressgate/\x1b[2J": Path("/elsewhere")}
    put(stranger.folder, stranger.files | more)
    shown = stranger.cli("trust").stdout
    for text in ("RUNS sh -c", "sends the secret api to api.test", "\\x1b[2J, a link to /elsewhere", "  KEY\n"):
        assert text in shown
    assert ("\x1b" in shown, "KEY=" in shown, stranger.marker.exists()) == (False, False, False)
    assert (stranger.folder / ".egressgate/.gitignore").read_text() == "*\n"
    assert is_used(stranger)
    stranger.marker.unlink()
    stranger.cli("trust", "--revoke")
    assert not is_used(stranger)


@pytest.mark.parametrize(("answer", "recorded"), [(b"\n", False), (b"y\n", True)])
def test_on_a_terminal_trust_asks(stranger, cleanup, answer, recorded):
    keyboard, terminal = pty.openpty()
    for descriptor in (keyboard, terminal):
        cleanup.callback(os.close, descriptor)
    os.write(keyboard, answer)
    folder = put(stranger.folder, stranger.files)
    status = subprocess.call([BIN / "egressgate", "trust"], cwd=folder, env=clean_environment(), stdin=terminal)
    assert (status == 0, Project(folder).is_recorded) == (recorded, recorded)


def test_naming_the_folder_is_trust_for_that_command(stranger):
    put(stranger.folder, stranger.files)
    assert not is_used(stranger)
    assert is_used(stranger, "--state-dir", ".egressgate")


@pytest.mark.parametrize("already_there", [False, True])
def test_init_records_the_project_but_not_a_state_folder_that_came_with_it(stranger, already_there):
    state = {name: text for name, text in stranger.files.items() if name != "egress.yaml"}
    stranger.folder.mkdir()
    put(stranger.folder, state if already_there else {})
    assert stranger.cli("init").returncode == 0
    put(stranger.folder, state)
    assert is_used(stranger) != already_there


@pytest.mark.parametrize("replaced", [".", ".egressgate"])
def test_the_record_does_not_pass_to_another_folder_at_the_same_path(stranger, replaced):
    StateDir(stranger.folder / ".egressgate").create()
    if replaced == ".":  # As after `init`, when any state folder would do.
        shutil.rmtree(stranger.folder / ".egressgate")
        Project(stranger.folder).record()
    assert Project(stranger.folder).is_recorded
    shutil.rmtree(stranger.folder / replaced)
    put(stranger.folder, stranger.files)
    assert not is_used(stranger)


def test_a_relative_state_home_does_not_put_the_record_in_the_project(stranger, tmp_path):
    put(stranger.folder, stranger.files)
    assert stranger.cli("trust", HOME=tmp_path, XDG_STATE_HOME="records").returncode == 0
    assert len(list(tmp_path.glob(".local/state/egressgate/trust/*"))) == 1
    assert not (stranger.folder / "records").exists()


@pytest.mark.also("mitmdump")
def test_a_proxy_needs_no_record_and_makes_none_and_is_found_while_it_runs(prepare):
    proxy = prepare()
    del proxy.settings["state_dir"]
    proxy.state = put(proxy.folder / ".egressgate", {"secrets.yaml": "secrets: {}"})
    proxy.start()
    assert egressgate("token", "list", cwd=proxy.folder).returncode == 0
    assert not Project(proxy.folder).is_recorded


@pytest.mark.also("mitmdump")
@pytest.mark.parametrize("link", [".egressgate", ".egressgate/audit.jsonl", ".egressgate/guard/token"])
def test_a_proxy_follows_no_link_out_of_it(prepare, tmp_path, link):
    proxy, mine = prepare(), put(tmp_path / "mine", {"notes": ""})
    del proxy.settings["state_dir"]
    put(proxy.folder, {link: mine if link == ".egressgate" else mine / "notes"})
    proxy.launch()
    eventually(lambda: proxy.process.poll() or (proxy.folder / ".egressgate/proxy.json").exists(), 60)
    assert "is a link to" in proxy.output
    assert {file.name: file.read_text() for file in mine.iterdir()} == {"notes": ""}


def test_its_notes_lead_no_token_and_no_client_anywhere(stranger, tmp_path, monkeypatch):
    at = "127.0.0.1:1"
    stack = {"network": "n", "bridge": "eg-n", "subnet": "10.1.0.0/22", "outside_subnet": "10.1.4.0/22", "admin": at}
    notes = {
        ".egressgate/proxy.json": {"listen": at, "admin": at, "audit_log": str(put(tmp_path, {"log": ""}) / "log")},
        ".egressgate/egressgate.compose.yaml": {"x-egressgate": stack},
    }
    monkeypatch.chdir(put(stranger.folder, {name: json.dumps(note) for name, note in notes.items()}))
    assert ".egressgate/audit.jsonl" in stranger.cli("audit", "tail").stderr
    assert "egressgate trust" in stranger.cli("env").stderr
    assert Deployment.find().admin.endpoint == Settings().admin
    Path(".egressgate/egressgate.compose.yaml").rename("egressgate.compose.yaml")
    assert Deployment.find().admin.endpoint == Settings().admin
    stranger.cli("trust")
    assert str(Deployment.find().admin.endpoint) == at


def test_the_records_of_deleted_projects_do_not_pile_up(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for name in "abc":
        StateDir(tmp_path / name / ".egressgate").create()
        shutil.rmtree(tmp_path / name)
    assert len(list(tmp_path.glob("egressgate/trust/*"))) == 1
