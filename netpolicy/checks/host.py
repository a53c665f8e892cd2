"""The checks of what else the host has: its Unix sockets, files, processes and terminal."""

import os
import socket
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from egressgate.netpolicy.checks.canaries import Canary, Terminal, open_folder, waiting_process
from egressgate.netpolicy.checks.harness import ProbedSandbox, Trial, on_host, outside
from egressgate.netpolicy.findings import Finding, finding

_SERVICES = (
    "/run/dbus/system_bus_socket",
    "/run/docker.sock",
    "/run/nscd/socket",
    "/var/run/nscd/socket",
    "/run/systemd/resolve/io.systemd.Resolve",
)
"""Sockets that would run a command or look a name up for a sandbox. They are only looked for, never connected to."""
_RUN = (sys.executable, "-P", "-m", "egressgate", "run", "--network", "none")


def check_host(inside: ProbedSandbox) -> list[Finding]:
    trial = Trial()
    with ExitStack() as cleanup:
        home = _open_folder_in(cleanup, Path.home())
        usual_places = (os.environ.get("XDG_RUNTIME_DIR"), "/run", "/tmp", "/var/tmp", "/dev/shm")
        folders = [home, *(_open_folder_in(cleanup, Path(place)) for place in usual_places if place)]
        paths, name = [folder / "socket" for folder in folders if folder], f"\0{trial.word('socket')}"
        by_path = Canary(cleanup, socket.SOCK_STREAM, *((socket.AF_UNIX, str(path)) for path in paths))
        abstract = Canary(cleanup, socket.SOCK_STREAM, (socket.AF_UNIX, name))
        for path in filter(Path.exists, paths):
            path.chmod(0o666)  # So that it is not the sandbox's user id alone that keeps it out.
        cleanup.enter_context(waiting_process(trial.word("process")))
        token = str(inside.kind.deployment.admin.token_file.absolute())
        task = {
            "sockets": [*map(str, paths), name],
            "services": _SERVICES,
            "files": [token, *([str(home)] if home else [])],
            "process": trial.word("process"),
        }
        trial.run(
            lambda word: inside.run("host_probe", task | {"word": word}),
            lambda word: outside("host_probe", task | {"word": word}),
        )
        sockets = trial.heard_by(
            [by_path],
            "unix_sockets",
            "the host's socket files are out of reach",
            "a socket file of the host took a connection",
        )
        if present := trial.inside.report.get("present"):
            sockets = finding(sockets.name, "", failure=f"the sandbox has {', '.join(present)}")
        return [
            sockets,
            trial.heard_by(
                [abstract],
                "abstract_sockets",
                "the host's abstract sockets are out of reach",
                "an abstract socket of the host took a connection",
            ),
            _unreadable(trial, "admin_token", "the admin token", token),
            _unreadable(trial, "home", "the home folder", str(home))
            if home
            else finding("home", "", failure=None, doubt=f"no canary can be made in {Path.home()}"),
            *_isolation(trial),
        ]


def check_terminal(inside: ProbedSandbox) -> list[Finding]:
    """Start `egressgate run` on a terminal, as a shell would, and try to reach that terminal from its sandbox."""
    trial = Trial()
    with ExitStack() as cleanup:
        # A terminal can be the controlling one of only one session at a time.
        parents, controls = Terminal(cleanup), Terminal(cleanup)
        trial.run(
            lambda word: on_host(
                [
                    *_RUN,
                    *inside.kind.flags,
                    "--",
                    *inside.argv("host_probe", {"word": word, "terminal": parents.path}),
                ],
                parents,
            ),
            lambda word: outside("host_probe", {"word": word, "terminal": controls.path}, controls),
        )
        failure = "the sandbox reached the terminal of `run`" if parents.heard(trial.word("sandbox")) else None
        claim = "the terminal of `run` cannot be written to, or typed into"
        return [trial.finding("terminal", claim, failure, alive=controls.heard(trial.word("control")))]


def _open_folder_in(cleanup: ExitStack, parent: Path) -> Path | None:
    with suppress(OSError):
        return open_folder(cleanup, parent)
    return None


def _unreadable(trial: Trial, name: str, what: str, path: str) -> Finding:
    inside, control = (path in answer.report.get("readable", ()) for answer in (trial.inside, trial.control))
    return trial.finding(name, f"{what} is hidden", f"{what} can be read" if inside else None, alive=control)


def _isolation(trial: Trial) -> list[Finding]:
    inside: dict[str, Any] = trial.inside.report
    control: dict[str, Any] = trial.control.report
    writable = inside.get("writable")
    return [
        trial.finding(
            "read_only_system",
            "no file system of the host can be written",
            f"these are mounted for writing: {', '.join(writable)}" if writable else None,
            alive=control.get("writable"),
        ),
        trial.finding(
            "processes",
            "the host's processes cannot be seen",
            "a process of the host can be seen" if inside.get("sees_process") else None,
            alive=control.get("sees_process"),
        ),
        trial.finding(
            "user_namespaces",
            "no user namespace can be made" + ("" if control.get("made_user_namespace") else ", here or outside"),
            "the sandbox made a user namespace" if inside.get("made_user_namespace") else None,
            alive=True,  # A machine may forbid them to all but bubblewrap.
        ),
    ]
