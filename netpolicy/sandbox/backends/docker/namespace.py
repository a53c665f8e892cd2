"""Making sockets inside a container that has no network, so that the proxy can listen there."""

import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.text import escape_controls

# It enters only the user and network namespaces, so nothing in the container can see it.
_MAKER = """
import os, socket, sys
maker, spaces = socket.socket(fileno=0), f"/proc/{sys.argv[1]}/ns"
for kind, descriptor in [(kind, os.open(f"{spaces}/{kind}", os.O_RDONLY)) for kind in ("user", "net")]:
    if not os.path.samestat(os.fstat(descriptor), os.stat(f"/proc/self/ns/{kind}")):
        os.setns(descriptor)
with open(f"/proc/{sys.argv[1]}/mountinfo") as mounts:
    if sys.argv[2] not in mounts.read():
        sys.exit("the engine names a process that is not the container's")
maker.send(b"\\n")
while family := maker.recv(1):
    try:
        with socket.socket(family[0]) as made:
            socket.send_fds(maker, [b"\\n"], [made.fileno()])
    except OSError:
        maker.send(b"\\n")
"""


@contextmanager
def socket_maker(pid: int, mounted: str) -> Iterator[socket.socket]:
    """Yield a socket on which `Services` can ask for sockets in this process's network namespace.

    `mounted` is the name of a folder that only the container has, since an engine in a virtual machine has other ids.
    """
    near, far = socket.socketpair()
    with far:
        command = [sys.executable, "-I", "-S", "-c", _MAKER, str(pid), mounted]
        maker = subprocess.Popen(command, stdin=far.fileno(), stderr=subprocess.PIPE, start_new_session=True)
    with maker, near:
        try:
            if not near.recv(1):
                why = escape_controls(maker.communicate()[1].decode(errors="replace").strip().rpartition("\n")[2])
                raise SetupError(
                    f"Cannot open the proxy's port inside the container ({why}). The engine must run on this machine, "
                    "as your own user. If it has a virtual machine, run egressgate in that."
                )
            yield near
        finally:
            maker.kill()
