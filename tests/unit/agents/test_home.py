import json
from pathlib import Path

import pytest

from egressgate.agents.profile import furnish, name_for
from egressgate.netpolicy.sandbox.homes import Home
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.policy.agents import matches, parse_agent

INSTRUCTIONS = ".claude/CLAUDE.md"


@pytest.fixture
def own(tmp_path, monkeypatch):
    """The user's own instructions."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.delenv("CLAUDE_CONFIG_DIR", raising=False)
    (tmp_path / ".claude").mkdir()
    (tmp_path / INSTRUCTIONS).write_text("Be brief.")
    return tmp_path / INSTRUCTIONS


def start(project=Path("/app"), **files):
    furnish(home := Home("agent"), project, files, INSTRUCTIONS)
    return home


@pytest.mark.parametrize("folder", ["app", "My App (2)", "日本語", "x" * 200, ".subscription-x", "subscription"])
def test_any_project_gives_a_name_that_only_its_subscription_shares_rules_with(folder):
    with_key, signed_in = (name_for("claude", Path("/a", folder), subscription=each) for each in (False, True))
    assert Home(parse_agent(with_key)).name != name_for("claude", Path("/b", folder), subscription=False)
    assert [matches(name, "claude.subscription-*") for name in (with_key, parse_agent(signed_in))] == [False, True]


def test_a_file_is_written_once_with_the_project_as_a_string(own):
    project = Path('/a "b"/${placeholder}')
    home = start(project, state='[${project}, "${placeholder}", "$HOME"]')
    assert json.loads(home.read("state")) == [str(project), "added-by-egressgate", "$HOME"]
    home.write("state", b"the agent's own")
    assert start(state="new").read("state") == b"the agent's own"


def test_the_agents_notes_stay_until_the_user_changes_the_instructions(own):
    start().write(INSTRUCTIONS, b"Be brief. Use tabs.")
    assert start().read(INSTRUCTIONS) == b"Be brief. Use tabs."
    own.write_text("Be kind.")
    assert start().read(INSTRUCTIONS) == b"Be kind."


def test_no_link_in_the_home_is_followed(own, tmp_path):
    (victim := tmp_path / "victim").mkdir()
    (victim / "CLAUDE.md").write_text("untouched")
    start().link(INSTRUCTIONS, victim / "CLAUDE.md")
    home = start()
    assert home.read(INSTRUCTIONS) == b"Be brief."
    (home.folder / ".claude").rename(home.folder / "away")
    home.link(".claude", victim)
    with pytest.raises(SetupError, match="homes remove agent"):
        start()
    assert [(each.name, each.read_text()) for each in victim.iterdir()] == [("CLAUDE.md", "untouched")]


def test_instructions_that_are_kept_in_the_project_cannot_be_led_elsewhere(own, tmp_path):
    (project := tmp_path / "dotfiles").mkdir()
    own.symlink_to(own.rename(project / "CLAUDE.md"))
    assert start(project).read(INSTRUCTIONS) == b"Be brief."
    (tmp_path / "private").write_text("private")
    (project / "CLAUDE.md").unlink()
    (project / "CLAUDE.md").symlink_to(tmp_path / "private")
    assert start(project).read(INSTRUCTIONS) == b"Be brief."
