"""An ordinary user with a repository and an installed agent, on a machine whose whole internet is our mocks."""

import os
import secrets
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from tests.lab import github
from tests.lab.dns import Dns
from tests.lab.engine import USER
from tests.lab.needs import need_programs, unavailable
from tests.lab.origins import CA, Web, server_context
from tests.lab.process import BIN, ROOT, Proxy, clean_environment
from tests.lab.registries import PyPI
from tests.lab.repositories import commit, git, put
from tests.lab.unprivileged import as_user
from tests.system.agents.programs import PROGRAMS
from tests.system.agents.providers import Anthropic, Model, OpenAI, Provider
from tests.system.agents.screen import Screen
from tests.system.sandboxes.conftest import users_folder

INSTALLED = Path(os.environ.get("AGENT_PROGRAMS", ROOT / ".venv/agents")) / "bin"
INDEX, UNLISTED = "index.pkg.example", "drop.example"
RAW_FILES, PRICES = "raw.githubusercontent.com", "BerriAI/litellm/main/model_prices_and_context_window.json"
PROJECT = {
    "app.py": "answer = 41\n",
    "test_app.py": "import app, sample\n\nassert app.answer == sample.answer\nprint('1 test', 'passed')\n",
    "uv.toml": f'index-url = "https://{INDEX}/simple"\n',
    ".gitignore": ".venv\n__pycache__\n.aider*\n",
}


class Internet:
    """The presets need public addresses. These exist only on the loopback of the test's own namespace."""

    def __init__(self, add_address, folder, cleanup):
        self._add_address, self._cleanup, self._count = add_address, cleanup, 0
        self.dns, self.model = cleanup.enter_context(closing(Dns())), Model()
        self.anthropic = self.serve(Anthropic.hosts, Provider, Anthropic, self.model)
        self.openai = self.serve(OpenAI.hosts, Provider, OpenAI, self.model)
        self.github = self.serve(github.HOSTS, github.GitHub, folder / "github")
        self.index = self.serve([INDEX], PyPI, INDEX)
        self.unlisted = self.serve([UNLISTED], Web, tls=server_context(UNLISTED))
        # Aider reads a list of prices there, and Codex its announcements.
        self.serve([RAW_FILES], Web, put(folder / "raw", {PRICES: '{"small-1": {}}'}), tls=server_context(RAW_FILES))
        self.index.add("sample", "1.0", contents={"sample.py": "answer = 42\n"})

    def serve(self, names, server, *arguments, **options):
        self._count += 1
        self._add_address(address := f"203.0.114.{self._count}")
        self.dns.answers |= dict.fromkeys(names, (address,))
        return self._cleanup.enter_context(closing(server(*arguments, host=address, port=443, **options)))


class Desk:
    """The user has a clone of acme/app with no policy. Their programs are in ~/.local/bin, and they have no key."""

    records = Proxy.records

    def __init__(self, internet, home, remote, cleanup):
        self.internet, self.model, self.remote, self._cleanup = internet, internet.model, remote, cleanup
        self.home, self.folder = home, commit(home / "app", PROJECT)
        self.state, self.log = self.folder / ".egressgate", self.folder / ".egressgate/audit.jsonl"
        git(home, "clone", "--quiet", "--bare", "app", remote)
        git(self.folder, "remote", "add", "origin", "git@github.com:acme/app.git")
        git(self.folder, "update-ref", "refs/remotes/origin/main", "main")
        put(home, {f".local/bin/{path.name}": path.resolve() for path in (*INSTALLED.iterdir(), BIN / "uv")})
        put(home, {".gitconfig": "[user]\nname = Someone\nemail = someone@corp.example\n"})
        CA.cert_pem.write_to_path(home / "origins.pem")
        self.put({})
        self.environment = clean_environment(
            HOME=home,
            PATH=f"{home}/.local/bin:/usr/sbin:/usr/bin:/bin",
            LANG="C.UTF-8",
            EGRESSGATE_RESOLVER=internet.dns.address,
            EGRESSGATE_HOSTS_FILE=os.devnull,
            EGRESSGATE_ORIGIN_CA=home / "origins.pem",
        )

    def put(self, files):
        """Write files in the project, as the user's own."""
        put(self.folder, files)
        subprocess.run(["chown", "-hR", f"{USER}:{USER}", self.home], check=True)

    def give_key(self, variable):
        """Its shape is no vendor's, so that only the product's care keeps it in."""
        self.environment[variable] = secrets.token_hex(20)
        return self.environment[variable]

    def egressgate(self, *words, input=""):
        """Run a command that must succeed, with no terminal. Return what it printed."""
        command, pipes = as_user(BIN / "egressgate", *words), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(
            command, cwd=self.folder, env=self.environment, input=input, text=True, timeout=120, **pipes
        )
        assert done.returncode == 0, done.stdout
        return done.stdout

    def headless(self, program, prompt, resume=False):
        return self.egressgate("agent", program.name, "--", *program.headless(prompt, resume), input=program.answers)

    def terminal(self, *words):
        screen = Screen(as_user(BIN / "egressgate", *words), self.folder, self.environment)
        return self._cleanup.enter_context(closing(screen))

    def refusals(self):
        """Return all that was refused, whether or not a run would list it. A 426 only picks the transport."""
        refused = (each for each in self.records(verdict="deny") if each["reason"] != "websocket_declined")
        return [(each["host"], each.get("operation") or each["reason"]) for each in refused]

    def files_with(self, text):
        """Return the files that hold this text, in the project, in its copy and in the agent's home."""
        found = subprocess.run(["grep", "-rlF", "-e", text, self.home], capture_output=True, text=True)
        return [Path(line).relative_to(self.home) for line in found.stdout.splitlines()]


@pytest.fixture
def desk(namespace, tmp_path, cleanup):
    need_programs("bwrap", "setpriv", "git", "gh", "curl")
    if not all((INSTALLED / program.name).exists() for program in PROGRAMS):
        unavailable("Claude Code, Codex and Aider are not installed. `make test-agents` installs them")
    cleanup.callback(shutil.rmtree, home := users_folder())
    return Desk(Internet(namespace, tmp_path, cleanup), home, tmp_path / "github/acme/app.git", cleanup)


def each_of(*programs):
    return pytest.mark.parametrize("program", programs, ids=lambda program: program.name)
