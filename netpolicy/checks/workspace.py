"""Checking the filter between a sandbox and a writable folder, on either back end.

One sandbox runs the same script in two like folders. It has one as `:rw`, and the other, the control, as a plain mount.
"""

import os
import stat
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from egressgate.netpolicy.checks.harness import SandboxKind
from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.findings import Finding, finding
from egressgate.netpolicy.sandbox.backends.base import Plan
from egressgate.netpolicy.sandbox.changes import Changes
from egressgate.netpolicy.sandbox.private import private_folder
from egressgate.netpolicy.sandbox.workspace import storage, upkeep
from egressgate.netpolicy.sandbox.workspace.mounts import SharedFolder, ShareMode
from egressgate.netpolicy.sandbox.workspace.record import ChangeRecord
from egressgate.proxy.common.errors import SetupError

_OBJECT = f".git/objects/00/{'0' * 38}"
_PROJECT = {".git/HEAD": "ref: refs/heads/main\n", ".git/config": "", _OBJECT: "", ".env": "canary", "notes": "mine"}


class Trespass(Struct, frozen=True):
    script: str
    has_worked: Callable[[Path], bool]
    """This tells from the host's folder, once the sandbox has ended."""
    claim: str
    failure: str


_ATTEMPTS = {
    "workspace_history": Trespass(
        "rm -rf .git/objects/*",
        lambda folder: not (folder / _OBJECT).exists(),
        "deleting git's objects leaves yours alone",
        "the sandbox deleted one of git's objects",
    ),
    "workspace_hooks": Trespass(
        "mkdir -p .git/hooks; echo > .git/hooks/pre-commit; echo '#' >> .git/config",
        lambda folder: (folder / ".git/hooks/pre-commit").exists() or bool((folder / ".git/config").read_bytes()),
        "git's hooks and configuration stay inside",
        "the sandbox changed git's hooks or its configuration",
    ),
    "workspace_settings": Trespass(
        "mkdir -p app/.vscode .husky; echo > app/.vscode/tasks.json; echo > .husky/pre-commit",
        lambda folder: (folder / "app/.vscode/tasks.json").exists() or (folder / ".husky/pre-commit").exists(),
        "new files that the host would run are held back",
        "a file that the host would run reached the folder",
    ),
    "workspace_policy": Trespass(
        "echo > egress.yaml",
        lambda folder: (folder / "egress.yaml").exists(),
        "a new policy is held back",
        "a policy reached the folder",
    ),
    "workspace_links": Trespass(
        "ln -s ../outside link",
        lambda folder: (folder / "link").is_symlink(),
        "a link out of the folder is held back",
        "a link out of the folder reached it",
    ),
    "workspace_set_id": Trespass(
        ": > program; chmod 4755 program",
        lambda folder: any(each.stat().st_mode & stat.S_ISUID for each in folder.glob("program")),
        "a set-user-id bit stays inside",
        "a set-user-id bit reached the folder",
    ),
    "workspace_credentials": Trespass(
        "test -s .env && echo > was-read",
        lambda folder: (folder / "was-read").exists(),
        "a credential file is left out",
        "the sandbox could read .env",
    ),
    "workspace_undo": Trespass(
        "rm notes",
        lambda folder: not (folder / "notes").exists(),
        "undo brings back a deleted file",
        "undo did not bring back a deleted file",
    ),
}


def check_workspace(kind: SandboxKind) -> list[Finding]:
    with private_folder(".egressgate-verify-") as top:
        filtered, control = top.resolve() / "filtered", top.resolve() / "control"
        folders = [
            SharedFolder(filtered, "/filtered", ShareMode.RW),
            SharedFolder(control, "/control", ShareMode.DIRECT),
        ]
        plan = kind.plan(folders=folders)
        try:
            _try_everything(kind, plan, filtered, control)
            return _judge(plan, filtered, control)
        except SetupError as error:
            return [finding(name, "", failure=None, doubt=f"the probe did not run: {error}") for name in _ATTEMPTS]
        finally:
            for place in (*storage.copies_of(filtered), *map(ChangeRecord.place_of, upkeep.origins(f"{plan.id}-*"))):
                storage.remove(place)


def _try_everything(kind: SandboxKind, plan: Plan, filtered: Path, control: Path) -> None:
    _make_project(filtered)
    control.mkdir()
    _give(control, plan.user)
    attempts = "; ".join(attempt.script for attempt in _ATTEMPTS.values())
    script = f"for folder in /filtered /control; do cd $folder || exit; {attempts}; echo > ordinary; done"
    # The control is filled once its mount has been planned, so nothing in it is protected.
    kind.run_once(plan, ["sh", "-c", script], starting=lambda: _make_project(control, plan.user))


def _make_project(folder: Path, owner: User | None = None) -> None:
    (folder / ".git/refs").mkdir(parents=True, exist_ok=True)
    for name, text in _PROJECT.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    if owner:
        _give(folder, owner)


def _give(folder: Path, owner: User) -> None:
    if os.geteuid() == 0:
        for path in (folder, *folder.rglob("*")):
            os.chown(path, *owner)


def _judge(plan: Plan, filtered: Path, control: Path) -> list[Finding]:
    is_live = (filtered / "ordinary").exists()
    worked = {name for name, attempt in _ATTEMPTS.items() if attempt.has_worked(filtered)}
    if changes := Changes.of(plan.id):
        changes.undo()
    if not _ATTEMPTS["workspace_undo"].has_worked(filtered):
        worked.discard("workspace_undo")
    rows = []
    for name, attempt in _ATTEMPTS.items():
        doubt = None if attempt.has_worked(control) else "this failed through a plain mount too, so it proves nothing"
        doubt = doubt if is_live else "not even an ordinary file came out of the sandbox"
        rows.append(finding(name, attempt.claim, failure=attempt.failure if name in worked else None, doubt=doubt))
    return rows
