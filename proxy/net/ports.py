"""Opening a port, or saying which flag moves it."""

import os
import socket

from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.net.endpoints import Endpoint

_BACKLOG = 4096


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
