"""Recognising what a sandbox must not be handed. This catches the usual accidents; it is not a secret scanner."""

import os
import re
import stat
from pathlib import Path

from egressgate.netpolicy.sandbox.workspace.files import read_or_empty

KIT_PREFIX = ".egressgate-kit-"
"""The start of the name of a folder that holds a running sandbox's token."""

_NAMES = re.compile(
    r"\.(ssh|aws|azure|gnupg|kube|netrc|git-credentials|pypirc|pgpass|vault-token|terraformrc|envrc)"
    r"|id_(rsa|dsa|ecdsa|ed25519)(_sk)?"
    r"|\.env(\.(?!example$|sample$|template$|dist$).+)?"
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
_LOGINS = {".credentials.json": re.compile(rb'"claudeAiOauth"'), "auth.json": re.compile(rb'"OPENAI_API_KEY"\s*:')}
"""The files by which a coding agent's folder is known, wherever it has been moved."""


def is_credential(path: str) -> bool:
    """Return whether the path's name alone marks it as a credential."""
    return _NAMES.fullmatch(path.rpartition("/")[2]) is not None or path.endswith(_PATHS)


def holds_a_login(folder: Path) -> bool:
    """Return whether the folder is one in which a coding agent keeps its login and its settings."""
    return any(token.search(read_or_empty(Path(os.path.realpath(folder / name)))) for name, token in _LOGINS.items())


def danger_of(entry: os.DirEntry[str], harmless: bool) -> str | None:
    """Describe a folder's entry if a sandbox must not have it. Links are harmless, as they resolve in the container."""
    if entry.is_symlink():
        return None
    if not entry.is_dir() and not entry.is_file():
        # A read-only mount does not stop a connection, and a socket may be Docker's under any name.
        return "a socket" if stat.S_ISSOCK(entry.stat().st_mode) else "a pipe or a device"
    if harmless and not entry.name.startswith(KIT_PREFIX):
        return None
    if is_credential(entry.path) and not (entry.is_dir() and entry.name.startswith(".env")):
        return "a credential"
    return "a file with a credential in it" if entry.is_file() and holds_a_token(entry.path) else None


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
