"""An issuer's public keys. They may rotate, and no token can make the proxy fetch them without bound."""

import asyncio
import logging
import math
import time
from contextlib import suppress
from typing import Annotated, Any

import jwt
import msgspec
from msgspec import Meta, Struct

from egressgate.proxy.common.workers import Busy, Workers
from egressgate.proxy.identity.issuers import KeySource
from egressgate.proxy.net.client import CallFailed, Outbound
from egressgate.proxy.policy.targets import parse_issuer_url

logger = logging.getLogger(__name__)

_FRESH_FOR = 300
_USABLE_FOR = 3600
"""While the issuer cannot be reached, its keys are trusted until they are this old."""
_BETWEEN_FETCHES = 10
_PATIENCE = 25
_MOST_KEYS = 200
"""A token that names no key is tried against each, while traffic waits."""


class Discovery(Struct):
    issuer: str
    jwks_uri: str
    authorization_endpoint: str = ""
    token_endpoint: str = ""


class _KeySet(Struct):
    keys: Annotated[list[dict[str, Any]], Meta(max_length=_MOST_KEYS)]


class IssuerKeys:
    def __init__(self, source: KeySource, calls: Outbound) -> None:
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
            self._keys = (await asyncio.wait_for(self._thread.run(self._fetch), _PATIENCE)).keys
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
