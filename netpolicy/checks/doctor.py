"""The checks that `doctor` prints, and that `up` makes before it builds anything. None of them changes anything.

Each returns what it found, or raises what is wrong. A check is skipped if it depends on one that failed.
"""

import errno
import os
import shlex
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cached_property
from ipaddress import IPv4Network
from pathlib import Path, PurePath
from typing import Any

import docker
from docker.utils import version_lt
from msgspec.structs import replace

from egressgate.netpolicy.checks.proxy_container import ProxyContainer, check_files, check_settings, chown_command
from egressgate.netpolicy.docker import engine, status
from egressgate.netpolicy.docker.compose import Compose, find_containers, is_healthy, require_same_folder, service_of
from egressgate.netpolicy.docker.compose_files import COMPOSE_FILE, GUARD, PROXY, SETTINGS_FILE, Stack, read_services
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.image import IMAGE
from egressgate.netpolicy.docker.network import find_network
from egressgate.netpolicy.docker.plan import plan_stack, proxy_user
from egressgate.netpolicy.findings import CheckFailed, CheckWarning, Finding, Outcome
from egressgate.netpolicy.firewall import tools
from egressgate.netpolicy.firewall.backend import Tables, choose_backend
from egressgate.netpolicy.firewall.firewall import HOST_WIDE, LOAD_MODULE
from egressgate.netpolicy.sandbox.backends.process import bubblewrap, limits
from egressgate.proxy.common.errors import EgressError, SetupError
from egressgate.proxy.common.state import StateDir, read_token
from egressgate.proxy.net.endpoints import Endpoint, parse_endpoint
from egressgate.proxy.policy.load.fallback import TeamFallback
from egressgate.proxy.server.settings import Settings
from egressgate.proxy.server.state_folder import open_trusted_state

type _Check = tuple[str, Callable[[], str], tuple[str, ...]]
"""A name, what to call, and the names of the checks that it depends on."""

_OLDEST_API = "1.41"  # Docker 20.10, the first with host-gateway.
_INSTALL_DOCKER = "Install Docker Engine from Docker's or your distribution's packages"


def examine(deployment: Deployment, subnet: IPv4Network | None, *, running: bool = False) -> list[Finding]:
    """Check whether `up` can work here. With `running`, also look at the stack as it is now."""
    with ExitStack() as cleanup:
        it = _Checks(deployment, subnet, cleanup)
        checks: list[_Check] = [
            ("engine", it.check_engine, ()),
            ("compose", it.check_compose, ()),
            ("kernel", lambda: check_kernel(it.client, it.info), ("engine",)),
            ("firewall", lambda: check_firewall(it.info), ("engine",)),
            ("policy", lambda: check_policy(deployment.settings), ()),
            ("state", lambda: check_state(deployment.state), ()),
            ("network", it.check_network, ("engine",)),
            ("mounts", it.check_mounts, ("compose", "policy", "state", "network")),
            ("settings", lambda: check_settings(it.proxy, deployment.state), ("mounts",)),
            ("files", it.check_files, ("settings",)),
            *([("stack", it.check_stack, ("network",))] if running else []),
        ]
        return _run_all(checks)


def examine_without_stack(deployment: Deployment, backend: str) -> list[Finding]:
    """Check whether `run` can work on the process back end, or else on Podman or rootless Docker."""
    own: list[_Check] = [("process", check_sandbox, ()), ("limits", check_limits, ("process",))]
    return _run_all(
        [
            *(own if backend == "process" else [("engine", check_engine_without_stack, ())]),
            ("policy", lambda: check_policy(deployment.settings), ()),
            ("state", lambda: check_state(open_trusted_state(deployment.settings)), ()),
        ]
    )


def examine_alternative() -> Finding:
    """Say whether the process back end would work. Docker's does not need it, so this never fails."""
    found = _run("process", check_sandbox)
    return found if found.outcome is Outcome.PASS else replace(found, outcome=Outcome.WARN)


def _run_all(checks: list[_Check]) -> list[Finding]:
    findings: dict[str, Finding] = {}
    for name, check, needs in checks:
        if unmet := [need for need in needs if findings[need].outcome in (Outcome.FAIL, Outcome.INCONCLUSIVE)]:
            findings[name] = Finding(name, Outcome.INCONCLUSIVE, f"needs {' and '.join(unmet)}")
        else:
            findings[name] = _run(name, check)
    return list(findings.values())


