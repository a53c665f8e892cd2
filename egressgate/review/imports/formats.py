"""Telling which tool wrote a file, and reading it."""

import re
from collections.abc import Callable, Iterator
from enum import StrEnum, auto
from pathlib import Path

import yaml

from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.text import escape_controls
from egressgate.proxy.common.units import format_size
from egressgate.proxy.policy.load.document import decode_text
from egressgate.proxy.policy.load.files import ON_DISK
from egressgate.proxy.policy.load.problems import ParseError, Problem
from egressgate.review.draft import Draft
from egressgate.review.imports import firewall_script, lists, proxies, settings, workflow
from egressgate.review.imports.translate import ImportedEntry, translate

_MAX_SIZE = 2**26
_MAX_NOTES = 20


class ImportFormat(StrEnum):
    LIST = auto()
    SMOKESCREEN = auto()
    SETTINGS = auto()
    HARDEN_RUNNER = "harden-runner"
    UV = auto()
    NPM = auto()
    SCRIPT = auto()
    SQUID = auto()
    GH_AW = "gh-aw"
    CODEX = auto()
    HOSTS = auto()


_READERS: dict[ImportFormat, tuple[str, Callable[[str], Iterator[ImportedEntry]]]] = {
    ImportFormat.GH_AW: (rf"(?={settings.FRONT_MATTER}).*?^(on|network|engine):", settings.read_agentic_workflow),
    ImportFormat.SCRIPT: (r"\A#!/|\A(?!.*^jobs:).*^[ \t]*(sudo )?(ipset|iptables) ", firewall_script.read_script),
    ImportFormat.SQUID: (r"^[ \t]*(acl|http_access)[ \t]", proxies.read_squid),
    ImportFormat.NPM: (r'"lockfileVersion"\s*:', settings.read_npm),
    ImportFormat.SETTINGS: (r'"(allowed|denied)Domains"\s*:|\A\s*[{/#].*"WebFetch', settings.read_settings),
    ImportFormat.UV: (r"\A(?=.*^version = \d).*^\[\[package\]\]", settings.read_uv),
    ImportFormat.HARDEN_RUNNER: (r"""^[^#\n]*\b(allowed|denied)-endpoints["']?:""", workflow.read_workflow),
    ImportFormat.SMOKESCREEN: (r"""^version:\s*["']?v1\b""", proxies.read_acl),
    ImportFormat.CODEX: (
        r"^[ \t]*(\[[\w.\"-]*network[\w.]*\]|"
        r"(default_permissions|sandbox_mode|approval_policy|model|network_access) *=)",
        settings.read_codex,
    ),
    ImportFormat.HOSTS: (r"(?!)", lists.read_hosts_file),
    ImportFormat.LIST: (r"(?!)", lists.read_list),
}
_KNOWN = (
    "The formats are: list (plain, CSV, or Squid's dstdomain), smokescreen, settings (JSON with allowedDomains or "
    "WebFetch rules), harden-runner, uv (uv.lock), npm (package-lock.json), script (init-firewall.sh), squid "
    "(squid.conf), gh-aw (a workflow's .md), codex (config.toml) and hosts. Name one with --format."
)


def import_file(path: Path, kind: ImportFormat | None = None, *, deny: bool = False) -> Draft:
    """Return a draft policy from another tool's file. With `deny`, the file lists what is forbidden."""
    try:
        if len(data := ON_DISK.read(path, _MAX_SIZE + 1)) > _MAX_SIZE:
            raise ParseError(None, f"it is larger than {format_size(_MAX_SIZE)}. Split it.")
        text = decode_text(data)
        kind = kind or _recognise(text)
        if deny and kind not in (ImportFormat.LIST, ImportFormat.HOSTS):
            raise SetupError(f"--deny is for a plain list of hosts, and {path} is read as {kind}.")
        found = list(lists.read_list(text, deny=deny) if kind is ImportFormat.LIST else _READERS[kind][1](text))
        if not found:
            raise ParseError(None, f"read as {kind}, it names no host. {_KNOWN}")
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except ParseError as error:
        raise SetupError(str(Problem(str(path), error.line, str(error)))) from None
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        mark = getattr(error, "problem_mark", None)  # YAML's own message would quote the file.
        why = f"{getattr(error, 'problem', '')}, on line {mark.line + 1}" if mark else error
        raise SetupError(
            escape_controls(f"{path} is not valid as {kind}: {why}. Mend it, or give another --format.")
        ) from None
    title = f"Imported from {path.name}. Read each rule, give it a `purpose`, and `include` this file."
    draft = translate(found, title)
    if not (draft.allow or draft.deny_explicit):
        notes = (escape_controls(f"{note.what}: {note.why}"[:400]) for note in draft.asides[:_MAX_NOTES])
        raise SetupError("\n  ".join([f"{path}, read as {kind}, gives no rule:", *notes]))
    return draft


def _recognise(text: str) -> ImportFormat:
    for kind, (pattern, _) in _READERS.items():
        if re.search(pattern, text, re.MULTILINE | re.DOTALL):
            return kind
    if not re.search(r"^\s*[^\s#]", text, re.MULTILINE):
        raise ParseError(None, f"there is nothing in it. {_KNOWN}")
    if lists.looks_like_a_hosts_file(text):
        return ImportFormat.HOSTS
    if re.search(r"--allow-domains|allowDomains", text):
        raise ParseError(None, "this seems to be what gh-aw compiled. Import the workflow's .md file.")
    if settings.plain_json(text).lstrip().startswith("{"):
        where = "A dev container's hosts are in its firewall script"
        raise ParseError(None, f"this is JSON with no allowedDomains and no WebFetch rule. {where}. {_KNOWN}")
    if not lists.looks_like_a_list(text) or text.lstrip().startswith("<"):
        raise ParseError(None, f"this is in no format that is known. {_KNOWN}")
    return ImportFormat.LIST
