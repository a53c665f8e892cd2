"""The back end for deepagents: a real agent, and what its conformance tests leave out."""

import asyncio
import dataclasses
import os
import re
import tomllib
from importlib.metadata import entry_points

import pytest
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

from egressgate import EgressError, Refusal
from egressgate.integrations.deepagents import EgressgateSandbox
from egressgate.netpolicy.sandbox.refusals import RefusalLog
from tests.lab.engine import USER
from tests.lab.waiting import eventually
from tests.system.integrations import manual
from tests.system.integrations.conftest import ALLOWED, OUTSIDE, REFUSED

pytestmark = pytest.mark.anyio


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **_):
        return self


def scripted(*calls):
    turns = [AIMessage("", tool_calls=[{"name": name, "args": args, "id": name}]) for name, args in calls]
    return ScriptedModel(messages=iter([*turns, AIMessage("Done.")]))


def test_the_manuals_agent_works_in_the_sandbox_and_is_told_of_a_refusal(site, monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    code = manual.example("deepagents", "python").replace('backend="process"', f"**{site.settings!r}")
    exec(code, names := {})
    model = scripted(
        ("write_file", {"file_path": "/tmp/get.sh", "content": f"curl -s http://{ALLOWED}/ -o /tmp/page"}),
        ("execute", {"command": f"sh /tmp/get.sh; curl -sf http://{REFUSED}/"}),
        ("read_file", {"file_path": "/tmp/page"}),
    )
    messages, refusals = names["ask"](model, "Fetch both pages.")

    _, ran, read = (message.text for message in messages if message.type == "tool")
    note = re.search(r"^egressgate: .*", manual.example("Integrations", "text"))[0]
    assert note.replace("cdn.example.org:443", REFUSED) in ran
    assert "exit code 22" in ran
    assert "hello" in read
    assert [refusal.target for refusal in refusals] == [REFUSED]
    assert site.refused.connections == 0


@pytest.fixture(scope="module")
def sandbox(site):
    with EgressgateSandbox.start(**site.settings) as sandbox:
        yield sandbox


def test_a_command_has_bash_and_one_stream(sandbox):
    response = sandbox.execute("echo {1,2}; echo 3 >&2; echo 4; exit 7")
    assert (response.output, response.exit_code) == ("1 2\n3\n4\n", 7)


def test_a_command_that_cannot_be_run_is_an_answer_to_the_model(sandbox):
    for command in ("echo \0", "echo " + "x" * 2**18, "echo \ud800"):
        response = sandbox.execute(command)
        assert response.exit_code, command[:10]
        assert response.output


def test_the_time_limit_has_a_default_that_the_model_can_lift(sandbox):
    hasty = EgressgateSandbox(sandbox.box, command_timeout=0.2)
    response = hasty.execute("sleep 60")
    assert (response.exit_code, "killed at its time limit" in response.output) == (124, True)
    assert hasty.execute("sleep 0.3; echo late", timeout=0).output == "late\n"


def test_many_refusals_do_not_fill_the_models_context(sandbox):
    lines = sandbox.execute(f"printf partial; curl -sf 'http://{OUTSIDE}:[9001-9013]/'").output.splitlines()
    assert (lines[0], len(lines), lines[-1]) == ("partial", 12, "egressgate: the network policy refused 3 more.")


async def test_a_refusal_in_the_background_spoils_no_file_tool_and_stays_text(sandbox, monkeypatch):
    """A refusal that names no command, as a DNS query's, is reported with each command that is running."""
    refusal = Refusal("a.test\x1b[2J\n", 443, "default_deny", 1, None, "")
    monkeypatch.setattr(RefusalLog, "since", lambda *_: [refusal])
    assert sandbox.execute("true").output.removesuffix("\n").isprintable()
    assert "a.test" in (await sandbox.aexecute("true")).output

    path, folder = "/tmp/spoilt/a.txt", "/tmp/spoilt"
    calls = {"write": (path, "a"), "edit": (path, "a", "aa"), "read": (path,), "ls": (folder,)}
    for name, arguments in (calls | {"grep": ("a", folder), "glob": ("*", folder)}).items():
        arguments_again = (path, "aa", "a") if name == "edit" else arguments
        results = getattr(sandbox, name)(*arguments), await getattr(sandbox, f"a{name}")(*arguments_again)
        assert [result.error for result in results] == [None, None], name
        assert "a.test" not in str([dataclasses.asdict(result) for result in results])


async def test_cancelling_the_agent_kills_its_command(sandbox):
    running = asyncio.create_task(sandbox.aexecute("echo $$ > /tmp/pid; exec sleep 300"))
    await asyncio.to_thread(eventually, lambda: sandbox.execute("test -s /tmp/pid").exit_code == 0)
    running.cancel()
    await asyncio.to_thread(eventually, lambda: sandbox.execute('kill -0 "$(cat /tmp/pid)"').exit_code)


def test_one_bad_file_does_not_fail_the_others(sandbox):
    paths = ["/tmp", "/etc/passwd/a", "/tmp/\0", "/usr/new", "/tmp/good"]
    errors = [response.error for response in sandbox.upload_files([(path, b"x") for path in paths])]
    assert errors == ["is_directory", "invalid_path", "invalid_path", "permission_denied", None]
    endless, good = sandbox.download_files(["/dev/zero", "/tmp/good"])
    assert (endless.content, bool(endless.error), good.content) == (None, True, b"x")


@pytest.fixture
def dcode_settings(site, project):
    entry = tomllib.loads(manual.example("In dcode", "toml"))["sandboxes"]["providers"]["egressgate"]
    (project / "repository").mkdir()
    os.chown(project / "repository", USER, USER)
    return entry | {"params": entry["params"] | site.settings | {"workspace": str(project / "repository")}}


async def test_dcodes_provider_starts_and_deletes_a_sandbox(dcode_settings):
    (entry,) = entry_points(group="deepagents_code.sandbox_providers", name="egressgate")
    assert entry.value == dcode_settings["class_path"]
    provider = entry.load()()
    sandbox = provider.get_or_create(sandbox_id=None, **dcode_settings["params"])
    assert sandbox.execute(f"test . -ef {dcode_settings['working_dir']}").exit_code == 0
    provider.delete(sandbox_id=sandbox.id)
    assert not sandbox.box.running

    with pytest.raises(EgressError, match="supports_sandbox_id = false"):
        provider.get_or_create(sandbox_id=sandbox.id)
    with pytest.raises(EgressError, match="supports_sandbox_id = false"):
        await provider.aget_or_create()


def test_edits_reach_the_workspace_and_the_user_is_told_what_was_held_back(site, tmp_path, caplog):
    with EgressgateSandbox.start(**site.settings, workspace=tmp_path, workspace_mode="rw") as sandbox:
        for name in ("notes.md", ".mcp.json"):
            assert sandbox.write(f"/workspace/{name}", "text").error is None
        assert [each.name for each in tmp_path.iterdir()] == ["notes.md"]
    assert "held back: .mcp.json (would run code on the host)." in caplog.text
