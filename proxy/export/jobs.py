"""What the proxy and an exporter's process tell each other."""

from pathlib import Path

import msgspec
from msgspec import Struct

from egressgate.proxy.audit.reading import Position
from egressgate.proxy.export.targets import ToCollector, ToFile

FINISH = b"finish"
"""After the job, the proxy sends only this. It means that the log is complete, so no pause is worth waiting out."""

ROTATED, REJECTED = "rotated", "rejected"
"""The causes for which a record may never arrive."""


class Job(Struct, frozen=True):
    """It is sent as a message, because it may hold secrets, and anyone can read a process's arguments."""

    log: str
    instance: str
    position_file: str
    target: ToCollector | ToFile

    def saved_position(self) -> Position | None:
        """Return None if the file is missing or damaged. All is then exported, as a gap is worse than duplicates."""
        try:
            return msgspec.json.decode(Path(self.position_file).read_bytes(), type=Position)
        except (OSError, ValueError):
            return None


class Ready(Struct, tag=True):
    """The exporter has started, and waits for its job."""


class Reached(Struct, tag=True):
    """Every record up to `seq` has been dealt with. `sent` of them were delivered since the last such report."""

    seq: int
    sent: int


class Lost(Struct, tag=True):
    cause: str
    count: int


class Failed(Struct, tag=True):
    """A try has failed, and will be repeated."""

    why: str


type Report = Ready | Reached | Lost | Failed
