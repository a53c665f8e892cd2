"""A profile says how to run one agent in a sandbox. This reads it, finds its program, and prepares its home.

A profile may come with a repository, so it can choose only what happens inside the sandbox. It names no path, host or
variable of the user's: its program is a name on PATH, and its rules and keys are those of the shipped presets.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from msgspec import Struct

from egressgate.netpolicy.sandbox.homes import Home
from egressgate.netpolicy.sandbox.private import home as users_home
from egressgate.proxy.common.errors import SetupError, trying_to
from egressgate.proxy.common.governing import trace
from egressgate.proxy.common.paths import find_program
from egressgate.proxy.common.units import format_size
from egressgate.proxy.policy.load.document import MappingEntry, Node, load_document
from egressgate.proxy.policy.load.files import ON_DISK
from egressgate.proxy.policy.load.problems import ParseError, quoted
from egressgate.proxy.policy.load.values import read_choice, read_list, read_mapping, read_prose, read_text
from egressgate.proxy.policy.terms import PLACEHOLDER
from egressgate.review.presets.models import PRESETS

MAX_SIZE = 2**16
_SHIPPED = Path(__file__).with_name("profiles")
_NAME = re.compile(r"[A-Za-z0-9][\w-]{0,19}", re.ASCII)
_PROGRAM = re.compile(r"\w[\w.+-]*", re.ASCII)
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_IN_HOME = re.compile(r"(?:(?!\.\.?/)[\w.-]+/)*(?!\.\.?\Z)[\w.-]+", re.ASCII)
_INSTRUCTIONS = re.compile(r"\.\w[\w-]*/(?:\w[\w-]*/)?(?:AGENTS|CLAUDE|CONVENTIONS|GEMINI|QWEN)\.md", re.ASCII)
_MAX_PROSE = 300

_LIBRARIES = ("lib", "lib64")

MAX_INSTRUCTIONS = 2**20
_FIELD = re.compile(r"\$\{(?:placeholder|project)\}")
_LAST_COPIED = ".instructions.sha256"
_MOVED_BY = {".claude": "CLAUDE_CONFIG_DIR", ".codex": "CODEX_HOME"}


class Launch(Struct, frozen=True):
    """What a program is started with."""

    arguments: tuple[str, ...] = ()
    variables: Mapping[str, str] = {}
    files: Mapping[str, str] = {}
    """The text of files, by their paths in the home."""

    def __or__(self, more: "Launch") -> "Launch":
        return Launch(
            (*self.arguments, *more.arguments), {**self.variables, **more.variables}, {**self.files, **more.files}
        )


class Profile(Struct, frozen=True, kw_only=True):
    name: str
    program: str
    install: str | None
    """How to get the program."""
    note: str | None
    presets: tuple[str, ...]
    instructions: str | None
    """The user's global instructions file. It has the same path in their home and in the sandbox's."""
    with_key: Launch
    with_subscription: Launch | None
    """None if the program cannot sign in by itself."""


def shipped_names() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.yaml"))


def shipped_profile(name: str) -> Profile:
    if name not in shipped_names():
        raise SetupError(
            f"There is no profile {name!r}. Choose {', '.join(shipped_names())}, or write one and give --profile FILE."
        )
    return load_profile(_SHIPPED / f"{name}.yaml")


def load_profile(path: Path) -> Profile:
    return load_document(path, "the profile", partial(_read_profile, path.name.partition(".")[0]), MAX_SIZE)


def _read_profile(name: str, document: Node) -> Profile:
    if not _NAME.fullmatch(name):
        raise ParseError(None, "the file's name is the agent's. Rename it, with up to 20 letters, digits or hyphens.")
    own_keys = ("program", "install", "note", "presets", "instructions", "with_key", "with_subscription")
    fields = read_mapping(document, "a profile", (*own_keys, *Launch.__struct_fields__))
    if "program" not in fields:
        raise ParseError(document.line, "a profile needs `program`, the name of a program on your PATH.")
    if not _PROGRAM.fullmatch(program := read_text(fields["program"], "program")):
        fix = "Put its folder on your PATH, and any further words under `arguments`."
        raise ParseError(fields["program"].line, f"`program` is one name, with no folder. {fix}")
    instructions = read_text(fields["instructions"], "instructions") if "instructions" in fields else None
    if instructions and not _INSTRUCTIONS.fullmatch(instructions):
        raise ParseError(
            fields["instructions"].line,
            "`instructions` is an AGENTS.md, CLAUDE.md, CONVENTIONS.md, GEMINI.md or QWEN.md in a hidden folder of "
            "your home. Write it as in .codex/AGENTS.md, with no ~.",
        )
    always = _read_launch(fields)
    extended = {
        key: always | _read_launch(read_mapping(node, f"`{key}`", Launch.__struct_fields__) if node.value else {})
        for key, node in fields.items()
        if key.startswith("with_")
    }
    return Profile(
        name=name,
        program=program,
        install=read_prose(fields.get("install"), "install", _MAX_PROSE),
        note=read_prose(fields.get("note"), "note", _MAX_PROSE),
        presets=tuple(read_choice(item, "presets", PRESETS) for item in read_list(fields.get("presets"))),
        instructions=instructions,
        with_key=extended.get("with_key", always),
        with_subscription=extended.get("with_subscription"),
    )


def _read_launch(fields: Mapping[str, Node]) -> Launch:
    arguments = fields.get("arguments")
    if arguments and isinstance(arguments.value, str) and " " in arguments.value:
        raise ParseError(arguments.line, "`arguments` is a list of words, as in [--model, small]. No shell splits it.")
    return Launch(
        tuple(_read_value(item, "arguments") for item in read_list(arguments)),
        _read_table(fields, "variables", _VARIABLE, "a variable's name, such as NO_COLOR"),
        _read_table(fields, "files", _IN_HOME, "a path within the home, such as .config/tool.json, with no ~ or .."),
    )


def _read_table(fields: Mapping[str, Node], key: str, names: re.Pattern[str], what: str) -> dict[str, str]:
    node = fields.get(key)
    entries = node.value if node and node.value else dict[str, MappingEntry]()
    if not isinstance(entries, dict):
        raise ParseError(fields[key].line, f"under `{key}` go `name: text` lines, where each name is {what}.")
    for entry in entries.values():
        if not names.fullmatch(entry.key):
            raise ParseError(entry.line, f"{quoted(entry.key)} must be {what}.")
    return {entry.key: _read_value(entry.node, entry.key) for entry in entries.values()}


def _read_value(node: Node, key: str) -> str:
    """Read text that may be empty, if it is written in quotes."""
    if "\0" in (text := "" if node.value == "" else read_text(node, key)):
        raise ParseError(node.line, f"`{key}` has a NUL in it. Remove that.")
    return text


class Install(Struct, frozen=True):
    argv: list[str]
    """The words that start the program."""
    paths: list[Path]
    """The files and folders that it needs, each at its own path."""


def find_install(profile: Profile, project: Path) -> Install:
    """Finding the user's own install of a program, and what of it a sandbox must see in order to run it.

    Nothing is run to find that out. An install's prefix may be as much as ~/.local, so only its code is shown.
    """
    if not (found := find_program(profile.program)):
        raise SetupError(f"There is no {profile.program} on your PATH. {profile.install or 'Install it first.'}")
    if _leads_through(project, Path(found)):
        return Install([found], [])
    program = Path(found).resolve()
    with trying_to(f"read {program}"):
        interpreter = _interpreter(program)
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


def name_for(profile: str, project: Path, *, subscription: bool) -> str:
    """Return the name of the agent's identity and of its home.

    A subscription has its own, so that rules can be for it alone, and a sandbox with a key never holds its token.
    """
    readable = "-".join(re.findall(r"[A-Za-z0-9]+", project.name))[:20].strip("-") or "project"
    return f"{profile}{'.subscription' * subscription}-{readable}-{hashlib.sha256(bytes(project)).hexdigest()[:8]}"


def furnish(home: Home, project: Path, files: Mapping[str, str], instructions: str | None) -> None:
    """Write the profile's files where they are missing or empty, and the user's instructions if they have changed.

    Earlier sandboxes controlled that folder, and one may be running in it now. So it is written only through `Home`,
    which follows no link, and what is there decides nothing but whether to write it again.
    """
    values = {"${placeholder}": PLACEHOLDER, "${project}": json.dumps(str(project), ensure_ascii=False)}
    for path, text in files.items():
        if not home.read(path):
            home.write(path, os.fsencode(_FIELD.sub(lambda found: values[found[0]], text) + "\n"))
    if instructions and (content := _read_instructions(instructions, project)) is not None:
        # What the agent has added to its copy stays for as long as the user's own file is unchanged.
        digest = hashlib.sha256(content).hexdigest().encode()
        if home.read(_LAST_COPIED) != digest or not home.read(instructions):
            home.write(instructions, content)
            home.write(_LAST_COPIED, digest)


def _read_instructions(path: str, project: Path) -> bytes | None:
    folder, _, rest = path.partition("/")
    moved = Path(os.path.expanduser(os.environ.get(_MOVED_BY.get(folder, ""), "")))  # noqa: PTH111 - It cannot raise.
    source = (moved if moved.is_absolute() else users_home() / folder) / rest
    steps = [Path(step.path) for step in trace(source).steps]
    if any(step.is_relative_to(project) and step.is_symlink() for step in steps):
        return None  # The file is a link into the project, where a sandbox may have put a link to any other file.
    try:
        content = ON_DISK.read(source, MAX_INSTRUCTIONS + 1)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise SetupError(f"Cannot read your instructions {source}: {error.strerror}.") from None
    if len(content) > MAX_INSTRUCTIONS:
        raise SetupError(f"Your instructions {source} are over {format_size(MAX_INSTRUCTIONS)}. Shorten them.")
    return content
