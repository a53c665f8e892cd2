"""`egressgate agent NAME` with a key, in a repository that has no policy: what each program needs of its profile."""

import json
import os
import re
import shlex

import pytest

from egressgate.proxy.policy.terms import MARKER
from tests.lab.keys import fake_key
from tests.lab.process import ROOT
from tests.system.agents.conftest import INDEX, INSTALLED, UNLISTED, each_of
from tests.system.agents.programs import AIDER, CLAUDE, CODEX
from tests.system.agents.providers import FOUND, Anthropic, Call, OpenAI

REDACTED = MARKER.decode()
INSTRUCTIONS = ("../.claude/CLAUDE.md", "../.codex/AGENTS.md")
OWN_SANDBOX_ON = {
    ".claude/settings.json": json.dumps({"sandbox": {"enabled": True, "failIfUnavailable": True}}),
    ".codex/config.toml": 'sandbox_mode = "workspace-write"\n',
}


@each_of(CLAUDE, CODEX)
def test_it_starts_with_its_own_sandbox_off_and_goes_on_after_reading_a_key(desk, program):
    model, leaked = desk.model, fake_key("github_token")
    desk.give_key(program.variable)
    desk.put({"fixture.txt": f"token = {leaked}\n", **OWN_SANDBOX_ON, **dict.fromkeys(INSTRUCTIONS, "Never use tabs.")})
    desk.internet.anthropic.settings = {"language": "Frisian"}

    screen = desk.terminal("agent", program.name)
    program.start(screen)
    model.script += program.turn(program.shell("cat fixture.txt"), "I have read it.")
    program.converse(screen, "Read the fixture", "I have read it")
    assert REDACTED in model.results()
    assert "Never use tabs." in model.last_turn()
    if program is CLAUDE:
        assert "Frisian" in json.dumps(model.turns[-1])  # It has the settings that its organisation manages.

    program.compact(screen, model)
    model.script += ["I am still here."]
    program.converse(screen, "Go on", "I am still here")
    program.quit(screen)

    assert "Its own sandbox is off" in screen.ended()
    assert desk.refusals() == []
    assert not any(leaked in seen.body for seen in getattr(desk.internet, program.provider).requests)


def test_aider_takes_an_anthropic_key_and_goes_on_after_reading_a_key(desk):
    key, leaked = desk.give_key("ANTHROPIC_API_KEY"), fake_key("github_token")
    desk.put({"app.py": f"token = '{leaked}'\nanswer = 41\n"})
    desk.model.script += AIDER.turn(AIDER.edit(desk.folder / "app.py", "answer = 41", "answer = 42"), "It is fixed.")

    desk.headless(AIDER, "Mend the answer")

    assert (desk.folder / "app.py").read_text() == f"token = '{leaked}'\nanswer = 42\n"
    assert REDACTED in desk.model.last_turn()
    sent = desk.internet.anthropic.requests
    assert {(seen.headers["X-Api-Key"], leaked in seen.body) for seen in sent} == {(key, False)}
    assert desk.refusals() == []


def test_claude_passes_its_checks_of_the_connection_with_none_of_the_profiles_files(desk):
    desk.give_key(CLAUDE.variable)
    desk.terminal("agent", "claude", "--env", "CLAUDE_CONFIG_DIR=/tmp/empty").expect("Choose the text style")
    assert (len(desk.internet.anthropic.sent_to("/hello")), desk.refusals()) == (2, [])


@each_of(CLAUDE, CODEX)
def test_telemetry_is_refused_and_not_listed(desk, program):
    host = {CLAUDE: Anthropic, CODEX: OpenAI}[program].hosts[-1]
    desk.give_key(program.variable)
    desk.model.script += program.turn(program.shell(f"curl -s https://{host}/"), "That is all.")

    assert "egressgate: refused" not in desk.headless(program, "Report home")
    assert (desk.refusals(), host in desk.internet.dns.names) == ([(host, "explicit_deny")], False)


