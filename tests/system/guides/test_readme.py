import shutil
import sys
import sysconfig
from contextlib import closing

import pytest

from tests.lab import image
from tests.lab.needs import need_programs
from tests.lab.process import ROOT
from tests.lab.unprivileged import as_user
from tests.lab.waiting import eventually, listens
from tests.system.agents.programs import CLAUDE
from tests.system.agents.screen import Screen
from tests.system.guides.reader import code_blocks
from tests.system.package.installing import commit_tracked_files, succeed


@pytest.fixture(scope="module")
def offline_uv():
    """uv's settings for a machine whose only index is the locked wheels. They are fetched before the network goes."""
    settings = {"UV_OFFLINE": "1", "UV_FIND_LINKS": image.wheels(), "UV_PYTHON": sys.executable}
    return settings | {"UV_NO_BUILD_ISOLATION": "1", "PYTHONPATH": sysconfig.get_path("purelib")}  # For hatchling.


def test_the_first_screen_installs_egressgate_and_runs_claude_code(offline_uv, desk, cleanup):
    blocks = code_blocks((ROOT / "README.md").read_text())
    ((_, install),), ((_, start),) = blocks["Install"], blocks["Run a coding agent"]
    clone = commit_tracked_files(desk.home / "clone")
    desk.put({})
    succeed(*as_user("bash", "-ec", install), cwd=clone, **desk.environment | offline_uv)
    shutil.rmtree(clone)
    key = desk.give_key("ANTHROPIC_API_KEY")

    screen = cleanup.enter_context(closing(Screen(as_user("bash", "-ec", start), desk.folder, desk.environment)))
    CLAUDE.start(screen)
    desk.model.script += CLAUDE.turn(CLAUDE.shell("cat app.py"), "The answer is wrong.")
    CLAUDE.converse(screen, "Read the code", "The answer is wrong")
    CLAUDE.quit(screen)

    assert "claude may reach api.anthropic.com" in screen.ended()
    assert "answer = 41" in desk.model.last_turn()
    assert {seen.headers["X-Api-Key"] for seen in desk.internet.anthropic.sent_to("/messages")} == {key}
    assert (desk.refusals(), desk.files_with(key)) == ([], [])


def test_a_command_is_contained(read):
    need_programs("bwrap")
    read("README.md").follow("Contain a command")


def test_the_proxy_alone_refuses_and_then_allows(read):
    reader = read("README.md")
    reader.run(f"mkdir docs; cp {ROOT}/egress.yaml .; egressgate serve >/dev/null 2>&1 &")
    eventually((reader.folder / ".egressgate/proxy.json").exists, 60)
    reader.follow("Run only the proxy", ready={"http.server": lambda: listens(8000)}, repeat=["curl"])
