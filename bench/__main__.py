"""`make bench`. It needs root, for a network namespace and a resolver of its own. It exits 1 if a target is missed."""

import argparse
import compileall
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from bench import (
    agents,
    commands,
    content,
    history,
    network,
    packages,
    public_web,
    reloads,
    results,
    sandboxes,
    scale,
    teams,
    workspace,
)
from bench.fairness import check_same_work
from bench.loads import Loads, Post, take_turns
from bench.programs import unpack_packages
from bench.proxies import AMPLE_LOG, BASELINE, NO_PROXY, OURS, SQUID, Contender, Running
from bench.results import Race

_RACES = [
    Race("requests", 16, "Inspected requests a second", target=0.8, aim=1.2),
    Race("headers", 16, "Inspected requests with twenty headers, a second"),
    Race("http2", 16, "HTTP/2 requests a second, beside Squid's HTTP/1.1", squids_work="requests"),
    Race("plain", 16, "Plain HTTP requests a second"),
    Race("connections", 16, "New inspected connections a second", target=2.2, aim=3),
    Race("download", 4, "Inspected download, MiB a second", target=2, aim=2.5, per=2**20),
    Race("tunnels", 32, "New tunnels a second, over 200 hosts", target=1.1, aim=1.5),
    Race("bulk", 4, "Tunnelled bulk, GiB a second", target=1.15, per=2**30),
    Race("trips", 32, "Tunnelled round trips a second", target=0.8),
]
_STREAMS = Race("streams", 200, "200 streamed model answers")
_PARTS = [
    *(race.work for race in (*_RACES, _STREAMS)),
    *("content", "memory", "idle", "rules", "report", "history", "sandboxes", "own-proxy", "agent", "workspace"),
    *("teams", "reloads", "packages", "web", "commands"),
]
_PROGRAMS = ("apt-get", "cc", "dpkg", "ip", "ss", "sysctl", "taskset")


def main() -> int:
    given = _arguments()
    met = []
    for checkout in filter(None, (Path(__file__).parent.parent, given.baseline)):  # An installed package has bytecode.
        for package in ("egressgate", "netpolicy", "proxy"):
            compileall.compile_dir(checkout / package, quiet=1)
    if "report" in given.only:  # While this process is small, since a child's peak memory starts at ours.
        with tempfile.TemporaryDirectory() as folder:
            _print(scale.long_report(Path(folder)))
    if "sandboxes" in given.only:  # These come first, since the rest leaves this process on one core.
        met.append(sandboxes.measure(given.rounds, _print))
    in_a_copy = partial(workspace.measure, baseline=given.baseline)
    apart: dict[str, Callable[[Path, int], tuple[list[str], bool]]] = {
        "own-proxy": sandboxes.measure_own_proxy,
        "agent": agents.measure,
        "workspace": in_a_copy,
        "commands": commands.measure,
        "teams": teams.measure,
        "reloads": reloads.measure,
        "packages": packages.measure,
    }
    for part, measure in apart.items():
        if part in given.only:
            with tempfile.TemporaryDirectory() as folder:
                table, is_met = measure(Path(folder), given.rounds)
            _print(table)
            met.append(is_met)
    if set(given.only) - {"report", "sandboxes", *apart}:
        met.append(_measure_proxies(given))
    return 0 if all(met) else 1


def _measure_proxies(given: argparse.Namespace) -> bool:
    ours = Contender(OURS, Path(__file__).parent.parent, given.prefix)
    contenders = [ours, *([Contender(BASELINE, given.baseline)] if given.baseline else []), Contender(SQUID)]
    races = [race for race in _RACES if race.work in given.only]
    unpack_packages()
    _print([f"The bound on the audit log is raised ({AMPLE_LOG}), so that no client is slowed."])
    with ExitStack() as stack:
        network.isolate(folder := Path(stack.enter_context(tempfile.TemporaryDirectory())))
        loads = Loads(folder, stack.enter_context(network.servers(folder)))
        if races or _STREAMS.work in given.only:
            with ExitStack() as running:
                proxies = [running.enter_context(contender.running(folder)) for contender in contenders]
                tls = check_same_work(proxies, folder)
                _print([f"Each proxy enforces the rules, adds the credential, and speaks {tls}."])
                for race in races:
                    _run(race, proxies, loads, given)
                if _STREAMS.work in given.only:
                    _run(_STREAMS, proxies, loads, given, content.streamed_request(folder))
                    _print(results.delays(_STREAMS))
        if races:
            _print(results.table(races))
            _print(results.targets(races))
            if given.chart:
                given.chart.write_text(results.chart(races))
        met = [race.met for race in races]
        if "content" in given.only:
            table, is_met = content.measure(contenders, loads, folder, given.rounds, given.seconds)
            _print(table)
            met.append(is_met)
        if "web" in given.only:
            table, is_met = public_web.measure(ours, loads, folder, given.rounds, given.seconds)
            _print(table)
            met.append(is_met)
        if "memory" in given.only:
            met.append(_compare_memory(contenders, loads, folder))
        if "idle" in given.only:
            _print(scale.idle_tunnels(ours, loads, folder))
        if "rules" in given.only:
            _print(scale.many_rules(ours, loads, folder, given.rounds, given.seconds))
        if "history" in given.only:
            lines, is_met = history.measure(ours, loads, folder, given.rounds, given.seconds)
            _print(lines)
            met.append(is_met)
    return all(met)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=float, default=1, help="How long each proxy works in each round.")
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="Another checkout, to measure in the same rounds.")
    parser.add_argument("--prefix", type=shlex.split, default=[], help="What to put before this checkout's proxy.")
    parser.add_argument("--chart", type=Path, help="Where to write an SVG chart.")
    given = parser.parse_args()
    if given.rounds < 1 or given.seconds <= 0:
        parser.error("--rounds and --seconds must be more than 0")
    if given.baseline and not (given.baseline / "egressgate/__main__.py").exists():
        parser.error(f"{given.baseline} is not a checkout of egressgate")
    if os.geteuid() or not all(map(shutil.which, _PROGRAMS)):
        parser.error(f"run this as root, with these installed: {', '.join(_PROGRAMS)}")
    return given


def _run(race: Race, proxies: list[Running], loads: Loads, given: argparse.Namespace, post: Post | None = None) -> None:
    ways = {}
    for name, proxy in (*((proxy.name, proxy) for proxy in proxies), (NO_PROXY, None)):
        work = race.squids_work if name == SQUID and race.squids_work else race.work
        ways[name] = partial(loads.measure, work, race.clients, proxy, post=post)
    race.samples = take_turns(race.work, ways, given.rounds, given.seconds)


def _compare_memory(contenders: list[Contender], loads: Loads, folder: Path) -> bool:
    """Print the memory of an idle inspected connection. Return False if ours is more than the baseline's."""
    sizes = {each.name: round(scale.idle_inspected_bytes(each, loads, folder) / 1024) for each in contenders}
    met = sizes[OURS] <= sizes.get(BASELINE, sizes[OURS])
    figures = ", ".join(f"{size} KiB in {name}" for name, size in sizes.items())
    _print([f"An idle inspected connection: {figures}." + ("" if met else " **Missed**: more than the baseline.")])
    return met


def _print(lines: Iterable[str]) -> None:
    print(*lines, "", sep="\n", flush=True)


if __name__ == "__main__":
    sys.exit(main())
