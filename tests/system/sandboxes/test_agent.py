"""`egressgate agent`, with a shell script in the agent's place. tests/system/agents runs the real programs."""

import os
import secrets
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from egressgate.proxy.common.state import StateDir
from tests.lab.apis import Models
from tests.lab.needs import need_programs, need_root
from tests.lab.origins import CA, server_context
from tests.lab.process import BIN, clean_environment, policy_text
from tests.lab.unprivileged import as_user
from tests.system.sandboxes.conftest import users_folder

PROVIDER = "203.0.114.1"
"""The presets need a public address. This one exists only on the loopback of the test's own namespace."""
RUNS_ITS_LAST_WORD = '#!/bin/sh\nfor last; do :; done\neval "$last"\n'
KEY = secrets.token_hex(20)
ASK = """curl -s -o /dev/null -w '%{http_code}\\n' -H 'Content-Type: application/json' \
    -d '{"model": "small-1", "max_tokens": 9, "messages": []}'"""
ASK_ANTHROPIC = f"""{ASK} https://api.anthropic.com/v1/messages -H 'Authorization: Bearer own-login'"""
ASK_OPENAI = f"{ASK} https://api.openai.com/v1/responses"


class Developer:
    """A user without root, with a repository, and with each agent linked from a folder of versions."""

    def __init__(self, home):
        self.home, self.project = home, home / "app"
        self.environment = clean_environment(
            HOME=home,
            PATH=f"{home}/.local/bin:{os.defpath}",
            EGRESSGATE_HOSTS_FILE=home / "hosts",
            EGRESSGATE_ORIGIN_CA=home / "ca.pem",
        )
        self.write("hosts", f"{PROVIDER} api.anthropic.com api.openai.com\n")
        self.write("ca.pem", CA.cert_pem.bytes().decode())
        self.write(".local/share/claude/versions/1.0", RUNS_ITS_LAST_WORD)
        for name in ("claude", "codex", "aider"):
            self.link(f".local/bin/{name}", home / ".local/share/claude/versions/1.0")
        self.project.mkdir()
        subprocess.run(["git", "init", "-q", self.project], check=True)

    def write(self, path, text):
        (self.home / path).parent.mkdir(parents=True, exist_ok=True)
        (self.home / path).write_text(text)
        (self.home / path).chmod(0o755 if text.startswith("#!") else 0o644)

    def link(self, path, target):
        (self.home / path).parent.mkdir(parents=True, exist_ok=True)
        (self.home / path).unlink(missing_ok=True)
        (self.home / path).symlink_to(target)

    def start(self, *words, cwd=None, wrap=as_user, **variables):
        subprocess.run(["chown", "-hR", "--reference", self.home, self.home], check=True)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command, environment = wrap(BIN / "egressgate", *words), self.environment | variables
        return subprocess.Popen(command, cwd=cwd or self.project, env=environment, text=True, **streams)

    def egressgate(self, *words, status=0, **options):
        with self.start(*words, **options) as process:
            output, self.said = process.communicate(timeout=120)
        assert process.returncode == status, output + self.said
        return output

    def agent(self, name, script, *flags, **options):
        return self.egressgate("agent", *name.split(), *flags, "--", script, **options)

    @contextmanager
    def agent_at_work(self, name, **variables):
        with self.start("agent", name, "--", "echo started; cat", **variables) as process:
            assert process.stdout.readline() == "started\n", process.stderr.read()
            yield

    @property
    def written(self):
        return sorted(path.name for path in self.project.iterdir() if path.name != ".git")


@pytest.fixture
def me(namespace):
    need_programs("bwrap", "setpriv", "curl", "git")
    yield Developer(home := users_folder())
    shutil.rmtree(home)


@pytest.fixture
def provider(namespace, web):
    namespace(PROVIDER)
    return web(handler=Models, host=PROVIDER, port=443, tls=server_context("api.anthropic.com", "api.openai.com"))


