"""Putting a request's head to the gate: where it wants to go, and everywhere that it names a host."""

from collections.abc import Callable

from egressgate.proxy.gate.connection import Request
from egressgate.proxy.http.messages import RequestHead
from egressgate.proxy.policy.destination import Destination, Malformed, parse_destination


def describe_request(
    head: RequestHead, tunnel: Destination | None, *, tls: bool, direct: bool, withdrawn: Callable[[], object] = bool
) -> Request:
    """Raise `Malformed` if it names no destination. A `direct` client takes the proxy for its origin."""
    authorities = head.headers.get_all("host")
    if tunnel:
        destination, secure = tunnel, tls
        if other := str(head.url.destination) if head.url else head.authority:
            authorities.append(other)
    elif head.url:
        destination, secure = head.url.destination, head.url.scheme == "https"
    elif not direct:
        raise Malformed("this is a proxy: send CONNECT host:port, or a request with a whole URL")
    elif authorities:
        destination, secure = Destination(parse_destination(authorities[0], 80).host, 80), False
    else:
        raise Malformed("the request has no Host header, and so names no destination")
    http, login = head.for_rules(), head.headers.get("proxy-authorization")
    return Request(destination, head.method, http, authorities, login, tunnel is not None, secure, withdrawn)
