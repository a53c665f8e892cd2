"""The `Sandbox` class, which does for programs what `egressgate run` does."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import docker
import docker.errors

from egressgate.netpolicy.docker import engine
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.network import Network, find_network
from egressgate.netpolicy.docker.status import network_drift
from egressgate.netpolicy.docker.users import unprivileged_user
from egressgate.netpolicy.sandbox.backends.docker.container import (
    ExitStatus,
    at_a_free_address,
    is_running,
    new_name,
    started,
)
from egressgate.netpolicy.sandbox.backends.docker.hardening import HOME, ResourceLimits, hardened
from egressgate.netpolicy.sandbox.backends.docker.kit_folder import in_a_private_folder
from egressgate.netpolicy.sandbox.backends.docker.mounts import explaining_unshared, for_docker
from egressgate.netpolicy.sandbox.identity import default_principal, identity, kit_mounts
from egressgate.netpolicy.sandbox.output import Loss, Output, Stream
from egressgate.netpolicy.sandbox.refusals import Refusal, summarise
from egressgate.netpolicy.sandbox.workspace import mounts
from egressgate.netpolicy.sandbox.workspace.governing_files import learn_protection
from egressgate.netpolicy.sandbox.workspace.protection import Protection
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.units import parse_size

type StrPath = str | os.PathLike[str]

DEFAULT_IMAGE = "python:3.13-slim"
TIMED_OUT = 124
_DEFAULTS = ResourceLimits()
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_REQUIRED_CGROUP_FEATURES = {"MemoryLimit": "memory", "PidsLimit": "processes", "CpuCfsQuota": "CPU"}


@dataclass(frozen=True, kw_only=True)
class SandboxResult:
    exit_code: int
    """The command's exit status, or 124 if it timed out."""
    stdout: str
    stderr: str
    truncated: bool
    """Whether either stream was over 10 MiB, and so lacks its end."""
    timed_out: bool
    out_of_memory: bool
    refused: list[Refusal]
    warning: str | None = None
    """A message, if the proxy could not be asked what it refused."""


class OutputLost(SetupError):
    """The command ran, but not all of its output reached the files that were given for it."""

    def __init__(self, loss: Loss, result: SandboxResult) -> None:
        super().__init__(loss, result)
        self.loss, self.result = loss, result

    def __str__(self) -> str:
        return str(self.loss)


