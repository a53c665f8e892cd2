"""Short-lived secrets, which an issuer mints for a long-lived one. These functions block."""

import time
from datetime import datetime
from importlib.util import find_spec
from typing import Annotated, NamedTuple

import jwt
import msgspec
from msgspec import Meta, Struct

from egressgate.proxy.common.child import python_command, python_environment
from egressgate.proxy.net.client import CallFailed, Outbound, client_login
from egressgate.proxy.policy.credentials import Secret
from egressgate.proxy.secrets import aws_keys
from egressgate.proxy.secrets.programs import Program, ProgramFailed
from egressgate.proxy.secrets.sources import Aws, GithubApp, OAuth2

_USUAL_LIFE = 300.0
"""Seconds, for a token whose issuer does not say."""
_AWS_TIMEOUT = 20


class Minted(NamedTuple):
    secret: Secret
    seconds: float


class _AccessToken(Struct):
    access_token: str
    expires_in: float | None = None


class _InstallationToken(Struct):
    token: str
    expires_at: Annotated[datetime, Meta(tz=True)]


def mint_oauth2(client: OAuth2, client_secret: str, outbound: Outbound) -> Minted:
    optional = {"scope": " ".join(client.scopes), "audience": client.audience}
    form = {"grant_type": "client_credentials"} | {name: value for name, value in optional.items() if value}
    if client.login_in_form:
        form |= {"client_id": client.client_id, "client_secret": client_secret}
    headers = {} if client.login_in_form else client_login(client.client_id, client_secret)
    answer = outbound.json(client.token_url, _AccessToken, form=form, headers=headers)
    return Minted(Secret(answer.access_token), answer.expires_in or _USUAL_LIFE)


def mint_for_app(app: GithubApp, private_key: bytes, outbound: Outbound) -> Minted:
    now = int(time.time())
    try:  # It is dated a minute back, in case our clock is ahead.
        proof = jwt.encode({"iss": app.app_id, "iat": now - 60, "exp": now + 540}, private_key, "RS256")
    except (jwt.PyJWTError, ValueError, TypeError, AttributeError):
        raise CallFailed("its `key` is not an RSA private key in PEM form") from None
    narrowing = {"repositories": app.repositories, "permissions": dict(app.permissions)}
    answer = outbound.json(
        f"{app.api_url.rstrip('/')}/app/installations/{app.installation}/access_tokens",
        _InstallationToken,
        headers={"Authorization": f"Bearer {proof}", "Accept": "application/vnd.github+json"},
        body={name: value for name, value in narrowing.items() if value},
    )
    return Minted(Secret(answer.token), answer.expires_at.timestamp() - time.time())


def mint_for_aws(aws: Aws, outbound: Outbound, program: Program) -> Minted:
    if not find_spec("botocore"):
        raise CallFailed("it needs botocore. Run: pip install 'egressgate[aws]'")
    from egressgate.proxy.content import sigv4  # noqa: F401 - Here, its import holds up no traffic.

    upstream = outbound.proxy_url(aws.sts_url or f"https://sts.{aws.region}.amazonaws.com")
    upstream_ca = str(outbound.upstream.cas[0].absolute()) if outbound.upstream and outbound.upstream.cas else None
    roots = [str(path.absolute()) for path in outbound.root_files]
    job = msgspec.json.encode(aws_keys.Job(aws, roots, upstream, upstream_ca))
    try:
        output = program.run(python_command(aws_keys.__name__), _AWS_TIMEOUT, job, python_environment())
        keys: aws_keys.Answer = msgspec.json.decode(output, type=aws_keys.Answer)
    except (ProgramFailed, OSError, msgspec.DecodeError) as error:
        raise CallFailed(f"the call for AWS's keys {error if isinstance(error, ProgramFailed) else 'failed'}") from None
    if isinstance(keys, str):
        raise CallFailed(keys)
    seconds = _USUAL_LIFE if keys.expires is None else keys.expires - time.time()
    return Minted(Secret(keys.secret_key, keys.key_id, keys.session_token), seconds)
