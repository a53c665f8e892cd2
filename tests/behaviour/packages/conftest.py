import ssl

import httpx
import pytest

from tests.lab.waiting import PATIENCE


@pytest.fixture
def client(cleanup):
    def client(proxy, login=None):
        through = httpx.Proxy(proxy.url, headers=[login.split(": ")] if login else None)
        trust = ssl.create_default_context(cafile=proxy.ca)
        return cleanup.enter_context(httpx.Client(proxy=through, verify=trust, trust_env=False, timeout=PATIENCE))

    return client
