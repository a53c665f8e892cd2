"""How long a sandbox takes to start and to run a command, beside Docker's own commands on the same image.

It uses the tests' Docker engine, which has no way out, and their image, which is made of this machine's files.
`measure_own_proxy` needs no Docker. It times a sandbox that must start its proxy, beside one that finds it running.
"""

import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from bench.results import median_ratio, row
from egressgate import RunningSandbox, Sandbox, SandboxResult
from tests.lab import image
from tests.lab.engine import Engine
from tests.lab.namespaces import Namespace
from tests.lab.process import BIN, policy_text
from tests.lab.stack import Project
from tests.lab.unprivileged import as_user
from tests.lab.waiting import eventually

_CROWD = 50
_DOCKER_RUN, _DOCKER_EXEC = "`docker run --rm`", "`docker exec`"
_RUN, _EXEC, _SANDBOX_EXEC = "`egressgate run`", "`exec` from Python", "`egressgate sandbox exec`"
_TARGETS = {_RUN: 2, _EXEC: 1.5, _SANDBOX_EXEC: 1.5}
"""How many times as long as Docker's own command each may take."""
_FOUND, _STARTED = "With a running proxy", "With none"
_OWN_PROXY_TARGET = 2

type Ways = Mapping[str, Callable[[], object]]


def measure(rounds: int, report: Callable[[list[str]], None]) -> bool:
    """Report the times, and return whether they meet their targets."""
    with _engine() as engine, ExitStack() as stack:
        stacked, served, idle = (_project(engine, name) for name in ("stacked", "served", "idle"))
        stacked.ok("up")
        stack.enter_context(_serving(served))
        in_docker, in_process = _sandbox(stacked, image.BASE), _sandbox(served, backend="process")
        run, process_run = ("run", "--", "true"), ("run", "--backend=process", "--", "true")
        starts: Ways = {
            _DOCKER_RUN: partial(_docker, stacked, "run", "--rm", image.BASE, "true"),
            _RUN: partial(stacked.ok, *run),
            "`Sandbox.run` from Python": lambda: _succeeded(in_docker.run(["true"])),
            "`egressgate run`, process back end, with a running proxy": partial(_unprivileged, served, *process_run),
            "`egressgate run`, process back end, with none": partial(_unprivileged, idle, *process_run),
        }
        times = [_times(starts, rounds)]
        with in_docker.start() as container, in_process.start() as process:
            plain = _docker(stacked, "run", "--detach", "--init", image.BASE, "sleep", "1000")
            name = stacked.ok("sandbox", "start").strip()
            commands: Ways = {
                _DOCKER_EXEC: partial(_docker, stacked, "exec", plain, "true"),
                _EXEC: lambda: _succeeded(container.exec(["true"])),
                _SANDBOX_EXEC: partial(stacked.ok, "sandbox", "exec", name, "--", "true"),
                "`exec` from Python, process back end": lambda: _succeeded(process.exec(["true"])),
            }
            try:
                times.append(_times(commands, rounds))
            finally:
                stacked.ok("sandbox", "stop", name)
        ratios = {way: median_ratio(each[way], next(iter(each.values()))) for each in times for way in each}
        report(list(_table({way: samples for each in times for way, samples in each.items()}, ratios)))
        report([_crowd(in_docker), _crowd(in_process)])
    return all(ratios[way] <= most for way, most in _TARGETS.items())


def measure_own_proxy(folder: Path, rounds: int) -> tuple[list[str], bool]:
    """Return the table, and whether the target is met. Both commands run in a namespace with only loopback."""
    folder.chmod(0o755)
    (folder / "home").mkdir()
    (folder / "home").chmod(0o777)
    with closing(Namespace()) as host:
        place = SimpleNamespace(folder=folder, host=host, url="")
        served, idle = _project(place, "served"), _project(place, "idle")
        with host.entered(), _serving(served):
            run = ("run", "--backend=process", "--", "true")
            ways = {_FOUND: partial(_unprivileged, served, *run), _STARTED: partial(_unprivileged, idle, *run)}
            times = _times(ways, rounds)
    ratio = median_ratio(times[_STARTED], times[_FOUND])
    is_met = ratio <= _OWN_PROXY_TARGET
    return [
        row("`egressgate run --backend process -- true`", "Median", "Range", "Ratio", "At most"),
        "|---|--:|--:|--:|--:|",
        row(_FOUND, *_spread(times[_FOUND]), "", ""),
        row(_STARTED, *_spread(times[_STARTED]), f"{ratio:.2f}", f"{_OWN_PROXY_TARGET}{', **missed**' * (not is_met)}"),
    ], is_met


