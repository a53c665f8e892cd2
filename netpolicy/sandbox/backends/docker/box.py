"""Starting a sandbox as a hardened container, which can reach only the proxy."""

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
from egressgate.netpolicy.docker.status import network_drift
from egressgate.netpolicy.sandbox.backends.base import DEFAULT_IMAGE, HOME, Main, Plan, ResourceLimits
from egressgate.netpolicy.sandbox.backends.commands import Command, Process
from egressgate.netpolicy.sandbox.backends.docker.container import Container, at_a_free_address, started
from egressgate.netpolicy.sandbox.backends.docker.hardening import hardened
from egressgate.netpolicy.sandbox.backends.docker.kit_folder import kit_folder, kit_mounts
from egressgate.netpolicy.sandbox.backends.docker.lasting import LastingContainer, control_command
from egressgate.netpolicy.sandbox.backends.docker.mounts import explaining_unshared, for_docker
from egressgate.netpolicy.sandbox.identity import Identity, identity
from egressgate.netpolicy.sandbox.ssh_remotes import with_https_remotes
from egressgate.netpolicy.sandbox.turns import capacity_for
from egressgate.netpolicy.sandbox.workspace.governing_files import learn_protection
from egressgate.netpolicy.sandbox.workspace.protection import Protection
from egressgate.netpolicy.sandbox.workspace.sharing import shared
from egressgate.proxy.common.errors import SetupError

_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_REQUIRED_CGROUP_FEATURES = {"MemoryLimit": "memory", "PidsLimit": "processes", "CpuCfsQuota": "CPU"}


@contextmanager
def start(plan: Plan, main: Main | None = None) -> Iterator["DockerBox"]:
    if plan.host_tools or plan.programs:
        raise SetupError(
            "A container runs its image's programs, and not the host's. --host-tools needs --backend process."
        )
    with engine.engine() as client, ExitStack() as stack:
        yield DockerBox(client, plan, main, stack)


class DockerBox:
    python = None

    def __init__(self, client: docker.DockerClient, plan: Plan, main: Main | None, stack: ExitStack) -> None:
        self._client, self._plan, self._main = client, plan, main
        self.capacity = capacity_for(plan.limits.pids)
        self.identity: Identity | None = None

        self._network = network = _fenced_network(client, plan.deployment) if plan.networked else None
        self._limits = _enforceable(client, plan.limits)
        self._image_config = _image(client, plan.image or DEFAULT_IMAGE).attrs["Config"]
        learn = partial(learn_protection, client, plan.deployment, plan.agent) if plan.folders else Protection
        self._sharing = stack.enter_context(shared(plan.folders, plan.guest(), learn))
        self._mounts = [*plan.home_mounts, *self._sharing.mounts]
        with explaining_unshared(self._mounts):
            if network:
                container = at_a_free_address(client, network, lambda at: self._start_as_agent(stack, network, at))
            else:
                container = self._start(stack, None, self._options(), [])
        self._sharing.notes += plan.custody.notes
        self.main = container if main else None
        self._lasting = None if main else stack.enter_context(closing(LastingContainer(container)))

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys([*(self._lasting.warnings if self._lasting else ()), *self._sharing.warnings]))

    @property
    def is_alive(self) -> bool:
        return not (self._lasting and self._lasting.has_ended.is_set())

    def synchronise(self) -> None:
        self._sharing.step()

    def spawn(self, command: Command, deadline: float = math.inf) -> Process:
        assert self._lasting, "A sandbox that was started for one command runs no other."
        return self._lasting.spawn(command, deadline)

    def _start_as_agent(self, lasting: ExitStack, network: Network, address: IPv4Address) -> Container:
        plan = self._plan
        with ExitStack() as stack, ExitStack() as inner:
            self.identity = stack.enter_context(identity(plan.deployment.admin, network.proxy, str(address), plan))
            kit = with_https_remotes(self.identity.kit, plan.folders, self._sharing.variables)
            # The folders that Docker makes on the way to a mount are root's, and programs write beside these files.
            in_memory = () if plan.home else kit.mounts.values()
            options = self._options(*(str(Path(HOME, place).parent) for place in in_memory))
            options["environment"] |= kit.variables
            path, private = options["environment"]["PATH"], stack.enter_context(kit_folder())
            mounts = kit_mounts(kit, plan, path, private, has_dns_stub=network.fence.dns)
            container = self._start(inner, address, options, mounts)
            lasting.push(stack.pop_all())
            lasting.push(inner.pop_all())  # So that the container goes first, and then its kit and its token.
            return container

    def _start(
        self, stack: ExitStack, address: IPv4Address | None, options: dict[str, Any], mounts: list[Any]
    ) -> Container:
        options["mounts"] = [*map(for_docker, self._mounts), *mounts]
        if main := self._main:
            # Docker's init then passes a signal on to the whole process group, as a terminal would.
            options["environment"] |= {"TINI_KILL_PROCESS_GROUP": "1", **main.command.variables}
            options["working_dir"] = main.command.folder
        words, starting = (main.command.words, main.starting) if main else (control_command(), lambda: None)
        image = self._plan.image or DEFAULT_IMAGE
        return stack.enter_context(started(self._client, image, words, options, address, starting))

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
        return options


def _enforceable(client: docker.DockerClient, limits: ResourceLimits) -> ResourceLimits:
    info = engine.facts_of(client)
    if lacking := [what for feature, what in _REQUIRED_CGROUP_FEATURES.items() if info.get(feature) is False]:
        raise SetupError(f"This engine cannot limit {' or '.join(lacking)}. Enable those cgroup controllers.")
    return replace(limits, cpus=min(limits.cpus, info["NCPU"]))


def _fenced_network(client: docker.DockerClient, deployment: Deployment) -> Network:
    fix = "Run `egressgate up`, or use --network none."
    if (network := find_network(client, deployment.network)) is None:
        raise SetupError(f"There is no Docker network {deployment.network}. {fix}")
    if not deployment.own_admin():  # The network is another project's, or its stack is down.
        raise SetupError(
            "No proxy answers for this folder. Run `egressgate up`, name another folder's with --state-dir, "
            "or use --network none."
        )
    if drift := network_drift(network, deployment.admin):
        raise SetupError(f"The network {network.name} is not fenced: {'; '.join(item.detail for item in drift)}. {fix}")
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
