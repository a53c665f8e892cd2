"""Planning a stack's networks, user and compose files. Planning changes nothing."""

import os
from ipaddress import IPv4Network
from pathlib import Path

import docker

from egressgate.netpolicy.docker import engine, network
from egressgate.netpolicy.docker.compose_files import COMPOSE_FILE, Stack, render_files
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.project_files import PROJECT_FILES, require_nothing_added
from egressgate.netpolicy.docker.users import User, unprivileged_user
from egressgate.proxy.advisories.lists import lists_of
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.state import StateDir
from egressgate.proxy.common.trust import Project
from egressgate.proxy.net.endpoints import parse_endpoint
from egressgate.proxy.policy.destination import parse_address


def plan_stack(client: docker.DockerClient, deployment: Deployment, subnet: IPv4Network | None) -> Stack:
    known = deployment.stack
    if known and deployment.has_own_compose_file:
        asked = (
            (deployment.given_network, known.network),
            (subnet, known.subnet),
            (deployment.given_admin, known.admin),
        )
        if any(given and str(given) != written for given, written in asked):
            raise SetupError(f"{COMPOSE_FILE} sets the network, the subnet and the admin port. Change them there.")
        if not Project(Path()).is_reviewed:
            require_nothing_added(plan_files(deployment, known, portable=True)[COMPOSE_FILE], _projects_own_file())
        return known
    sandboxes = network.plan_network(client, network.parse_name(deployment.network), subnet)
    if sandboxes.fence.proxy != f"{network.proxy_of(sandboxes.subnet)}:{network.PROXY_PORT}":
        raise SetupError(
            f"The Docker network {sandboxes.name} is not laid out for the stack. Choose another --network."
        )
    if found := network.lookup(client, network.outside_name(sandboxes.name)):
        outside, _ = network.subnet_of(found)
    else:
        neighbour = subnet and IPv4Network((int(subnet.broadcast_address) + 1, subnet.prefixlen))
        outside = network.choose_subnet(client, neighbour, sandboxes.subnet)
    admin = deployment.given_admin or (parse_endpoint(known.admin) if known else deployment.settings.admin)
    if not parse_address(admin.host).is_loopback or not admin.port:
        raise SetupError("The stack's --admin must be a fixed port on loopback, such as 127.0.0.1:9128.")
    return Stack(sandboxes.name, sandboxes.bridge, str(sandboxes.subnet), str(outside), str(admin))


def plan_files(deployment: Deployment, stack: Stack, *, portable: bool) -> dict[str, str]:
    """Return the compose files by name: for the project's folder if `portable`, or else for the state folder."""

    def path(to: Path) -> str:
        return os.path.join(".", os.path.relpath(to)) if portable else str(to.absolute())  # noqa: PTH118

    # Mount the folder, because an editor that saves by renaming would leave a mounted file behind.
    files: list[Path] = []
    settings = deployment.settings
    policy = settings.load_policy(lambda file: files.extend((Path(os.path.abspath(file)), file.resolve())))  # noqa: PTH100
    policy_dir = Path(os.path.commonpath([file.parent for file in files]))
    if engine.socket_path().resolve().is_relative_to(policy_dir):
        raise SetupError(
            f"Mounting {policy_dir} would give the proxy the Docker socket. Put the policy's files in one folder."
        )
    # The mount is never widened for a list, since a stranger's policy could have any folder of the user's mounted.
    for listed in lists_of((rule for rule in policy.allows if not rule.team), settings.policy):
        if not Path(os.path.realpath(listed)).is_relative_to(policy_dir):
            raise SetupError(
                f"The proxy's container would not see the list of advisories {listed}, since only {policy_dir} is "
                "mounted in it. Put the list in that folder, and name it by a relative path."
            )
    return render_files(
        Path() if portable else deployment.state.path,
        stack,
        policy_dir=path(policy_dir),
        policy=str(files[0].relative_to(policy_dir)),
        state_dir=path(deployment.state.path),
        user=str(proxy_user(deployment.state)),
        portable=portable,
    )


def proxy_user(state: StateDir) -> User:
    return unprivileged_user(state.path, state.path.absolute().parent)


def compose_arguments(deployment: Deployment, stack: Stack) -> list[str]:
    """Return the arguments by which Compose finds the stack's files."""
    if deployment.has_own_compose_file:
        return [word for file in (*_projects_own_file(), COMPOSE_FILE) for word in ("--file", str(file))]
    return ["--project-name", stack.network, "--file", str(deployment.state.path / COMPOSE_FILE)]


def _projects_own_file() -> list[Path]:
    """Return the project's main compose file, if it has one. It may name the project."""
    return list(filter(Path.exists, map(Path, PROJECT_FILES)))[:1]
