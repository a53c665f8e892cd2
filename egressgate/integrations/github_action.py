"""The step of `action.yml` that runs a script contained, and reports its refusals in the job summary.

The inputs come as variables, so none is ever part of a script that runs outside the sandbox.
"""

import base64
import html
import os
import secrets
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from egressgate import EgressError, Refusal
from egressgate.netpolicy.docker.compose_files import COMPOSE_FILE, read_stack
from egressgate.netpolicy.sandbox.workspace.mounts import ShareMode, split_mode
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.paths import find_program
from egressgate.proxy.common.text import escape_controls

# The workspace is the working folder, and without -I a module there would be imported outside the sandbox.
_EGRESSGATE = [sys.executable, "-I", "-m", "egressgate"]
# As with GitHub's own steps, the script runs under bash if there is one, and stops at its first failure.
_SHELL = ["sh", "-c", 'command -v bash >/dev/null && exec bash -eo pipefail -c "$1"; exec sh -ec "$1"', "sh"]
_OWN_FAILURE = 125
# GitHub drops a summary of over 1 MiB. Escaping makes a character at most six bytes long.
_MOST_ROWS, _LONGEST_CELL = 100, 400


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
    folder = _as_written(inputs["working_directory"], split_mode(inputs["workspace"], ShareMode.READ_ONLY)[0])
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


def main() -> int:
    inputs = {name[6:].lower(): value for name, value in os.environ.items() if name.startswith("INPUT_")}
    os.environ.pop("INPUT_TOKEN", None)  # Nothing that this starts has a use for it.
    report = Path(tempfile.mkdtemp(prefix="egressgate-", dir=os.environ["RUNNER_TEMP"])) / "refusals.json"
    with _workflow_commands_stopped():
        try:
            status = _run(inputs, report)
        except EgressError as error:
            print(escape_controls(str(error)))
            status = _OWN_FAILURE
    if not (report.exists() and report.stat().st_size):
        _append("GITHUB_STEP_SUMMARY", "### egressgate\n\nWhat was refused is not known. See the step's log.\n")
        return status or _OWN_FAILURE
    refused = msgspec.json.decode(report.read_bytes(), type=list[Refusal])
    _append("GITHUB_STEP_SUMMARY", summary(refused))
    _append("GITHUB_OUTPUT", f"refused={len(refused)}\nrefusals-file={report}\n")
    if refused:
        print(f"::warning title=egressgate::The policy refused {len(refused)} of this step's destinations.")
    return status


def summary(refused: Sequence[Refusal]) -> str:
    """Return the job summary. Its table is one block of HTML, in which Markdown means nothing."""
    if not refused:
        return "### egressgate\n\nNothing was refused.\n"
    rows = ["<tr><th>Refused</th><th>Reason</th><th>Times</th><th>The command that allows it, or why</th></tr>"]
    for refusal in refused[:_MOST_ROWS]:
        cells = (refusal.target, refusal.reason, str(refusal.count), refusal.command or refusal.detail)
        rows.append(f"<tr>{''.join(map(_cell, cells))}</tr>")
    unlisted = len(refused[_MOST_ROWS:])
    rest = f"\nThe step's `refusals-file` has {unlisted} more.\n" if unlisted else ""
    return "\n".join(["### egressgate\n", "<table>", *rows, "</table>", rest])


def _cell(text: str) -> str:
    """A sandbox may have chosen the text. Within `code`, GitHub makes no links of addresses or names."""
    text = escape_controls(text)
    shown = text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}…"
    return f"<td><code>{html.escape(shown)}</code></td>"


def _run(inputs: Mapping[str, str], report: Path) -> int:
    if not inputs["run"].strip():  # GitHub does not enforce `required`.
        raise SetupError("The input `run` is empty. Give it the script to run.")
    flags = _flags(inputs)
    require_no_link_out(inputs)
    state, policy = choose_state_folder(), f"--policy={choose_policy(inputs)}"
    proxy = [f"--state-dir={state}"]
    if inputs["backend"] == "docker":
        # The checkout may have a compose file, which `up` would start, and from which `run` would take its network.
        if _egressgate("up", policy, *proxy, cwd=report.parent):
            return _OWN_FAILURE
        stack = read_stack(state / COMPOSE_FILE)
        proxy += [f"--network={stack.network}", f"--admin={stack.admin}"]
    return _egressgate("run", *proxy, f"--refusals={report}", *flags, policy, "--", *_SHELL, inputs["run"])


def _flags(inputs: Mapping[str, str]) -> list[str]:
    flags = [f"--{name}={inputs[name]}" for name in ("backend", "image", "workspace", "timeout") if inputs[name]]
    flags += [f"--env={_assignment(line.strip())}" for line in inputs["env"].splitlines() if line.strip()]
    match inputs["fail_on_refusal"].lower():
        case "true":
            flags.append("--fail-on-refusal")
        case "false":
            pass
        case other:
            raise SetupError(f"The input `fail-on-refusal` is true or false, not {other!r}.")
    try:
        return flags + shlex.split(inputs["flags"])
    except ValueError as error:
        raise SetupError(f"The input `flags` is quoted as in a shell: {error}.") from None


def _assignment(line: str) -> str:
    if "=" in line:
        return line
    if line not in os.environ:
        raise SetupError(f"The input `env` names {line}, which is not set. Set it, or write {line}=VALUE.")
    return f"{line}={os.environ[line]}"


def _egressgate(*words: str, cwd: Path | None = None) -> int:
    """Run with one stream. The runner reads its two separately, so the other could outlast the stop on commands."""
    command = [*_EGRESSGATE, *words]
    return subprocess.run(command, cwd=cwd, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT).returncode


@contextmanager
def _workflow_commands_stopped() -> Iterator[None]:
    """Make the runner ignore lines such as `::add-mask::`, until it sees a token that no sandbox knows."""
    token = secrets.token_hex(16)
    print(f"::stop-commands::{token}", flush=True)
    try:
        yield
    finally:
        print(f"\n::{token}::", flush=True)


def _append(variable: str, text: str) -> None:
    with Path(os.environ[variable]).open("a", encoding="utf-8") as file:
        file.write(text)


if __name__ == "__main__":
    sys.exit(main())
