"""Upgrading a project's own compose file, whose guard an earlier release gave the whole state folder.

The file is the project's, so only that one mount is edited, in place. Comments, layout and other edits stay.
"""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from egressgate.netpolicy.docker.compose_files import GUARD
from egressgate.proxy.common.errors import SetupError

_STATE, _FOLDER = "/state", "/guard"


def narrowed_guard_mount(path: Path) -> bytes | None:
    """Return the file with a guard that mounts only its token's folder. Return None if it needs no change."""
    data = path.read_bytes()
    before = yaml.safe_load(data)
    if (wanted := _narrowed(before)) == before:
        return None
    try:
        text = data.decode()
        for node, value in sorted(_edits(text, wanted), key=lambda edit: -edit[0].start_mark.index):
            written = text[node.start_mark.index : node.end_mark.index]
            text = text[: node.start_mark.index] + written.replace(node.value, value) + text[node.end_mark.index :]
        if yaml.safe_load(text) == wanted:  # It differs if the mount is shared with another service by an anchor.
            return text.encode()
    except (UnicodeDecodeError, KeyError, yaml.YAMLError):
        pass
    raise SetupError(
        f"{path} gives the guard the whole state folder, with the admin token, in a form that `up` cannot change. "
        f"In the volumes of {GUARD}, add {_FOLDER} to both the source and the target of {_STATE}."
    )


def narrow_guard_mount(path: Path) -> bool:
    """Narrow the guard's mount in the file, and return whether the file changed."""
    if (data := narrowed_guard_mount(path)) is None:
        return False
    try:
        with path.open("r+b") as file:  # It keeps its owner and mode. It only grows, so it is never emptied.
            file.write(data)
    except OSError as error:
        raise SetupError(
            f"Cannot give the guard its own token in {path}: {error.strerror}. Make it writable."
        ) from None
    return True


def _narrowed(document: dict[str, Any]) -> dict[str, Any]:
    document = copy.deepcopy(document)
    guard = (document.get("services") or {}).get(GUARD) or {}
    if volumes := guard.get("volumes"):
        document["services"][GUARD] = guard | {"volumes": [_narrowed_volume(volume) for volume in volumes]}
    return document


def _narrowed_volume(volume: str | dict[str, Any]) -> str | dict[str, Any]:
    if isinstance(volume, dict):
        if volume.get("target") in (_STATE, f"{_STATE}/"):
            return volume | {"source": f"{volume.get('source')}{_FOLDER}", "target": _STATE + _FOLDER}
        return volume
    source, found, mode = volume.rpartition(f":{_STATE}")
    return f"{source}{_FOLDER}:{_STATE}{_FOLDER}{mode.lstrip('/')}" if found and mode.lstrip("/")[:1] in ":" else volume


def _edits(text: str, wanted: dict[str, Any]) -> Iterator[tuple[yaml.Node, str]]:
    """Yield the scalars of the guard's volumes, each with the value that it should have."""
    nodes = _child(_child(_child(yaml.compose(text), "services"), GUARD), "volumes").value
    for node, volume in zip(nodes, wanted["services"][GUARD]["volumes"], strict=True):
        if isinstance(volume, str):
            yield node, volume
        else:
            yield from ((value, volume[key.value]) for key, value in node.value if key.value in ("source", "target"))


def _child(mapping: Any, name: str) -> yaml.Node:
    children: dict[str, yaml.Node] = {key.value: value for key, value in mapping.value}
    return children[name]
