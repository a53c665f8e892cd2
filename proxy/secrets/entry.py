"""One secret over time: when it is fetched again, and what is used meanwhile. Requests share one fetch."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence

from egressgate.proxy.common.rates import backoff
from egressgate.proxy.common.workers import Busy, Workers
from egressgate.proxy.policy.credentials import Secret
from egressgate.proxy.secrets.fetching import FETCH_TIMEOUT, Fetcher, SecretUnavailable

logger = logging.getLogger(__name__)

_FIRST_RETRY, _LONGEST_RETRY = 2.0, 60.0
_RENEW_AT = 0.5
"""A minted secret that is used after this much of its life is renewed in the background."""
_LAST_PART, _LAST_SECONDS = 0.1, 60
"""It is not used in this last part of its life, or in these last seconds if that is less."""
_BETWEEN_DROPS = 10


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
