"""Getting one secret from its source. This blocks. No message from here holds a secret, or a command's output."""

import os
import signal
import subprocess
from contextlib import suppress

from egressgate.proxy.common.errors import EgressError
from egressgate.proxy.net.own_calls import CallFailed, OwnCalls
from egressgate.proxy.policy.credentials import Secret
from egressgate.proxy.secrets import minting
from egressgate.proxy.secrets.sources import Aws, GithubApp, OAuth2, Source

FETCH_TIMEOUT = 30
_SHORTEST, _LONGEST = 4, 16384
_LONGEST_LIFE = 86400


class SecretUnavailable(EgressError):
    pass


class Fetcher:
    def __init__(self, source: Source, calls: OwnCalls) -> None:
        self.source = source
        self.kind = "issuer" if source.mint else "file" if source.file else "command"
        self.client_secret: Secret | None = None
        """The long-lived secret for which tokens were last minted."""
        self._calls = calls
        self._aws = minting.AwsKeys(source.mint, calls) if isinstance(source.mint, Aws) else None
        self._command: subprocess.Popen[bytes] | None = None

    def fetch(self) -> tuple[Secret, float]:
        """Return the secret, and for how many seconds it holds."""
        if not self.source.mint:
            return Secret(_one_line(self._read())), self.source.cache
        try:
            secret, seconds = self._mint()
        except CallFailed as error:
            raise SecretUnavailable(str(error)) from None
        if any(_one_line(part.encode(errors="replace")) != part for part in secret.parts) or not seconds > 0:
            raise SecretUnavailable("its issuer gave a token that has expired or is not plain text. Check the clock")
        return secret, min(seconds, _LONGEST_LIFE)

    def end_command(self) -> None:
        """Kill its command, if that is running, with all that the command has started."""
        if command := self._command:
            with suppress(OSError):
                os.killpg(command.pid, signal.SIGKILL)

    def _mint(self) -> minting.Minted:
        match self.source.mint:
            case OAuth2() as client:
                self.client_secret = Secret(_one_line(self._read()))
                return minting.mint_oauth2(client, self.client_secret.text, self._calls)
            case GithubApp() as app:
                return minting.mint_for_app(app, self._read(), self._calls)
        assert self._aws
        return self._aws.mint()

    def _read(self) -> bytes:
        source = self.source
        try:
            if source.env:
                return os.environb.get(source.env.encode(), b"")
            return source.file.read_bytes() if source.file else self._run_command()
        except OSError as error:
            raise SecretUnavailable(f"its {'file' if source.file else 'command'} failed: {error.strerror}") from None

    def _run_command(self) -> bytes:
        quiet = subprocess.DEVNULL
        with subprocess.Popen(
            self.source.command, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet, start_new_session=True
        ) as self._command:
            try:
                output, _ = self._command.communicate(timeout=FETCH_TIMEOUT + 1)
            except subprocess.TimeoutExpired:  # Something that it started has left its group, and holds the pipe.
                output = b""
        status, self._command = self._command.returncode, None
        if status:
            raise SecretUnavailable(f"its command exited with status {status}")
        return output


def _one_line(data: bytes) -> str:
    text = data.decode("utf-8-sig", "replace").strip()
    if not (_SHORTEST <= len(text) <= _LONGEST and text.isascii() and text.isprintable()):
        raise SecretUnavailable(
            f"it is not one line of {_SHORTEST} or more ASCII characters" if text else "it is empty"
        )
    return text
