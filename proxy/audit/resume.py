"""Finding where an existing log left off, so that a restart continues its chain."""

import os
from itertools import islice
from pathlib import Path

from msgspec import Struct

from egressgate.proxy.audit.chain import GENESIS, Link, parse_link
from egressgate.proxy.audit.files import read_lines_backwards, rotated_files
from egressgate.proxy.common.errors import SetupError

_LINES_TRIED = 100
_MAX_TORN = 2**16


class LogEnd(Struct, frozen=True):
    seq: int = 0
    seal: str = GENESIS
    torn: bytes = b""
    torn_size: int = 0
    """The start of a last line that a crash left unfinished, and the size of the whole."""


def find_end(log: Path, key: bytes | None) -> LogEnd:
    lines = _last_lines(log)
    torn = b""
    while lines and not lines[0].endswith(b"\n"):  # A very long line comes in pieces.
        torn = lines.pop(0) + torn
    # Power loss can leave zero bytes in place of all the records that were not synced yet.
    text = torn.rstrip(b"\0")
    if len(text) > _MAX_TORN or not (lines or b'{"v":'.startswith(text[:5])):
        raise _not_an_audit_log(log)
    if not lines and (older := rotated_files(log)):
        lines = _last_lines(older[-1])
    if not lines:
        return LogEnd(torn=torn[:_MAX_TORN], torn_size=len(torn))
    links = [link for line in lines if (link := parse_link(line))]
    if not links:
        raise _not_an_audit_log(log)
    # One edited record must not stop the proxy: `audit verify` names it. If none holds, the key is wrong.
    if not any(link.holds(key) for link in links):
        raise SetupError(
            f"{log} {_how_sealed(links[0], key)}, so its chain cannot be continued. "
            "Start with the --audit-key-file that it was written with, or move the log and its older files aside."
        )
    return LogEnd(links[0].seq, links[0].seal, torn[:_MAX_TORN], len(torn))


def _last_lines(path: Path) -> list[bytes]:
    with path.open("rb") as file:
        return list(islice(read_lines_backwards(file, os.fstat(file.fileno()).st_size), _LINES_TRIED))


def _not_an_audit_log(log: Path) -> SetupError:
    return SetupError(f"{log} does not end like an audit log. Move it aside, or give another --audit-log.")


def _how_sealed(link: Link, key: bytes | None) -> str:
    if link.keyed:
        return "was written with a key" if key is None else "was written with another key"
    return "has been altered" if key is None else "was written without a key"
