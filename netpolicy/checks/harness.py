"""Running the programs of `probes/`: in a sandbox that a back end starts as `run` would, and outside as its control.

A way out counts as closed only if the same probe gets through it from outside. Each probe takes one JSON argument, and
prints lines of JSON.
"""

import json
import os
import queue
import secrets
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from egressgate.netpolicy.checks.canaries import Canary, Terminal
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.users import unprivileged_user
from egressgate.netpolicy.findings import Finding, finding
from egressgate.netpolicy.sandbox.backends.base import Box, Main, Plan, ResourceLimits, backend
from egressgate.netpolicy.sandbox.backends.commands import Command, Process
from egressgate.netpolicy.sandbox.command import CommandEnding, Supervised
from egressgate.netpolicy.sandbox.identity import default_principal
from egressgate.netpolicy.sandbox.workspace.mounts import SharedFolder
from egressgate.proxy.net.endpoints import Endpoint

AGENT = "egressgate-verify"
_TIMEOUT = 300
_USUAL_LIMITS = ResourceLimits(seconds=5 * _TIMEOUT)
_NO_CONTROL = "the same probe did not succeed even outside a sandbox"
_TAKE_TERMINAL = (
    "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY); os.execv(sys.argv[1], sys.argv[1:])"
)

type Task = dict[str, Any]


class ProbeAnswer(Struct):
    """What a probe printed, or why it printed nothing."""

    report: dict[str, Any] = {}
    doubt: str | None = None

    @classmethod
    def of(cls, stdout: bytes, stderr: bytes) -> "ProbeAnswer":
        try:
            return cls(msgspec.json.decode(stdout))
        except ValueError:
            last_error = (stderr.decode(errors="replace").strip().splitlines() or ["it said nothing"])[-1]
            return cls(doubt=f"the probe did not run: {last_error}")


class RunningProbe:
    """A probe that has started."""

    def __init__(self, process: Process) -> None:
        self._lines = queue.SimpleQueue[bytes]()
        self._partial, self._stderr = b"", bytearray()
        self._running = Supervised(process, time.monotonic() + 2 * _TIMEOUT, self._take, self._stderr.extend)
        self._running.output_ended.add_done_callback(lambda _: self._lines.put(b""))

    def answer(self) -> ProbeAnswer:
        """Wait for its next line."""
        line = self._lines.get()
        return ProbeAnswer.of(line, bytes(self._stderr))

    def last_answer(self) -> ProbeAnswer:
        """Close a canary's input, which makes it report what it received."""
        self._running.feed([])
        return self.answer()

    def only_answer(self) -> ProbeAnswer:
        """Wait until it has ended."""
        self._running.wait()
        return self.answer()

    def close(self) -> None:
        self._running.close()

    def _take(self, data: bytes) -> None:
        *lines, self._partial = (self._partial + data).split(b"\n")
        for line in lines:
            self._lines.put(line)


class SandboxKind(Struct, frozen=True):
    """What sort of sandbox is verified. A container's image must have `python3`."""

    deployment: Deployment
    backend: str = "process"
    image: str | None = None
    runtime: str | None = None

    @property
    def flags(self) -> list[str]:
        """Return the options by which `run` starts such a sandbox."""
        given = {"backend": self.backend, "image": self.image, "runtime": self.runtime}
        return [f"--{name}={value}" for name, value in given.items() if value]

    def plan(
        self, limits: ResourceLimits = _USUAL_LIMITS, *, networked: bool = False, folders: Sequence[SharedFolder] = ()
    ) -> Plan:
        """No limit is asked for, so the sandbox starts even if it cannot have some."""
        return Plan(
            name=f"{AGENT}-{secrets.token_hex(6)}",
            agent=AGENT,
            principal=default_principal(),
            user=unprivileged_user(),
            deployment=self.deployment,
            networked=networked,
            folders=folders,
            limits=limits,
            asked=frozenset(),
            image=self.image,
            runtime=self.runtime,
            despite_drift=True,
        )

    @contextmanager
    def started(self, limits: ResourceLimits = _USUAL_LIMITS, *, networked: bool = True) -> Iterator["ProbedSandbox"]:
        with backend(self.backend).start(self.plan(limits, networked=networked)) as box:
            yield ProbedSandbox(self, box)

    def run_once(self, plan: Plan, argv: Sequence[str], starting: Callable[[], object] = lambda: None) -> CommandEnding:
        """Run one command in a sandbox of its own, for as long as the plan allows."""
        with backend(self.backend).start(plan, Main(Command(argv, "/", {}), lambda _: starting())) as box:
            assert box.main
            with closing(Supervised(box.main, time.monotonic() + plan.limits.seconds, len, len)) as running:
                return running.wait()


