"""These tests take turns on the engine and the stack of `tests/system/conftest.py`."""

from contextlib import closing
from pathlib import Path

import pytest

from tests.lab import image
from tests.lab.dns import Dns
from tests.lab.stack import Project


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.xdist_group("docker"))
            item.add_marker(pytest.mark.timeout(400))


@pytest.fixture
def upstream_dns(engine):
    """The host's own resolver."""
    with closing(Dns("127.0.0.54", 53)) as resolver:
        yield resolver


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
