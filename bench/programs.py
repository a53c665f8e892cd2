"""The programs that the benchmark runs: fetching them, starting them on a core, and reading what they use."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from signal import SIGKILL, SIGTERM

PROXY_CORE, LOAD_CORE = sorted(os.sched_getaffinity(0))[:2]
_SUITE = "trixie"
UNPACKED = Path(sys.prefix) / "bench" / _SUITE
# The first line has the programs, and the rest has every library that they load.
_PACKAGES = """
squid-openssl squid-langpack nginx dnsmasq-base
libc6 libcap2 libcom-err2 libcrypt1 libdbus-1-3 libecap3 libgcc-s1 libgmp10 libgssapi-krb5-2 libhogweed6t64 libidn2-0
libjansson4 libk5crypto3 libkeyutils1 libkrb5-3 libkrb5support0 libltdl7 libmnl0 libnetfilter-conntrack3 libnettle8t64
libnfnetlink0 libnftables1 libnftnl11 libnghttp2-14 libnghttp2-dev libpcre2-8-0 libssl3t64 libstdc++6 libsystemd0
libunistring5 libxtables12 libzstd1 zlib1g
"""


@dataclass(frozen=True)
class Process:
    pid: int

    def cpu_seconds(self) -> float:
        """Return its time in user and kernel mode, with that of its threads and of the helpers that it has running."""
        clock = ~self.pid << 3 | 2  # What clock_getcpuclockid(3) gives. /proc counts only hundredths of a second.
        helpers = Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text().split()
        return time.clock_gettime(clock) + sum(Process(int(pid)).cpu_seconds() for pid in helpers)

    def resident_bytes(self) -> int:
        return int(Path(f"/proc/{self.pid}/status").read_text().partition("VmRSS:")[2].split()[0]) * 1024

    def descriptors(self) -> int:
        return len(list(Path(f"/proc/{self.pid}/fd").iterdir()))


def unpack_packages() -> None:
    """Fetch Debian 13's Squid, nginx and dnsmasq once. They are not installed, so any Debian can run the same ones."""
    if UNPACKED.exists():
        return
    UNPACKED.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=UNPACKED.parent) as scratch:
        script, tree = Path(__file__).parent.parent / "scripts/unpack-debian", Path(scratch, _SUITE)
        if subprocess.run([script, _SUITE, tree, *_PACKAGES.split()], check=False, umask=0o022).returncode:
            raise SystemExit("Cannot download Debian 13's packages.")
        tree.rename(UNPACKED)


def with_libraries(program: str | Path, tree: Path = UNPACKED) -> list[str]:
    """Return the command that runs a program with the unpacked libraries. A relative path is in the unpacked tree."""
    (loader,) = tree.glob("usr/lib/*-linux-gnu/ld-linux*")
    return [str(loader), "--library-path", str(loader.parent), str(tree / program)]


@contextmanager
def serving(command: Sequence[object], *, port: int, core: int, output: Path) -> Iterator[Process]:
    """Run a server, and give the process that listens on the port.

    Under a profiler that is not the process that was started. It is the one to stop, so that the profiler outlives it
    and writes its report.
    """
    pinned = ["taskset", "-c", str(core), *map(str, command)]
    with output.open("w") as file, subprocess.Popen(pinned, stdout=file, stderr=file) as started:
        pid = started.pid
        try:
            pid = _await_listener(port, started, output)
            yield Process(pid)
        finally:
            for signal in (SIGTERM, SIGKILL):
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    if started.poll() is None:
                        os.kill(pid, signal)
                        started.wait(60)


def _await_listener(port: int, started: subprocess.Popen[bytes], output: Path) -> int:
    deadline = time.monotonic() + 120
    while started.poll() is None and time.monotonic() < deadline:
        if owner := re.search(rb"pid=(\d+)", subprocess.check_output(["ss", "-Hltnp", f"sport = :{port}"])):
            return int(owner[1])
        time.sleep(0.2)
    raise SystemExit(f"{output.stem} did not start:\n{output.read_text()}")
