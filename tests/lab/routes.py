"""The ways an HTTP request can cross the proxy, behind one interface, so that a test can try each."""

from tests.lab import wire
from tests.lab.origins import server_context
from tests.lab.process import rule

HOST = "allowed.test"


class Route:
    def __init__(self, name):
        self.name, self._login = name, []
        self.tls = server_context(HOST) if name in ("tunnelled", "inspected") else None

    def rule(self, origin, **more):
        return rule(HOST, origin.port, inspect=self.name == "inspected", **more)

    def open(self, proxy, origin, login=None):
        """With a login, the tunnel or else each request carries it."""
        self._login = [login] if login else []
        if self.name == "plain":
            return proxy.dial()
        if self.name == "plain in CONNECT":
            return proxy.tunnel(HOST, origin.port, *self._login)
        return proxy.tls(HOST, origin.port, inspected=self.name == "inspected", headers=self._login)

    def request(self, origin, path="/", method="GET", *headers, host=None):
        target = f"http://{HOST}:{origin.port}{path}" if self.name == "plain" else path
        headers = (*headers, *self._login) if self.name == "plain" else headers
        return wire.request(target, f"{HOST}:{origin.port}" if host is None else host, method, *headers)


READABLE = ["plain", "plain in CONNECT", "inspected"]
ALL = [*READABLE, "tunnelled"]
