"""Making git leave hidden and frozen files alone, so that it neither fails on them nor records them as changed.

Tracked files get the index's skip-worktree bit while any sandbox runs. Untracked ones are listed in a record, which
the sandbox sees in place of `info/exclude`. The record also says which bits are ours to clear.
"""

import json
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.private import private_folder
from egressgate.netpolicy.sandbox.workspace import files, git, placeholders
from egressgate.proxy.common.errors import SetupError

RECORD = "egressgate-exclude"
_MARKED = b"# skip-worktree "
_MAX_INDEX = 2**31
_MAX_RECORD = 2**26
_PATIENCE = 3


@contextmanager
def recorded(repository: git.Repository, names: Sequence[str], owner: User) -> Iterator[None]:
    """Hold the repository's record, with these paths of its work tree among the excluded."""
    record = repository.folder / RECORD
    with placeholders.held(record, b"", owner):
        patterns = [b"/" + re.sub(rb"[^\w./-]", _escaped, os.fsencode(name)) for name in names]
        own = files.read_or_empty(repository.common / "info/exclude")
        wanted = b"\n".join([placeholders.NOTE.rstrip(), own, *patterns])
        if wanted not in files.read(record, _MAX_RECORD):
            _append(record, wanted)
        yield


def mark(repository: git.Repository, names: Sequence[str], owner: User) -> None:
    """Set the bit of each tracked file at or below these paths. Raises `GitFailed` or `OSError`."""

    def note(unmarked: list[str]) -> None:
        _append(repository.folder / RECORD, b"\n".join(_MARKED + json.dumps(name).encode() for name in unmarked))

    _set_bits(repository, names, True, owner, note)


def unmark_if_unheld(repository: git.Repository, owner: User) -> None:
    """Clear our bits and remove the record, unless another sandbox needs them. If this raises, the record stays."""
    record = repository.folder / RECORD
    with placeholders.unheld(record) as free:
        if free:
            names = []
            for line in files.read(record, _MAX_RECORD).splitlines():
                if line.startswith(_MARKED):
                    with suppress(ValueError, RecursionError):
                        names.append(str(json.loads(line.removeprefix(_MARKED))))
            if names:
                _set_bits(repository, names, False, owner, lambda _: None)
            files.unlink(record)


def _escaped(byte: re.Match[bytes]) -> bytes:
    return b"?" if byte[0] in b"\r\n" else b"\\" + byte[0]


def _append(record: Path, lines: bytes) -> None:
    with os.fdopen(files.open_entry(record, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as file:
        file.write(lines + b"\n")


def _set_bits(
    repository: git.Repository, names: Sequence[str], skip: bool, owner: User, before: Callable[[list[str]], None]
) -> None:
    """Git edits a copy of the index, in a repository of our own that has no configuration and no hooks."""
    index = repository.folder / "index"
    if not os.path.lexists(index):
        return
    with _scratch_folder() as scratch:
        run, copy = _scratch_repository(scratch, repository), scratch / "index"

        def to_change() -> list[str]:
            copy.write_bytes(files.read(index, _MAX_INDEX))
            listed = os.fsdecode(run("ls-files", "-t", "-z")).split("\0")
            exact, folders = set(names), tuple(f"{name}/" for name in names)
            tagged = (entry[2:] for entry in listed if entry.startswith("H" if skip else "S"))
            return [name for name in tagged if name in exact or name.startswith(folders)]

        if not to_change():
            return
        with _replacing(index, owner) as replacement:
            before(changing := to_change())
            flag = "--skip-worktree" if skip else "--no-skip-worktree"
            run("update-index", flag, "-z", "--stdin", stdin=b"".join(os.fsencode(name) + b"\0" for name in changing))
            replacement(copy.read_bytes())


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Git runs what its configuration says, so this must not be in a TMPDIR that a sandbox can write."""
    try:
        with private_folder(".egressgate-git-") as folder:
            yield folder
    except SetupError as error:
        raise git.GitFailed(str(error).removesuffix(".")) from None


def _scratch_repository(scratch: Path, repository: git.Repository) -> Callable[..., bytes]:
    text = files.read_or_empty(repository.common / "config")
    if re.search(rb"(?im)^\s*sparse\w*\s*=\s*true", text + files.read_or_empty(repository.folder / "config.worktree")):
        raise git.GitFailed("it is a sparse checkout, in which git keeps those bits itself")
    hashed_by = "sha256" if re.search(rb"(?im)^\s*objectformat\s*=\s*sha256", text) else "sha1"
    for name in ("objects", "refs", "tree"):
        (scratch / name).mkdir()
    (scratch / "HEAD").write_text("ref: refs/heads/main\n")
    (scratch / "config").write_text(
        f"[core]\nrepositoryformatversion = 1\nsplitIndex = false\n[extensions]\nobjectformat = {hashed_by}\n"
    )
    for part in repository.folder.glob("sharedindex.*"):
        (scratch / part.name).write_bytes(files.read(part, _MAX_INDEX))
    variables = {"GIT_DIR": str(scratch), "GIT_WORK_TREE": str(scratch / "tree")}
    variables |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    return lambda *words, stdin=b"": git.run(*words, stdin=stdin, variables=variables)


@contextmanager
def _replacing(index: Path, owner: User) -> Iterator[Callable[[bytes], object]]:
    """Lock the index as git does, and yield a function that takes its new content."""
    lock, deadline = index.with_name("index.lock"), time.monotonic() + _PATIENCE
    while True:
        try:
            descriptor = files.open_entry(lock, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
            break
        except FileExistsError:
            if time.monotonic() > deadline:
                raise git.GitFailed(f"{lock} exists") from None
            time.sleep(0.02)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file.write
            file.flush()
            status = index.lstat()
            files.give(descriptor, owner)
            os.fchmod(descriptor, status.st_mode & 0o666)
            # Git looks again at files that are as new as the index. A later time would hide a change to one.
            os.utime(descriptor, ns=(status.st_atime_ns, status.st_mtime_ns))
        with files.parent_of(index) as folder:
            os.rename(lock.name, index.name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        files.unlink(lock)
        raise
