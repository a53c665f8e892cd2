"""A sandbox that has started, as both its owner and those who attach to it hold it."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from egressgate.netpolicy.sandbox.backends.commands import Command, Process
from egressgate.netpolicy.sandbox.refusals import Refusal, RefusalLog
from egressgate.proxy.common.errors import SetupError

if TYPE_CHECKING:
    from egressgate.netpolicy.sandbox.changes import Changes


class SandboxInfo(Struct, kw_only=True):
    name: str
    id: str
    """A name that no other sandbox has had."""
    agent: str
    backend: str
    workdir: str
    variables: dict[str, str]
    """The variables that the user gave for every command."""
    writable: list[str]
    """The host's folders that the sandbox can write."""
    has_folders: bool
    ports: dict[int, int]
    started: float
    expires: float
    log: RefusalLog | None


class Spawner(Protocol):
    """The part of a `Box` that a sandbox's users need."""

    @property
    def warnings(self) -> Sequence[str]: ...

    def synchronise(self) -> None: ...

    def spawn(self, command: Command) -> Process: ...


class Handle:
    def __init__(self, info: SandboxInfo, spawner: Spawner, remove: Callable[[], object]) -> None:
        self.info, self._spawner, self._remove = info, spawner, remove
        self._stopping = threading.RLock()
        self._in_use = True
        self.stopped = threading.Event()
        self.deadline = time.monotonic() + self.seconds_left

    @property
    def seconds_left(self) -> float:
        return self.info.expires - time.time()

    @property
    def running(self) -> bool:
        return self._in_use and self.seconds_left > 0

    @property
    def warnings(self) -> list[str]:
        return list(self._spawner.warnings)

    def spawn(self, command: Command) -> Process:
        if not self.running:
            how = "was stopped" if self.seconds_left > 0 else "has reached its timeout"
            raise SetupError(f"The sandbox {self.info.name} {how}. Start another.")
        try:
            return self._spawner.spawn(command)
        except SetupError as error:
            reasons = (warning for warning in self.warnings if warning not in str(error))
            raise SetupError(" ".join([str(error), *reasons])) from None

    def synchronise(self) -> None:
        """Bring the sandbox's copies into step with the user's folders. Stopping it does that too."""
        if self.info.has_folders:
            with self._stopping:  # If it is being stopped, its last changes are on their way.
                is_in_use = self._in_use
            if is_in_use:
                self._spawner.synchronise()

    def changes(self) -> "Changes | None":
        if not self.info.writable:
            return None
        from egressgate.netpolicy.sandbox.changes import Changes

        return Changes.of(self.info.id)

    def refusals(self, since: float, label: str | None = None) -> list[Refusal]:
        return self.info.log.since(since, label) if self.info.log else []

    def refusals_or_warning(self, since: float, label: str | None = None) -> tuple[list[Refusal] | None, list[str]]:
        try:
            return self.refusals(since, label), []
        except SetupError as error:
            return None, [f"What was refused is not known. {error}"]

    def stop_when_time_is_up(self) -> None:
        def watch() -> None:
            self.stopped.wait(self.deadline - time.monotonic())
            self.stop()

        threading.Thread(target=watch, daemon=True).start()

    def stop(self) -> None:
        """Remove the sandbox. If another thread is doing so, wait for that."""
        with self._stopping:
            was_in_use, self._in_use = self._in_use, False
            try:
                if was_in_use:
                    self._remove()
            finally:
                self.stopped.set()
