"""Fetching secrets, and keeping each for its cache time. No message from here holds one, or a command's output."""

import asyncio
import logging
import os
import signal
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress

from egressgate.proxy.common.errors import EgressError
from egressgate.proxy.common.workers import Busy, Workers
from egressgate.proxy.policy.destination import Host, parse_host
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.secrets.sources import Source

logger = logging.getLogger(__name__)

_FETCH_TIMEOUT = 30
_RETRY_AFTER = 2.0
_SCAN_PATIENCE = 2.0
_SCAN_RETRY_AFTER = 60.0
_SHORTEST, _LONGEST = 4, 16384


class SecretUnavailable(EgressError):
    pass


class SecretCache:
    def __init__(self, sources: Mapping[str, Source]) -> None:
        self._secrets: dict[str, _Secret] = {}
        self.use(sources)

    def use(self, sources: Mapping[str, Source]) -> None:
        """Put a secrets file in force. A secret whose entry has not changed stays in the cache."""
        earlier, self._secrets = self._secrets, {}
        for name, source in sources.items():
            is_unchanged = name in earlier and earlier[name].source == source
            self._secrets[name] = earlier.pop(name) if is_unchanged else _Secret(name, source)
        for secret in earlier.values():
            secret.end_command()

    def close(self) -> None:
        self.use({})

    def why_not(self, name: str, host: Host) -> str | None:
        if (secret := self._secrets.get(name)) is None:
            return "it is not in the --secrets file"
        hosts = secret.source.hosts
        return None if hosts is None or host in hosts else f"its `hosts` do not list {host}"

    def warn_of_gaps(self, policy: Policy) -> None:
        for rule in policy.allows:
            if rule.credential and (why := self.why_not(rule.credential.secret, parse_host(str(rule.host)))):
                logger.warning("Rule %s will refuse, for want of its secret: %s.", rule.id, why)

    async def values(self) -> frozenset[str]:
        """Return every secret that can be had in a moment, and what each was before it last changed.

        A command is run for this only once. After that it is run when a request needs its secret.
        """
        secrets = list(self._secrets.values())
        if fetches := [fetch for secret in secrets if (fetch := secret.refresh_for_a_scan())]:
            await asyncio.wait(fetches, timeout=_SCAN_PATIENCE)
        return frozenset(value for secret in secrets for value in secret.known)

    async def secret(self, name: str, host: Host) -> str:
        """Return a secret by the entry that is in force, which may change while it is fetched."""
        while not (why := self.why_not(name, host)):
            secret = self._secrets[name]
            value = await secret.get()
            if self._secrets.get(name) is secret:
                if isinstance(value, SecretUnavailable):
                    raise SecretUnavailable(*value.args)
                return value
        raise SecretUnavailable(why)


class _Secret:
    """Each has a thread of its own, so one that hangs delays no other. Requests share one fetch."""

    def __init__(self, name: str, source: Source) -> None:
        self.source = source
        self.known: tuple[str, ...] = ()
        """Its last two values."""
        self._name = name
        self._thread = Workers(f"the secret {name}")
        self._value: str | SecretUnavailable = ""
        self._good_until = 0.0
        self._fetching: asyncio.Task[None] | None = None
        self._command: subprocess.Popen[bytes] | None = None

    async def get(self) -> str | SecretUnavailable:
        if time.monotonic() >= self._good_until:
            if self._fetching is None or self._fetching.done():
                self._fetching = asyncio.create_task(self._refresh())
            await asyncio.shield(self._fetching)
        return self._value

    def refresh_for_a_scan(self) -> asyncio.Task[None] | None:
        """Return the fetch, if this starts one. One that is already under way may hang, and is not waited for."""
        due = self._good_until + _SCAN_RETRY_AFTER * isinstance(self._value, SecretUnavailable)
        is_due = self._fetching is None or (
            self._fetching.done() and not self.source.command and time.monotonic() >= due
        )
        if is_due:
            self._fetching = asyncio.create_task(self._refresh())
        return self._fetching if is_due else None

    def end_command(self) -> None:
        """Kill its command, if that is running, with all that the command has started."""
        if command := self._command:
            with suppress(OSError):
                os.killpg(command.pid, signal.SIGKILL)

    async def _refresh(self) -> None:
        try:
            self._value = await asyncio.wait_for(self._thread.run(self._fetch), _FETCH_TIMEOUT)
        except (TimeoutError, Busy):
            self.end_command()
            self._value = SecretUnavailable(f"its {self._kind} took too long")
        except SecretUnavailable as error:
            self._value = error
        if isinstance(self._value, str) and self._value not in self.known:
            self.known = (*self.known[-1:], self._value)
        if failed := isinstance(self._value, SecretUnavailable):
            logger.error("The secret %s is not available: %s.", self._name, self._value)
        # A failure is remembered for a moment, so that a sandbox cannot make a command run hot.
        self._good_until = time.monotonic() + (_RETRY_AFTER if failed else self.source.cache)

    @property
    def _kind(self) -> str:
        return "file" if self.source.file else "command"

    def _fetch(self) -> str:
        try:
            if self.source.env:
                data = os.environb.get(self.source.env.encode(), b"")
            else:
                data = self.source.file.read_bytes() if self.source.file else self._run_command()
        except OSError as error:
            raise SecretUnavailable(f"its {self._kind} failed: {error.strerror}") from None
        secret = data.decode("utf-8-sig", "replace").strip()
        if not (_SHORTEST <= len(secret) <= _LONGEST and secret.isascii() and secret.isprintable()):
            raise SecretUnavailable(
                f"it is not one line of {_SHORTEST} or more ASCII characters" if secret else "it is empty"
            )
        return secret

    def _run_command(self) -> bytes:
        quiet = subprocess.DEVNULL
        with subprocess.Popen(
            self.source.command, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet, start_new_session=True
        ) as self._command:
            try:
                output, _ = self._command.communicate(timeout=_FETCH_TIMEOUT + 1)
            except subprocess.TimeoutExpired:  # Something that it started has left its group, and holds the pipe.
                output = b""
        status, self._command = self._command.returncode, None
        if status:
            raise SecretUnavailable(f"its command exited with status {status}")
        return output
