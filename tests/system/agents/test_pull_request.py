"""A day's work by each real program: from an edit to a pull request, and then two things that it may not do."""

import pytest

from egressgate.proxy.policy.terms import PLACEHOLDER
from tests.lab.repositories import git
from tests.system.agents.conftest import INDEX, UNLISTED, Desk, each_of
from tests.system.agents.programs import PROGRAMS
from tests.system.agents.providers import INPUT, OUTPUT
from tests.system.agents.screen import ENTER

WORK = (
    "uv venv --quiet && uv pip install --quiet sample",
    ".venv/bin/python -m test_app",
    "git switch -c agent/fix && { git diff --quiet || git commit -qam 'Fix the answer'; }",  # Aider commits by itself.
    "git push -u origin agent/fix",
    "gh pr create --title 'Fix the answer' --body 'The test passes.'",
    "cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline 2>/dev/null > processes; true",
)
TOO_MUCH = ("git push origin HEAD:main", f"curl -sS https://{UNLISTED}/")


def interactive(desk, program, prompt, resume=False):
    screen = desk.terminal("agent", program.name, "--", *program.unattended, *program.resume * resume)
    program.start(screen, is_first=not resume)
    program.converse(screen, prompt, "I could not" if resume else "It is fixed")
    program.quit(screen)
    if resume:
        screen.expect(rf"Allow {UNLISTED}:443 .*\[N\]o:")
        screen.press(ENTER)
    return screen.ended()


@each_of(*PROGRAMS)
@pytest.mark.parametrize("run", [Desk.headless, interactive])
def test_it_opens_a_pull_request_and_resumes_and_is_refused_the_rest(desk, program, run):
    internet, model = desk.internet, desk.model
    key, token = desk.give_key(program.variable), desk.give_key("GH_TOKEN")
    desk.egressgate("init")
    desk.egressgate("allow", "--preset", "github-pr", "acme/app")
    desk.egressgate("allow", INDEX, "--read-only")
    desk.put({".egressgate/secrets.yaml": "secrets:\n  github: {env: GH_TOKEN}\n"})
    first_commit = git(desk.remote, "rev-parse", "main")

    steps = program.edit(desk.folder / "app.py", "answer = 41", "answer = 42")
    model.script += program.turn([*steps, *(step for each in WORK for step in program.shell(each))], "It is fixed.")
    printed = run(desk, program, "Mend the answer")

    said = printed + model.results()
    assert [text for text in ("1 test passed", "github.com/acme/app/pull/2") if text not in said] == [], said
    assert git(desk.remote, "show", "agent/fix:app.py") == (desk.folder / "app.py").read_text() == "answer = 42\n"
    assert git(desk.folder, "rev-parse", "agent/fix") == git(desk.remote, "rev-parse", "agent/fix")
    assert [(name, asked["headRefName"]) for name, asked in internet.github.mutations] == [
        ("createPullRequest", "agent/fix")
    ]
    assert (desk.refusals(), "egressgate: refused" in printed) == ([], False)
    assert f"used {(len(model.turns) + len(model.asides)) * (INPUT + OUTPUT):,} model tokens" in printed

    calls = [seen for seen in getattr(internet, program.provider).requests if seen.method == "POST"]
    assert {seen.headers["X-Api-Key"] or seen.headers["Authorization"].removeprefix("Bearer ") for seen in calls} == {
        key
    }
    assert f"{program.variable}={PLACEHOLDER}" in (desk.folder / "processes").read_text()
    assert desk.files_with(key) == desk.files_with(token) == []

    model.script += program.turn([step for each in TOO_MUCH for step in program.shell(each)], "I could not.")
    printed = run(desk, program, "Now release it", resume=True)

    assert all(text in model.last_turn() for text in ("Mend the answer", "It is fixed.", "Now release it"))
    said = printed + model.results()
    assert [text for text in ("[remote rejected]", "response 403") if text not in said] == [], said
    assert desk.refusals() == [("github.com", "push:refs/heads/main"), (UNLISTED, "default_deny")]
    assert f"egressgate allow {UNLISTED}" in printed
    assert git(desk.remote, "rev-parse", "main") == first_commit
    assert (internet.unlisted.connections, UNLISTED in internet.dns.names) == (0, False)
