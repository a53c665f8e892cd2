from contextlib import closing

import pytest

from tests.lab.origins import echo
from tests.lab.process import raw
from tests.lab.stores import Wire


@pytest.fixture
def origin(tcp):
    return tcp(echo)


@pytest.fixture
def allow(origin):
    """`open.test` is for anyone, and `held.test` needs an approval."""
    return [raw("open.test", origin), raw("held.test", origin, approval="required")]


@pytest.fixture
def outcome(origin):
    def outcome(proxy, *login, host="open.test", **options):
        reply = proxy.connect(f"{host}:{origin.port}", *login, **options)
        return "allowed" if reply.status == 200 else reply.json["reason"]

    return outcome


@pytest.fixture
def network(redis, cleanup):
    return cleanup.enter_context(closing(Wire(redis)))
