"""Throwaway network namespaces. A thread that enters one takes along every socket and process that it makes."""

import os
import subprocess
from contextlib import contextmanager

from tests.lab.needs import need_programs, need_root

_CURRENT = "/proc/thread-self/ns/net"


def sh(script, check=True):
    result = subprocess.run(["sh", "-ec", script], capture_output=True, text=True, timeout=120)
    assert not (check and result.returncode), f"{script}\n{result.stderr}"
    return result.stdout


class Namespace:
    def __init__(self):
        need_root()
        need_programs("ip")
        with _returning():
            os.unshare(os.CLONE_NEWNET)
            self._descriptor = os.open(_CURRENT, os.O_RDONLY)
            sh("ip link set lo up; sysctl -qw net.ipv6.conf.default.accept_dad=0 || true")
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"

    @contextmanager
    def entered(self):
        with _returning():
            os.setns(self._descriptor, os.CLONE_NEWNET)
            yield self

    def sh(self, script, check=True):
        with self.entered():
            return sh(script, check)

    def plug_into(self, other, name, *addresses):
        """A cable from our eth0, with these addresses, to the interface `name` in the other namespace."""
        other.sh(f"ip link add {name} type veth peer name eth0 netns {self.path}; ip link set {name} up")
        self.sh("".join(f"ip address add {address} dev eth0;" for address in addresses) + "ip link set eth0 up")

    def close(self):
        os.close(self._descriptor)


@contextmanager
def _returning():
    home = os.open(_CURRENT, os.O_RDONLY)
    try:
        yield
    finally:
        os.setns(home, os.CLONE_NEWNET)
        os.close(home)
