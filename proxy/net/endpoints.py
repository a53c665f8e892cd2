"""The addresses at which the proxy listens or finds its upstream, and opening a port at one."""

import os
import re
import socket
from dataclasses import dataclass, field
from typing import NamedTuple

from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.policy.decision import Reason
from egressgate.proxy.policy.destination import Destination, Malformed, join_authority, parse_address

_BACKLOG = 4096


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return join_authority(self.host, self.port)


def parse_endpoint(text: str) -> Endpoint:
    """`address:port`, where port 0 asks for any free one."""
    host, _, port = text.rpartition(":")
    try:
        if not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > 65535:
            raise Malformed("no port")
        return Endpoint(str(parse_address("127.0.0.1" if host == "localhost" else host)), int(port))
    except Malformed:
        raise ValueError(f"{text!r} is not address:port, such as 127.0.0.1:3128 or [::]:3128") from None


@dataclass(frozen=True)
class UpstreamUrl:
    destination: Destination
    tls: bool
    authorization: str | None = field(repr=False)


class UpstreamError(Exception):
    def __init__(self, reason: Reason, why: str) -> None:
        super().__init__(f"the upstream proxy {why}")
        self.reason = reason

    @classmethod
    def of_status(cls, status: int) -> "UpstreamError":
        """Its own words are not passed on: an error page may quote our password."""
        if status == 407:
            return cls(Reason.UPSTREAM_AUTH_FAILED, "answered 407. Tell the operator to check the login in --upstream")
        return cls(Reason.UPSTREAM_REFUSED, f"answered {status}. Its own log says why")


def bind(endpoint: Endpoint, flag: str, kind: socket.SocketKind = socket.SOCK_STREAM) -> socket.socket:
    family = socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET
    try:
        if kind is socket.SOCK_STREAM:
            return socket.create_server(endpoint, family=family, backlog=_BACKLOG, dualstack_ipv6=endpoint.host == "::")
        sock = socket.socket(family, kind)
        sock.bind(endpoint)
    except (OSError, ValueError) as error:
        why = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else error
        raise SetupError(f"Cannot listen on {endpoint}: {why}. Choose another address with {flag}.") from None
    return sock
