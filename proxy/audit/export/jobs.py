"""Where an exporter is to deliver, and what it and the proxy tell each other.

Each target is tried when the proxy starts, so that a mistake shows at once.
"""

import os
import ssl
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.audit.export.options import Otlp
from egressgate.proxy.audit.reading import Position
from egressgate.proxy.common.errors import SetupError, trying_to
from egressgate.proxy.net.client import HttpClient, HttpRoute

FINISH = b"finish"
"""After the job, the proxy sends only this. It means that the log is complete, so no pause is worth waiting out."""

ROTATED, REJECTED = "rotated", "rejected"
"""The causes for which a record may never arrive."""


class ToCollector(Struct, frozen=True, tag=True):
    otlp: Otlp
    route: HttpRoute


class ToFile(Struct, frozen=True, tag=True):
    path: str
    max_size: int
    keep: int

    def open(self) -> BinaryIO:
        """Open the file at its end. It is as private as the audit log, whose records it holds."""
        return open(self.path, "a+b", opener=lambda path, flags: os.open(path, flags, 0o640))


def to_collector(otlp: Otlp, usual: HttpRoute) -> ToCollector:
    roots = (otlp.certificate,) if otlp.certificate else usual.roots
    route = replace(
        usual, timeout=otlp.timeout, roots=roots, client_certificate=otlp.client_certificate, client_key=otlp.client_key
    )
    try:
        HttpClient(route)
    except OSError as error:
        files = " or ".join(filter(None, (otlp.certificate, otlp.client_certificate, otlp.client_key)))
        is_unreadable = not isinstance(error, ssl.SSLError)
        why = error.strerror if is_unreadable else "each must be PEM, and a key must fit and have no password"
        raise SetupError(f"Cannot use {files}, which OTEL_EXPORTER_OTLP_* variables name: {why}.") from None
    return ToCollector(otlp, route)


def to_file(path: Path, max_size: int, keep: int, log: Path) -> ToFile:
    if path.resolve() == log.resolve():
        raise SetupError("--ocsf-file is the audit log itself. Give another file.")
    if path.exists() and not path.is_file():
        raise SetupError(f"--ocsf-file {path} is no regular file. For a pipe, run `egressgate audit export --follow`.")
    target = ToFile(str(path.absolute()), max_size, keep)
    with trying_to(f"write {path}", "Give another --ocsf-file."):
        path.parent.mkdir(parents=True, exist_ok=True)
        target.open().close()
    return target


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


type ExportReport = Reached | Lost | Failed
