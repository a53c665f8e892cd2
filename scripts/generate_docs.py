"""Write the parts of the manual that come from the code: the policy's keys, its schema, and the commands' flags.

With --check, write nothing, and name the files that are out of date.
"""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from egressgate.cli import app
from egressgate.proxy.policy import keys
from egressgate.review.schema import schema

DOCS = Path(__file__).parents[1] / "docs"
PART = re.compile(r"(<!-- generated: (\w+)(?: (.*?))? -->\n).*?(<!-- end -->)", re.DOTALL)


def key_table(name: str, heading: str, page: str) -> Iterator[str]:
    yield from (f"| {heading} | Meaning |", "|---|---|")
    for key_name, key in getattr(keys, name).items():
        yield f"| `{key_name}` | {key.meaning.replace(f'({page}#', '(#')}{'. Required' * key.required} |"


def commands(name: str, command: Any, described: dict[str, str]) -> Iterator[str]:
    """A flag is described under the first command that has it. `described` maps each row to that command."""
    if hasattr(command, "commands"):
        for child in command.commands:
            yield from commands(f"{name} {child}".strip(), command.commands[child], described)
        return
    yield from (f"### `{name}`", "", " ".join(command.help.split()), "")
    rows, shared = [], dict[str, list[str]]()
    for parameter in command.params:
        if not parameter.hidden:
            row, is_flag = flag_row(parameter), parameter.param_type_name == "option"
            if is_flag and (first := described.setdefault(row, name)) != name:
                shared.setdefault(first, []).append(f"`{parameter.opts[0]}`")
            else:
                rows.append(row)
    if rows:
        yield from ("| Flag | Default | Meaning |", "|---|---|---|", *rows, "")
    if shared:
        yield from (
            f"- As for [`{first}`](#{first.replace(' ', '-')}): {', '.join(flags)}" for first, flags in shared.items()
        )
        yield ""


def flag_row(parameter: Any) -> str:
    value = parameter.metavar or "|".join(map(str, getattr(parameter.type, "choices", ()))) or parameter.name.upper()
    if parameter.param_type_name == "option":
        value = ", ".join((*parameter.opts, *parameter.secondary_opts)) + f" {value}" * (not parameter.is_flag)
    default = parameter.show_default if isinstance(parameter.show_default, str) else parameter.default
    cells = (
        f"`{value}`" + " ..." * (parameter.multiple or parameter.nargs == -1),
        "required" if parameter.required else f"`{default}`" if default and default is not True else "",
        (parameter.help or "").removesuffix("."),
    )
    return "| " + " | ".join(cell.replace("|", r"\|").replace("*", r"\*") for cell in cells) + " |"


def filled(page: Path) -> str:
    def fill(part: re.Match[str]) -> str:
        start, name, heading, end = part.groups()
        is_flags = name == "commands"
        lines = commands("", typer.main.get_command(app), {}) if is_flags else key_table(name, heading, page.name)
        return start + "\n" + "\n".join(lines).strip() + "\n\n" + end

    return PART.sub(fill, page.read_text())


wanted = {page: filled(page) for page in DOCS.glob("*.md")}
wanted[DOCS / "egress.schema.json"] = json.dumps(schema(), indent=1) + "\n"
stale = [path for path, text in wanted.items() if path.read_text() != text]
if "--check" in sys.argv:
    sys.exit(f"Run `make docs` to update {', '.join(path.name for path in stale)}." if stale else 0)
for path in stale:
    path.write_text(wanted[path])
