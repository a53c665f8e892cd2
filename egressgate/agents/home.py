"""An agent's lasting home: its name, and the files that are put there before the agent starts.

Earlier sandboxes controlled that folder, and one may be running in it now. So it is written only through `Home`, which
follows no link, and what is there decides nothing but whether to write it again.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from egressgate.netpolicy.sandbox.homes import Home
from egressgate.netpolicy.sandbox.private import home as users_home
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.governing import trace
from egressgate.proxy.common.units import format_size
from egressgate.proxy.policy.credentials import PLACEHOLDER
from egressgate.proxy.policy.load.files import ON_DISK

MAX_INSTRUCTIONS = 2**20
_FIELD = re.compile(r"\$\{(?:placeholder|project)\}")
_LAST_COPIED = ".instructions.sha256"
_MOVED_BY = {".claude": "CLAUDE_CONFIG_DIR", ".codex": "CODEX_HOME"}


def name_for(profile: str, project: Path, *, subscription: bool) -> str:
    """Return the name of the agent's identity and of its home.

    A subscription has its own, so that rules can be for it alone, and a sandbox with a key never holds its token.
    """
    readable = "-".join(re.findall(r"[A-Za-z0-9]+", project.name))[:20].strip("-") or "project"
    return f"{profile}{'.subscription' * subscription}-{readable}-{hashlib.sha256(bytes(project)).hexdigest()[:8]}"


def furnish(home: Home, project: Path, files: Mapping[str, str], instructions: str | None) -> None:
    """Write the profile's files where they are missing or empty, and the user's instructions if they have changed."""
    values = {"${placeholder}": PLACEHOLDER, "${project}": json.dumps(str(project), ensure_ascii=False)}
    for path, text in files.items():
        if not home.read(path):
            home.write(path, os.fsencode(_FIELD.sub(lambda found: values[found[0]], text) + "\n"))
    if instructions and (content := _read_instructions(instructions, project)) is not None:
        # What the agent has added to its copy stays for as long as the user's own file is unchanged.
        digest = hashlib.sha256(content).hexdigest().encode()
        if home.read(_LAST_COPIED) != digest or not home.read(instructions):
            home.write(instructions, content)
            home.write(_LAST_COPIED, digest)


def _read_instructions(path: str, project: Path) -> bytes | None:
    folder, _, rest = path.partition("/")
    moved = Path(os.path.expanduser(os.environ.get(_MOVED_BY.get(folder, ""), "")))  # noqa: PTH111 - It cannot raise.
    source = (moved if moved.is_absolute() else users_home() / folder) / rest
    steps = [Path(step.path) for step in trace(source).steps]
    if any(step.is_relative_to(project) and step.is_symlink() for step in steps):
        return None  # The file is a link into the project, where a sandbox may have put a link to any other file.
    try:
        content = ON_DISK.read(source, MAX_INSTRUCTIONS + 1)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise SetupError(f"Cannot read your instructions {source}: {error.strerror}.") from None
    if len(content) > MAX_INSTRUCTIONS:
        raise SetupError(f"Your instructions {source} are over {format_size(MAX_INSTRUCTIONS)}. Shorten them.")
    return content
