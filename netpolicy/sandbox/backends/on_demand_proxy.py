"""`egressgate serve`, for as long as a sandbox needs it. Its arguments are the lock that those share, and the flags."""

import fcntl
import os
import runpy
import signal
import sys
import threading
import time
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.messages import NAMESPACED_CLIENTS

_TIMEOUT = 30


def main(users: str, *flags: str) -> None:
    given = dict(flag.removeprefix("--").split("=", 1) for flag in flags)
    deployment = Deployment.find(state_dir=given["state-dir"], admin_token_file=given.get("admin-token-file"))
    threading.Thread(target=_stop_when_unused, args=(Path(users), deployment), daemon=True).start()
    sys.argv[1:] = ["serve", *flags]
    try:
        runpy.run_module("egressgate", run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise
    os._exit(0)  # All is saved, and the last sandbox would otherwise wait while Python frees its modules.


def retract(deployment: Deployment) -> None:
    """Remove the note of where the folder's proxy listens. Its ports were free ones, which others may now take."""
    (deployment.state.path / "proxy.json").unlink(missing_ok=True)


def _stop_when_unused(users: Path, deployment: Deployment) -> None:
    """Wait until no sandbox shares the lock. It is then kept, so that a new sandbox waits until this proxy has gone."""
    try:
        fcntl.flock(os.open(users, os.O_RDONLY), fcntl.LOCK_EX)
        deadline = time.monotonic() + _TIMEOUT
        while not deployment.state.runtime_info() and users.exists() and time.monotonic() < deadline:
            time.sleep(0.01)  # It is still starting, and would leave its note behind.
        if deployment.state.runtime_info():
            with suppress(SetupError):
                _release_tokens(deployment)
            retract(deployment)
    finally:
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(_TIMEOUT)
        os._exit(1)


def _release_tokens(deployment: Deployment) -> None:
    """Revoke the tokens of sandboxes whose owners were killed. Their reapers would find the proxy gone."""
    for token in deployment.admin.get("tokens")["tokens"]:
        if token["address"] and ip_address(token["address"]) in NAMESPACED_CLIENTS:
            with suppress(SetupError):
                deployment.admin.call("POST", "tokens/revoke", {"token": token["id"], "release": True})


if __name__ == "__main__":
    main(*sys.argv[1:])
