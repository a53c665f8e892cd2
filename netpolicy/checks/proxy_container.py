"""The proxy's container as Compose will make it, and the checks of its settings and of the files that it reads."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, Self

import docker
import yaml
from docker.types import Mount
from msgspec import Struct

from egressgate.netpolicy.checks.harness import probe_arguments
from egressgate.netpolicy.clients.discovery import kit_folder
from egressgate.netpolicy.docker.compose import Compose
from egressgate.netpolicy.docker.compose_files import COMPOSE_FILE, PROXY, SETTINGS_FILE, Stack
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.image import IMAGE
from egressgate.netpolicy.docker.plan import compose_arguments, plan_files, proxy_user
from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.findings import CheckFailed, CheckWarning
from egressgate.proxy.access.secrets.sources import Source, load_sources
from egressgate.proxy.audit.export.options import PUBLIC_FILES, SECRET_FILES, OtelVariables, Otlp
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.state import StateDir
from egressgate.proxy.policy.destination import parse_url
from egressgate.proxy.server.settings import SPECS, Settings, variable

_OTHER_MOUNTS = {"tmpfs", "secrets", "configs", "volumes_from"}

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Bind(Struct, frozen=True):
    source: Path
    target: PurePath
    read_only: bool


class SeenFile(Struct, frozen=True):
    """What the proxy's user finds at a path in its container."""

    path: PurePath
    """Where the path leads, through any links."""
    error: str | None
    """The name of the error that reading it gives, such as ENOENT."""


class ProxyContainer(Struct, frozen=True):
    environment: dict[str, str]
    binds: list[Bind]
    user: User | None
    """This is None if the compose file names the user instead of giving numbers."""
    has_only_binds: bool
    """Whether every other file is the image's own, and read-only. A project may add volumes of other kinds."""

    @classmethod
    def read(cls, compose: Compose, deployment: Deployment, stack: Stack) -> Self:
        """Ask Compose, because its versions differ in how they read quotes and variables in proxy.env."""
        service = _read_service(compose, deployment, stack)
        environment = {name: str(text) for name, text in service.get("environment", {}).items() if text is not None}
        ids = re.fullmatch(r"(\d+):(\d+)", str(service.get("user")))
        binds = [_parse_bind(volume) for volume in service.get("volumes", ())]
        usual = service.get("image") == IMAGE and service.get("read_only") and not service.keys() & _OTHER_MOUNTS
        user = User(int(ids[1]), int(ids[2])) if ids else None
        return cls(environment, list(filter(None, binds)), user, bool(usual) and all(binds))

    @property
    def settings(self) -> Settings:
        return Settings.read({name: self.environment.get(variable(name)) for name in SPECS})

    def inputs(self) -> Iterator[tuple[str, PurePath]]:
        """Yield each file that a variable tells the proxy to read, with that variable's name."""
        settings = self.settings
        for name, spec in SPECS.items():
            if spec.metavar == "FILE" and name != "audit_log" and self.environment.get(variable(name)):
                value = getattr(settings, name)
                yield from ((variable(name), path) for path in (value if spec.many else [value]))
        if settings.otlp != "off":
            yield from OtelVariables(self.environment).files(*PUBLIC_FILES, *SECRET_FILES).items()

    def describe_mounts(self) -> str:
        mounts = " and ".join(f"{bind.source} as {bind.target}" for bind in self.binds)
        return f"The proxy runs in a container, where it sees {mounts}."

    def bind_of(self, path: PurePath) -> Bind | None:
        holders = [bind for bind in self.binds if ("/" / path).is_relative_to(bind.target)]
        return max(holders, key=lambda bind: len(bind.target.parts), default=None)

    def on_host(self, path: PurePath) -> Path | None:
        """Return the host's name for a path in the container, or None if no mount holds it."""
        bind = self.bind_of(path)
        return bind.source / ("/" / path).relative_to(bind.target) if bind else None

    def look_at(self, client: docker.DockerClient, paths: Sequence[PurePath]) -> list[SeenFile]:
        """Try to read these files in a container that has the proxy's image, user and mounts, and no network."""
        if not paths:
            return []
        binds = [bind for bind in self.binds if bind.source.exists()]
        said = client.containers.run(
            IMAGE,
            probe_arguments("files_probe", {"paths": list(map(str, paths))}),
            entrypoint=["python"],
            user=str(self.user) if self.user else None,
            mounts=[Mount(str(bind.target), str(bind.source), "bind", read_only=True) for bind in binds],
            network_mode="none",
            cap_drop=["ALL"],
            log_config={"type": "json-file"},
            remove=True,
        )
        return [SeenFile(PurePath(path), error) for path, error in json.loads(said)]


def _read_service(compose: Compose, deployment: Deployment, stack: Stack) -> dict[str, Any]:
    has_settings = os.path.exists(deployment.state.path / SETTINGS_FILE)  # noqa: PTH110
    if not deployment.has_own_compose_file:
        document = yaml.safe_load(plan_files(deployment, stack, portable=False)[COMPOSE_FILE])
    elif has_settings and kit_folder(deployment.state).exists():
        return compose.with_arguments(*compose_arguments(deployment, stack)).service(PROXY)
    else:
        document = yaml.safe_load(Path(COMPOSE_FILE).read_bytes())
    # Compose does not read files that name others which `up` has yet to write, so it gets this one service alone.
    keys = ["image", "user", "environment", "volumes"]
    keys += ["env_file"] if has_settings else []
    keys += [] if deployment.has_own_compose_file else ["read_only"]  # Another of the project's files may add mounts.
    service = {key: value for key, value in document.get("services", {}).get(PROXY, {}).items() if key in keys}
    alone = {"services": {PROXY: service}, "volumes": document.get("volumes") or {}}
    return compose.with_arguments("--project-name", stack.network, "--file", "-").service(
        PROXY, json.dumps(alone, ensure_ascii=False)
    )


