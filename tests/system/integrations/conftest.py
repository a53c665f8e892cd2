"""One proxy serves these tests, on a host whose only neighbour holds the origins, so no framework can report home.

They use the process back end. With BACKEND=docker, the providers' tests use Docker.
"""

import json
import os
import shutil
import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.lab.namespaces import Namespace
from tests.lab.needs import need_programs
from tests.lab.origins import Web
from tests.lab.process import Proxy, clean_environment, policy_text
from tests.lab.stack import OUTSIDE
from tests.system.integrations.image import build_image

ALLOWED, REFUSED = f"{OUTSIDE}:8001", f"{OUTSIDE}:8002"
POLICY = policy_text([{"host": OUTSIDE, "port": 8001, "protocol": "web"}])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.xdist_group("integrations"))


@dataclass
class Site:
    host: Namespace
    allowed: Web
    refused: Web
    settings: dict
    """The keywords of `Sandbox` that lead to the running proxy."""
    variables: dict = field(default_factory=dict)

    def environment(self, **more):
        return clean_environment(**self.variables | more)

    def records(self, **fields):
        lines = (Path(self.settings["state_dir"]) / "audit.jsonl").read_text().splitlines()
        return [record for record in map(json.loads, lines) if fields.items() <= record.items()]


def origins_in(namespace, stack):
    with namespace.entered():
        return [stack.enter_context(closing(Web(host=OUTSIDE, port=port))) for port in (8001, 8002)]


def without_docker(folder, stack):
    need_programs("bwrap", "curl")
    host, beyond = (stack.enter_context(closing(Namespace())) for _ in range(2))
    beyond.plug_into(host, "uplink", f"{OUTSIDE}/24")
    host.sh("ip address add 10.8.0.1/24 dev uplink")
    proxy = Proxy(folder, prelude="# With a prelude it is started afresh, in this namespace.")
    proxy.policy.write_text(POLICY)
    stack.callback(proxy.stop)
    with host.entered():
        proxy.start()
    settings = {"backend": "process", "policy": str(proxy.policy), "state_dir": str(proxy.state)}
    return Site(host, *origins_in(beyond, stack), settings)


def on_docker(request, stack):
    running, beyond = request.getfixturevalue("running_stack"), request.getfixturevalue("outside").namespace
    (policy := running.folder / "egress.yaml").write_text(POLICY)
    with running.engine.host.entered():
        running.settle()
    image = build_image(running.engine.client)
    settings = {"backend": "docker", "image": image, "policy": str(policy), "state_dir": str(running.state)}
    return Site(running.engine.host, *origins_in(beyond, stack), settings, {"DOCKER_HOST": running.engine.url})


@pytest.fixture(scope="module")
def site(running_site):
    """The module's tests run on the site's host."""
    with running_site.host.entered(), pytest.MonkeyPatch.context() as patch:
        for name, value in running_site.variables.items():
            patch.setenv(name, value)
        yield running_site
    assert running_site.refused.connections == 0


@pytest.fixture(scope="session")
def running_site(request, tmp_path_factory):
    with ExitStack() as stack:
        if os.environ.get("BACKEND") == "docker":
            yield on_docker(request, stack)
        else:
            yield without_docker(tmp_path_factory.mktemp("site"), stack)


@pytest.fixture
def project():
    """A folder with a policy and no proxy. Unlike pytest's own folders, any user can reach it."""
    folder = Path(tempfile.mkdtemp(prefix="egressgate-"))
    folder.chmod(0o755)
    (folder / "egress.yaml").write_text(POLICY)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"
