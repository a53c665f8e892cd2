"""Starting the proxy without paying a second each time to import mitmproxy: it is forked from a process that has."""

import multiprocessing
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "egressgate.cli.serve",
        "egressgate.proxy.listeners.dns",
        "egressgate.proxy.server.standalone",
        "egressgate.proxy.access.store.redis",
        "mitmproxy.tools.main",
        "mitmproxy.tools.dump",
    ]
)
_MAINS = {"egressgate": ("egressgate.cli", "main"), "mitmdump": ("mitmproxy.tools.main", "mitmdump")}


class Forked:
    """As much of `Popen` as the tests use."""

    def __init__(self, command, folder, environment):
        namespace = f"/proc/{os.getpid()}/ns/net"
        self._process = _CONTEXT.Process(target=_run, args=(list(map(str, command)), folder, environment, namespace))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("the proxy", timeout)
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()


def _run(command, folder, environment, namespace):
    if Path(namespace).exists() and not Path(namespace).samefile("/proc/self/ns/net"):
        os.setns(os.open(namespace, os.O_RDONLY), os.CLONE_NEWNET)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
        getattr(sys, name).reconfigure(line_buffering=True)
    sys.argv = command
    module, main = _MAINS[Path(command[0]).name]
    getattr(import_module(module), main)()
