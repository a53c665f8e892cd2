"""With no key, each program signs in by itself at a mock of its maker's sign-in, and stays signed in."""

import re

import requests

from tests.system.agents.conftest import each_of
from tests.system.agents.programs import CLAUDE, CODEX


def sign_in_to_claude(screen):
    screen.answer("Choose the text style")
    screen.answer("Select login method")
    screen.expect("Paste code here")
    screen.press("\x1b[200~the-code#the-state\x1b[201~")
    screen.answer("Paste code here")
    screen.answer("Login successful")
    screen.answer("Security notes")


def sign_in_to_codex(screen):
    screen.answer("Sign in with Device Code", "2")
    screen.answer("Signed in with your ChatGPT account")


SIGN_IN = {CLAUDE: sign_in_to_claude, CODEX: sign_in_to_codex}
SIGN_OUT = {CLAUDE: ("auth", "logout"), CODEX: ("logout",)}
OFF_LIMITS = {
    CLAUDE: ("api.anthropic.com", "/api/oauth/claude_cli/create_api_key"),
    CODEX: ("chatgpt.com", "/backend-api/wham/tasks"),
}
HOSTS_LOGINS = {
    "../.claude/.credentials.json": '{"claudeAiOauth": {"accessToken": "the-login-of-the-host"}}',
    "../.codex/auth.json": '{"OPENAI_API_KEY": "the-login-of-the-host"}',
}


@each_of(CLAUDE, CODEX)
def test_it_signs_in_refreshes_its_token_and_signs_out(desk, program):
    provider, model = getattr(desk.internet, program.provider), desk.model
    desk.put(HOSTS_LOGINS)
    # The rules for a key are there first, as in a project where someone else uses one.
    desk.egressgate("init")
    desk.egressgate("allow", "--preset", program.provider)

    screen = desk.terminal("agent", program.name)
    SIGN_IN[program](screen)
    program.start(screen)
    model.script += ["Here I am."]
    program.converse(screen, "Say something", "Here I am")
    program.quit(screen)
    assert "The sandbox then holds that login" in screen.ended()
    assert desk.refusals() == []
    first, renewed = provider.grants
    assert (renewed.asked["grant_type"], renewed.asked["refresh_token"]) == ("refresh_token", first.refresh)

    host, path = OFF_LIMITS[program]
    model.script += program.turn(program.shell(f"curl -s -X POST https://{host}{path}"), "I could not.")
    assert "I could not." in desk.headless(program, "Reach further", resume=True)
    assert "Here I am." in model.last_turn()
    assert (desk.refusals(), provider.sent_to(path)) == ([(host, "request_not_allowed")], [])

    calls = [*provider.sent_to("/messages"), *provider.sent_to("/responses")]
    assert {(seen.headers["Authorization"], seen.headers["X-Api-Key"]) for seen in calls} == {
        (f"Bearer {renewed.access}", None)
    }
    (login,) = desk.files_with(renewed.refresh)
    assert login.is_relative_to(".local/state/egressgate")
    assert len(desk.files_with("the-login-of-the-host")) == len(HOSTS_LOGINS)

    desk.egressgate("agent", program.name, "--", *SIGN_OUT[program])
    assert renewed.refresh in provider.sent_to("/revoke")[0].body
    assert desk.files_with(renewed.refresh) == []


def test_codex_signs_in_with_a_browser_if_its_port_is_published(desk):
    screen = desk.terminal("agent", "codex", "--publish", "1455:1455", "--", "login")
    screen.expect("On a remote or headless machine")
    state = re.search(r"&state=([\w-]+)", screen.text.replace("\n", ""))[1]

    with requests.Session() as browser:
        browser.trust_env = False
        browser.get("http://127.0.0.1:1455/auth/callback", params={"code": "code-1", "state": state}, timeout=60)

    assert "Successfully logged in" in screen.ended()
    assert (len(desk.files_with(desk.internet.openai.grants[0].refresh)), desk.refusals()) == (1, [])