def _run(name: str, check: Callable[[], str]) -> Finding:
    try:
        with engine.explained():
            return Finding(name, Outcome.PASS, check())
    except CheckFailed as error:
        return Finding(name, Outcome.WARN if isinstance(error, CheckWarning) else Outcome.FAIL, error.detail, error.fix)
    except EgressError as error:
        return Finding(name, Outcome.FAIL, str(error))
    except OSError as error:
        return Finding(name, Outcome.FAIL, f"Cannot use {error.filename}: {error.strerror}.")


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
        return check_engine(self.client.version(), self.info)

    def check_compose(self) -> str:
        return f"Compose {self.compose.version}, as `{self.compose}`"

    def check_network(self) -> str:
        stack = self.stack
        containers = find_containers(self.client, stack.network)
        require_same_folder(containers, self._deployment)
        admin = parse_endpoint(stack.admin)
        bindings = (port for each in containers for port in (each.attrs["HostConfig"]["PortBindings"] or {}).values())
        if str(admin.port) not in {binding["HostPort"] for port in bindings for binding in port}:
            require_free_port(admin)
        return f"{stack.network} on {stack.subnet}, with the admin port at {admin}"

    def check_mounts(self) -> str:
        # The policy's file shows that the engine has this very folder, and not an empty one of the same name.
        policy = self.proxy.on_host(Path(self.proxy.environment.get("EGRESSGATE_POLICY", "")))
        paths = [*([policy] if policy else []), *(bind.source for bind in self.proxy.binds)]
        if self._deployment.has_own_compose_file:
            _require_guard_without_admin_token()
        return check_mounts(self.client, paths)

    def check_files(self) -> str:
        if not self.client.images.list(IMAGE):
            return "`up` will ask the proxy's container, once it has built the image"
        return check_files(self.client, self.proxy, self._deployment.state)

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


def check_engine(version: dict[str, Any], info: dict[str, Any]) -> str:
    number = version.get("Version")
    if "name=userns" in (info.get("SecurityOptions") or ()):
        raise CheckFailed(
            "This Docker engine remaps users, so the guard could not change the host's firewall. "
            "Remove userns-remap from /etc/docker/daemon.json, and restart Docker."
        )
    if version_lt(version["ApiVersion"], _OLDEST_API):
        raise CheckFailed(f"Docker {number} is too old: the stack needs 20.10 or later. {_INSTALL_DOCKER}.")
    return f"Docker {number} (API {version['ApiVersion']}) at {engine.address()}"


def check_engine_without_stack() -> str:
    with engine.any_engine() as client:
        engine.require_limits(client)
        kind = ("rootless " * engine.is_rootless(client)) + ("Podman" if engine.is_podman(client) else "Docker")
        return f"{kind} {engine.facts_of(client).get('ServerVersion')} at {engine.address()}, which needs no stack"


def check_kernel(client: docker.DockerClient, info: dict[str, Any]) -> str:
    if not engine.has_path(client, HOST_WIDE):
        raise CheckFailed(
            "The kernel module br_netfilter is not loaded, so no rule would see traffic between two sandboxes. "
            "Loading it turns filtering on for every bridge of the host, so that is left to you.",
            LOAD_MODULE,
        )
    if not engine.has_path(client, Path("/dev/net/tun")):
        raise CheckWarning(
            "There is no /dev/net/tun, so some rows of `verify` will be inconclusive.", "sudo modprobe tun"
        )
    return f"Linux {info.get('KernelVersion')} has br_netfilter and tun"


def check_firewall(info: dict[str, Any]) -> str:
    dockers = f"Docker uses {(info.get('FirewallBackend') or {}).get('Driver', 'iptables')}"
    if not tools.is_privileged():
        return f"{dockers}; the guard writes the rules, and commands take its word"
    try:
        tools.run("ip", "-Version")
        return f"{dockers}; root's commands read the rules with {choose_backend(Tables.AUTO).name}"
    except SetupError as error:
        raise CheckWarning(f"`up` works, but root's `run` and `verify` read the rules themselves: {error}") from None


def check_mounts(client: docker.DockerClient, paths: Iterable[Path]) -> str:
    """Check that the engine sees these paths. One may be yet to be made."""
    existing = list(dict.fromkeys(_nearest_existing(path) for path in paths))
    for path in existing:
        if not engine.has_path(client, path):
            raise CheckFailed(
                f"The Docker engine cannot see {path}. It is in a virtual machine or a container that does not share "
                "that folder. Share the folder with it, or move to one that is shared, such as your home folder."
            )
    folders = list(dict.fromkeys(path if path.is_dir() else path.parent for path in existing))
    return f"the engine can mount {' and '.join(map(str, folders))}"


def require_free_port(admin: Endpoint) -> None:
    family = socket.AF_INET6 if ":" in admin.host else socket.AF_INET
    try:
        socket.create_server(admin, family=family).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise CheckFailed(
                f"The admin port {admin} is taken, perhaps by `egressgate serve` or by another stack. "
                "Stop that, or choose another with --admin."
            ) from None


def _nearest_existing(path: Path) -> Path:
    return next(step for step in (path, *path.parents) if os.path.exists(step))  # noqa: PTH110


def check_policy(settings: Settings) -> str:
    """Check the policy and its tests. The proxy does not start if it allows what a test says it must refuse."""
    policy, _ = TeamFallback().settle(settings.load_policy(), time.time())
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
        raise CheckFailed(f"You may not write in the state folder {path}.", chown_command(owner, path, "-R"))
    for secret in (state.admin_token, state.guard_token, state.ca_key):
        if any(step.exists() and not os.access(step, os.R_OK) for step in (secret.parent, secret)):
            raise CheckFailed(f"You may not read {secret}.", chown_command(owner, path, "-R"))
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


def check_sandbox() -> str:
    return f"{bubblewrap.check()} can make a sandbox for --backend process"


def check_limits() -> str:
    if lacking := limits.unenforceable():
        raise CheckWarning(f"Sandboxes will have {limits.describe(lacking)}")
    return "the limits on CPU, memory and processes can be enforced"
