import json
import ssl
from contextlib import closing

import httpx2
import pytest

from tests.lab import endpoints
from tests.lab.endpoints import Server, connect, inspected
from tests.lab.process import policy_text


class Site:
    """One rule, and an origin that remembers every head and answers with `reply`. Both sides speak one version."""

    def __init__(self, version, prepare, cleanup):
        self.version, self._prepare, self._cleanup = version, prepare, cleanup
        self.seen, self.reply = [], ([("content-type", "application/json")], [b"{}"])
        self.origin = cleanup.enter_context(closing(Server(version, self._answer)))

    def start(self, *others, secret=None, policy=None, settings=None, **rule):
        text = policy_text([inspected(self.origin, id="the-rule", **rule), *others], **policy or {})
        self.proxy = self._prepare(text=text, **settings or {})
        if secret:
            (self.proxy.folder / "secrets.yaml").write_text("secrets: {key: {env: KEY}}")
            self.proxy.environment["KEY"], self.proxy.settings["secrets"] = secret, self.proxy.folder / "secrets.yaml"
        self.proxy.start()
        return self.proxy

    def client(self):
        return self._cleanup.enter_context(closing(connect(self.origin, self.version, self.proxy)))

    def send(self, path, method="GET", *fields, body=b""):
        reply = endpoints.fetch(self.client(), path, method, *fields, body=body)
        reply.reason = reply.headers.get("proxy-status", "").rpartition(" ")[2].strip('"') or None
        return reply

    def post(self, path, value, *fields):
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        return self.send(path, "POST", ("content-type", "application/json"), *fields, body=body)

    def _answer(self, origin):
        self.seen.append(origin.got)
        if origin.until().ended:
            fields, pieces = self.reply
            origin.head([(":status", "200"), *fields])
            for piece in pieces:
                origin.data(piece)
            origin.end()


@pytest.fixture
def version():
    return "1.1"


@pytest.fixture
def site(version, prepare, cleanup):
    return Site(version, prepare, cleanup)


@pytest.fixture
def through():
    """Return the arguments with which an SDK's HTTP client goes through a proxy."""

    def arguments(proxy):
        context = ssl.create_default_context(cafile=proxy.ca)
        return {"proxy": httpx2.Proxy(proxy.url), "verify": context, "trust_env": False, "timeout": 60}

    return arguments
