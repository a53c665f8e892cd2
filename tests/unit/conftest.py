"""A test that is a coroutine runs in the event loop of the embedded proxies."""

import inspect

import pytest

from tests.lab.embedded import Embedded, run


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(test := pyfuncitem.obj):
        return None
    run(test(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}))
    return True


@pytest.fixture
def embed(cleanup):
    """Makes a proxy in the test's own event loop. When the test is over, it must let go of all that it held."""

    def embed(*allow, **options):
        proxy = Embedded(allow, **options)
        cleanup.callback(lambda: run(proxy.close()))
        return proxy

    return embed
