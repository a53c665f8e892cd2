"""One engine and one running stack serve all of these tests. Each test puts back what it breaks."""

import os
import shutil
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from egressgate.netpolicy.docker.network import find_network
from egressgate.netpolicy.firewall.backend import Tables, choose_backend
from egressgate.netpolicy.firewall.firewall import Firewall
from tests.lab import image
from tests.lab.dns import Dns
from tests.lab.engine import USER, Engine
from tests.lab.namespaces import Namespace
from tests.lab.needs import need_programs, unavailable
from tests.lab.origins import Web
from tests.lab.process import BIN, ROOT, Proxy, clean_environment, policy_text
from tests.lab.waiting import eventually

ORIGIN = {"host": "origin", "port": 8000, "protocol": "web", "resolves_to": ["10.213.0.0/16"]}
OUTSIDE = "10.8.0.2"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.xdist_group("docker"))
            item.add_marker(pytest.mark.timeout(400))


class Project:
    """A folder, and someone who works in it with Docker but without root."""

    def __init__(self, engine, name):
        self.engine, self.folder = engine, engine.folder / name
        self.folder.mkdir()
        os.chown(self.folder, USER, USER)
        self.environment = clean_environment(
            DOCKER_HOST=engine.url,
            HOME=engine.folder / "home",
            EGRESSGATE_BASE_IMAGE=image.BASE,
            EGRESSGATE_IMAGE=image.BASE,
        )
        self.log = self.folder / ".egressgate/audit.jsonl"

    def command(self, *words, root=False):
        # The Python under test may lie in root's home, so this user may read anything. It can change nothing more.
        user = [f"--reuid={USER}", f"--regid={USER}", "--clear-groups"]
        reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        return [*([] if root else ["setpriv", *user, *reading]), *map(str, words)]

    def run(self, *words, root=False, input="", **environment):
        with self.engine.host.entered():
            return subprocess.run(
                self.command(*words, root=root),
                cwd=self.folder,
                env=self.environment | environment,
                input=input,
                capture_output=True,
                text=True,
                timeout=300,
            )

    def use_compose_plugin(self):
        """Today's Compose, which .ci/run installs. Otherwise the machine's docker-compose is used."""
        if not (plugin := ROOT / ".venv/compose/bin/docker-compose").exists():
            unavailable(f"there is no {plugin}: see .ci/run")
        (self.folder / "docker/cli-plugins").mkdir(parents=True)
        os.chown(self.folder / "docker", USER, USER)
        shutil.copy(plugin, self.folder / "docker/cli-plugins")
        self.environment["DOCKER_CONFIG"] = str(self.folder / "docker")

    def egressgate(self, *words, **options):
        return self.run(BIN / "egressgate", *words, **options)

    def ok(self, *words, **options):
        result = self.egressgate(*words, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout


class Stack(Project):
    records = Proxy.records
    record = Proxy.record

    @property
    def state(self):
        return self.log.parent

    def service(self, name):
        labels = ["egressgate.stack=egressgate", f"com.docker.compose.service=egressgate-{name}"]
        (container,) = self.engine.client.containers.list(all=True, filters={"label": labels})
        return container

    @property
    def firewall(self):
        return Firewall(find_network(self.engine.client, "egressgate").fence, choose_backend(Tables.AUTO))

    def settle(self):
        def vouched():
            try:
                return 'egress_firewall_ok{bridge="eg-egressgate"} 1' in self.metrics()
            except httpx.TransportError:
                return False

        eventually(lambda: vouched() and not self.firewall.survey().drift, 60)

    def metrics(self):
        return httpx.get("http://127.0.0.1:9128/metrics", trust_env=False, verify=False).text


@pytest.fixture(scope="session")
def running_engine():
    need_programs("setpriv", "docker-compose")
    folder = Path(tempfile.mkdtemp(prefix="egressgate-"))
    folder.chmod(0o755)
    engine = Engine(folder)
    (folder / "home").mkdir()
    os.chown(folder / "home", USER, USER)
    if runsc := shutil.which("runsc"):
        # Debian's gVisor cannot set up its own network stack on recent kernels, so it uses the container's.
        engine.settings["runtimes"] = {"runsc": {"path": runsc, "runtimeArgs": ["--network=host"]}}
    engine.start()
    try:
        image.import_base(engine.client, folder)
        yield engine
    finally:
        for container in engine.client.containers.list(all=True):
            container.remove(force=True)
        engine.stop()
        shutil.rmtree(folder)


@pytest.fixture
def engine(running_engine, monkeypatch):
    """The test runs on the engine's "host"."""
    monkeypatch.setenv("DOCKER_HOST", running_engine.url)
    with running_engine.host.entered():
        yield running_engine


@pytest.fixture
def upstream_dns(engine):
    """The host's own resolver."""
    with closing(Dns("127.0.0.54", 53)) as resolver:
        yield resolver


@pytest.fixture(scope="session")
def outside(running_engine):
    """A web server beyond the host, as the internet is."""
    with closing(Namespace()) as namespace:
        namespace.plug_into(running_engine.host, "uplink", f"{OUTSIDE}/24")
        running_engine.host.sh("ip address add 10.8.0.1/24 dev uplink")
        namespace.sh("ip route add default via 10.8.0.1")
        with namespace.entered():
            server = Web(host=OUTSIDE, port=80)
        server.namespace = namespace
        with closing(server):
            yield server


@pytest.fixture(scope="session")
def running_stack(running_engine, outside):
    stack = Stack(running_engine, "stack")
    (stack.folder / "egress.yaml").write_text(policy_text([ORIGIN]))
    stack.ok("up")
    (stack.folder / "site").mkdir()
    (stack.folder / "site/index.html").write_text("from the origin")
    for name in ("origin", "other"):
        running_engine.client.containers.run(
            image.BASE,
            ["python", "-m", "http.server", "--directory", "/site"],
            name=name,
            network="egressgate-outside",
            volumes=[f"{stack.folder}/site:/site:ro"],
            restart_policy={"Name": "always"},
            init=True,
            detach=True,
        )
    return stack


@pytest.fixture
def stack(engine, running_stack, monkeypatch):
    monkeypatch.chdir(running_stack.folder)
    running_stack.settle()
    return running_stack


@pytest.fixture
def unguarded(stack):
    """Yield the stack with its guard paused, so that nothing repairs the rules."""
    stack.service("guard").pause()
    yield stack
    stack.service("guard").unpause()


@pytest.fixture
def project(engine, request):
    return Project(engine, f"project-{abs(hash(request.node.nodeid))}")


@pytest.fixture
def container(engine):
    """Starts a container that is removed after the test."""
    started = []

    def start(*command, **options):
        started.append(
            engine.client.containers.run(image.BASE, list(command or ["sleep", "300"]), detach=True, **options)
        )
        return started[-1]

    yield start
    for each in started:
        each.remove(force=True)
