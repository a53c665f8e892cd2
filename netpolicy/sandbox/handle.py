"""A sandbox that has started, as both its owner and those who attach to it hold it."""

import math
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import TYPE_CHECKING

from msgspec import Struct

from egressgate.netpolicy.sandbox.backends.commands import Command, Process, Spawner
from egressgate.netpolicy.sandbox.refusals import Refusal, RefusalLog
from egressgate.netpolicy.sandbox.turns import SharedCalls, Turns, in_a_thread, seconds_until
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.messages import Traffic

if TYPE_CHECKING:
    from egressgate.netpolicy.sandbox.changes import Changes

STOPPED, TIMED_OUT, DIED = "was stopped", "has reached its timeout", "has died"
_CHECK_EVERY = 0.2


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
    policy: str | None = None
    """The absolute path of the policy that governs it, if that is known."""


class Handle:
    """Any thread may use this. Its deadlines are on the monotonic clock."""

    def __init__(self, info: SandboxInfo, spawner: Spawner, remove: Callable[[], object]) -> None:
        self.info, self._spawner, self._remove = info, spawner, remove
        self.deadline = time.monotonic() + info.expires - time.time()
        self.turns = Turns(spawner.capacity)
        """A command holds one of these for as long as it runs."""
        self.stopped = threading.Event()
        self._passes = SharedCalls(self._make_a_pass)
        self._lock = threading.Lock()
        self._removal: futures.Future[object] | None = None
        self._stopped_because: str | None = None

    @property
    def how_it_ended(self) -> str | None:
        """Words that follow the sandbox's name, or None while it takes commands."""
        if self._stopped_because:
            return self._stopped_because
        if time.monotonic() >= self.deadline:
            return TIMED_OUT
        return None if self._spawner.is_alive else self._stopped_because or DIED

    @property
    def is_removed(self) -> bool:
        """Whether this process has removed it, so that nothing in it runs any more."""
        return self._removal is not None and self._removal.done() and not self._removal.exception()

    @property
    def warnings(self) -> list[str]:
        return list(self._spawner.warnings)

    def spawn(self, command: Command, deadline: float = math.inf) -> Process:
        self._require_open()
        try:
            return self._spawner.spawn(command, deadline)
        except SetupError as error:
            self._require_open()  # Its end may be the cause.
            raise self._explained(str(error)) from None

    def synchronise(self, deadline: float = math.inf) -> bool:
        """Bring the sandbox's copies into step with the user's folders, and return whether that was done in time."""
        if not self.info.has_folders:
            return True
        try:
            self._passes.request().result(seconds_until(deadline))
        except TimeoutError:
            return False
        return True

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

    def traffic(self, label: str = "") -> Traffic:
        return self.info.log.traffic(label) if self.info.log else Traffic()

    def stop_when_time_is_up(self) -> None:
        """Remove the sandbox at its timeout, or sooner if it dies."""

        def watch() -> None:
            while not self.how_it_ended:
                self.stopped.wait(min(_CHECK_EVERY, self.deadline - time.monotonic()))
            self.begin_to_stop()

        threading.Thread(target=watch, daemon=True).start()

    def stop(self) -> None:
        """Remove the sandbox, and return once its last changes have been taken."""
        try:
            removal = self.begin_to_stop()
        except RuntimeError:  # No thread can start while Python exits.
            self._remove()
        else:
            removal.result()

    def begin_to_stop(self) -> futures.Future[object]:
        """Have a thread remove the sandbox, so that no signal can interrupt that. Python waits for it at exit."""
        with self._lock:
            if self._removal is None:
                self._stopped_because = self.how_it_ended or STOPPED
                self._removal = in_a_thread(self._remove, daemon=False)
                self._removal.add_done_callback(lambda _: self.stopped.set())
            return self._removal

    def _require_open(self) -> None:
        if self._stopped_because or time.monotonic() >= self.deadline:
            raise self._explained(f"The sandbox {self.info.name} {self.how_it_ended}. Start another.") from None

    def _make_a_pass(self) -> None:
        if not self._stopped_because:
            self._spawner.synchronise()
        if self._stopped_because:  # Its last changes are on their way.
            self.stopped.wait()

    def _explained(self, problem: str) -> SetupError:
        return SetupError(" ".join([problem, *(warning for warning in self.warnings if warning not in problem)]))