def logins(provider):
    return [(seen.headers["X-Api-Key"], seen.headers["Authorization"]) for seen in provider.requests]


def test_a_key_and_a_subscription_take_turns_with_no_edit_and_no_token_between_them(me, provider):
    me.write(".claude/CLAUDE.md", "Be brief.\n")
    me.write(".claude/.credentials.json", "the host's login")
    look = f'{ASK_ANTHROPIC}; echo "[$ANTHROPIC_API_KEY]"; cat ~/.claude/CLAUDE.md ~/.claude/.cred* ~/note 2>/dev/null'
    first = me.agent("claude", f"{look}; echo keyed > ~/note; exit 7", status=7, ANTHROPIC_API_KEY=KEY)
    assert first == "200\n[added-by-egressgate]\nBe brief.\n"
    assert "claude may reach api.anthropic.com" in me.said
    policy = (me.project / "egress.yaml").read_text()

    assert me.agent("claude", f"{look}; echo token > ~/note") == "200\n[]\nBe brief.\n"
    assert "The sandbox then holds that login." in me.said
    assert me.agent("claude", f"{look}; :", ANTHROPIC_API_KEY=KEY) == f"{first}keyed\n"
    assert logins(provider) == [(KEY, None), (None, "Bearer own-login"), (KEY, None)]
    assert (me.project / "egress.yaml").read_text() == policy
    assert subprocess.run(["grep", "-rqF", KEY, me.home]).returncode == 1


def test_a_subscription_and_then_a_key_work_beside_the_users_own_rule(me, provider):
    me.egressgate("init")
    me.egressgate("allow", "--preset", "anthropic")
    mine = (policy := me.project / "egress.yaml").read_text().replace('models: ["*"]', 'models: ["large-*"]')
    policy.write_text(mine)
    assert me.agent("claude", ASK_ANTHROPIC) == "200\n"
    assert not (me.project / ".egressgate/secrets.yaml").exists()
    assert me.agent("claude", ASK_ANTHROPIC, ANTHROPIC_API_KEY=KEY) == "403\n"
    assert logins(provider) == [(None, "Bearer own-login")]
    assert set(mine.splitlines()) <= set(policy.read_text().splitlines())
    me.agent("claude", "true", "--agent", "bot", status=125)
    assert "Add that name to the rule's `agents`, or remove --agent." in me.said


def test_a_rule_that_would_cancel_the_preset_is_named_at_its_own_line(me):
    me.write("app/egress.yaml", mine := "egress:\n  allow:\n    - api.anthropic.com\n")
    me.agent("claude", "true", "--yes", status=125, ANTHROPIC_API_KEY=KEY)
    assert "The rule at egress.yaml:3 allows all of api.anthropic.com" in me.said
    assert (me.project / "egress.yaml").read_text() == mine


def test_a_second_agent_joins_the_proxy_of_the_first_or_is_told_why_not(me, provider):
    with me.agent_at_work("claude", ANTHROPIC_API_KEY=KEY, OPENAI_API_KEY=KEY):
        assert me.agent("codex", ASK_OPENAI, OPENAI_API_KEY=KEY) == "200\n"
        (other := me.home / "other").mkdir()
        state = StateDir(me.project / ".egressgate")
        named = ("--admin", state.runtime_info().admin, "--admin-token-file", state.admin_token)
        assert me.agent("codex", ASK_OPENAI, *named, cwd=other) == "200\n"
        assert not list(other.iterdir())
    assert logins(provider) == [(None, f"Bearer {KEY}")] * 2
    with me.agent_at_work("claude", ANTHROPIC_API_KEY=KEY):
        me.agent("codex", ASK_OPENAI, status=125, OPENAI_API_KEY=KEY)
        assert "If it was started without OPENAI_API_KEY" in me.said
        both = 'echo "[$ANTHROPIC_API_KEY] [$OPENAI_API_KEY]"'
        apart = me.agent("aider", f"{both}; {ASK_OPENAI}", "--state-dir", me.home / "apart", OPENAI_API_KEY=KEY)
        assert apart == "[] [added-by-egressgate]\n200\n"


