"""Runs the load generator, on the core that the proxies leave, and notes what each run costs."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bench.network import (
    CLEARTEXT_HOST,
    CLEARTEXT_PORT,
    HTTP2_HOST,
    INSPECTED_HOST,
    INSPECTED_PORT,
    MODEL_PORT,
    TUNNELLED_HOSTS,
    TUNNELLED_PORT,
)
from bench.programs import UNPACKED, Process, with_libraries
from bench.proxies import NO_PROXY, Running

_DESTINATIONS = {
    **dict.fromkeys(("tunnels", "bulk", "trips"), (TUNNELLED_PORT, TUNNELLED_HOSTS)),
    **dict.fromkeys(("requests", "headers", "connections", "download"), (INSPECTED_PORT, [INSPECTED_HOST])),
    "http2": (INSPECTED_PORT, [HTTP2_HOST]),
    "plain": (CLEARTEXT_PORT, [CLEARTEXT_HOST]),
}


@dataclass(frozen=True)
class Sample:
    operations: float
    seconds: float
    longest_gap: float
    """The longest time in which no operation finished."""
    proxy_cpu: float
    load_cpu: float
    """The time of the generator and of the origin."""
    median_delay: float = 0
    """How long an event of a streamed answer took from the model to the client."""
    tail_delay: float = 0
    """The 99th percentile of the same."""

    @property
    def rate(self) -> float:
        return self.operations / self.seconds


class Post(NamedTuple):
    host: str
    path: str
    content_type: str
    body: Path
    login: str = "Bearer placeholder"


class Loads:
    def __init__(self, folder: Path, origin: Process) -> None:
        self._folder, self._origin = folder, origin
        sources = Path(__file__).with_name("generator").glob("*.c")
        (nghttp2,) = UNPACKED.glob("usr/lib/*/libnghttp2.so")
        # It runs with the unpacked libraries, since OpenSSL 3.0 would spend too long on each handshake.
        flags = ["-O2", "-D_GNU_SOURCE", f"-I{UNPACKED}/usr/include", "-Wl,--allow-shlib-undefined"]
        subprocess.run(["cc", *flags, "-o", folder / "load", *sources, nghttp2, "-lssl", "-lcrypto"], check=True)
        self._generator = with_libraries(folder / "load")

    def measure(
        self,
        work: str,
        clients: int,
        proxy: Running | None,
        seconds: float,
        post: Post | None = None,
        hosts: Sequence[str] = (),
    ) -> Sample:
        """With no proxy, the generator goes straight to the origin."""
        with self.connected(work, clients, proxy, seconds, post, hosts) as generator:

            def cpu() -> tuple[float, float]:
                load = Process(generator.pid).cpu_seconds() + self._origin.cpu_seconds()
                return proxy.process.cpu_seconds() if proxy else 0, load

            before = cpu()
            print(file=generator.stdin, flush=True)
            result = json.loads(_read_line(generator, work, proxy))
            after = cpu()
        return Sample(**result, proxy_cpu=after[0] - before[0], load_cpu=after[1] - before[1])

    @contextmanager
    def connected(
        self,
        work: str,
        clients: int,
        proxy: Running | None,
        seconds: float = 0,
        post: Post | None = None,
        hosts: Sequence[str] = (),
    ) -> Iterator[subprocess.Popen[str]]:
        """Hold the connections that the work keeps. Each has carried one exchange, and is idle."""
        port, usual = (INSPECTED_PORT, [post.host]) if post else _DESTINATIONS[work]
        env = {
            "SSL_CERT_FILE": str(proxy.ca if proxy else self._folder / "origin-ca.pem"),
            "MODEL_PORT": str(MODEL_PORT),
        }
        if post:
            env |= {"POST_PATH": post.path, "POST_TYPE": post.content_type, "POST_BODY": str(post.body)}
            env["POST_LOGIN"] = post.login
        command = map(
            str, (*self._generator, work, proxy.port if proxy else 0, port, clients, seconds, *(hosts or usual))
        )
        with subprocess.Popen([*command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env) as load:
            _read_line(load, work, proxy)
            yield load
        time.sleep(0.05)  # The proxy closes these connections now, rather than in the next one's time.


def take_turns(
    title: str, ways: Mapping[str, Callable[[float], Sample]], rounds: int, seconds: float
) -> dict[str, list[Sample]]:
    """Every round tries every way, each time starting with another. The first only warms them up."""
    names = list(ways)
    samples: dict[str, list[Sample]] = {name: [] for name in names}
    for number in range(rounds + 1):
        if sys.stderr.isatty():
            print(f"{title}: round {number} of {rounds}\033[K", end="\r", file=sys.stderr)
        for name in names[number % len(names) :] + names[: number % len(names)]:
            sample = ways[name](seconds if number else seconds / 2)
            samples[name] += [sample] * bool(number)
    return samples


def _read_line(generator: subprocess.Popen[str], work: str, proxy: Running | None) -> str:
    if generator.stdout and (line := generator.stdout.readline()):
        return line
    raise SystemExit(f"The load `{work}` failed with {proxy.name if proxy else NO_PROXY}.")
