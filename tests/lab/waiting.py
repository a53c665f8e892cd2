import socket
import time

PATIENCE = 20


def eventually(check, timeout=PATIENCE):
    """The first true result of `check`."""
    deadline = time.monotonic() + timeout
    while not (result := check()):
        assert time.monotonic() < deadline, f"{check} did not come true in {timeout} s"
        time.sleep(0.02)
    return result


def listens(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))
