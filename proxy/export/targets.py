"""Where an exporter is to deliver. Each target is tried when the proxy starts, so that a mistake shows at once."""

import os
import ssl
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.export.otel_variables import Otlp
from egressgate.proxy.net.client import HttpClient, HttpRoute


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
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        target.open().close()
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}. Give another --ocsf-file.") from None
    return target
