"""Starting a proxy for a folder that has none running. The folder's sandboxes share it, and it ends with the last.

All is decided by locks, which the kernel releases however their holders end. They are in a folder of the state folder:
the folder itself is locked while a proxy is started, each sandbox shares the lock on `users`, and the proxy holds
the lock on `policy`, which names its policy.
"""

import fcntl
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.sandbox.backends import on_demand_proxy
from egressgate.proxy.common.errors import SetupError, trying_to
from egressgate.proxy.common.state import is_locked, locked
from egressgate.proxy.common.text import escape_controls
from egressgate.proxy.server.acceptance import Acceptance
from egressgate.proxy.server.state_folder import open_trusted_state

_FOLDER = "own-proxy"
_TIME_TO_START = 300
_TIME_TO_STOP = 10
_POLL = 0.005


@contextmanager
def a_proxy(
    deployment: Deployment, environment: Mapping[str, str] | None = None, meanwhile: Callable[[], object] = bool
) -> Iterator[Deployment]:
    """Yield the deployment with its proxy running. A proxy that was named, or that someone else started, is used.

    A new one needs a trusted state folder. It has this `environment`, or else ours, and reads its other settings and
    its secrets from that. `meanwhile` is called while it starts.
    """
    folder = deployment.state.path.absolute() / _FOLDER
    # Once the folder exists, the proxy that is found may be one that ends with its sandboxes.
    if deployment.given_admin or (not folder.exists() and _is_running(deployment) and not folder.exists()):
        yield deployment
        return
    state = open_trusted_state(deployment.settings)
    if not folder.exists():
        deployment.settings.load_policy()  # With no policy, no state folder is made.
    state.create()
    with ExitStack() as stack:
        if (acceptance := Acceptance(deployment.settings)).is_required:
            stack.callback(os.close, acceptance.require())  # The sandbox may outlast the command that asked.
        with trying_to(f"use {folder}", "Fix that, or give another --state-dir."):
            folder.mkdir(exist_ok=True)
            for name in ("users", "policy"):
                if not (folder / name).exists():
                    (folder / name).touch()
            stack.callback(_await_end, folder)
            stack.enter_context(locked(folder / "users", fcntl.LOCK_SH))  # This waits for a proxy that is ending.
            with locked(folder):
                if is_locked(folder / "policy"):
                    _require_same_policy(deployment, folder)
                    _await_start(deployment, folder)  # Whoever started it may have died meanwhile.
                elif not _is_running(deployment):
                    _start(deployment, folder, environment)
                    meanwhile()
                    _await_start(deployment, folder)
        yield replace(deployment)  # A copy looks for the proxy afresh.


def has_had_own_proxy(deployment: Deployment) -> bool:
    return (deployment.state.path / _FOLDER).exists()


def would_start_proxy(deployment: Deployment) -> bool:
    """Return whether `a_proxy` would start a proxy, or share one that another sandbox has started."""
    is_shared = is_locked(deployment.state.path / _FOLDER / "policy")
    return not deployment.given_admin and (is_shared or not _is_running(deployment))


def _is_running(deployment: Deployment) -> bool:
    """Return whether this folder has a proxy. Another folder's may be at the address that this one's once had."""
    if is_locked(deployment.state.path):
        return True
    with suppress(SetupError):
        admin = deployment.own_admin()
        return bool(admin and admin.get("policy"))
    return False


def _start(deployment: Deployment, folder: Path, environment: Mapping[str, str] | None) -> None:
    settings = deployment.settings
    settings.load_policy()
    flags = {
        "--policy": settings.policy.absolute(),
        "--state-dir": settings.state_dir.absolute(),
        "--admin-token-file": settings.admin_token_file and settings.admin_token_file.absolute(),
        "--listen": "127.0.0.1:0",
        "--admin": "127.0.0.1:0",
    }
    on_demand_proxy.retract(deployment)
    (folder / "policy").write_bytes(bytes(settings.policy.resolve()))
    with (folder / "log").open("wb") as log, (folder / "policy").open("rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        command = [sys.executable, "-P", "-m", on_demand_proxy.__name__, str(folder / "users")]
        process = subprocess.Popen(
            [*command, *(f"{flag}={value}" for flag, value in flags.items() if value)],
            # The shell may hold OTEL_* variables for other programs, and nobody asked this proxy to export.
            env={"EGRESSGATE_OTLP": "off", **(os.environ if environment is None else environment)},
            pass_fds=[lock.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    threading.Thread(target=process.wait, daemon=True).start()


def _await_start(deployment: Deployment, folder: Path) -> None:
    deadline, log = time.monotonic() + _TIME_TO_START, folder / "log"
    while not deployment.state.runtime_info():
        if time.monotonic() > deadline:
            raise SetupError(f"The proxy was still not listening after {_TIME_TO_START} s. Its log is {log}.")
        if not is_locked(folder / "policy"):
            said = log.read_text(errors="replace").strip().rpartition("\n")[2].removeprefix("egressgate: ")
            raise SetupError(f"The proxy did not start. {escape_controls(said)} Its log is {log}.")
        time.sleep(_POLL)


def _require_same_policy(deployment: Deployment, folder: Path) -> None:
    theirs, ours = os.fsdecode((folder / "policy").read_bytes()), deployment.settings.policy.resolve()
    if theirs != str(ours):
        raise SetupError(
            f"Other sandboxes share a proxy in {deployment.state.path} whose policy is {theirs}, not {ours}. "
            "Give the same --policy, or another --state-dir."
        )


def _await_end(folder: Path) -> None:
    """If this was the proxy's last user, wait until it has gone, so that the next command finds the folder free."""
    deadline = time.monotonic() + _TIME_TO_STOP
    while is_locked(folder / "policy") and time.monotonic() < deadline:
        is_ending = is_locked(folder / "users")
        if not is_ending and is_locked(folder / "users", against=fcntl.LOCK_EX):
            return
        time.sleep(_POLL)
