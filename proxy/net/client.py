"""The HTTP client for egressgate's own calls: to issuers, collectors and webhooks, and to survey an index.

It follows no redirect. Each call has a deadline for the whole, and a bounded answer. Calls block, so the proxy makes
them in threads. No error quotes a URL, a request or an answer, since any of them may hold a secret. The one exception
is an error code that OAuth defines.
"""

import base64
import os
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from urllib.parse import quote, quote_plus, urlencode

import certifi
import msgspec
import urllib3
from msgspec import Struct
from msgspec.structs import replace
from urllib3.connection import HTTPConnection, HTTPSConnection

from egressgate.proxy.common.errors import EgressError
from egressgate.proxy.common.units import format_size
from egressgate.proxy.common.version import __version__
from egressgate.proxy.net.upstream import Upstream, trusting
from egressgate.proxy.policy.destination import parse_url

_TIMEOUT = 10
_MAX_JSON = 2**20
_LONGEST_RETRY_AFTER = 300
_OAUTH_ERRORS = (
    *("invalid_request", "invalid_client", "invalid_grant", "invalid_scope", "invalid_target", "invalid_resource"),
    *("unauthorized_client", "unsupported_grant_type", "access_denied", "consent_required", "interaction_required"),
    *("invalid_dpop_proof", "server_error", "temporarily_unavailable"),
)


class _Call:
    def __init__(self) -> None:
        self.is_late = False
        self._sockets: list[socket.socket] = []
        self._lock = threading.Lock()

    def watch(self, descriptor: int) -> None:
        """Keep a copy of a socket, since TLS takes over the original, and a closed one's number is used again."""
        with self._lock:
            if self.is_late:
                raise TimeoutError
            self._sockets.append(socket.socket(fileno=os.dup(descriptor)))

    def interrupt(self) -> None:
        with self._lock:
            self.is_late = True
            for each in self._sockets:
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._lock:
            while self._sockets:
                self._sockets.pop().close()


_current: ContextVar[_Call] = ContextVar("call")


@contextmanager
def deadline(seconds: float | None) -> Iterator[None]:
    """Raise `TimeoutError` if the block's requests through our own pools outlast this. None is no limit.

    urllib3's timeouts hold for each read, so a server that sends a byte now and then could keep a thread for ever. At
    the deadline, the call's sockets are shut down from another thread, which ends whatever it was waiting for.
    """
    call = _Call()
    timer = threading.Timer(seconds or threading.TIMEOUT_MAX, call.interrupt)
    timer.daemon = True
    timer.start()
    token = _current.set(call)
    try:
        yield
    finally:
        _current.reset(token)
        timer.cancel()
        call.close()
        if call.is_late:  # An answer that was cut short can look like any other error, or like a whole answer.
            raise TimeoutError from None


class _HttpConnection(HTTPConnection):
    def _new_conn(self) -> socket.socket:
        sock = super()._new_conn()
        try:
            _current.get().watch(sock.fileno())
        except OSError:
            sock.close()
            raise
        return sock

    def putrequest(self, *arguments: Any, **options: Any) -> None:
        if self.sock:  # It may have been kept alive since an earlier call.
            _current.get().watch(self.sock.fileno())
        super().putrequest(*arguments, **options)


class _HttpsConnection(_HttpConnection, HTTPSConnection):
    pass


class _HttpPool(urllib3.HTTPConnectionPool):
    ConnectionCls = _HttpConnection


class _HttpsPool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _HttpsConnection


class CallFailed(EgressError):
    """A call got no answer, or none that can be used."""


class NoConnection(CallFailed):
    pass


class TlsFailed(CallFailed):
    pass


class HttpRoute(Struct, frozen=True):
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
    connect_timeout: float | None = None


