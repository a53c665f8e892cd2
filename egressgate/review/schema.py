"""A JSON Schema for editors, made from the table of keys. The loader remains the judge."""

import re
from collections.abc import Iterable
from typing import Any

from egressgate.proxy.policy import keys
from egressgate.review.lint import CODES

type Schema = dict[str, Any]
type Takes = str | tuple[str, ...] | dict[str, keys.Key]

_TEXT: Schema = {"type": "string"}
_LINK = re.compile(r"\[([^]]+)\]\([^)]*\)")


def schema() -> Schema:
    one_host = _one_of(["host", "hosts"])
    kinds: dict[str, Schema] = {
        "text": _TEXT,
        "switch": {"type": "boolean"},
        "id": {"type": ["string", "number"]},
        "prose": {"type": ["string", "null"]},
        "owner": {"type": "string", "maxLength": keys.MAX_OWNER},
        "message": {"type": ["string", "null"], "maxLength": keys.MAX_MESSAGE},
        "port": {"type": ["integer", "string"], "minimum": 1, "maximum": 65535, "pattern": "^[1-9][0-9]{0,4}$"},
        "warning": _value(tuple(CODES)),
        "allow": {"anyOf": [_TEXT, _value(keys.ALLOW) | one_host]},
        "deny": {"anyOf": [_TEXT, _value(keys.DENY) | one_host]},
        "test": _value(keys.TEST) | _one_of(keys.VERDICTS),
        "team": _value(keys.TEAM),
        "include": {"anyOf": [_TEXT, _value(keys.INCLUDE)]},
        "section": _value(keys.SECTION),
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "egress.yaml",
        "if": {"required": ["egress"]},
        "then": {"type": "object", "properties": {"egress": _value("section")}, "additionalProperties": False},
        "else": _value("section"),  # An included file, or a team's, may leave that line out.
        "definitions": kinds | {f"{name}_list": _list_of(name) for name in kinds},
    }


def _value(takes: Takes) -> Schema:
    if isinstance(takes, str):
        return {"$ref": f"#/definitions/{takes}"}
    if isinstance(takes, tuple):
        return {"enum": list(map(str, takes))}
    properties = {name: _property(key) for name, key in takes.items()}
    required = [name for name, key in takes.items() if key.required]
    return {"type": "object", "properties": properties, "additionalProperties": False, "required": required}


def _property(key: keys.Key) -> Schema:
    forms = [_value(key.takes)]
    if key.many:
        forms += [_list_of(key.takes), {"type": "null"}]
    return {"anyOf": forms, "description": _LINK.sub(r"\1", key.meaning) + "."}


def _list_of(takes: Takes) -> Schema:
    """An editor sees a list that an alias splices in as a list inside the list, at any depth."""
    inner = _value(f"{takes}_list") if isinstance(takes, str) else {"type": "array"}
    return {"type": "array", "items": {"anyOf": [_value(takes), inner]}}


def _one_of(names: Iterable[str]) -> Schema:
    return {"oneOf": [{"required": [str(name)]} for name in names]}
