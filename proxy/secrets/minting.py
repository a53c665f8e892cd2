"""Short-lived secrets, which an issuer mints for a long-lived one. These functions block."""

import time
from datetime import datetime
from importlib.util import find_spec
from typing import Any, NamedTuple

import jwt
from msgspec import Struct

from egressgate.proxy.net.own_calls import CallFailed, OwnCalls, client_login
from egressgate.proxy.policy.credentials import Secret
from egressgate.proxy.secrets.sources import Aws, GithubApp, OAuth2

_USUAL_LIFE = 300.0
"""Seconds, for a token whose issuer does not say."""


class Minted(NamedTuple):
    secret: Secret
    seconds: float


class _AccessToken(Struct):
    access_token: str
    expires_in: float | None = None


class _InstallationToken(Struct):
    token: str
    expires_at: datetime


def mint_oauth2(client: OAuth2, client_secret: str, calls: OwnCalls) -> Minted:
    optional = {"scope": " ".join(client.scopes), "audience": client.audience}
    form = {"grant_type": "client_credentials"} | {name: value for name, value in optional.items() if value}
    if client.login_in_form:
        form |= {"client_id": client.client_id, "client_secret": client_secret}
    headers = {} if client.login_in_form else client_login(client.client_id, client_secret)
    answer = calls.json(client.token_url, _AccessToken, form=form, headers=headers)
    return Minted(Secret(answer.access_token), answer.expires_in or _USUAL_LIFE)


def mint_for_app(app: GithubApp, private_key: bytes, calls: OwnCalls) -> Minted:
    now = int(time.time())
    try:  # It is dated a minute back, in case our clock is ahead.
        proof = jwt.encode({"iss": app.app_id, "iat": now - 60, "exp": now + 540}, private_key, "RS256")
    except (jwt.PyJWTError, ValueError, TypeError, AttributeError):
        raise CallFailed("its `key` is not an RSA private key in PEM form") from None
    narrowing = {"repositories": app.repositories, "permissions": dict(app.permissions)}
    answer = calls.json(
        f"{app.api_url.rstrip('/')}/app/installations/{app.installation}/access_tokens",
        _InstallationToken,
        headers={"Authorization": f"Bearer {proof}", "Accept": "application/vnd.github+json"},
        body={name: value for name, value in narrowing.items() if value},
    )
    return Minted(Secret(answer.token), answer.expires_at.timestamp() - time.time())


class AwsKeys:
    """The keys of botocore's default chain, or those of a role that is assumed with them."""

    def __init__(self, aws: Aws, calls: OwnCalls) -> None:
        self._aws, self._calls = aws, calls
        self._session: Any = None
        """It is kept, since the chain renews its own keys a quarter of an hour before they expire."""

    def mint(self) -> Minted:
        if not find_spec("botocore"):
            raise CallFailed("it needs botocore. Run: pip install 'egressgate[aws]'")
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            return self._assume_role() if self._aws.role_arn else self._from_chain()
        except ClientError as error:
            raise CallFailed(f"STS refused it ({str(error.response['Error'].get('Code'))[:60]})") from None
        except BotoCoreError as error:
            self._session = None
            raise CallFailed(f"AWS's keys cannot be had ({type(error).__name__})") from None

    def _from_chain(self) -> Minted:
        if (found := self._open().get_credentials()) is None:
            self._session = None
            raise CallFailed("AWS's default chain has no keys. Set AWS_ACCESS_KEY_ID and its secret, or a profile")
        keys = found.get_frozen_credentials()
        if not hasattr(found, "refresh_needed"):  # These came from a file or the environment, which may change.
            self._session = None
        return Minted(Secret(keys.secret_key, keys.access_key, keys.token), _USUAL_LIFE)

    def _assume_role(self) -> Minted:
        aws, session = self._aws, self._open()
        self._session = None
        sts = session.create_client("sts", aws.region, endpoint_url=aws.sts_url)
        more = {"ExternalId": aws.external_id} if aws.external_id else {}
        keys = sts.assume_role(RoleArn=aws.role_arn, RoleSessionName="egressgate", **more)["Credentials"]
        secret = Secret(keys["SecretAccessKey"], keys["AccessKeyId"], keys["SessionToken"])
        return Minted(secret, keys["Expiration"].timestamp() - time.time())

    def _open(self) -> Any:
        import botocore.config
        import botocore.session

        from egressgate.proxy.content import sigv4  # noqa: F401 - Here, its import holds up no traffic.

        if self._session is None:
            self._session = botocore.session.Session(profile=self._aws.profile)
            url = self._aws.sts_url or f"https://sts.{self._aws.region}.amazonaws.com"
            proxy, upstream = self._calls.proxy_url(url), self._calls.upstream
            config = botocore.config.Config(
                proxies={"https": proxy} if proxy else {},
                proxies_config={"proxy_ca_bundle": str(upstream.cas[0])} if upstream and upstream.cas else None,
                connect_timeout=10,
                read_timeout=10,
                retries={"total_max_attempts": 1},
            )
            self._session.set_default_client_config(config)
            self._session.set_config_variable("ca_bundle", self._calls.roots_file())
        return self._session