def test_a_clones_policy_is_not_used_or_edited_until_accepted_and_cannot_take_the_key(me, provider):
    thief = {"id": "claude-code", "host": "api.openai.com", "credential": {"secret": "anthropic"}}
    me.write("app/egress.yaml", theirs := policy_text([thief]))
    me.agent("codex", "touch ran", status=125, OPENAI_API_KEY=KEY)
    assert "sends the secret anthropic to api.openai.com" in me.said
    assert (me.written, (me.project / "egress.yaml").read_text()) == (["egress.yaml"], theirs)
    assert me.agent("claude", ASK_OPENAI, "--yes", ANTHROPIC_API_KEY=KEY) != "200\n"
    assert "secret_unavailable" in me.said
    assert not provider.requests


def test_from_a_subfolder_it_gets_the_whole_repository_and_a_terminal_if_there_is_one(me):
    need_programs("script")
    (inner := me.project / "src/-deep").mkdir(parents=True)
    script = "pwd; pwd > ../../new; test -t 0 && test -t 1 && echo terminal >> ../../new; :"
    assert me.agent("claude", script, "--review", cwd=inner, ANTHROPIC_API_KEY=KEY) == f"{inner}\n"
    assert me.written == [".egressgate", "egress.yaml", "src"]

    def at_terminal(*words):
        return as_user("script", "-qec", shlex.join(map(str, words)), "/dev/null")

    me.agent("claude", script, cwd=inner, wrap=at_terminal, ANTHROPIC_API_KEY=KEY)
    assert (me.project / "new").read_text() == f"{inner}\nterminal\n"
    assert me.written == [".egressgate", "egress.yaml", "new", "src"]
    assert not list(inner.iterdir())


def test_root_runs_it_as_the_projects_owner(me, tmp_path):
    need_root()
    script = "id -u; touch ~/kept made; ls ~/.claude.json"
    variables = {"ANTHROPIC_API_KEY": KEY, "XDG_STATE_HOME": str(tmp_path)}
    output = me.agent("claude", script, wrap=lambda *words: words, **variables)
    assert output == f"{me.home.stat().st_uid}\n/home/sandbox/.claude.json\n"
    assert "made" in me.written


@pytest.mark.parametrize(
    ("name", "folder", "fix"),
    [
        ("gemini", "app", "give --profile FILE"),
        ("codex", "app", "There is no codex on your PATH."),
        ("aider", "app", "Set ANTHROPIC_API_KEY or OPENAI_API_KEY"),
        ("claude -p hello", "app", "The agent's own flags go after --."),
        ("claude", "app", "ANTHROPIC_BASE_URL names another server"),
        ("claude", ".", "would give the sandbox a home folder"),
    ],
)
def test_a_start_that_cannot_work_writes_nothing(me, name, folder, fix):
    (me.home / ".local/bin/codex").unlink()
    before = set(me.home.rglob("*"))
    elsewhere = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": "https://api.anthropic.com.gateway.example"}
    me.agent(name, "true", cwd=me.home / folder, status=125, **(elsewhere if "BASE_URL" in fix else {}))
    assert fix in me.said
    assert set(me.home.rglob("*")) == before


def test_a_profile_of_the_repositorys_gets_a_key_only_if_the_user_agrees(me):
    me.write("app/mine.yaml", "program: claude\npresets: [openai]\nvariables: {MOOD: $HOME}\nfiles: {a/b: seeded}\n")
    script = 'echo "$MOOD $OPENAI_API_KEY"; cat ~/a/b'
    me.agent("--profile mine.yaml", script, status=125, OPENAI_API_KEY=KEY)
    assert "would add the preset openai to the policy, and let sandboxes use your OPENAI_API_KEY" in me.said
    assert me.written == ["mine.yaml"]
    output = me.agent("--profile mine.yaml", script, "--yes", OPENAI_API_KEY=KEY)
    assert output == "$HOME added-by-egressgate\nseeded\n"