class HttpAnswer(Struct, frozen=True):
    status: int
    headers: Mapping[str, str]
    body: bytes
    is_whole: bool
    """False if the body was too long, or broke off."""

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def media_type(self) -> str:
        return self.headers.get("content-type", "").partition(";")[0].strip().lower()

    @property
    def is_web_page(self) -> bool:
        return "html" in self.media_type

    @property
    def retry_after(self) -> float:
        """The seconds that the server asks us to wait, within a bound. It is 0 if the server does not say."""
        try:
            return min(urllib3.Retry().parse_retry_after(self.headers.get("retry-after", "0")), _LONGEST_RETRY_AFTER)
        except (urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
            return 0


class HttpClient:
    def __init__(self, route: HttpRoute, connections: int = 1) -> None:
        """Raise `OSError` if one of the route's files cannot be used."""
        self._route = route
        context = trusting(route.roots)
        if route.client_certificate:
            context.load_cert_chain(route.client_certificate, route.client_key, password="")  # Never ask a terminal.
        if route.upstream:
            login = route.upstream_authorization
            self._pools: urllib3.PoolManager = urllib3.ProxyManager(
                route.upstream,
                proxy_headers={"Proxy-Authorization": login} if login else None,
                proxy_ssl_context=trusting(route.upstream_roots) if route.upstream_roots else None,
                ssl_context=context,
                maxsize=connections,
            )
        else:
            self._pools = urllib3.PoolManager(ssl_context=context, maxsize=connections)
        self._pools.pool_classes_by_scheme = {"http": _HttpPool, "https": _HttpsPool}  # These obey `deadline`.

    def request(
        self,
        method: str,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        *,
        limit: int = 2**16,
        address: str | None = None,
    ) -> HttpAnswer:
        """Send one request, and raise `CallFailed` if there is no answer. With `address`, the name is not resolved."""
        route = self._route
        through = " through --upstream (see --upstream-except)" if route.upstream else ""
        try:
            with deadline(route.timeout):
                return self._request(method, body, headers or {}, limit, address)
        except urllib3.exceptions.SSLError as error:
            why = getattr(error.args[0], "verify_message", None) or "the handshake was refused"
            raise TlsFailed(f"failed in TLS ({why}){through}") from None
        except (urllib3.exceptions.ReadTimeoutError, TimeoutError):
            raise CallFailed(f"did not answer within {route.timeout:g} s{through}") from None
        except urllib3.exceptions.ConnectTimeoutError:  # It is raised for a refused connection too.
            raise NoConnection(f"cannot be reached{through}") from None
        except (urllib3.exceptions.HTTPError, OSError, ValueError):
            raise CallFailed(f"cannot be reached{through}") from None

    def close(self) -> None:
        self._pools.clear()

    def _request(
        self, method: str, body: bytes | None, headers: Mapping[str, str], limit: int, address: str | None
    ) -> HttpAnswer:
        route = self._route
        sender: Any = self._pools
        target, headers = route.url, {"User-Agent": f"egressgate/{__version__}", **headers}
        if address:
            url = parse_url(route.url)
            name = {"server_hostname": str(url.destination.host)} if url.scheme == "https" else {}
            sender = self._pools.connection_from_host(address, url.destination.port, url.scheme, name)
            target, headers = url.path, headers | {"Host": route.url.split("/")[2]}
        timeout = urllib3.Timeout(connect=route.connect_timeout or route.timeout or None, read=route.timeout or None)
        response = sender.urlopen(
            method,
            target,
            body=body,
            headers=headers,
            timeout=timeout,
            redirect=False,
            retries=False,
            preload_content=False,
        )
        text, is_whole = b"", False
        with suppress(urllib3.exceptions.HTTPError, OSError):
            text = response.read(limit)
            is_whole = not response.read(1)
        response.close()  # This ends the connection only if some of the body is unread.
        response.release_conn()
        return HttpAnswer(response.status, response.headers, text, is_whole)


class OutboundClient:
    """The way that the settings give to the proxy's own calls: through --upstream, and trusting --origin-ca."""

    def __init__(self, upstream: Upstream | None = None, origin_cas: Sequence[Path] = ()) -> None:
        self.upstream = upstream
        self.root_files = [Path(certifi.where()), *origin_cas]

    def route_to(self, url: str) -> HttpRoute:
        route = HttpRoute(url, roots=tuple(map(str, self.root_files)))
        if not (upstream := self.upstream_for(url)):
            return route
        return replace(
            route,
            upstream=f"http{'s' * bool(upstream.tls)}://{upstream.destination}",
            upstream_authorization=upstream.authorization,
            upstream_roots=(tuple(map(str, upstream.cas)) or (certifi.where(),)) if upstream.tls else (),
        )

    def json[T](
        self,
        url: str,
        shape: type[T],
        *,
        headers: Mapping[str, str] | None = None,
        form: Mapping[str, str] | None = None,
        body: object = None,
        ca: Path | None = None,
    ) -> T:
        """GET a JSON answer, or POST for one if there is a `form` or a `body`. `ca` replaces the usual roots."""
        fields, data = {"Accept": "application/json", **(headers or {})}, None
        if form is not None:
            fields["Content-Type"], data = "application/x-www-form-urlencoded", urlencode(form).encode()
        elif body is not None:
            fields["Content-Type"], data = "application/json", msgspec.json.encode(body)
        where, route = parse_url(url).destination, self.route_to(url)
        route = replace(route, timeout=_TIMEOUT, roots=(str(ca),) if ca else route.roots)
        try:
            with closing(HttpClient(route)) as client:
                answer = client.request("GET" if data is None else "POST", data, fields, limit=_MAX_JSON)
        except TlsFailed:
            raise CallFailed(f"the certificate of {where} is not trusted. See --origin-ca") from None
        except CallFailed as failure:
            raise CallFailed(f"{where} {failure}") from None
        except OSError:
            raise CallFailed(f"the CAs for {where} cannot be read") from None
        if answer.status not in (200, 201):
            raise CallFailed(f"{where} answered {answer.status}{_oauth_error(answer.body)}")
        if not answer.is_whole:
            raise CallFailed(f"{where} gave an answer of over {format_size(_MAX_JSON)}, or one that broke off")
        try:
            return msgspec.json.decode(answer.body, type=shape, strict=False)
        except (ValueError, RecursionError):
            raise CallFailed(f"{where} gave an answer of another form") from None

    def upstream_for(self, url: str) -> Upstream | None:
        return self.upstream if self.upstream and self.upstream.carries(parse_url(url).destination.host) else None

    def proxy_url(self, url: str) -> str | None:
        """Return the URL of the upstream proxy for this one, with its login, for a library that takes it so."""
        if not (upstream := self.upstream_for(url)):
            return None
        login = base64.b64decode((upstream.authorization or " ").partition(" ")[2])
        return f"http{'s' * bool(upstream.tls)}://{quote(login, safe=':')}{'@' * bool(login)}{upstream.destination}"


def _oauth_error(answer: bytes) -> str:
    """Return the words that name a refusal's `error`. Okta calls it `errorCode` if it does not know the client."""
    with suppress(ValueError, RecursionError):
        fields = msgspec.json.decode(answer, type=dict)
        if (code := fields.get("error", fields.get("errorCode"))) in _OAUTH_ERRORS:
            return f" with the error {code}"
    return ""


def client_login(client_id: str, secret: str) -> dict[str, str]:
    """Return the header with which an OAuth client signs in at a token endpoint.

    The form must then have no `client_id`, which Okta takes for a second way of signing in, and refuses.
    """
    login = f"{quote_plus(client_id)}:{quote_plus(secret)}"
    return {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}
