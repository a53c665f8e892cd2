"""Recognising what a sandbox must not be handed. This catches the usual accidents; it is not a secret scanner."""

import os
import re
import stat
from pathlib import Path

KIT_PREFIX = ".egressgate-kit-"
"""The start of the name of a folder that holds a running sandbox's token."""

_NAMES = re.compile(
    r"\.(ssh|aws|azure|gnupg|kube|netrc|git-credentials|pypirc|pgpass|vault-token|terraformrc|envrc)"
    r"|id_(rsa|dsa|ecdsa|ed25519)(_sk)?"
    r"|\.env(\.(?!example$|sample$|template$|dist$).+)?"
    r"|application_default_credentials\.json"
    rf"|{re.escape(KIT_PREFIX)}\w+"
)
_PATHS = (".docker/config.json", ".config/gcloud", ".config/gh", ".cargo/credentials", ".cargo/credentials.toml")
# Files that are harmless unless they hold a token.
_CONTENTS = {
    ".npmrc": re.compile(rb"_(auth|authToken|password)\s*=\s*(?!\$)\S"),
    ".git/config": re.compile(rb"(?i)extraheader|://[^/\s:@]+:[^/\s@]+@|://[\w-]{30,}@"),
}


def is_credential(path: str) -> bool:
    """Return whether the path's name alone marks it as a credential."""
    return _NAMES.fullmatch(path.rpartition("/")[2]) is not None or path.endswith(_PATHS)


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
    for ending, token in _CONTENTS.items():
        if entry.path.endswith(f"/{ending}") and entry.is_file():
            with Path(entry.path).open("rb") as file:
                return "a file with a credential in it" if token.search(file.read(2**20)) else None
    return None
