import ssl
from contextlib import closing

import httpx
import pytest
import yaml

from tests.lab.issuers import Mint


@pytest.fixture
def mint(cleanup):
    return cleanup.enter_context(closing(Mint()))


@pytest.fixture
def with_secrets(prepare):
    def start(allow, secrets, environment=None, **settings):
        proxy = prepare(allow, **settings)
        (file := proxy.folder / "secrets.yaml").write_text(yaml.safe_dump({"secrets": secrets}))
        proxy.settings["secrets"], proxy.environment = file, environment or {}
        return proxy.start()

    return start


@pytest.fixture
def sandbox(cleanup):
    """Return a client that goes through a proxy to one origin."""

    def connect(proxy, origin, host="api.test"):
        trust = ssl.create_default_context(cafile=proxy.ca)
        options = {"base_url": f"https://{host}:{origin.port}", "proxy": proxy.url, "trust_env": False, "timeout": 60}
        return cleanup.enter_context(httpx.Client(verify=trust, **options))

    return connect