def _times(ways: Ways, rounds: int) -> dict[str, list[float]]:
    """Every round tries every way, each time starting with another. The first only warms them up."""
    names = list(ways)
    times: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds + 1):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            began = time.perf_counter()
            ways[name]()
            times[name] += [time.perf_counter() - began] * bool(number)
    return times


def _table(times: Mapping[str, list[float]], ratios: Mapping[str, float]) -> Iterator[str]:
    yield row("An empty command", "Median", "Range", "Against Docker's", "At most")
    yield "|---|--:|--:|--:|--:|"
    for way, samples in times.items():
        ratio = "" if way in (_DOCKER_RUN, _DOCKER_EXEC) else f"{ratios[way]:.2f}"
        target = f"{_TARGETS[way]}{', **missed**' * (ratios[way] > _TARGETS[way])}" if way in _TARGETS else ""
        yield row(way, *_spread(samples), ratio, target)


def _spread(samples: list[float]) -> tuple[str, str]:
    middle, least, most = (f"{pick(samples) * 1000:,.0f}" for pick in (statistics.median, min, max))
    return f"{middle} ms", f"{least} to {most}"


def _crowd(sandbox: Sandbox) -> str:
    """Have many sandboxes run at once. Each asks for a host of its own, and must be told of that refusal alone."""

    def refused(box: RunningSandbox, host: str) -> list[str]:
        return [refusal.host for refusal in box.exec(["curl", "--silent", f"https://{host}/"]).refused]

    hosts, began = [f"host-{number}.test" for number in range(_CROWD)], time.perf_counter()
    with ThreadPoolExecutor(_CROWD) as pool:
        boxes = list(pool.map(lambda _: sandbox.start(), hosts))
        started = time.perf_counter()
        try:
            refusals = list(pool.map(refused, boxes, hosts))
            asked = time.perf_counter()
        finally:
            list(pool.map(RunningSandbox.stop, boxes))
    if refusals != [[host] for host in hosts] or len({box.agent for box in boxes}) != _CROWD:
        raise SystemExit(f"The sandboxes did not each get their own identity and refusal: {refusals}")
    return (
        f"{_CROWD} sandboxes at once, {sandbox.backend} back end: started in {started - began:.1f} s, each told of its "
        f"own refusal in {asked - started:.1f} s, and stopped in {time.perf_counter() - asked:.1f} s."
    )


@contextmanager
def _engine() -> Iterator[Any]:
    """Start the engine, and work on its "host" until the block ends."""
    with tempfile.TemporaryDirectory(prefix="egressgate-") as name:
        (folder := Path(name)).chmod(0o755)
        (folder / "home").mkdir()
        (folder / "home").chmod(0o777)
        engine = Engine(folder).start()
        try:
            image.import_base(engine.client, folder)
            with engine.host.entered(), mock.patch.dict(os.environ, DOCKER_HOST=engine.url):
                yield engine
        finally:
            for container in engine.client.containers.list(all=True):
                container.remove(force=True)
            engine.stop()


def _project(engine: Any, name: str) -> Any:
    project = Project(engine, name)
    (project.folder / "egress.yaml").write_text(policy_text())
    return project


def _sandbox(project: Any, *image: str, backend: str = "docker") -> Sandbox:
    folder = project.folder
    return Sandbox(*image, backend=backend, policy=folder / "egress.yaml", state_dir=folder / ".egressgate")


@contextmanager
def _serving(project: Any) -> Iterator[None]:
    command = project.command(BIN / "egressgate", "serve", "--listen=127.0.0.1:0", "--admin=127.0.0.1:0")
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, cwd=project.folder, env=project.environment, stdout=quiet, stderr=quiet) as proxy:
        try:
            eventually((project.folder / ".egressgate/proxy.json").exists, 60)
            yield
        finally:
            proxy.terminate()


def _docker(project: Any, *words: str) -> str:
    result = project.run("docker", *words)
    _succeeded(result)
    return str(result.stdout.strip())


def _unprivileged(project: Any, *words: str) -> None:
    _succeeded(project.run(*as_user(BIN / "egressgate", *words), root=True))


def _succeeded(result: SandboxResult | subprocess.CompletedProcess[str]) -> None:
    if result.exit_code if isinstance(result, SandboxResult) else result.returncode:
        raise SystemExit(f"An empty command failed: {result}")
