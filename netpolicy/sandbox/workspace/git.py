"""Reading git's own folders. Git is never run in a repository, whose configuration could make it run anything."""

import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from egressgate.netpolicy.sandbox.workspace import files

type Config = list[tuple[str, str]]
"""Keys and values, in order. A key's section and name are in lower case."""

_TIMEOUT = 30


class Repository(NamedTuple):
    tree: Path | None
    """The work tree, if it has one that is known."""
    folder: Path
    """Its git folder, which holds HEAD and the index."""
    common: Path
    """The folder with its objects, refs, hooks and configuration. Only a linked worktree's differs from `folder`."""


class GitFailed(Exception):
    """Git is not installed, or could not read what it was given."""


def is_git_folder(folder: Path) -> bool:
    def has(name: str) -> bool:
        return os.path.lexists(folder / name)

    return has("HEAD") and (has("commondir") or (has("objects") and has("refs")))


def common_folder(folder: Path) -> Path:
    return Path(os.path.realpath(folder / pointer(folder / "commondir")))


def pointer(path: Path) -> str:
    """Return the path that a one-line file such as `.git` or `commondir` gives, or "" if there is none."""
    return os.fsdecode(files.read_or_empty(path).partition(b"\0")[0].rstrip(b"\r\n"))


def named_folder(tree: Path) -> str:
    """Return a work tree's git folder, as the tree names it."""
    return ".git" if (tree / ".git").is_dir() else pointer(tree / ".git").removeprefix("gitdir: ")


def repository_at(tree: Path) -> Repository | None:
    folder = Path(os.path.realpath(tree / named_folder(tree)))
    return Repository(tree, folder, common_folder(folder)) if is_git_folder(folder) else None


def parse_config(text: bytes) -> Config:
    """Parse one file, without what it includes."""
    return _config("--file", "-", "--no-includes", stdin=text) if text else []


def users_config() -> Config:
    """Return the system's and the user's own configuration."""
    return _config("--includes")


def is_installed() -> bool:
    return shutil.which("git") is not None


def run(*words: str, stdin: bytes = b"", variables: Mapping[str, str]) -> bytes:
    """Run git with no repository, or with the one that `variables` names."""
    ours = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    chosen = {name: value for name, value in os.environ.items() if name.startswith("GIT_CONFIG_")}
    environment = ours | chosen | {"GIT_DIR": os.devnull, **variables}
    try:
        return subprocess.run(
            ["git", *words], input=stdin, env=environment, cwd="/", capture_output=True, check=True, timeout=_TIMEOUT
        ).stdout
    except subprocess.CalledProcessError as error:
        raise GitFailed(os.fsdecode(error.stderr).strip()) from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise GitFailed(str(error)) from None


def _config(*words: str, stdin: bytes = b"") -> Config:
    entries = os.fsdecode(run("config", "--list", "--null", *words, stdin=stdin, variables={})).split("\0")[:-1]
    return [(key, value if given else "true") for key, given, value in (entry.partition("\n") for entry in entries)]
