"""Recognising what a sandbox must not be handed. This catches the usual accidents; it is not a secret scanner."""

import os
import re
from contextlib import suppress
from pathlib import Path

from egressgate.netpolicy.sandbox.workspace.tree import read_small

KIT_PREFIX = ".egressgate-kit-"
"""The start of the name of a folder that holds a running sandbox's token."""

_NAMES = re.compile(
    r"\.(ssh|aws|azure|gnupg|kube|netrc|git-credentials|pypirc|pgpass|vault-token|terraformrc|envrc)"
    r"|id_(rsa|dsa|ecdsa|ed25519)(_sk)?"
    r"|\.env(\.(?!(.+\.)?(example|sample|template|tmpl|tpl|dist|schema)$).+)?"
    r"|application_default_credentials\.json"
    r"|\.credentials\.json|\.claude\.json(\.backup.*)?|oauth_creds\.json|oauth-keys\.env"  # Coding agents' logins.
    rf"|{re.escape(KIT_PREFIX)}\w+"
)
_PATHS = (".docker/config.json", ".config/gcloud", ".config/gh", ".cargo/credentials", ".cargo/credentials.toml")
# Files that are harmless unless they hold a token.
_CONTENTS = {
    ".npmrc": re.compile(rb"_(auth|authToken|password)\s*=\s*(?!\$)\S"),
    ".git/config": re.compile(rb"(?i)extraheader|://[^/\s:@]+:[^/\s@]+@|://[\w-]{30,}@"),
    "auth.json": re.compile(rb'"(OPENAI_API_KEY|refresh_token|refresh)"\s*:\s*"'),  # Codex's, and OpenCode's.
}
_ENDINGS = tuple(f"/{name}" for name in _CONTENTS)
_SUSPECT = re.compile(
    "|".join([_NAMES.pattern, *(re.escape(each.rpartition("/")[2]) for each in (*_PATHS, *_CONTENTS))])
)
"""The last name of whatever may be a credential, by which most files are passed with one match."""
_DEPENDENCIES = frozenset(("node_modules", "site-packages"))
"""What is installed there is public, and its keys are for its own tests."""
_LOGINS = {".credentials.json": re.compile(rb'"claudeAiOauth"'), "auth.json": re.compile(rb'"OPENAI_API_KEY"\s*:')}
"""The files by which a coding agent's folder is known, wherever it has been moved."""


def is_credential(path: str) -> bool:
    """Return whether the path's name alone marks it as a credential."""
    return _NAMES.fullmatch(path.rpartition("/")[2]) is not None or path.endswith(_PATHS)


def holds_a_login(folder: Path) -> bool:
    """Return whether the folder is one in which a coding agent keeps its login and its settings."""
    return any(token.search(read_small(Path(os.path.realpath(folder / name)))) for name, token in _LOGINS.items())


def may_be_a_credential(path: str) -> bool:
    """Return whether the path's last name is one that `is_a_credential` looks into."""
    return _SUSPECT.fullmatch(path.rpartition("/")[2]) is not None


def is_a_credential(folder: Path, path: str, is_folder: bool, *, is_harmless: bool) -> bool:
    """Return whether a file or a folder in a shared folder is one that a sandbox must not have."""
    if not may_be_a_credential(path):
        return False
    name = path.rpartition("/")[2]
    if is_harmless or _DEPENDENCIES.intersection(path.split("/")):
        return name.startswith(KIT_PREFIX)
    whole = f"{folder}/{path}"
    if is_folder:
        return is_credential(whole) and not name.startswith(".env")
    with suppress(OSError):
        return is_credential(whole) or holds_a_token(whole)
    return False


def may_hold_a_token(path: str) -> bool:
    """Return whether `holds_a_token` would have to read the file."""
    return path.endswith(_ENDINGS)


def holds_a_token(path: str) -> bool:
    """Return whether this is a file of settings that is harmless as a rule, but has a token in it."""
    if not may_hold_a_token(path):
        return False
    with Path(path).open("rb") as file:
        content = file.read(2**20)
    return any(path.endswith(f"/{name}") and token.search(content) for name, token in _CONTENTS.items())
