"""The `Sandbox` class, which does for programs what `egressgate run` and `egressgate sandbox` do."""

import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from msgspec import structs

from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.users import unprivileged_user
from egressgate.netpolicy.sandbox import settings
from egressgate.netpolicy.sandbox.backends.base import DEFAULT_IMAGE, HOME, Box, Main, Plan, ResourceLimits, backend
from egressgate.netpolicy.sandbox.backends.commands import Command
from egressgate.netpolicy.sandbox.command import Aftermath, Input, RunningCommand, SandboxResult, Streams, checked_words
from egressgate.netpolicy.sandbox.handle import Handle, SandboxInfo
from egressgate.netpolicy.sandbox.homes import Home
from egressgate.netpolicy.sandbox.identity import default_principal
from egressgate.netpolicy.sandbox.kept_taints import Claim, Custody, place_of
from egressgate.netpolicy.sandbox.ports import Ports
from egressgate.netpolicy.sandbox.running import RunningSandbox
from egressgate.netpolicy.sandbox.settings import StrPath, listed
from egressgate.netpolicy.sandbox.workspace import mounts, storage
from egressgate.netpolicy.sandbox.workspace.mounts import ShareMode
from egressgate.netpolicy.sandbox.workspace.reserved import ReservedPlaces
from egressgate.proxy.common.errors import SetupError

if TYPE_CHECKING:
    from egressgate.netpolicy.sandbox.asynchronous import Starting

_DEFAULTS = ResourceLimits()


class DefaultLimit(int):
    """A limit that the user did not ask for. A back end that cannot enforce it says so, and still starts."""


@dataclass(frozen=True)
class Sandbox:
    """Settings for sandboxes that can reach only the proxy. Each `run` and each `start` makes a new one."""

    image: str = DEFAULT_IMAGE
    _: KW_ONLY
    backend: str = "docker"
    """Either "docker", or "process" for bubblewrap on this machine's own system."""
    agent: str | None = None
    """The agent's name. By default each sandbox gets a name of its own."""
    principal: str | None = None
    """The person whom the agent acts for. By default it is the user who runs this."""
    only_hosts: str | Sequence[str] | None = None
    """Host patterns, as in a deny. The sandbox may reach only those of them that the policy allows."""
    taints: str | Sequence[str] = ()
    """The taints that its agent starts with, as when its workspace is private."""
    env: Mapping[str, str] = field(default_factory=dict)
    workspace: StrPath | None = None
    writable_workspace: bool = False
    """This is short for `workspace_mode="rw"`."""
    workspace_mode: str | None = None
    """One of "ro", "rw", "review" and "direct"."""
    hide: StrPath | Sequence[StrPath] = ()
    harmless: StrPath | Sequence[StrPath] = ()
    """Paths in the shared folders that only look like credentials."""
    output: StrPath | None = None
    """A folder for results, perhaps followed by :review or :direct. With neither it is :rw."""
    mounts: str | Sequence[str] = ()
    """Further folders, each as DIR:TARGET, perhaps followed by :rw, :review or :direct."""
    home: str | None = None
    """The name of a home folder that lasts. By default the home is in memory, and ends with the sandbox."""
    host_tools: bool = False
    """Whether it has the user's own toolchains, read-only at their own paths. This needs the process back end."""
    programs: StrPath | Sequence[StrPath] = ()
    """Further installed files and folders of the host's, which it has as it does the toolchains."""
    publish: int | str | Sequence[int | str] = ()
    """Ports to show on the host's loopback, each as PORT or HOSTPORT:PORT. A HOSTPORT of 0 is any free one."""
    timeout: float | str = _DEFAULTS.seconds
    """How long the sandbox may last, in seconds or as in "2m"."""
    cpus: float = DefaultLimit(_DEFAULTS.cpus)
    memory: int | str = DefaultLimit(_DEFAULTS.memory)
    pids: int = DefaultLimit(_DEFAULTS.pids)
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
        stdin: Input = b"",
        stdout: BinaryIO | None = None,
        stderr: BinaryIO | None = None,
    ) -> SandboxResult:
        """Run one command to its end. Output is returned, or written as it comes to the files that are given.

        Raises `EgressError` if the command could not be run safely or its output was lost, never for what it does.
        """
        with one_command(self, command, Streams(stdin, stdout, stderr, None)) as running:
            return running.wait()

    def start(self) -> RunningSandbox:
        """Start a sandbox that lasts until it is stopped, its timeout is reached, or this process ends."""
        return RunningSandbox(lasting(self))

    def start_async(self) -> "Starting":
        """Start a sandbox as `start` does, for `await` or `async with`."""
        from egressgate.netpolicy.sandbox.asynchronous import Starting  # asyncio is slow to import.

        return Starting(self.start)


