"""Checking a token from a listed issuer. Nothing in a token chooses where its keys come from, or how it is checked."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import jwt

from egressgate.proxy.identity.issuers import Claims, Issuer, KeySource
from egressgate.proxy.identity.keys import IssuerKeys
from egressgate.proxy.net.client import Outbound

_MAX_TOKEN = 2**14
_CLOCK_SKEW = 30
_LATEST_EXPIRY = 2**38
"""This Unix time is after the year 9999."""


class NotTrusted(ValueError):
    """The message says why, and quotes nothing of the token."""


class Verified(NamedTuple):
    entry: Issuer
    claims: Claims


class Federation:
    def __init__(self, issuers: Sequence[Issuer], calls: Outbound) -> None:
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
