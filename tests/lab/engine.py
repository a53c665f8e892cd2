"""A Docker engine of the tests' own: the machine's dockerd, in a network namespace with no way out.

So the tests may flush "the host's" firewall and restart "the host's" engine, and touch neither.
"""

import json
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import docker

from tests.lab.namespaces import Namespace
from tests.lab.needs import need_programs
from tests.lab.waiting import eventually

USER = 4321
"""Someone who may use the engine and is not root."""

# An empty /run keeps it from the machine's containerd, whose "host network" would be the machine's. The resolver is
# on loopback, as with dnsmasq, which is where engines before 26 leak DNS.
_LAUNCH = """
mount -t tmpfs none /run
mkdir /run/cgroup; mount --rbind /sys/fs/cgroup /run/cgroup
mount -t sysfs none /sys; mount --rbind /run/cgroup /sys/fs/cgroup
echo nameserver 127.0.0.54 > /run/resolv.conf
[ -e /etc/resolv.conf ] || install -D /dev/null "$(readlink -m /etc/resolv.conf)"
mount --bind /run/resolv.conf /etc/resolv.conf
mount --make-rshared /
exec dockerd --config-file "$0/daemon.json"
"""


class Engine:
    def __init__(self, folder: Path):
        need_programs("dockerd", "docker", "iptables", "unshare", "nsenter")
        self.folder, self.host = folder, Namespace()
        self.url = f"unix://{folder}/docker.sock"
        self.settings = {
            "hosts": [self.url],
            "data-root": str(folder / "data"),
            "exec-root": "/run/docker",
            "pidfile": "/run/docker.pid",
            "cgroup-parent": "/egressgate-tests",
            "exec-opts": ["native.cgroupdriver=cgroupfs"],
            "group": str(USER),
            "shutdown-timeout": 2,
        }

    def start(self):
        (self.folder / "daemon.json").write_text(json.dumps(self.settings))
        with self.host.entered(), (self.folder / "log").open("ab") as log:
            command = ["unshare", "--mount", "--propagation=private", "sh", "-ec", _LAUNCH, self.folder]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, stdin=subprocess.DEVNULL)
        self.client = eventually(self._connect, 90)
        return self

    def stop(self):
        self.process.terminate()
        self.process.wait(60)

    @contextmanager
    def without(self, folder):
        """The engine alone sees this folder empty, as if it were in a virtual machine or had another kernel."""
        inside = ["nsenter", "--mount", f"--target={self.process.pid}"]
        subprocess.run([*inside, "mount", "-t", "tmpfs", "none", folder], check=True)
        try:
            yield
        finally:
            subprocess.run([*inside, "umount", folder], check=True)

    def _connect(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with suppress(docker.errors.DockerException):
            return docker.DockerClient(self.url, timeout=120)
