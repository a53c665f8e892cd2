"""Getting one secret from its source. This blocks. No message from here holds a secret, or a command's output."""

import os
from pathlib import Path

from egressgate.proxy.common.errors import EgressError
from egressgate.proxy.common.units import format_size
from egressgate.proxy.net.client import CallFailed, Outbound
from egressgate.proxy.policy.credentials import Secret
from egressgate.proxy.secrets import minting
from egressgate.proxy.secrets.programs import MAX_OUTPUT, Program, ProgramFailed
from egressgate.proxy.secrets.sources import Aws, GithubApp, OAuth2, Source

FETCH_TIMEOUT = 30
_SHORTEST, _LONGEST = 4, 16384
_SHORTEST_LIFE, _LONGEST_LIFE = 1, 86400


class SecretUnavailable(EgressError):
    pass


class Fetcher:
    def __init__(self, source: Source, calls: Outbound) -> None:
        self.source = source
        self.kind = "issuer" if source.mint else "file" if source.file else "command"
        self.client_secret: Secret | None = None
        """The long-lived secret for which tokens were last minted."""
        self._calls = calls
        self._program = Program(source.folder or Path("/"))  # AWS's chain too must run no project's files.

    def fetch(self) -> tuple[Secret, float]:
        """Return the secret, and for how many seconds it holds."""
        if not self.source.mint:
            return Secret(_one_line(self._read())), self.source.cache
        try:
            secret, seconds = self._mint()
        except CallFailed as error:
            raise SecretUnavailable(str(error)) from None
        if (
            any(_one_line(part.encode(errors="replace")) != part for part in secret.parts)
            or not seconds >= _SHORTEST_LIFE
        ):
            raise SecretUnavailable("its issuer gave a token that has expired or is not plain text. Check the clock")
        return secret, min(seconds, _LONGEST_LIFE)

    def end_command(self) -> None:
        """Kill its command, if that is running, with all that the command has started."""
        self._program.kill()

    def _mint(self) -> minting.Minted:
        match self.source.mint:
            case OAuth2() as client:
                self.client_secret = Secret(_one_line(self._read()))
                return minting.mint_oauth2(client, self.client_secret.text, self._calls)
            case GithubApp() as app:
                return minting.mint_for_app(app, self._read(), self._calls)
        assert isinstance(self.source.mint, Aws)
        return minting.mint_for_aws(self.source.mint, self._calls, self._program)

    def _read(self) -> bytes:
        source = self.source
        try:
            if source.env:
                return os.environb.get(source.env.encode(), b"")
            return _read_file(source.file) if source.file else self._program.run(source.command, FETCH_TIMEOUT)
        except ProgramFailed as error:
            raise SecretUnavailable(f"its command {error}") from None
        except OSError as error:
            raise SecretUnavailable(f"its {'file' if source.file else 'command'} failed: {error.strerror}") from None


def _read_file(path: Path) -> bytes:
    with path.open("rb") as file:
        if len(data := file.read(MAX_OUTPUT + 1)) > MAX_OUTPUT:
            raise SecretUnavailable(f"its file is over {format_size(MAX_OUTPUT)}")
    return data


def _one_line(data: bytes) -> str:
    text = data.decode("utf-8-sig", "replace").strip()
    if not (_SHORTEST <= len(text) <= _LONGEST and text.isascii() and text.isprintable()):
        raise SecretUnavailable(
            f"it is not one line of {_SHORTEST} or more ASCII characters" if text else "it is empty"
        )
    return text
