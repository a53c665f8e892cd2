"""What a private copy of the workspace costs, beside `cp -a` and `find` on the same tree.

It uses the process back end with no network, whose own start is the quickest, so that the copy's share is plain to see.
"""

import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest import mock

from bench.results import row
from egressgate import RunningSandbox, Sandbox

_SIZES = (5_000, 40_000, 400_000)
_TRACKED, _FILES_IN_A_FOLDER = 4_000, 10
_MOST_ROUNDS, _IDLE_SECONDS = 5, 10
_TARGETS = {"first": 1.3, "later": 3.0, "exec": 3.0, "idle": 5.0}
_HERE = Path(__file__).parent.parent


def measure(folder: Path, rounds: int, baseline: Path | None) -> tuple[list[str], bool]:
    """Return a table of the costs, and whether each met its target.

    A start's ratio is of what it takes beyond the `baseline` checkout's start on the same tree. With none, that is a
    start with an empty folder, which is stricter.
    """
    headings = ("Files", "`cp -a`", "`find`", "Start before", "First start", "Later start", "`exec`", "Idle")
    lines, met = [row(*headings), "|--:" * len(headings) + "|"], True
    folder.chmod(0o755)  # The sandbox's user owns the tree.
    with mock.patch.dict(os.environ, XDG_STATE_HOME=str(folder / "state")):
        for size in _SIZES:
            tree = _make_tree(folder / "project", size)
            samples = [dict(_round(tree, baseline)) for _ in range(min(rounds, _MOST_ROUNDS))]
            took = {name: statistics.median(each[name] for each in samples) for name in samples[0]}
            gained, idle = _while_running(tree)
            ratios = {
                "first": (took["first"] - took["before"]) / took["cp"],
                "later": (took["later"] - took["before"]) / took["find"],
                "exec": gained / took["find"],
                "idle": idle,
            }
            missed = {name: " **missed**" * (ratios[name] > most) for name, most in _TARGETS.items()}
            cells = [f"{took[name]:.2f} s" for name in ("cp", "find", "before")]
            cells += [f"{took[name]:.2f} s ({ratios[name]:.2f}){missed[name]}" for name in ("first", "later")]
            cells += [f"+{gained * 1000:.1f} ms ({ratios['exec']:.2f}){missed['exec']}", f"{idle:.1f}%{missed['idle']}"]
            lines.append(row(f"{size:,}", *cells))
            met &= not any(missed.values())
            for name in ("project", "state"):
                shutil.rmtree(folder / name)
    return lines, met


def _make_tree(top: Path, size: int) -> Path:
    """Make a repository in which some thousands of files are tracked, and the rest are installed packages."""
    chance = random.Random(size)
    for number in range(size):
        leaf = number // _FILES_IN_A_FOLDER
        place = top / ("src" if number < _TRACKED else "packages") / f"p{leaf // 400}/m{leaf // 20 % 20}/d{leaf % 20}"
        place.mkdir(parents=True, exist_ok=True)
        (place / f"f{number}.py").write_bytes(chance.randbytes(int(chance.lognormvariate(8, 1.3))))
    (top / ".gitignore").write_text("/packages\n")
    script = "git init -q; git add -A; git -c user.name=a -c user.email=a@b.example commit -qm first; git gc -q"
    subprocess.run(["sh", "-ec", script], cwd=top, check=True)
    subprocess.run(["chown", "-R", "65532:65532", top], check=True)
    return top


def _round(tree: Path, baseline: Path | None) -> Iterator[tuple[str, float]]:
    """Time each way once. Both copies are made before either is removed, so that they meet the same disk."""
    (empty := tree.with_name("empty")).mkdir(exist_ok=True)
    copy, copies = tree.with_name("copy"), tree.with_name("state") / "egressgate/workspaces"
    shutil.rmtree(copies, ignore_errors=True)
    _start(empty, _HERE)
    yield "before", _seconds(partial(_start, tree, baseline) if baseline else partial(_start, empty, _HERE))
    yield "cp", _seconds(partial(subprocess.run, ["cp", "-a", "--reflink=auto", tree, copy], check=True))
    yield "first", _seconds(partial(_start, tree, _HERE))
    shutil.rmtree(copy)
    find = partial(subprocess.run, ["find", tree, "-printf", "%C@\\n"], stdout=subprocess.DEVNULL, check=True)
    yield "find", _seconds(find)
    yield "later", _seconds(partial(_start, tree, _HERE))


def _start(tree: Path, checkout: Path) -> None:
    command = [sys.executable, "-P", "-m", "egressgate", "run", "--backend=process", "--network=none"]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    done = subprocess.run([*command, "--workspace=.:rw", "true"], cwd=tree, env=environment, capture_output=True)
    if done.returncode:
        raise SystemExit(done.stderr.decode())


def _while_running(tree: Path) -> tuple[float, float]:
    """Return the seconds that an empty `exec` gains, and the percentage of a core that an idle sandbox takes."""

    def median_exec(box: RunningSandbox) -> float:
        return statistics.median(_seconds(partial(box.exec, ["true"]), settle=False) for _ in range(21))

    settings = partial(Sandbox, backend="process", network="none", state_dir=tree.with_name("no-proxy"))
    with settings().start() as plain, settings(workspace=tree, workspace_mode="rw").start() as box:
        gained = median_exec(box) - median_exec(plain)
        began = sum(os.times()[:4])
        time.sleep(_IDLE_SECONDS)
        return max(gained, 0), 100 * (sum(os.times()[:4]) - began) / _IDLE_SECONDS


def _seconds(work: Callable[[], object], *, settle: bool = True) -> float:
    if settle:  # What an earlier step left for the disk must not be charged to this one.
        os.sync()
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
