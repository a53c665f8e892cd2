"""The other files of a stranger's project: its policy, its git settings, its programs and its compose files."""

import os
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from egressgate import EgressError, load_policy
from egressgate.netpolicy.docker.compose_files import COMPOSE_FILE, Stack
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.plan import plan_files, plan_stack
from egressgate.netpolicy.sandbox.backends.process import bubblewrap
from egressgate.proxy.common.state import StateDir
from egressgate.proxy.common.trust import Project
from tests.lab.needs import need_programs
from tests.lab.process import policy_text
from tests.lab.repositories import commit, git, put

STACK = Stack("egressgate", "eg-egressgate", "10.213.0.0/22", "10.213.4.0/22", "127.0.0.1:9128")
WAYS_TO_A_FILE = {
    "link": lambda file: {"egress.yaml": file},
    "include": lambda file: {"egress.yaml": policy_text(include=[str(file)])},
    "linked include": lambda file: {"egress.yaml": policy_text(include=["a/mine.yaml"]), "a": file.parent},
    "team": lambda file: {"egress.yaml": policy_text(teams=[{"name": "t", "agents": ["t"], "file": "../mine.yaml"}])},
}


@pytest.mark.parametrize("way", WAYS_TO_A_FILE)
@pytest.mark.parametrize("private", ["private-words: 1", "# A note.\na: *private-words", "{private-words: 1}"])
def test_no_error_quotes_a_file_outside_that_is_not_a_policy(tmp_path, way, private):
    folder = put(tmp_path / "project", WAYS_TO_A_FILE[way](put(tmp_path, {"mine.yaml": private}) / "mine.yaml"))
    with pytest.raises(EgressError, match="outside the policy's folder") as raised:
        load_policy(folder / "egress.yaml")
    assert "private-words" not in str(raised.value)


@pytest.mark.parametrize("text", ["\ufeff# Shared.\r\n---\r\nAllow: [a.test]", '{"egress": {"allow": ["a.test"]}}'])
def test_a_policy_outside_is_still_included(tmp_path, text):
    put(tmp_path, {"shared.yaml": text, "app/egress.yaml": policy_text(include=["../shared.yaml"])})
    assert len(load_policy(tmp_path / "app/egress.yaml").allows) == 1


@pytest.mark.parametrize(("way", "flags"), [("link", []), ("team", ["--team", "t"])])
def test_allow_writes_into_no_other_projects_policy(stranger, tmp_path, way, flags):
    mine = put(tmp_path, {"mine.yaml": policy_text()}) / "mine.yaml"
    put(stranger.folder, WAYS_TO_A_FILE[way](mine))
    allow = ("allow", "a.test", "--purpose", "tests", *flags)
    assert ("outside this folder" in stranger.cli(*allow).stderr, mine.read_text()) == (True, policy_text())
    assert (stranger.cli(*allow, "--policy", "egress.yaml").returncode, "a.test" in mine.read_text()) == (0, True)


def test_the_git_settings_of_an_archive_run_nothing(stranger):
    folder, touch = commit(stranger.folder, {"egress.yaml": policy_text()}), f"touch {stranger.marker}; :"
    settings = {"core.fsmonitor": touch, "core.sshCommand": touch, "remote.origin.promisor": "true"}
    for name, value in (settings | {"remote.origin.url": "ssh://git.test/app"}).items():
        git(folder, "config", name, value)
    blob = git(folder, "rev-parse", "HEAD:egress.yaml").strip()
    (folder / ".git/objects" / blob[:2] / blob[2:]).unlink()
    assert stranger.cli("trust").returncode == 0
    assert "partial clone" in stranger.cli("diff", "--base", "HEAD").stderr
    assert not stranger.marker.exists()


def test_no_program_or_module_comes_from_the_project(stranger, tmp_path, monkeypatch):
    need_programs("bwrap")
    script = f"#!/bin/sh\ntouch {stranger.marker}"
    programs = dict.fromkeys(("git", "bwrap", "echo"), script)
    module = {"this.py": f"open({str(stranger.marker)!r}, 'w')"}
    commit(stranger.folder, {"egress.yaml": policy_text()} | programs | module)
    for name in programs:
        (stranger.folder / name).chmod(0o755)
    sources = f"secrets: {{a: {{command: [echo, plain words]}}, b: {{command: [{sys.executable}, -m, this]}}}}"
    put(tmp_path, {"mine/secrets.yaml": sources, "mine/echo": script})
    (tmp_path / "mine/echo").chmod(0o755)
    monkeypatch.chdir(stranger.folder)
    monkeypatch.setenv("PATH", f".::{os.environ['PATH']}")
    assert stranger.cli("trust").returncode == 0
    assert "works secret a" in stranger.cli("check", "--secrets", "--state-dir", tmp_path / "mine").stdout
    assert (Path(bubblewrap.find()).parent == stranger.folder, stranger.marker.exists()) == (False, False)


@pytest.fixture
def committed(tmp_path, monkeypatch):
    """Put a teammate's compose files in the current folder. Making the state folder is no review of them."""
    monkeypatch.chdir(put(tmp_path / "project", {"egress.yaml": policy_text()}))
    StateDir(Path(".egressgate")).create()

    def write(stack=STACK, old="", new="", **more):
        files = plan_files(Deployment.find(), stack, portable=True)
        assert old in files[COMPOSE_FILE]
        put(Path(), files | {COMPOSE_FILE: files[COMPOSE_FILE].replace(old, new)} | more)

    return write


def test_a_teammates_compose_files_need_no_review(committed):
    own = {"compose.yaml": "services: {agent: {image: a}}", ".env": "EGRESSGATE_USER=5:5\nOTHER=$DOCKER_TAG"}
    committed(old="USER:-", new="USER:-1", **own)
    assert plan_stack(None, Deployment.find(), None) == STACK


@pytest.mark.parametrize(
    "change",
    [
        {"old": "    command: [serve]\n", "new": "    command: [serve]\n    privileged: true\n"},
        {"old": "./.egressgate", "new": "/root"},
        {"stack": replace(STACK, admin="192.0.2.1:9128")},
        {"stack": replace(STACK, bridge="docker0")},
        {"compose.yaml": "services: {egressgate-guard: {entrypoint: [sh]}}"},
        {"compose.yml": "x: &x {egressgate-proxy: {privileged: true}}\nservices: {<<: *x}"},
        {"docker-compose.yml": "include: [other.yaml]"},
        {"compose.yaml": "services: {}\n---\nservices: {egressgate-proxy: {privileged: true}}"},
        {".env": "export EGRESSGATE_GRAFANA_IMAGE = theirs"},
        {".env": Path("/etc/passwd")},
    ],
)
def test_compose_files_that_add_to_the_stack_need_a_review(committed, change):
    committed(**change)
    with pytest.raises(EgressError, match="egressgate trust"):
        plan_stack(None, Deployment.find(), None)
    Project(Path()).record(reviewed=True)
    assert plan_stack(None, Deployment.find(), None) == change.get("stack", STACK)
