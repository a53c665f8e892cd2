"""What a `packages` rule costs, beside a rule that only inspects the same registry.

The registries are the tests' own, on loopback. Their documents are as uneven as real ones: most packages have 20
releases, every tenth has 200, and every hundredth has 2,000.
"""

import json
import os
import random
import resource
import ssl
import statistics
import subprocess
import sysconfig
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache
from http import HTTPStatus
from http.client import HTTPSConnection
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

from bench.programs import Process
from bench.results import median_ratio, row
from tests.lab import advisories
from tests.lab.dns import Dns
from tests.lab.namespaces import Namespace
from tests.lab.package_managers import NpmClient, Uv
from tests.lab.process import Proxy, policy_text
from tests.lab.registries import FILES, HOUR, INDEX, Npm, PyPI

_MOST_ROUNDS = 5
_KNOWN_TARGET, _COLD_TARGET = 1.2, 2
_DOCUMENT_SIZE, _WAITING = 50 * 10**6, 8
_ADVISORIES, _REQUESTS = 300_000, 1000
_LONGEST_PAUSE = 0.1
"""The seconds that another client's request may take before it counts as stalled."""
_ONCE = _WAITING / 2
"""Eight parses would take eight times the CPU of one. With one parse, each client's answer is still made and sent."""
_NOISE = 1.1
_MAX_HELD = 512 * 2**20
_MANIFEST_SIZE, _FILE_SIZE, _FILES = 1200, 2000, 10

type Timing = tuple[float, float]
"""Seconds on the clock, and of CPU time."""


class Result(NamedTuple):
    work: str
    plain: str
    ruled: str
    value: float
    limit: float
    shown: str = "{:.2f} times"
    aside: str = ""

    @property
    def met(self) -> bool:
        return self.value <= self.limit

    def __str__(self) -> str:
        limit = self.shown.format(self.limit) + ", **missed**" * (not self.met)
        return row(self.work, self.plain, self.ruled, self.shown.format(self.value) + self.aside, limit)


def measure(folder: Path, rounds: int) -> tuple[list[str], bool]:
    """Return a table, and whether every limit is kept."""
    rounds = min(rounds, _MOST_ROUNDS)
    with closing(Namespace()) as namespace, namespace.entered(), closing(Dns()) as dns:
        lab = Lab(folder, dns.address)
        results = [
            *_installs(lab, "`npm ci` of 1,000 packages", NpmClient, 1000, rounds),
            *_installs(lab, "`uv sync` of 200 packages", Uv, 200, rounds),
            *_large_document(lab, rounds),
            *_many_advisories(lab, rounds),
        ]
    heading = row("Work", "Inspected", "With the rule", "Result", "At most")
    return [heading, "|---|" + "--:|" * 4, *map(str, results)], all(result.met for result in results)


class Lab(NamedTuple):
    folder: Path
    resolver: str

    def new_folder(self) -> Path:
        return Path(mkdtemp(dir=self.folder))

    @contextmanager
    def proxy(self, rule: dict[str, Any]) -> Iterator[Any]:
        """Run a new proxy, which knows no dates."""
        proxy = Proxy(self.new_folder(), resolver=self.resolver, hosts_file=os.devnull, audit_keep=1000)
        proxy.policy.write_text(policy_text([rule]))
        try:
            yield proxy.start()
        finally:
            proxy.stop()


def _installs(lab: Lab, title: str, manager: Any, count: int, rounds: int) -> Iterator[Result]:
    """Time an install from a lock file, into an empty folder and with an empty cache.

    Each proxy serves two. Its first is compared with the other proxy's first, and its second with the other's second.
    """
    with closing(PyPI(files_host=FILES) if manager is Uv else Npm()) as registry:
        names = [f"package-{number}" for number in range(count)]
        for number, name in enumerate(names):
            _publish(registry, name, 2000 if number % 100 == 0 else 200 if number % 10 == 0 else 20)
        client = manager(lab.new_folder(), registry, {"npm_config_audit": "false"})
        client.require_each(dict.fromkeys(names, "*"))

        def through(proxy: Any) -> None:
            client.environment |= json.loads(proxy.cli("env", "--json").stdout)

        def install(proxy: Any) -> Timing:
            client.clean(keep_lock=True)
            client.empty_cache()
            registry.forget()
            started, cpu = time.perf_counter(), _cpu_seconds(proxy)
            client.sync().worked()
            seconds = time.perf_counter() - started, _cpu_seconds(proxy) - cpu
            if len(client.installed()) != count:
                raise SystemExit(f"{title} did not install them all.")
            return seconds

        plain, ruled = list[list[Timing]](), list[list[Timing]]()
        ways = [(registry.plain_rule(), plain), (registry.rule(min_age="3d"), ruled)]
        with lab.proxy(registry.rule(min_age="3d")) as proxy:  # The registry writes its documents now, untimed.
            through(proxy)
            client.lock().worked()
        for number in range(rounds):
            for rule, times in ways[:: -1 if number % 2 else 1]:
                with lab.proxy(rule) as proxy:
                    through(proxy)
                    times.append([install(proxy), install(proxy)])
    for run, words, limit in ((1, "their dates known", _KNOWN_TARGET), (0, "from cold", _COLD_TARGET)):
        walls, cpus = ([[each[run][kind] for each in times] for times in (ruled, plain)] for kind in (0, 1))
        with_rule, without = (f"{statistics.median(each):.2f} s" for each in walls)
        aside = f" ({median_ratio(*cpus):.2f} by CPU time)"
        yield Result(f"{title}, {words}", without, with_rule, median_ratio(*walls), limit, aside=aside)


