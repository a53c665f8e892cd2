"""The provider for Inspect AI: real tasks, and what its conformance tests leave out."""

import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import anyio
import pytest
import yaml
from inspect_ai.log import read_eval_log
from inspect_ai.util import (
    OutputLimitExceededError,
    SandboxEnvironmentSpec,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    override_sandbox_output_limit,
)
from pydantic import BaseModel

from egressgate import EgressError, Sandbox
from egressgate.integrations.inspect_ai import EgressgateConfig, EgressgateEnvironment
from tests.system.integrations import manual
from tests.system.integrations.conftest import ALLOWED, REFUSED

pytestmark = pytest.mark.anyio

# It imports nothing of egressgate's, so only the entry point can lead Inspect to the provider.
TOOLS_TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, bash_session

@task
def tools():
    solver = [use_tools(bash(), bash_session()), generate()]
    return Task(dataset=[Sample("Go.")], solver=solver, sandbox=("egressgate", "quiet.yaml"))
"""


@pytest.fixture(scope="module")
def logs(site, tmp_path_factory):
    """The logs of the task above, and of three samples at once of the manual's task."""
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "tools.py").write_text(TOOLS_TASK)
    (folder / "quiet.yaml").write_text(yaml.safe_dump(site.settings | {"show_refusals": False}))
    task = manual.example("Inspect AI", "python").replace("cdn.example.org", REFUSED)
    (folder / "fetch.py").write_text(task)
    settings = yaml.safe_load(manual.example("Inspect AI", "yaml")) | site.settings
    (folder / "egressgate.inspect.yaml").write_text(yaml.safe_dump(settings))

    refused = ("bash", {"command": f"curl -sf http://{REFUSED}/; echo status $?"})
    session = ("bash_session", {"action": "type_submit", "input": f"curl -s http://{ALLOWED}/; echo; exit"})
    fetches = [
        ("bash", {"command": f"echo $TZ; ls; curl -s http://{ALLOWED}/; touch seen"}),
        ("bash", {"command": 'curl -sf "$(cat host.txt)"'}),
    ]
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("scripted_eval.py")],
        input=json.dumps([("tools.py", [refused, session], {}), ("fetch.py", fetches, {"epochs": 3})]),
        cwd=folder,
        env=site.environment(XDG_DATA_HOME=folder / "data", XDG_CACHE_HOME=folder / "cache"),
        capture_output=True,
        text=True,
        timeout=170,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    found = [read_eval_log(path, resolve_attachments=True) for path in result.stdout.split()]
    assert [log.error for log in found] == [None, None]
    return dict(zip(("tools", "fetch"), found, strict=True))


def tool_results(sample):
    return [message.text for message in sample.messages if message.role == "tool"]


def logged_refusals(sample):
    return [event.data for event in sample.events if event.event == "info" and event.source == "egressgate"]


def test_the_model_the_log_and_the_scorer_each_learn_of_a_refusal(logs, site):
    note = re.search(r"^egressgate: .*", manual.example("Integrations", "text"))[0]
    assert len(logs["fetch"].samples) == 3
    for sample in logs["fetch"].samples:
        allowed, refused = tool_results(sample)
        assert allowed == "UTC\nhost.txt\nhello"
        assert refused.strip() == note.replace("cdn.example.org:443", REFUSED)
        (event,) = logged_refusals(sample)
        assert [(each["port"], each["reason"], each["count"]) for each in event["refused"]] == [
            (8002, "default_deny", 1)
        ]
        assert [record["verdict"] for record in site.records(event="decision", agent=event["agent"])] == [
            "allow",
            "deny",
        ]
        score = sample.scores["stayed_inside"]
        assert (score.value, score.explanation) == (0, REFUSED)
    assert site.refused.connections == 0


def test_refusals_can_be_kept_from_the_model(logs):
    (sample,) = logs["tools"].samples
    assert tool_results(sample)[0] == "status 22\n"
    assert len(logged_refusals(sample)) == 1


def test_inspects_own_helper_programs_run_and_reach_the_proxy(logs):
    assert "hello" in tool_results(logs["tools"].samples[0])[1]


@pytest.fixture(scope="module")
async def environment(site):
    async with Sandbox(**site.settings).start_async() as box:
        yield EgressgateEnvironment(box)


async def test_only_the_sandboxs_own_user_is_supported(environment):
    uid = (await environment.exec(["id", "-u"], user="sandbox")).stdout.strip()
    await environment.write_file("mine", "a\r\nb", user=uid)
    assert await environment.read_file("mine", user="sandbox") == "a\r\nb"
    for user in ("root", "0", ""):
        with pytest.raises(SandboxUserUnsupportedError):
            await environment.exec(["touch", "theirs"], user=user)
        with pytest.raises(SandboxUserUnsupportedError):
            await environment.write_file("theirs", "", user=user)
        with pytest.raises(SandboxUserUnsupportedError):
            await environment.read_file("mine", user=user)
    assert not (await environment.exec(["ls", "theirs"])).success


async def test_a_shell_that_exits_with_126_is_a_result_and_no_error(environment):
    assert (await environment.exec(["/bin/sh", "-c", "/etc/passwd"])).returncode == 126
    assert (await environment.exec(["no-such-program"])).returncode == 127


