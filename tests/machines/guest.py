"""A Debian 13 machine under QEMU, which is reached only by SSH. Its own network leads nowhere."""

import fcntl
import hashlib
import os
import shlex
import subprocess
from pathlib import Path

from tests.lab.needs import need_programs, need_root
from tests.lab.process import ROOT, free_port
from tests.lab.waiting import eventually

# Some virtual machines have the device without the processor's help, and a guest then stops at its first instructions.
_HAS_KVM = os.access("/dev/kvm", os.W_OK) and {"vmx", "svm"} & set(Path("/proc/cpuinfo").read_text().split())
# With a thread for each processor, QEMU 7.2 now and then runs stale code while the kernel patches itself, which panics.
ACCELERATION = ["-accel", "kvm", "-cpu", "host"] if _HAS_KVM else ["-accel", "tcg,thread=single", "-cpu", "Nehalem"]
PYTHON = "/opt/egressgate/bin/python"


def built():
    """Return the folder of the guest's disk and kernel, which are made once for each recipe."""
    need_root()
    need_programs("mmdebstrap", "qemu-system-x86_64", "ssh")
    recipe = b"".join((ROOT / name).read_bytes() for name in ("scripts/build-guest", "requirements/dev.lock"))
    folder = Path(os.environ.get("GUEST_CACHE", ROOT / ".venv/guests")) / hashlib.sha256(recipe).hexdigest()[:12]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (folder.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            subprocess.run([ROOT / "scripts/build-guest", folder], check=True)
    return folder


class Guest:
    def __init__(self, folder):
        self.folder, self.base, self.port = folder, built(), free_port()

    def start(self):
        with (self.folder / "console").open("wb") as console:
            self.process = subprocess.Popen(
                [
                    *("qemu-system-x86_64", *ACCELERATION, "-smp", "2", "-m", "6G", "-nographic"),
                    *("-kernel", self.base / "kernel", "-initrd", self.base / "initrd"),
                    *("-append", "root=/dev/vda rw console=ttyS0 quiet mitigations=off"),
                    *("-drive", f"file={self.base}/disk,format=raw,if=virtio,snapshot=on"),
                    *("-nic", f"user,model=virtio,restrict=on,hostfwd=tcp:127.0.0.1:{self.port}-:22"),
                ],
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
            )
        eventually(self._boot_id, 600)
        return self

    def close(self):
        self.process.kill()
        self.process.wait()

    def reboot(self):
        before = self._boot_id()
        self.run("systemctl reboot")
        eventually(lambda: self._boot_id() not in ("", before), 900)

    def run(self, script, user="root", input=b"", timeout=1800):
        """Run a script in a login session of this user."""
        options = ["StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "LogLevel=error", "ConnectTimeout=10"]
        options += [
            "ControlMaster=auto",
            f"ControlPath={self.folder}/%r",
            "ControlPersist=600",
            "ServerAliveInterval=20",
        ]
        ssh = ["ssh", "-F", "none", "-i", self.base / "key", "-p", str(self.port), *(f"-o{each}" for each in options)]
        command = [*ssh, f"{user}@127.0.0.1", f"bash -ec {shlex.quote(script)}"]
        source = {"input": input} if isinstance(input, bytes) else {"stdin": input}
        result = subprocess.run(command, capture_output=True, timeout=timeout, **source)
        result.stdout, result.stderr = (each.decode(errors="replace") for each in (result.stdout, result.stderr))
        return result

    def ok(self, script, user="root", **options):
        result = self.run(script, user, **options)
        assert result.returncode == 0, f"{script}\n{result.stdout}{result.stderr}"
        return result.stdout

    def feed(self, file, script, user="root"):
        with file.open("rb") as source:
            return self.ok(script, user, input=source)

    def _boot_id(self):
        console = (self.folder / "console").read_text(errors="replace")
        assert self.process.poll() is None, console
        assert "KVM internal error" not in console, console
        return self.run("test ! -e /run/nologin; cat /proc/sys/kernel/random/boot_id").stdout
