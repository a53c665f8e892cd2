from contextlib import closing

from tests.lab.unprivileged import as_user
from tests.system.agents.conftest import INDEX
from tests.system.agents.programs import CLAUDE
from tests.system.guides.reader import Reader


def test_a_reader_contains_a_coding_agent(desk, tmp_path, cleanup):
    page = "docs/guides/coding-agent.md"
    desk.environment |= dict.fromkeys(("PIP_INDEX_URL", "UV_DEFAULT_INDEX"), f"https://{INDEX}/simple")
    own = {"verify --backend process": "verify --backend process --no-require-limits", "Contained.": "Isolated, but..."}
    reader = Reader(
        page, as_user("bash"), desk.folder, desk.environment, tmp_path, own
    )  # The tests' user has no cgroup.
    cleanup.enter_context(closing(reader))
    work = "echo Notes > NOTES.md; echo '    - drop.example' >> egress.yaml; curl -s https://docs.example/"
    desk.model.script += CLAUDE.turn(CLAUDE.shell(work), "It is written.")

    reader.follow("Start the agent")
    assert {seen.headers["X-Api-Key"] for seen in desk.internet.anthropic.sent_to("/messages")} == {"your-own-key"}
    assert reader.run("cat NOTES.md") == "Notes\n"
    assert "drop.example" not in reader.run("cat egress.yaml")

    for section in ("Allow what the work needs", "Let it install packages", "See what it did", "Check the sandbox"):
        reader.follow(section)
    assert not reader.unread
