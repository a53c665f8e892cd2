"""`trust`: putting a project on record as the user's own and accepting its policy, after showing what is there."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from egressgate.cli import options
from egressgate.cli.acceptance import summary
from egressgate.cli.output import say
from egressgate.netpolicy.docker.compose_files import COMPOSE_FILE, SETTINGS_FILE
from egressgate.netpolicy.docker.project_files import PROJECT_FILES, VARIABLES_FILE
from egressgate.proxy.access.secrets.sources import Aws, GithubApp, OAuth2, Source, load_sources
from egressgate.proxy.common.errors import EgressError
from egressgate.proxy.common.git import GitFailed
from egressgate.proxy.common.state import StateDir
from egressgate.proxy.common.trust import STATE_FOLDER, Project
from egressgate.proxy.policy.load.files import MAX_SIZE, ON_DISK
from egressgate.proxy.server.acceptance import Acceptance, Review
from egressgate.proxy.server.settings import Settings
from egressgate.proxy.server.state_folder import require_untracked


@options.takes(options.policy_settings)
def trust(
    settings: Settings,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask, even on a terminal.")] = False,
    revoke: Annotated[bool, typer.Option("--revoke", help="Take this folder off the record.")] = False,
) -> None:
    """Show what this folder would have a proxy do, record the folder as your own, and accept its policy."""
    project, state = Project(settings.project), StateDir(settings.project / STATE_FOLDER)
    acceptance, shown = Acceptance(settings), list[Review]()
    if revoke:
        project.revoke()
        acceptance.revoke()
        say(f"{project.folder} is not on record as yours.")
        return
    with suppress(GitFailed):
        require_untracked(state.path)
    sections = {
        f"The policy, {settings.policy}": _policy(acceptance, shown),
        f"The state folder, {state.path}": _entries(state),
        "Secrets, which the proxy fetches on this machine": _secrets(state),
        f"Variables that {SETTINGS_FILE} gives the proxy's container": _variables(state.path / SETTINGS_FILE),
        "Files that `egressgate up` gives to Compose, and that you should read": _compose_files(settings.project),
    }
    for title, found in sections.items():
        if lines := _lines(found):
            say((f"{title}:", "bold"))
        for line in lines:
            say(f"  {line}")
    if not yes and sys.stdin and sys.stdin.isatty() and not typer.confirm("Is all of this yours?", err=True):
        say("Nothing is recorded.")
        raise typer.Exit(1)
    project.record(reviewed=True)
    for review in shown:
        acceptance.accept(review.files)
    if project.has_state:
        state.create()
    say(f"{project.folder} is on record as yours.")


def _lines(found: Iterator[str]) -> list[str]:
    """Return what a section says. A file that cannot be read is something to show too."""
    lines: list[str] = []
    try:
        lines.extend(found)
    except EgressError as error:
        lines += str(error).splitlines()
    except OSError as error:
        lines.append(f"It cannot be read: {error.strerror}.")
    return lines


def _policy(acceptance: Acceptance, shown: list[Review]) -> Iterator[str]:
    """Sum the policy up, and add it to `shown` if it loads."""
    shown.append(acceptance.review())
    yield from summary(shown[0])


def _entries(state: StateDir) -> Iterator[str]:
    if state.path.is_symlink():
        yield _with_target(state.path)
    meanings = {
        state.admin_token: "whoever knows it controls the proxy",
        state.ca_key: "whoever has it can pose as any host to your sandboxes",
        state.store: "holds agents' tokens and approvals",
    }
    for parent, folders, files in state.path.walk(follow_symlinks=False) if state.path.is_dir() else ():
        for path in sorted(parent / name for name in (*folders, *files)):
            if parent == state.path or path.is_symlink():
                yield _with_target(path) + (f" ({meanings[path]})" if path in meanings else "")


def _with_target(path: Path) -> str:
    return f"{path}, a link to {path.readlink()}" if path.is_symlink() else str(path)


def _secrets(state: StateDir) -> Iterator[str]:
    for name, source in load_sources(state.secrets, optional=True).items():
        hosts = ", ".join(sorted(map(str, source.hosts))) if source.hosts else "any host"
        yield f"{name}, for {hosts}: {', and '.join(_actions(source))}"


def _actions(source: Source) -> Iterator[str]:
    if source.command:
        yield f"RUNS {shlex.join(source.command)}"
    if source.file:
        yield f"reads {_with_target(source.file)}"
    if source.env:
        yield f"reads the variable {source.env}"
    match source.mint:
        case OAuth2(token_url=url):
            yield f"sends that to {url}"
        case GithubApp(api_url=url):
            yield f"signs in with that at {url}"
        case Aws(sts_url=url):
            yield f"uses your AWS credentials{f' at {url}' if url else ''}"


def _variables(file: Path) -> Iterator[str]:
    """Yield only the names, since the values may be secrets."""
    for line in ON_DISK.read(file, MAX_SIZE).decode(errors="replace").splitlines() if file.exists() else ():
        name, is_set, _ = line.strip().partition("=")
        if is_set and not name.startswith("#"):
            yield name


def _compose_files(folder: Path) -> Iterator[str]:
    if (folder / COMPOSE_FILE).exists():
        files = (folder / name for name in (COMPOSE_FILE, *PROJECT_FILES, VARIABLES_FILE))
        yield from map(_with_target, filter(Path.exists, files))
