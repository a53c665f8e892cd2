"""A profile: the data file that says how to run one agent in a sandbox.

A profile may come with a repository, so it can choose only what happens inside the sandbox. It names no path, host or
variable of the user's: its program is a name on PATH, and its rules and keys are those of the shipped presets.
"""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from msgspec import Struct

from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.policy.load.document import Entry, Node, load_document
from egressgate.proxy.policy.load.problems import ParseError, quoted
from egressgate.proxy.policy.load.values import read_choice, read_list, read_mapping, read_prose, read_text
from egressgate.proxy.review.presets.models import PRESETS

MAX_SIZE = 2**16
_SHIPPED = Path(__file__).with_name("profiles")
_NAME = re.compile(r"[A-Za-z0-9][\w-]{0,19}", re.ASCII)
_PROGRAM = re.compile(r"\w[\w.+-]*", re.ASCII)
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_IN_HOME = re.compile(r"(?:(?!\.\.?/)[\w.-]+/)*(?!\.\.?\Z)[\w.-]+", re.ASCII)
_INSTRUCTIONS = re.compile(r"\.\w[\w-]*/(?:\w[\w-]*/)?(?:AGENTS|CLAUDE|CONVENTIONS|GEMINI|QWEN)\.md", re.ASCII)
_MAX_PROSE = 300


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
    entries = node.value if node and node.value else dict[str, Entry]()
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
