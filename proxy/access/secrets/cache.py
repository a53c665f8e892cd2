"""The secrets that are in force, each kept for its cache time. No message from here holds one."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import islice

from egressgate.proxy.access.secrets.fetching import FETCH_TIMEOUT, Fetcher, SecretUnavailable
from egressgate.proxy.access.secrets.sources import Aws, Source
from egressgate.proxy.common.rates import backoff
from egressgate.proxy.common.workers import Busy, Workers
from egressgate.proxy.content import secret_scan
from egressgate.proxy.content.secret_scan import Shapes
from egressgate.proxy.net.client import OutboundClient
from egressgate.proxy.policy.destination import Host, parse_host
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.terms import Credential, Secret

logger = logging.getLogger(__name__)

_FIRST_RETRY, _LONGEST_RETRY = 2.0, 60.0
_RENEW_AT = 0.5
"""A minted secret that is used after this much of its life is renewed in the background."""
_LAST_PART, _LAST_SECONDS = 0.1, 60
"""It is not used in this last part of its life, or in these last seconds if that is less."""
_BETWEEN_DROPS = 10

_SCAN_TIMEOUT = 2.0
_MOST_WARNINGS = 20
_NOT_LISTED = "it is not in the --secrets file"

_FRESH_FOR = 1.0
_find = lru_cache(maxsize=64)(secret_scan.find)
"""Each text is recorded twice, with a request's decision and at its end."""


class CachedSecret:
    """Each has a thread of its own, so one that hangs delays no other."""

    def __init__(self, name: str, fetcher: Fetcher, listeners: Sequence[Callable[[str, bool], object]]) -> None:
        self.source, self.fetcher = fetcher.source, fetcher
        self._name, self._listeners = name, listeners
        self._thread = Workers(f"the secret {name}")
        self._value: Secret | SecretUnavailable = SecretUnavailable()
        self._known: tuple[Secret, ...] = ()
        """Its last two values."""
        self._good_until = self._renew_at = self._next_drop = -math.inf
        self._retries = backoff(_FIRST_RETRY, _LONGEST_RETRY)
        self._fetching: asyncio.Task[None] | None = None

    @property
    def known_parts(self) -> list[str]:
        return [part for each in (*self._known, self.fetcher.client_secret) if each for part in each.parts]

    @property
    def at_hand(self) -> Secret | None:
        is_good = time.monotonic() < min(self._renew_at, self._good_until)
        return self._value if is_good and isinstance(self._value, Secret) else None

    async def get(self) -> Secret | SecretUnavailable:
        if (now := time.monotonic()) >= self._renew_at:
            fetching = self._start()
            if now >= self._good_until:
                await asyncio.shield(fetching)
        elif now >= self._good_until and isinstance(self._value, Secret):
            return SecretUnavailable("it has expired, and its issuer failed a moment ago")
        return self._value

    def drop(self, value: Secret) -> None:
        """Mint another for the next request. A sandbox may be able to provoke a 401, so this is not done often."""
        if self.source.mint and value is self._value and (now := time.monotonic()) >= self._next_drop:
            self._good_until = self._renew_at = now
            self._next_drop = now + _BETWEEN_DROPS

    def refresh_for_a_scan(self) -> asyncio.Task[None] | None:
        """Return the fetch, if this starts one. One that is already under way may hang, and is not waited for."""
        due = self._renew_at + _LONGEST_RETRY * isinstance(self._value, SecretUnavailable)
        is_cheap = not self.source.command and time.monotonic() >= due
        is_due = self._fetching is None or (self._fetching.done() and is_cheap)
        return self._start() if is_due and not self.source.mint else None

    def _start(self) -> asyncio.Task[None]:
        if self._fetching is None or self._fetching.done():
            self._fetching = asyncio.create_task(self._refresh())
        return self._fetching

    async def _refresh(self) -> None:
        began = time.monotonic()
        try:
            value, life = await asyncio.wait_for(self._thread.run(self.fetcher.fetch), FETCH_TIMEOUT)
        except (TimeoutError, Busy):
            self.fetcher.end_command()
            self._failed(SecretUnavailable(f"its {self.fetcher.kind} took too long"))
        except SecretUnavailable as error:
            self._failed(error)
        else:
            self._value, self._retries = value, backoff(_FIRST_RETRY, _LONGEST_RETRY)
            self._known = self._known if value in self._known else (*self._known[-1:], value)
            self._good_until = self._renew_at = time.monotonic() + life
            if self.source.mint:
                self._good_until = began + life - min(life * _LAST_PART, _LAST_SECONDS)
                self._renew_at = began + life * _RENEW_AT
            self._tell(True)

    def _failed(self, error: SecretUnavailable) -> None:
        """Remember the failure for a while, so that a sandbox cannot make a command or an issuer run hot."""
        logger.error("The secret %s is not available: %s.", self._name, error)
        now = time.monotonic()
        self._renew_at = now + (next(self._retries) if self.source.mint else _FIRST_RETRY)
        if now >= self._good_until:  # Otherwise the last token still serves.
            self._value = error
        self._tell(False)

    def _tell(self, worked: bool) -> None:
        for listener in self._listeners:
            listener(self._name, worked)


