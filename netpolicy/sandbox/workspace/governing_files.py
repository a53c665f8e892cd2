"""Learning which files govern sandboxes: from the proxy, from every stack on the engine, and from this folder.

Whatever cannot be learnt is recorded as a doubt, and never taken to mean that there is nothing to protect.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

import msgspec

from egressgate.netpolicy.admin_client import AdminClient, NotListening
from egressgate.netpolicy.docker.compose_files import COMPOSE_FILE, FILES
from egressgate.netpolicy.docker.deployment import STACK_PROXY, Deployment, binds_of
from egressgate.netpolicy.sandbox.workspace.screen import Protection
from egressgate.netpolicy.sandbox.workspace.tree import read_small
from egressgate.proxy.advisories.lists import lists_of
from egressgate.proxy.common.errors import EgressError, SetupError
from egressgate.proxy.common.governing import FileKind, Governing, Trace, this_machine, trace, trace_state
from egressgate.proxy.common.state import StateDir, is_locked
from egressgate.proxy.common.trust import recorded_projects
from egressgate.proxy.net.endpoints import Endpoint
from egressgate.proxy.policy.load.loader import load_policy
from egressgate.proxy.policy.policy import Policy

if TYPE_CHECKING:  # The process back end starts without Docker's client library.
    import docker

_STACK_POLICY, _STACK_STATE, _STACK_ADMIN = PurePath("/policy"), PurePath("/state"), "9128/tcp"


def learn_protection(client: docker.DockerClient | None, deployment: Deployment, agent: str) -> Protection:
    """Learn what to protect. With no client, the engine is asked only if the proxy runs in a container."""
    protection = Protection()
    answered: set[Endpoint] = set()
    admin = problem = None
    with ExitStack() as connection:
        try:
            if admin := deployment.own_admin():
                governing = _ask(admin, agent)
                if client is None and _is_contained(governing):
                    client = _engine_if_any(connection)
                _add_proxy(protection, client, governing)
                answered.add(admin.endpoint)
        except SetupError as error:
            problem = None if _means_no_proxy(error, deployment) else str(error)
        if client is not None:
            _add_engine(protection, client, agent, answered)
    if problem and not (admin and admin.endpoint in answered):  # A stack may have answered to its own token.
        protection.doubts.append(problem)
    protection.add([*_this_folder(deployment), *_trusted_projects()])
    return protection


def _means_no_proxy(error: SetupError, deployment: Deployment) -> bool:
    """Return whether nothing listens where nothing need: a token file alone does not say that a proxy runs."""
    return isinstance(error, NotListening) and not (deployment.given_admin or is_locked(deployment.state.path))


def _is_contained(governing: Governing) -> bool:
    there, here = governing.machine, this_machine()
    return (there.kernel, there.root) != (here.kernel, here.root)


def _engine_if_any(connection: ExitStack) -> docker.DockerClient | None:
    """Connect to the engine, if we may. Without it, a proxy on this kernel is still understood by its inodes."""
    from egressgate.netpolicy.docker import engine

    with suppress(SetupError):
        return connection.enter_context(engine.engine())
    return None


def _add_engine(protection: Protection, client: docker.DockerClient, agent: str, answered: set[Endpoint]) -> None:
    from egressgate.netpolicy.docker import engine

    protection.engine_socket = engine.socket_path()
    for container in client.containers.list(all=True, filters={"label": STACK_PROXY}, ignore_removed=True):
        _add_stack(protection, container, agent, answered)


def _ask(admin: AdminClient, agent: str) -> Governing:
    admin.require_current_version()
    try:
        return msgspec.convert(admin.get("governing", agent=agent), Governing)
    except msgspec.ValidationError:
        raise SetupError(f"The proxy at {admin.endpoint} does not say which files it has loaded.") from None


def _add_proxy(protection: Protection, client: docker.DockerClient | None, governing: Governing) -> None:
    """Add what a proxy reported, wherever that runs."""
    there, here = governing.machine, this_machine()
    containers = []
    if client is not None and _is_contained(governing):
        running = client.containers.list(ignore_removed=True)
        containers = [each for each in running if each.attrs["Config"]["Hostname"] == there.hostname]
    if not containers and there.kernel != here.kernel:
        raise SetupError(
            f"The proxy runs on {there.hostname}, which is neither this machine nor one of its containers."
        )
    _add_report(protection, governing, [bind for container in containers for bind in binds_of(container).items()])


def _add_report(protection: Protection, governing: Governing, binds: list[tuple[PurePath, Path]]) -> None:
    """Add a proxy's report. Its inodes say what it reads now, and its paths say what a restart would read."""
    comparable = governing.machine.kernel == this_machine().kernel
    if comparable:
        protection.add(governing.traces)
    for reported in governing.traces:
        passed = [trace(path) for step in reported.steps for path in _on_host(step.path, binds)]
        protection.add([*(trace(path, reported.kind) for path in _on_host(reported.path, binds)), *passed])
        if reported.exists:  # The path itself may be a link that leads into another mount.
            protection.add(trace(path, reported.kind) for path in _on_host(reported.steps[-1].path, binds))
        if not comparable and (moved := next((each for each in passed if _is_gone(Path(each.path))), None)):
            protection.doubts.append(_moved(moved))


