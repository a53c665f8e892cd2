"""The secrets that are in force, each kept for its cache time. No message from here holds one."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from itertools import islice

from egressgate.proxy.net.client import Outbound
from egressgate.proxy.policy.credentials import Credential, Secret
from egressgate.proxy.policy.destination import Host, parse_host
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.secrets.entry import CachedSecret
from egressgate.proxy.secrets.fetching import Fetcher, SecretUnavailable
from egressgate.proxy.secrets.sources import Aws, Source

logger = logging.getLogger(__name__)

_SCAN_PATIENCE = 2.0
_MOST_WARNINGS = 20
_NOT_LISTED = "it is not in the --secrets file"


class SecretCache:
    def __init__(self, sources: Mapping[str, Source], calls: Outbound) -> None:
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
            await asyncio.wait(fetches, timeout=_SCAN_PATIENCE)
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
