"""One suite for both back ends. A test that asks for `place` or `box` runs on each."""

import os
import secrets
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, closing, nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from egressgate import Sandbox
from egressgate.netpolicy.docker.deployment import Deployment
from tests.lab.dns import Dns
from tests.lab.engine import USER
from tests.lab.image import BASE
from tests.lab.needs import need_programs
from tests.lab.origins import Web
from tests.lab.process import BIN, Proxy, clean_environment, policy_text, rule
from tests.lab.unprivileged import as_user
from tests.lab.waiting import SLOWDOWN, eventually

BACKENDS = [
    pytest.param("docker", marks=[pytest.mark.xdist_group("docker"), pytest.mark.timeout(400)]),
    pytest.param("process", marks=pytest.mark.xdist_group("process")),
]
if ROOTLESS_ENGINE := os.environ.get("ROOTLESS_ENGINE"):  # `make test-vm` sets this in its guest.
    BACKENDS = ["rootless"]


def users_folder(parent=None):
    folder = Path(tempfile.mkdtemp(prefix="egressgate-", dir=parent))
    if os.geteuid() == 0:
        os.chown(folder, USER, USER)
    return folder


class Ground:
    """A back end with a running proxy, which allows `origin`. That serves the folder `site`."""

    records = Proxy.records
    record = Proxy.record

    def __init__(self, backend, proxy_folder, origin, site, home, entered=nullcontext, **environment):
        self.backend, self.origin, self.site, self.home, self.entered = backend, origin, site, home, entered
        self.policy, self.state = proxy_folder / "egress.yaml", proxy_folder / ".egressgate"
        self.log, self.has_stack = self.state / "audit.jsonl", False
        self.environment = clean_environment(HOME=home, EGRESSGATE_BACKEND=backend, **environment)

    def sandbox(self, **settings):
        usual = {"backend": self.backend, "policy": self.policy, "state_dir": self.state}
        return Sandbox(**usual | ({"image": BASE} if self.backend == "docker" else {}) | settings)


class Place:
    """A user without root, in a new folder of their own."""

    def __init__(self, ground, folder):
        self._ground, self.folder = ground, folder
        self.environment = ground.environment | {
            "EGRESSGATE_POLICY": str(ground.policy),
            "EGRESSGATE_STATE_DIR": str(ground.state),
        }

    def __getattr__(self, name):
        return getattr(self._ground, name)

    def command(self, *words):
        return as_user(BIN / "egressgate", *words)

    def run(self, *words, input="", cwd=None, **environment):
        """Run one of the host's programs as the user."""
        return subprocess.run(
            as_user(*words),
            cwd=cwd or self.folder,
            env=self.environment | {name: str(value) for name, value in environment.items()},
            input=input,
            capture_output=True,
            text=True,
            timeout=150 * SLOWDOWN,
        )

    def egressgate(self, *words, **options):
        return self.run(BIN / "egressgate", *words, **options)

    def ok(self, *words, **options):
        result = self.egressgate(*words, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout


def docker_ground(request, stack):
    engine, running = request.getfixturevalue("running_engine"), request.getfixturevalue("running_stack")
    places = running.folder, "http://origin:8000", running.folder / "site", engine.folder / "home"
    ground = Ground("docker", *places, engine.host.entered, DOCKER_HOST=engine.url, EGRESSGATE_IMAGE=BASE)
    ground.engine, ground.has_stack = engine, True
    with engine.host.entered():
        running.settle()
    return ground


def process_ground(request, stack, backend="process", **environment):
    need_programs("bwrap", "setpriv")
    folder, home = users_folder(), users_folder()
    stack.callback(shutil.rmtree, folder)
    stack.callback(shutil.rmtree, home)
    (folder / "site").mkdir()
    (folder / "site/index.html").write_text("from the origin")
    web, dns = stack.enter_context(closing(Web(folder / "site"))), stack.enter_context(closing(Dns()))
    (folder / "hosts").write_text("127.0.0.1 origin\n")
    (folder / "egress.yaml").write_text(policy_text([rule("origin", web.port)]))
    flags = ["--listen=127.0.0.1:0", "--admin=127.0.0.1:0", "--hosts-file=hosts", f"--resolver={dns.address}"]
    command = as_user(BIN / "egressgate", "serve", *flags)
    proxy = stack.enter_context(subprocess.Popen(command, cwd=folder, env=clean_environment(HOME=home)))
    stack.callback(proxy.terminate)
    eventually((folder / ".egressgate/proxy.json").exists, 60)
    return Ground(backend, folder, f"http://origin:{web.port}", folder / "site", home, **environment)


def rootless_ground(request, stack):
    return process_ground(request, stack, "docker", DOCKER_HOST=ROOTLESS_ENGINE, EGRESSGATE_IMAGE=BASE)


@pytest.fixture(scope="session", params=BACKENDS)
def ground(request):
    with ExitStack() as stack:
        grounds = {"docker": docker_ground, "process": process_ground, "rootless": rootless_ground}
        yield grounds[request.param](request, stack)


@pytest.fixture
def place(ground, monkeypatch):
    folder = users_folder()
    monkeypatch.chdir(folder)
    if "DOCKER_HOST" in ground.environment:
        monkeypatch.setenv("DOCKER_HOST", ground.environment["DOCKER_HOST"])
    with ground.entered():
        yield Place(ground, folder)
    subprocess.run(["chmod", "-R", "u+rwX", folder], check=True)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def shared_box(ground):
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        if "DOCKER_HOST" in ground.environment:
            patch.setenv("DOCKER_HOST", ground.environment["DOCKER_HOST"])
        with ground.entered():
            box = stack.enter_context(ground.sandbox(env={"GIVEN": "at the start"}).start())
        yield box
        with ground.entered():
            box.stop()


@pytest.fixture
def box(place, shared_box):
    """A running sandbox that a module's tests share."""
    return shared_box


@pytest.fixture
def user():
    """A user with no root, no Docker and no proxy, in a folder that has a policy."""
    need_programs("bwrap", "setpriv")
    folder, home = users_folder(), users_folder()
    (folder / "egress.yaml").write_text(policy_text())
    environment = clean_environment(HOME=home, DOCKER_HOST=f"unix://{folder}/none.sock")
    yield Place(
        SimpleNamespace(environment=environment, home=home, policy="egress.yaml", state=folder / "state"), folder
    )
    shutil.rmtree(folder)
    shutil.rmtree(home)


class Traces:
    """What one sandbox has on the host: a process that sleeps for a telling time, a token, and files in the home."""

    def __init__(self, place):
        self.place, self.mark = place, str(10**6 + secrets.randbelow(10**6))
        self.agent = f"agent-{self.mark}"
        self.background = ["sh", "-c", f"sleep {self.mark} >/dev/null 2>&1 &"]

    def __call__(self):
        found = {"file"} if list(self.place.home.glob(".egressgate-*")) else set()
        for command in Path("/proc").glob("[0-9]*/cmdline"):
            with suppress(OSError):
                found |= {"process"} if command.read_text(errors="replace") == f"sleep\0{self.mark}\0" else set()
        tokens = Deployment.find(state_dir=str(self.place.state)).admin.get("tokens")["tokens"]
        return found | {"token" for token in tokens if token["agent"] == self.agent and not token["revoked"]}

    def appear(self):
        eventually(lambda: self() >= {"process", "token"})

    def vanish(self):
        eventually(lambda: not self(), 60)


@pytest.fixture
def traces(place):
    return Traces(place)
