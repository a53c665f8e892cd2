"""Running a command on the other side of a Unix socket.

Each command has two socket pairs of its own: one for input and output, and one for orders and the exit status. So a
command that does not read its input can still be killed. The far side may be a sandbox's, so what it sends is bounded.
This uses only the standard library, because the first process of a sandbox with no container imports it too.
"""

import json
import queue
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from .commands import KILLED, Command, ExitStatus, Process

_HEADER = struct.Struct(">BI")
_MESSAGE = 0
_CHUNK = 2**16
_MAX_FRAME = 4 * 2**20


class NotStarted(Exception):
    """The far side could not start the command, for the reason given."""


class RemoteProcess:
    """A `Process` that `serve` runs on the far side. If that side goes away, the command counts as killed."""

    def __init__(self, control_socket: socket.socket, command: Command) -> None:
        """Start the command through `control_socket`, whose other end is read by `accept`."""
        (self._control, far_control), (self._data, far_data) = socket.socketpair(), socket.socketpair()
        self._ordering = threading.Lock()
        self._status: ExitStatus | None = None
        self._ended = threading.Event()
        self._answers: queue.SimpleQueue[bool] = queue.SimpleQueue()
        try:
            with far_control, far_data:
                socket.send_fds(control_socket, [b"\n"], [far_control.fileno(), far_data.fileno()])
            send_message(self._control, [list(command.argv), command.folder, dict(command.variables), command.terminal])
            if problem := receive_message(self._control):
                raise NotStarted(str(problem))
        except BaseException:
            self.close()
            raise
        threading.Thread(target=self._await_status, daemon=True).start()

    def write(self, data: bytes) -> None:
        self._data.sendall(data)

    def close_input(self) -> None:
        with suppress(OSError):
            self._data.shutdown(socket.SHUT_WR)

    def output(self) -> Iterator[tuple[int, bytes]]:
        with suppress(OSError):
            while True:
                yield _receive(self._data)

    def wait(self) -> ExitStatus:
        self._ended.wait()
        return self._status or ExitStatus(KILLED)

    def is_running(self) -> bool:
        """Ask the far side, since it may learn the exit status only once the output has been read."""
        self._order("is_running")
        with suppress(queue.Empty):
            return not self._ended.is_set() and self._answers.get(timeout=1)
        return False

    def signal(self, number: int) -> None:
        self._order("signal", number)

    def kill(self) -> None:
        self._order("kill")

    def resize(self, rows: int, columns: int) -> None:
        self._order("resize", rows, columns)

    def close(self) -> None:
        hang_up(self._control)
        hang_up(self._data)

    def _order(self, *order: str | int) -> None:
        with self._ordering, suppress(OSError):
            send_message(self._control, order)

    def _await_status(self) -> None:
        try:
            with suppress(OSError, ValueError, TypeError, OverflowError):
                while isinstance(message := receive_message(self._control), bool):
                    if self._answers.empty():
                        self._answers.put(message)
                code, out_of_memory = message
                self._status = ExitStatus(int(code) % 256, bool(out_of_memory))
        finally:
            self._ended.set()
            self._answers.put(False)


def accept(control_socket: socket.socket) -> tuple[socket.socket, socket.socket] | None:
    """Wait for a `RemoteProcess`, and return its two sockets for `serve`. Return None once it is closed."""
    _, descriptors, _, _ = socket.recv_fds(control_socket, 1, 2)
    if len(descriptors) != 2:
        return None
    control, data = (socket.socket(fileno=descriptor) for descriptor in descriptors)
    control.set_inheritable(False)
    data.set_inheritable(False)
    return control, data


def serve(control: socket.socket, data: socket.socket, spawn: Callable[[Command], Process]) -> None:
    """Run one command for a `RemoteProcess`, until it has ended. If that hangs up first, the command is killed."""
    try:
        with suppress(OSError):
            argv, folder, variables, terminal = receive_message(control)
            try:
                process = spawn(Command(argv, folder, variables, terminal and (terminal[0], terminal[1])))
            except Exception as error:
                return send_message(control, str(error) or type(error).__name__)
            try:
                _relay(process, control, data)
            finally:
                process.kill()
                process.close()
    finally:
        hang_up(control)
        hang_up(data)


def send_message(sock: socket.socket, message: object) -> None:
    _send(sock, _MESSAGE, json.dumps(message).encode())


def receive_message(sock: socket.socket) -> Any:
    try:
        return json.loads(_receive(sock)[1])
    except (ValueError, RecursionError):
        raise ConnectionAbortedError("it sent something that is not a message") from None


def readable(files: Iterable[int | socket.socket], seconds: float | None = None) -> list[int]:
    """Wait until some of these can be read, and return their descriptors."""
    waiting = select.poll()
    for file in files:
        waiting.register(file, select.POLLIN)
    return [descriptor for descriptor, _ in waiting.poll(None if seconds is None else seconds * 1000)]


def serve_clients(listener: socket.socket, start: Callable[[socket.socket], object]) -> None:
    """Call `start` with each client, until the listener is closed."""
    while listener.fileno() >= 0:
        try:
            start(listener.accept()[0])
        except (OSError, RuntimeError):  # It is out of descriptors or threads, until other clients have gone.
            time.sleep(0.05)


def hang_up(sock: socket.socket) -> None:
    """Close a socket, and wake the threads that are blocked on it."""
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
    sock.close()


def _relay(process: Process, control: socket.socket, data: socket.socket) -> None:
    answering, ended = threading.Lock(), threading.Event()

    def answer(message: object) -> None:
        with answering:
            send_message(control, message)

    def obey() -> None:
        actions: dict[str, Callable[..., None]] = {
            "is_running": lambda: answer(process.is_running()),
            "signal": process.signal,
            "kill": process.kill,
            "resize": process.resize,
        }
        try:
            with suppress(OSError):
                while True:
                    action, *arguments = receive_message(control)
                    actions[action](*arguments)
        finally:
            process.kill()

    def copy_input() -> None:
        with suppress(OSError):
            while chunk := data.recv(_CHUNK):
                process.write(chunk)
        if _has_hung_up(data):
            ended.wait()  # The command is being killed. It must not take input that was cut short for the whole.
        process.close_input()
        with suppress(OSError):
            data.shutdown(socket.SHUT_RD)

    def copy_output() -> None:
        with suppress(OSError):
            for stream, chunk in process.output():
                for start in range(0, len(chunk), _CHUNK):
                    _send(data, stream, chunk[start : start + _CHUNK])

    send_message(control, None)
    threads = [threading.Thread(target=job, daemon=True) for job in (obey, copy_input, copy_output)]
    for thread in threads:
        thread.start()
    status = process.wait()
    ended.set()
    answer(status)
    threads[-1].join()


def _has_hung_up(sock: socket.socket) -> bool:
    """Return whether the other side has gone, as opposed to having only finished sending."""
    try:
        sock.send(b"")
    except OSError:
        return True
    return False


def _send(sock: socket.socket, kind: int, payload: bytes) -> None:
    sock.sendall(_HEADER.pack(kind, len(payload)) + payload)


def _receive(sock: socket.socket) -> tuple[int, bytes]:
    kind, length = _HEADER.unpack(_exactly(sock, _HEADER.size))
    if length > _MAX_FRAME:
        raise ConnectionAbortedError("it sent too long a message")
    return kind, _exactly(sock, length)


def _exactly(sock: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := sock.recv(count - len(data))):
            raise ConnectionResetError("it has hung up")
        data += more
    return data