def _add_stack(protection: Protection, container: Any, agent: str, answered: set[Endpoint]) -> None:
    """Add a stack's files, even if it is stopped. Its proxy is asked with its own token, and then joins `answered`."""
    binds = binds_of(container)
    state, published = binds.get(_STACK_STATE), (container.ports or {}).get(_STACK_ADMIN)
    endpoint = Endpoint(published[0]["HostIp"], int(published[0]["HostPort"])) if published else None
    if state and endpoint and endpoint not in answered:
        with suppress(SetupError):
            _add_report(protection, _ask(AdminClient(endpoint, StateDir(state).admin_token), agent), [*binds.items()])
            answered.add(endpoint)
    sources = [trace(source) for source in binds.values()]
    protection.add([*sources, *(trace_state(state) if state else ()), *_compose_files(container.labels)])
    if container.attrs["State"]["Running"] and endpoint not in answered:  # It reads only what is mounted in it.
        for source in sources:
            if source.exists:
                protection.seal(
                    source, f"the files of {container.name}, which does not say which in {source.path} it reads"
                )
            elif _is_gone(Path(source.path)):
                protection.doubts.append(_moved(source))
    elif endpoint not in answered:
        _add_stopped_policy(protection, container, binds)


def _add_stopped_policy(protection: Protection, container: Any, binds: dict[PurePath, Path]) -> None:
    """Add the policy that a stopped stack would load. If it reads more in that folder, nobody can say what."""
    settings = dict(entry.partition("=")[::2] for entry in container.attrs["Config"].get("Env") or ())
    policies = _on_host(settings.pop("EGRESSGATE_POLICY", ""), [*binds.items()])
    files: list[Path] = []
    for policy in policies:
        with suppress(EgressError):
            protection.add(_lists(load_policy(policy, before_read=files.append), policy))
    protection.add(map(trace, files))
    state = binds.get(_STACK_STATE)
    more = [*settings.values(), os.fsdecode(read_small(StateDir(state.resolve()).secrets)) if state else ""]
    if not policies or any(str(_STACK_POLICY) in text for text in more):
        for folder in (trace(source) for place, source in binds.items() if place != _STACK_STATE):
            if folder.exists:
                protection.unprotectable[folder.steps[-1].inode] = f"the files of {container.name}, which is stopped"


def _on_host(path: str, binds: list[tuple[PurePath, Path]]) -> list[Path]:
    """Return the host's name for a path in a container, by the innermost mount; or none, if it is not mounted."""
    around = [(place, source) for place, source in binds if PurePath(path).is_relative_to(place)]
    innermost = max((place for place, _ in around), default=None)
    return [source / PurePath(path).relative_to(place) for place, source in around if place == innermost]


def _is_gone(path: Path) -> bool:
    """Return whether the path no longer exists. A folder that we may not enter is closed to our sandboxes too."""
    try:
        path.lstat()
    except OSError as error:
        return not isinstance(error, PermissionError)
    return False


def _moved(missing: Trace) -> str:
    return (
        f"A proxy's container was given {missing.path}, which has since been moved. "
        "Move it back, or run `egressgate up` where it is now."
    )


def _compose_files(labels: dict[str, str]) -> Iterator[Trace]:
    if folder := labels.get("com.docker.compose.project.working_dir"):
        given = filter(None, labels.get("com.docker.compose.project.config_files", "").split(","))
        yield from (trace(Path(folder, name)) for name in (*given, *FILES, ".env"))


def _this_folder(deployment: Deployment) -> Iterator[Trace]:
    """Yield the files that a proxy would read if it were started here with the same flags."""
    files = [Path(name) for name in FILES if trace(Path(name)).exists]
    if trace(deployment.settings.policy).exists:
        with suppress(EgressError):
            yield from _lists(deployment.settings.load_policy(files.append), deployment.settings.policy)
    yield from map(trace, files)
    state = deployment.state
    if files or trace(state.admin_token).exists:
        yield from trace_state(state.path)
    if token_file := deployment.settings.admin_token_file:
        yield trace(token_file, FileKind.SECRET)


def _lists(policy: Policy, file: Path) -> list[Trace]:
    return [trace(Path(path), FileKind.TREE) for path in lists_of(policy.allows, file)]


def _trusted_projects() -> Iterator[Trace]:
    """Yield what the next command in any recorded project would act on with no question."""
    for project in recorded_projects():
        yield trace(project.state, FileKind.STATE)
        if project.is_reviewed:
            yield trace(project.folder / COMPOSE_FILE)