def lasting(sandbox: Sandbox, name: str | None = None, progress: Callable[[str], None] = lambda _: None) -> Handle:
    _, handle = _start(sandbox, _plan(sandbox, name, progress), None)
    handle.stop_when_time_is_up()
    return handle


@contextmanager
def one_command(
    sandbox: Sandbox,
    words: Sequence[str],
    streams: Streams,
    announce: Callable[[dict[int, int]], object] = len,
    starting: Callable[[], object] = lambda: None,
    tell: Callable[[str], None] | None = None,
) -> Iterator[RunningCommand]:
    """Start a command in a sandbox of its own. That is removed before the command's last output is waited for.

    `announce` is told the published ports before the command starts. `starting` is called just before it starts.
    `tell` is given the progress of a long start, and then the start's warnings, which the result does not repeat.
    """
    words, plan = checked_words(words), _plan(sandbox, None, tell or (lambda _: None))
    command = Command(words, _workdir(sandbox, plan), settings.checked_variables(sandbox.env), streams.terminal)
    needs_no_other = not (streams.terminal or listed(sandbox.publish))
    told: list[str] = []

    def prepare(warnings: list[str]) -> None:
        for warning in warnings if tell else ():
            told.append(warning)
            plan.progress(warning)
        starting()

    box, handle = _start(sandbox, plan, Main(command, prepare) if needs_no_other else None)

    def afterwards() -> Aftermath:
        refused, problems = handle.refusals_or_warning(handle.info.started)
        traffic = handle.traffic()
        handle.stop()
        untold = [warning for warning in handle.warnings if warning not in told]
        return Aftermath(refused, [*untold, *problems], handle.changes(), traffic)

    try:
        announce(handle.info.ports)
        if not box.main:
            prepare(handle.warnings)
        process = box.main or handle.spawn(command)
        with RunningCommand(process, streams, handle.deadline, afterwards, handle) as running:
            yield running
    finally:
        handle.stop()


def _workdir(sandbox: Sandbox, plan: Plan) -> str:
    """On the host's own system, commands start at the path that the host's tools have recorded."""
    if sandbox.workspace is None:
        return HOME
    return plan.folders[0].places[0] if sandbox.backend == "process" else mounts.WORKSPACE


def _start(sandbox: Sandbox, plan: Plan, main: Main | None) -> tuple[Box, Handle]:
    variables, starter = settings.checked_variables(sandbox.env), backend(sandbox.backend)
    wanted_ports, started = settings.parse_ports(listed(sandbox.publish)), time.time()
    with ExitStack() as stack:
        ports = stack.enter_context(closing(Ports(wanted_ports)))
        if plan.home:
            stack.enter_context(plan.home.used_by(plan.user))
        stack.enter_context(plan.custody.kept(partial(_places_with_changes, plan)))
        if not plan.networked:
            plan.custody.inherit()
        box = stack.enter_context(starter.start(plan, main))
        ports.lead_to(box)
        info = SandboxInfo(
            name=plan.given_name or plan.id,
            id=plan.id,
            agent=plan.agent,
            backend=sandbox.backend,
            workdir=_workdir(sandbox, plan),
            variables=variables,
            writable=[str(share.folder) for share in plan.folders if share.mode is not ShareMode.READ_ONLY],
            has_folders=bool(plan.folders),
            ports=ports.numbers,
            started=started,
            expires=time.time() + plan.limits.seconds,
            policy=None if sandbox.admin and not sandbox.policy else str(plan.deployment.settings.policy.absolute()),
            log=box.identity.log if box.identity else None,
        )
        return box, Handle(info, box, stack.pop_all().close)


