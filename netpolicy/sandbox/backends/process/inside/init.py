"""A sandbox's first process. It starts a supervisor for each command, and ends when the sandbox's owner does.

When it ends, the kernel kills all else in the sandbox. Commands cannot signal it, since it is process 1 and has no
handlers, and they cannot read its memory or descriptors, since it is not dumpable.
"""

import os
import resource
import select
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ... import channel
from . import kernel
from .supervisor import Confinement, supervisor

_MOST_CGROUPS = 3


class Orders(NamedTuple):
    """What the owner tells the first process. The descriptors have the same numbers on both sides."""

    owner: int
    """A pidfd. The control socket alone would be kept open by a child that the owner has forked."""
    maker: int
    """A socket on which the owner asks for new sockets in the sandbox's network."""
    user: tuple[int, int]
    home: str | None
    """The home, if it is new and in memory."""


def main() -> None:
    control_socket = socket.socket(fileno=int(sys.argv[1]))
    control = Orders(*channel.receive_message(control_socket))
    if os.getuid() == 0:
        if control.home:
            _hand_over(Path(control.home), *control.user)
        _give_up_root(*control.user)
    kernel.prctl(kernel.SET_DUMPABLE, 0)
    kernel.prctl(kernel.SET_NAME, b"egressgate")  # So that a command which ends every `python` spares the supervisors.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.umask(0o022)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the orphans.
    pidfd = kernel.own_pidfd()
    socket.send_fds(control_socket, [b"\n"], [pidfd])
    os.close(pidfd)
    confinement = _await_confinement(control_socket)

    maker, waiting = socket.socket(fileno=control.maker), select.poll()
    for descriptor in (control_socket.fileno(), control.owner, control.maker):
        waiting.register(descriptor, select.POLLIN)
    while control.owner not in (ready := dict(waiting.poll())):
        if control.maker in ready:
            if not _make_socket(maker):
                break
            continue
        if not (sockets := channel.accept(control_socket)):
            break
        with sockets[0], sockets[1], suppress(OSError):
            if os.fork() == 0:
                try:
                    control_socket.close()
                    maker.close()
                    os.close(control.owner)
                    supervisor(*sockets, confinement)
                finally:
                    os._exit(0)
    os._exit(0)


def _await_confinement(control_socket: socket.socket) -> Confinement:
    """The cgroups can be made only now, since systemd gives a scope only to a process that exists."""
    cgroups = socket.recv_fds(control_socket, 1, _MOST_CGROUPS)[1]
    for descriptor in cgroups:
        os.set_inheritable(descriptor, False)
    return Confinement(cgroups, channel.receive_message(control_socket))


def _make_socket(maker: socket.socket) -> bool:
    """Answer an address family with a new socket, if one can be made. Return False once the owner has hung up."""
    if family := maker.recv(1):
        try:
            with socket.socket(family[0]) as made:
                socket.send_fds(maker, [b"\n"], [made.fileno()])
        except OSError:
            maker.send(b"\n")
    return bool(family)


def _give_up_root(uid: int, gid: int) -> None:
    """Become the sandbox's user for good. Root starts a sandbox with no user namespace, so the ids are the host's."""
    for capability in range(int(Path("/proc/sys/kernel/cap_last_cap").read_text()) + 1):
        kernel.prctl(kernel.DROP_FROM_BOUNDING_SET, capability)
    os.setgroups([])
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
    kernel.drop_capabilities()


def _hand_over(folder: Path, uid: int, gid: int) -> None:
    """Give the user the home, and the folders in it that lead to mounts. What is mounted there is left alone."""
    for entry in folder.iterdir():
        if entry.is_dir() and entry.stat().st_dev == folder.stat().st_dev:
            _hand_over(entry, uid, gid)
    os.chown(folder, uid, gid)
