"""Starting a sandbox as a hardened container, which can reach only the proxy.

On Docker with root it joins the stack's network. On any other engine it has none, and the proxy listens inside it.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any

import docker
import docker.errors
from msgspec.structs import replace

from egressgate.netpolicy.docker import engine
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.network import Network, find_network
from egressgate.netpolicy.docker.status import network_drift, require_contained_neighbours
from egressgate.netpolicy.sandbox.backends.base import DEFAULT_IMAGE, HOME, Main, Plan, ResourceLimits
from egressgate.netpolicy.sandbox.backends.commands import Command, Process
from egressgate.netpolicy.sandbox.backends.docker.container import at_a_free_address, started
from egressgate.netpolicy.sandbox.backends.docker.hardening import for_engine, hardened
from egressgate.netpolicy.sandbox.backends.docker.kit_folder import kit_folder, kit_mounts
from egressgate.netpolicy.sandbox.backends.docker.lasting import LastingContainer, control_command
from egressgate.netpolicy.sandbox.backends.docker.mounts import explaining_unshared, for_docker, require_plain_paths
from egressgate.netpolicy.sandbox.backends.docker.namespace import socket_maker
from egressgate.netpolicy.sandbox.backends.process.handover import PROXY, handed_over, local_identity
from egressgate.netpolicy.sandbox.backends.process.own_proxy import a_proxy
from egressgate.netpolicy.sandbox.backends.process.services import Services
from egressgate.netpolicy.sandbox.identity import Identity, identity
from egressgate.netpolicy.sandbox.ssh_remotes import with_https_remotes
from egressgate.netpolicy.sandbox.turns import capacity_for
from egressgate.netpolicy.sandbox.workspace.governing_files import learn_protection
from egressgate.netpolicy.sandbox.workspace.protection import Protection
from egressgate.netpolicy.sandbox.workspace.sharing import shared
from egressgate.proxy.common.errors import SetupError

_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@contextmanager
def start(plan: Plan, main: Main | None = None) -> Iterator["DockerBox"]:
    if plan.host_tools or plan.programs:
        raise SetupError(
            "A container runs its image's programs, and not the host's. --host-tools needs --backend process."
        )
    with engine.any_engine() as client, ExitStack() as stack:
        yield DockerBox(client, plan, main, stack)


class DockerBox:
    python = None

    def __init__(self, client: docker.DockerClient, plan: Plan, main: Main | None, stack: ExitStack) -> None:
        self._client, self._plan, self._main = client, plan, main
        self.capacity = capacity_for(plan.limits.pids)
        self.identity: Identity | None = None
        self.main: Process | None = None
        self._lasting: LastingContainer | None = None
        self._notes: list[str] = []

        has_stack, deployment = engine.can_run_stack(client), plan.deployment
        self._network = network = _fenced_network(client, plan) if plan.networked and has_stack else None
        self._limits = _enforceable(client, plan.limits)
        self._image_config = _image(client, plan.image or DEFAULT_IMAGE).attrs["Config"]
        if plan.networked and not has_stack:
            deployment = stack.enter_context(a_proxy(deployment))
        asked = client if has_stack else None
        learn = partial(learn_protection, asked, deployment, plan.agent) if plan.folders else Protection
        self._sharing = stack.enter_context(shared(plan.folders, plan.guest(), learn))
        self._mounts = [*plan.home_mounts, *self._sharing.mounts]
        with explaining_unshared(self._mounts):
            if network:
                at_a_free_address(client, network, lambda at: self._start_on_network(stack, network, at))
            elif plan.networked:
                self._start_with_proxy_inside(stack, deployment)
            else:
                self._start(stack, None, self._options(), [], main if has_stack else None)
        if main and not self.main:
            main.starting(self.warnings)
            self.main = self.spawn(main.command)

    @property
    def warnings(self) -> list[str]:
        own = [*self._notes, *(self._lasting.warnings if self._lasting else ())]
        return list(dict.fromkeys([*own, *self._sharing.warnings, *self._plan.custody.notes]))

    @property
    def is_alive(self) -> bool:
        return not (self._lasting and self._lasting.has_ended.is_set())

    def synchronise(self) -> None:
        self._sharing.step()

    def spawn(self, command: Command, deadline: float = math.inf) -> Process:
        assert self._lasting, "A sandbox that was started for one command runs no other."
        return self._lasting.spawn(command, deadline)

    def _start_on_network(self, lasting: ExitStack, network: Network, address: IPv4Address) -> None:
        plan = self._plan
        with ExitStack() as stack:
            known = stack.enter_context(identity(plan.deployment.admin, network.proxy, str(address), plan.applicant))
            self._start(stack, address, *self._equip(known, stack.enter_context(kit_folder())), self._main)
            lasting.push(stack.pop_all())

    def _start_with_proxy_inside(self, stack: ExitStack, deployment: Deployment) -> None:
        """The container's own command only waits, so nothing runs there before the proxy listens."""
        known = stack.enter_context(local_identity(deployment.admin, self._plan))
        options, mounts = self._equip(known, private := stack.enter_context(kit_folder()))
        options["extra_hosts"] = {each.name: each.address for each in known.kit.needs.services if each.name}
        self._start(stack, None, options, mounts, None)
        assert self._lasting
        maker = stack.enter_context(socket_maker(self._lasting.container.pid, private.name))
        services = Services(maker, self._notes.append)
        listener = stack.enter_context(services.listen(*PROXY))
        stack.enter_context(handed_over(listener, services, known, deployment.state.path))

    def _equip(self, known: Identity, private: Path) -> tuple[dict[str, Any], list[Any]]:
        """Write the sandbox's kit into a private folder, and return the container's options and the kit's mounts."""
        plan, self.identity = self._plan, known
        kit = with_https_remotes(known.kit, plan.folders, self._sharing.variables)
        # The folders that Docker makes on the way to a mount are root's, and programs write beside these files.
        in_memory = () if plan.home else kit.mounts.values()
        options = self._options(*(str(Path(HOME, place).parent) for place in in_memory))
        options["environment"] |= kit.variables
        has_dns_stub = bool(self._network and self._network.fence.dns)
        return options, kit_mounts(kit, plan, options["environment"]["PATH"], private, has_dns_stub=has_dns_stub)

    def _start(
        self,
        stack: ExitStack,
        address: IPv4Address | None,
        options: dict[str, Any],
        mounts: list[Any],
        main: Main | None,
    ) -> None:
        options["mounts"] = [*map(for_docker, self._mounts), *mounts]
        if engine.is_podman(self._client):
            require_plain_paths(options["mounts"])
        start = partial(started, self._client, self._plan.image or DEFAULT_IMAGE, options=options, address=address)
        if main:
            # Docker's init then passes a signal on to the whole process group, as a terminal would.
            options["environment"] |= {"TINI_KILL_PROCESS_GROUP": "1", **main.command.variables}
            options["working_dir"] = main.command.folder
            self.main = stack.enter_context(start(main.command.words, starting=lambda: main.starting(self.warnings)))
        else:
            container = stack.enter_context(start(control_command()))
            self._lasting = stack.enter_context(closing(LastingContainer(container)))

    def _options(self, *folders: str) -> dict[str, Any]:
        """Return the container's options. An image's volumes are in memory too, or they would be on the host's disk."""
        plan, config = self._plan, self._image_config
        volumes = (config.get("Volumes") or {}).keys() - {mount.target for mount in self._mounts}
        if plan.home:
            volumes = {volume for volume in volumes if not Path(volume).is_relative_to(HOME)}
        options = hardened(
            plan.user, self._limits, self._network, [*folders, *volumes], has_lasting_home=bool(plan.home)
        )
        options["name"] = plan.name
        path = next((entry[5:] for entry in config.get("Env") or () if entry.startswith("PATH=")), _DEFAULT_PATH)
        options["environment"]["PATH"] = f"{HOME}/.local/bin:{path}"
        options["environment"] |= self._sharing.variables
        if plan.runtime:
            options["runtime"] = plan.runtime
        return for_engine(self._client, options)