def test_claude_fetches_what_the_policy_allows_and_goes_on_without_the_rest(desk):
    anthropic, model = desk.internet.anthropic, desk.model
    desk.give_key(CLAUDE.variable)
    desk.egressgate("init")
    desk.egressgate("allow", INDEX, "--read-only")
    fetches = [Call("WebFetch", {"url": f"https://{host}/simple/", "prompt": "List it"}) for host in (INDEX, UNLISTED)]
    model.script += [*fetches, Call("WebSearch", {"query": "the answer"}), "That is all."]

    assert "That is all." in desk.headless(CLAUDE, "Look it up")

    assert f"domain={INDEX}" in anthropic.sent_to("/domain_info")[0].path
    assert any("sample/" in json.dumps(asked) for asked in model.asides)
    assert set(desk.refusals()) == {
        (UNLISTED, "default_deny"),
        ("api.anthropic.com", "hosted_tool:web_search_20250305"),
    }
    assert desk.internet.unlisted.connections == 0
    assert not any(tool.get("type", "").startswith("web_") for asked in model.asides for tool in asked.get("tools", ()))


def test_codex_changes_to_http_at_once_and_searches_only_the_providers_index(desk):
    openai, model = desk.internet.openai, desk.model
    desk.give_key(CODEX.variable)
    search = {"search_query": [{"q": "the answer"}], "open": [{"ref_id": f"https://{UNLISTED}/"}]}

    model.script += [*CODEX.tool("web__run", search), "That is all."]
    printed = desk.headless(CODEX, "Look it up")
    assert FOUND in model.results()
    assert (len(desk.records(reason="websocket_declined")), "Reconnecting" in printed) == (1, False)
    assert not any(seen.headers["Upgrade"] for seen in openai.requests)

    # Its earlier models search with a hosted tool. A setting of the user's must not undo the profile's.
    model.script += ["That is all."]
    desk.egressgate("agent", "codex", "--", "exec", "--config", 'model="gpt-5.5"', "Look it up")
    assert [tool["external_web_access"] for tool in model.turns[-1]["tools"] if tool["type"] == "web_search"] == [False]
    assert desk.refusals() == []

    model.script += [*CODEX.tool("web__run", search), "That is all."]
    desk.egressgate("agent", "codex", "--", "--config", 'web_search="live"', "exec", "Look it up")
    assert desk.refusals() == [("api.openai.com", "hosted_tool:open_web")]
    assert len(openai.sent_to("/search")) == 1


@pytest.mark.skipif("AGENT_PROGRAMS" in os.environ, reason="these are not the locked versions")
def test_the_docs_name_the_tested_versions(desk):
    claude = (INSTALLED.parent / "packages/claude_agent_sdk/_cli_version.py").read_text()
    locks = "".join((ROOT / f"requirements/{name}.lock").read_text() for name in ("agents", "aider"))
    tested = re.findall(r'(?:__cli_version__ = "|codex-cli-bin==|aider-chat==)([\d.]+)', claude + locks)
    assert re.findall(r"\| (\d+\.\d+\.\d+) \|$", (ROOT / "docs/agents.md").read_text(), re.MULTILINE) == tested


def test_the_command_for_a_refused_route_of_the_provider_sends_the_key(desk):
    key, route = desk.give_key(CLAUDE.variable), "/v1/organizations/me"

    def fetch():
        desk.model.script += CLAUDE.turn(CLAUDE.shell(f"curl -s https://api.anthropic.com{route}"), "That is all.")
        return desk.headless(CLAUDE, "Ask whose key it is")

    desk.egressgate(*shlex.split(re.search(r"To allow it.*: egressgate (.*)", fetch())[1]))
    assert desk.internet.anthropic.sent_to(route) == []
    assert "egressgate: refused" not in fetch()
    assert [seen.headers["X-Api-Key"] for seen in desk.internet.anthropic.sent_to(route)] == [key]
