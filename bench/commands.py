"""How long each everyday command, Python call and console page takes, on a usual project and on one ten times as large.

The peer is the same Python, started to do nothing.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import egressgate
from bench.results import row
from tests.lab import fleet
from tests.lab.process import BIN, Proxy, policy_text
from tests.lab.waiting import eventually

_RULES, _RECORDS, _FILES = 200, 50_000, 200
_SCALES = (1, 10)
_MOST_ROUNDS = 3
_BARE = "`python -c pass`"
_COMMANDS = (
    "--help",
    "check",
    "explain host-7.example",
    "diff egress.yaml egress.yaml",
    "changes list",
    "changes show",
    "audit tail",
    "audit tail --host absent.example",
    "audit verify",
    "audit report",
    "audit export",
    "learn",
)
_ROUTES = ("activity", "traffic", "refused", "rules", "records?since=1d&folded=true", "records/summary?since=1d")


def measure(folder: Path, rounds: int) -> tuple[list[str], bool]:
    times: dict[str, list[float]] = {}
    for scale in _SCALES:
        with ExitStack() as stack:
            for name, work in _ways(folder / str(scale), scale, stack):
                median = statistics.median(_seconds(work) for _ in range(min(rounds, _MOST_ROUNDS)))
                times.setdefault(name, []).append(median)
    rows = [row(name, *(f"{each * 1000:,.0f} ms" for each in both)) for name, both in times.items()]
    return [row("Work", "Usual", "Ten times as large"), "|---|--:|--:|", *rows], True


def _ways(folder: Path, scale: int, stack: ExitStack) -> Iterator[tuple[str, Callable[[], object]]]:
    (project := folder / "project").mkdir(parents=True)
    (state := project / ".egressgate").mkdir(0o700)
    stack.enter_context(mock.patch.dict(os.environ, XDG_STATE_HOME=str(folder / "state-home")))
    rules = [{"host": f"host-{n}.example", "requests": ["GET /**"], "purpose": "work"} for n in range(_RULES * scale)]
    (policy := project / "egress.yaml").write_text(policy_text(rules))
    fleet.write(state / "audit.jsonl", fleet.records(_RECORDS * scale, time.time() - 80_000, time.time()))

    def command(*words: str | Path) -> None:
        subprocess.run([BIN / "egressgate", *words], cwd=project, stdout=subprocess.DEVNULL, check=True)

    command("trust", "--yes")
    script = f"for n in $(seq {_FILES * scale}); do seq 50 > file-$n; done"
    command("run", "--backend=process", "--network=none", "--workspace=.:review", "--", "sh", "-c", script)
    yield _BARE, partial(subprocess.run, [sys.executable, "-c", "pass"], check=True)
    yield from ((f"`{words}`", partial(command, *words.split())) for words in _COMMANDS)
    yield "`allow HOST`", lambda: command("allow", f"new-{time.time_ns()}.example", "--purpose=work")
    yield "`import egressgate`", partial(subprocess.run, [sys.executable, "-c", "import egressgate"], check=True)
    yield "`load_policy`", partial(egressgate.load_policy, policy)
    loaded = egressgate.load_policy(policy)
    yield "`explain`, 1,000 times", lambda: [egressgate.explain(loaded, f"host-{n}.example") for n in range(1000)]
    yield "`Changes.diff`", lambda: egressgate.Changes.list(project)[0].diff()

    proxy = Proxy(folder, policy=policy, audit_log=state / "audit.jsonl", hosts_file=os.devnull)
    stack.callback(proxy.stop)
    proxy.start()
    eventually(lambda: proxy.admin("/api/v1/records/summary", proxy.token).json()["covers"]["complete"], 300)
    for route in _ROUTES:
        ask = partial(proxy.admin, f"/api/v1/{route}", proxy.token)
        yield f"The console's `{route.partition('?')[0]}`", partial(lambda ask: ask().raise_for_status(), ask)


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
