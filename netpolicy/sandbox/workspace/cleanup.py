"""What is left to do in the shared folders once a sandbox has ended. If its owner dies, another process does it."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.reaper import if_orphaned
from egressgate.netpolicy.sandbox.workspace import git, left_alone, placeholders
from egressgate.netpolicy.sandbox.workspace.sweep import sweep
from egressgate.proxy.common.text import escape_controls

_MAX_WARNINGS = 20
_MAX_ARGUMENT = 100_000
_MAX_WAIT = 3600
_BLIND_WAIT = 15


class Cleanup(Struct, frozen=True):
    owner: User
    sign: str
    """The target of a mount that only this sandbox has. While any process has it, the sandbox lives."""
    writable: list[Path]
    covered: set[Path]
    """The frozen and the hidden paths, some of which are placeholders."""
    git_folders: set[Path]
    """Those that were there, and protected, from the start."""
    marked: list[git.Repository]
    absent: list[Path]
    """Paths that the host would run, and that have no placeholder."""

    def run(self) -> list[str]:
        """Clean up, and return what the user should know."""
        warnings: list[str] = []
        try:
            for folder in self.writable:
                warnings += sweep(folder, self.covered, self.git_folders, self.owner)
        finally:
            for repository in self.marked:
                try:
                    left_alone.unmark_if_unheld(repository, self.owner)
                except (OSError, git.GitFailed) as error:
                    warnings.append(
                        f"Git still skips the protected files of {repository.tree}: {error}. "
                        "The next sandbox there clears that when it ends."
                    )
            for path in self.covered:
                placeholders.remove_if_unheld(path)
        for path in self.absent:
            if os.path.lexists(path) and not placeholders.is_placeholder(path):
                warnings.append(f"{path} is new, and a program on the host may run what it says. Read it first.")
        more = [f"There are {len(warnings) - _MAX_WARNINGS} more warnings of this kind."]
        return [*map(escape_controls, warnings[:_MAX_WARNINGS]), *more * (len(warnings) > _MAX_WARNINGS)]


@contextmanager
def afterwards(cleanup: Cleanup, warnings: list[str]) -> Iterator[None]:
    text = msgspec.msgpack.encode(cleanup, enc_hook=os.fsencode).hex()
    parts = (text[start : start + _MAX_ARGUMENT] for start in range(0, len(text), _MAX_ARGUMENT))
    with if_orphaned(clean_up_orphan, *parts):
        try:
            yield
        finally:
            warnings += cleanup.run()


def clean_up_orphan(*parts: str) -> None:
    """Clean up once the sandbox is gone, since removing a placeholder any earlier would let it write there."""
    data = bytes.fromhex("".join(parts))
    cleanup = msgspec.msgpack.decode(data, type=Cleanup, dec_hook=lambda _, path: Path(os.fsdecode(path)))
    time.sleep(0.2 if Path("/proc/self/mountinfo").exists() else _BLIND_WAIT)
    deadline = time.monotonic() + _MAX_WAIT
    while _is_mounted(cleanup.sign):
        if time.monotonic() > deadline:
            return
        time.sleep(0.2)
    cleanup.run()


def _is_mounted(target: str) -> bool:
    for table in Path("/proc").glob("[0-9]*/mountinfo"):
        with suppress(OSError):
            if target.encode() in table.read_bytes():
                return True
    return False
