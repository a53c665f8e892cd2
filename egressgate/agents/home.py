"""An agent's lasting home: its name, and the files that are put there before the agent starts.

Earlier sandboxes controlled that folder, and one may be running in it now. So no link is followed there, and nothing
there is read.
"""

import hashlib
import json
import os
import re
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from egressgate.netpolicy.sandbox.private import home as users_home
from egressgate.netpolicy.sandbox.workspace.tree import Tree, lineage
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.units import format_size
from egressgate.proxy.policy.credentials import PLACEHOLDER
from egressgate.proxy.policy.load.files import ON_DISK

MAX_INSTRUCTIONS = 2**20
_MOVED_BY = {".claude": "CLAUDE_CONFIG_DIR", ".codex": "CODEX_HOME"}


def name_for(profile: str, project: Path, *, subscription: bool) -> str:
    """Return the name of the agent's identity and of its home.

    A subscription has its own, so that rules can be for it alone, and a sandbox with a key never holds its token.
    """
    readable = "-".join(re.findall(r"[A-Za-z0-9]+", project.name))[:20].strip("-") or "project"
    return f"{profile}{'.subscription' * subscription}-{readable}-{hashlib.sha256(bytes(project)).hexdigest()[:8]}"


def furnish(home: Path, project: Path, files: Mapping[str, str], instructions: str | None) -> None:
    """Write those of the profile's files that are missing, and the user's instructions if they are newer."""
    try:
        with Tree.of_user(home) as tree:
            for path, text in files.items():
                text = text.replace("${placeholder}", PLACEHOLDER)
                text = text.replace("${project}", json.dumps(str(project), ensure_ascii=False))
                _create(tree, path, os.fsencode(f"{text}\n"))
            if instructions:
                _copy_instructions(tree, instructions)
    except OSError as error:
        raise SetupError(f"Cannot prepare the agent's home {home}: {error.strerror}. Mend it, or delete it.") from None


def _create(tree: Tree, path: str, content: bytes) -> None:
    """Write a file, unless its name is taken or the agent has put something else in the place of its folder."""
    folders = (tree.status(folder) for folder in list(lineage(path))[:-1])
    if all(status is None or stat.S_ISDIR(status.st_mode) for status in folders):
        with suppress(FileExistsError):
            tree.create(path, content)


def _copy_instructions(tree: Tree, path: str) -> None:
    folder, _, rest = path.partition("/")
    moved = os.environ.get(_MOVED_BY.get(folder, ""))
    source = Path(moved or users_home() / folder, rest).expanduser()
    try:
        changed, content = source.stat().st_mtime, ON_DISK.read(source, MAX_INSTRUCTIONS + 1)
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise SetupError(f"Cannot read your instructions {source}: {error.strerror}.") from None
    if len(content) > MAX_INSTRUCTIONS:
        raise SetupError(f"Your instructions {source} are over {format_size(MAX_INSTRUCTIONS)}. Shorten them.")
    copy = tree.status(path)
    if not (copy and stat.S_ISREG(copy.st_mode) and copy.st_mtime >= changed):
        tree.remove(path)
        _create(tree, path, content)
