"""What there is to tell of a sandbox from `egressgate sandbox start` once it has ended. It is kept until it is shown.

A keeper saves this from the start and whenever it changes, so that it is there even if the keeper is killed.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.state import write_public
from egressgate.proxy.common.trust import users_state_folder

if TYPE_CHECKING:
    from egressgate.netpolicy.sandbox.changes import Changes


class Ending(Struct, frozen=True, kw_only=True):
    name: str
    id: str
    started: float
    writable: list[str]
    how: str | None = None
    """How it ended, as words that follow its name. If its keeper has gone without saying, that was killed."""
    warnings: list[str] = []
    """Those that arose after the start."""

    @property
    def reason(self) -> str:
        return self.how or "ended when its keeper was killed"

    def changes(self) -> "Changes | None":
        """Return what the sandbox changed. Whatever a killed keeper left in the copy is collected first."""
        from egressgate.netpolicy.sandbox.changes import Changes

        if self.how:
            return Changes.of(self.id) if self.writable else None
        for folder in self.writable:
            with suppress(SetupError):
                return Changes.find(self.id, folder)
        return None

    def save(self) -> None:
        with suppress(OSError, SetupError):  # A full disk must not end the sandbox.
            _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            write_public(self._file, json.dumps(msgspec.to_builtins(self)).encode(), mode=0o600)

    def forget(self) -> None:
        with suppress(OSError):
            self._file.unlink()

    @property
    def _file(self) -> Path:
        return _folder() / f"{self.id}.json"


def saved() -> list[Ending]:
    """Return what has been saved, oldest first. Some of these sandboxes may still be running."""
    found = []
    for file in _folder().glob("*.json"):
        with suppress(OSError, ValueError, msgspec.ValidationError):
            found.append(msgspec.convert(json.loads(file.read_bytes()), Ending))
    return sorted(found, key=lambda ending: ending.started)


def _folder() -> Path:
    return users_state_folder() / "sandboxes"
