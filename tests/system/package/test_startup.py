"""Commands and the API load only what they use, and lose nothing by it."""

import re
import shutil
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

import egressgate
from egressgate.cli import GROUPS, app
from tests.lab import process
from tests.lab.process import ROOT, clean_environment

HEAVY = {"docker", "requests", "mitmproxy", "starlette", "cryptography", "pydantic"}


@pytest.mark.parametrize(
    ("words", "unused"),
    [
        ("explain api.openai.com", HEAVY | {"rich"}),
        ("check", HEAVY | {"rich"}),
        ("diff egress.yaml egress.yaml", HEAVY),
    ],
    ids=["explain", "check", "diff"],
)
def test_offline_commands_leave_heavy_libraries_alone(tmp_path, words, unused):
    shutil.copy(ROOT / "egress.yaml", tmp_path)
    command = [sys.executable, "-X", "importtime", "-m", "egressgate", *words.split()]
    result = subprocess.run(command, cwd=tmp_path, env=clean_environment(), capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert imported & unused == set()


def test_help_describes_the_first_commands_and_names_the_others():
    output = CliRunner().invoke(app, ["--help"], env={"COLUMNS": "200"}).output
    first, *others = GROUPS.values()
    assert re.findall(r"^│ ([a-z][a-z-]+)", output, re.MULTILINE) == list(first)
    assert [group for group in others if ", ".join(group) not in output] == []


def test_no_help_gives_a_flag_a_type():
    """Typer 0.29 prints <bool> after each flag, which is why the dependency stops short of it."""

    def helps(command, words):
        yield words, CliRunner().invoke(app, [*words, "--help"], env={"COLUMNS": "200"}).output
        for name in getattr(command, "commands", ()):
            yield from helps(command.commands[name], (*words, name))

    found = dict(helps(typer.main.get_command(app), ()))
    assert {("serve",), ("audit", "tail")} < found.keys()
    assert [words for words, text in found.items() if "Usage:" not in text or "<bool" in text.lower()] == []


def test_a_misspelt_command_gets_a_suggestion():
    result = CliRunner().invoke(app, ["explian"])
    assert (result.exit_code, "'explain'" in result.output) == (2, True)


def test_colour_can_still_be_forced_into_a_pipe():
    assert "\x1b[" in process.egressgate("explain", "a.test", cwd=ROOT, FORCE_COLOR=1, TERM="xterm").stdout


def test_the_whole_api_is_there():
    assert [getattr(egressgate, name).__name__ for name in egressgate.__all__] == egressgate.__all__
    assert set(egressgate.__all__) <= set(dir(egressgate))
    assert not hasattr(egressgate, "Sandpit")
