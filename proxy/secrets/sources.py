"""The operator's secrets file: where each secret comes from, and which hosts may have it."""

import shlex
from pathlib import Path

from msgspec import Struct

from egressgate.proxy.common.units import format_size, parse_duration
from egressgate.proxy.policy.destination import Host, parse_host
from egressgate.proxy.policy.load.document import Node, ValueCounter, parse_document
from egressgate.proxy.policy.load.encoding import decode_text
from egressgate.proxy.policy.load.files import ON_DISK, Files
from egressgate.proxy.policy.load.governance import SECRET_NAME, read_parsed
from egressgate.proxy.policy.load.problems import ParseError, PolicyError, Problem
from egressgate.proxy.policy.load.values import read_list, read_mapping, read_text

MAX_SIZE = 16 * 2**20
_KINDS = ("env", "file", "command")
_COMMAND_CACHE = 300.0


class Source(Struct, frozen=True):
    env: str | None = None
    file: Path | None = None
    command: tuple[str, ...] = ()
    cache: float = 1.0
    hosts: frozenset[Host] | None = None


def load_sources(path: Path, files: Files = ON_DISK, *, optional: bool = False) -> dict[str, Source]:
    """Read the secrets file. If it is `optional` and missing, there are no secrets."""
    try:
        if len(data := files.read(path, MAX_SIZE + 1)) > MAX_SIZE:
            raise ParseError(None, f"the secrets file is larger than {format_size(MAX_SIZE)}. Is this the right file?")
        document = parse_document(decode_text(data), ValueCounter(100_000))
        section = read_mapping(document, "the secrets file", ["secrets"]).get("secrets", document)
        if not isinstance(section.value, dict):
            raise ParseError(section.line, "under `secrets:` go names, each with `env`, `file` or `command`.")
        for name, entry in section.value.items():
            if not SECRET_NAME.fullmatch(name):
                raise ParseError(
                    entry.line, "a secret's name is up to 64 letters, digits, dots, hyphens and underscores."
                )
        return {name: _read_source(entry.node, path.absolute().parent) for name, entry in section.value.items()}
    except ParseError as mistake:
        raise PolicyError([Problem(str(path), mistake.line, str(mistake))]) from None
    except OSError as error:
        if optional and isinstance(error, FileNotFoundError | NotADirectoryError):
            return {}
        raise PolicyError([Problem(str(path), None, f"cannot read the secrets file: {error.strerror}.")]) from None


def _read_source(node: Node, folder: Path) -> Source:
    fields = read_mapping(node, "a secret", (*_KINDS, "cache", "hosts"))
    if len(fields.keys() & _KINDS) != 1:
        raise ParseError(node.line, "a secret comes from exactly one of `env`, `file` and `command`.")
    hosts = frozenset(read_parsed(item, "hosts", parse_host) for item in read_list(fields.get("hosts")))
    if "hosts" in fields and not hosts:
        raise ParseError(fields["hosts"].line, "`hosts` is empty. List one, or remove the key to mean any.")
    command = _read_command(fields["command"]) if "command" in fields else ()
    usual_cache = _COMMAND_CACHE if command else Source().cache
    return Source(
        env=read_text(fields["env"], "env") if "env" in fields else None,
        file=folder / read_text(fields["file"], "file") if "file" in fields else None,
        command=command,
        cache=read_parsed(fields["cache"], "cache", parse_duration) if "cache" in fields else usual_cache,
        hosts=hosts or None,
    )


def _read_command(node: Node) -> tuple[str, ...]:
    """A list of words, or one line that is split as a shell would split it. No shell runs."""
    if isinstance(node.value, list) and node.value:
        return tuple(read_text(word, "command") for word in node.value)
    try:
        return tuple(shlex.split(read_text(node, "command")))
    except ValueError:
        raise ParseError(node.line, "a quote in `command` is not closed.") from None
