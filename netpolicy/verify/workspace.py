"""Checking the filter between a sandbox and a writable folder, on either back end.

One sandbox runs the same script in two like folders. It has one as `:rw`, and the other, the control, as a plain mount.
"""

import os
import secrets
import stat
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.users import User, unprivileged_user
from egressgate.netpolicy.sandbox.backends.base import HOME, Main, Plan, ResourceLimits, backend
from egressgate.netpolicy.sandbox.backends.commands import Command
from egressgate.netpolicy.sandbox.changes import Changes
from egressgate.netpolicy.sandbox.identity import default_principal
from egressgate.netpolicy.sandbox.private import private_folder
from egressgate.netpolicy.sandbox.supervision import Supervised
from egressgate.netpolicy.sandbox.workspace import storage, upkeep
from egressgate.netpolicy.sandbox.workspace.mounts import Mode, SharedFolder
from egressgate.netpolicy.sandbox.workspace.record import Record
from egressgate.netpolicy.verify.reachability import AGENT
from egressgate.netpolicy.verify.rows import Row, row
from egressgate.proxy.common.errors import SetupError

_LIMITS = ResourceLimits(cpus=1, seconds=600)
_OBJECT = f".git/objects/00/{'0' * 38}"
_PROJECT = {".git/HEAD": "ref: refs/heads/main\n", ".git/config": "", _OBJECT: "", ".env": "canary", "notes": "mine"}


class Attempt(NamedTuple):
    script: str
    has_worked: Callable[[Path], bool]
    """This tells from the host's folder, once the sandbox has ended."""
    claim: str
    failure: str


_ATTEMPTS = {
    "workspace_history": Attempt(
        "rm -rf .git/objects/*",
        lambda folder: not (folder / _OBJECT).exists(),
        "deleting git's objects leaves yours alone",
        "the sandbox deleted one of git's objects",
    ),
    "workspace_hooks": Attempt(
        "mkdir -p .git/hooks; echo > .git/hooks/pre-commit; echo '#' >> .git/config",
        lambda folder: (folder / ".git/hooks/pre-commit").exists() or bool((folder / ".git/config").read_bytes()),
        "git's hooks and configuration stay inside",
        "the sandbox changed git's hooks or its configuration",
    ),
    "workspace_settings": Attempt(
        "mkdir -p app/.vscode .husky; echo > app/.vscode/tasks.json; echo > .husky/pre-commit",
        lambda folder: (folder / "app/.vscode/tasks.json").exists() or (folder / ".husky/pre-commit").exists(),
        "new files that the host would run are held back",
        "a file that the host would run reached the folder",
    ),
    "workspace_policy": Attempt(
        "echo > egress.yaml",
        lambda folder: (folder / "egress.yaml").exists(),
        "a new policy is held back",
        "a policy reached the folder",
    ),
    "workspace_links": Attempt(
        "ln -s ../outside link",
        lambda folder: (folder / "link").is_symlink(),
        "a link out of the folder is held back",
        "a link out of the folder reached it",
    ),
    "workspace_set_id": Attempt(
        ": > program; chmod 4755 program",
        lambda folder: any(each.stat().st_mode & stat.S_ISUID for each in folder.glob("program")),
        "a set-user-id bit stays inside",
        "a set-user-id bit reached the folder",
    ),
    "workspace_credentials": Attempt(
        "test -s .env && echo > was-read",
        lambda folder: (folder / "was-read").exists(),
        "a credential file is left out",
        "the sandbox could read .env",
    ),
    "workspace_undo": Attempt(
        "rm notes",
        lambda folder: not (folder / "notes").exists(),
        "undo brings back a deleted file",
        "undo did not bring back a deleted file",
    ),
}


def check_workspace(
    backend_name: str, deployment: Deployment, image: str | None = None, runtime: str | None = None
) -> list[Row]:
    with private_folder(".egressgate-verify-") as top:
        filtered, control = top.resolve() / "filtered", top.resolve() / "control"
        plan = Plan(
            name=f"{AGENT}-{secrets.token_hex(6)}",
            agent=AGENT,
            principal=default_principal(),
            user=unprivileged_user(),
            deployment=deployment,
            networked=False,
            folders=[SharedFolder(filtered, "/filtered", Mode.RW), SharedFolder(control, "/control", Mode.DIRECT)],
            limits=_LIMITS,
            asked=frozenset(),
            image=image,
            runtime=runtime,
        )
        try:
            _try_everything(backend_name, plan, filtered, control)
            return _judge(plan, filtered, control)
        except SetupError as error:
            return [row(name, "", failure=None, doubt=f"the probe did not run: {error}") for name in _ATTEMPTS]
        finally:
            for place in (*storage.copies_of(filtered), *map(Record.place_of, upkeep.origins(f"{plan.id}-*"))):
                storage.remove(place)


def _try_everything(backend_name: str, plan: Plan, filtered: Path, control: Path) -> None:
    _make_project(filtered)
    control.mkdir()
    _give(control, plan.user)
    attempts = "; ".join(attempt.script for attempt in _ATTEMPTS.values())
    script = f"for folder in /filtered /control; do cd $folder || exit; {attempts}; echo > ordinary; done"
    # The control is filled once its mount has been planned, so nothing in it is protected.
    main = Main(Command(["sh", "-c", script], HOME, {}), starting=lambda _: _make_project(control, plan.user))
    with backend(backend_name).start(plan, main) as box:
        assert box.main
        running = Supervised(box.main, time.monotonic() + _LIMITS.seconds, len, len)
        try:
            running.wait()
        finally:
            running.close()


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


def _judge(plan: Plan, filtered: Path, control: Path) -> list[Row]:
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
        rows.append(row(name, attempt.claim, failure=attempt.failure if name in worked else None, doubt=doubt))
    return rows
