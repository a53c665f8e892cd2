"""Posting to a URL that the operator chose. No error quotes the URL or a header, since either may hold a secret."""

import random
import ssl
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import certifi
import urllib3
from msgspec import Struct

from egressgate.proxy.common.version import __version__
from egressgate.proxy.net.deadlines import deadline, interruptible
from egressgate.proxy.net.own_calls import CallFailed, OwnCalls

_MAX_ANSWER = 2**16
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
_LONGEST_RETRY_AFTER = 300
_TOO_SLOW = (urllib3.exceptions.ReadTimeoutError, TimeoutError)


class Route(Struct, frozen=True):
    """How to reach a URL. It is plain data, so that it can be handed to another process."""

    url: str
    timeout: float = 15
    """The seconds that a whole call may take."""
    roots: tuple[str, ...] = ()
    """The files of the trusted CAs. With none, the system's are trusted."""
    client_certificate: str | None = None
    client_key: str | None = None
    upstream: str | None = None
    upstream_authorization: str | None = None
    upstream_roots: tuple[str, ...] = ()

    @classmethod
    def like(cls, calls: OwnCalls, url: str, origin_cas: Sequence[Path]) -> Self:
        """Return the route that the proxy's other calls take: through --upstream, and trusting --origin-ca."""
        roots = (certifi.where(), *map(str, origin_cas))
        if not (upstream := calls.upstream_for(url)):
            return cls(url, roots=roots)
        return cls(
            url,
            roots=roots,
            upstream=f"http{'s' * bool(upstream.tls)}://{upstream.destination}",
            upstream_authorization=upstream.authorization,
            upstream_roots=(tuple(map(str, upstream.cas)) or (certifi.where(),)) if upstream.tls else (),
        )


class Answer(NamedTuple):
    status: int
    media_type: str
    body: bytes
    is_whole: bool
    """False if the body was too long, or broke off."""
    retry_after: float
    """Seconds that the receiver asked us to wait, within a bound. It is 0 if the receiver did not say."""

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def is_web_page(self) -> bool:
        return "html" in self.media_type


class Poster:
    def __init__(self, route: Route, connections: int = 1) -> None:
        """Raise `OSError` if one of the route's files cannot be used."""
        self._route = route
        context = _trusting(route.roots)
        if route.client_certificate:
            context.load_cert_chain(route.client_certificate, route.client_key, password="")  # Never ask a terminal.
        if route.upstream:
            login = route.upstream_authorization
            self._pool: urllib3.PoolManager = urllib3.ProxyManager(
                route.upstream,
                proxy_headers={"Proxy-Authorization": login} if login else None,
                proxy_ssl_context=_trusting(route.upstream_roots) if route.upstream_roots else None,
                ssl_context=context,
                maxsize=connections,
            )
        else:
            self._pool = urllib3.PoolManager(ssl_context=context, maxsize=connections)
        interruptible(self._pool)

    def post(self, body: bytes, headers: Mapping[str, str]) -> Answer:
        """Post once, and follow no redirect. This blocks, and raises `CallFailed` if there is no answer."""
        try:
            with deadline(self._route.timeout):
                return self._post(body, headers)
        except (urllib3.exceptions.HTTPError, OSError) as error:
            through = " through --upstream (see --upstream-except)" if self._route.upstream else ""
            raise CallFailed(_why(error) + through) from None

    def _post(self, body: bytes, headers: Mapping[str, str]) -> Answer:
        response = self._pool.request(
            "POST",
            self._route.url,
            body=body,
            headers={"user-agent": f"egressgate/{__version__}", **headers},
            timeout=self._route.timeout,
            redirect=False,
            retries=False,
            preload_content=False,
        )
        text, is_whole = b"", False
        with suppress(urllib3.exceptions.HTTPError, OSError):
            text = response.read(_MAX_ANSWER)
            is_whole = not response.read(1)
        response.close()  # This ends the connection only if some of the body is unread.
        response.release_conn()
        media_type = response.headers.get("content-type", "").partition(";")[0].strip().lower()
        return Answer(response.status, media_type, text, is_whole, _retry_after(response))


def pauses() -> Iterator[float]:
    """Yield the seconds to wait before each further try. They double up to a bound, and vary so that replicas part."""
    pause = _FIRST_PAUSE
    while True:
        yield pause * random.uniform(0.75, 1)
        pause = min(2 * pause, _LONGEST_PAUSE)


def _trusting(roots: Sequence[str]) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # The default context would obey SSLKEYLOGFILE.
    for path in roots:
        context.load_verify_locations(path)
    if not roots:
        context.load_default_certs()
    return context


def _why(error: Exception) -> str:
    if isinstance(error, urllib3.exceptions.SSLError):
        return f"failed in TLS ({getattr(error.args[0], 'verify_message', None) or 'the handshake was refused'})"
    return "did not answer in time" if isinstance(error, _TOO_SLOW) else "cannot be reached"


def _retry_after(response: urllib3.BaseHTTPResponse) -> float:
    try:
        return min(urllib3.Retry().get_retry_after(response) or 0, _LONGEST_RETRY_AFTER)
    except (urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        return 0
