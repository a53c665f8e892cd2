"""One engine and one running stack serve all the tests that need Docker. Each test puts back what it breaks."""

import os
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.lab import image
from tests.lab.engine import USER, Engine
from tests.lab.namespaces import Namespace
from tests.lab.needs import need_programs
from tests.lab.origins import Web
from tests.lab.process import policy_text
from tests.lab.stack import ORIGIN, OUTSIDE, Stack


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
