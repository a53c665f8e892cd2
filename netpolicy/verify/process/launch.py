"""Running the programs of `probes/` in a sandbox with the proxy on its loopback, and outside as their control."""

import json
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.users import unprivileged_user
from egressgate.netpolicy.sandbox.backends.base import HOME, Box, Plan, ResourceLimits, backend
from egressgate.netpolicy.sandbox.backends.commands import Command
from egressgate.netpolicy.sandbox.identity import default_principal
from egressgate.netpolicy.sandbox.supervision import Supervised
from egressgate.netpolicy.verify.launch import probe_arguments
from egressgate.netpolicy.verify.process.canaries import Terminal
from egressgate.netpolicy.verify.reachability import AGENT

_PATIENCE = 300
_USUAL_LIMITS = ResourceLimits(seconds=5 * _PATIENCE)
_TAKE_TERMINAL = (
    "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY); os.execv(sys.argv[1], sys.argv[1:])"
)


@dataclass
class Answer:
    """What a probe printed, or why it printed nothing."""

    report: dict[str, Any] = field(default_factory=dict)
    doubt: str | None = None

    @classmethod
    def of(cls, stdout: bytes, stderr: bytes) -> "Answer":
        try:
            return cls(json.loads(stdout))
        except ValueError:
            last_error = (stderr.decode(errors="replace").strip().splitlines() or ["it said nothing"])[-1]
            return cls(doubt=f"the probe did not run: {last_error}")


class Kind(NamedTuple):
    """What sort of sandbox is verified. A container's image must have `python3`."""

    backend: str = "process"
    image: str | None = None
    runtime: str | None = None

    @property
    def flags(self) -> list[str]:
        return [f"--{name}={value}" for name, value in self._asdict().items() if value]


_PROCESS = Kind()


@dataclass(frozen=True)
class ProbedSandbox:
    kind: Kind
    box: Box

    @property
    def python(self) -> Sequence[str]:
        return self.box.python or ["python3"]

    def run(self, program: str, task: dict[str, Any]) -> Answer:
        stdout, stderr = bytearray(), bytearray()
        process = self.box.spawn(Command(self.words(program, task), HOME, {}))
        running = Supervised(process, time.monotonic() + _PATIENCE, stdout.extend, stderr.extend)
        try:
            running.wait()
        finally:
            running.close()
        return Answer.of(bytes(stdout), bytes(stderr))

    def words(self, program: str, task: dict[str, Any]) -> list[str]:
        return [*self.python, *probe_arguments(program, task)]


@contextmanager
def sandbox(
    deployment: Deployment, kind: Kind = _PROCESS, *, networked: bool = True, limits: ResourceLimits = _USUAL_LIMITS
) -> Iterator[ProbedSandbox]:
    """Start a sandbox as `egressgate run` does. No limit is asked for, so it starts without some."""
    plan = Plan(
        name=f"{AGENT}-{secrets.token_hex(6)}",
        agent=AGENT,
        principal=default_principal(),
        user=unprivileged_user(),
        deployment=deployment,
        networked=networked,
        folders=(),
        limits=limits,
        asked=frozenset(),
        image=kind.image,
        runtime=kind.runtime,
    )
    with backend(kind.backend).start(plan) as box:
        yield ProbedSandbox(kind, box)


def without_settings() -> dict[str, str]:
    """Return the environment less the operator's settings, which are for their own proxy and sandboxes."""
    return {name: value for name, value in os.environ.items() if not name.startswith("EGRESSGATE_")}


def outside(program: str, task: dict[str, Any], terminal: Terminal | None = None) -> Answer:
    return on_host([sys.executable, *probe_arguments(program, task)], terminal)


def on_host(words: Sequence[str], terminal: Terminal | None) -> Answer:
    """Run a command in a session of its own, so that it never has the operator's terminal, only the one given."""
    try:
        ended = subprocess.run(
            [sys.executable, "-I", "-S", "-c", _TAKE_TERMINAL, *words] if terminal else words,
            stdin=terminal.descriptor if terminal else subprocess.DEVNULL,
            capture_output=True,
            env=without_settings(),
            start_new_session=True,
            timeout=_PATIENCE,
        )
    except subprocess.TimeoutExpired:
        return Answer(doubt="the probe did not end")
    return Answer.of(ended.stdout, ended.stderr)
