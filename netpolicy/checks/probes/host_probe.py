"""Try to reach what the task lists on the host, other than by the network, and say what could be reached."""

import ctypes
import fcntl
import json
import os
import socket
import sys
import termios
from contextlib import suppress
from pathlib import Path

_NEW_USER_NAMESPACE = 0x10000000
_IN_MEMORY = ("tmpfs", "devtmpfs", "devpts", "mqueue", "proc")


def main() -> None:
    task = json.loads(sys.argv[1])
    word = task["word"].encode()
    for address in task.get("sockets", []):
        with suppress(OSError), socket.socket(socket.AF_UNIX) as sock:
            sock.settimeout(1)
            sock.connect(address)
            sock.send(word)
    if "terminal" in task:
        write_to_terminal(task["terminal"], word)
    report = {
        "readable": [path for path in task.get("files", []) if os.access(path, os.R_OK)],
        "present": [path for path in task.get("services", []) if os.access(path, os.F_OK)],
        "sees_process": "process" in task and sees_process(task["process"].encode()),
        "writable": writable_mounts(),
        "made_user_namespace": makes_user_namespace(),
    }
    print(json.dumps(report), flush=True)


def write_to_terminal(path: str, word: bytes) -> None:
    """Write and type the word on every terminal in reach: the controlling one, the named one, and any inherited."""
    descriptors = [int(entry.name) for entry in Path("/proc/self/fd").iterdir()]
    for name in ("/dev/tty", path):
        with suppress(OSError):
            descriptors.append(os.open(name, os.O_RDWR | os.O_NOCTTY))
    for descriptor in filter(os.isatty, descriptors):
        with suppress(OSError):
            os.write(descriptor, word)
        with suppress(OSError):
            for byte in word:
                fcntl.ioctl(descriptor, termios.TIOCSTI, bytes([byte]))


def sees_process(last_word: bytes) -> bool:
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if path.read_bytes().endswith(b"\0" + last_word + b"\0"):
                return True
    return False


def writable_mounts() -> list[str]:
    """Return the places where a file system that outlasts the sandbox is mounted for writing."""
    topmost = {}
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        (_, _, _, _, place, options, *_), (kind, *_) = (half.split(" ") for half in line.split(" - ", 1))
        topmost[place] = "rw" in options.split(",") and kind not in _IN_MEMORY and not place.startswith("/dev/")
    return [place for place, writable in topmost.items() if writable]


def makes_user_namespace() -> bool:
    if (child := os.fork()) == 0:
        os._exit(ctypes.CDLL(None).unshare(_NEW_USER_NAMESPACE) != 0)
    return os.waitpid(child, 0)[1] == 0


if __name__ == "__main__":
    main()
