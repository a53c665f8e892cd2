"""Port numbers that no other test can get, on any address, over TCP or UDP.

Each test process reserves a block of its own, below the range from which the kernel picks ports. So a number is safe
to bind later, to bind on several addresses, or to leave closed, whatever other workers and other runs are doing.
"""

import errno
import itertools
import socket

_BLOCK_SIZE = 250
_BLOCK_STARTS = range(10000, 32000, _BLOCK_SIZE)


def _reserve_block():
    """An abstract socket is the lock: every user sees it, and the kernel frees it however the process ends."""
    lock = socket.socket(socket.AF_UNIX)
    for start in _BLOCK_STARTS:
        try:
            lock.bind(f"\0egressgate-test-ports-{start}")
        except OSError:
            continue
        return lock, range(start, start + _BLOCK_SIZE)
    raise AssertionError(f"more than {len(_BLOCK_STARTS)} test processes are running")


# At import, because a lock that was taken inside a test's network namespace would not be seen outside it.
_lock, BLOCK = _reserve_block()
_turns = itertools.cycle(BLOCK)


def free_port():
    """The next port of this process's block that nothing on the machine is using."""
    for port in itertools.islice(_turns, _BLOCK_SIZE):
        if not any(
            _is_taken(port, family, kind)
            for family in (socket.AF_INET, socket.AF_INET6)
            for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM)
        ):
            return port
    raise AssertionError(f"every port in {BLOCK} is in use")


def _is_taken(port, family, kind):
    try:
        with socket.socket(family, kind) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, kind == socket.SOCK_STREAM)  # TIME_WAIT is free.
            probe.bind(("", port))
    except OSError as error:
        return error.errno == errno.EADDRINUSE  # A machine may have no IPv6.
    return False