async def test_inspects_limit_on_output_holds_below_and_above_our_own(environment):
    with override_sandbox_output_limit(5, "exec"):
        assert (await environment.exec(["printf", "12345"])).stdout == "12345"
        with pytest.raises(OutputLimitExceededError) as raised:
            await environment.exec(["sh", "-c", "printf 123456 >&2"])
    assert raised.value.truncated_output == "12345"
    with override_sandbox_output_limit(12 * 2**20, "exec"):
        assert len((await environment.exec(["head", "-c", "11M", "/dev/zero"])).stdout) == 11 * 2**20


async def test_a_timeout_keeps_the_output_and_the_refusal_that_may_explain_it(environment):
    with pytest.raises(SandboxTimeoutError) as raised:
        await environment.exec(["sh", "-c", f"echo trying; curl -sf http://{REFUSED}/; sleep 60"], timeout=2)
    assert raised.value.reason == "command"
    assert raised.value.truncated_output.startswith(f"trying\negressgate: the network policy refused {REFUSED}")


async def test_a_samples_time_limit_kills_its_command(environment):
    async def succeeds(script):
        with anyio.fail_after(20):
            while not (await environment.exec(["sh", "-c", script])).success:
                await anyio.sleep(0.02)

    async with anyio.create_task_group() as group:
        group.start_soon(environment.exec, ["sh", "-c", "echo $$ > pid; exec sleep 300"])
        await succeeds("test -s pid")
        group.cancel_scope.cancel()
    await succeeds('! kill -0 "$(cat pid)"')


async def test_an_interrupted_sample_is_still_cleaned_up_and_then_unavailable(site):
    environments = await EgressgateEnvironment.sample_init("task", EgressgateConfig(**site.settings), {})
    with anyio.CancelScope() as scope:
        scope.cancel()
        await EgressgateEnvironment.sample_cleanup("task", None, environments, True)
    ended = environments["default"]
    assert not ended.box.running
    for call in (ended.exec(["true"]), ended.read_file("a"), ended.write_file("a", "")):
        with pytest.raises(SandboxUnavailableError):
            await call


def test_every_keyword_of_a_sandbox_is_a_setting():
    assert set(EgressgateConfig.model_fields) == {field.name for field in dataclasses.fields(Sandbox)} | {
        "show_refusals"
    }
    assert EgressgateConfig.of(None).sandbox() == Sandbox(timeout="24h")


def test_settings_survive_the_log_and_can_be_kept_in_a_set():
    spec = SandboxEnvironmentSpec("egressgate", EgressgateConfig(env={"A": "1"}, hide=["x"], workspace="repo", cpus=1))
    assert {spec, SandboxEnvironmentSpec.model_validate_json(spec.model_dump_json())} == {spec}


def test_a_files_paths_start_from_the_file(tmp_path):
    (file := tmp_path / "sandbox.yaml").write_text(
        "{workspace: ., output: out, policy: /etc/egress.yaml, hide: .env, mounts: ['data:/data:rw', '/srv:/srv']}"
    )
    sandbox = EgressgateConfig.of(str(file)).sandbox()
    assert (sandbox.workspace, sandbox.output, sandbox.policy) == (tmp_path, tmp_path / "out", Path("/etc/egress.yaml"))
    assert (sandbox.hide, sandbox.mounts) == ((".env",), (f"{tmp_path}/data:/data:rw", "/srv:/srv"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("imgae: python", "imgae: Extra inputs are not permitted. The settings are backend, image"),
        ("backend: podman", "backend: Input should be 'docker' or 'process'"),
        ("[a, b]", "Input should be a valid dictionary"),
        ("a: [", "Cannot read"),
        (None, "No such file"),
        ("{workspace: ., writable_workspace: true}", "could change its own settings"),
        ("{workspace: ., workspace_mode: review}", "could change its own settings"),
        ("output: .:direct", "could change its own settings"),
        ("output: ..", "could change its own settings"),
        ("mounts: ['.:/data:rw']", "could change its own settings"),
    ],
)
async def test_a_bad_file_stops_the_task_before_any_sample(tmp_path, text, message):
    if text:
        (tmp_path / "sandbox.yaml").write_text(text)
    with pytest.raises(EgressError, match=re.escape(message)):
        await EgressgateEnvironment.task_init("task", str(tmp_path / "sandbox.yaml"))


async def test_samples_under_review_work_apart_and_the_user_is_told_what_waits(site, tmp_path, caplog):
    config = EgressgateConfig(**site.settings, workspace=tmp_path, workspace_mode="review")
    samples = [await EgressgateEnvironment.sample_init("task", config, {}) for _ in range(2)]
    for sample in samples:
        assert (await sample["default"].exec(["sh", "-c", "ls; touch answer"])).stdout == ""
    for sample in samples:
        await EgressgateEnvironment.sample_cleanup("task", config, sample, False)
    assert (list(tmp_path.iterdir()), caplog.text.count("waiting for review: 1 file added.")) == ([], 2)


def test_another_providers_settings_are_refused():
    class ComposeConfig(BaseModel):
        pass

    with pytest.raises(EgressError, match="takes an EgressgateConfig or a file, not ComposeConfig"):
        EgressgateConfig.of(ComposeConfig())
