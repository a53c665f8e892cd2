import os
import socket
import time
from contextlib import suppress

SLOWDOWN = int(os.environ.get("SLOWDOWN", 1))
"""How many times as slow this machine is, as an emulated one is."""
PATIENCE = 20


def eventually(check, timeout=PATIENCE):
    """The first true result of `check`. The change that it waits for may cut a request, so a reset means "not yet"."""
    deadline = time.monotonic() + timeout * SLOWDOWN
    while True:
        with suppress(ConnectionResetError):
            if result := check():
                return result
        assert time.monotonic() < deadline, f"{check} did not come true in {timeout} s"
        time.sleep(0.02)


def listens(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))
