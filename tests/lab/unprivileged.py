"""Running a command as an ordinary user with no capabilities, although the tests and their Python may be root's."""

import os
import shlex
import sys
from pathlib import Path

from tests.lab.engine import USER

_NEEDED = (Path(sys.base_prefix).resolve(), Path(sys.prefix).resolve(), Path(__file__).resolve().parents[2])


def as_user(*words, setup=""):
    """The command, behind a prefix that runs it as `USER` with the same process id. Only root changes user.

    In a private mount namespace, each closed folder above Python or this checkout is replaced by an open one that holds
    only those. So nothing changes for the rest of the machine. `setup` is a script that root runs there first.
    """
    if os.geteuid() != 0:
        return list(map(str, words))
    drop = f'exec setpriv --reuid={USER} --regid={USER} --clear-groups --inh-caps=-all -- "$@"'
    script = "\n".join([*_openings(), setup, drop])
    return ["unshare", "--mount", "--propagation=slave", "sh", "-ec", script, "sh", *map(str, words)]


def _openings():
    closed = {}
    for needed in _NEEDED:
        if above := [folder for folder in needed.parents if not folder.stat().st_mode & 0o001]:
            closed.setdefault(above[-1], []).append(needed)
    for folder, inside in closed.items():
        yield f"exec 9<{shlex.quote(str(folder))}; mount -n -t tmpfs -o mode=755 open {shlex.quote(str(folder))}"
        for needed in inside:
            old, new = shlex.quote(f"/proc/self/fd/9/{needed.relative_to(folder)}"), shlex.quote(str(needed))
            yield f"(umask 022; mkdir -p {new}); mount -n --no-canonicalize --bind {old} {new}"
        yield "exec 9<&-"
