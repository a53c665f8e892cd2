"""Fuzz each target for a while, in a process of its own. An input that fails is saved among the findings."""

import argparse
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.fuzz.targets import TARGETS

_GRACE = 120
_IN_MEMORY = Path("/dev/shm")
"""Some targets write a file for each input."""


def fuzz(name, seconds):
    """Fuzz one target, and return whether it passed."""
    try:
        with TemporaryDirectory(dir=_IN_MEMORY if _IN_MEMORY.is_dir() else None) as scratch:
            command = [sys.executable, "-m", "tests.fuzz.worker", name, str(seconds), scratch]
            result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=seconds + _GRACE)
    except subprocess.TimeoutExpired:
        print(f"{name:<14} FAILED: it did not stop", flush=True)
        return False
    if done := not result.returncode and re.search(r"#(\d+)\s+DONE\s+cov: (\d+)", result.stderr):
        print(f"{name:<14} {int(done[1]):>10,} inputs {int(done[2]):>6,} edges", flush=True)
    else:
        chatter = re.compile(r"^(#\d+|INFO:|WARNING:).*\n", re.MULTILINE)
        print(f"{name:<14} FAILED\n{chatter.sub('', result.stdout + result.stderr)}", flush=True)
    return bool(done)


def positive(text):
    if int(text) < 1:  # To libFuzzer, no time at all means for ever.
        raise ValueError(text)
    return int(text)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"default: all of {', '.join(TARGETS)}")
    parser.add_argument("--seconds", type=positive, default=15, help="for each target (default: 15)")
    parser.add_argument("--jobs", type=positive, default=1, help="targets at a time (default: 1)")
    options = parser.parse_args()
    if unknown := [name for name in options.targets if name not in TARGETS]:
        parser.error(f"there is no target {unknown[0]}. The targets are: {', '.join(TARGETS)}")
    with ThreadPoolExecutor(options.jobs) as pool:
        held = list(pool.map(lambda name: fuzz(name, options.seconds), options.targets or TARGETS))
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
