"""Showing a sandbox's ports on the host's loopback.

No packet passes between the two, so the firewall stays as it is. Each connection is joined to the input and output of
a small command, which connects to the port from inside.
"""

import socket
import threading
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress

from egressgate.netpolicy.sandbox.backends.base import Box
from egressgate.netpolicy.sandbox.backends.channel import hang_up, serve_clients
from egressgate.netpolicy.sandbox.backends.commands import STDOUT, Command, Process
from egressgate.proxy.common.errors import SetupError

MAX_CONNECTIONS = 64
"""More connections than this wait their turn, since each costs the sandbox a few of its processes."""

# A development server may listen on either loopback address.
_IN_PYTHON = """
import _socket as socket, _thread, posix, sys
for family, host in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
    if (server := socket.socket(family)).connect_ex((host, int(sys.argv[1]))) == 0:
        break
def upwards():
    while data := posix.read(0, 65536):
        server.sendall(data)
    server.shutdown(socket.SHUT_WR)
_thread.start_new_thread(upwards, ())
while data := server.recv(65536):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
"""
_IN_BASH = """
exec 3<>"/dev/tcp/127.0.0.1/$1" || exec 3<>"/dev/tcp/::1/$1" || exit
cat <&3 & downwards=$!
{ cat; kill $downwards; } <&0 >&3 2>&- &
wait $downwards
"""
_IN_ANY_IMAGE = """
command -v python3 >/dev/null && exec python3 -I -S -c "$2" "$1"
command -v bash >/dev/null && exec bash -c "$3" bash "$1"
exec nc 127.0.0.1 "$1"
"""


class Ports:
    def __init__(self, wanted: Mapping[int, int]) -> None:
        """Listen at once, so that a port that is taken is found before anything has started."""
        self._room = threading.Semaphore(MAX_CONNECTIONS)
        with ExitStack() as on_failure:
            self._listeners = {
                inside: on_failure.enter_context(_listen(host, inside)) for inside, host in wanted.items()
            }
            on_failure.pop_all()
        self.numbers = {inside: listener.getsockname()[1] for inside, listener in self._listeners.items()}

    def lead_to(self, box: Box) -> None:
        for port, listener in self._listeners.items():
            in_any_image = ["sh", "-c", _IN_ANY_IMAGE, "sh", str(port), _IN_PYTHON, _IN_BASH]
            words = [*box.python, "-c", _IN_PYTHON, str(port)] if box.python else in_any_image
            threading.Thread(target=self._accept, args=(listener, box, Command(words, "/", {})), daemon=True).start()

    def close(self) -> None:
        for listener in self._listeners.values():
            hang_up(listener)

    def _accept(self, listener: socket.socket, box: Box, relay: Command) -> None:
        def start(client: socket.socket) -> None:
            with ExitStack() as on_failure:
                on_failure.enter_context(self._room)
                threading.Thread(target=self._join, args=(client, box, relay), daemon=True).start()
                on_failure.pop_all()

        serve_clients(listener, start)

    def _join(self, client: socket.socket, box: Box, relay: Command) -> None:
        try:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with suppress(SetupError), closing(box.spawn(relay)) as process:
                threading.Thread(target=_send_in, args=(client, process), daemon=True).start()
                try:
                    for stream, data in process.output():
                        if stream == STDOUT:
                            client.sendall(data)
                except OSError:
                    process.kill()
        finally:
            hang_up(client)
            self._room.release()


def _listen(host_port: int, inside: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", host_port))
    except OSError as error:
        raise SetupError(
            f"Cannot publish port {inside} at 127.0.0.1:{host_port}: {(error.strerror or '').partition(' (')[0]}. "
            f"Choose another port of the host, as in --publish 0:{inside} for any free one."
        ) from None


def _send_in(client: socket.socket, process: Process) -> None:
    with suppress(OSError):
        while data := client.recv(2**16):
            process.write(data)
    process.close_input()