def _cpu_seconds(proxy: Any) -> float:
    """Return the time of the proxy, of the registry, which is in this process, and of the clients that have ended."""
    clients = resource.getrusage(resource.RUSAGE_CHILDREN)
    return Process(proxy.process.pid).cpu_seconds() + time.process_time() + clients.ru_utime + clients.ru_stime


def _publish(registry: Any, name: str, releases: int) -> Any:
    """Publish a package whose newest release is too new, and return the one before. The rest are only in the index."""
    chance = random.Random(name)
    contents = {f"{name.replace('-', '_')}_data/{number}.txt": _text(chance, _FILE_SIZE) for number in range(_FILES)}
    wanted = registry.add(name, "2.0.0", contents=contents)
    for number in range(releases - 2):
        version = f"1.{number}.0"
        path, url = (each.replace("2.0.0", version) for each in (wanted.path, wanted.url))
        extra = {"scripts": {"about": _text(chance, _MANIFEST_SIZE)}} if registry.ecosystem == "npm" else {}
        release = replace(wanted, version=version, path=path, url=url, data=url.encode(), extra=extra)
        registry.packages[name].insert(-1, release)
    registry.add(name, "2.1.0", HOUR)
    return wanted


@cache
def _source_code() -> str:
    return "".join(path.read_text("latin-1") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))


def _text(chance: random.Random, size: int) -> str:
    start = chance.randrange(len(_source_code()) - size)
    return _source_code()[start : start + size]


class Reading(NamedTuple):
    cpu: float
    pause: float
    growth: int
    fetches: int


