"""Starting a sandbox as a hardened container, which can reach only the proxy.

On Docker with root it joins the stack's network. On any other engine it has none, and the proxy listens inside it.
"""

import math
import shlex
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from ipaddress import IPv4Address
from pathlib import Path, PurePath
from typing import Any

import docker
import docker.errors
import docker.types
from msgspec.structs import replace

from egressgate.netpolicy.clients.kit import APT_FILE, APT_MOUNT_POINT, MOUNT_POINT, RESOLVERS_FILE, Kit
from egressgate.netpolicy.docker import engine
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.network import SandboxNetwork, find_network
from egressgate.netpolicy.docker.status import network_drift, require_contained_neighbours
from egressgate.netpolicy.sandbox.backends.base import DEFAULT_IMAGE, HOME, Main, Plan, ResourceLimits
from egressgate.netpolicy.sandbox.backends.commands import Command, Process
from egressgate.netpolicy.sandbox.backends.docker.container import at_a_free_address, started
from egressgate.netpolicy.sandbox.backends.docker.hardening import for_engine, hardened
from egressgate.netpolicy.sandbox.backends.docker.lasting import LastingContainer, control_command
from egressgate.netpolicy.sandbox.backends.handover import ServicePorts, handed_over, local_identity
from egressgate.netpolicy.sandbox.backends.own_proxy import a_proxy
from egressgate.netpolicy.sandbox.identity import Identity, identity
from egressgate.netpolicy.sandbox.private import private_folder
from egressgate.netpolicy.sandbox.ssh_remotes import with_https_remotes
from egressgate.netpolicy.sandbox.turns import capacity_for
from egressgate.netpolicy.sandbox.workspace.governing_files import learn_protection
from egressgate.netpolicy.sandbox.workspace.mounts import KIT_PREFIX, Mount
from egressgate.netpolicy.sandbox.workspace.screen import Protection
from egressgate.netpolicy.sandbox.workspace.sharing import shared
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.state import write_public
from egressgate.proxy.common.text import escape_controls
from egressgate.proxy.common.trust import users_state_folder

_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_PASSWD = "root:x:0:0::/root:/bin/sh\nsandbox:x:{user}::{home}:/bin/sh\n"

# It enters only the user and network namespaces, so nothing in the container can see it.
_MAKER = """
import os, socket, sys
maker, spaces = socket.socket(fileno=0), f"/proc/{sys.argv[1]}/ns"
for kind, descriptor in [(kind, os.open(f"{spaces}/{kind}", os.O_RDONLY)) for kind in ("user", "net")]:
    if not os.path.samestat(os.fstat(descriptor), os.stat(f"/proc/self/ns/{kind}")):
        os.setns(descriptor)
with open(f"/proc/{sys.argv[1]}/mountinfo") as mounts:
    if sys.argv[2] not in mounts.read():
        sys.exit("the engine names a process that is not the container's")
maker.send(b"\\n")
while family := maker.recv(1):
    try:
        with socket.socket(family[0]) as made:
            socket.send_fds(maker, [b"\\n"], [made.fileno()])
    except OSError:
        maker.send(b"\\n")
"""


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
        if not has_stack and any(mount.source is None for mount in self._mounts):
            (empty := stack.enter_context(kit_folder()) / "empty").mkdir()  # A volume would be the sandbox's own.
            self._mounts = [replace(mount, source=mount.source or empty) for mount in self._mounts]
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

    def _start_on_network(self, lasting: ExitStack, network: SandboxNetwork, address: IPv4Address) -> None:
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
        stack.enter_context(handed_over(ServicePorts(maker, self._notes.append), known, deployment.state.path))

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
            self.main = stack.enter_context(start(main.command.argv, starting=lambda: main.starting(self.warnings)))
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


def _fenced_network(client: docker.DockerClient, plan: Plan) -> SandboxNetwork:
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


def for_docker(mount: Mount) -> docker.types.Mount:
    if mount.source is None:
        # An empty volume belongs to root, so it cannot be written. A tmpfs would keep the hidden folder's mode.
        return docker.types.Mount(mount.target, None, "volume", no_copy=True)
    bind = docker.types.Mount(mount.target, str(mount.source), "bind", read_only=not mount.writable)
    bind["BindOptions"] = {"NonRecursive": True}  # What is mounted below would come along, and be writable.
    return bind


