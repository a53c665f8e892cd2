"""Starting and stopping the stack on Docker: the networks, the proxy, the guard and their monitoring.

None of this needs root. It builds on `docker`, `clients` and `checks`, so it sits above them all.
"""

import os
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any

import docker

from egressgate.netpolicy.admin_client import AdminClient
from egressgate.netpolicy.checks.bridge import require_no_dns_leak
from egressgate.netpolicy.checks.proxy_container import ProxyContainer, check_files
from egressgate.netpolicy.clients.discovery import write_for_compose
from egressgate.netpolicy.clients.kit import ask_needs
from egressgate.netpolicy.docker import dashboards, engine, image, installer, network
from egressgate.netpolicy.docker.compose import (
    STACK_LABEL,
    Compose,
    await_services,
    find_containers,
    is_healthy,
    keeps_crashing,
    remove_containers,
    require_same_folder,
    service_of,
)
from egressgate.netpolicy.docker.compose_files import FILES, GUARD, PROXY, SETTINGS_FILE, Stack
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.plan import compose_arguments, plan_files, plan_stack, proxy_user
from egressgate.netpolicy.docker.status import members, reported_drift
from egressgate.netpolicy.findings import CheckWarning
from egressgate.netpolicy.firewall.rules import FirewallSpec
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.messages import DriftKind
from egressgate.proxy.common.state import StateDir, write_public
from egressgate.proxy.net.endpoints import parse_endpoint

_IF_PORT_IS_TAKEN = "If the admin port is taken, choose another with --admin."
_GUARD_TIMEOUT = 120
_RELOAD_TIMEOUT = 10

type Say = Callable[[str], None]


def init_compose(deployment: Deployment, subnet: IPv4Network | None) -> list[str]:
    """Write the files that add the stack to the compose project in this folder."""
    if existing := [name for name in FILES if Path(name).exists()]:
        raise SetupError(
            f"{', '.join(existing)} is already there, and is left as it is. Delete it to have it made again."
        )
    with engine.engine() as client:
        stack = plan_stack(client, deployment, subnet)
    files = plan_files(deployment, stack, portable=True)
    _prepare_state(deployment.state, stack)
    _write(Path(), files)
    return list(FILES)


def up(
    deployment: Deployment,
    subnet: IPv4Network | None,
    base_image: str,
    say: Say,
    *,
    monitoring: bool = False,
    boot_unit: bool = True,
) -> Stack:
    """Bring the stack up, or up to date, on a machine that has passed the checks of `doctor`.

    If a first start fails, what it added is taken away again.
    """
    with engine.engine() as client, ExitStack() as undo:
        compose = Compose.find()
        stack = plan_stack(client, deployment, subnet)
        running = find_containers(client, stack.network)
        require_same_folder(running, deployment)
        image.build_image(client, base_image, lambda step: say(f"Building the image: {step}"))
        _prepare_files(deployment, stack)
        with suppress(CheckWarning):  # What would stop the new proxy is refused while the old one still runs.
            check_files(client, ProxyContainer.read(compose, deployment, stack), deployment.state)
        compose = compose.with_arguments(*compose_arguments(deployment, stack))

        sandboxes = network.plan_network(client, stack.network, IPv4Network(stack.subnet), stack.bridge)
        if not sandboxes.exists:
            network.create_network(client, sandboxes)
            undo.callback(_remove_rules, client, stack.bridge)
            undo.callback(network.remove_if_ours, client, stack.network)
        if boot_unit:
            installer.install_unit(client, sandboxes.fence)
        if not network.lookup(client, outside := network.outside_name(stack.network)):
            network.create_outside(
                client, stack.network, network.choose_subnet(client, IPv4Network(stack.outside_subnet))
            )
            undo.callback(network.remove_if_ours, client, outside)
        if not running:
            undo.callback(_remove_project, client, stack.network)

        say("Starting the proxy and the guard")
        _start(client, compose, stack.network, (PROXY, GUARD), _IF_PORT_IS_TAKEN)
        await_services(client, stack.network, [PROXY], is_healthy)
        token_file = deployment.settings.admin_token_file or deployment.state.admin_token
        admin = AdminClient(parse_endpoint(stack.admin), token_file)
        _await_guard(client, stack.network, sandboxes.fence, admin)
        _await_secrets(admin)
        if not running:
            require_no_dns_leak(client, sandboxes)
        write_for_compose(deployment.state, stack, ask_needs(admin, None))
        if monitoring:
            say("Starting Prometheus and Grafana")
            _start_monitoring(client, deployment.state, stack.network, compose, undo)
        undo.pop_all()
        return stack


def monitoring_urls(stack: Stack) -> dict[str, str]:
    """Return the URLs of Prometheus and Grafana by service name, if they are running."""
    with engine.engine() as client:
        containers = find_containers(client, stack.network, dashboards.SERVICES)
        return {service_of(c): f"http://{at}" for c in containers if (at := dashboards.published(c))}


