"""Checks of the files that the proxy will use, as it will see them from inside its container."""

import os
import shlex
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Protocol

from egressgate.netpolicy.docker.compose_files import COMPOSE_FILE, SETTINGS_FILE
from egressgate.netpolicy.docker.plan import proxy_user
from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.findings import CheckFailed, CheckWarning
from egressgate.netpolicy.preflight.proxy_container import HostFile, ProxyContainer
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.state import StateDir, read_token
from egressgate.proxy.export.otel_variables import OtelVariables, Otlp
from egressgate.proxy.policy.load.fallback import TeamFallback
from egressgate.proxy.policy.targets import parse_url
from egressgate.proxy.server.lenient import load_leniently
from egressgate.proxy.server.settings import Settings

_READ, _WRITE, _ENTER = 4, 2, 1
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class SecretSource(Protocol):
    @property
    def env(self) -> str | None: ...

    @property
    def file(self) -> Path | None: ...


type LoadSecrets = Callable[[Path], Mapping[str, SecretSource]]


def check_policy(settings: Settings) -> str:
    """Check the policy and its tests. The proxy does not start if it allows what a test says it must refuse."""
    policy, _ = TeamFallback().settle(load_leniently(settings), time.time())
    if broken := [
        f"Team {name}'s file does not load: {team.problem}" for name, team in policy.teams.items() if team.problem
    ]:
        raise CheckWarning("\n".join(broken), "egressgate check")
    return f"{settings.policy}: {policy}"


