"""How long a top-level deny takes to come into force, while one team saves a huge file."""

import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_RULES, _MOST_ROUNDS, _TARGET, _TIMEOUT = 200_000, 3, 1.5, 120
_PLAIN = "allow:\n" + "".join(f"  - host{number}.example\n" for number in range(_RULES))
_CONDITIONAL = "allow:\n" + "".join(
    f"  - {{host: h{number}.example, credential: {{secret: hub}}, expires: 2100-01-01}}\n" for number in range(_RULES)
)
_TESTS = "tests:\n" + "".join(f"  - deny: host{number}.example:443\n" for number in range(_RULES))
_CASES = [
    ("The team has no rules", "allow: []\n", None),
    ("200,000 rules are in force", _PLAIN, None),
    ("They are saved at the same moment", _PLAIN, 0.0),
    ("They were saved 1 s before", _PLAIN, 1.0),
    ("They were saved 3 s before", _PLAIN, 3.0),
    ("Each has a credential and an expiry, and they were saved 3 s before", _CONDITIONAL, 3.0),
    ("200,000 tests are in force", _TESTS, None),
]
"""A title, the team's file, and how long before the deny it is saved again, if it is."""


def measure(folder: Path, rounds: int, checkout: Path = Path(__file__).parent.parent) -> tuple[list[str], bool]:
    """Return a table of the times, and whether each met the target."""
    lines, met = ["| The team's file | Median seconds | Most |", "|---|--:|--:|"], True
    for number, (title, text, lead) in enumerate(_CASES):
        (place := folder / f"reloads-{number}").mkdir()
        times = []
        _deny(place, "none.example")
        _save(place / "ml.yaml", text)
        with _serving(place, checkout) as port:
            for attempt in range(min(rounds, _MOST_ROUNDS)):
                if lead is not None:
                    _save(place / "ml.yaml", f"{text}# {attempt}\n")
                    time.sleep(lead)
                times.append(_time_a_deny(place, port, f"urgent{attempt}.example"))
        met &= max(times) < _TARGET
        verdict = "" if max(times) < _TARGET else f" **Missed**: over {_TARGET}"
        lines.append(f"| {title} | {statistics.median(times):.1f} | {max(times):.1f}{verdict} |")
    return lines, met


def _time_a_deny(folder: Path, port: int, host: str) -> float:
    """No rule allows the host, so nothing is resolved or dialled. Only the reason of its refusal changes."""
    started = time.monotonic()
    _deny(folder, host)
    while time.monotonic() - started < _TIMEOUT:
        with socket.create_connection(("127.0.0.1", port), _TIMEOUT) as sock:
            sock.sendall(f"CONNECT {host}:443 HTTP/1.1\r\n\r\n".encode())
            if b"explicit_deny" in sock.recv(4096):
                break
        time.sleep(0.02)
    return time.monotonic() - started


def _deny(folder: Path, host: str) -> None:
    team = {"name": "ml", "agents": ["ml-*"], "file": "ml.yaml", "secrets": ["hub"]}
    _save(
        folder / "egress.yaml",
        json.dumps({"egress": {"identity": "optional", "deny_explicit": [host], "teams": [team]}}),
    )


def _save(path: Path, text: str) -> None:
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


@contextmanager
def _serving(folder: Path, checkout: Path) -> Iterator[int]:
    """Run a proxy, and yield its port."""
    flags = ["--listen=127.0.0.1:0", "--admin=127.0.0.1:0", "--state-dir=state"]
    command, found = [sys.executable, "-m", "egressgate", "serve", *flags], folder / "state/proxy.json"
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    with subprocess.Popen(command, cwd=folder, env=environment, stderr=subprocess.DEVNULL) as proxy:
        try:
            deadline = time.monotonic() + _TIMEOUT
            while not found.exists() and proxy.poll() is None and time.monotonic() < deadline:
                time.sleep(0.1)
            yield int(json.loads(found.read_text())["listen"].rpartition(":")[2])
        finally:
            proxy.terminate()
