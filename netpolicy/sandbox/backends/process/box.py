"""A sandbox under bubblewrap, as its owner sees it."""

import math
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import PurePath

from msgspec import structs

from egressgate.netpolicy.sandbox.backends import channel
from egressgate.netpolicy.sandbox.backends.base import BASE_VARIABLES, HOME, Main, Plan
from egressgate.netpolicy.sandbox.backends.channel import RemoteProcess
from egressgate.netpolicy.sandbox.backends.commands import Command, ExitStatus, Process
from egressgate.netpolicy.sandbox.backends.handover import ServicePorts, handed_over, local_identity
from egressgate.netpolicy.sandbox.backends.own_proxy import a_proxy
from egressgate.netpolicy.sandbox.backends.process import bubblewrap, filesystem
from egressgate.netpolicy.sandbox.backends.process.host_tools import OURS, host_tools, interpreter
from egressgate.netpolicy.sandbox.backends.process.inside import kernel
from egressgate.netpolicy.sandbox.backends.process.inside.init import Orders
from egressgate.netpolicy.sandbox.backends.process.limits import Enforcement
from egressgate.netpolicy.sandbox.identity import Identity
from egressgate.netpolicy.sandbox.ssh_remotes import with_https_remotes
from egressgate.netpolicy.sandbox.turns import capacity_for
from egressgate.netpolicy.sandbox.workspace.governing_files import learn_protection
from egressgate.netpolicy.sandbox.workspace.sharing import Sharing, shared
from egressgate.proxy.common.errors import SetupError

PATIENCE = 5
_TIME_TO_SPAWN = 60