@dataclass(frozen=True)
class Sandbox:
    """Settings for running commands, each in a new hardened container that can reach only the proxy."""

    image: str = DEFAULT_IMAGE
    _: KW_ONLY
    agent: str | None = None
    """The agent's name. By default each run gets a name of its own."""
    principal: str | None = None
    """The person whom the agent acts for. By default it is the user who runs this."""
    env: Mapping[str, str] = field(default_factory=dict)
    workspace: StrPath | None = None
    writable_workspace: bool = False
    hide: Sequence[str] = ()
    output: StrPath | None = None
    timeout: float = _DEFAULTS.seconds
    cpus: float = _DEFAULTS.cpus
    memory: int | str = _DEFAULTS.memory
    pids: int = _DEFAULTS.pids
    network: str | None = None
    """The Docker network, or "none" for no network. By default it is the stack's."""
    runtime: str | None = None
    policy: StrPath | None = None
    state_dir: StrPath | None = None
    admin: str | None = None
    admin_token_file: StrPath | None = None

    def run(
        self,
        command: Sequence[str],
        *,
        stdin: str | bytes | Iterable[bytes] = b"",
        stdout: BinaryIO | None = None,
        stderr: BinaryIO | None = None,
    ) -> SandboxResult:
        """Run one command to its end. Output is returned, or written as it comes to the files that are given.

        Raises `EgressError` if the command could not be run safely or its output was lost, never for what it does.
        """
        if isinstance(command, str) or not command:
            raise SetupError('The command is a list of words, such as ["sh", "-c", "ls | wc -l"].')
        given = {name: getattr(self, name) for name in ("policy", "state_dir", "admin", "admin_token_file")}
        deployment = Deployment.find(self.network, **{name: value and str(value) for name, value in given.items()})
        chunks = [stdin.encode()] if isinstance(stdin, str) else [stdin] if isinstance(stdin, bytes) else stdin
        name = new_name()
        agent = self.agent or name.removeprefix("egressgate-")
        with engine.engine() as client, closing(Output(partial(is_running, client, name))) as output:
            out, err = Stream("standard output", stdout, output), Stream("standard error", stderr, output)
            network = None if self.network == "none" else _fenced_network(client, deployment)
            limits = self._limits(client)
            options = self._options(client, deployment, agent, limits, network)

            def execute(address: IPv4Address | None, variables: dict[str, str], more_mounts: list[Any]) -> _Outcome:
                environment = options["environment"] | variables | dict(self.env)
                own = options | {
                    "name": name,
                    "environment": environment,
                    "mounts": [*map(for_docker, options["mounts"]), *more_mounts],
                }
                with (
                    explaining_unshared(options["mounts"]),
                    started(
                        client,
                        self.image,
                        command,
                        own,
                        seconds=limits.seconds,
                        stdout=out,
                        stderr=err,
                        address=address,
                    ) as running,
                ):
                    output.loss.add_done_callback(lambda _: running.stop())
                    running.feed(chunks)
                    return _Outcome(running.wait(), running.container.attrs["Created"], running.deadline)

            def execute_as_agent(network: Network, address: IPv4Address) -> tuple[_Outcome, list[Refusal], str | None]:
                who = {"agent": agent, "principal": self.principal or default_principal(), "container": name}
                with identity(deployment.admin, network, address, seconds=limits.seconds, **who) as kit:
                    outcome = in_a_private_folder(
                        lambda folder: execute(address, kit.variables, kit_mounts(kit, options["user"], folder))
                    )
                    return outcome, *_refusals(deployment, agent, address, outcome.created)

            if network:
                outcome, refused, warning = at_a_free_address(client, network, partial(execute_as_agent, network))
            else:
                outcome, refused, warning = execute(None, {}, []), [], None
            loss = output.finish(outcome.deadline - time.monotonic())
        result = SandboxResult(
            exit_code=TIMED_OUT if outcome.ending.timed_out else outcome.ending.exit_code,
            stdout=out.text,
            stderr=err.text,
            truncated=out.truncated or err.truncated,
            timed_out=outcome.ending.timed_out,
            out_of_memory=outcome.ending.out_of_memory,
            refused=refused,
            warning=warning,
        )
        if loss:
            raise OutputLost(loss, result) from loss.cause
        return result

    def _limits(self, client: docker.DockerClient) -> ResourceLimits:
        info = client.info()
        if lacking := [what for feature, what in _REQUIRED_CGROUP_FEATURES.items() if info.get(feature) is False]:
            raise SetupError(f"This engine cannot limit {' or '.join(lacking)}. Enable those cgroup controllers.")
        try:
            memory = parse_size(str(self.memory))
        except ValueError as error:
            raise SetupError(f"Bad memory limit: {error}.") from None
        if self.cpus < 0.01 or self.pids < 1 or not 0 < self.timeout < 10**7:  # To Docker, 0 means no limit.
            raise SetupError("The limits on CPUs, processes and time must each be above zero, and finite.")
        return ResourceLimits(min(self.cpus, info["NCPU"]), memory, self.pids, self.timeout)

    def _options(
        self,
        client: docker.DockerClient,
        deployment: Deployment,
        agent: str,
        limits: ResourceLimits,
        network: Network | None,
    ) -> dict[str, Any]:
        shares = []
        if self.workspace is not None:
            shares.append(
                mounts.SharedFolder(Path(self.workspace), mounts.WORKSPACE, self.writable_workspace, self.hide)
            )
        if self.output is not None:
            shares.append(mounts.SharedFolder(Path(self.output), mounts.OUTPUT, writable=True))
        user = unprivileged_user(*(share.folder for share in sorted(shares, key=lambda share: not share.writable)))
        if self.output is not None:
            mounts.require_safe_location(Path(self.output))
            mounts.prepare_output(Path(self.output), user)
        protection = learn_protection(client, deployment, agent) if shares else Protection()

        options = hardened(user, limits, network)
        options["mounts"] = [mount for share in shares for mount in mounts.mounts_for(share, user, protection)]
        if self.workspace is not None:
            options["working_dir"] = mounts.WORKSPACE
        config = _image(client, self.image).attrs["Config"]
        path = next((entry[5:] for entry in config.get("Env") or () if entry.startswith("PATH=")), _DEFAULT_PATH)
        options["environment"]["PATH"] = f"{HOME}/.local/bin:{path}"
        for volume in (config.get("Volumes") or {}).keys() - {share.target for share in shares}:
            options["tmpfs"].setdefault(volume, options["tmpfs"]["/tmp"])  # Otherwise it is on the host's disk.
        if self.runtime:
            options["runtime"] = self.runtime
        return options


class _Outcome(NamedTuple):
    ending: ExitStatus
    created: str
    deadline: float


def _fenced_network(client: docker.DockerClient, deployment: Deployment) -> Network:
    fix = "Run `egressgate up`, or use --network none."
    if (network := find_network(client, deployment.network)) is None:
        raise SetupError(f"There is no Docker network {deployment.network}. {fix}")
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


def _refusals(deployment: Deployment, agent: str, address: IPv4Address, since: str) -> tuple[list[Refusal], str | None]:
    try:
        found = deployment.admin.get(
            "records", agent=agent, client=str(address), verdict="deny", since=since, limit=1000
        )
    except SetupError as error:
        return [], f"What was refused is not known. {error}"
    return summarise(found["records"]), None
