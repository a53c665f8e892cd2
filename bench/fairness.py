"""The check that the proxies really do the same work. It runs before anything is timed."""

import ssl
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPSConnection
from pathlib import Path
from typing import cast

from cryptography import x509

from bench.network import INSPECTED_HOST, INSPECTED_PORT
from bench.proxies import SECRET, Running


def check_same_work(proxies: list[Running], folder: Path) -> str:
    """End the run unless each proxy enforces the rule and adds the credential, with the same TLS. Describe that TLS."""
    used = {proxy.name: _check(proxy, folder / "origin.log") for proxy in proxies}
    if len(set(used.values())) > 1:
        raise SystemExit(f"The proxies do not use the same TLS: {used}")
    return used[proxies[0].name]


def _check(proxy: Running, origin_log: Path) -> str:
    origin_log.write_text("")
    for method, path in (("GET", "/outside"), ("DELETE", "/v1/check")):
        if _ask(proxy, method, path)[0] != HTTPStatus.FORBIDDEN or origin_log.read_text():
            raise SystemExit(f"{proxy.name} did not refuse {method} {path}, which is outside its rule.")
    status, client_tls = _ask(proxy, "GET", "/v1/check")
    _ask(proxy, "GET", "/v1/items/0")  # nginx logs a request after answering it, and before it takes the next.
    if status != HTTPStatus.OK or not (seen := origin_log.read_text()).startswith(f"/v1/check|Bearer {SECRET}|"):
        raise SystemExit(f"The origin did not get the credential from {proxy.name}. The status was {status}.")
    return f"{client_tls} to the client, and {seen.strip().rpartition('|')[2]} to the origin"


def _ask(proxy: Running, method: str, path: str) -> tuple[int, str]:
    """Return the response's status, and a description of the TLS that the proxy spoke."""
    trust = ssl.create_default_context(cafile=proxy.ca)
    with closing(HTTPSConnection("127.0.0.1", proxy.port, context=trust, timeout=30)) as connection:
        connection.set_tunnel(INSPECTED_HOST, INSPECTED_PORT)
        connection.connect()
        cipher, version, _ = cast(tuple[str, str, int], connection.sock.cipher())
        certificate = cast(bytes, connection.sock.getpeercert(binary_form=True))
        key = x509.load_der_x509_certificate(certificate).public_key()
        kind = key.curve.name if hasattr(key, "curve") else type(key).__name__
        connection.request(method, path, headers={"Authorization": "Bearer placeholder"})
        return connection.getresponse().status, f"{version} {cipher} with a {kind} key"