def check_state(state: StateDir) -> str:
    path, owner = state.path.absolute(), proxy_user(state)
    nearest = next(step for step in (path, *path.parents) if os.path.lexists(step))
    if not nearest.is_dir():
        raise CheckFailed(f"{nearest} is not a folder. Move it away, or give another --state-dir.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        if nearest != path:
            raise CheckFailed(f"You may not make the state folder in {nearest}. Give another --state-dir.")
        raise CheckFailed(f"You may not write in the state folder {path}.", _chown(owner, path, "-R"))
    for secret in (state.admin_token, state.guard_token, state.ca_key):
        if any(step.exists() and not os.access(step, os.R_OK) for step in (secret.parent, secret)):
            raise CheckFailed(f"You may not read {secret}.", _chown(owner, path, "-R"))
        if secret.exists() and secret.stat().st_mode & 0o007:
            raise CheckFailed(f"Anyone on this machine can read {secret}.", shlex.join(["chmod", "600", str(secret)]))
    if (settings := path / SETTINGS_FILE).exists():
        try:
            settings.read_text("utf-8")
        except UnicodeDecodeError:  # Compose would quote the file, and it may hold secrets.
            raise CheckFailed(f"{settings} is not UTF-8 text. Save it as UTF-8.") from None
    for token in filter(Path.exists, (state.admin_token, state.guard_token)):
        read_token(token)
    return f"{path} is writable" if nearest == path else f"{path} will be made"


def check_settings(proxy: ProxyContainer, state: StateDir) -> str:
    """Check the values in proxy.env, and the files that they name."""
    file = state.path / SETTINGS_FILE
    try:
        settings = proxy.settings
        variables = OtelVariables(proxy.environment)
        otlp = variables.wanted(settings.otlp)
    except SetupError as error:
        raise CheckFailed(f"{file}: {error}") from None
    _require_owner_of_state(proxy, state)
    for what, output in (("audit log", settings.audit_log), ("OCSF events", settings.ocsf_file)):
        if output and (place.bind.read_only if (place := proxy.on_host(output)) else proxy.has_only_binds):
            raise CheckFailed(f"{file}: the proxy cannot write its {what} to {output}. Put that under /state.")
    for name, path in proxy.inputs():
        if found := proxy.on_host(path):
            _require_readable(f"{name} names {path}", found, proxy, state)
        elif proxy.has_only_binds and (
            not path.is_absolute() or any(path.is_relative_to(b.source) for b in proxy.binds)
        ):
            raise CheckFailed(f"{name} names {path}, which is a path of the host. {proxy.describe_mounts()}")
    for name, path in proxy.inputs():
        if proxy.has_only_binds and not proxy.on_host(path):
            raise CheckWarning(f"{name} names {path}, which works only if the image has it. {proxy.describe_mounts()}")
    _warn_of_exports_that_go_nowhere(settings, variables, otlp, file)
    return f"{file} is valid" if file.exists() else "the defaults"


def check_secrets(proxy: ProxyContainer, state: StateDir, load: LoadSecrets) -> str:
    """Check the secrets file. It must load, but a missing secret is only a warning, since only its rules need it."""
    settings = proxy.settings
    path = settings.secrets or StateDir(settings.state_dir).secrets
    if (found := proxy.on_host(path)) is None:
        if settings.secrets or not proxy.has_only_binds:
            return f"{path} is not on this host, so the proxy checks it"
        raise CheckFailed(f"{state.secrets} links to a file that the proxy cannot see. {proxy.describe_mounts()}")
    if not os.path.lexists(found.path):
        return "there is no secrets file"
    _require_readable(f"The secrets file is {path}", found, proxy, state)
    sources = load(found.path)
    for name, source in sources.items():
        if source.env and not proxy.environment.get(source.env):
            raise CheckWarning(
                f"The secret {name} comes from {source.env}, which {state.path / SETTINGS_FILE} does not set."
            )
        if source.file:
            beside = source.file.is_relative_to(found.path.parent)
            inside = path.parent / source.file.relative_to(found.path.parent) if beside else source.file
            _warn_unless_readable(f"The secret {name} comes from {inside}", inside, proxy, state)
    return f"{found.path} is valid"


def _warn_of_exports_that_go_nowhere(
    settings: Settings, variables: OtelVariables, otlp: Otlp | None, file: Path
) -> None:
    for what, url in (("collector", otlp and otlp.url), ("webhook", settings.webhook)):
        if url and (host := str(parse_url(url).destination.host)) in _LOOPBACK:
            raise CheckWarning(
                f"{file}: the {what} is at {host}, which is the proxy's own container. "
                "For a program on this machine, write host.docker.internal."
            )
    if settings.otlp != "auto":
        return
    if variables.is_only_general:
        raise CheckWarning(
            f"{file} names a collector, but nothing in it asks for the audit log to be exported. "
            "Add EGRESSGATE_OTLP=on, or else EGRESSGATE_OTLP=off."
        )
    if not otlp and (name := OtelVariables(os.environ).asked_by):
        raise CheckWarning(
            f"{name} is set in this shell, but the proxy reads only {file}. "
            "Put the OTEL_* variables there to export the audit log, or else EGRESSGATE_OTLP=off."
        )


def _warn_unless_readable(subject: str, path: PurePath, proxy: ProxyContainer, state: StateDir) -> None:
    try:
        if found := proxy.on_host(path):
            _require_readable(subject, found, proxy, state)
        elif proxy.has_only_binds:
            raise CheckWarning(f"{subject}, which works only if the image has it. {proxy.describe_mounts()}")
    except CheckFailed as error:
        raise CheckWarning(error.detail, error.fix) from None


def _require_readable(subject: str, file: HostFile, proxy: ProxyContainer, state: StateDir) -> None:
    folders = [folder for folder in reversed(file.path.parents) if folder.is_relative_to(file.bind.source)]
    for step, access in (*((folder, _ENTER) for folder in folders), (file.path, _READ)):
        if not step.exists():
            raise CheckFailed(f"{subject}, but there is no {file.path}.")
        if proxy.user and not _is_handed_over(step, state) and not _permits(step, proxy.user, access):
            raise CheckFailed(
                f"{subject}, but the proxy's user {proxy.user} may not read {step}.", _chown(proxy.user, step)
            )
    if file.path.is_dir():
        raise CheckFailed(f"{subject}, but {file.path} is a folder.")


def _require_owner_of_state(proxy: ProxyContainer, state: StateDir) -> None:
    """Raise unless the proxy's user owns the state folder. A committed compose file names its author's user."""
    owner = proxy_user(state)
    if proxy.user is None or proxy.user.uid == owner.uid or sys.platform != "linux":
        return
    if not state.path.exists() or not _permits(state.path, proxy.user, _WRITE):
        raise CheckFailed(
            f"{COMPOSE_FILE} runs the proxy as {proxy.user}, who may not write in {state.path}.",
            f"export EGRESSGATE_USER={owner}",
        )


def _is_handed_over(path: Path, state: StateDir) -> bool:
    """Return whether `up` will give this path to the proxy's user, as it does with the state folder if root runs it."""
    return os.geteuid() == 0 and state.path.resolve() in (path.resolve(), path.parent.resolve())


def _permits(path: Path, user: User, access: int) -> bool:
    """Judge by the file's mode. An access control list, or a virtual machine's file sharing, may permit more."""
    status = path.stat()
    if sys.platform != "linux" or "system.posix_acl_access" in _attributes(path):
        return True
    shift = 6 if status.st_uid == user.uid else 3 if status.st_gid == user.gid else 0
    return bool(status.st_mode >> shift & access)


def _attributes(path: Path) -> list[str]:
    try:
        return os.listxattr(path)
    except OSError:
        return []


def _chown(user: User, path: Path, *flags: str) -> str:
    return shlex.join(["sudo", "chown", *flags, str(user), str(path)])
