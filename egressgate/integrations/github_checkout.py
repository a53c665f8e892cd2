"""Keeping a job's checkout from governing its own sandbox. In a pull request, a stranger wrote every file there."""

import base64
import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

import msgspec

from egressgate.netpolicy.sandbox.workspace.mounts import Mode, split_mode
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.programs import find_program


def choose_policy(inputs: Mapping[str, str]) -> Path:
    """Return the policy's file. For a pull request, that is in a clone of the base branch, with all that it names."""
    if inputs["policy_from"] not in ("base", "checkout"):
        raise SetupError(f"The input `policy-from` is base or checkout, not {inputs['policy_from']!r}.")
    policy = _as_written(inputs["working_directory"], inputs["policy"])
    branch = _base_branch() if inputs["policy_from"] == "base" else None
    if not branch or not policy.is_relative_to(_workspace()):
        return policy
    # The outermost repository is the one that was checked out. An inner one may be a submodule of the pull request's.
    around = [folder for folder in reversed(policy.parents) if folder.is_relative_to(_workspace())]
    inside = policy.relative_to(next((folder for folder in around if (folder / ".git").exists()), _workspace()))
    on_base = _clone(branch, inputs["token"]) / inside
    if not on_base.exists():
        raise SetupError(
            f"A pull request gets the policy of its base branch, and {branch} has no {inside}. Merge the policy first. "
            "If it is checked out from another repository, set `policy-from: checkout`."
        )
    return on_base


def choose_state_folder() -> Path:
    """Return a state folder outside the checkout, which the job's steps share."""
    for name in ("EGRESSGATE_STATE_DIR", "EGRESSGATE_SECRETS"):
        if (named := os.environ.get(name)) and _as_written(Path.cwd(), named).is_relative_to(_workspace()):
            raise SetupError(f"{name} is in the checkout, whose files must not choose secrets. Use $RUNNER_TEMP.")
    named = os.environ.get("EGRESSGATE_STATE_DIR")
    return Path(named).absolute() if named else Path(os.environ["RUNNER_TEMP"], "egressgate-state")


def require_no_link_out(inputs: Mapping[str, str]) -> None:
    """Raise if a link in the checkout would give the sandbox another of the runner's folders as its workspace."""
    folder = _as_written(inputs["working_directory"], split_mode(inputs["workspace"], Mode.READ_ONLY)[0])
    if folder.is_relative_to(_workspace()) and not folder.resolve().is_relative_to(_workspace().resolve()):
        raise SetupError(f"{folder} leads out of the checkout, to {folder.resolve()}. If you mean that, name it.")


def _workspace() -> Path:
    return Path(os.environ["GITHUB_WORKSPACE"])


def _as_written(*parts: str | Path) -> Path:
    """Return a path from the job's workspace, with no link followed."""
    return Path(os.path.normpath(_workspace().joinpath(*parts)))


def _base_branch() -> str | None:
    """Return the branch that the job's code is meant for, if that code may be a pull request's."""
    match msgspec.json.decode(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes()):
        case {"pull_request": {"base": {"ref": str(branch)}}}:
            return branch
        case {"merge_group": {"base_ref": str(ref)}}:
            return ref.removeprefix("refs/heads/")
        case {"issue": {"pull_request": _}} | {"workflow_run": {"event": "pull_request"}} as event:
            return str(event["repository"]["default_branch"])  # These do not name the base.
    return None


def _clone(branch: str, token: str) -> Path:
    """Clone the branch, once for a job. The checkout may lack it, and an earlier script could have forged it there."""
    folder, server = Path(os.environ["RUNNER_TEMP"], "egressgate-base"), os.environ["GITHUB_SERVER_URL"]
    if folder.exists():
        return folder
    if not (git := find_program("git")):
        raise SetupError("git is needed to fetch the policy of the base branch. Install it.")
    login = base64.b64encode(f"x-access-token:{token}".encode()).decode()
    variables = {
        "GIT_CONFIG_COUNT": "1" if token else "0",
        "GIT_CONFIG_KEY_0": f"http.{server}/.extraheader",
        "GIT_CONFIG_VALUE_0": f"Authorization: Basic {login}",
        "GIT_TERMINAL_PROMPT": "0",
        "GIT_LFS_SKIP_SMUDGE": "1",
    }
    url = f"{server}/{os.environ['GITHUB_REPOSITORY']}"
    result = subprocess.run(
        [git, "clone", "--quiet", "--depth=1", f"--branch={branch}", "--", url, folder],
        cwd=folder.parent,
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if result.returncode:
        raise SetupError(
            f"Cannot fetch the policy of the base branch {branch} ({os.fsdecode(result.stderr).strip()}). "
            "Give the job the permission `contents: read`."
        )
    return folder
