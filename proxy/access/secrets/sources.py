"""The operator's secrets file: where each secret comes from, and which hosts may have it."""

import shlex
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.common.units import parse_count, parse_duration
from egressgate.proxy.policy.destination import Host, parse_host, parse_issuer_url
from egressgate.proxy.policy.load.document import Node, load_document
from egressgate.proxy.policy.load.files import ON_DISK, Files
from egressgate.proxy.policy.load.problems import ParseError
from egressgate.proxy.policy.load.values import (
    SECRET_NAME,
    read_choice,
    read_list,
    read_mapping,
    read_parsed,
    read_text,
)

MAX_SIZE = 16 * 2**20
_KINDS = ("env", "file", "command")
_MINTED = ("oauth2", "github_app", "aws")
_COMMAND_CACHE = 300.0


class OAuth2(Struct, frozen=True):
    token_url: str
    client_id: str
    scopes: tuple[str, ...]
    audience: str | None
    login_in_form: bool


class GithubApp(Struct, frozen=True):
    app_id: str
    installation: int
    repositories: tuple[str, ...]
    permissions: tuple[tuple[str, str], ...]
    api_url: str


class Aws(Struct, frozen=True):
    role_arn: str | None = None
    external_id: str | None = None
    profile: str | None = None
    region: str = "us-east-1"
    sts_url: str | None = None


class Source(Struct, frozen=True):
    """With `mint`, what comes from `env`, `file` or `command` is the client's secret or the App's key."""

    mint: OAuth2 | GithubApp | Aws | None = None
    env: str | None = None
    file: Path | None = None
    command: tuple[str, ...] = ()
    folder: Path | None = None
    """Where the command runs, which is beside the secrets file. A project's files would get a say in what it runs."""
    cache: float = 1.0
    hosts: frozenset[Host] | None = None


def load_sources(path: Path, files: Files = ON_DISK, *, optional: bool = False) -> dict[str, Source]:
    """Read the secrets file. If it is `optional` and missing, there are no secrets."""
    read = partial(_read_sources, folder=path.absolute().parent)
    return load_document(path, "the secrets file", read, MAX_SIZE, files, if_missing={} if optional else None)


def _read_sources(document: Node, folder: Path) -> dict[str, Source]:
    section = read_mapping(document, "the secrets file", ["secrets"]).get("secrets", document)
    if not isinstance(section.value, dict):
        raise ParseError(section.line, "under `secrets:` go names, each with `env`, `file` or `command`.")
    for name, entry in section.value.items():
        if not SECRET_NAME.fullmatch(name):
            raise ParseError(entry.line, "a secret's name is up to 64 letters, digits, dots, hyphens and underscores.")
    return {name: _read_source(entry.node, folder) for name, entry in section.value.items()}


def _read_source(node: Node, folder: Path) -> Source:
    fields = read_mapping(node, "a secret", (*_KINDS, *_MINTED, "cache", "hosts"))
    if len(kinds := fields.keys() & {*_KINDS, *_MINTED}) != 1:
        raise ParseError(
            node.line, "a secret comes from exactly one of `env`, `file`, `command`, `oauth2`, `github_app` and `aws`."
        )
    hosts = frozenset(read_parsed(item, "hosts", parse_host) for item in read_list(fields.get("hosts")))
    if "hosts" in fields and not hosts:
        raise ParseError(fields["hosts"].line, "`hosts` is empty. List one, or remove the key to mean any.")
    if (kind := kinds.pop()) in _MINTED:
        if "cache" in fields:
            raise ParseError(fields["cache"].line, "a minted secret is kept for as long as it lasts. Remove `cache`.")
        read = {"oauth2": _read_oauth2, "github_app": _read_github_app, "aws": _read_aws}[kind]
        return replace(read(fields[kind], folder), hosts=hosts or None)
    source = _read_stored(fields, folder)
    usual_cache = _COMMAND_CACHE if source.command else source.cache
    cache = read_parsed(fields["cache"], "cache", parse_duration) if "cache" in fields else usual_cache
    return replace(source, cache=cache, hosts=hosts or None)