def require_plain_paths(mounts: Sequence[docker.types.Mount]) -> None:
    """Podman joins a mount's fields with commas and parses them again, so a repository's names could add fields."""
    for path in (mount[field] or "" for mount in mounts for field in ("Source", "Target")):
        if set(path) & set(',"\r\n'):
            raise SetupError(
                f"Podman cannot mount {escape_controls(path)}, which has a comma, a quote or a line break. Rename it."
            )


@contextmanager
def explaining_unshared(mounts: Sequence[Mount]) -> Iterator[None]:
    """Say why the engine does not find a folder that we found."""
    try:
        yield
    except docker.errors.APIError as error:
        missing = str(error.explanation).partition("bind source path does not exist: ")[2]
        if missing not in (str(mount.source) for mount in mounts):
            raise
        if Path(missing).is_relative_to(state := users_state_folder().resolve()):
            raise SetupError(
                f"The Docker engine cannot see {state}, where sandboxes' copies and homes are kept. Share that "
                "folder with the engine, or set XDG_STATE_HOME to a folder of yours that it shares."
            ) from None
        raise SetupError(
            f"The Docker engine cannot see {missing}. An engine in a virtual machine sees only the folders that are "
            "shared with it, often just your home. Use a folder there, or share this one."
        ) from None


@contextmanager
def kit_folder() -> Iterator[Path]:
    """Yield the private folder for one kit. If the engine cannot mount from it, say what to do.

    The kit holds the sandbox's token. So the folder is where no other sandbox can mount it, and it is removed however
    its owner ends.
    """
    with private_folder(KIT_PREFIX) as folder:
        try:
            yield folder
        except docker.errors.APIError as error:
            if folder.name not in str(error.explanation) or "invalid mount config" not in str(error.explanation):
                raise
            raise SetupError(
                f"The Docker engine cannot see {folder.parent}, where a sandbox's token is kept. "
                "Share that folder with the engine, or set HOME to a folder of yours that it shares."
            ) from None


def kit_mounts(kit: Kit, plan: Plan, path: str, private: Path, *, has_dns_stub: bool) -> list[docker.types.Mount]:
    """Write the kit into a private folder, and return the mounts that give it to a sandbox with this PATH."""
    plan.with_locked_index(kit).write(folder := private / "client")
    passwd = private / "passwd"  # ssh will not run for a user who has no name.
    write_public(passwd, _PASSWD.format(user=plan.user, home=HOME).encode())
    places = {MOUNT_POINT: folder, APT_MOUNT_POINT: folder / APT_FILE, PurePath("/etc/passwd"): passwd}
    profile = private / "profile"  # Debian's login shells set a PATH of their own.
    write_public(profile, f"PATH={shlex.quote(path)}:$PATH\n".encode())
    places[PurePath("/etc/profile.d/egressgate.sh")] = profile
    if has_dns_stub:
        places[PurePath("/etc", RESOLVERS_FILE)] = folder / RESOLVERS_FILE
    places |= {PurePath(place): folder / name for name, place in kit.root_mounts.items()}
    for name, place in kit.mounts.items():
        if plan.home:
            plan.home.link(place, MOUNT_POINT / name)
        else:
            places[PurePath(HOME, place)] = folder / name
    return [docker.types.Mount(str(target), str(source), "bind", read_only=True) for target, source in places.items()]


@contextmanager
def socket_maker(pid: int, mounted: str) -> Iterator[socket.socket]:
    """Yield a socket on which `ServicePorts` can ask for sockets in this process's network namespace.

    `mounted` is the name of a folder that only the container has, since an engine in a virtual machine has other ids.
    """
    near, far = socket.socketpair()
    with far:
        command = [sys.executable, "-I", "-S", "-c", _MAKER, str(pid), mounted]
        maker = subprocess.Popen(command, stdin=far.fileno(), stderr=subprocess.PIPE, start_new_session=True)
    with maker, near:
        try:
            if not near.recv(1):
                why = escape_controls(maker.communicate()[1].decode(errors="replace").strip().rpartition("\n")[2])
                raise SetupError(
                    f"Cannot open the proxy's port inside the container ({why}). The engine must run on this machine, "
                    "as your own user. If it has a virtual machine, run egressgate in that."
                )
            yield near
        finally:
            maker.kill()