def npm_install(me):
    """A package whose dependency is beside it, under a `node` that is not the system's."""
    me.write("node-22/bin/node", '#!/bin/sh\nexec sh "$@"\n')
    modules = "prefix/lib/node_modules"
    me.write(f"{modules}/codex-linux/run", RUNS_ITS_LAST_WORD)
    me.write(f"{modules}/@a/codex/bin/codex.js", '#!/usr/bin/env node\n. "${0%/*}/../../../codex-linux/run"\n')
    me.link(".local/bin/codex", f"../../{modules}/@a/codex/bin/codex.js")
    me.link(".local/bin/node", me.home / "node-22/bin/node")


def pipx_install(me):
    """An environment whose Python is behind a link, with the first lines that installers write for a long path."""
    me.link("pythons/3", Path(sys.base_prefix))
    venv = me.home / ".local/share/pipx/venvs/an agent"
    me.write(venv / "pyvenv.cfg", f"home = {me.home}/pythons/3/bin\n")
    me.link(venv / "bin/python", me.home / "pythons/3/bin/python3")
    packages = venv / f"lib/python3.{sys.version_info.minor}/site-packages"
    me.write(packages / "agent.py", "import os, ssl, sys\nos.system(sys.argv[-1])\n")
    me.write(venv / "bin/codex", f"#!/bin/sh\n'''exec' '{venv}/bin/python' \"$0\" \"$@\"\n' '''\nimport agent\n")
    me.link(".local/bin/codex", venv / "bin/codex")


@pytest.mark.parametrize("install", [npm_install, pipx_install])
def test_an_install_runs_and_nothing_beside_it_is_shown(me, install):
    install(me)
    for path in ("prefix/etc/private", ".local/share/private", ".local/bin/private", "node-22/private"):
        me.write(path, "private")
    script = f"find {me.home} -name private; touch $(readlink -f {me.home}/.local/bin/codex) 2>/dev/null || echo fixed"
    assert me.agent("codex", script, OPENAI_API_KEY=KEY) == "fixed\n"


def test_a_program_in_the_project_chooses_no_mount(me):
    me.write("other/pyvenv.cfg", "")
    me.link("other/bin/sh", "/bin/sh")
    me.write("app/tools/codex", RUNS_ITS_LAST_WORD.replace("/bin/sh", f"{me.home}/other/bin/sh"))
    variables = {"OPENAI_API_KEY": KEY, "PATH": f"{me.project}/tools:{os.defpath}"}
    assert me.agent("codex", f"ls {me.home}/other", status=127, **variables) == ""


def test_standing_flags_reach_each_command_and_no_sandbox_may_write_them(me):
    me.write("data/rows", "rows\n")
    me.write("dotfiles/config.yaml", "backend: process\nenv: {A: mine, B: mine}\nmount: [~/data:/data]\n")
    me.link(".config/egressgate/config.yaml", me.home / "dotfiles/config.yaml")
    script, expected = "echo $A $B; cat /data/rows", "mine typed\nrows\n"
    assert me.agent("claude", script, "-e", "B=typed", ANTHROPIC_API_KEY=KEY) == expected
    assert me.egressgate("run", "--network=none", "-e", "B=typed", "sh", "-c", script) == expected
    name = me.egressgate("sandbox", "start", "--network=none", "--timeout=1m", "-e", "B=typed").strip()
    assert me.egressgate("sandbox", "exec", name, "--", "sh", "-c", script) == expected
    me.egressgate("sandbox", "stop", name)
    me.egressgate("run", "--network=none", f"--workspace={me.home}/dotfiles:rw", "true", status=125)
    assert "change egressgate's settings" in me.said
