"""Checking a token from a listed issuer, against public keys that may rotate.

Nothing in a token chooses where keys come from, and no token can make the proxy fetch them often.
"""

import asyncio
import logging
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

import jwt
import msgspec
from msgspec import Meta, Struct

from egressgate.proxy.access.issuers import Claims, Issuer, KeySource
from egressgate.proxy.common.workers import Busy, Workers
from egressgate.proxy.net.client import CallFailed, OutboundClient
from egressgate.proxy.policy.destination import parse_issuer_url

logger = logging.getLogger(__name__)

_FRESH_FOR = 300
_USABLE_FOR = 3600
"""While the issuer cannot be reached, its keys are trusted until they are this old."""
_BETWEEN_FETCHES = 10
_TIMEOUT = 25
_MOST_KEYS = 200
"""A token that names no key is tried against each, while traffic waits."""

_MAX_TOKEN = 2**14
_CLOCK_SKEW = 30
_LATEST_EXPIRY = 2**38
"""This Unix time is after the year 9999."""


class Discovery(Struct):
    issuer: str
    jwks_uri: str
    authorization_endpoint: str = ""
    token_endpoint: str = ""


class _KeySet(Struct):
    keys: Annotated[list[dict[str, Any]], Meta(max_length=_MOST_KEYS)]


class IssuerKeys:
    def __init__(self, source: KeySource, calls: OutboundClient) -> None:
        self.discovery: Discovery | None = None
        self._source, self._calls = source, calls
        self._thread = Workers(f"the keys of {source.issuer}")
        self._keys: list[dict[str, Any]] = []
        self._fetched_at = self._next_fetch = -math.inf
        self._fetching: asyncio.Task[None] | None = None

    async def find(self, id: object, algorithm: str) -> list[jwt.PyJWK]:
        """Return the keys that have this id and fit the algorithm. Raise `CallFailed` if there are none to trust."""
        if self._age > _FRESH_FOR or not self._matching(id, algorithm):
            fetch = self._fetch_if_allowed()
            if fetch and (self._age > _USABLE_FOR or not self._matching(id, algorithm)):
                await asyncio.shield(fetch)
        if self._age > _USABLE_FOR:
            raise CallFailed(f"the keys of {self._source.issuer} cannot be had")
        return self._matching(id, algorithm)

    @property
    def _age(self) -> float:
        return time.monotonic() - self._fetched_at

    def _matching(self, id: object, algorithm: str) -> list[jwt.PyJWK]:
        found = []
        for key in self._keys:
            if id in (None, key.get("kid")) and key.get("use", "sig") == "sig" and key.get("alg") in (None, algorithm):
                with suppress(jwt.PyJWTError, ValueError, TypeError, OverflowError):
                    found.append(jwt.PyJWK(key, algorithm))
        return found

    def _fetch_if_allowed(self) -> asyncio.Task[None] | None:
        if self._fetching and not self._fetching.done():
            return self._fetching
        if time.monotonic() < self._next_fetch:
            return None
        is_first = self._fetching is None
        self._next_fetch = time.monotonic() + _BETWEEN_FETCHES * (not is_first)
        self._fetching = asyncio.create_task(self._refresh())
        return self._fetching

    async def _refresh(self) -> None:
        try:
            self._keys = (await asyncio.wait_for(self._thread.run(self._fetch), _TIMEOUT)).keys
            self._fetched_at = time.monotonic()
        except (CallFailed, OSError, ValueError, Busy) as error:
            logger.error("The keys of %s cannot be had: %s.", self._source.issuer, str(error) or "it took too long")

    def _fetch(self) -> _KeySet:
        source = self._source
        if source.file:
            return msgspec.json.decode(source.file.read_text("utf-8-sig"), type=_KeySet)
        headers = {"Authorization": f"Bearer {source.token_file.read_text().strip()}"} if source.token_file else {}
        if not (url := source.url):
            place = f"{source.issuer.rstrip('/')}/.well-known/openid-configuration"
            if (discovery := self._calls.json(place, Discovery, headers=headers, ca=source.ca)).issuer != source.issuer:
                raise CallFailed("its discovery document is another issuer's")
            self.discovery, url = discovery, parse_issuer_url(discovery.jwks_uri)
        return self._calls.json(url, _KeySet, headers=headers, ca=source.ca)


class NotTrusted(ValueError):
    """The message says why, and quotes nothing of the token."""


class Verified(NamedTuple):
    entry: Issuer
    claims: Claims


class Federation:
    def __init__(self, issuers: Sequence[Issuer], calls: OutboundClient) -> None:
        self.calls = calls
        self.keys: dict[KeySource, IssuerKeys] = {}
        self.use(issuers)

    def use(self, issuers: Sequence[Issuer]) -> None:
        self.issuers = issuers
        self.keys = {each.keys: self.keys.get(each.keys) or IssuerKeys(each.keys, self.calls) for each in issuers}

    async def verify(self, token: str, *, as_person: bool) -> Verified:
        """Return the first entry that the token satisfies. Raise `NotTrusted`, or `CallFailed` if it cannot be told."""
        if len(token) > _MAX_TOKEN:
            raise NotTrusted(f"it is over {_MAX_TOKEN:,} characters")
        try:
            header = jwt.get_unverified_header(token)
            named = jwt.decode(token, options={"verify_signature": False}).get("iss")
        except (jwt.PyJWTError, RecursionError):
            raise NotTrusted("it is not a JSON Web Token") from None
        problem = NotTrusted("its issuer is not listed for this use")
        for entry, keys in [(each, self.keys[each.keys]) for each in self.issuers if each.keys.issuer == named]:
            try:
                if bool(entry.scopes) == as_person:
                    claims = await _check(token, header, entry, keys)
                    if entry in self.issuers:  # The list may have been reloaded meanwhile.
                        return Verified(entry, claims)
            except NotTrusted as error:
                problem = error
        raise problem


async def _check(token: str, header: Claims, entry: Issuer, keys: IssuerKeys) -> Claims:
    if (algorithm := header.get("alg")) not in entry.algorithms:
        raise NotTrusted("its algorithm is not among the entry's `algorithms`")
    for key in await keys.find(header.get("kid"), algorithm):
        try:
            with suppress(jwt.InvalidSignatureError):
                claims = jwt.decode(
                    token,
                    key,
                    [algorithm],
                    {"require": ["exp", "iss", "aud"]},
                    audience=entry.audience,
                    issuer=entry.keys.issuer,
                    leeway=_CLOCK_SKEW,
                )
                if type(claims["exp"]) not in (int, float) or claims["exp"] > _LATEST_EXPIRY:
                    raise NotTrusted("its `exp` is not a time")
                if unmet := entry.unmet_claim(claims):
                    raise NotTrusted(f"its claim {unmet} is not one that the entry allows")
                if entry.scopes and not entry.scopes_for(claims):
                    raise NotTrusted(f"none of its `{entry.groups_claim}` has a scope")
                return claims
        except (jwt.ExpiredSignatureError, jwt.ImmatureSignatureError):
            raise NotTrusted("it has expired, or is not valid yet") from None
        except jwt.InvalidAudienceError:
            raise NotTrusted("it is for another audience") from None
        except (jwt.PyJWTError, TypeError, OverflowError):
            raise NotTrusted("one of its standard claims is missing or not valid") from None
    raise NotTrusted("it is not signed by one of its issuer's keys")
