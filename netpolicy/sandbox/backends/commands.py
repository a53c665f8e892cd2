"""A command in a sandbox, as every back end starts and controls it.

This uses only the standard library, because the first process of a sandbox with no container imports it too.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

STDOUT, STDERR = 1, 2
KILLED = 137


class Command(NamedTuple):
    argv: Sequence[str]
    folder: str
    """The working folder, as an absolute path in the sandbox."""
    variables: Mapping[str, str]
    """These are set on top of the sandbox's own."""
    terminal: tuple[int, int] | None = None
    """The rows and columns of the command's terminal. With none, it has pipes."""


class ExitStatus(NamedTuple):
    code: int
    """As in a shell: 128 plus the number of a fatal signal, 126 if it cannot be run, and 127 if it is not found."""
    out_of_memory: bool = False


class Process(Protocol):
    """A command that has started. Any thread may call these, and a blocked `write` or `output` delays no other."""

    def write(self, data: bytes) -> None:
        """Send input, and wait while the command does not read. Raises `OSError` once it takes no more."""

    def close_input(self) -> None: ...

    def output(self) -> Iterator[tuple[int, bytes]]:
        """Yield `STDOUT` or `STDERR` with each piece of output.

        This ends soon after the command does, even if something that it left in the background still has the streams.
        """

    def wait(self) -> ExitStatus: ...

    def is_running(self) -> bool:
        """Answer within a second. If that cannot be done, the answer is no."""

    def signal(self, number: int) -> None:
        """Send a signal to the command's process group. Once it has ended, this does nothing."""

    def kill(self) -> None:
        """Kill the command and all that it started, in whatever session. Once it has ended, this does nothing."""

    def resize(self, rows: int, columns: int) -> None: ...

    def close(self) -> None:
        """Release the streams, which ends a blocked `write` or `output`."""


class Spawner(Protocol):
    """A running sandbox, as those who run commands in it need it."""

    @property
    def warnings(self) -> list[str]:
        """Sentences for the user. More may be added until the sandbox has been removed."""

    @property
    def is_alive(self) -> bool:
        """Whether anything can still run in it."""

    @property
    def capacity(self) -> int:
        """How many commands it has room for at once."""

    def synchronise(self) -> None:
        """Bring its copies of the host's folders into step with them now."""

    def spawn(self, command: Command, deadline: float = math.inf) -> Process:
        """Start a command. Raises `SetupError` if the sandbox has ended, or is busy until the monotonic `deadline`."""
