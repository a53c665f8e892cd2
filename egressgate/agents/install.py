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

_SYSTEM = ("/usr", "/bin", "/sbin", "/etc")
"""Every sandbox has these already."""
_LIBRARIES = ("lib", "lib64")


class Install(NamedTuple):
    argv: list[str]
    """The words that start the program."""
    paths: list[Path]
    """The files and folders that it needs, each at its own path."""


def find_install(profile: Profile) -> Install:
    if not (found := find_program(profile.program)):
        raise SetupError(f"There is no {profile.program} on your PATH. {profile.install or 'Install it first.'}")
    program = Path(found).resolve()
    try:
        interpreter = _interpreter(program)
    except OSError as error:
        raise SetupError(f"Cannot read {program}: {error.strerror}.") from None
    paths = {*_package(program), *(_runtime(Path(interpreter[0])) if interpreter else ())}
    needed = {path for path in paths if path.exists() and not any(map(path.is_relative_to, _SYSTEM))}
    return Install([*interpreter, str(program)], sorted(path for path in needed if needed.isdisjoint(path.parents)))


def _interpreter(program: Path) -> list[str]:
    """Return the words of a script's first line. `env` is replaced by what it would find on the user's PATH."""
    with program.open("rb") as file:
        line = file.readline(1024)
    words = os.fsdecode(line[2:]).split() if line.startswith(b"#!") else []
    if words and (program.parents[1] / "pyvenv.cfg").exists() and words[0] == "/bin/sh":
        words = [str(program.with_name("python"))]  # Installers write this where the path is too long for that line.
    if len(words) > 1 and Path(words[0]).name == "env":
        name, *flags = words[2:] if words[1] == "-S" and words[2:] else words[1:]
        words = [os.path.realpath(found) if (found := find_program(name)) else name, *flags]
    if words and not (Path(words[0]).is_absolute() and Path(words[0]).exists()):
        raise SetupError(f"{program} needs {words[0]}, which is not there. Install that, or {program.name} again.")
    return words


def _package(program: Path) -> Iterator[Path]:
    """Yield the program, and the files that came with it."""
    yield program
    # A package's dependencies may be beside it, as pnpm and bun put them.
    yield from (folder for folder in program.parents if folder.name == "node_modules")
    if (program.parent.parent / f"{program.name}-package.json").exists():  # Codex keeps its helpers so.
        yield program.parent.parent


def _runtime(interpreter: Path) -> Iterator[Path]:
    """Yield an interpreter and its libraries, under each name on the way to it, as from a virtual environment."""
    steps = [Path(step.path) for step in trace(interpreter).steps]
    targets = [Path(os.path.normpath(step.parent / step.readlink())) for step in steps if step.is_symlink()]
    for name in (interpreter, interpreter.resolve(), *filter(Path.is_file, targets)):
        prefix = name.parent.parent
        if (prefix / "pyvenv.cfg").exists():
            yield from (name.parent, prefix / "pyvenv.cfg")
        yield name
        if name.parent.name == "bin" and prefix != prefix.parent:
            yield from (prefix / library for library in _LIBRARIES)