def _enforceable(client: docker.DockerClient, limits: ResourceLimits) -> ResourceLimits:
    engine.require_limits(client)
    return replace(limits, cpus=min(limits.cpus, engine.facts_of(client)["NCPU"]))


def _fenced_network(client: docker.DockerClient, plan: Plan) -> Network:
    deployment, fix = plan.deployment, "Run `egressgate up`, or use --network none."
    if (network := find_network(client, deployment.network)) is None:
        raise SetupError(f"There is no Docker network {deployment.network}. {fix}")
    if not deployment.own_admin():  # The network is another project's, or its stack is down.
        raise SetupError(
            "No proxy answers for this folder. Run `egressgate up`, name another folder's with --state-dir, "
            "or use --network none."
        )
    if plan.despite_drift:
        return network
    if drift := network_drift(network, deployment.admin):
        raise SetupError(f"The network {network.name} is not fenced: {'; '.join(item.detail for item in drift)}. {fix}")
    require_contained_neighbours(client, network, deployment.admin)
    deployment.admin.get("policy")  # A sandbox with no proxy would only fail in ways that explain nothing.
    return network


def _image(client: docker.DockerClient, name: str) -> Any:
    try:
        return client.images.get(name)
    except docker.errors.ImageNotFound:
        try:
            return client.images.pull(name)
        except docker.errors.APIError as error:
            raise SetupError(
                f"The image {name} is not here and could not be pulled ({error.explanation}). See --image."
            ) from None
