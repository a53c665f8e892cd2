"""`check --secrets`: fetching each secret once, as the proxy would. No value is ever printed."""

import asyncio
import logging

from msgspec import Struct

from egressgate.proxy.access.secrets.cache import SecretCache
from egressgate.proxy.access.secrets.sources import load_sources
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.server.outbound import outbound_of
from egressgate.proxy.server.settings import Settings
from egressgate.proxy.server.state_folder import open_trusted_state


class SecretsReport(Struct, frozen=True):
    secrets: dict[str, str | None]
    """Each secret, with what is wrong with it, or None if it works."""
    gaps: dict[str, str]
    """The rules that name a secret which they cannot have, with the reason."""

    @property
    def ok(self) -> bool:
        return not self.gaps and not any(self.secrets.values())


def try_secrets(settings: Settings, policy: Policy) -> SecretsReport:
    logging.getLogger("egressgate").setLevel(logging.CRITICAL)  # The report says all that the log would.
    sources = load_sources(settings.secrets or open_trusted_state(settings).secrets, optional=settings.secrets is None)

    async def fetch_all() -> SecretsReport:
        cache = SecretCache(sources, outbound_of(settings))
        try:
            return SecretsReport(await cache.problems(), cache.gaps(policy))
        finally:
            cache.close()

    return asyncio.run(fetch_all())