KIT = PurePath(OURS, "client")
_PATH = (f"{HOME}/.local/bin", "/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
_TIME_TO_START = 300
_TIME_TO_END = 5
_LOST = "The sandbox was killed, because something in it stopped or killed the process that watches over a command."


class WatchedProcess(RemoteProcess):
    """A command whose end is made sure of.

    A command has the same user as its supervisor, so it can stop or kill it. Whenever a supervisor fails to do its part
    in time, the whole sandbox is killed instead, so no command can outlive its timeout or hold up its caller.
    """

    def __init__(
        self, control_socket: socket.socket, command: Command, give_up: Callable[[], None], oom_kills: Callable[[], int]
    ) -> None:
        """`give_up` kills the sandbox, and `oom_kills` counts its processes that were killed for lack of memory."""
        self._give_up, self._oom_kills = give_up, oom_kills
        self._earlier_oom_kills = oom_kills()
        self._closed = threading.Event()
        self._settled = threading.Event()
        self._reading_since: float | None = None
        self._result = ExitStatus(0)
        with self._within(_TIME_TO_SPAWN):
            super().__init__(control_socket, command)
        threading.Thread(target=self._watch, daemon=True).start()

    def output(self) -> Iterator[tuple[int, bytes]]:
        try:
            self._reading_since = time.monotonic()
            for piece in super().output():
                self._reading_since = None
                yield piece
                self._reading_since = time.monotonic()
        finally:
            self._reading_since = None

    def wait(self) -> ExitStatus:
        self._settled.wait()
        return self._result

    def kill(self) -> None:
        """Return once the command is dead."""
        if not self._ended.is_set():
            with self._within(PATIENCE):
                super().kill()
                self._settled.wait()

    def close(self) -> None:
        self._closed.set()
        super().close()

    def _watch(self) -> None:
        code = super().wait().code
        self._result = ExitStatus(code, code != 0 and self._oom_kills() > self._earlier_oom_kills)
        if self._status is None and not self._closed.is_set():
            self._give_up()
        self._settled.set()
        while not self._closed.wait(PATIENCE):
            if (since := self._reading_since) and time.monotonic() - since >= PATIENCE:
                self._give_up()

    @contextmanager
    def _within(self, seconds: float) -> Iterator[None]:
        timer = threading.Timer(seconds, self._give_up)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()


@contextmanager
def start(plan: Plan, main: Main | None = None) -> Iterator["ProcessBox"]:
    for flag, value in {"--image": plan.image, "--runtime": plan.runtime}.items():
        if value:
            raise SetupError(f"The process back end runs this machine's own programs, so it takes no {flag}.")
    bubblewrap.find()
    filesystem.require_free_targets(plan.folders)
    with ExitStack() as stack:
        python, tools = interpreter(), host_tools(plan)
        enforcement = Enforcement(plan.name, plan.limits, plan.asked, stack.enter_context(ExitStack()))
        notes: list[str] = []
        private_in_system = cache(partial(filesystem.private_in_system, plan.user, notes))
        deployment = plan.deployment
        if plan.networked:
            deployment = stack.enter_context(a_proxy(deployment, meanwhile=private_in_system))
        learn = partial(learn_protection, None, deployment, plan.agent)
        sharing = stack.enter_context(shared(plan.folders, plan.guest("/etc"), learn))
        box = ProcessBox(python.argv, plan, enforcement, sharing)
        box.variables |= {"PATH": ":".join(dict.fromkeys([*tools.path, *_PATH])), **tools.variables}
        box.variables |= sharing.variables
        files, names = dict(tools.files), {}
        if plan.networked:
            known = stack.enter_context(local_identity(deployment.admin, plan))
            kit = with_https_remotes(replace(known.kit, folder=KIT), plan.folders, sharing.variables)
            names = {service.name: service.address for service in kit.needs.services if service.name}
            box.identity, contents = structs.replace(known, kit=kit), plan.with_locked_index(kit).contents
            box.variables |= kit.variables
            files |= {str(KIT / name): data for name, data in contents.items()}
            files |= {place: contents[name] for name, place in kit.root_mounts.items()}
            for name, place in kit.mounts.items():
                if plan.home:
                    plan.home.link(place, KIT / name)
                else:
                    files[f"{HOME}/{place}"] = contents[name]
        mounts = [*python.mounts, *plan.home_mounts, *sharing.mounts]
        private = sharing.protection.private_paths | private_in_system()
        sharing.notes += notes
        private |= {share.folder / path for share in plan.folders for path in share.hidden}  # It may be in /opt.
        sizes = plan.limits.folder_sizes(has_lasting_home=bool(plan.home))
        layout = filesystem.arguments(plan.user, sizes, files, mounts, private, tools, names)
        stack.enter_context(box.running([*layout, "--", *python.init]))
        if box.identity:
            stack.enter_context(handed_over(box.services, box.identity, deployment.state.path))
        if main:
            main.starting(box.warnings)
            box.main = box.spawn(main.command)
        yield box


class ProcessBox:
    def __init__(self, python: Sequence[str], plan: Plan, enforcement: Enforcement, sharing: Sharing) -> None:
        self.python, self._plan, self.capacity = python, plan, capacity_for(plan.limits.pids)
        self.identity: Identity | None = None
        self.main: Process | None = None
        self.variables = dict(BASE_VARIABLES)
        self.enforcement, self._sharing = enforcement, sharing
        self._reasons: list[str] = []
        self._lock = threading.Lock()
        self._init: int | None = None
        """A pidfd of the first process, until that is dead."""

    @property
    def warnings(self) -> list[str]:
        own = [*self.enforcement.warnings, *self._reasons]
        return list(dict.fromkeys([*own, *self._sharing.warnings, *self._plan.custody.notes]))

    def synchronise(self) -> None:
        self._sharing.step()

    def spawn(self, command: Command, deadline: float = math.inf) -> Process:
        command = command._replace(variables=self.variables | dict(command.variables))
        try:
            return WatchedProcess(self._control_socket, command, self._give_up, self.enforcement.oom_kills)
        except channel.NotStarted as error:
            raise SetupError(f"The sandbox could not start the command: {error}") from None
        except OSError as error:
            if self.is_alive:
                raise SetupError(f"The sandbox could not start the command: {error.strerror or error}.") from None
            raise SetupError("The sandbox has ended.") from None

    def _kill(self) -> None:
        """Kill everything in the sandbox, and return once it is dead."""
        with self._lock:
            if self._init is not None:
                with suppress(ProcessLookupError):
                    kernel.send_signal(self._init, signal.SIGKILL)
                channel.readable([self._init])  # The first process ends only after all the others.
                os.close(self._init)
                self._init = None

    @property
    def is_alive(self) -> bool:
        with self._lock:
            return self._init is not None and not channel.readable([self._init], 0)

    def _give_up(self) -> None:
        """Kill a sandbox in which a command has got out of hand."""
        if self.is_alive:
            self._reasons.append(_LOST)
            self._kill()

    @contextmanager
    def running(self, arguments: Sequence[bubblewrap.Argument]) -> Iterator[None]:
        """Run the first process until the block ends."""
        with ExitStack() as stack:
            self._control_socket, far = socket.socketpair()
            stack.enter_context(self._control_socket)
            owner = kernel.own_pidfd()
            stack.callback(os.close, owner)
            maker, far_maker = socket.socketpair()
            self.services, makers_number = (
                ServicePorts(stack.enter_context(maker), self._reasons.append),
                far_maker.fileno(),
            )
            with far, far_maker:
                passed = [far.fileno(), makers_number, owner]
                process = bubblewrap.launch([*arguments, str(far.fileno())], passed)
            stack.callback(self._end, process)
            pidfd = self._greet(Orders(owner, makers_number, self._plan.user, None if self._plan.home else HOME))
            if pidfd is None:
                raise bubblewrap.diagnose(self._end(process))
            with self._lock:
                self._init = pidfd
            confinement = self.enforcement.confine(kernel.pid_of(pidfd))
            with suppress(OSError):  # It has ended, which the first command will find.
                socket.send_fds(self._control_socket, [b"\n"], confinement.cgroups)
                channel.send_message(self._control_socket, confinement.max_tasks)
            yield

    def _greet(self, orders: Orders) -> int | None:
        """Give the first process its orders, and return the pidfd that it answers with, or None if it failed."""
        try:
            self._control_socket.settimeout(_TIME_TO_START)
            channel.send_message(self._control_socket, orders)
            descriptors = socket.recv_fds(self._control_socket, 1, 1)[1]
            self._control_socket.settimeout(None)
        except TimeoutError:
            raise SetupError(f"The sandbox's first process did not answer within {_TIME_TO_START} s.") from None
        except OSError:
            return None
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return next(iter(descriptors), None)

    def _end(self, process: subprocess.Popen[bytes]) -> bytes:
        """End the sandbox, and return what bubblewrap said."""
        self._kill()
        channel.hang_up(self._control_socket)
        try:
            return process.communicate(timeout=_TIME_TO_END)[1]
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            return b"it did not answer"
