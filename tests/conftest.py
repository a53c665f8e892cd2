import itertools
import os
import signal
from contextlib import ExitStack, closing

import pytest
from hypothesis import settings

from tests.lab import routes
from tests.lab.dns import Dns
from tests.lab.namespaces import Namespace
from tests.lab.origins import Tcp, Web
from tests.lab.process import ROOT, Proxy, policy_text
from tests.lab.stores import Redis

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=300)
settings.load_profile("seeded")
# A shell's background job ignores SIGINT, and the programs that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """Whatever needs more than Python and git is `slow`."""
    for item in items:
        flavour = getattr(item, "callspec", None) and item.callspec.params.get("flavour")
        is_system = item.path.is_relative_to(ROOT / "tests/system")
        if is_system or flavour in ("mitmdump", "redis") or {"redis", "namespace"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def own_state_home(tmp_path_factory):
    """Keeps the tests' projects out of the real user's record of trusted ones."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state-home")))
        yield


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def dns(cleanup):
    return cleanup.enter_context(closing(Dns()))


@pytest.fixture
def tcp(cleanup):
    return lambda *args, **options: cleanup.enter_context(closing(Tcp(*args, **options)))


@pytest.fixture
def web(cleanup):
    return lambda *args, **options: cleanup.enter_context(closing(Web(*args, **options)))


@pytest.fixture
def registry(cleanup):
    """Starts one of `tests.lab.registries`, as in `registry(Npm, prefix="/mirror")`."""
    return lambda kind, *args, **options: cleanup.enter_context(closing(kind(*args, **options)))


@pytest.fixture
def flavour():
    return "serve"


@pytest.fixture
def redis(tmp_path, cleanup):
    return cleanup.enter_context(closing(Redis(tmp_path)))


@pytest.fixture
def prepare(request, tmp_path, dns, flavour, cleanup):
    """A proxy that is not yet started. It asks the test's own resolver, so no name can lead off this machine."""
    numbers = itertools.count()

    def prepare(allow=(), deny=(), text=None, flavour=flavour, **options):
        folder = tmp_path / f"proxy{next(numbers)}"
        folder.mkdir()
        if flavour == "redis":
            flavour, options = "serve", {"store": request.getfixturevalue("redis").url} | options
        proxy = Proxy(folder, flavour, **{"resolver": dns.address, "hosts_file": os.devnull, **options})
        proxy.policy.write_text(text or policy_text(allow, deny))
        cleanup.callback(proxy.stop)
        return proxy

    return prepare


@pytest.fixture
def start(prepare):
    return lambda *args, **options: prepare(*args, **options).start()


@pytest.fixture(params=routes.ALL)
def route(request):
    return routes.Route(request.param)


@pytest.fixture(params=routes.READABLE)
def readable(request):
    return routes.Route(request.param)


@pytest.fixture
def namespace():
    """Moves the test, and all that it starts, into an empty network namespace. Call it to give that addresses.

    Ask for it before any fixture that opens a socket.
    """
    with closing(Namespace()) as own, own.entered():
        yield lambda address: own.sh(f"ip address add {address} dev lo")
