"""Coding agents' folders, and egressgate's own program and settings, are kept from sandboxes by whatever path."""

import json
import os
import secrets
import sys
import sysconfig
from pathlib import Path

import pytest
import yaml

import egressgate
from egressgate import Sandbox
from egressgate.proxy.common.errors import SetupError
from tests.lab.process import BIN, ROOT
from tests.lab.sharing import attempt, put
from tests.unit.sandbox.test_mounts import refusal


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    return home


@pytest.fixture
def project(tmp_path):
    put(tmp_path / "project/code")
    return tmp_path / "project"


@pytest.mark.parametrize("mode", ["ro", "rw", "review", "direct"])
@pytest.mark.parametrize("name", [".claude", ".codex", ".gemini", ".copilot", ".aider", ".config/opencode"])
def test_an_agents_folder_a_child_and_a_link_are_refused(home, tmp_path, name, mode):
    put(home / name / "hooks/start")
    (tmp_path / "link").symlink_to(home / name)
    for folder in (home / name, home / name / "hooks", tmp_path / "link"):
        assert "coding agent's credentials" in refusal(folder, mode=mode)


@pytest.mark.parametrize(
    ("variable", "inside"),
    [("CLAUDE_CONFIG_DIR", ""), ("CODEX_HOME", ""), ("GEMINI_CLI_HOME", ".gemini"), ("XDG_DATA_HOME", "opencode")],
)
def test_a_folder_that_a_variable_names_is_refused_until_it_is_hidden(project, monkeypatch, variable, inside):
    monkeypatch.setenv(variable, str(project / "moved"))
    assert attempt(project) == "read-only"
    assert "--hide" not in refusal(project, mode="rw")  # The sandbox could make it.
    put((folder := project / "moved" / inside) / "settings")
    assert "coding agent" in refusal(folder)
    assert f"Add --hide {folder.relative_to(project)}," in refusal(project)
    assert attempt(project, "moved", mode="rw", of=["moved"]) == "hidden"


@pytest.mark.parametrize("name", [".claude", ".claude/settings.json", ".claude/hooks/start", ".claude.json", ".ssh"])
def test_a_repository_to_which_the_home_links_is_refused(home, project, name):
    put(project / "kept")
    (home / name).parent.mkdir(parents=True, exist_ok=True)
    (home / name).symlink_to(project / "kept")
    assert "Add --hide kept," in refusal(project, mode="rw")


def test_a_link_on_the_way_cannot_be_replaced(home, project, tmp_path):
    put(tmp_path / "elsewhere/settings.json")
    (project / "link").symlink_to(tmp_path / "elsewhere")
    (home / ".claude").symlink_to(project / "link")
    assert (attempt(project), f"({project}/link)" in refusal(project, mode="rw")) == ("read-only", True)


def test_a_second_name_for_an_agents_file_is_left_out(home, project):
    put(home / ".codex/config.toml")
    (project / "copy").hardlink_to(home / ".codex/config.toml")
    assert [attempt(project, mode=mode, of=["copy"]) for mode in ("ro", "rw")] == ["hidden", "hidden"]
    assert f"{project}/copy" in refusal(project, mode="direct")


@pytest.mark.parametrize(("name", "key"), [(".credentials.json", "claudeAiOauth"), ("auth.json", "OPENAI_API_KEY")])
def test_an_agents_folder_that_nothing_names_is_known_by_its_login(project, name, key):
    put(project / "work" / name, json.dumps({key: secrets.token_hex()}))
    put(project / "work/hooks/start")
    assert attempt(project, of=[f"work/{name}"]) == "hidden"
    for folder in (project / "work", project / "work/hooks"):
        assert "credential" in refusal(folder)


def test_a_projects_own_settings_for_agents_and_linked_instructions_are_no_obstacle(home, project):
    for name in (".claude/settings.json", ".codex/config.toml", "AGENTS.md", "auth.json", "skills/one/SKILL.md"):
        put(project / name, "{}")
    (home / ".claude").mkdir()
    (home / ".claude/CLAUDE.md").symlink_to(project / "AGENTS.md")
    assert attempt(project, mode="rw", of=[".claude/settings.json"]) == "held"
    (home / ".claude/skills").symlink_to(project / "skills")
    assert (attempt(project), "mount it read-only" in refusal(project, mode="rw")) == ("read-only", True)


@pytest.mark.parametrize(("variable", "usual"), [("XDG_STATE_HOME", ".local/state"), ("XDG_CONFIG_HOME", ".config")])
def test_our_own_settings_are_never_writable_even_before_they_exist(home, project, monkeypatch, variable, usual):
    monkeypatch.setenv(variable, str(project))
    for parent in (project, home / usual):
        parent.mkdir(parents=True, exist_ok=True)
        assert "Mounting" in refusal(parent, mode="rw")
        with pytest.raises(SetupError, match="record of trusted projects"):
            Sandbox(backend="process", network="none", output=parent / "egressgate/trust").run(["true"])
        assert not (parent / "egressgate").exists()
        (parent / "egressgate/trust").mkdir(parents=True)
        assert "record of trusted projects" in refusal(parent / "egressgate/trust", mode="rw")


@pytest.mark.parametrize(
    "folder",
    [
        *(ROOT, ROOT / "proxy/gate", ROOT / "netpolicy", ROOT / "compose", Path(egressgate.__file__).parent, BIN),
        *(sys.prefix, Path(yaml.__file__).parent, Path(sysconfig.get_path("stdlib"), "json")),
        Path(sys.executable).resolve().parent,
    ],
    ids=str,
)
def test_our_own_program_is_never_writable(folder):
    assert "egressgate's own program" in refusal(folder, mode="rw")


def test_nor_is_its_launcher_or_a_folder_that_it_imports_from(project, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(project))
        assert "PYTHONPATH" in refusal(project, mode="rw")
    (project / "egressgate").symlink_to(BIN / "egressgate")
    monkeypatch.setenv("PATH", str(project), prepend=os.pathsep)
    assert (attempt(project), "own program" in refusal(project, mode="rw")) == ("read-only", True)


def test_nor_is_a_file_that_another_environment_shares_with_ours(project, tmp_path, monkeypatch):
    put(ours := tmp_path / "site-packages/library/code.py")
    monkeypatch.setattr("site.getsitepackages", lambda: [str(tmp_path / "site-packages")])
    (project / "twin").hardlink_to(project / "code")
    assert attempt(project, mode="direct") == "free"
    (project / "shared.py").hardlink_to(ours)
    assert f"hard link to {ours}" in refusal(project, mode="direct")
    assert (attempt(project, mode="rw", of=["shared.py"]), ours.read_text()) == ("free", "")
