"""The command line and the Python API of whichever egressgate is on the path, as lines of text that can be compared.

Nothing here names an inner module: the commands are reached through the installed entry point, the rest by `__all__`.
"""

import inspect
import re
import subprocess
import tempfile
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from unittest import mock

import typer

from tests.lab.process import BIN, clean_environment, egressgate

SNAPSHOT = Path(__file__).with_name("interface")
_VARIABLE = re.compile(r"EGRESSGATE_[A-Z_]*[A-Z]")
_NAME = re.compile(r"-*[A-Za-z_][\w-]*")
# The parts of a line that describe a name, or that are the scenario's own arguments.
_DESCRIPTION = re.compile(
    r"\?\S+|\S+\.(yaml|jsonl|test)\b|: \w+$|, by default .*| text/\S+| as argument| is a\b"
    r"| (VALUE|ARGUMENT\d|repeats|from|takes|by le|by|exits|counter|gauge|histogram)\b"
    r"|(?<=\w)_(bucket|count|sum|created)\b"
)


def without_a_proxy(root, policy_file):
    """Return the lists that need no running proxy, by name."""
    return {
        "commands": commands(),
        "variables": variables(root),
        "addon-options": addon_options(root),
        "python": python_api(policy_file),
        "reasons": reasons(policy_file),
    }


def commands():
    """Yield each command with its name, and with its flags, their variables and choices, and its arguments."""
    (script,) = entry_points(group="console_scripts", name="egressgate")
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as run:
        script.load()()
    yield from _command("egressgate", typer.main.get_command(run.call_args.args[0]))


def _command(name, command):
    yield name
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    for parameter in command.params:
        is_argument = parameter in arguments
        spellings = [f"ARGUMENT{arguments.index(parameter) + 1}"] if is_argument else parameter.opts
        for spelling in (*spellings, *parameter.secondary_opts):
            yield f"{name} {spelling}" + " VALUE" * (not is_argument and not parameter.is_flag)
        label = f"{name} {spellings[0]}"
        yield from (f"{label} {getattr(choice, 'value', choice)}" for choice in getattr(parameter.type, "choices", ()))
        variables = [parameter.envvar] if isinstance(parameter.envvar, str) else parameter.envvar or ()
        yield from (f"{label} from {variable}" for variable in variables)
        if parameter.multiple or parameter.nargs == -1:
            yield f"{label} repeats"
        if parameter.required:
            yield f"{name} requires {spellings[0]}"
    for child in getattr(command, "commands", ()):
        yield from _command(f"{name} {child}", command.commands[child])


def addon_options(root):
    addon = egressgate("addon-path", PYTHONPATH=root).stdout.strip()
    with tempfile.TemporaryDirectory() as home:
        environment = clean_environment(PYTHONPATH=root, HOME=home)
        listed = subprocess.check_output(
            [BIN / "mitmdump", "-s", addon, "--options"], cwd=home, env=environment, text=True
        )
    return re.findall(r"^egress_\w+", listed, re.MULTILINE)


def variables(root):
    """Return the variables that the docs name and the product uses, whether or not a flag goes with them."""

    def found(*patterns):
        paths = (path for pattern in patterns for path in root.glob(pattern))
        return {name for path in paths for name in _VARIABLE.findall(path.read_text())}

    used = found("egressgate/**/*.py", "netpolicy/**/*.py", "proxy/**/*.py", "compose/*.yaml")
    return found("docs/*.md") & used | set(_VARIABLE.findall(" ".join(commands())))


def python_api(policy_file):
    package = import_module("egressgate")
    policy = package.load_policy(policy_file)
    yield from (f"Policy.{name}" for name in vars(policy) if not name.startswith("_"))
    for name in package.__all__:
        thing = getattr(package, name)
        yield from _callable(name, thing)
        if inspect.isclass(thing):
            bases = (base.__name__ for base in thing.__mro__[1:-1])
            yield from (f"{name} is a {base}" for base in bases if base in (*package.__all__, "Exception"))
            for member in {*dir(thing), *getattr(thing, "__dataclass_fields__", ())} - {*dir(Exception)}:
                if not member.startswith("_"):
                    yield from _callable(f"{name}.{member}", getattr(thing, member, None))


def _callable(name, thing):
    yield name
    try:
        parameters = [each for each in inspect.signature(thing).parameters.values() if each.name != "self"]
    except (TypeError, ValueError):
        return
    for number, parameter in enumerate(parameters, start=1):
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            yield f"{name} takes {parameter.name}"
            if parameter.default is parameter.empty:
                yield f"{name} requires {parameter.name}"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {parameter.name} as argument {number}"
        if isinstance(parameter.default, bool | int | float | str | bytes):
            yield f"{name} takes {parameter.name}, by default {parameter.default!r}"


def reasons(policy_file):
    package = import_module("egressgate")
    return map(str, type(package.explain(package.load_policy(policy_file), "a.example").reason))


def shape(name, value):
    """Yield the path and the type of everything in a JSON value."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from shape(f"{name}.{key}", item)
    elif isinstance(value, list):
        for item in value:
            yield from shape(f"{name}[]", item)
    elif value is not None:
        yield f"{name}: {'number' if type(value) in (int, float) else type(value).__name__}"
    yield name


def names_in(line):
    return _NAME.findall(_DESCRIPTION.sub("", line))


def shown_as_code(markdown):
    """Return the names in a page's code blocks and code spans."""
    return set(_NAME.findall(" ".join(re.findall(r"```.*?```|`[^`]+`", markdown, re.DOTALL))))


def documented(lines, shown):
    """Return the lines whose names are all among those shown. What a kept command or function requires stays too."""
    stems = set(map(_stem, shown))
    return sorted(line for line in lines if stems.issuperset(map(_stem, names_in(line.partition(" requires ")[0]))))


def _stem(name):
    """The docs show a setting once, and say how its flag, variable, addon option and argument are spelt."""
    return re.sub(r"^(-+|egress(gate)?_)", "", name.lower()).replace("-", "_")


def unannounced(breaks, changelog):
    """Return the breaks that the changelog's newest release does not name. Naming a thing covers its parts."""
    newest = shown_as_code("".join(changelog.split("\n## ")[1:2]))
    named = [line for line in breaks if newest.intersection(names_in(line)[-1:])]
    return [line for line in breaks if not any(re.match(rf"{re.escape(whole)}(?![\w-])", line) for whole in named)]


def recorded(name):
    return (SNAPSHOT / f"{name}.txt").read_text().splitlines()


def broken(released, current):
    """Return what has gone, and what a released command or function has begun to require."""
    gone = [line for line in set(released) - set(current) if " requires " not in line]
    added = (line for line in set(current) - set(released) if " requires " in line)
    return sorted(gone + [line for line in added if line.partition(" requires ")[0] in released])
