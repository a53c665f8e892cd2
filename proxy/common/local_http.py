"""Calls to a server at an address that is known, such as the proxy's own ports.

This ignores HTTP_PROXY, which may well name the proxy itself.
Short commands use it, so it needs only the standard library.
"""

import http.client
from collections.abc import Mapping
from contextlib import closing


def call_directly(
    place: str, method: str, path: str, body: bytes | None = None, headers: Mapping[str, str] = {}, *, timeout: float
) -> tuple[int, bytes]:
    """Return the answer's status and its body, or raise `OSError`. `place` is a host and a port."""
    try:
        with closing(http.client.HTTPConnection(place, timeout=timeout)) as connection:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return response.status, response.read()
    except http.client.HTTPException as error:
        raise OSError(0, str(error)) from None
