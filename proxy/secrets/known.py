"""What a scan looks for: the well-known shapes of keys, and the secrets that this proxy holds now."""

import asyncio
import time
from functools import lru_cache

from egressgate.proxy.common.workers import Workers
from egressgate.proxy.content import secret_scan
from egressgate.proxy.content.secret_scan import Shapes
from egressgate.proxy.secrets.cache import SecretCache

_FRESH_FOR = 1.0
_find = lru_cache(maxsize=64)(secret_scan.find)
"""Each text is recorded twice, with a request's decision and at its end."""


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
