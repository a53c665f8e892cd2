"""Runs the load generator, on the core that the proxies leave, and notes what each run costs."""

import json
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bench.network import INSPECTED_HOST, INSPECTED_PORT, TUNNELLED_HOSTS, TUNNELLED_PORT
from bench.programs import Process
from bench.proxies import NO_PROXY, Running

_INSPECTED = ("requests", "connections", "download")


@dataclass(frozen=True)
class Sample:
    operations: float
    seconds: float
    longest_gap: float
    """The longest time in which no operation finished."""
    proxy_cpu: float
    load_cpu: float
    """The time of the generator and of the origin."""

    @property
    def rate(self) -> float:
        return self.operations / self.seconds


class Post(NamedTuple):
    host: str
    path: str
    content_type: str
    body: Path
    login: str


class Loads:
    def __init__(self, folder: Path, origin: Process) -> None:
        self._folder, self._origin = folder, origin
        sources = Path(__file__).with_name("generator").glob("*.c")
        subprocess.run(["cc", "-O2", "-D_GNU_SOURCE", "-o", folder / "load", *sources, "-lssl", "-lcrypto"], check=True)

    def measure(
        self, work: str, clients: int, proxy: Running | None, seconds: float, post: Post | None = None
    ) -> Sample:
        """With no proxy, the generator goes straight to the origin."""
        with self.connected(work, clients, proxy, seconds, post) as generator:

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
        self, work: str, clients: int, proxy: Running | None, seconds: float = 0, post: Post | None = None
    ) -> Iterator[subprocess.Popen[str]]:
        """Hold the connections that the work keeps. Each has carried one exchange, and is idle."""
        port, hosts = (INSPECTED_PORT, [INSPECTED_HOST]) if work in _INSPECTED else (TUNNELLED_PORT, TUNNELLED_HOSTS)
        env = {"SSL_CERT_FILE": str(proxy.ca if proxy else self._folder / "origin-ca.pem")}
        if post:
            port, hosts = INSPECTED_PORT, [post.host]
            env |= {"POST_PATH": post.path, "POST_TYPE": post.content_type, "POST_BODY": str(post.body)}
            env["POST_LOGIN"] = post.login
        command = map(str, (self._folder / "load", work, proxy.port if proxy else 0, port, clients, seconds, *hosts))
        with subprocess.Popen([*command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env) as load:
            _read_line(load, work, proxy)
            yield load
        time.sleep(0.05)  # The proxy closes these connections now, rather than in the next one's time.


def _read_line(generator: subprocess.Popen[str], work: str, proxy: Running | None) -> str:
    if generator.stdout and (line := generator.stdout.readline()):
        return line
    raise SystemExit(f"The load `{work}` failed with {proxy.name if proxy else NO_PROXY}.")
