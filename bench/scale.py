"""What size costs egressgate: many idle connections, many rules, and a long log."""

import os
import resource
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Iterator
from pathlib import Path

from bench.loads import Loads, Sample
from bench.network import TUNNELLED_HOSTS
from bench.proxies import OURS, Contender, write_policy
from egressgate import load_policy
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.proxy.audit.log import AuditLog
from egressgate.proxy.policy.destination import Destination

_RULES, _RECORDS, _INSPECTED = 100_000, 1_000_000, 300
_TUNNELS = min(10_000, resource.getrlimit(resource.RLIMIT_NOFILE)[1] // 2 - 50)


def idle_inspected_bytes(contender: Contender, loads: Loads, folder: Path) -> float:
    """Return the memory of one idle inspected connection. The proxy is a new one, with no freed memory to use again."""
    with contender.running(folder) as proxy, loads.connected("requests", 20, proxy):  # These pay what is paid once.
        before = proxy.process.resident_bytes()
        with loads.connected("requests", _INSPECTED, proxy):
            return (proxy.process.resident_bytes() - before) / _INSPECTED


def idle_tunnels(ours: Contender, loads: Loads, folder: Path) -> Iterator[str]:
    with ours.running(folder) as proxy:
        process = proxy.process
        memory, descriptors = process.resident_bytes(), process.descriptors()
        with loads.connected("trips", _TUNNELS, proxy):
            each, cpu = (process.descriptors() - descriptors) / _TUNNELS, process.cpu_seconds()
            time.sleep(5)
            yield (
                f"{_TUNNELS:,} idle tunnels: {process.resident_bytes() / 2**20:.0f} MiB, from {memory / 2**20:.0f} "
                f"with none; {each:.2f} descriptors each; {(process.cpu_seconds() - cpu) / 5:.1%} of a core."
            )


def many_rules(ours: Contender, loads: Loads, folder: Path, rounds: int, seconds: float) -> Iterator[str]:
    few, many = _decision_times(folder, rounds)
    yield f"One decision: {few * 1e6:.2f} µs with 10 rules, {many * 1e6:.2f} µs with {_RULES:,} ({many / few:.2f} x)."
    write_policy(large := folder / "large.yaml", _RULES)
    with ours.running(folder) as proxy:

        def rate() -> float:
            return statistics.median(loads.measure("tunnels", 32, proxy, seconds).rate for _ in range(rounds))

        before, started, during = rate(), time.monotonic(), list[Sample]()
        large.replace(folder / OURS / "egress.yaml")
        while _rules_in_force(folder / OURS) < _RULES and len(during) < 120:
            during.append(loads.measure("tunnels", 32, proxy, 1))
        yield (
            f"Reloading to {_RULES:,} rules under full load took {time.monotonic() - started:.0f} s. New tunnels a "
            f"second: {before:,.0f} before, {statistics.median(each.rate for each in during):,.0f} meanwhile and "
            f"{rate():,.0f} after. None failed, and the longest pause was "
            f"{max(each.longest_gap for each in during) * 1000:.0f} ms."
        )


def long_report(folder: Path) -> Iterator[str]:
    """A quarter of the records refuse a name that is never seen again, which is the worst case for memory."""
    log = AuditLog(folder / "long.jsonl", instance="bench", max_size=100 * 2**20, keep=10)
    for number in range(_RECORDS // 4):
        who = {"id": f"0-{number}", "client": "10.213.0.9", "agent": f"ci-{number % 50}", "principal": "someone"}
        where = {"rule": "*.other.test:443", "host": f"host-{number % 2000}.other.test", "port": 443}
        for _ in range(2):
            log.append("decision", {"verdict": "allow", "reason": "allowed", **where, **who})
        log.append("close", {"reason": "done", **where, **who, "bytes_up": number, "bytes_down": 9, "seconds": 1})
        log.append("decision", {"verdict": "deny", "reason": "default_deny", "host": f"{number}.test", **who})
    log.close()
    started, command = time.monotonic(), [sys.executable, "-m", "egressgate", "audit", "report", str(log.path)]
    child = subprocess.Popen([*command, "--by=agent", "--by=day"], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit("audit report failed")
    yield f"audit report, {_RECORDS:,} records: {time.monotonic() - started:.1f} s, {usage.ru_maxrss / 1024:.0f} MiB."


def _decision_times(folder: Path, rounds: int) -> list[float]:
    """Time the policy's decision on an allowed name and on an unlisted one, with few rules and with many."""
    timers, places = [], [Destination(TUNNELLED_HOSTS[0], 443), Destination("a.b.unlisted.test", 443)]
    for rules in (10, _RULES):
        write_policy(folder / "timed.yaml", rules)
        decide = load_policy(folder / "timed.yaml").decide
        timers.append(timeit.Timer(lambda decide=decide: [decide(place, 0) for place in places]))  # type: ignore[misc]
    taken = [[timer.timeit(20_000) / 20_000 / len(places) for timer in timers] for _ in range(rounds)]
    return [statistics.median(times) for times in zip(*taken, strict=True)]


def _rules_in_force(folder: Path) -> int:
    return int(Deployment.find(state_dir=str(folder)).admin.get("policy")["allows"])
