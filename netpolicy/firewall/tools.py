"""Running iptables and ip."""

import os
import shutil
import subprocess
from pathlib import Path

from egressgate.proxy.common.errors import SetupError

_NET_ADMIN = 12
_IPROUTE = ("ip", "tc", "bridge")


def is_privileged() -> bool:
    capabilities = Path("/proc/self/status").read_text().partition("CapEff:")[2].split()[0]
    return bool(int(capabilities, 16) >> _NET_ADMIN & 1)


def find(program: str) -> str | None:
    return shutil.which(program, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")


def run(program: str, *arguments: str, input: str = "") -> str:
    if not (path := find(program)):
        raise SetupError(
            f"{program} is not installed. Install the {'iproute2' if program in _IPROUTE else 'iptables'} package."
        )
    try:
        result = subprocess.run(
            [path, *arguments], input=input, capture_output=True, text=True, errors="replace", timeout=60
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SetupError(f"{program} failed: {error}") from None
    if result.returncode:
        raise SetupError(f"{program} failed: {' '.join(result.stderr.split())[:500]}")
    return result.stdout
