"""Handing a command line to a process that has already loaded egressgate, since imports take longer than a command.

A sandbox's daemon keeps such a process. It forks for each caller, and the copy runs the ordinary code with the caller's
streams, folder and variables. Signals are passed on, and if the caller is killed then so is the copy. The caller's side
must load quickly, so this imports only a little of the standard library.
"""

import marshal
import os
import signal
import socket
import sys
from collections.abc import Callable

SOCKET_PREFIX = ".egressgate-sandbox-"
GREETING = b"\xff" * 5
"""No other message to a daemon starts so."""
OWN_FAILURE = 125
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def delegate(name: str) -> int | None:
    """Have this sandbox's daemon run our command line. Return the exit status, or None if nothing was run."""
    with socket.socket(socket.AF_UNIX) as daemon:
        try:
            if not (home := os.environ.get("HOME", "")).startswith("/") or "/" in name:
                return None  # Such a path could lead to a socket that a sandbox made.
            daemon.connect(f"{home}/{SOCKET_PREFIX}{name}")
            daemon.sendall(GREETING)
            if not daemon.recv(1):
                return None
            umask = os.umask(0)
            os.umask(umask)
            socket.send_fds(daemon, [b"\n"], [0, 1, 2, os.open(".", os.O_PATH)])
            daemon.sendall(marshal.dumps((sys.argv, dict(os.environ), umask)))
        except OSError:
            return None
        return _await_status(daemon)


def _await_status(copy: socket.socket) -> int:
    status = OWN_FAILURE

    def pass_on(number: int, _: object) -> None:
        nonlocal status
        status = 128 + number
        copy.send(bytes([number]))

    for number in _SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, pass_on)
    try:
        return copy.recv(1)[0]
    except (OSError, IndexError):
        return status


def start_delegate(main: Callable[[], object]) -> socket.socket:
    """Fork the process that takes command lines. Send each caller's socket on the one that this returns.

    Call this before any thread has started. The process ends when that socket closes.
    """
    ours, theirs = socket.socketpair()
    if os.fork():
        theirs.close()
        return ours
    try:
        os.closerange(3, theirs.fileno())
        os.closerange(theirs.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while callers := socket.recv_fds(theirs, 1, 1)[1]:
            with socket.socket(fileno=callers[0]) as caller:
                if os.fork() == 0:
                    theirs.close()
                    _run_for(caller, main)
                    break
    finally:
        os._exit(0)


def _run_for(caller: socket.socket, main: Callable[[], object]) -> None:
    import threading

    for number in (*_SIGNALS, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    caller.recv(len(GREETING))
    caller.sendall(b"\n")
    *streams, folder = socket.recv_fds(caller, 1, 4)[1]
    messages = caller.makefile("rb")
    sys.argv, variables, umask = marshal.load(messages)
    for descriptor, stream in enumerate(streams):
        os.dup2(stream, descriptor)
        os.close(stream)
    os.fchdir(folder)
    os.umask(umask)
    os.environ.clear()
    os.environ.update(variables)
    sys.stdin, sys.stdout, sys.stderr = (open(at, mode, closefd=False) for at, mode in enumerate("rww"))  # noqa: SIM115

    def follow_caller() -> None:
        try:
            while number := messages.read(1):
                os.kill(os.getpid(), number[0])
        finally:
            os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=follow_caller, daemon=True).start()
    status = 0
    try:
        main()
    except SystemExit as exit:
        status = int(exit.code or 0)
    sys.stdout.flush()
    sys.stderr.flush()
    os.closerange(0, 3)  # Whoever reads the caller's output waits for every copy of it to close.
    caller.send(bytes([status % 256]))
