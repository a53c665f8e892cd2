"""Commands and the API load only what they use, and lose nothing by it."""

import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import egressgate
from egressgate.cli import COMMANDS, app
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


def test_help_lists_every_command_in_order():
    result = CliRunner().invoke(app, ["--help"], env={"COLUMNS": "200"})
    rows = [line.split()[1] for line in result.output.partition("Commands")[2].splitlines() if len(line.split()) > 3]
    assert [row for row in rows if row in COMMANDS] == list(COMMANDS)


def test_a_misspelt_command_gets_a_suggestion():
    result = CliRunner().invoke(app, ["explian"])
    assert (result.exit_code, "'explain'" in result.output) == (2, True)


def test_colour_can_still_be_forced_into_a_pipe():
    assert "\x1b[" in process.egressgate("explain", "a.test", cwd=ROOT, FORCE_COLOR=1, TERM="xterm").stdout


def test_the_whole_api_is_there():
    assert [getattr(egressgate, name).__name__ for name in egressgate.__all__] == egressgate.__all__
    assert set(egressgate.__all__) <= set(dir(egressgate))
    assert not hasattr(egressgate, "Sandpit")
