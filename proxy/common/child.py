"""A low-priority Python process beside the proxy, for work that must not share the proxy's interpreter.

The two exchange messages, which are lines of bytes, over a socket that is the child's standard input. The child ends
when that socket closes, so it never outlives the proxy, even if the proxy is killed.
"""

import asyncio
import logging
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from egressgate.proxy.common.rates import backoff
from egressgate.proxy.common.text import escape_controls
from egressgate.proxy.common.workers import Busy, Workers

logger = logging.getLogger(__name__)

_NICENESS = 10
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0
_MAX_MESSAGE = 2**24
_PACKAGE_ROOT = Path(__file__).parents[3]


def python_command(module: str) -> list[str]:
    return [sys.executable, "-P", "-m", module]


def python_environment() -> dict[str, str]:
    """Return a child's environment. Under mitmdump, the package may be found by a path that only this process knows."""
    path = os.pathsep.join(filter(None, (str(_PACKAGE_ROOT), os.environ.get("PYTHONPATH"))))
    return {**os.environ, "PYTHONPATH": path}


class Child:
    """The proxy's end. No method blocks the event loop."""

    def __init__(
        self,
        name: str,
        module: str,
        arguments: Sequence[str] = (),
        *,
        on_message: Callable[[bytes], None],
        on_exit: Callable[[], None],
        greeting: bytes = b"",
    ) -> None:
        """`name` is for the proxy's log, such as "the indexer". `module` is run as by `python -m`.

        `greeting` is the first message of each process that is started.
        """
        self._name, self._greeting = name, greeting
        self._command = [*python_command(module), *arguments]
        self._on_message, self._on_exit = on_message, on_exit
        self._thread = Workers(name, backlog=2)
        self._task: asyncio.Task[None] | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._running = asyncio.Event()

    def start(self) -> None:
        """Start the child, unless that was done before. If it ends, it is started again after a growing pause."""
        self._task = self._task or asyncio.create_task(self._keep_running())

    async def send(self, message: bytes) -> None:
        """Send one line, without its line end. This waits until a child runs. A child that dies loses its messages."""
        while not self._writer:
            await self._running.wait()
        if self._writer.transport.get_write_buffer_size() > _MAX_MESSAGE:
            raise Busy(f"Too much is waiting for {self._name}. Try again later.")
        self._writer.write(message + b"\n")

    def restart(self) -> None:
        """Kill a child that hangs, so that another takes its place. Its unread messages are dropped."""
        self._disconnect()
        if self._process:
            self._process.kill()

    def stop(self) -> None:
        """Kill the child for good. Its work must survive that, as it must survive a crash."""
        if self._task:
            self._task.cancel()
        self.restart()

    def _disconnect(self) -> None:
        self._writer = None
        self._running.clear()

    async def _keep_running(self) -> None:
        pauses = backoff(_FIRST_PAUSE, _LONGEST_PAUSE)
        while True:
            started = time.monotonic()
            try:
                ending = f"ended with status {await self._run_once()}"
            except OSError as error:
                ending = f"cannot run: {error.strerror or error}"
            except (RuntimeError, ValueError) as error:  # No thread can be started, or a message is too long.
                ending = f"failed: {error}"
            self._on_exit()
            if time.monotonic() - started > _LONGEST_PAUSE:
                pauses = backoff(_FIRST_PAUSE, _LONGEST_PAUSE)
            pause = next(pauses)
            logger.warning("The process of %s %s. It starts again in %.1f s.", self._name, ending, pause)
            await asyncio.sleep(pause)

    async def _run_once(self) -> int:
        with ExitStack() as cleanup:
            with ExitStack() as theirs:
                messages, their_messages = await _connect(cleanup, theirs)
                output, their_output = await _connect(cleanup, theirs)
                self._process = process = await self._thread.run(self._spawn, their_messages, their_output)
            relay = asyncio.create_task(self._log_output(output[0]))
            reader, self._writer = messages
            if self._greeting:
                self._writer.write(self._greeting + b"\n")
            self._running.set()
            try:
                with suppress(ConnectionError):
                    while (line := await reader.readline()).endswith(b"\n"):
                        if self._writer:
                            self._on_message(line[:-1])
            finally:
                self._disconnect()
                process.kill()
            await relay
            return await self._thread.run(process.wait)

    def _spawn(self, messages: socket.socket, output: socket.socket) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            self._command,
            stdin=messages.fileno(),
            stdout=output.fileno(),
            stderr=output.fileno(),
            env=python_environment(),
            process_group=0,  # Ctrl-C in a terminal is for the proxy alone.
        )
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, process.pid, os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS)
        return process

    async def _log_output(self, output: asyncio.StreamReader) -> None:
        with suppress(ConnectionError, ValueError):
            while line := await output.readline():
                logger.warning("%s", escape_controls(line.decode(errors="replace").rstrip()))


async def _connect(
    ours: ExitStack, theirs: ExitStack
) -> tuple[tuple[asyncio.StreamReader, asyncio.StreamWriter], socket.socket]:
    """Return the two ends of a new socket. Each stack closes its own end."""
    near, far = socket.socketpair()
    theirs.enter_context(far)
    reader, writer = await asyncio.open_unix_connection(sock=near, limit=_MAX_MESSAGE)
    ours.callback(writer.transport.abort)
    return (reader, writer), far


class Parent:
    """The child's end. Make one first of all: from then on, the process ends when the proxy does.

    What the child prints goes to the proxy's log as warnings.
    """

    def __init__(self) -> None:
        self._socket = socket.socket(fileno=os.dup(0))
        self._messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._sending = threading.Lock()
        threading.Thread(target=self._listen, name="the proxy's messages", daemon=True).start()

    def receive(self, timeout: float | None = None) -> bytes | None:
        """Return the proxy's next message, or None if there is none within `timeout` seconds."""
        try:
            return self._messages.get(timeout=timeout)
        except queue.Empty:
            return None

    def send(self, message: bytes) -> None:
        """Send one line of at most 16 MiB, without its line end. Any thread may call this."""
        with self._sending, suppress(ConnectionError):
            self._socket.sendall(message + b"\n")

    def _listen(self) -> None:
        with suppress(OSError):
            for line in self._socket.makefile("rb"):
                self._messages.put(line.removesuffix(b"\n"))
        os._exit(0)
