"""Running the programs of `probes/` in containers. Each takes one JSON argument and prints JSON lines."""

import json
import queue
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any

import docker
import docker.errors

from egressgate.netpolicy.docker.image import IMAGE
from egressgate.netpolicy.docker.network import Network
from egressgate.netpolicy.docker.users import NOBODY_IN_PARTICULAR
from egressgate.netpolicy.sandbox import hardening
from egressgate.netpolicy.sandbox.container import Running, at_a_free_address, started
from egressgate.proxy.common.errors import SetupError

_LIFETIME = 120
_PATIENCE = 45
_MODEST = hardening.ResourceLimits(cpus=1)


def probe_options(
    runtime: str | None, network: Network | None = None, limits: hardening.ResourceLimits = _MODEST
) -> dict[str, Any]:
    """A sandbox as `egressgate run` makes it."""
    return hardening.hardened(NOBODY_IN_PARTICULAR, limits, network) | ({"runtime": runtime} if runtime else {})


class Probe:
    def __init__(self) -> None:
        self._lines: queue.Queue[bytes] = queue.Queue()
        self._partial = b""
        self._complaints = b""
        self.running: Running | None = None

    def answer(self) -> dict[str, Any] | None:
        """Its next line, or None if it has ended or is stuck."""
        for _ in range(_PATIENCE * 10):
            ended = self.running is None or self.running.output_ended
            with suppress(queue.Empty):
                return dict(json.loads(self._lines.get(timeout=0.1)))
            if ended:
                break
        return None

    def last_answer(self) -> dict[str, Any] | None:
        """A canary says what it heard when its input ends."""
        if self.running:
            self.running.feed([])
        return self.answer()

    @property
    def trouble(self) -> str:
        return (self._complaints.decode(errors="replace").strip().splitlines() or ["it said nothing"])[-1]

    def on_output(self, data: bytes) -> None:
        *lines, self._partial = (self._partial + data).split(b"\n")
        for line in lines:
            self._lines.put(line)

    def on_complaint(self, data: bytes) -> None:
        self._complaints = (self._complaints + data)[-2000:]


@contextmanager
def launched(
    client: docker.DockerClient,
    program: str,
    task: dict[str, Any],
    options: dict[str, Any],
    network: Network | None = None,
) -> Iterator[Probe]:
    """A probe that Docker will not start is one that never answers, and says why in `trouble`."""
    probe = Probe()
    command = [
        "python",
        "-I",
        "-S",
        "-c",
        (Path(__file__).parent / "probes" / f"{program}.py").read_text(),
        json.dumps(task),
    ]
    with ExitStack() as stack:

        def attempt(address: IPv4Address | None) -> None:
            sinks = {"stdout": probe.on_output, "stderr": probe.on_complaint}
            probe.running = stack.enter_context(
                started(client, IMAGE, command, options, seconds=_LIFETIME, address=address, **sinks)
            )

        try:
            at_a_free_address(client, network, attempt) if network else attempt(None)
        except docker.errors.ImageNotFound:
            raise SetupError(
                f"The probes run in the image {IMAGE}, which `egressgate up` builds. Run that first."
            ) from None
        except docker.errors.APIError as error:
            probe.on_complaint(str(error.explanation).encode())
        yield probe
