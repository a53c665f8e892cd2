"""Running every check in order. A check is skipped if it depends on one that failed."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from ipaddress import IPv4Network
from pathlib import Path, PurePath
from typing import Any

import docker
from msgspec.structs import replace

from egressgate.netpolicy.docker import engine, status
from egressgate.netpolicy.docker.compose import Compose
from egressgate.netpolicy.docker.compose_files import COMPOSE_FILE, GUARD, PROXY, Stack, read_services
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.network import find_network
from egressgate.netpolicy.docker.plan import plan_stack
from egressgate.netpolicy.docker.services import find_containers, is_healthy, require_same_folder, service_of
from egressgate.netpolicy.findings import CheckFailed, CheckWarning, Finding, Status
from egressgate.netpolicy.preflight import files, machine, process
from egressgate.netpolicy.preflight.proxy_container import ProxyContainer
from egressgate.proxy.common.errors import EgressError, SetupError
from egressgate.proxy.net.endpoints import parse_endpoint
from egressgate.proxy.server.state_folder import open_trusted_state

type _Check = tuple[str, Callable[[], str], tuple[str, ...]]
"""A name, what to call, and the names of the checks that it depends on."""


def examine(
    deployment: Deployment, subnet: IPv4Network | None, load_secrets: files.LoadSecrets, *, running: bool = False
) -> list[Finding]:
    """Check whether `up` can work here. With `running`, also look at the stack as it is now."""
    with ExitStack() as cleanup:
        it = _Checks(deployment, subnet, cleanup)
        checks: list[_Check] = [
            ("engine", it.check_engine, ()),
            ("compose", it.check_compose, ()),
            ("kernel", lambda: machine.check_kernel(it.client, it.info), ("engine",)),
            ("firewall", lambda: machine.check_firewall(it.info), ("engine",)),
            ("policy", lambda: files.check_policy(deployment.settings), ()),
            ("state", lambda: files.check_state(deployment.state), ()),
            ("network", it.check_network, ("engine",)),
            ("mounts", it.check_mounts, ("compose", "policy", "state", "network")),
            ("settings", lambda: files.check_settings(it.proxy, deployment.state), ("mounts",)),
            ("secrets", lambda: files.check_secrets(it.proxy, deployment.state, load_secrets), ("settings",)),
            *([("stack", it.check_stack, ("network",))] if running else []),
        ]
        return _run_all(checks)


def examine_without_stack(deployment: Deployment, backend: str) -> list[Finding]:
    """Check whether `run` can work on the process back end, or else on Podman or rootless Docker."""
    own: list[_Check] = [("process", process.check_sandbox, ()), ("limits", process.check_limits, ("process",))]
    return _run_all(
        [
            *(own if backend == "process" else [("engine", machine.check_engine_without_stack, ())]),
            ("policy", lambda: files.check_policy(deployment.settings), ()),
            ("state", lambda: files.check_state(open_trusted_state(deployment.settings)), ()),
        ]
    )


def examine_alternative() -> Finding:
    """Say whether the process back end would work. Docker's does not need it, so this never fails."""
    found = _run("process", process.check_sandbox)
    return found if found.status is Status.OK else replace(found, status=Status.WARN)


def _run_all(checks: list[_Check]) -> list[Finding]:
    findings: dict[str, Finding] = {}
    for name, check, needs in checks:
        if unmet := [need for need in needs if findings[need].status in (Status.FAIL, Status.SKIPPED)]:
            findings[name] = Finding(name, Status.SKIPPED, f"needs {' and '.join(unmet)}")
        else:
            findings[name] = _run(name, check)
    return list(findings.values())


def _run(name: str, check: Callable[[], str]) -> Finding:
    try:
        with engine.explained():
            return Finding(name, Status.OK, check())
    except CheckFailed as error:
        return Finding(name, Status.WARN if isinstance(error, CheckWarning) else Status.FAIL, error.detail, error.fix)
    except EgressError as error:
        return Finding(name, Status.FAIL, str(error))
    except OSError as error:
        return Finding(name, Status.FAIL, f"Cannot use {error.filename}: {error.strerror}.")


def _require_guard_without_admin_token() -> None:
    """Refuse a project's compose file that mounts the whole state folder in the guard, which runs as root."""
    guard = read_services(Path(COMPOSE_FILE)).get(GUARD) or {}
    for volume in guard.get("volumes") or ():
        places = [volume.get("target", "")] if isinstance(volume, dict) else str(volume).split(":")[1:]
        if PurePath("/state") in map(PurePath, places):
            raise CheckFailed(
                f"{COMPOSE_FILE} gives the guard the whole state folder, with the admin token. In the volumes of "
                f"{GUARD}, add /guard to both the source and the target of /state."
            )


class _Checks:
    """The checks, with the facts that they look up once and share."""

    def __init__(self, deployment: Deployment, subnet: IPv4Network | None, cleanup: ExitStack) -> None:
        self._deployment = deployment
        self._subnet = subnet
        self._cleanup = cleanup

    @cached_property
    def client(self) -> docker.DockerClient:
        return self._cleanup.enter_context(engine.engine())

    @cached_property
    def info(self) -> dict[str, Any]:
        return engine.facts_of(self.client)

    @cached_property
    def compose(self) -> Compose:
        return Compose.find()

    @cached_property
    def stack(self) -> Stack:
        return plan_stack(self.client, self._deployment, self._subnet)

    @cached_property
    def proxy(self) -> ProxyContainer:
        return ProxyContainer.read(self.compose, self._deployment, self.stack)

    def check_engine(self) -> str:
        return machine.check_engine(self.client.version(), self.info)

    def check_compose(self) -> str:
        return f"Compose {self.compose.version}, as `{self.compose}`"

    def check_network(self) -> str:
        stack = self.stack
        containers = find_containers(self.client, stack.network)
        require_same_folder(containers, self._deployment)
        admin = parse_endpoint(stack.admin)
        bindings = (port for each in containers for port in (each.attrs["HostConfig"]["PortBindings"] or {}).values())
        if str(admin.port) not in {binding["HostPort"] for port in bindings for binding in port}:
            machine.require_free_port(admin)
        return f"{stack.network} on {stack.subnet}, with the admin port at {admin}"

    def check_mounts(self) -> str:
        # The policy's file shows that the engine has this very folder, and not an empty one of the same name.
        policy = self.proxy.on_host(Path(self.proxy.environment.get("EGRESSGATE_POLICY", "")))
        paths = [*([policy.path] if policy else []), *(bind.source for bind in self.proxy.binds)]
        if self._deployment.has_own_compose_file:
            _require_guard_without_admin_token()
        return machine.check_mounts(self.client, self.info, paths)

    def check_stack(self) -> str:
        containers = find_containers(self.client, self.stack.network)
        network = find_network(self.client, self.stack.network)
        if not containers or not network:
            return "not running"
        if not any(service_of(each) == PROXY and is_healthy(each) for each in containers):
            raise CheckWarning("The proxy is not healthy.", "egressgate up")
        if drift := status.network_drift(network, self._deployment.admin):
            raise CheckWarning(
                f"The firewall has drifted: {'; '.join(item.detail for item in drift)}.", "egressgate up"
            )
        try:
            self._deployment.admin.require_current_version()
        except SetupError as error:
            raise CheckWarning(str(error)) from None
        in_force = self._deployment.admin.get("policy")
        if problem := in_force["reload_error"] or in_force["secrets_error"]:
            raise CheckWarning(f"The proxy has not reloaded its files: {problem}")
        return "the proxy is healthy, and the firewall has no drift"