def _large_document(lab: Lab, rounds: int) -> Iterator[Result]:
    with closing(Npm()) as registry:
        _publish(registry, "large", _DOCUMENT_SIZE // (_MANIFEST_SIZE + 400))
        small = registry.add("small", "1.0.0")
        document = registry.read(INDEX, "/large", "*/*")
        title = f"A document of {len(document.body) / 10**6:.0f} MB for {_WAITING} clients"
        ruled = registry.rule(min_age="3d")

        def read(rule: dict[str, Any], clients: int) -> Reading:
            with lab.proxy(rule) as proxy, _asking(proxy, small) as ask:
                process, saved = Process(proxy.process.pid), proxy.folder / "saved"
                registry.forget()
                memory, cpu = process.resident_bytes(), process.cpu_seconds()
                with ThreadPoolExecutor(clients) as pool:
                    url = f"{registry.url}/large"
                    running = [pool.submit(_fetch, proxy, url, number, saved) for number in range(clients)]
                    pause = _longest_request(ask, lambda: all(each.done() for each in running))
                    for each in running:
                        each.result()
                if (b'"2.1.0":{' in saved.read_bytes()) == (rule is ruled):
                    raise SystemExit("The large document was not filtered by the rule alone.")
                fetches = len(registry.asked_about("large"))
                return Reading(process.cpu_seconds() - cpu, pause, proxy.peak_memory() - memory, fetches)

        for rule in (registry.plain_rule(), ruled):  # The registry writes and compresses its documents now, untimed.
            read(rule, 1)
        ways = [(registry.plain_rule(), _WAITING), (ruled, 1), (ruled, _WAITING)]
        taken = [[read(*way) for way in ways] for _ in range(rounds)]
    plain, one, all_ = (Reading(*map(statistics.median, zip(*each, strict=True))) for each in zip(*taken, strict=True))
    yield _pause(f"{title}: the longest request of another client", plain.pause, all_.pause)
    sizes = (f"{each.growth / 2**20:.0f} MiB" for each in (plain, all_))
    yield Result("The same: added memory, against `--max-held`", next(sizes), next(sizes), all_.growth / _MAX_HELD, 1)
    cpus = f"{plain.cpu:.2f} s", f"{all_.cpu:.2f} s"
    yield Result("The same: the proxy's CPU time, against that for one client", *cpus, all_.cpu / one.cpu, _ONCE)
    counts = f"{plain.fetches:.0f}", f"{all_.fetches:.0f}"
    yield Result("The same: fetches from the registry", *counts, all_.fetches, 1, "{:.0f}")


def _fetch(proxy: Any, url: str, number: int, saved: Path) -> None:
    """Each two clients share an address, as in one sandbox. Only the first keeps what it gets."""
    output = ["--header", "Accept-Encoding: gzip", "-o", os.devnull] if number else ["--compressed", "-o", str(saved)]
    way = ["--interface", f"127.0.1.{1 + number // 2}", "--proxy", proxy.url, "--cacert", proxy.ca]
    subprocess.run(["nice", "curl", "-sSf", *way, *output, url], check=True)


def _many_advisories(lab: Lab, rounds: int) -> Iterator[Result]:
    """Both rules here are `packages` rules, and they differ only in the list."""
    archive, downloaded = lab.folder / "advisories.zip", lab.folder / "downloaded.zip"
    archive.write_bytes(advisories.zipped(advisories.many(1)))
    downloaded.write_bytes(advisories.zipped(advisories.many(_ADVISORIES)))
    with closing(Npm()) as registry:
        harmless, listed = (registry.add("decoy-1", version) for version in ("2.0.0", "1.1.0"))
        with (
            lab.proxy(registry.rule()) as bare,
            lab.proxy(registry.rule(advisories=[str(archive)])) as listing,
            _asking(bare, harmless) as ask_bare,
            _asking(listing, harmless) as ask_listing,
        ):
            end = time.monotonic() + 2
            usual_pause = _longest_request(ask_bare, lambda: time.monotonic() > end)
            started = time.monotonic()
            downloaded.replace(archive)
            pause = _longest_request(ask_listing, lambda: b"MAL-2027-1" in (ask_listing(listed) or b""))
            seconds = time.monotonic() - started
            costs = [[_cpu_for_each(bare, ask_bare), _cpu_for_each(listing, ask_listing)] for _ in range(rounds * 3)]
    without, with_ = map(list, zip(*costs, strict=True))
    figures = (f"{statistics.median(each) * 1e6:.0f} µs" for each in (without, with_))
    title = f"{_ADVISORIES:,} advisories, beside none"
    yield Result(
        f"{title}: CPU time for a download", next(figures), next(figures), median_ratio(with_, without), _NOISE
    )
    yield _pause(f"The same: the longest request in the {seconds:.0f} s that they take to load", usual_pause, pause)


def _pause(work: str, plain: float, ruled: float) -> Result:
    figures = f"{plain * 1e3:.0f} ms", f"{ruled * 1e3:.0f} ms"
    return Result(work, *figures, ruled * 1e3, _LONGEST_PAUSE * 1e3, "{:.0f} ms")


@contextmanager
def _asking(proxy: Any, usual: Any) -> Iterator[Callable[..., bytes | None]]:
    """Give a function that downloads a file over one connection. It returns the text of the refusal, if any."""
    trust = ssl.create_default_context(cafile=proxy.ca)
    with closing(HTTPSConnection("127.0.0.1", proxy.port, timeout=120, context=trust)) as connection:
        connection.set_tunnel(usual.url.split("/")[2])

        def ask(file: Any = usual) -> bytes | None:
            connection.request("GET", file.path)
            response = connection.getresponse()
            body = response.read()
            return None if response.status == HTTPStatus.OK else body

        if refusal := ask():
            raise SystemExit(refusal.decode())
        yield ask


def _longest_request(ask: Callable[[], object], is_over: Callable[[], bool]) -> float:
    """Make a request every 10 ms until something is over, for two minutes at most."""
    longest, deadline = 0.0, time.monotonic() + 120
    while (started := time.monotonic()) < deadline:
        ask()
        has_ended = is_over()
        longest = max(longest, time.monotonic() - started)
        if has_ended:
            return longest
        time.sleep(0.01)
    raise SystemExit("The proxy did not finish in two minutes.")


def _cpu_for_each(proxy: Any, ask: Callable[[], bytes | None]) -> float:
    process = Process(proxy.process.pid)
    before = process.cpu_seconds()
    if any(ask() for _ in range(_REQUESTS)):
        raise SystemExit("A harmless download was refused.")
    return (process.cpu_seconds() - before) / _REQUESTS
