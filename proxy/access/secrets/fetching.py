"""Getting one secret from its source. This blocks. No message from here holds a secret, or a command's output."""

import os
import selectors
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, NamedTuple

import jwt
import msgspec
from msgspec import Meta, Struct

from egressgate.proxy.access.secrets import aws_keys
from egressgate.proxy.access.secrets.sources import Aws, GithubApp, OAuth2, Source
from egressgate.proxy.common.child import python_command, python_environment
from egressgate.proxy.common.errors import EgressError
from egressgate.proxy.common.units import format_size
from egressgate.proxy.net.client import CallFailed, OutboundClient, client_login
from egressgate.proxy.policy.terms import Secret

MAX_OUTPUT = 2**16

_USUAL_LIFE = 300.0
"""Seconds, for a token whose issuer does not say."""
_AWS_TIMEOUT = 20

FETCH_TIMEOUT = 30
_SHORTEST, _LONGEST = 4, 16384
_SHORTEST_LIFE, _LONGEST_LIFE = 1, 86400


class ProgramFailed(EgressError):
    """The text says what the program did, and quotes none of its output."""


class Program:
    """Runs one program at a time, which another thread may kill."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._process: subprocess.Popen[bytes] | None = None

    def run(
        self, command: Sequence[str], seconds: float, given: bytes = b"", environment: Mapping[str, str] | None = None
    ) -> bytes:
        """Return what the program prints. `given` is its input, which must be small enough for a pipe to hold."""
        pipe, deadline = subprocess.PIPE, time.monotonic() + seconds
        with subprocess.Popen(
            command,
            0,
            cwd=self._folder,
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.DEVNULL,
            env=environment,
            start_new_session=True,
        ) as process:
            assert process.stdin
            assert process.stdout
            self._process = process
            try:
                with suppress(BrokenPipeError), process.stdin:
                    process.stdin.write(given)
                output = _read(process.stdout.fileno(), deadline)
                status = process.wait(deadline - time.monotonic())
            except (TimeoutError, subprocess.TimeoutExpired):
                raise ProgramFailed("took too long") from None
            finally:
                if process.returncode is None:
                    self.kill()
                self._process = None
        if status:
            raise ProgramFailed(f"exited with status {status}")
        return output

    def kill(self) -> None:
        """Kill the program, if it is running, with all that it has started."""
        if process := self._process:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)


def _read(pipe: int, deadline: float) -> bytes:
    output = b""
    with selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        while len(output) <= MAX_OUTPUT:
            if (left := deadline - time.monotonic()) <= 0 or not selector.select(left):
                raise TimeoutError
            if not (piece := os.read(pipe, MAX_OUTPUT)):
                return output
            output += piece
    raise ProgramFailed(f"printed over {format_size(MAX_OUTPUT)}")


class Minted(NamedTuple):
    secret: Secret
    seconds: float


class _AccessToken(Struct):
    access_token: str
    expires_in: float | None = None


class _InstallationToken(Struct):
    token: str
    expires_at: Annotated[datetime, Meta(tz=True)]


def mint_oauth2(client: OAuth2, client_secret: str, outbound: OutboundClient) -> Minted:
    optional = {"scope": " ".join(client.scopes), "audience": client.audience}
    form = {"grant_type": "client_credentials"} | {name: value for name, value in optional.items() if value}
    if client.login_in_form:
        form |= {"client_id": client.client_id, "client_secret": client_secret}
    headers = {} if client.login_in_form else client_login(client.client_id, client_secret)
    answer = outbound.json(client.token_url, _AccessToken, form=form, headers=headers)
    return Minted(Secret(answer.access_token), answer.expires_in or _USUAL_LIFE)


def mint_for_app(app: GithubApp, private_key: bytes, outbound: OutboundClient) -> Minted:
    now = int(time.time())
    try:  # It is dated a minute back, in case our clock is ahead.
        proof = jwt.encode({"iss": app.app_id, "iat": now - 60, "exp": now + 540}, private_key, "RS256")
    except (jwt.PyJWTError, ValueError, TypeError, AttributeError):
        raise CallFailed("its `key` is not an RSA private key in PEM form") from None
    narrowing = {"repositories": app.repositories, "permissions": dict(app.permissions)}
    answer = outbound.json(
        f"{app.api_url.rstrip('/')}/app/installations/{app.installation}/access_tokens",
        _InstallationToken,
        headers={"Authorization": f"Bearer {proof}", "Accept": "application/vnd.github+json"},
        body={name: value for name, value in narrowing.items() if value},
    )
    return Minted(Secret(answer.token), answer.expires_at.timestamp() - time.time())


def mint_for_aws(aws: Aws, outbound: OutboundClient, program: Program) -> Minted:
    if not find_spec("botocore"):
        raise CallFailed("it needs botocore. Run: pip install 'egressgate[aws]'")
    from egressgate.proxy.content import sigv4  # noqa: F401 - Here, its import holds up no traffic.

    upstream = outbound.proxy_url(aws.sts_url or f"https://sts.{aws.region}.amazonaws.com")
    upstream_ca = str(outbound.upstream.cas[0].absolute()) if outbound.upstream and outbound.upstream.cas else None
    roots = [str(path.absolute()) for path in outbound.root_files]
    job = msgspec.json.encode(aws_keys.KeysJob(aws, roots, upstream, upstream_ca))
    try:
        output = program.run(python_command(aws_keys.__name__), _AWS_TIMEOUT, job, python_environment())
        keys: aws_keys.KeysAnswer = msgspec.json.decode(output, type=aws_keys.KeysAnswer)
    except (ProgramFailed, OSError, msgspec.DecodeError) as error:
        raise CallFailed(f"the call for AWS's keys {error if isinstance(error, ProgramFailed) else 'failed'}") from None
    if isinstance(keys, str):
        raise CallFailed(keys)
    seconds = _USUAL_LIFE if keys.expires is None else keys.expires - time.time()
    return Minted(Secret(keys.secret_key, keys.key_id, keys.session_token), seconds)


class SecretUnavailable(EgressError):
    pass


class Fetcher:
    def __init__(self, source: Source, calls: OutboundClient) -> None:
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

    def _mint(self) -> Minted:
        match self.source.mint:
            case OAuth2() as client:
                self.client_secret = Secret(_one_line(self._read()))
                return mint_oauth2(client, self.client_secret.text, self._calls)
            case GithubApp() as app:
                return mint_for_app(app, self._read(), self._calls)
        assert isinstance(self.source.mint, Aws)
        return mint_for_aws(self.source.mint, self._calls, self._program)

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
        wanted = f"one line of {_SHORTEST} to {_LONGEST:,} ASCII characters"
        raise SecretUnavailable(f"it is not {wanted}" if text else "it is empty")
    return text
