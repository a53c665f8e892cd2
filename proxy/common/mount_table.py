"""The mounts that this process sees."""

import os
import re
from pathlib import Path

from msgspec import Struct


class Mounted(Struct, frozen=True):
    place: Path
    root: Path
    """The folder of the file system that appears at `place`."""
    kind: str
    options: list[str]


def mount_table() -> list[Mounted]:
    table = []
    for line in Path("/proc/self/mountinfo").read_bytes().split(b"\n")[:-1]:  # A name may hold a \r.
        (_, _, _, root, place, *_), (kind, *_, options) = (half.split(b" ") for half in line.split(b" - ", 1))
        table.append(Mounted(_path(place), _path(root), os.fsdecode(kind), os.fsdecode(options).split(",")))
    return table


def _path(escaped: bytes) -> Path:
    return Path(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), escaped)))
