"""Finding the user's own install of a program, and what of it a sandbox must see in order to run it.

Nothing is run to find that out. An install's prefix may be as much as ~/.local, so only its code is shown.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from egressgate.agents.profile import Profile
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.governing import trace
from egressgate.proxy.common.programs import find_program

_LIBRARIES = ("lib", "lib64")


class Install(NamedTuple):
    argv: list[str]
    """The words that start the program."""
    paths: list[Path]
    """The files and folders that it needs, each at its own path."""


def find_install(profile: Profile, project: Path) -> Install:
    if not (found := find_program(profile.program)):
        raise SetupError(f"There is no {profile.program} on your PATH. {profile.install or 'Install it first.'}")
    if _leads_through(project, Path(found)):
        return Install([found], [])
    program = Path(found).resolve()
    try:
        interpreter = _interpreter(program)
    except OSError as error:
        raise SetupError(f"Cannot read {program}: {error.strerror}.") from None
    paths = [Path(found), *_package(program)]
    if interpreter and not _leads_through(project, Path(interpreter[0])):
        paths += _runtime(Path(interpreter[0]))
    return Install([*interpreter, str(program)] if interpreter else [found], list(filter(Path.exists, paths)))


def _leads_through(project: Path, path: Path) -> bool:
    """A sandbox can change a link or a script's first line there, so those must not choose what it is shown."""
    return any(step.path == str(project) for step in trace(path).steps)


def _interpreter(program: Path) -> list[str]:
    """Return the words of a script's first line. `env` is replaced by what it would find on the user's PATH."""
    with program.open("rb") as file:
        line = file.readline(1024)
    words = os.fsdecode(line[2:]).split() if line.startswith(b"#!") else []
    if words and (program.parent.parent / "pyvenv.cfg").exists() and words[0] == "/bin/sh":
        words = [str(program.with_name("python"))]  # Installers write this where the path is too long for that line.
    if len(words) > 1 and Path(words[0]).name == "env":
        name, *flags = words[2:] if words[1] == "-S" and words[2:] else words[1:]
        words = [find_program(name) or name, *flags]
    if words and not (Path(words[0]).is_absolute() and Path(words[0]).exists()):
        raise SetupError(f"{program} needs {words[0]}, which is not there. Install that, or {program.name} again.")
    return words


def _package(program: Path) -> Iterator[Path]:
    """Yield the folder that the program came in, if it came in one."""
    # A package's dependencies may be beside it, as pnpm and bun put them.
    yield from (folder for folder in program.parents if folder.name == "node_modules")
    if (program.parent.parent / f"{program.name}-package.json").exists():  # Codex keeps its helpers so.
        yield program.parent.parent


def _runtime(interpreter: Path) -> Iterator[Path]:
    """Yield an interpreter, its virtual environment if it is in one, and the libraries that were installed with it."""
    yield interpreter
    if (interpreter.parent.parent / "pyvenv.cfg").exists():
        yield interpreter.parent.parent
    folder = interpreter.resolve().parent
    if folder.name == "bin":
        yield from (folder.with_name(name) for name in _LIBRARIES)