def _parse_bind(volume: str | dict[str, Any]) -> Bind | None:
    if isinstance(volume, str):  # Compose 1 leaves the short form as it is.
        source, _, rest = volume.partition(":")
        target, _, mode = rest.partition(":")
        is_bind = source.startswith("/") and target
        return Bind(Path(source), PurePath(target), "ro" in mode.split(",")) if is_bind else None
    if volume.get("type") != "bind":
        return None
    return Bind(Path(volume["source"]), PurePath(volume["target"]), bool(volume.get("read_only")))


def check_settings(proxy: ProxyContainer, state: StateDir) -> str:
    """Check the values in proxy.env."""
    file = state.path / SETTINGS_FILE
    try:
        settings = proxy.settings
        variables = OtelVariables(proxy.environment)
        otlp = variables.wanted(settings.otlp)
    except SetupError as error:
        raise CheckFailed(f"{file}: {error}") from None
    _require_owner_of_state(proxy, state)
    for what, output in (("audit log", settings.audit_log), ("OCSF events", settings.ocsf_file)):
        if output and (bind.read_only if (bind := proxy.bind_of(output)) else proxy.has_only_binds):
            raise CheckFailed(f"{file}: the proxy cannot write its {what} to {output}. Put that under /state.")
    _warn_of_exports_that_go_nowhere(settings, variables, otlp, file)
    return f"{file} is valid" if file.exists() else "the defaults"


def check_files(client: docker.DockerClient, proxy: ProxyContainer, state: StateDir) -> str:
    """Check that the proxy can read its files. A missing secret is only a warning, since only its rules need it."""
    inputs = list(proxy.inputs())
    secrets = proxy.settings.secrets or StateDir(proxy.settings.state_dir).secrets
    *seen, seen_secrets = proxy.look_at(client, [*(path for _, path in inputs), secrets])
    for (name, path), file in zip(inputs, seen, strict=True):
        _require_readable(CheckFailed, f"{name} names {path}", file, proxy, state)
    if not os.path.lexists(proxy.on_host(secrets) or ""):
        return "the proxy can read its files, and has no secrets file here"
    _require_readable(CheckFailed, f"The secrets file is {secrets}", seen_secrets, proxy, state)
    if found := proxy.on_host(seen_secrets.path):
        _check_sources(client, proxy, state, load_sources(found), found.parent, secrets.parent)
    elif proxy.has_only_binds:
        raise CheckFailed(f"{state.secrets} links to a file that the proxy cannot see. {proxy.describe_mounts()}")
    return "the proxy can read its files, and the secrets file is valid"


def _check_sources(
    client: docker.DockerClient,
    proxy: ProxyContainer,
    state: StateDir,
    sources: Mapping[str, Source],
    folder_here: Path,
    folder_inside: PurePath,
) -> None:
    files: dict[str, PurePath] = {}
    for name, source in sources.items():
        if source.env and not proxy.environment.get(source.env):
            raise CheckWarning(
                f"The secret {name} comes from {source.env}, which {state.path / SETTINGS_FILE} does not set."
            )
        if file := source.file:
            files[name] = folder_inside / file.relative_to(folder_here) if file.is_relative_to(folder_here) else file
    for (name, path), seen in zip(files.items(), proxy.look_at(client, list(files.values())), strict=True):
        _require_readable(CheckWarning, f"The secret {name} comes from {path}", seen, proxy, state)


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


def _require_readable(
    problem: type[CheckFailed], subject: str, file: SeenFile, proxy: ProxyContainer, state: StateDir
) -> None:
    if not file.error:
        return
    if (here := proxy.on_host(file.path)) is None:
        if proxy.has_only_binds:  # A project's own volumes were not mounted.
            raise problem(f"{subject}, but the proxy would find no such file. {proxy.describe_mounts()}")
    elif file.error == "EISDIR":
        raise problem(f"{subject}, but {here} is a folder.")
    elif file.error != "EACCES":
        raise problem(f"{subject}, but there is no {here}.")
    elif not _is_handed_over(here, state):
        user = proxy.user or proxy_user(state)
        raise problem(f"{subject}, but the proxy's user {user} may not read {here}.", chown_command(user, here))


def _require_owner_of_state(proxy: ProxyContainer, state: StateDir) -> None:
    """Raise unless the proxy's user owns the state folder. A committed compose file names its author's user."""
    owner = proxy_user(state)
    if proxy.user and proxy.user.uid != owner.uid:
        raise CheckFailed(
            f"{COMPOSE_FILE} runs the proxy as {proxy.user}, who does not own {state.path}.",
            f"export EGRESSGATE_USER={owner}",
        )


def _is_handed_over(path: Path, state: StateDir) -> bool:
    """Return whether `up` will give this path to the proxy's user, as it does with the state folder if root runs it."""
    return os.geteuid() == 0 and state.path.resolve() in (path.resolve(), path.parent.resolve())


def chown_command(user: User, path: Path, *flags: str) -> str:
    return shlex.join(["sudo", "chown", *flags, str(user), str(path)])
