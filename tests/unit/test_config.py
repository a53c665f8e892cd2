import re

import pytest

from egressgate.cli.config import standing_flags
from egressgate.proxy.common.errors import EgressError
from tests.lab.process import ROOT


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("EGRESSGATE_BACKEND", raising=False)
    (tmp_path / "egressgate").mkdir()
    return tmp_path / "egressgate/config.yaml"


def test_the_documented_file_gives_each_command_its_own_flags(config, monkeypatch):
    config.write_text(re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/agents.md").read_text(), re.DOTALL)[-1])
    shared = ["--env=EDITOR=vi", "--mount=~/datasets:/data"]
    assert standing_flags("agent") == [*shared, "--review", "--timeout=8h"]
    assert standing_flags("run") == standing_flags("sandbox") == ["--backend=process", *shared]
    monkeypatch.setenv("EGRESSGATE_BACKEND", "docker")
    assert standing_flags("run") == shared


def test_a_section_can_turn_a_switch_off(config):
    config.write_text("host-tools: yes\nrun: {host-tools: no}\nagent:\n")
    assert [standing_flags(each) for each in ("sandbox", "run", "agent")] == [["--host-tools"], [], []]


def test_no_file_and_an_empty_one_mean_no_flags(config):
    assert standing_flags("run") == []
    config.write_text("# Nothing yet.\n")
    assert standing_flags("run") == []


def test_a_relative_config_folder_is_not_the_projects_to_fill(config, tmp_path, monkeypatch):
    config.write_text("mount: [~/private:/data]")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", ".")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert standing_flags("run") == []


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("mounts: [/a:/b]", "Did you mean `mount`?"),
        ("mount: [data:/data]", "starts with / or ~/"),
        ("env: [TOKEN]", "NAME=VALUE"),
        ("memory: lots", "`memory` cannot be"),
        ("cpus: all", "`cpus` cannot be"),
        ("yes: true", "unknown key"),
        ("agent: claude", "`key: value` lines"),
        ("sandbox: {review: true}", "unknown key"),
    ],
)
def test_a_mistake_is_named_with_its_line(config, line, fix):
    config.write_text(f"timeout: 1h\n{line}\n")
    with pytest.raises(EgressError, match=rf"config\.yaml:2: .*{re.escape(fix)}"):
        standing_flags("run")
