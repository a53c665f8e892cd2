"""A sandbox does not start with a proxy of an earlier release, but that proxy can still be told to stop traffic."""

import pytest

from egressgate import EgressError, Sandbox, __version__
from tests.lab.needs import need_programs


@pytest.fixture
def proxy_of(prepare):
    def start(version):
        return prepare(
            prelude=f"from egressgate.proxy.common import version; version.__version__ = {version!r}"
        ).start()

    return start


def run(proxy):
    need_programs("bwrap")
    return Sandbox(backend="process", policy=proxy.policy, state_dir=proxy.state).run(["echo", "ran"])


def test_an_older_proxy_gets_no_sandbox_and_still_takes_a_halt(proxy_of):
    proxy = proxy_of("0.2.9")
    with pytest.raises(EgressError, match="is older than this egressgate"):
        run(proxy)
    assert proxy.call("tokens", method="GET").json() == {"tokens": []}
    assert proxy.cli("halt", "--agent", "any").returncode == 0
    assert proxy.records("halt")


def test_a_newer_proxy_is_used(proxy_of):
    assert run(proxy_of(f"{__version__.partition('.')[0]}.100.0")).stdout == "ran\n"
