"""Fetching secrets, and keeping each for its cache time. No message from here holds one, or a command's output."""

import asyncio
import logging
import os
import subprocess
import time
from collections.abc import Mapping

from proxy.errors import EgressError
from proxy.gate.secret_sources import Source
from proxy.policy.destination import Host, parse_host
from proxy.policy.policy import Policy

logger = logging.getLogger(__name__)

_COMMAND_TIMEOUT = 30
_RETRY_AFTER = 2.0
_SHORTEST, _LONGEST = 4, 16384


class SecretUnavailable(EgressError):
    pass


class Vault:
    def __init__(self, sources: Mapping[str, Source]) -> None:
        self.sources = sources
        self._cache: dict[str, tuple[float, str | SecretUnavailable]] = {}
        self._fetches: dict[str, asyncio.Task[None]] = {}

    def why_not(self, name: str, host: Host) -> str | None:
        if (source := self.sources.get(name)) is None:
            return "it is not in the --secrets file"
        return None if source.hosts is None or host in source.hosts else f"its `hosts` do not list {host}"

    def warn_of_gaps(self, policy: Policy) -> None:
        for rule in policy.allows:
            if rule.credential and (why := self.why_not(rule.credential.secret, parse_host(str(rule.host)))):
                logger.warning("Rule %s will refuse, for want of its secret: %s.", rule.id, why)

    async def secret(self, name: str, host: Host) -> str:
        """Requests that need it at the same time share one fetch."""
        if why := self.why_not(name, host):
            raise SecretUnavailable(why)
        if time.monotonic() >= self._cache.get(name, (0, ""))[0]:
            if name not in self._fetches or self._fetches[name].done():
                self._fetches[name] = asyncio.create_task(self._refresh(name))
            await asyncio.shield(self._fetches[name])
        if isinstance(secret := self._cache[name][1], SecretUnavailable):
            raise SecretUnavailable(*secret.args)
        return secret

    async def _refresh(self, name: str) -> None:
        source = self.sources[name]
        try:
            secret = await asyncio.to_thread(_fetch, source)
            self._cache[name] = (time.monotonic() + source.cache, secret)
        except SecretUnavailable as error:  # Remembered for a moment, so that a sandbox cannot make it run hot.
            logger.error("The secret %s is not available: %s.", name, error)
            self._cache[name] = (time.monotonic() + _RETRY_AFTER, error)


def _fetch(source: Source) -> str:
    try:
        if source.env:
            data = os.environb.get(source.env.encode(), b"")
        elif source.file:
            data = source.file.read_bytes()
        else:
            quiet = subprocess.DEVNULL
            data = subprocess.check_output(source.command, stdin=quiet, stderr=quiet, timeout=_COMMAND_TIMEOUT)
    except subprocess.CalledProcessError as error:
        raise SecretUnavailable(f"its command exited with status {error.returncode}") from None
    except subprocess.TimeoutExpired:
        raise SecretUnavailable("its command took too long") from None
    except OSError as error:
        raise SecretUnavailable(f"its {'file' if source.file else 'command'} failed: {error.strerror}") from None
    secret = data.decode("utf-8-sig", "replace").strip()
    if not (_SHORTEST <= len(secret) <= _LONGEST and secret.isascii() and secret.isprintable()):
        raise SecretUnavailable(
            f"it is not one line of {_SHORTEST} or more ASCII characters" if secret else "it is empty"
        )
    return secret
