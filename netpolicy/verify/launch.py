"""Running the programs of `probes/` in containers. Each takes one JSON argument and prints JSON lines."""

import json
import queue
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any

import docker
import docker.errors

from egressgate.netpolicy.docker.image import IMAGE
from egressgate.netpolicy.docker.network import Network
from egressgate.netpolicy.docker.users import FALLBACK_USER
from egressgate.netpolicy.sandbox.backends.base import ResourceLimits
from egressgate.netpolicy.sandbox.backends.docker.container import at_a_free_address, started
from egressgate.netpolicy.sandbox.backends.docker.hardening import hardened
from egressgate.netpolicy.sandbox.supervision import Supervised
from egressgate.proxy.common.errors import SetupError

_LIFETIME = 600
_ANSWER_TIMEOUT = 180
_PROBE_LIMITS = ResourceLimits(cpus=1)


def probe_options(
    runtime: str | None, network: Network | None = None, limits: ResourceLimits = _PROBE_LIMITS
) -> dict[str, Any]:
    """Return the options of a sandbox as `egressgate run` makes it."""
    return hardened(FALLBACK_USER, limits, network) | ({"runtime": runtime} if runtime else {})


def probe_arguments(program: str, task: dict[str, Any]) -> list[str]:
    """Return the arguments with which Python runs a probe."""
    return ["-I", "-S", "-c", (Path(__file__).parent / "probes" / f"{program}.py").read_text(), json.dumps(task)]


class Probe:
    def __init__(self) -> None:
        self._lines: queue.Queue[bytes] = queue.Queue()
        self._partial = b""
        self._stderr = b""
        self.running: Supervised | None = None

    def answer(self) -> dict[str, Any] | None:
        """Return the probe's next line of JSON, or None if it has ended or is stuck."""
        for _ in range(_ANSWER_TIMEOUT * 10):
            ended = self.running is None or self.running.output_ended.done()
            with suppress(queue.Empty):
                return dict(json.loads(self._lines.get(timeout=0.1)))
            if ended:
                break
        return None

    def last_answer(self) -> dict[str, Any] | None:
        """Close a canary's input, which makes it report what it received, and return that report."""
        if self.running:
            self.running.feed([])
        return self.answer()

    @property
    def last_error(self) -> str:
        return (self._stderr.decode(errors="replace").strip().splitlines() or ["it said nothing"])[-1]

    def on_stdout(self, data: bytes) -> None:
        *lines, self._partial = (self._partial + data).split(b"\n")
        for line in lines:
            self._lines.put(line)

    def on_stderr(self, data: bytes) -> None:
        self._stderr = (self._stderr + data)[-2000:]


@contextmanager
def launched(
    client: docker.DockerClient,
    program: str,
    task: dict[str, Any],
    options: dict[str, Any],
    network: Network | None = None,
) -> Iterator[Probe]:
    """Start a probe. If Docker will not start it, it never answers, and `last_error` says why."""
    probe = Probe()
    command = ["python", *probe_arguments(program, task)]
    with ExitStack() as stack:

        def attempt(address: IPv4Address | None) -> None:
            container = stack.enter_context(started(client, IMAGE, command, options, address))
            probe.running = Supervised(container, time.monotonic() + _LIFETIME, probe.on_stdout, probe.on_stderr)
            stack.callback(probe.running.close)

        try:
            at_a_free_address(client, network, attempt) if network else attempt(None)
        except docker.errors.ImageNotFound:
            raise SetupError(
                f"The probes run in the image {IMAGE}, which `egressgate up` builds. Run that first."
            ) from None
        except docker.errors.APIError as error:
            probe.on_stderr(str(error.explanation).encode())
        yield probe