def _read_stored(fields: Mapping[str, Node], folder: Path) -> Source:
    return Source(
        env=read_text(fields["env"], "env") if "env" in fields else None,
        file=folder / read_text(fields["file"], "file") if "file" in fields else None,
        command=_read_command(fields["command"]) if "command" in fields else (),
        folder=folder if "command" in fields else None,
    )


def _read_inner(node: Node, key: str, folder: Path) -> Source:
    """No error quotes the value, since the author may have pasted the secret itself."""
    if not isinstance(node.value, dict) or len(node.value) != 1:
        raise ParseError(node.line, f"`{key}` says where that is kept, as in {{env: NAME}} or {{file: PATH}}.")
    return _read_stored(read_mapping(node, f"`{key}`", _KINDS), folder)


def _read_settings(node: Node, kind: str, required: Sequence[str], optional: Sequence[str]) -> dict[str, Node]:
    fields = read_mapping(node, f"`{kind}`", (*required, *optional))
    if missing := [key for key in required if key not in fields]:
        raise ParseError(node.line, f"`{kind}` needs `{missing[0]}`.")
    return fields


def _read_oauth2(node: Node, folder: Path) -> Source:
    fields = _read_settings(
        node, "oauth2", ("token_url", "client_id", "client_secret"), ("scopes", "audience", "login")
    )
    client = OAuth2(
        read_parsed(fields["token_url"], "token_url", parse_issuer_url),
        read_text(fields["client_id"], "client_id"),
        tuple(read_text(item, "scopes") for item in read_list(fields.get("scopes"))),
        read_text(fields["audience"], "audience") if "audience" in fields else None,
        "login" in fields and read_choice(fields["login"], "login", ["basic", "form"]) == "form",
    )
    return replace(_read_inner(fields["client_secret"], "client_secret", folder), mint=client)


def _read_github_app(node: Node, folder: Path) -> Source:
    optional = ("repositories", "permissions", "api_url")
    fields = _read_settings(node, "github_app", ("app_id", "installation", "key"), optional)
    for key in ("repositories", "permissions"):
        if key in fields and not fields[key].value:
            raise ParseError(
                fields[key].line, f"`{key}` is empty. List one, or remove the key to mean all of the App's."
            )
    if not isinstance(permissions := fields["permissions"].value if "permissions" in fields else {}, dict):
        raise ParseError(fields["permissions"].line, "write `permissions` as in {contents: write}.")
    app = GithubApp(
        read_text(fields["app_id"], "app_id"),
        read_parsed(fields["installation"], "installation", parse_count),
        tuple(read_parsed(item, "repositories", _parse_repository) for item in read_list(fields.get("repositories"))),
        tuple((name, read_choice(each.node, name, ["read", "write", "admin"])) for name, each in permissions.items()),
        read_parsed(fields["api_url"], "api_url", parse_issuer_url)
        if "api_url" in fields
        else "https://api.github.com",
    )
    return replace(_read_inner(fields["key"], "key", folder), mint=app)


def _parse_repository(text: str) -> str:
    if "/" in text:
        raise ValueError("write the repository's name without its owner")
    return text


def _read_aws(node: Node, folder: Path) -> Source:
    fields = {} if node.value is None else read_mapping(node, "`aws`", Aws.__struct_fields__)
    given = {key: read_parsed(each, key, parse_issuer_url if key == "sts_url" else str) for key, each in fields.items()}
    return Source(mint=Aws(**given))


def _read_command(node: Node) -> tuple[str, ...]:
    """A list of words, or one line that is split as a shell would split it. No shell runs."""
    if isinstance(node.value, list) and node.value:
        return tuple(read_text(word, "command") for word in node.value)
    try:
        return tuple(shlex.split(read_text(node, "command")))
    except ValueError:
        raise ParseError(node.line, "a quote in `command` is not closed.") from None
