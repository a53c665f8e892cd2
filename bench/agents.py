"""What `egressgate agent` adds to a program's own time, beside an empty `run` in the same repository.

The program stands for Claude Code as its installer leaves it: a link into a folder of versions. It exits at once, so
that the agent's own start, which varies by more than ours takes, does not hide the difference.
"""

import os
import resource
import secrets
import shutil
import statistics
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from bench.results import median_ratio, row
from tests.lab.engine import USER
from tests.lab.process import BIN, clean_environment
from tests.lab.unprivileged import as_user

_TARGET = 1.3
_FILES = 500
_BARE, _AGENT, _RUN = "The bare program", "`agent claude`", "`run --backend process --workspace .:rw -- true`"
_COMMANDS = {
    _BARE: ["claude"],
    _AGENT: ["egressgate", "agent", "claude"],
    _RUN: ["egressgate", "run", "--backend", "process", "--workspace", ".:rw", "--", "true"],
}


def measure(folder: Path, rounds: int) -> tuple[list[str], bool]:
    """Return a table of the times, and whether the target is met. The first round makes the policy and the copy."""
    project, environment = _set_up(folder)
    names = list(_COMMANDS)
    walls: dict[str, list[float]] = {name: [] for name in names}
    cpus: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds + 1):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            wall, cpu = _seconds(_COMMANDS[name], project, environment)
            if number:
                walls[name].append(wall)
                cpus[name].append(cpu)
    by_wall, by_cpu = _ratio(walls), _ratio(cpus)
    lines = [row("A later start", "Median", "CPU time"), "|---|--:|--:|"]
    for name in names:
        lines.append(row(name, *(f"{statistics.median(each[name]) * 1000:,.0f} ms" for each in (walls, cpus))))
    verdict = f"{by_wall:.2f} (at most {_TARGET}){', **missed**' * (by_wall > _TARGET)}"
    return [*lines, row("What `agent` adds, against `run`", verdict, f"{by_cpu:.2f}")], by_wall <= _TARGET


def _ratio(times: Mapping[str, list[float]]) -> float:
    return median_ratio([ours - bare for ours, bare in zip(times[_AGENT], times[_BARE], strict=True)], times[_RUN])


def _set_up(folder: Path) -> tuple[Path, dict[str, str]]:
    """Give an ordinary user a repository, the program, instructions and a key. Nothing here opens a connection."""
    home, project = folder / "home", folder / "project"
    version, link = home / ".local/share/claude/versions/1.0.0", home / ".local/bin/claude"
    for each in (version.parent, link.parent, home / ".claude", project):
        each.mkdir(parents=True)
    shutil.copy("/bin/true", version)
    link.symlink_to(version)
    (home / ".claude/CLAUDE.md").write_text("Write whole sentences.\n")
    for number in range(_FILES):
        (project / f"module_{number}.py").write_text(f"NUMBER = {number}\n")
    script = "git init -q; git add -A; git -c user.name=a -c user.email=a@b.example commit -qm first"
    subprocess.run(["sh", "-ec", f"{script}; chown -hR {USER}:{USER} .."], cwd=project, check=True)
    path = f"{link.parent}:{BIN}:{os.defpath}"
    return project, clean_environment(HOME=home, PATH=path, ANTHROPIC_API_KEY=secrets.token_hex(20))


def _seconds(command: Sequence[str], project: Path, environment: Mapping[str, str]) -> tuple[float, float]:
    """Return how long the command took, and the CPU time of the processes that it waited for."""
    began, used = time.perf_counter(), _childrens_cpu_time()
    done = subprocess.run(as_user(*command), cwd=project, env=environment, input=b"", capture_output=True)
    if done.returncode:
        raise SystemExit(done.stderr.decode())
    return time.perf_counter() - began, _childrens_cpu_time() - used


def _childrens_cpu_time() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
