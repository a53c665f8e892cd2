"""The user's standing flags for `agent`, `run` and `sandbox start`, from config.yaml in their XDG config folder.

They are put before the flags that were typed, which therefore replace a single value and add to a list. They choose
mounts and variables, so nothing about them depends on the current folder, and no sandbox may write the file.
"""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from egressgate.proxy.common.units import parse_count, parse_duration, parse_size
from egressgate.proxy.policy.load.document import Node, load_document
from egressgate.proxy.policy.load.values import (
    read_choice,
    read_list,
    read_mapping,
    read_parsed,
    read_switch,
    read_text,
)

MAX_SIZE = 2**16
_SHARED = ("env", "mount", "publish", "principal", "timeout", "cpus", "memory", "pids")
_NOT_FOR_AGENT = ("backend", "runtime", "home", "host-tools")
_FLAGS = {
    "agent": (*_SHARED, "review", "fail-on-refusal"),
    "run": (*_SHARED, *_NOT_FOR_AGENT, "fail-on-refusal"),
    "sandbox": (*_SHARED, *_NOT_FOR_AGENT),
}
"""The flags that may stand for each command. `sandbox` means `sandbox start`."""
_SWITCHES = ("review", "fail-on-refusal", "host-tools")
_CHECKS: Mapping[str, Callable[[str], object]] = {
    "timeout": parse_duration,
    "memory": parse_size,
    "pids": parse_count,
    "cpus": float,
}


def config_file() -> Path:
    """A relative XDG_CONFIG_HOME or HOME would be in a project."""
    chosen = Path(os.environ.get("XDG_CONFIG_HOME", ""))
    usual = Path("/", os.path.expanduser("~/.config"))  # noqa: PTH111 - A container's user may have no home.
    return (chosen if chosen.is_absolute() else usual) / "egressgate/config.yaml"


def standing_flags(command: str) -> list[str]:
    """Return the flags for `agent`, `run` or `sandbox`. A mistake in another command's section is an error too."""
    if not os.path.lexists(path := config_file()):
        return []
    return load_document(path, "the config file", _read_flags, MAX_SIZE)[command]


def _read_flags(document: Node) -> dict[str, list[str]]:
    every_flag = dict.fromkeys(flag for flags in _FLAGS.values() for flag in flags)
    top = read_mapping(document, "config.yaml", (*every_flag, *_FLAGS)) if document.value else {}
    words = {}
    for command, flags in _FLAGS.items():
        section = top.get(command)
        own = read_mapping(section, f"`{command}`", flags) if section and section.value else {}
        shared = {flag: node for flag, node in top.items() if flag in flags and not (flag in _SWITCHES and flag in own)}
        words[command] = [word for flag, node in (*shared.items(), *own.items()) for word in _words(flag, node)]
    return words


def _words(flag: str, node: Node) -> list[str]:
    if flag in _SWITCHES:
        return [f"--{flag}"] if read_switch(node, flag) else []
    return [f"--{flag}={value}" for value in _values(flag, node)]


def _values(flag: str, node: Node) -> list[str]:
    match flag:
        case "env" if isinstance(node.value, dict):
            values = {entry.key: entry.node for entry in node.value.values()}
            return [f"{name}={'' if each.value == '' else read_text(each, name)}" for name, each in values.items()]
        case "env":
            return [read_parsed(item, flag, _checked_assignment) for item in read_list(node)]
        case "mount":
            return [read_parsed(item, flag, _checked_mount) for item in read_list(node)]
        case "publish":
            return [read_text(item, flag) for item in read_list(node)]
        case "backend":
            chosen = read_choice(node, flag, ("docker", "process"))
            return [] if os.environ.get("EGRESSGATE_BACKEND") else [chosen]  # A variable wins over the file.
    read_parsed(node, flag, _CHECKS.get(flag, str))
    return [read_text(node, flag)]


def _checked_assignment(text: str) -> str:
    if "=" not in text[1:]:
        raise ValueError("write NAME=VALUE")
    return text


def _checked_mount(text: str) -> str:
    if not text.startswith(("/", "~/")) or ":/" not in text:
        raise ValueError("write DIR:TARGET, where DIR starts with / or ~/ so that no project chooses what it means")
    return text