def down(deployment: Deployment) -> list[str]:
    """Stop the stack. Return the containers that still use its networks, which then stay, with the rules."""
    name = deployment.network
    with engine.engine() as client:
        require_same_folder(find_containers(client, name), deployment)
        _remove_project(client, name)
        if left := members(client, name) + members(client, network.outside_name(name)):
            return sorted({container.name for container in left})
        found = network.find_network(client, name)
        network.remove_if_ours(client, name)
        network.remove_if_ours(client, network.outside_name(name))
        if bridge := found.bridge if found else deployment.stack and deployment.stack.bridge:
            _remove_rules(client, bridge)
        return []


def _prepare_files(deployment: Deployment, stack: Stack) -> None:
    state = deployment.state
    _prepare_state(state, stack)
    if not deployment.has_own_compose_file:
        files = plan_files(deployment, stack, portable=False)
        _write(state.path, files | {".env": f"COMPOSE_PROJECT_NAME={stack.network}\n"})


def _write(folder: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        write_public(folder / name, text.encode())


def _prepare_state(state: StateDir, stack: Stack) -> None:
    """Make the state folder. If root does this, it gives the folder and its files to the proxy's user."""
    state.create()
    state.ensure_admin_token()
    state.ensure_guard_token()
    if not (settings := state.path / SETTINGS_FILE).exists():
        write_public(
            settings, b"# Settings of the proxy, such as EGRESSGATE_AUDIT_PATHS=true. `egressgate up` applies them.\n"
        )
    write_for_compose(state, stack)
    if os.geteuid() == 0:
        user = proxy_user(state)
        for path in (state.path, *state.path.iterdir(), state.guard_token):
            os.chown(path, *user, follow_symlinks=False)


def _start(
    client: docker.DockerClient, compose: Compose, name: str, services: Collection[str], if_port_is_taken: str
) -> None:
    """Have Compose start these services, after removing the containers that it would fail to fix."""
    remove_containers(filter(keeps_crashing, find_containers(client, name, services)))
    remove_containers(compose.cannot_replace(find_containers(client, name, services)))
    compose.start(services, if_port_is_taken)


def _await_guard(client: docker.DockerClient, name: str, fence: FirewallSpec, admin: AdminClient) -> None:
    def is_well(guard: Any) -> bool:
        drift = reported_drift(fence, admin)
        for item in drift:
            if item.kind is DriftKind.BRIDGE_FILTERING_OFF:  # Waiting will not load a kernel module.
                raise SetupError(f"The guard cannot fence the sandboxes: {item.detail}.")
        return is_healthy(guard) and not drift

    await_services(client, name, [GUARD], is_well, _GUARD_TIMEOUT)


def _await_secrets(admin: AdminClient) -> None:
    """A proxy that was already running reloads its secrets file, which it may only now have been allowed to read."""
    deadline = time.monotonic() + _RELOAD_TIMEOUT
    while problem := admin.get("policy")["secrets_error"]:
        if time.monotonic() > deadline:
            raise SetupError(f"{problem}\nThe stack is up, but its secrets file is not in force.")
        time.sleep(0.2)


def _start_monitoring(
    client: docker.DockerClient, state: StateDir, name: str, compose: Compose, undo: ExitStack
) -> None:
    def remove() -> None:
        remove_containers(find_containers(client, name, dashboards.SERVICES))

    if not find_containers(client, name, dashboards.SERVICES):
        undo.callback(remove)
    dashboards.prepare_data(state, proxy_user(state))
    if not dashboards.is_configured(state):
        remove()  # They read their configuration only when they start.
        dashboards.configure(state, proxy_user(state))
    _start(client, compose, name, dashboards.SERVICES, dashboards.IF_PORT_IS_TAKEN)
    await_services(client, name, dashboards.SERVICES, lambda each: dashboards.answers(each, service_of(each)))


def _remove_project(client: docker.DockerClient, name: str) -> None:
    """Remove what Compose made. Compose 1 makes the monitoring network even when its profile is off."""
    remove_containers(find_containers(client, name))
    for made in client.networks.list(filters={"label": f"{STACK_LABEL}={name}"}):
        if not members(client, made.name):
            made.remove()


def _remove_rules(client: docker.DockerClient, bridge: str) -> None:
    """Remove the firewall rules, from a short-lived container that has the guard's privileges."""
    installer.remove_unit(client, bridge)
    client.containers.run(
        image.IMAGE,
        ["net", "remove", "--bridge", bridge],
        user="0:0",
        network_mode="host",
        cap_drop=["ALL"],
        cap_add=["NET_ADMIN", "NET_RAW"],
        remove=True,
    )