class SecretCache:
    def __init__(self, sources: Mapping[str, Source], calls: OutboundClient) -> None:
        self.listeners: list[Callable[[str, bool], object]] = []
        """Each hears the name of every secret that is fetched, and whether that worked."""
        self._calls = calls
        self._secrets: dict[str, CachedSecret] = {}
        self.use(sources)

    def use(self, sources: Mapping[str, Source]) -> None:
        """Put a secrets file in force. A secret whose entry has not changed stays in the cache."""
        earlier, secrets = dict(self._secrets), {}
        for name, source in sources.items():
            if name in earlier and earlier[name].source == source:
                secrets[name] = earlier.pop(name)
            else:
                secrets[name] = CachedSecret(name, Fetcher(source, self._calls), self.listeners)
        self._secrets = secrets
        for secret in earlier.values():
            secret.fetcher.end_command()

    def close(self) -> None:
        self.use({})

    def why_not(self, credential: Credential, host: Host) -> str | None:
        if (secret := self._secrets.get(credential.secret)) is None:
            return _NOT_LISTED
        if bool(credential.sigv4) != isinstance(secret.source.mint, Aws):
            return "`sigv4` needs an `aws` secret, and nothing else can use one"
        hosts = secret.source.hosts
        return None if hosts is None or host in hosts else f"its `hosts` do not list {host}"

    def gaps(self, policy: Policy) -> dict[str, str]:
        """Map each rule that names a secret which it cannot have to the reason."""
        return {
            rule.id: f"its secret {credential.secret} cannot be added: {why}"
            for rule in policy.allows
            for credential in rule.credentials
            if (why := self.why_not(credential, parse_host(str(rule.host))))
        }

    def warn_of_gaps(self, policy: Policy) -> None:
        for rule, why in islice(self.gaps(policy).items(), _MOST_WARNINGS):
            logger.warning("Rule %s will refuse, for want of a secret: %s.", rule, why)

    async def problem(self, name: str) -> str | None:
        """Fetch a secret, and return what is wrong with it, if anything."""
        if (secret := self._secrets.get(name)) is None:
            return _NOT_LISTED
        value = await secret.get()
        return str(value) if isinstance(value, SecretUnavailable) else None

    async def problems(self) -> dict[str, str | None]:
        """Fetch every secret, and map each to what is wrong with it, if anything."""
        names = list(self._secrets)
        return dict(zip(names, await asyncio.gather(*map(self.problem, names)), strict=True))

    async def values(self) -> frozenset[str]:
        """Return every secret that can be had in a moment, and what each was before it last changed.

        A command is run for this only once, and nothing is minted for it.
        """
        secrets = list(self._secrets.values())
        if fetches := [fetch for secret in secrets if (fetch := secret.refresh_for_a_scan())]:
            await asyncio.wait(fetches, timeout=_SCAN_TIMEOUT)
        return frozenset(part for secret in secrets for part in secret.known_parts)

    def at_hand(self, credential: Credential, host: Host) -> Secret | None:
        """Return a secret if it may be used, and needs no fetching."""
        return None if self.why_not(credential, host) else self._secrets[credential.secret].at_hand

    async def secret(self, credential: Credential, host: Host) -> Secret:
        """Return a secret by the entry that is in force, which may change while it is fetched."""
        while not (why := self.why_not(credential, host)):
            secret = self._secrets[credential.secret]
            value = await secret.get()
            if self._secrets.get(credential.secret) is secret:
                if isinstance(value, SecretUnavailable):
                    raise SecretUnavailable(*value.args)
                return value
        raise SecretUnavailable(why)

    def rejected(self, name: str, value: Secret) -> None:
        """Hear that an origin has answered 401 to this value."""
        if secret := self._secrets.get(name):
            secret.drop(value)


class KnownSecrets:
    def __init__(self, cache: SecretCache) -> None:
        self._cache = cache
        self._compiler = Workers("compiling the secrets for a scan", backlog=1)
        self._values: frozenset[str] = frozenset()
        self._own: tuple[Shapes, ...] = ()
        self._good_until = 0.0
        self._refreshing: asyncio.Task[None] | None = None
        self._fetches = self._fetches_seen = 0
        cache.listeners.append(self._fetched)

    @property
    def shapes(self) -> tuple[Shapes, ...]:
        return (*self._own, secret_scan.well_known())

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() < self._good_until and self._fetches == self._fetches_seen

    async def refresh(self) -> None:
        """Bring the proxy's own secrets up to date. Requests share the work, which is done once a second."""
        if not self.is_fresh:
            if self._refreshing is None or self._refreshing.done():
                self._refreshing = asyncio.create_task(self._refresh())
            await asyncio.shield(self._refreshing)

    def conceal(self, text: str) -> str:
        """Return text that a sandbox chose, for a record. If it holds a secret, return only the kind of that."""
        kind = _find(text.encode(errors="replace"), self.shapes)
        return f"[{kind}]" if kind else text

    def _fetched(self, name: str, worked: bool) -> None:
        self._fetches += worked

    async def _refresh(self) -> None:
        values, self._fetches_seen = await self._cache.values(), self._fetches
        if values != self._values:
            self._own, self._values = (await self._compiler.run(secret_scan.compile_secrets, values),), values
        self._good_until = time.monotonic() + _FRESH_FOR
