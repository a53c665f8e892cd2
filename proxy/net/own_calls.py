"""The proxy's own calls to the issuers of tokens and keys, whose URLs only its operator chooses.

They go through --upstream, trust --origin-ca, and follow no redirect. Each has a deadline for the whole, and a bounded
answer. They block, so they are made in threads. No error quotes a request or an answer, since either may hold a secret.
The one exception is an error code that OAuth defines.
"""

import base64
import ssl
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, quote_plus, urlencode

import certifi
import msgspec
import urllib3

from egressgate.proxy.common.errors import EgressError
from egressgate.proxy.common.units import format_size
from egressgate.proxy.net.deadlines import deadline, interruptible
from egressgate.proxy.net.upstream import Upstream
from egressgate.proxy.policy.targets import parse_url

_TIMEOUT = 10
_MAX_ANSWER = 2**20
_OAUTH_ERRORS = (
    *("invalid_request", "invalid_client", "invalid_grant", "invalid_scope", "invalid_target", "invalid_resource"),
    *("unauthorized_client", "unsupported_grant_type", "access_denied", "consent_required", "interaction_required"),
    *("invalid_dpop_proof", "server_error", "temporarily_unavailable"),
)


class CallFailed(EgressError):
    pass


class OwnCalls:
    def __init__(self, upstream: Upstream | None = None, origin_cas: Sequence[Path] = ()) -> None:
        self.upstream = upstream
        self.root_files = [Path(certifi.where()), *origin_cas]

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
        fields, data = {"Accept": "application/json", "User-Agent": "egressgate", **(headers or {})}, None
        if form is not None:
            fields["Content-Type"], data = "application/x-www-form-urlencoded", urlencode(form).encode()
        elif body is not None:
            fields["Content-Type"], data = "application/json", msgspec.json.encode(body)
        where = parse_url(url).destination
        try:
            with interruptible(self.pool(url, ca)) as pool, deadline(_TIMEOUT):
                options: dict[str, Any] = {"redirect": False, "retries": False, "preload_content": False}
                answer = pool.request("GET" if data is None else "POST", url, body=data, headers=fields, **options)
                with closing(answer):
                    text = answer.read(_MAX_ANSWER + 1)
        except TimeoutError:
            raise CallFailed(f"{where} did not answer within {_TIMEOUT} s") from None
        except urllib3.exceptions.SSLError:
            raise CallFailed(f"the certificate of {where} is not trusted. See --origin-ca") from None
        except (urllib3.exceptions.HTTPError, OSError, ValueError):
            raise CallFailed(f"{where} cannot be reached") from None
        if answer.status not in (200, 201):
            raise CallFailed(f"{where} answered {answer.status}{_oauth_error(text)}")
        if len(text) > _MAX_ANSWER:
            raise CallFailed(f"{where} gave an answer of over {format_size(_MAX_ANSWER)}")
        try:
            return msgspec.json.decode(text, type=shape, strict=False)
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

    def pool(self, url: str, ca: Path | None = None) -> urllib3.PoolManager:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # The default context would obey SSLKEYLOGFILE.
        for path in [ca] if ca else self.root_files:
            context.load_verify_locations(path)
        if not (upstream := self.upstream_for(url)):
            return urllib3.PoolManager(ssl_context=context, timeout=_TIMEOUT)
        return urllib3.ProxyManager(
            f"http{'s' * bool(upstream.tls)}://{upstream.destination}",
            proxy_headers={"Proxy-Authorization": upstream.authorization} if upstream.authorization else None,
            proxy_ssl_context=upstream.tls,
            ssl_context=context,
            timeout=_TIMEOUT,
        )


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