def _places_with_changes(plan: Plan) -> dict[str, bool]:
    """Return where a tainted sandbox's changes are, and whether they have arrived. A copy may hide more."""
    from egressgate.netpolicy.sandbox.changes import Changes

    changes, places = Changes.of(plan.id), {place_of(plan.home.folder): True} if plan.home else {}
    entries = changes.entries() if changes else ()
    for share in (share for share in plan.folders if share.mode is not ShareMode.READ_ONLY):
        own = [each for each in entries if each.folder == str(share.folder)]
        has_arrived = any(each.state != "waiting" or each.ref for each in own)  # Commits wait in the user's repository.
        if has_arrived or share.mode is ShareMode.DIRECT or not storage.retire_copies(share.folder):
            places[place_of(share.folder)] = True
        elif own:
            places[place_of(share.folder)] = False
    return places


def deployment_of(sandbox: Sandbox) -> Deployment:
    given = {name: getattr(sandbox, name) for name in ("policy", "state_dir", "admin", "admin_token_file")}
    return Deployment.find(sandbox.network, **{name: value and str(value) for name, value in given.items()})


def _plan(sandbox: Sandbox, name: str | None, progress: Callable[[str], None]) -> Plan:
    deployment = deployment_of(sandbox)
    if not (0.01 <= sandbox.cpus < 10**6 and sandbox.pids >= 1):  # To Docker, 0 means no limit.
        raise SetupError("The limits on CPUs and processes must each be above zero, and finite.")
    memory, seconds = settings.checked_size("memory limit", sandbox.memory), settings.checked_time(sandbox.timeout)
    folders = _folders(sandbox)
    user = unprivileged_user(
        *(share.folder for share in sorted(folders, key=lambda share: share.mode is ShareMode.READ_ONLY))
    )
    for output in (share.folder for share in folders if share.target == mounts.OUTPUT and sandbox.output is not None):
        mounts.require_safe_location(output)
        ReservedPlaces().require_outside(output, writable=True)
        mounts.prepare_output(output, user)
    own_name, home = f"sandbox-{secrets.token_hex(6)}", None if sandbox.home is None else Home(sandbox.home)
    agent, homes = sandbox.agent or own_name, [home.folder] if home else []
    reads = [*homes, *(share.folder for share in folders)]
    writes = [*homes, *(share.folder for share in folders if share.mode is not ShareMode.READ_ONLY)]
    claim = Claim(id=own_name, agent=agent, reads=[*map(place_of, reads)], writes=[*map(place_of, writes)])
    return Plan(
        name=f"egressgate-{own_name}",
        given_name=name,
        progress=progress,
        agent=agent,
        custody=Custody(claim, settings.checked_taints(sandbox.taints)),
        only_hosts=settings.checked_hosts(sandbox.only_hosts),
        principal=sandbox.principal or default_principal(),
        user=user,
        deployment=deployment,
        networked=sandbox.network != "none",
        folders=folders,
        home=home,
        host_tools=sandbox.host_tools,
        programs=[Path(program).expanduser().absolute() for program in listed(sandbox.programs)],
        limits=ResourceLimits(float(sandbox.cpus), memory, int(sandbox.pids), seconds),
        asked=frozenset(
            each for each in ("cpus", "memory", "pids") if type(getattr(sandbox, each)) is not DefaultLimit
        ),
        image=None if sandbox.image == DEFAULT_IMAGE else sandbox.image,
        runtime=sandbox.runtime,
    )


def _folders(sandbox: Sandbox) -> list[mounts.SharedFolder]:
    folders = []
    if sandbox.workspace is not None:
        mode = settings.checked_mode(sandbox.workspace_mode, sandbox.writable_workspace)
        folders.append(mounts.SharedFolder(Path(sandbox.workspace).resolve(), mounts.WORKSPACE, mode))
    if sandbox.output is not None:
        output, mode = mounts.split_mode(str(sandbox.output), ShareMode.RW)
        folders.append(mounts.SharedFolder(Path(output).resolve(), mounts.OUTPUT, mode))
    folders += map(settings.parse_mount, listed(sandbox.mounts))
    settings.require_apart(folders)
    if sandbox.home is not None:
        settings.require_outside_home(folders)
    if sandbox.workspace is not None and settings.may_be_at_own_path(folders[0].folder, folders):
        is_in_lasting_home = sandbox.home is not None and folders[0].folder.is_relative_to(HOME)
        folders[0] = structs.replace(folders[0], at_own_path=not is_in_lasting_home)
    return settings.with_named_paths(folders, listed(sandbox.hide), listed(sandbox.harmless))
