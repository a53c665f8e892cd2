"""The origins, the policy about them, and the ways to reach them through the proxy."""

import itertools
import ssl
from contextlib import ExitStack, closing
from functools import cache

from tests.lab import wire
from tests.lab.origins import Tcp, echo, server_context
from tests.lab.process import policy_text, raw, rule
from tests.system.soak.exchange import Origin, Ticket

ROUTES = ("tcp", "socks", "tls", "plain", "inspected")
REFUSED_NAMES = {"unlisted.test", "denied.lab.test"}


class Breach(Exception):
    """The proxy let through what it must refuse."""


class World:
    def __init__(self):
        self.proxy = None
        self._serials = itertools.count()
        self._stack = ExitStack()
        names = {route: server_context(f"{route}.test") for route in ("tls", "inspected")}
        self.origins = {route: self._own(Origin(names.get(route))) for route in ROUTES}
        self.echo = self._own(Tcp(echo))
        self.forbidden = self._own(Tcp())
        """No connection may reach this origin."""
        self.guarded = self._own(Tcp())
        """This origin may be dialled, but is only ever sent a ClientHello for another name."""

    def close(self):
        self._stack.close()

    def policy(self, *more):
        origins = self.origins
        allow = [
            *(raw(f"{route}.test", origins[route]) for route in ("tcp", "socks")),
            *(rule(f"{route}.test", origins[route].port) for route in ("tls", "plain")),
            rule("inspected.test", origins["inspected"].port, requests=["POST /ticket/**"]),
            raw("*.echo.test", self.echo),
            raw("*.lab.test", self.forbidden),
            {"host": "private.test", "port": self.forbidden.port},
            rule("guarded.test", self.guarded.port),
        ]
        return policy_text([*allow, *more], ["denied.lab.test"])

    def begin(self, route, source, size, ending="whole"):
        """Return a socket on which a ticket has been sent, and that ticket."""
        ticket = Ticket(source, next(self._serials), size, ending)
        with ExitStack() as on_failure:
            sock = on_failure.enter_context(self._open(route, source))
            ticket.send(sock, f"{route}.test:{self.origins[route].port}", whole_url=route == "plain")
            on_failure.pop_all()
        return sock, ticket

    def transfer(self, route, source, size):
        sock, ticket = self.begin(route, source, size)
        with sock:
            ticket.receive(sock)

    def trespass(self, turn):
        """Try one of the things that the policy refuses."""
        names, source = [*sorted(REFUSED_NAMES), "private.test", "127.0.0.1"], "127.0.0.3"
        if (kind := turn % (len(names) + 3)) < len(names):
            passed = self.proxy.connect(f"{names[kind]}:{self.forbidden.port}", source=source).status == 200
        elif kind == len(names):
            passed = self.proxy.get("denied.lab.test", self.forbidden.port).status == 200
        elif kind == len(names) + 1:
            with self._open("inspected", source) as sock:
                authority = f"inspected.test:{self.origins['inspected'].port}"
                passed = wire.ask(sock, wire.request("/elsewhere", authority)).status == 200
        else:
            with self.proxy.tunnel("guarded.test", self.guarded.port, source=source) as sock:
                sock.sendall(wire.client_hello("unlisted.test"))
                wire.read_to_end(sock)
            passed = bool(self.guarded.heard)
        if passed:
            raise Breach(kind)

    def _open(self, route, source):
        host, port = f"{route}.test", self.origins[route].port
        if route == "plain":
            return self.proxy.dial(source)
        if route == "socks":
            return self._open_socks(host, port, source)
        sock = self.proxy.tunnel(host, port, source=source)
        if route == "tcp":
            return sock
        authority = self.proxy.ca if route == "inspected" else self.proxy.folder / "origins.pem"
        return _trusting(authority).wrap_socket(sock, server_hostname=host)

    def _open_socks(self, host, port, source):
        sock = self.proxy.dial(source)
        sock.sendall(b"\5\1\0\5\1\0\3" + bytes([len(host)]) + host.encode() + port.to_bytes(2))
        assert wire.read_exactly(sock, 12).startswith(b"\5\0\5\0"), "the SOCKS request was refused"
        return sock

    def _own(self, origin):
        return self._stack.enter_context(closing(origin))


@cache
def _trusting(authority):
    return ssl.create_default_context(cafile=authority)
