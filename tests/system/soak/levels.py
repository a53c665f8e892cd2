"""The resources that the proxy's process holds, as the kernel counts them."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Levels(NamedTuple):
    memory: int
    """Resident bytes that no file backs."""
    descriptors: int
    """The open descriptors, except pipes, of which the relay keeps some spare."""
    pipes: int

    @classmethod
    def of(cls, proxy):
        process, targets = Path(f"/proc/{proxy.process.pid}"), []
        for link in (process / "fd").iterdir():
            with suppress(FileNotFoundError):
                targets.append(str(link.readlink()))
        pipes = sum(target.startswith("pipe:") for target in targets)
        kibibytes = int((process / "status").read_text().partition("RssAnon:")[2].split()[0])
        return cls(kibibytes * 1024, len(targets) - pipes, pipes)