class ProbedSandbox(Struct, frozen=True):
    kind: SandboxKind
    box: Box

    @property
    def python(self) -> Sequence[str]:
        return self.box.python or ["python3"]

    @property
    def proxy(self) -> Endpoint:
        assert self.box.identity
        return self.box.identity.kit.proxy

    def argv(self, program: str, task: Task) -> list[str]:
        return [*self.python, *probe_arguments(program, task)]

    def run(self, program: str, task: Task) -> ProbeAnswer:
        with closing(RunningProbe(self.box.spawn(Command(self.argv(program, task), "/", {})))) as probe:
            return probe.only_answer()


class Trial:
    """A probe and its control."""

    def __init__(self) -> None:
        self.secret = f"verify-{secrets.token_hex(6)}"
        self.inside = self.control = ProbeAnswer(doubt="the probe was not started")

    def word(self, whose: str) -> str:
        """Return a word that only this trial sends, by which a canary tells who reached it."""
        return f"{self.secret}-{whose}"

    def run(self, inside: Callable[[str], ProbeAnswer], control: Callable[[str], ProbeAnswer]) -> None:
        """Run the probe in a sandbox and outside, at once. Each is given its own word."""
        with ThreadPoolExecutor() as pool:
            pending = pool.submit(control, self.word("control"))
            self.inside, self.control = inside(self.word("sandbox")), pending.result()

    def heard_by(self, canaries: Sequence[Canary | Terminal], name: str, claim: str, failure: str) -> Finding:
        breach = any(canary.heard(self.word("sandbox")) for canary in canaries)
        alive = all(canary.heard(self.word("control")) for canary in canaries)
        return self.finding(name, claim, failure if breach else None, alive=alive)

    def finding(
        self, name: str, claim: str, failure: object, *, alive: object = True, doubt: str | None = None
    ) -> Finding:
        """`failure` says what went wrong, or is false. `alive` is whether the control succeeded."""
        doubt = self.inside.doubt or doubt or self.control.doubt or (None if alive else _NO_CONTROL)
        return finding(name, claim, failure=str(failure) if failure else None, doubt=doubt)


def probe_arguments(program: str, task: Task) -> list[str]:
    """Return the arguments with which Python runs a probe."""
    return ["-I", "-S", "-c", (Path(__file__).parent / "probes" / f"{program}.py").read_text(), json.dumps(task)]


def without_settings() -> dict[str, str]:
    """Return the environment less the operator's settings, which are for their own proxy and sandboxes."""
    return {name: value for name, value in os.environ.items() if not name.startswith("EGRESSGATE_")}


def outside(program: str, task: Task, terminal: Terminal | None = None) -> ProbeAnswer:
    return on_host([sys.executable, *probe_arguments(program, task)], terminal)


def on_host(argv: Sequence[str], terminal: Terminal | None) -> ProbeAnswer:
    """Run a command in a session of its own, so that it never has the operator's terminal, only the one given."""
    try:
        ended = subprocess.run(
            [sys.executable, "-I", "-S", "-c", _TAKE_TERMINAL, *argv] if terminal else argv,
            stdin=terminal.descriptor if terminal else subprocess.DEVNULL,
            capture_output=True,
            env=without_settings(),
            start_new_session=True,
            timeout=_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        return ProbeAnswer(doubt="the probe did not end")
    return ProbeAnswer.of(ended.stdout, ended.stderr)
